//! The request that makes a key take turns among the rows of some slices.

use mlx5_prm::{
    Bytes, KlmOperation, Mkc, Mkey, UmrMkeyMask, WqeCtrlSeg, WqeUmrCtrlSeg, WqeUmrRepeatBlockSeg,
    WqeUmrRepeatEntSeg, u24,
};

use super::encode::{Class, Encode, Operation};
use super::key::{ANY_QP, Grant, Map, NO_KEY, control, translation_slots};
use super::{Segment, put};
use crate::device::Lease;
use crate::values::{Error, LocalSlice, Result};

/// Rows of equal length at equal distances in a slice, such as some columns of a matrix; see
/// [`IndirectRegion::map_rows`](crate::IndirectRegion::map_rows).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rows {
    within: LocalSlice,
    len: u16,
    pitch: u16,
}

impl Rows {
    /// The first `len` bytes of every `pitch`, from the start of `within`.
    ///
    /// # Errors
    ///
    /// If `len` is 0 or exceeds `pitch`, or if that exceeds the card's limit of 65,535.
    pub fn new(within: LocalSlice, len: u64, pitch: u64) -> Result<Self> {
        let too_far = |_| Error::over_limit("the pitch of rows", pitch, u16::MAX.into(), None);
        let short_pitch = u16::try_from(pitch).map_err(too_far)?;
        if !(1..=pitch).contains(&len) {
            return Err(Error::not_from_one("the length of a row", len, pitch));
        }
        Ok(Self { within, len: len as u16, pitch: short_pitch })
    }

    /// Checks that there are `count` rows, which is not 0.
    pub(crate) fn check(&self, count: u32) -> Result<()> {
        let last = u64::from(count - 1) * u64::from(self.pitch);
        Ok(self.within.slice(last, self.len.into()).map(drop)?)
    }

    pub(crate) fn first(&self) -> LocalSlice {
        LocalSlice { len: self.len.into(), ..self.within }
    }

    /// The bytes in one row of each.
    pub(crate) fn round(parts: &[Self]) -> u64 {
        parts.iter().map(|part| u64::from(part.len)).sum()
    }
}

/// See [`IndirectRegion::map_rows`](crate::IndirectRegion::map_rows).
#[derive(Debug, Clone, Copy)]
pub struct MapRows<'a> {
    /// An address of 0 leaves the key's start where it is.
    pub(crate) whole: LocalSlice,
    pub(crate) parts: &'a [Rows],
    pub(crate) count: u32,
    pub(crate) grant: Grant,
    pub(crate) lease: Option<Lease>,
}

impl Operation for MapRows<'_> {}

impl Encode for MapRows<'_> {
    fn class(&self) -> Class {
        Class::Key
    }

    fn control(&self) -> WqeCtrlSeg {
        control(self.whole.key)
    }

    fn lease(&self) -> Option<Lease> {
        self.lease
    }

    fn without_key(self) -> Self {
        Self { whole: LocalSlice { key: NO_KEY, ..self.whole }, ..self }
    }

    fn segments(&self) -> usize {
        Map::segments_for(1 + self.parts.len())
    }

    /// As libmlx5's `mlx5dv_wr_mr_interleaved`. No WQE holds enough parts for their number or their
    /// bytes to overflow a field.
    fn write(&self, out: &mut [Segment], _: u24) {
        let (LocalSlice { address, len, key }, Grant { access, names_atomic }) =
            (self.whole, self.grant);
        let mask = UmrMkeyMask::new().with_free(true).with_mkey(true).with_len(true);
        let mask = mask.with_lw(true).with_rr(true).with_rw(true).with_a(names_atomic);
        let changes = (WqeUmrCtrlSeg::new().with_inline(true))
            .with_mkey_mask(mask.with_start_addr(address != 0))
            .with_klm_octowords(translation_slots(1 + self.parts.len()) as u16);
        let context = (access.grant(Mkc::new()).with_qpn(ANY_QP))
            .with_mkey_7_0(Mkey::new().with_key(key).tag())
            .with_start_addr(address)
            .with_len(len);
        let out = put(put(out, changes), context);
        out.fill(Segment::default());
        let header = WqeUmrRepeatBlockSeg::new()
            .with_op(KlmOperation::REPEAT)
            .with_byte_count(Bytes::new(Rows::round(self.parts) as u32))
            .with_repeat_count(self.count)
            .with_num_ent(self.parts.len() as u16);
        for (slot, part) in put(out, header).iter_mut().zip(self.parts) {
            *slot = WqeUmrRepeatEntSeg::new()
                .with_stride(Bytes::new(part.pitch))
                .with_byte_count(Bytes::new(part.len))
                .with_memkey(part.within.key)
                .with_va(part.within.address)
                .to_array();
        }
    }
}
