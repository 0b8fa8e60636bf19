//! The data path of a function.
#![allow(unused_variables)]

mod port;

use std::ptr::NonNull;
use std::time::Duration;

use mlx5_prm::{Cqc, Dctc, Eqc, Eqe, Mkc, Qpc, QpcExt, Rmpc};

pub(crate) use port::Port;

use crate::log::Log;
use crate::memory::dma::Dma;
use crate::memory::pages::Pages;
use crate::wire::packet::Address;

/// What the current capabilities say about the data path.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    /// `atomic_req_8B_endianness_mode`: replies to 8-byte atomics reach memory in host order.
    pub(crate) host_order_atomics: bool,
    /// `device_frequency_khz`, the rate of CQE timestamps.
    pub(crate) clock_khz: u32,
}

/// A queue's memory.
pub(crate) struct Ring {
    /// Starts at the queue's first byte.
    pub(crate) pages: Pages,
    /// The address of the doorbell record, with any umem resolved.
    pub(crate) record: u64,
}

/// The pages end before the queue that the context describes does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TooSmall;

/// Where a memory key's addresses lead.
pub(crate) enum Translation {
    /// The MTT, KLM or KSM entries of the command, as `access_mode` says; none for a physical key
    /// or one that a UMR will fill.
    Entries(Vec<u8>),
    /// A part of a umem, whose first byte is at `start_addr`.
    Umem(Pages),
    /// Nowhere, for any protection domain: reads give zeros and writes vanish.
    Null,
}

pub(crate) struct Engine {
    dma: Dma,
    log: Log,
    port: Port,
    settings: Settings,
}

/// What the firmware calls. It validates everything first, and chooses the numbers: low ones, as
/// tables are indexed by them. QPs, DC targets and Ethernet send queues share one number space.
/// Queries give `None`, and other calls do nothing, for a number that is not in use.
impl Engine {
    pub(crate) fn dma(&self) -> &Dma {
        &self.dma
    }
    pub(crate) fn dma_mut(&mut self) -> &mut Dma {
        &mut self.dma
    }
    pub(crate) fn log(&mut self) -> &mut Log {
        &mut self.log
    }
    pub(crate) fn port(&self) -> &Port {
        &self.port
    }
    pub(crate) fn port_mut(&mut self) -> &mut Port {
        &mut self.port
    }
    pub(crate) fn settings_mut(&mut self) -> &mut Settings {
        &mut self.settings
    }
    /// The fabric's clock.
    pub(crate) fn now(&self) -> Duration {
        Duration::ZERO
    }
    /// The free-running clock, in the units of CQE timestamps.
    pub(crate) fn ticks(&self) -> u64 {
        0
    }
    /// Forgets every object, UAR and RoCE address.
    pub(crate) fn reset(&mut self) {}
    /// Takes in the doorbells stored to UAR pages so far. To be called before commands run, as a
    /// card sees writes in order.
    pub(crate) fn catch_up(&mut self) {}
    /// Stops or resumes all work on queues, as when the device has failed.
    pub(crate) fn set_halted(&mut self, halted: bool) {}
    /// Changes the port's state, with its event.
    pub(crate) fn set_port_up(&mut self, up: bool) {}

    pub(crate) fn alloc_uar(&mut self, index: u32) {}
    pub(crate) fn dealloc_uar(&mut self, index: u32) {}
    /// A write to BAR0 at `offset` into UAR `index`.
    pub(crate) fn write_uar(&mut self, index: u32, offset: usize, bytes: &[u8]) {}

    pub(crate) fn create_eq(
        &mut self,
        eqn: u8,
        context: &Eqc,
        events: [u64; 4],
        pages: Pages,
    ) -> Result<(), TooSmall> {
        Ok(())
    }
    pub(crate) fn query_eq(&self, eqn: u8) -> Option<Eqc> {
        None
    }
    pub(crate) fn destroy_eq(&mut self, eqn: u8) {}
    /// Writes an event to every EQ that subscribes to its type, and interrupts. Returns whether any does.
    pub(crate) fn raise(&mut self, event: Eqe) -> bool {
        false
    }

    pub(crate) fn create_cq(
        &mut self,
        cqn: u32,
        context: &Cqc,
        ring: Ring,
    ) -> Result<(), TooSmall> {
        Ok(())
    }
    pub(crate) fn query_cq(&self, cqn: u32) -> Option<Cqc> {
        None
    }
    /// Takes `oi`, `cq_period` and `cq_max_count` from `context`.
    pub(crate) fn modify_cq(&mut self, cqn: u32, context: &Cqc) {}
    pub(crate) fn destroy_cq(&mut self, cqn: u32) {}

    pub(crate) fn create_key(&mut self, index: u32, context: &Mkc, translation: Translation) {}
    /// The context, with what UMRs have changed.
    pub(crate) fn query_key(&self, index: u32) -> Option<Mkc> {
        None
    }
    pub(crate) fn destroy_key(&mut self, index: u32) {}

    /// Creates a QP in the reset state. An Ethernet send queue is a QP of type `RAW_DATAGRAM`
    /// with no receive queue, whose WQEs complete and go nowhere.
    pub(crate) fn create_qp(
        &mut self,
        qpn: u32,
        context: &Qpc,
        extension: &QpcExt,
        ring: Ring,
    ) -> Result<(), TooSmall> {
        Ok(())
    }
    /// The context, with the present state, PSNs and counters.
    pub(crate) fn query_qp(&self, qpn: u32) -> Option<Qpc> {
        None
    }
    /// Takes on `context`, which is that of `query_qp` with the transition's fields and new
    /// `state` set. `next_rcv_psn` counts on entering RTR, `next_send_psn` on first entering RTS.
    pub(crate) fn modify_qp(&mut self, qpn: u32, context: &Qpc) {}
    pub(crate) fn destroy_qp(&mut self, qpn: u32) {}

    pub(crate) fn create_rmp(
        &mut self,
        rmpn: u32,
        context: &Rmpc,
        ring: Ring,
    ) -> Result<(), TooSmall> {
        Ok(())
    }
    pub(crate) fn query_rmp(&self, rmpn: u32) -> Option<Rmpc> {
        None
    }
    /// Asks for one event when fewer than `limit` WQEs remain.
    pub(crate) fn arm_rmp(&mut self, rmpn: u32, limit: u16) {}
    pub(crate) fn destroy_rmp(&mut self, rmpn: u32) {}

    pub(crate) fn create_dct(&mut self, dctn: u32, context: &Dctc) {}
    pub(crate) fn query_dct(&self, dctn: u32) -> Option<Dctc> {
        None
    }
    /// Ends every connection at once, and raises the event that says so.
    pub(crate) fn drain_dct(&mut self, dctn: u32) {}
    pub(crate) fn destroy_dct(&mut self, dctn: u32) {}
}

impl Engine {
    pub(crate) fn new(address: Address, seed: u64) -> Self {
        let port = Port { address, ethernet: false, up: true, gids: Default::default() };
        Self { dma: Dma::default(), log: Log::default(), port, settings: Settings::default() }
    }
    pub(crate) fn expose_uar(&mut self, index: u32) -> Option<NonNull<u8>> {
        None
    }
    pub(crate) fn set_interrupt(&mut self, vector: u32, handler: Option<Box<dyn FnMut() + Send>>) {}
}
