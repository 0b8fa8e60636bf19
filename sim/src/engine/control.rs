//! What the firmware calls.
//!
//! It validates everything first, and chooses the numbers: low ones, as tables are indexed by
//! them. QPs, DC targets and Ethernet send queues share one number space. Queries give `None`, and
//! other calls do nothing, for a number that is not in use.

use mlx5_prm::{
    BitSet, Cqc, Dctc, Eqc, Eqe, EqePort, EventData, EventType, Mkc, PortChange, Qpc, QpcExt, Rmpc,
    u4, u24,
};

use super::counters::{CounterSets, PortCounts};
use super::cq::Cq;
use super::dct::Dct;
use super::eq::{Eq, Handler};
use super::qp::Qp;
use super::receive::Rmp;
use super::uar::Uar;
use super::{Conditions, Engine, Port, Ring, Settings, TooSmall, Translation};
use crate::log::Log;
use crate::memory::DeviceMemory;
use crate::memory::dma::Dma;
use crate::memory::keys::Key;
use crate::memory::pages::Pages;
use crate::transport::{Role, Transport};

impl Engine {
    pub(crate) fn dma(&self) -> &Dma {
        &self.core.memory.dma
    }

    pub(crate) fn dma_mut(&mut self) -> &mut Dma {
        self.core.memory.settle_all();
        &mut self.core.memory.dma
    }

    pub(crate) fn log(&mut self) -> &mut Log {
        &mut self.core.log
    }

    pub(crate) fn port(&self) -> &Port {
        &self.core.port
    }

    pub(crate) fn port_mut(&mut self) -> &mut Port {
        &mut self.core.port
    }

    pub(crate) fn settings_mut(&mut self) -> &mut Settings {
        &mut self.core.settings
    }

    pub(crate) fn conditions_mut(&mut self) -> &mut Conditions {
        &mut self.core.conditions
    }

    /// The free-running clock, in the units of CQE timestamps.
    pub(crate) fn ticks(&self) -> u64 {
        self.core.ticks
    }

    /// Forgets every object, UAR and RoCE address.
    pub(crate) fn reset(&mut self) {
        let core = &mut self.core;
        core.memory.settle_all();
        (core.memory.keys, core.cqs, core.rmps, core.events.queues, core.port.gids) =
            Default::default();
        (core.open_blocks, core.doomed, core.flushing, core.lingering) = Default::default();
        (core.memory.device, core.held_events, core.counters) = Default::default();
        (self.qps, self.dcts, self.schedule, self.management_qp) = Default::default();
        self.groups.members.clear();
        self.uars.reset();
    }

    /// Stops or resumes all work on queues, as when the device has failed.
    pub(crate) fn set_halted(&mut self, halted: bool) {
        self.halted = halted;
    }

    /// Changes the port's state, with its event.
    pub(crate) fn set_port_up(&mut self, up: bool) {
        if std::mem::replace(&mut self.core.port.up, up) != up {
            self.core.port_counts.times_down += u64::from(!up);
            self.announce(if up { PortChange::ACTIVE } else { PortChange::DOWN });
        }
    }

    pub(crate) fn announce(&mut self, change: PortChange) {
        let data = EventData::new().with_port(EqePort::new().with_port_num(u4::new(1)));
        let event = Eqe::new().with_event_type(EventType::PORT_CHANGE).with_port_change(change);
        self.raise(event.with_event_data(data));
    }

    pub(crate) fn counter_sets(&mut self) -> &mut CounterSets {
        &mut self.core.counters
    }

    pub(crate) fn port_counts(&self) -> &PortCounts {
        &self.core.port_counts
    }

    pub(crate) fn device_memory(&mut self) -> &mut DeviceMemory {
        &mut self.core.memory.device
    }

    /// Sets a QP's `mmo`, which lasts until it is reset.
    pub(crate) fn allow_copies(&mut self, qpn: u32, allowed: bool) {
        if let Some(requester) = self.qps.get_mut(qpn).and_then(|qp| qp.requester.as_mut()) {
            requester.copies = allowed;
        }
    }

    pub(crate) fn allows_copies(&self, qpn: u32) -> bool {
        self.qps.get(qpn).and_then(|qp| qp.requester.as_ref()).is_some_and(|sender| sender.copies)
    }

