//! Memory regions.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use mlx5::raw::{self, Key};
use mlx5::{Access, Feature};

use super::{Dm, Pd};
use crate::abi::*;
use crate::boundary::{Errno, Result, lacks, lock, require};
use crate::registry::{self, Object, Public};

/// The driver's rights for verbs' flags.
#[inline]
pub(crate) fn rights(flags: u32) -> Access {
    [
        (IBV_ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
        (IBV_ACCESS_REMOTE_WRITE, Access::REMOTE_WRITE),
        (IBV_ACCESS_REMOTE_READ, Access::REMOTE_READ),
        (IBV_ACCESS_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
    ]
    .into_iter()
    .filter_map(|(flag, right)| (flags & flag != 0).then_some(right))
    .collect()
}

/// The rights of a region, checked as Linux's `ib_check_mr_access` does.
fn region_rights(pd: &Pd, flags: u32) -> Result<Access> {
    /// The rights to flush, of later releases.
    const FLUSH: u32 = 0x300;
    const KNOWN: u32 = (IBV_ACCESS_HUGETLB << 1) - 1;

    let access = rights(flags);
    let unknown = flags & !(KNOWN | FLUSH | IBV_ACCESS_OPTIONAL_RANGE);
    require(unknown == 0, format_args!("a region has the unknown access flags {unknown:#x}"))?;
    require(
        access.contains(Access::LOCAL_WRITE)
            || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
        "a region that peers may write or apply atomics to needs IBV_ACCESS_LOCAL_WRITE too",
    )?;
    if flags & (IBV_ACCESS_ON_DEMAND | FLUSH) != 0 {
        return Err(lacks("on-demand paging, or flushing a region"));
    }
    let relaxed = flags & IBV_ACCESS_RELAXED_ORDERING != 0
        && pd.context.device.caps().supports(Feature::RelaxedOrdering);
    Ok(if relaxed { access | Access::RELAXED_ORDERING } else { access })
}

/// What a region's key stands for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Backing {
    Host { start: usize, len: usize, address: u64 },
    DmaBuf { fd: c_int, offset: u64, len: usize, address: u64 },
}

impl Backing {
    pub(crate) fn host(start: *mut c_void, len: usize, address: u64) -> Self {
        Self::Host { start: start.expose_provenance(), len, address }
    }

    fn register(self, pd: &Pd, flags: u32) -> Result<Key> {
        let access = region_rights(pd, flags)?;
        let (Self::Host { len, address, .. } | Self::DmaBuf { len, address, .. }) = self;
        let address = if flags & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { address };
        require(len > 0, "a region cannot be empty")?;
        require(address.checked_add(len as u64 - 1).is_some(), "a region's addresses wrap")?;
        match self {
            Self::Host { start, .. } => {
                let start = NonNull::new(ptr::with_exposed_provenance_mut(start));
                // SAFETY: the memory is the program's, and the domain has only keys like this one.
                Ok(unsafe {
                    Key::new(&pd.domain, start.ok_or(Errno::FAULT)?, len, address, access)
                }?)
            }
            Self::DmaBuf { fd: ..0, .. } => Err(Errno::BADF.into()),
            // SAFETY: as above; and the program keeps the descriptor open during the call.
            Self::DmaBuf { fd, offset, .. } => Ok(unsafe {
                Key::of_dma_buf(
                    &pd.domain,
                    BorrowedFd::borrow_raw(fd),
                    offset,
                    len,
                    address,
                    access,
                )
            }?),
        }
    }
}

pub(crate) struct Mr {
    public: Public<ibv_mr>,
    pub(crate) handle: u32,
    state: Mutex<State>,
}

struct State {
    /// What destroys the key: a [`Key`], unless it is device memory. An import has nothing.
    key: Box<dyn Any + Send + Sync>,
    value: u32,
    len: usize,
    /// What it can be registered again from: host memory and its access flags.
    origin: Option<(Backing, u32)>,
    pd: Arc<Pd>,
}

impl State {
    fn new(pd: Arc<Pd>, backing: Backing, flags: u32) -> Result<Self> {
        let key = backing.register(&pd, flags)?;
        let (len, origin) = match backing {
            Backing::Host { len, .. } => (len, Some((backing, flags))),
            Backing::DmaBuf { len, .. } => (len, None),
        };
        Ok(Self { value: key.value(), key: Box::new(key), len, origin, pd })
    }

    fn public(&self, handle: u32) -> ibv_mr {
        let addr = match self.origin {
            Some((Backing::Host { start, .. }, _)) => ptr::with_exposed_provenance_mut(start),
            _ => ptr::null_mut(),
        };
        let (context, pd) = (self.pd.context.public(), self.pd.public());
        ibv_mr { context, pd, addr, length: self.len, handle, lkey: self.value, rkey: self.value }
    }
}

impl Mr {
    pub(crate) fn new(pd: Arc<Pd>, backing: Backing, flags: u32) -> Result<Self> {
        let (state, handle) = (State::new(pd, backing, flags)?, registry::next_handle());
        let mut public = state.public(handle);
        if let Backing::DmaBuf { offset, .. } = backing {
            public.addr = ptr::without_provenance_mut(offset as usize);
        }
        Ok(Self { public: Public::new(public), handle, state: state.into() })
    }

    /// A region of device memory, whose addresses start at 0.
    pub(crate) fn on_card(
        pd: Arc<Pd>,
        dm: Arc<Dm>,
        offset: u64,
        len: usize,
        flags: u32,
    ) -> Result<Self> {
        require(
            flags & IBV_ACCESS_ZERO_BASED != 0,
            "a region of device memory needs IBV_ACCESS_ZERO_BASED",
        )?;
        pd.context.check_owns(&dm.context, Dm::KIND)?;
        dm.check_range(offset, len, Errno::INVAL)?;
        let access = region_rights(&pd, flags)? - Access::RELAXED_ORDERING;
        let (value, key): (_, Box<dyn Any + Send + Sync>) = if len == 0 {
            // Linux allows it. A closed window is a key that reaches nothing.
            raw::window(&pd.domain, false).map(|(key, value)| (value, Box::new((key, dm)) as _))?
        } else {
            let region = dm.memory.register(&pd.domain, offset, len as u64, access)?;
            (region.remote().key(), Box::new((region, dm)))
        };
        let (state, handle) =
            (State { key, value, len, origin: None, pd }, registry::next_handle());
        Ok(Self { public: Public::new(state.public(handle)), handle, state: state.into() })
    }

    /// Another handle to the same key, for a context that was imported from this region's.
    pub(crate) fn import(&self, pd: Arc<Pd>) -> Result<Self> {
        let State { value, len, pd: ref own, .. } = *lock(&self.state);
        require(own.handle == pd.handle, "the region belongs to another PD")?;
        let state = State { key: Box::new(()), value, len, origin: None, pd };
        Ok(Self {
            public: Public::new(state.public(self.handle)),
            handle: self.handle,
            state: state.into(),
        })
    }

    /// Registers it again, with whichever of these are given. If that fails, it is as it was.
    pub(crate) fn change(
        &self,
        pd: Option<Arc<Pd>>,
        backing: Option<Backing>,
        flags: Option<u32>,
    ) -> Result {
        let mut state = lock(&self.state);
        let (old_backing, old_flags) =
            state.origin.ok_or_else(|| lacks("registering anything but host memory again"))?;
        let pd = pd.unwrap_or_else(|| state.pd.clone());
        state.pd.context.check_owns(&pd.context, Pd::KIND)?;
        let new = State::new(pd, backing.unwrap_or(old_backing), flags.unwrap_or(old_flags))?;
        let State { key: old, .. } = std::mem::replace(&mut *state, new);
        if let (Some(key), Ok(old)) = (state.key.downcast_mut::<Key>(), old.downcast()) {
            key.succeed(*old);
            state.value = key.value();
        }
        // SAFETY: the program does not use a region while it registers it again.
        unsafe { self.public().write(state.public(self.handle)) };
        Ok(())
    }
}

impl Object for Mr {
    type C = ibv_mr;
    const KIND: &'static str = "MR";

    fn public(&self) -> *mut ibv_mr {
        self.public.get()
    }
}
