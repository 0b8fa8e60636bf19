//! What the device may do with memory.

use mlx5_prm::Mkc;

use crate::values::{Capabilities, Feature, Result};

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
    pub(crate) fn completed(self) -> Self {
        let written = self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC);
        if written { self | Self::LOCAL_WRITE } else { self }
    }

    /// Refuses what the device lacks.
    pub(crate) fn check(self, caps: &Capabilities) -> Result<()> {
        [
            (Self::REMOTE_ATOMIC, Feature::Atomics),
            (Self::RELAXED_ORDERING, Feature::RelaxedOrdering),
        ]
        .into_iter()
        .filter(|&(right, _)| self.contains(right))
        .try_for_each(|(_, feature)| caps.require(feature))
    }
}
