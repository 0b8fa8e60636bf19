//! Protection domains, regions and umems, all of which the kernel makes.

use std::ffi::c_void;
use std::mem;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_prm::Mkc;
use rustix::io::Errno;

use super::context::{Handle, errno, status};
use super::extended::DevxMemory;
use super::object::{Kernel, Owned};
use super::sys;
use crate::backend::memory::Registration;
use crate::backend::{
    ADAPTER_PAGE, Attached, CardMemory, Domain, Keys, LARGEST_PAGE, Memory, Resource, Span,
};
use crate::values::{Error, LocalSlice, RemoteSlice, Result, log};

#[derive(Debug)]
pub(super) enum DevxDomain {
    Own(Owned<sys::ibv_pd>),
    /// The embedding program's, which destroys it itself.
    Adopted(Handle<sys::ibv_pd>, Arc<Kernel>),
}

impl DevxDomain {
    fn parts(&self) -> (*mut sys::ibv_pd, &Arc<Kernel>) {
        match self {
            Self::Own(pd) => (pd.handle.get(), &pd.kernel),
            Self::Adopted(pd, kernel) => (pd.get(), kernel),
        }
    }

    pub(super) fn number(&self) -> Result<u32> {
        let (pd, kernel) = self.parts();
        // SAFETY: zeros are a value of both structures, and `self` keeps the domain alive.
        let number = unsafe {
            let (mut found, mut request): (sys::mlx5dv_pd, sys::mlx5dv_obj) = mem::zeroed();
            (request.pd_in, request.pd_out) = (pd, &raw mut found);
            let export = kernel.context.api.mlx5dv_init_obj;
            status(export(&mut request, sys::MLX5DV_OBJ_PD)).map(|()| found.pdn)
        };
        number.map_err(Error::io("read a protection domain's number"))
    }

    /// Registers memory as any verbs program does, but at the context's address.
    fn region(&self, memory: Memory<'_>, context: &Mkc) -> Result<(u32, Owned<sys::ibv_mr>)> {
        let (pd, kernel) = self.parts();
        let (api, address, access) = (kernel.context.api, context.start_addr(), access(context));
        let region = match memory {
            Memory::Host(span) => {
                let (start, len) = (span.as_ptr().as_ptr().cast(), span.len());
                // SAFETY: `self` keeps the domain alive, and `register` keeps the span for the region.
                let region = unsafe { (api.ibv_reg_mr_iova2)(pd, start, len, address, access) };
                Handle::new(region).map_err(|cause| pinning(kernel, len, cause))
            }
            Memory::DmaBuf { fd, offset, len } => {
                let (fd, access) = (fd.as_raw_fd(), access.cast_signed());
                // SAFETY: `self` keeps the domain alive; the kernel takes its own hold of the dma-buf.
                let region =
                    unsafe { (api.ibv_reg_dmabuf_mr)(pd, offset, len, address, fd, access) };
                Handle::new(region).map_err(kernel.refused(
                    "register a dma-buf (it needs Linux 5.12 or later, and on-demand paging in both the \
                     kernel and the card, capability `pg`)",
                ))
            }
        }?;
        // SAFETY: the region is new. With mlx5 its `rkey` is its `lkey`.
        Ok(unsafe { ((*region.get()).lkey, Owned::new(kernel, region, api.ibv_dereg_mr)) })
    }
}

impl Resource for DevxDomain {
    fn release(self: Box<Self>) -> Result<()> {
        match *self {
            Self::Own(pd) => pd.destroy(),
            Self::Adopted(..) => Ok(()),
        }
    }
}

impl Domain for DevxDomain {
    fn register(&self, memory: Memory<'_>, contexts: &[Mkc]) -> Result<Keys> {
        let kept = if let Memory::Host(span) = memory { Some(span.clone()) } else { None };
        Registration::of_keys(kept, contexts, |context| self.region(memory, context))
    }

    fn register_on_card(
        &self,
        memory: &dyn CardMemory,
        offset: u64,
        context: &Mkc,
    ) -> Result<Keys> {
        // The kernel refuses that flag for device memory.
        let access = access(context) & !sys::IBV_ACCESS_RELAXED_ORDERING;
        let (memory, range) = (memory.of_own::<DevxMemory>(), (offset, context.len()));
        // SAFETY: `self` keeps the domain alive, and the memory is of its device.
        let (value, key) = unsafe { memory.register(self.parts().0, range, access) }?;
        Ok((vec![value], Box::new(key)))
    }
}

