//! Protection domains, thread domains, and the parent domains that join the two.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5::raw::Umem;

use crate::abi::*;
use crate::boundary::{Errno, Result, given, require};
use crate::context::Context;
use crate::registry::{self, Object, Public};

pub(crate) struct Pd {
    public: Public<ibv_pd>,
    pub(crate) domain: mlx5::Pd,
    /// The same for a domain and for its imports.
    pub(crate) handle: u32,
    pub(crate) context: Arc<Context>,
    /// Of a parent domain.
    _base: Option<Arc<Pd>>,
    thread: Option<Arc<Td>>,
    allocator: Option<Allocator>,
}

impl Pd {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let domain = mlx5::Pd::new(&context.device)?;
        Ok(Self::over(context, domain, registry::next_handle()))
    }

    pub(crate) fn over(context: Arc<Context>, domain: mlx5::Pd, handle: u32) -> Self {
        let public = Public::new(ibv_pd { context: context.public(), handle });
        Self { public, domain, handle, context, _base: None, thread: None, allocator: None }
    }

    pub(crate) fn parent(
        context: Arc<Context>,
        attr: &ibv_parent_domain_init_attr,
    ) -> Result<Self> {
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
        require(attr.comp_mask & !known == 0, "a parent domain's `comp_mask` has an unknown bit")?;
        let (base, thread) = (registry::find::<Self>(attr.pd)?, registry::find_optional(attr.td)?);
        context.check_owns(&base.context, Self::KIND)?;
        let has = |bit| attr.comp_mask & bit != 0;
        let allocator = match has(IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) {
            true => Some(Allocator {
                alloc: given(attr.alloc)?,
                free: given(attr.free)?,
                context: match has(IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) {
                    true => attr.pd_context.expose_provenance(),
                    false => 0,
                },
            }),
            false => None,
        };
        let plain = Self::over(context, base.domain.clone(), base.handle);
        Ok(Self { _base: Some(base), thread, allocator, ..plain })
    }

    /// Whether its queues may be used by several threads at once.
    pub(crate) fn needs_locks(&self) -> bool {
        self.thread.is_none() && !self.context.single_threaded
    }

    /// Zeroed memory for the rings of a `resource`, from the program's allocator if it has one.
    pub(crate) fn ring_memory(&self, len: usize, resource: u64) -> Result<Umem> {
        const USE_DEFAULT: usize = usize::MAX;

        let device = &self.context.device;
        let Some(allocator) = self.allocator else { return Ok(Umem::new(device, len)?) };
        let (pd, page) = (self.public(), rustix::param::page_size());
        let len = len.next_multiple_of(page);
        // SAFETY: the program gave the function for this.
        let start = unsafe { (allocator.alloc)(pd, allocator.context(), len, page, resource) };
        if start.addr() == USE_DEFAULT {
            return Ok(Umem::new(device, len)?);
        }
        let start = NonNull::new(start.cast::<u8>()).ok_or(Errno::NOMEM)?;
        let (pd, address) = (pd.expose_provenance(), start.as_ptr().expose_provenance());
        let owner = Allocation { allocator, pd, address, resource };
        require(address.is_multiple_of(page), "the allocator's memory is not aligned as asked")?;
        // SAFETY: the bytes are ours until `owner` gives them back.
        unsafe {
            start.write_bytes(0, len);
            Ok(Umem::from_raw_parts(device, start, len, owner)?)
        }
    }
}

impl Object for Pd {
    type C = ibv_pd;
    const KIND: &'static str = "PD";

    fn public(&self) -> *mut ibv_pd {
        self.public.get()
    }
}

/// The functions with which a parent domain's program provides memory for rings.
#[derive(Clone, Copy)]
struct Allocator {
    alloc: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    free: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64),
    context: usize,
}

impl Allocator {
    fn context(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.context)
    }
}

struct Allocation {
    allocator: Allocator,
    pd: usize,
    address: usize,
    resource: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        use std::ptr::with_exposed_provenance_mut as at;

        let Self { allocator, pd, address, resource } = *self;
        // SAFETY: the memory came from this allocator, and its queue still keeps the domain.
        unsafe { (allocator.free)(at(pd), allocator.context(), at(address), resource) };
    }
}

/// The program's promise that one thread at a time uses the queues of a parent domain.
pub(crate) struct Td(Public<ibv_td>);

impl Td {
    pub(crate) fn new(context: &Context) -> Self {
        Self(Public::new(ibv_td { context: context.public() }))
    }
}

impl Object for Td {
    type C = ibv_td;
    const KIND: &'static str = "thread domain";

    fn public(&self) -> *mut ibv_td {
        self.0.get()
    }
}
