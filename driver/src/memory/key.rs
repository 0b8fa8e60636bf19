//! Memory keys, their rights, and the addresses at which the device sees them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use mlx5_prm::{Bytes, CreateMkeyIn, Klm, Mkc, Mkey, u24};

use crate::device::Object;
use crate::{Error, LocalSlice, Pd, Result};

/// In a key's `qpn`: the key is not tied to one QP.
pub(crate) const ANY_QP: u24 = u24::new(0xff_ffff);

/// The most bytes that one entry of an indirect key covers.
pub(super) const MAX_TRANSLATION: u64 = 1 << 31;

bitflags::bitflags! {
    /// What the device may do with a region. It may always read it for a local request.
    #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Receives, and the results of reads and atomics, may land in it.
        const LOCAL_WRITE = 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 1;
        /// Peers may write it. For a region, this implies `LOCAL_WRITE`.
        const REMOTE_WRITE = 1 << 2;
        /// Peers may apply atomics to it. For a region, this implies `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 1 << 3;
        /// Peers may read, write and apply atomics.
        const REMOTE = Self::REMOTE_READ.bits() | Self::REMOTE_WRITE.bits() | Self::REMOTE_ATOMIC.bits();
        /// The device's writes may pass each other on the PCI bus, which is quicker on many
        /// machines. Atomics, and writes behind a [fence](crate::Qp::fence), stay in order.
        const RELAXED_ORDERING = 1 << 4;
    }
}

impl Access {
    /// Sets exactly these rights in a key's context.
    pub(crate) fn grant(self, context: Mkc) -> Mkc {
        context
            .with_lw(self.contains(Self::LOCAL_WRITE))
            .with_rr(self.contains(Self::REMOTE_READ))
            .with_rw(self.contains(Self::REMOTE_WRITE))
            .with_a(self.contains(Self::REMOTE_ATOMIC))
    }

    /// Adds `LOCAL_WRITE` where it is implied.
    pub(super) fn completed(self) -> Self {
        let written = self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC);
        if written { self | Self::LOCAL_WRITE } else { self }
    }

    /// Refuses what the device lacks.
    pub(super) fn check(self, pd: &Pd) -> Result<()> {
        let caps = pd.device().caps().general();
        let (atomic, relaxed) = (Self::REMOTE_ATOMIC, Self::RELAXED_ORDERING);
        Error::require(!self.contains(atomic) || caps.atomic(), "atomics", "atomic")?;
        Error::require(
            !self.contains(relaxed) || caps.relaxed_ordering_write(),
            "PCI relaxed ordering",
            "relaxed_ordering_write",
        )
    }
}

/// Takes `len` device addresses that this process has never used, starting `offset` past a
/// multiple of `alignment`. A slice that outlives its region therefore matches no later key, whatever its number.
///
/// They lie above every address of the CPU, where no verbs region of an adopted PD can be.
pub(super) fn fresh_address(alignment: usize, offset: u64, len: u64) -> Result<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 60);

    let alignment = alignment as u64;
    let span = len.checked_add(2 * alignment);
    let start = NEXT.fetch_update(Relaxed, Relaxed, |next| next.checked_add(span?));
    let start =
        start.map_err(|_| Error::invalid(format!("no addresses are left for {len} bytes")))?;
    Ok(start.next_multiple_of(alignment) + offset % alignment)
}

/// The device takes an indirect key's entries in whole blocks.
pub(crate) const fn translation_slots(entries: usize) -> usize {
    entries.next_multiple_of(crate::raw::BLOCK_SEGMENTS)
}

/// The entry for a slice of at most [`MAX_TRANSLATION`] bytes.
pub(crate) fn translation(part: &LocalSlice) -> Klm {
    let count = Bytes::new(part.len as u32);
    Klm::new().with_byte_count(count).with_mkey(part.key).with_address(part.address)
}

/// A memory key. Dropping it ends all access through it.
#[derive(Debug)]
pub(super) struct Key {
    pub(super) value: u32,
    pub(super) object: Object,
}

impl Key {
    /// Creates the key that `command` describes, in `pd` and readable locally.
    pub(super) fn new(pd: &Pd, mut command: CreateMkeyIn, entries: &[u8]) -> Result<Self> {
        /// Makes it unlikely that a peer's stale key even passes for a live one.
        static TAG: AtomicU8 = AtomicU8::new(0);

        let tag = TAG.fetch_add(1, Relaxed);
        let context = command.memory_key_mkey_entry_mut();
        *context = context.with_pd(pd.id()).with_qpn(ANY_QP).with_mkey_7_0(tag).with_lr(true);
        let (mut object, output) = pd.device().create(&command, entries)?;
        object.keep(pd.clone());
        Ok(Self { value: Mkey::new().with_index(output.mkey_index()).with_tag(tag).key(), object })
    }
}