fn access(context: &Mkc) -> u32 {
    let flags = [
        (context.lw(), sys::IBV_ACCESS_LOCAL_WRITE),
        (context.rw(), sys::IBV_ACCESS_REMOTE_WRITE),
        (context.rr(), sys::IBV_ACCESS_REMOTE_READ),
        (context.a(), sys::IBV_ACCESS_REMOTE_ATOMIC),
        (context.relaxed_ordering_write(), sys::IBV_ACCESS_RELAXED_ORDERING),
    ];
    flags.into_iter().filter(|&(wanted, _)| wanted).map(|(_, flag)| flag).sum()
}

fn pinning(kernel: &Kernel, len: usize, cause: std::io::Error) -> Error {
    kernel.health().err().unwrap_or_else(|| Error::pinning(len, cause))
}

/// Whether a umem may have been refused for its page `sizes` alone. Linux before 5.13 knows no such
/// attribute. Before 6.7 it uses no page smaller than the host's, which on aarch64 is often 64 KiB.
fn refuses_page_sizes(cause: &std::io::Error, sizes: u64, host_page: usize) -> bool {
    match errno(cause) {
        Some(Errno::PROTONOSUPPORT) => true,
        Some(Errno::INVAL) => sizes < host_page as u64,
        _ => false,
    }
}

/// The kernel pins each umem by itself, so nothing is done ahead.
#[derive(Debug)]
pub(super) struct DevxAttached(pub(super) Span, pub(super) Arc<Kernel>);

impl Resource for DevxAttached {
    fn release(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Attached for DevxAttached {
    fn umem(
        &self,
        offset: usize,
        size: usize,
        device_writes: bool,
    ) -> Result<(u32, Box<dyn Resource>)> {
        let (span, kernel) = (self.0.part(offset, size), &self.1);
        let (api, context) = (kernel.context.api, kernel.context.get());
        let addr = span.as_ptr().as_ptr().cast::<c_void>();
        // Larger pages only where the umem starts on a boundary of every size that may be chosen.
        let large = size >= LARGEST_PAGE && addr.addr().is_multiple_of(LARGEST_PAGE);
        let pgsz_bitmap = if large { 2 * LARGEST_PAGE - ADAPTER_PAGE } else { ADAPTER_PAGE } as u64;
        let access = if device_writes { sys::IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let mut request = sys::mlx5dv_devx_umem_in {
            addr,
            size,
            access,
            pgsz_bitmap,
            comp_mask: 0,
            dmabuf_fd: -1,
        };

        // SAFETY: `kernel` keeps the context open, and the registration keeps the span.
        let umem = match Handle::new(unsafe {
            (api.mlx5dv_devx_umem_reg_ex)(context, &mut request)
        }) {
            // The older call lets the kernel choose any page size, which is why a ring always
            // starts its umem.
            Err(cause) if refuses_page_sizes(&cause, pgsz_bitmap, rustix::param::page_size()) => {
                log!(info, "the kernel is too old to be told a umem's page size, so it chooses");
                // SAFETY: `kernel` keeps the context open, and the registration keeps the span.
                Handle::new(unsafe { (api.mlx5dv_devx_umem_reg)(context, addr, size, access) })
            }
            outcome => outcome,
        };
        let umem = umem.map_err(|cause| pinning(kernel, size, cause))?;
        // SAFETY: the umem is new.
        let (id, umem) = unsafe {
            ((*umem.get()).umem_id, Owned::new(kernel, umem, api.mlx5dv_devx_umem_dereg))
        };
        Ok((id, Registration::of(umem, span)))
    }
}

/// All of an `ibv_mr`, for requests and for a peer, if its `ibv_pd` is at the address `domain`.
///
/// # Safety
///
/// `region` must point to a live `ibv_mr`.
pub(crate) unsafe fn verbs_region(
    region: NonNull<c_void>,
    domain: usize,
) -> Option<(LocalSlice, RemoteSlice)> {
    // SAFETY: the embedding program keeps the region alive, and verbs no longer writes it.
    let region = unsafe { region.cast::<sys::ibv_mr>().as_ref() };
    let (address, len) = (region.addr.addr() as u64, region.length as u64);
    let local = LocalSlice { address, len, key: region.lkey };
    (region.pd.addr() == domain).then(|| (local, RemoteSlice::new(address, len, region.rkey)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_older_call_is_tried_just_when_the_page_sizes_can_be_at_fault() {
        let (small, large) = (ADAPTER_PAGE as u64, (2 * LARGEST_PAGE - ADAPTER_PAGE) as u64);
        for (cause, sizes, host_page, again) in [
            (Errno::PROTONOSUPPORT, large, 4096, true),
            (Errno::INVAL, small, 65536, true),
            (Errno::INVAL, large, 65536, false),
            (Errno::INVAL, small, 4096, false),
            (Errno::NOMEM, small, 65536, false),
        ] {
            assert_eq!(refuses_page_sizes(&cause.into(), sizes, host_page), again, "{cause}");
        }
    }
}
