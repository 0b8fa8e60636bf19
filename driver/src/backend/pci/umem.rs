//! Users' memory: an IOMMU mapping, and the umem that describes it to firmware.

use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use mlx5_prm::{Bytes, CreateUmemIn, Mtt, Pow2};

use super::firmware::Firmware;
use super::object::PciObject;
use crate::backend::{ADAPTER_PAGE, LARGEST_PAGE, Memory, Resource, typed};
use crate::values::{Error, Result};

#[derive(Debug)]
pub(super) struct Umem {
    object: PciObject,
    iova: u64,
    /// Our view of a dma-buf, through which it was mapped.
    view: ManuallyDrop<Option<MmapRaw>>,
}

impl Umem {
    /// # Safety
    ///
    /// Host memory must stay mapped until [`Resource::release`] has succeeded.
    pub(super) unsafe fn new(
        firmware: &Arc<Firmware>,
        memory: Memory<'_>,
        writable: bool,
    ) -> Result<Self> {
        let (start, len, view) = match memory {
            Memory::Host { start, len } => (start.as_ptr(), len, None),
            Memory::DmaBuf { fd, offset, len } => {
                let view = view(fd, offset, len, writable)?;
                (view.as_mut_ptr(), len, Some(view))
            }
        };
        let host_page = rustix::param::page_size();
        let lead = start.addr() % host_page;
        let first_page = NonNull::new(start.wrapping_sub(lead))
            .ok_or_else(|| Error::invalid("cannot register the page at address 0"))?;
        // The I/O addresses are contiguous, so firmware's pages can be larger than the host's.
        let large = len >= LARGEST_PAGE && lead < ADAPTER_PAGE;
        let page = if large { LARGEST_PAGE } else { ADAPTER_PAGE };

        let function = firmware.function();
        let span = (lead + len).next_multiple_of(host_page);
        // SAFETY: the caller's promise; a view is kept until `release` has unmapped it.
        let iova = unsafe { function.map(first_page, span, page, writable) }?;
        match describe(firmware, iova + lead as u64, len, page, writable) {
            Ok(object) => Ok(Self { object, iova, view: ManuallyDrop::new(view) }),
            Err(error) => function.unmap(iova).and(Err(error)),
        }
    }

    pub(super) fn number(&self) -> u32 {
        self.object.number()
    }
}

impl Resource for Umem {
    fn release(self: Box<Self>) -> Result<()> {
        self.object.destroy()?;
        self.object.firmware().function().unmap(self.iova)?;
        drop(ManuallyDrop::into_inner(self.view));
        Ok(())
    }
}

fn describe(
    firmware: &Arc<Firmware>,
    start: u64,
    len: usize,
    page: usize,
    writable: bool,
) -> Result<PciObject> {
    let offset = start % page as u64;
    let pages: Vec<Mtt> = (start - offset..start + len as u64)
        .step_by(page)
        .map(|address| Mtt::new().with_ptag(address).with_rd_en(true).with_wr_en(writable))
        .collect();
    let mut command = CreateUmemIn::new();
    let umem = command.umem_mut();
    let page_size = Pow2::new(Bytes::new(page as u64));
    umem.set_page_size(page_size.expect("a host's page is a power of two from 4 KiB up"));
    umem.set_page_offset(offset as u32);
    let pages = umem.set_mtt(&pages).expect("the count has 64 bits");
    let create = |input: &[u8], output: &mut [u8]| PciObject::create(firmware, input, output);
    Ok(typed(&command, pages, create)?.0)
}

/// Without a kernel driver to attach to a dma-buf, the way to its pages is to map it.
fn view(fd: BorrowedFd<'_>, offset: u64, len: usize, writable: bool) -> Result<MmapRaw> {
    let size = rustix::fs::fstat(fd).map_err(Error::io("size a dma-buf"))?.st_size.unsigned_abs();
    if offset.checked_add(len as u64).is_none_or(|end| end > size) {
        return Err(Error::invalid(format!(
            "{len} bytes at offset {offset} do not lie within a dma-buf of {size} bytes"
        )));
    }
    let mut options = MmapOptions::new();
    options.offset(offset).len(len);
    let fd = fd.as_raw_fd();
    let view = if writable { options.map_raw(fd) } else { options.map_raw_read_only(fd) };
    view.map_err(Error::io("map a dma-buf (one that the CPU cannot map needs a kernel device)"))
}
