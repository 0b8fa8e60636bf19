//! The translations of a strided key, which take turns among ranges that move on in steps.

use mlx5_prm::{KlmOperation, WqeUmrRepeatBlockSeg, WqeUmrRepeatEntSeg};
use zerocopy::FromBytes;

/// The header does not agree with the entries that follow it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Malformed;

pub(crate) struct Strided {
    rounds: u64,
    round_bytes: u64,
    /// Each with the offset in a round at which it ends.
    entries: Vec<(WqeUmrRepeatEntSeg, u64)>,
}

impl Strided {
    /// Reads the translations of a key of mode KLM. Gives `None` if they are a plain list.
    pub(crate) fn read(translations: &[u8]) -> Result<Option<Self>, Malformed> {
        let Some((header, rest)) = (WqeUmrRepeatBlockSeg::ref_from_prefix(translations).ok())
            .filter(|(header, _)| header.op() == KlmOperation::REPEAT)
        else {
            return Ok(None);
        };
        let mut round_bytes = 0;
        let entries = Vec::from_iter(header.entries(rest).ok_or(Malformed)?.iter().map(|&entry| {
            round_bytes += u64::from(entry.byte_count().get());
            (entry, round_bytes)
        }));
        if round_bytes != u64::from(header.byte_count().get()) {
            return Err(Malformed);
        }
        Ok(Some(Self { rounds: header.repeat_count().into(), round_bytes, entries }))
    }

    /// The key and address of the byte at `offset`, and how many bytes follow it there.
    pub(super) fn locate(&self, offset: u64) -> Option<(u32, u64, u64)> {
        let round = offset.checked_div(self.round_bytes).filter(|&round| round < self.rounds)?;
        let within = offset % self.round_bytes;
        let (entry, end) = self.entries[self.entries.partition_point(|&(_, end)| end <= within)];
        let run = end - within;
        let skipped =
            round * u64::from(entry.stride().get()) + u64::from(entry.byte_count().get()) - run;
        Some((entry.memkey(), entry.va().wrapping_add(skipped), run))
    }
}
