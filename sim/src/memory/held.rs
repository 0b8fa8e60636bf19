//! Writes that have been accepted but have not landed, so that they can land in any order.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::dma::Dma;

/// A stream settles by this turn, so that its acknowledgement is not late.
const MAX_TURNS: u8 = 6;
const CACHE_LINE: usize = 64;
/// Emptied batches that are kept for their allocations.
const MAX_SPARE: usize = 16;

/// Writes among which there may be an order. There is none between streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stream {
    /// What arrives at this QP or DC target.
    Requests(u32),
    /// The replies to this QP's reads and atomics.
    Replies(u32),
}

struct Write {
    iova: u64,
    start: usize,
    len: usize,
}

#[derive(Default)]
struct Batch {
    writes: Vec<Write>,
    bytes: Vec<u8>,
    turns: u8,
}

pub(super) struct Held {
    batches: BTreeMap<Stream, Batch>,
    spare: Vec<Batch>,
    rng: Rng,
}

impl Held {
    pub(super) fn new(seed: u64) -> Self {
        Self { batches: BTreeMap::new(), spare: Vec::new(), rng: Rng::with_seed(seed) }
    }

    pub(super) fn reseed(&mut self, seed: u64) {
        self.rng.seed(seed);
    }

    pub(super) fn holds(&self, stream: Stream) -> bool {
        self.batches.contains_key(&stream)
    }

    /// Holds a write, in two parts if it spans cache lines.
    pub(super) fn push(&mut self, stream: Stream, iova: u64, bytes: &[u8]) {
        let batch =
            self.batches.entry(stream).or_insert_with(|| self.spare.pop().unwrap_or_default());
        let (start, len) = (batch.bytes.len(), bytes.len());
        batch.bytes.extend_from_slice(bytes);
        let somewhere = self.rng.usize(..len.max(1));
        let cut = somewhere.saturating_sub((iova as usize).wrapping_add(somewhere) % CACHE_LINE);
        if cut > 0 {
            batch.writes.push(Write { iova, start, len: cut });
        }
        batch.writes.push(Write { iova: iova + cut as u64, start: start + cut, len: len - cut });
    }

    pub(super) fn trickle(&mut self, dma: &Dma, stream: Stream) {
        if let Some(batch) = self.batches.get_mut(&stream) {
            batch.turns += 1;
            let keep =
                if batch.turns < MAX_TURNS { self.rng.usize(..=batch.writes.len()) } else { 0 };
            self.land(dma, stream, keep);
        }
    }

    pub(super) fn settle(&mut self, dma: &Dma, stream: Stream) {
        self.land(dma, stream, 0);
    }

    pub(super) fn settle_all(&mut self, dma: &Dma) {
        while let Some((&stream, _)) = self.batches.first_key_value() {
            self.settle(dma, stream);
        }
    }

    fn land(&mut self, dma: &Dma, stream: Stream, keep: usize) {
        let Some(batch) = self.batches.get_mut(&stream) else { return };
        while batch.writes.len() > keep {
            let write = batch.writes.swap_remove(self.rng.usize(..batch.writes.len()));
            // The range was checked, and everything settles before the mappings change.
            let _ = dma.write(write.iova, &batch.bytes[write.start..][..write.len]);
        }
        if keep == 0
            && let Some(mut batch) = self.batches.remove(&stream)
            && self.spare.len() < MAX_SPARE
        {
            batch.bytes.clear();
            self.spare.push(Batch { turns: 0, ..batch });
        }
    }
}
