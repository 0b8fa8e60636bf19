//! Memory that the device can reach.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::object::{Held, Kept};
use super::{Dependency, Device, Holding};
use crate::backend::{ADAPTER_PAGE, Memory, Pages};
use crate::values::{Error, Result};

/// Memory registered as a umem.
///
/// Dropping it deregisters the memory and only then frees it. If the device refuses, the memory
/// is leaked.
#[derive(Debug, Clone)]
pub(crate) struct DmaBuffer {
    /// Dangling for a dma-buf.
    start: NonNull<u8>,
    len: usize,
    page_offset: u64,
    umem_id: u32,
    _held: Arc<Held>,
}

// SAFETY: the buffer hands out only its address; whoever goes through it answers for races.
unsafe impl Send for DmaBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for DmaBuffer {}

impl DmaBuffer {
    /// Allocates zeroed, page-aligned memory.
    pub(crate) fn new(device: &Device, len: usize, device_writes: bool) -> Result<Self> {
        check_len(len)?;
        Self::owning(device, Pages::new(len)?, len, device_writes)
    }

    /// As [`DmaBuffer::new`], from the system's pool of pages of `1 << log_page_size` bytes.
    pub(crate) fn huge(
        device: &Device,
        len: usize,
        log_page_size: u8,
        device_writes: bool,
    ) -> Result<Self> {
        check_len(len)?;
        Self::owning(device, Pages::huge(len, log_page_size)?, len, device_writes)
    }

    /// Registers memory of the caller's, at any alignment.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped, and writable if `device_writes`, until `owner` is dropped,
    /// which happens only once the device has let go.
    pub(crate) unsafe fn borrowed(
        device: &Device,
        start: NonNull<u8>,
        len: usize,
        device_writes: bool,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Self::register(
                device,
                Memory::Host { start, len },
                device_writes,
                vec![Box::new(owner)],
            )
        }
    }

    /// Registers part of a dma-buf. The CPU cannot reach it: [`DmaBuffer::as_ptr`] dangles.
    pub(crate) fn dma_buf(
        device: &Device,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        device_writes: bool,
    ) -> Result<Self> {
        // SAFETY: the registration holds its own reference to the dma-buf.
        unsafe {
            Self::register(device, Memory::DmaBuf { fd, offset, len }, device_writes, Kept::new())
        }
    }

    fn owning(device: &Device, pages: Pages, len: usize, device_writes: bool) -> Result<Self> {
        // SAFETY: `pages` owns the memory.
        unsafe { Self::borrowed(device, pages.as_ptr(), len, device_writes, pages) }
    }

    /// # Safety
    ///
    /// As for [`DmaBuffer::borrowed`].
    unsafe fn register(
        device: &Device,
        memory: Memory<'_>,
        device_writes: bool,
        kept: Kept,
    ) -> Result<Self> {
        let (start, len, position) = match memory {
            Memory::Host { start, len } => (start, len, start.addr().get() as u64),
            Memory::DmaBuf { len, offset, .. } => (NonNull::dangling(), len, offset),
        };
        check_len(len)?;
        // SAFETY: the caller's promise.
        let (umem_id, resource) = unsafe { device.backend()?.register(memory, device_writes) }?;
        let page_offset = position % ADAPTER_PAGE as u64;
        Ok(Self {
            start,
            len,
            page_offset,
            umem_id,
            _held: Held::new(device, resource, kept).into(),
        })
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The umem, whose byte 0 is at [`DmaBuffer::as_ptr`].
    pub(crate) fn umem_id_for_raw(&self) -> u32 {
        self.umem_id
    }

    /// Where in its first 4 KiB page the memory starts. A key's `start_addr` must equal this
    /// modulo [`LARGEST_PAGE`](crate::backend::LARGEST_PAGE).
    pub(crate) fn page_offset(&self) -> u64 {
        self.page_offset
    }
}

/// By its umem, whose byte 0 is at [`DmaBuffer::as_ptr`].
impl Dependency for DmaBuffer {
    type Name = u32;

    fn name(&self, _: &Holding) -> u32 {
        self.umem_id
    }
}

fn check_len(len: usize) -> Result<()> {
    if len == 0 || isize::try_from(len).is_err() {
        return Err(Error::invalid(format!("cannot register {len} bytes of memory")));
    }
    Ok(())
}
