//! The back end that shares a device with the kernel's driver, through libibverbs and libmlx5.
//!
//! [`sys`] declares the libraries and [`context`] opens a device with them; [`object`], [`port`]
//! and [`events`] do the rest.

mod context;
#[cfg(test)]
mod declared;
mod events;
mod object;
mod port;
mod sys;

use std::ffi::c_void;
use std::mem;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use mlx5_prm::QueryVportStateIn;

use self::context::{Context, Handle, status};
use self::events::Listener;
use self::object::{DevxObject, Kernel, Owned};
use super::hub::EventHub;
use super::{Backend, Memory, RawObject, Resource, Server, UarPage, VerbsRegion};
use crate::backend::typed;
use crate::values::lock;
use crate::values::{Error, Gid, LocalAddress, Port, Result};

/// Each port of a card is a device of its own.
const PORT: u8 = 1;

#[derive(Debug)]
pub(crate) struct Devx {
    kernel: Arc<Kernel>,
    adopted_pd: Option<Handle<sys::ibv_pd>>,
    /// The domain of address handles, once one has been needed.
    address_pd: Mutex<Option<Owned<sys::ibv_pd>>>,
    server: Server,
}

/// What the embedding program owns, and destroys itself.
#[derive(Debug)]
struct Adopted;

impl Resource for Adopted {
    fn release(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Devx {
    pub(crate) fn open(name: &str) -> Result<Self> {
        let context = Arc::new(Context::open(name)?);
        Self::new(context.clone(), context, None)
    }

    /// # Safety
    ///
    /// As for [`Device::from_verbs`](crate::Device::from_verbs).
    pub(crate) unsafe fn adopt(
        context: NonNull<c_void>,
        pd: Option<NonNull<c_void>>,
    ) -> Result<Self> {
        let (context, pd) = (context.cast(), pd.map(NonNull::cast::<sys::ibv_pd>));
        // SAFETY: the domain is alive.
        if pd.is_some_and(|pd| unsafe { (*pd.as_ptr()).context } != context.as_ptr()) {
            return Err(Error::invalid("the ibv_pd belongs to another ibv_context"));
        }
        // SAFETY: the caller's promise.
        let context = unsafe { Context::adopt(context) }?;
        // The events on the adopted context's queue are its owner's to read.
        let queue = context.sibling()?;
        let devx = Self::new(context.into(), queue.into(), pd.map(Handle::from))?;
        // The kernel passes this on from DEVX contexts only.
        match typed(&QueryVportStateIn::new(), &[], |input, output| devx.general(input, output)) {
            Err(Error::NotPermitted { .. }) => {
                Err(Error::DevxDisabled { name: devx.name().into() })
            }
            _ => Ok(devx),
        }
    }

    fn new(
        context: Arc<Context>,
        queue: Arc<Context>,
        adopted_pd: Option<Handle<sys::ibv_pd>>,
    ) -> Result<Self> {
        let kernel = Arc::new(Kernel { listener: Listener::new(context.clone(), queue)?, context });
        let served = kernel.clone();
        let server = Server::spawn(move || served.listener.serve())?;
        Ok(Self { kernel, adopted_pd, address_pd: Mutex::default(), server })
    }

    pub(crate) fn name(&self) -> &str {
        &self.kernel.context.name
    }

    fn new_pd(&self) -> Result<Owned<sys::ibv_pd>> {
        let context = &self.kernel.context;
        // SAFETY: the context is open.
        let pd = Handle::new(unsafe { (context.api.ibv_alloc_pd)(context.get()) });
        let pd = pd.map_err(self.kernel.refused("allocate a protection domain"))?;
        // SAFETY: the domain is new.
        Ok(unsafe { Owned::new(&self.kernel, pd, context.api.ibv_dealloc_pd) })
    }

    fn number_of(&self, pd: &Handle<sys::ibv_pd>) -> Result<u32> {
        // SAFETY: zeros are a value of both structures, and the domain is alive.
        let number = unsafe {
            let (mut found, mut request): (sys::mlx5dv_pd, sys::mlx5dv_obj) = mem::zeroed();
            (request.pd_in, request.pd_out) = (pd.get(), &raw mut found);
            let export = self.kernel.context.api.mlx5dv_init_obj;
            status(export(&mut request, sys::MLX5DV_OBJ_PD)).map(|()| found.pdn)
        };
        number.map_err(Error::io("read a protection domain's number"))
    }
}

impl Drop for Devx {
    fn drop(&mut self) {
        self.kernel.listener.stop();
        self.server.join();
        // If this fails, closing the context frees the domain.
        let _ = lock(&self.address_pd).take().map(Owned::destroy);
    }
}

impl Backend for Devx {
    fn general(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        let context = &self.kernel.context;
        self.kernel.command(input, output, |input, in_len, output, out_len| {
            let run = context.api.mlx5dv_devx_general_cmd;
            // SAFETY: the context is open, and the mailboxes have those lengths.
            status(unsafe { run(context.get(), input, in_len, output, out_len) })
        })
    }

    fn create(&self, input: &[u8], output: &mut [u8]) -> Result<Box<dyn RawObject>> {
        Ok(Box::new(DevxObject::create(&self.kernel, input, output)?))
    }

    fn alloc_pd(&self) -> Result<(u32, Box<dyn Resource>)> {
        if let Some(pd) = &self.adopted_pd {
            return Ok((self.number_of(pd)?, Box::new(Adopted)));
        }
        let pd = self.new_pd()?;
        match self.number_of(&pd.handle) {
            Ok(number) => Ok((number, Box::new(pd))),
            Err(error) => pd.destroy().and(Err(error)),
        }
    }

    fn alloc_uar(&self) -> Result<(UarPage, Box<dyn Resource>)> {
        object::alloc_uar(&self.kernel)
    }

    unsafe fn register(
        &self,
        memory: Memory<'_>,
        device_writes: bool,
    ) -> Result<(u32, Box<dyn Resource>)> {
        // SAFETY: the caller's promise.
        unsafe { object::register(&self.kernel, memory, device_writes) }
    }

    unsafe fn verbs_region(&self, region: NonNull<c_void>) -> Option<VerbsRegion> {
        // SAFETY: the caller's promise.
        let region = unsafe { region.cast::<sys::ibv_mr>().as_ref() };
        (region.pd == self.adopted_pd.as_ref()?.get()).then(|| VerbsRegion {
            address: region.addr.addr() as u64,
            len: region.length as u64,
            local_key: region.lkey,
            remote_key: region.rkey,
        })
    }

    fn completion_eqn(&self) -> Result<u32> {
        let (context, mut eqn) = (&self.kernel.context, 0);
        // SAFETY: the context is open.
        let found =
            status(unsafe { (context.api.mlx5dv_devx_query_eqn)(context.get(), 0, &mut eqn) });
        found.map(|()| eqn).map_err(self.kernel.refused("find the completion event queue"))
    }

    fn port(&self) -> Result<Port> {
        port::query(&self.kernel)
    }

    fn resolve_mac(&self, local: &LocalAddress, remote: Gid, _: [u8; 6]) -> Result<[u8; 6]> {
        let mut slot = lock(&self.address_pd);
        let pd = slot.take().map_or_else(|| self.new_pd(), Ok)?;
        port::resolve_mac(&self.kernel, &slot.insert(pd).handle, local, remote)
    }

    fn hub(&self) -> &EventHub {
        &self.kernel.listener.hub
    }

    fn refresh(&self) {
        self.kernel.listener.gather();
    }
}