    /// The `lag_tx_port_affinity` of each QP.
    pub(crate) fn affinities(&self) -> impl Iterator<Item = u8> {
        self.qps.values().map(|qp| qp.context.lag_tx_port_affinity().value())
    }

    /// Returns the handler that is replaced.
    pub(crate) fn set_interrupt(
        &mut self,
        vector: u32,
        handler: Option<Handler>,
    ) -> Option<Handler> {
        match handler {
            Some(handler) => self.core.events.handlers.insert(vector, handler),
            None => self.core.events.handlers.remove(&vector),
        }
    }

    pub(crate) fn alloc_uar(&mut self, index: u32) {
        self.uars.allocated.insert(index, Uar::default());
    }

    pub(crate) fn dealloc_uar(&mut self, index: u32) {
        self.take_doorbells(index);
        self.uars.free(index);
    }

    pub(crate) fn create_eq(
        &mut self,
        eqn: u8,
        context: &Eqc,
        events: BitSet<EventType, 256>,
        pages: Pages,
    ) -> Result<(), TooSmall> {
        self.core.events.queues.insert(eqn, Eq::new(context, events, &pages)?);
        Ok(())
    }

    pub(crate) fn query_eq(&self, eqn: u8) -> Option<Eqc> {
        self.core.events.queues.get(&eqn).map(|eq| eq.context)
    }

    pub(crate) fn destroy_eq(&mut self, eqn: u8) {
        if let Some(context) = self.query_eq(eqn) {
            self.take_doorbells(context.uar_page().value());
        }
        self.core.events.queues.remove(&eqn);
    }

    /// Writes an event to every EQ that subscribes to its type, and interrupts. Returns whether
    /// any does.
    pub(crate) fn raise(&mut self, event: Eqe) -> bool {
        self.core.raise(event)
    }

    pub(crate) fn create_cq(
        &mut self,
        cqn: u32,
        context: &Cqc,
        ring: Ring,
    ) -> Result<(), TooSmall> {
        self.core.cqs.insert(cqn, Cq::new(&self.core, cqn, context, &ring)?);
        if let Some(uar) = self.uars.allocated.get_mut(context.uar_page().value()) {
            uar.cqs.add(cqn);
        }
        Ok(())
    }

    pub(crate) fn query_cq(&self, cqn: u32) -> Option<Cqc> {
        self.core.cqs.get(cqn).map(Cq::query)
    }

    /// Takes `oi`, `cq_period` and `cq_max_count` from `context`.
    pub(crate) fn modify_cq(&mut self, cqn: u32, context: &Cqc) {
        if let Some(cq) = self.core.cqs.get_mut(cqn) {
            cq.context = (cq.context.with_oi(context.oi()))
                .with_cq_period(context.cq_period())
                .with_cq_max_count(context.cq_max_count());
        }
        self.core.review(cqn);
    }

    /// Moves a CQ to `pages`, unless its unread entries forbid that.
    pub(crate) fn resize_cq(&mut self, cqn: u32, context: &Cqc, pages: Pages) -> bool {
        self.core.resize_cq(cqn, context, pages)
    }

    pub(crate) fn destroy_cq(&mut self, cqn: u32) {
        let Some(index) = self.core.cqs.get(cqn).map(|cq| cq.context.uar_page().value()) else {
            return;
        };
        self.take_doorbells(index);
        self.core.release_event(cqn);
        self.core.cqs.remove(cqn);
        if let Some(uar) = self.uars.allocated.get_mut(index) {
            uar.cqs.remove(cqn);
        }
    }

    pub(crate) fn create_key(&mut self, index: u32, context: &Mkc, translation: Translation) {
        self.core.memory.keys.by_index.insert(index, Key::new(*context, translation));
    }

    /// The context, with what UMRs have changed.
    pub(crate) fn query_key(&self, index: u32) -> Option<Mkc> {
        self.core.memory.keys.by_index.get(index).map(|key| key.context)
    }

    pub(crate) fn destroy_key(&mut self, index: u32) {
        self.core.memory.settle_all();
        self.core.memory.keys.by_index.remove(index);
    }

