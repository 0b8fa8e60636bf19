//! Requests that change a memory key. Each is a UMR WQE, and has a [`Lease`] unless `raw` made it.

use mlx5_prm::wqe::TERMINATOR_LKEY;
use mlx5_prm::{
    Bytes, Klm, Mkc, Mkey, UmrFreeCheck, UmrMkeyMask, WqeCtrlSeg, WqeOpcode, WqeUmrCtrlSeg, u24,
};

use super::encode::{Class, Encode, Operation};
use super::{Segment, put};
use crate::device::Lease;
use crate::values::{Access, LocalSlice};

/// In a key's `qpn`: the key is not tied to one QP.
pub(crate) const ANY_QP: u24 = u24::new(0xff_ffff);

/// The device takes an indirect key's entries in whole blocks.
pub(crate) const fn translation_slots(entries: usize) -> usize {
    entries.next_multiple_of(mlx5_prm::wqe::BLOCK_BYTES / Klm::BYTES)
}

/// The entry for a slice of at most 2 GiB.
pub(crate) fn translation(part: &LocalSlice) -> Klm {
    let count = Bytes::new(part.len as u32);
    Klm::new().with_byte_count(count).with_mkey(part.key).with_address(part.address)
}

/// The segments that every UMR has after its control segment.
const HEADER_SEGMENTS: usize = (WqeUmrCtrlSeg::BYTES + Mkc::BYTES) / size_of::<Segment>();

/// What a request names in place of a key that is gone. The card reserves this value, so no key has
/// its index, and the request fails.
pub(super) const NO_KEY: u32 = TERMINATOR_LKEY;

/// The rights that a request gives a key.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) access: Access,
    /// Whether the card lets a request name the atomic right, even to withhold it.
    pub(crate) names_atomic: bool,
}

pub(super) fn control(key: u32) -> WqeCtrlSeg {
    WqeCtrlSeg::new().with_opcode(WqeOpcode::UMR).with_imm(key)
}

fn header(mask: UmrMkeyMask) -> WqeUmrCtrlSeg {
    let mask = mask.with_free(true).with_mkey(true);
    WqeUmrCtrlSeg::new().with_inline(true).with_translation_offset_en(true).with_mkey_mask(mask)
}

/// Makes `target` (its key, address and length) stand for `parts`, on the one QP `only_for` if given.
fn write_mapping(
    out: &mut [Segment],
    target: &LocalSlice,
    Grant { access, names_atomic }: Grant,
    parts: &[LocalSlice],
    only_for: Option<u24>,
) {
    let mask = UmrMkeyMask::new().with_len(true).with_start_addr(true).with_qpn(only_for.is_some());
    let mask = mask.with_lw(true).with_rr(true).with_rw(true).with_a(names_atomic);
    let check = only_for.map_or(UmrFreeCheck::NONE, |_| UmrFreeCheck::FAIL_IF_IN_USE);
    let slots = translation_slots(parts.len());
    let out = put(out, header(mask).with_check_free(check).with_klm_octowords(slots as u16));
    let context = access
        .grant(Mkc::new())
        .with_qpn(only_for.unwrap_or(ANY_QP))
        .with_mkey_7_0(Mkey::new().with_key(target.key).tag())
        .with_start_addr(target.address)
        .with_len(target.len);
    let out = put(out, context);
    out.fill(Segment::default());
    out.iter_mut().zip(parts).for_each(|(slot, part)| *slot = translation(part).to_array());
}

/// See [`Window::bind`](crate::Window::bind).
#[derive(Debug, Clone, Copy)]
pub struct Bind {
    pub(crate) old_key: u32,
    /// The window as peers will see it.
    pub(crate) window: LocalSlice,
    pub(crate) memory: LocalSlice,
    pub(crate) grant: Grant,
    pub(crate) lease: Option<Lease>,
}

impl Operation for Bind {}

impl Encode for Bind {
    fn class(&self) -> Class {
        Class::Key
    }

    fn control(&self) -> WqeCtrlSeg {
        control(self.old_key)
    }

    fn lease(&self) -> Option<Lease> {
        self.lease
    }

    fn without_key(self) -> Self {
        Self { old_key: NO_KEY, ..self }
    }

    fn segments(&self) -> usize {
        Map::segments_for(1)
    }

    fn write(&self, out: &mut [Segment], qpn: u24) {
        write_mapping(out, &self.window, self.grant, &[self.memory], Some(qpn));
    }
}

/// See [`IndirectRegion::map`](crate::IndirectRegion::map).
#[derive(Debug, Clone, Copy)]
pub struct Map<'a> {
    pub(crate) whole: LocalSlice,
    pub(crate) parts: &'a [LocalSlice],
    pub(crate) grant: Grant,
    pub(crate) lease: Option<Lease>,
}

impl Map<'_> {
    /// The segments after the control segment for that many parts.
    pub(crate) const fn segments_for(parts: usize) -> usize {
        HEADER_SEGMENTS + translation_slots(parts)
    }
}

impl Operation for Map<'_> {}

impl Encode for Map<'_> {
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
        Self::segments_for(self.parts.len())
    }

    fn write(&self, out: &mut [Segment], _: u24) {
        write_mapping(out, &self.whole, self.grant, self.parts, None);
    }
}

/// See [`Window::invalidate`](crate::Window::invalidate).
#[derive(Debug, Clone, Copy)]
pub struct Invalidate {
    pub(crate) key: u32,
    pub(crate) lease: Option<Lease>,
}

impl Operation for Invalidate {}

impl Encode for Invalidate {
    fn class(&self) -> Class {
        Class::Key
    }

    fn control(&self) -> WqeCtrlSeg {
        control(self.key)
    }

    fn lease(&self) -> Option<Lease> {
        self.lease
    }

    fn without_key(self) -> Self {
        Self { key: NO_KEY, ..self }
    }

    fn segments(&self) -> usize {
        HEADER_SEGMENTS
    }

    fn write(&self, out: &mut [Segment], _: u24) {
        let out = put(out, header(UmrMkeyMask::new().with_qpn(true)).with_check_qpn(true));
        put(out, Mkc::new().with_free(true).with_qpn(ANY_QP));
    }
}
