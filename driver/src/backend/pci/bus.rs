//! What the back end needs of the platform that a function is plugged into.

use std::fmt::Debug;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::backend::{Signal, Span};
use crate::values::{Gid, Result};

/// The place of the device ID in configuration space.
pub(super) const PCI_DEVICE_ID: u64 = 2;
/// The place of [`PciCommand`].
pub(super) const PCI_COMMAND: u64 = 4;

/// The command register of a PCI function.
#[bitfield_struct::bitfield(u16)]
pub(crate) struct PciCommand {
    pub(crate) io_space: bool,
    pub(crate) memory_space: bool,
    pub(crate) bus_master: bool,
    #[bits(13)]
    __: u16,
}

/// A PCI function that nobody else drives, behind an IOMMU.
pub(crate) trait Bus: Debug + Send + Sync {
    /// Reads a big-endian dword of BAR0. A function that is gone reads as all ones.
    fn read(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.read_dwords(offset, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    /// Writes a big-endian dword of BAR0.
    fn write(&self, offset: usize, value: u32) {
        self.write_dwords(offset, &value.to_be_bytes());
    }

    /// Reads whole dwords of BAR0, as they lie there.
    fn read_dwords(&self, offset: usize, into: &mut [u8]);

    /// Writes whole dwords of BAR0, as they are to lie there.
    fn write_dwords(&self, offset: usize, bytes: &[u8]);

    fn read_config(&self, offset: u64, bytes: &mut [u8]) -> Result<()>;

    fn write_config(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// The address of a 4 KiB UAR page, good for as long as `self` lives.
    fn uar_page(&self, index: u32) -> Option<NonNull<u8>>;

    /// Whether stores to a UAR page are combined, as BlueFlame needs.
    fn combines_writes(&self) -> bool;

    /// Resets the function.
    fn reset(&self) -> Result<()>;

    /// Has MSI-X vector 0 raise `signal`.
    fn set_interrupt(&self, signal: &Arc<Signal>) -> Result<()>;

    /// The MAC of the neighbour that has `gid`, on a platform that can find it out without us.
    fn neighbour(&self, _gid: Gid) -> Option<[u8; 6]> {
        None
    }

    /// The NUMA node that the function is attached to, if the machine has several.
    fn numa_node(&self) -> Option<u32> {
        None
    }

    /// The I/O addresses that may be mapped.
    fn address_space(&self) -> Vec<Range<u64>>;

    /// Lets the function reach the [pages](Span::pages) of `memory` at `iova`. It may be able to
    /// write them even if they need not be `writable`.
    ///
    /// # Safety
    ///
    /// `memory`, or a clone, must live until [`Bus::unmap`] has succeeded.
    #[allow(unsafe_code)]
    unsafe fn map(&self, iova: u64, memory: &Span, writable: bool) -> Result<()>;

    /// Undoes one [`Bus::map`]. Once it has succeeded, no access is in progress or can begin.
    fn unmap(&self, iova: u64, len: usize) -> Result<()>;
}
