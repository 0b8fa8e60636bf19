//! The back end that shares a device with the kernel's driver, through libibverbs and libmlx5.
//!
//! [`sys`] declares the libraries and [`context`] opens a device with them; [`object`],
//! [`memory`], [`port`] and [`events`] do the rest. [`rdmacm`] declares librdmacm, which [`cm_id`]
//! makes safe and [`cm`] uses.

#![allow(unsafe_code)]

mod cm;
mod cm_id;
mod context;
mod counters;
#[cfg(test)]
mod declared;
mod events;
mod extended;
mod memory;
mod object;
mod port;
mod rdmacm;
mod sys;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use mlx5_prm::QueryVportStateIn;

use self::context::{Context, Handle, status};
use self::events::Listener;
pub(crate) use self::memory::verbs_region;
use self::memory::{DevxAttached, DevxDomain};
use self::object::{DevxObject, Kernel, Owned};
use super::cm::Manager;
use super::hub::EventHub;
use super::{Attached, Backend, CardMemory, Domain, RawObject, Resource, Server, Span, UarPage};
use crate::backend::{Writers, typed};
use crate::values::lock;
use crate::values::{Counters, Error, Gid, LocalAddress, Port, Result};

/// Each port of a card is a device of its own.
const PORT: u8 = 1;

#[derive(Debug)]
pub(crate) struct Devx {
    kernel: Arc<Kernel>,
    adopted_pd: Option<Handle<sys::ibv_pd>>,
    /// The domain of address handles and other verbs objects of ours, once one has been needed.
    address_pd: Mutex<Option<Owned<sys::ibv_pd>>>,
    server: Server,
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
        // SAFETY: the embedding program keeps the context open for as long as the device lives.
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

    fn with_own_pd<T>(&self, work: impl FnOnce(&Handle<sys::ibv_pd>) -> Result<T>) -> Result<T> {
        let mut slot = lock(&self.address_pd);
        let pd = slot.take().map_or_else(|| self.new_pd(), Ok)?;
        work(&slot.insert(pd).handle)
    }

    fn new_pd(&self) -> Result<Owned<sys::ibv_pd>> {
        let context = &self.kernel.context;
        // SAFETY: the context is open.
        let pd = Handle::new(unsafe { (context.api.ibv_alloc_pd)(context.get()) });
        let pd = pd.map_err(self.kernel.refused("allocate a protection domain"))?;
        // SAFETY: the domain is new.
        Ok(unsafe { Owned::new(&self.kernel, pd, context.api.ibv_dealloc_pd) })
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

    fn alloc_pd(&self) -> Result<(u32, Box<dyn Domain>)> {
        let pd = Box::new(match self.adopted_pd {
            Some(pd) => DevxDomain::Adopted(pd, self.kernel.clone()),
            None => DevxDomain::Own(self.new_pd()?),
        });
        match pd.number() {
            Ok(number) => Ok((number, pd)),
            Err(error) => pd.release().and(Err(error)),
        }
    }

    fn alloc_uar(&self, writers: Writers) -> Result<(UarPage, Box<dyn Resource>)> {
        object::alloc_uar(&self.kernel, writers)
    }

    fn attach(&self, memory: Span) -> Result<Box<dyn Attached>> {
        Ok(Box::new(DevxAttached(memory, self.kernel.clone())))
    }

    fn adopted_domain(&self) -> Option<usize> {
        self.adopted_pd.map(|pd| pd.get().addr())
    }

    fn completion_vectors(&self) -> u32 {
        // SAFETY: the context is open, and libibverbs writes this field only while opening it.
        unsafe { (*self.kernel.context.get()).num_comp_vectors }.max(1).unsigned_abs()
    }

    fn link_speed(&self) -> Result<Option<u32>> {
        Ok(port::speed(self.name()))
    }

    fn completion_eqn(&self, vector: u32) -> Result<u32> {
        let (context, mut eqn) = (&self.kernel.context, 0);
        // SAFETY: the context is open.
        let found =
            status(unsafe { (context.api.mlx5dv_devx_query_eqn)(context.get(), vector, &mut eqn) });
        found.map(|()| eqn).map_err(self.kernel.refused("find the completion event queue"))
    }

    fn port(&self) -> Result<Port> {
        port::query(&self.kernel)
    }

    fn pkeys(&self) -> Result<Vec<u16>> {
        port::pkeys(&self.kernel)
    }

    fn traffic_class(&self) -> Option<u8> {
        port::traffic_class(self.name())
    }

    fn counter_set(&self) -> Result<u8> {
        self.with_own_pd(|pd| counters::of_port(&self.kernel, pd))
    }

    fn counters(&self) -> Result<Counters> {
        counters::read(self.name())
    }

    fn clock(&self) -> Result<u64> {
        extended::clock(&self.kernel)
    }

    fn alloc_card_memory(&self, len: usize) -> Result<Box<dyn CardMemory>> {
        Ok(Box::new(extended::DevxMemory::new(&self.kernel, len)?))
    }

    fn resolve_mac(&self, local: &LocalAddress, remote: Gid, _: [u8; 6]) -> Result<[u8; 6]> {
        self.with_own_pd(|pd| port::resolve_mac(&self.kernel, pd, local, remote))
    }

    fn connection_manager(&self) -> Option<&dyn Manager> {
        Some(&self.kernel)
    }

    fn hub(&self) -> &EventHub {
        &self.kernel.listener.hub
    }

    fn collect_events(&self) {
        self.kernel.listener.gather();
    }
}