    /// Creates a QP in the reset state. An Ethernet send queue is a QP of type `RAW_DATAGRAM`
    /// with no receive queue, whose WQEs complete and go nowhere.
    pub(crate) fn create_qp(
        &mut self,
        qpn: u32,
        context: &Qpc,
        extension: &QpcExt,
        ring: Ring,
    ) -> Result<(), TooSmall> {
        self.qps.insert(qpn, Qp::new(u24::new(qpn), context, extension, ring)?);
        if let Some(uar) = self.uars.allocated.get_mut(context.uar_page().value()) {
            uar.qps.add(qpn);
        }
        if Transport::accepted(context.st()).role == Role::GeneralServices {
            self.management_qp = Some(qpn);
        }
        Ok(())
    }

    /// The context, with the present state, PSNs and counters.
    pub(crate) fn query_qp(&self, qpn: u32) -> Option<Qpc> {
        self.qps.get(qpn).map(|qp| qp.query(&self.core))
    }

    /// Takes on `context`, which is that of `query_qp` with the transition's fields and new
    /// `state` set. `next_rcv_psn` counts on entering RTR, `next_send_psn` on first entering RTS.
    pub(crate) fn modify_qp(&mut self, qpn: u32, context: &Qpc) {
        self.take_doorbells(context.uar_page().value());
        self.finish();
        if let Some(qp) = self.qps.get_mut(qpn) {
            qp.modify(&mut self.core, context);
            self.schedule.update(qpn, qp, qp.wants_turn());
            self.finish();
        }
    }

    /// Lets a failed stream of a DC initiator work again. Returns whether it had failed.
    pub(crate) fn reset_stream(&mut self, qpn: u32, stream: u16) -> bool {
        self.qps.get_mut(qpn).is_some_and(|qp| qp.reset_stream(stream))
    }

    pub(crate) fn destroy_qp(&mut self, qpn: u32) {
        let Some(index) = self.qps.get(qpn).map(|qp| qp.context.uar_page().value()) else { return };
        self.take_doorbells(index);
        self.finish();
        if let Some(mut qp) = self.qps.remove(qpn) {
            qp.close(&mut self.core);
            self.schedule.cancel_timer(qpn, &mut *qp);
        }
        if let Some(uar) = self.uars.allocated.get_mut(index) {
            uar.qps.remove(qpn);
        }
        self.management_qp.take_if(|number| *number == qpn);
    }

    pub(crate) fn create_rmp(
        &mut self,
        rmpn: u32,
        context: &Rmpc,
        ring: Ring,
    ) -> Result<(), TooSmall> {
        self.core.rmps.insert(rmpn, Rmp::new(context, &ring)?);
        Ok(())
    }

    pub(crate) fn query_rmp(&self, rmpn: u32) -> Option<Rmpc> {
        let Rmp { mut context, ref receives, .. } = *self.core.rmps.get(rmpn)?;
        context.wq_mut().set_hw_counter(receives.taken.into());
        Some(context)
    }

    /// Asks for one event when fewer than `limit` WQEs remain.
    pub(crate) fn arm_rmp(&mut self, rmpn: u32, limit: u16) {
        if let Some(rmp) = self.core.rmps.get_mut(rmpn) {
            rmp.context.wq_mut().set_lwm(limit);
        }
    }

    pub(crate) fn destroy_rmp(&mut self, rmpn: u32) {
        self.core.rmps.remove(rmpn);
    }

    pub(crate) fn create_dct(&mut self, dctn: u32, context: &Dctc) {
        self.dcts.insert(dctn, Dct::new(&self.core, dctn, context));
    }

    pub(crate) fn query_dct(&self, dctn: u32) -> Option<Dctc> {
        self.dcts.get(dctn).map(|dct| dct.context)
    }

    /// Ends every connection at once, and raises the event that says so.
    pub(crate) fn drain_dct(&mut self, dctn: u32) {
        if let Some(dct) = self.dcts.get_mut(dctn) {
            dct.drain(&mut self.core);
        }
    }

    pub(crate) fn destroy_dct(&mut self, dctn: u32) {
        self.core.memory.settle_all();
        // Its number may be among the doomed, which would fail a QP that inherits it.
        self.finish();
        if let Some(mut dct) = self.dcts.remove(dctn) {
            self.schedule.cancel_timer(dctn, &mut *dct);
        }
    }
}
