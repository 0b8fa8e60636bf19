//! Device memory and the clock. DEVX has no command for either, and libibverbs exports no function:
//! its header calls them through a table that lies before the context.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;

use super::context::{Handle, errno, status};
use super::object::{Kernel, Owned};
use super::sys;
use crate::backend::memory::out_of_card_memory;
use crate::backend::{CardMemory, Resource, barrier};
use crate::values::Result;

/// One call of the table.
fn call<F>(kernel: &Kernel, pick: impl FnOnce(&sys::verbs_context) -> Option<F>) -> io::Result<F> {
    // SAFETY: libmlx5 makes every context as the end of such a table, which it never writes again.
    // The calls that we declare are older than anything else that we need of it.
    let table = unsafe { &*kernel.context.get().cast::<sys::verbs_context>().sub(1) };
    pick(table).ok_or(Errno::OPNOTSUPP.into())
}

pub(super) fn clock(kernel: &Kernel) -> Result<u64> {
    let mut values =
        sys::ibv_values_ex { comp_mask: sys::IBV_VALUES_MASK_RAW_CLOCK, seconds: 0, ticks: 0 };
    let read = call(kernel, |table| table.query_rt_values)
        // SAFETY: `kernel` keeps the context open.
        .and_then(|query| status(unsafe { query(kernel.context.get(), &mut values) }));
    read.map_err(kernel.refused("read the device's clock"))?;
    kernel.listener.hub.check().map(|()| values.ticks)
}

#[derive(Debug)]
pub(super) struct DevxMemory(Owned<sys::ibv_dm>);

impl DevxMemory {
    pub(super) fn new(kernel: &Arc<Kernel>, length: usize) -> Result<Self> {
        let mut request = sys::ibv_alloc_dm_attr { length, log_align_req: 0, comp_mask: 0 };
        let made =
            call(kernel, |table| table.alloc_dm.zip(table.free_dm)).and_then(|(alloc, free)| {
                // SAFETY: `kernel` keeps the context open.
                let memory = Handle::new(unsafe { alloc(kernel.context.get(), &mut request) })?;
                // SAFETY: the memory is new, and this is its destructor.
                Ok(Self(unsafe { Owned::new(kernel, memory, free) }))
            });
        made.map_err(|cause| match errno(&cause) {
            Some(Errno::NOMEM) => out_of_card_memory(),
            _ => kernel.refused("allocate device memory")(cause),
        })
    }

    /// Registers a part of it, and gives the key.
    ///
    /// # Safety
    ///
    /// `pd` must be alive, and of the same context.
    pub(super) unsafe fn register(
        &self,
        pd: *mut sys::ibv_pd,
        (offset, len): (u64, u64),
        access: u32,
    ) -> Result<(u32, Owned<sys::ibv_mr>)> {
        let Owned { handle, kernel, .. } = &self.0;
        let access = access | sys::IBV_ACCESS_ZERO_BASED;
        let region = call(kernel, |table| table.reg_dm_mr).and_then(|register| {
            // SAFETY: the caller keeps the domain alive, and `self` the memory.
            Handle::new(unsafe { register(pd, handle.get(), offset, len as usize, access) })
        });
        let region = region.map_err(kernel.refused("register device memory"))?;
        let destroy = kernel.context.api.ibv_dereg_mr;
        // SAFETY: the region is new. With mlx5 its `rkey` is its `lkey`.
        Ok(unsafe { ((*region.get()).lkey, Owned::new(kernel, region, destroy)) })
    }

    fn copied(&self, returned: i32) -> Result<()> {
        status(returned).map_err(self.0.kernel.refused("copy device memory"))?;
        self.0.kernel.listener.hub.check()
    }
}

impl Resource for DevxMemory {
    fn release(self: Box<Self>) -> Result<()> {
        self.0.destroy()
    }
}

/// libmlx5 reaches the caller's bytes as dwords, so they pass through aligned ones.
impl CardMemory for DevxMemory {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let (memory, mut dwords) = (self.0.handle.get(), vec![0u32; into.len().div_ceil(4)]);
        // SAFETY: `self` keeps the memory, whose bounds libmlx5 checks; `dwords` is long enough.
        self.copied(unsafe {
            ((*memory).memcpy_from_dm)(dwords.as_mut_ptr().cast(), memory, offset, into.len())
        })?;
        into.copy_from_slice(&zerocopy::IntoBytes::as_bytes(&dwords[..])[..into.len()]);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let memory = self.0.handle.get();
        let dwords = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes));
        // SAFETY: `self` keeps the memory, whose bounds libmlx5 checks; it reads just `dwords`.
        let returned = unsafe {
            let len = size_of_val(&dwords[..]);
            ((*memory).memcpy_to_dm)(memory, offset, dwords.as_ptr().cast(), len)
        };
        // The mapping combines writes, which could otherwise wait in this core.
        barrier::flush_stores();
        self.copied(returned)
    }
}
