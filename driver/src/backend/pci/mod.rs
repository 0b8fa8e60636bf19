//! The back end that is the function's only driver, on a card through VFIO or on the model.
//!
//! From the bottom: [`bus`] is the platform; [`function`] keeps the IOMMU mappings and decides
//! when the function has failed; [`command`], [`pages`] and [`eq`] are the three conversations
//! with firmware, which [`boot`] starts and [`firmware`] keeps going; [`object`], [`memory`] and
//! [`port`] do what the kernel would.

mod boot;
pub(crate) mod bus;
mod card_memory;
mod command;
mod eq;
mod firmware;
mod function;
mod iova;
mod memory;
mod object;
mod pages;
mod port;
mod shared;
mod speed;

use std::collections::HashMap;
use std::sync::Arc;

use mlx5_prm::{AllocPdIn, AllocQCounterIn, AllocUarIn, QueryQCounterIn};

use self::bus::Bus;
use self::card_memory::{PciMemory, TakenPages};
use self::firmware::Firmware;
use self::memory::{PciAttached, PciDomain};
use self::object::PciObject;
use self::port::Link;
use super::hub::EventHub;
use super::{
    ADAPTER_PAGE, Attached, Backend, CardMemory, Domain, RawObject, Resource, Server, Span, UarPage,
};
use crate::backend::{Identity, Writers};
use crate::values::{Counters, Error, Gid, LocalAddress, Port, Result};

/// What the caller chooses for a function that no kernel driver runs.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) command_timeout: std::time::Duration,
    pub(crate) ip_address: Option<std::net::IpAddr>,
    pub(crate) gid_entries: u8,
    pub(crate) neighbours: HashMap<Gid, [u8; 6]>,
}

/// A UAR's other two BlueFlame registers are for the fast path, which no driver uses.
const REGISTERS_PER_UAR: usize = 2;

#[derive(Debug)]
pub(crate) struct Pci {
    firmware: Arc<Firmware>,
    link: Link,
    neighbours: HashMap<Gid, [u8; 6]>,
    /// The port's set of counters, on a card that has any.
    counters: Option<PciObject>,
    card_pages: TakenPages,
    server: Server,
}

impl Pci {
    /// Resets the function and starts it.
    pub(crate) fn open(bus: impl Bus + 'static, options: &Settings) -> Result<Self> {
        let firmware = Arc::new(Firmware::start(Box::new(bus), options.command_timeout)?);
        let served = firmware.clone();
        let server = Server::spawn(move || served.serve())?;
        // From here on any command may need pages, which the thread gives.
        let neighbours = options.neighbours.clone();
        let mut pci = Self {
            firmware,
            link: Link::InfiniBand,
            neighbours,
            counters: None,
            card_pages: TakenPages::default(),
            server,
        };
        if pci.firmware.caps.max_qp_cnt().value() > 0 {
            pci.counters = Some(PciObject::own(&pci.firmware, &AllocQCounterIn::new(), &[])?);
        }
        pci.link = Link::open(&pci.firmware, options.ip_address, options.gid_entries)?;
        Ok(pci)
    }

    pub(crate) fn identity(&self) -> Result<Identity> {
        self.firmware.function().identity()
    }
}

impl Drop for Pci {
    fn drop(&mut self) {
        self.link.close(&self.firmware);
        // If this fails, stopping the firmware frees the set.
        let _ = self.counters.as_ref().map(PciObject::destroy);
        self.firmware.stop_serving();
        self.server.join();
        // If firmware will not stop in good order, dropping it resets the function.
        let _ = self.firmware.stop();
    }
}

impl Backend for Pci {
    fn general(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.firmware.queue.execute(input, output)
    }

    fn create(&self, input: &[u8], output: &mut [u8]) -> Result<Box<dyn RawObject>> {
        Ok(Box::new(PciObject::create(&self.firmware, input, output)?))
    }

    fn alloc_pd(&self) -> Result<(u32, Box<dyn Domain>)> {
        let pd = PciObject::own(&self.firmware, &AllocPdIn::new(), &[])?;
        Ok((pd.number(), Box::new(PciDomain(pd))))
    }

    fn alloc_uar(&self, _: Writers) -> Result<(UarPage, Box<dyn Resource>)> {
        let (function, caps) = (self.firmware.function(), &self.firmware.caps);
        let uar = Box::new(PciObject::own(&self.firmware, &AllocUarIn::new(), &[])?);
        let base = function.uar_page(uar.number()).inspect_err(|_| _ = uar.destroy())?;

        let first = mlx5_prm::UarPage::BLUE_FLAME.byte_offset();
        let room = (ADAPTER_PAGE - first) / REGISTERS_PER_UAR;
        let size = caps.log_bf_reg_size().count() as usize;
        let write_combining =
            caps.bf() && function.bus.combines_writes() && (128..=room).contains(&size);
        let count = if write_combining { REGISTERS_PER_UAR } else { 1 };
        let registers = (0..count).map(|index| first + index * size).collect();
        Ok((UarPage { id: uar.number(), base, registers, write_combining }, uar))
    }

    fn attach(&self, memory: Span) -> Result<Box<dyn Attached>> {
        Ok(Box::new(PciAttached::new(&self.firmware, memory)?))
    }

    fn completion_eqn(&self, _vector: u32) -> Result<u32> {
        Ok(self.firmware.eqs.completions.number.into())
    }

    fn port(&self) -> Result<Port> {
        self.link.query(&self.firmware.queue)
    }

    fn link_speed(&self) -> Result<Option<u32>> {
        self.link.speed(&self.firmware.queue)
    }

    fn pkeys(&self) -> Result<Vec<u16>> {
        port::pkeys(&self.firmware)
    }

    fn counter_set(&self) -> Result<u8> {
        Ok(self.counters.as_ref().map_or(0, |set| set.number() as u8))
    }

    fn counters(&self) -> Result<Counters> {
        let query = QueryQCounterIn::new().with_counter_set_id(self.counter_set()?);
        Ok(Counters::of(&self.firmware.queue.run(&query)?))
    }

    fn clock(&self) -> Result<u64> {
        self.firmware.function().clock()
    }

    fn alloc_card_memory(&self, len: usize) -> Result<Box<dyn CardMemory>> {
        Ok(Box::new(PciMemory::new(&self.firmware, &self.card_pages, len)?))
    }

    fn resolve_mac(&self, local: &LocalAddress, remote: Gid, claimed: [u8; 6]) -> Result<[u8; 6]> {
        (Some(claimed).filter(|&mac| mac != [0; 6]))
            .or_else(|| (remote == local.gid).then_some(local.mac))
            .or_else(|| self.neighbours.get(&remote).copied())
            .or_else(|| self.firmware.function().bus.neighbour(remote))
            .or_else(|| remote.embedded_mac(local.gid))
            .ok_or_else(|| {
                Error::Address(format!(
                    "the endpoint at {remote} has no MAC address, and without a kernel there is no \
                     way to find it; set the endpoint's `mac` to the peer's or the router's, or \
                     give it to `OpenOptions::neighbour`"
                ))
            })
    }

    fn hub(&self) -> &EventHub {
        &self.firmware.function().hub
    }

    fn collect_events(&self) {
        self.firmware.collect_events();
    }

    fn refresh(&self) {
        self.firmware.dispatch_events();
        // A failure is recorded in the hub.
        let _ = self.firmware.function().check_health();
    }
}
