//! A queue pair: its states, and what each allows its two sides to do.

use std::time::Duration;

use mlx5_prm::wqe::BLOCK_BYTES;
use mlx5_prm::{EventQueueType, EventType, QpState, Qpc, QpcExt, RqType, WqeCtrlSeg, u24};

use super::failure::Failure;
use super::receive::{Receives, Slot};
use super::requester::{Failed, Requester, SendRing};
use super::responder::{Peer, Progress, Responder, Source, Target};
use super::ticket::{Scheduled, Ticket};
use super::{Core, Ring, TooSmall};
use crate::profile::Quirk;
use crate::transport::{Arrivals, Delivery, Role, Transport};
use crate::wire::packet::{Packet, Psn, Service};

/// How long a flush that 2ERR has begun takes to give an SRQ a half-filled buffer back.
const FLUSH_STEPS: u8 = 4;

pub(super) struct Qp {
    pub(super) context: Qpc,
    number: u24,
    transport: Transport,
    extension: QpcExt,
    ring: Ring,
    /// A QP may have no send queue.
    pub(super) requester: Option<Requester>,
    target: Target,
    /// A connected QP has one from RTR on.
    responder: Option<Responder>,
    /// Has raised the event for a packet that came in the RTR state.
    established: bool,
    /// The half-filled buffer of its SRQ that it has yet to flush.
    unflushed: Option<Slot>,
    /// Has been told to fail, and will once it has nothing left to send.
    stopping: bool,
    ticket: Ticket,
}

impl Qp {
    /// The buffer holds the receive queue, and then the send queue.
    pub(super) fn new(
        number: u24,
        context: &Qpc,
        extension: &QpcExt,
        ring: Ring,
    ) -> Result<Self, TooSmall> {
        let source = match context.rq_type() {
            RqType::REGULAR => Source::Own(Receives::own(context, &ring)?),
            RqType::SRQ => Source::Shared(context.srqn_rmpn_xrqn()),
            _ => Source::None,
        };
        let mut requester = None;
        if !context.no_sq() {
            let start = if let Source::Own(receives) = &source { receives.bytes() } else { 0 };
            let (blocks, block) = (context.log_sq_size().count(), BLOCK_BYTES as u64);
            let pages =
                ring.pages.slice(start.next_multiple_of(block), blocks * block).ok_or(TooSmall)?;
            requester = Some(Requester::new(
                number,
                context,
                SendRing::new(pages, blocks as u32, ring.record),
            ));
        }
        Ok(Self {
            context: context.with_state(QpState::RST),
            number,
            transport: Transport::accepted(context.st()),
            extension: *extension,
            ring,
            requester,
            target: Target::of_qp(number, context, extension, source),
            responder: None,
            established: false,
            unflushed: None,
            stopping: false,
            ticket: Ticket::default(),
        })
    }

    pub(super) fn query(&self, core: &Core) -> Qpc {
        let mut context = self.context;
        if let Some(responder) = &self.responder {
            context.set_next_rcv_psn(u24::new(responder.expected.value()));
        }
        if context.state() == QpState::ERR && core.has(Quirk::FailedQpForgetsPsn) {
            context.set_next_rcv_psn(u24::new(0));
        }
        if let Source::Own(receives) = &self.target.source {
            context.set_hw_rq_counter(receives.taken.into());
        }
        if let Some(requester) = &self.requester {
            requester.describe(core, &mut context);
        }
        context
    }

    pub(super) fn modify(&mut self, core: &mut Core, context: &Qpc) {
        let (old, new) = (self.context.state(), context.state());
        match new {
            QpState::ERR if core.has(Quirk::LateStop) && self.wants_turn() => {
                return self.stopping = true;
            }
            QpState::ERR => {
                let lingers = matches!(self.target.source, Source::Shared(_))
                    && old != QpState::ERR
                    && !core.has(Quirk::InstantFlush);
                if lingers {
                    self.unflushed = self.responder.as_mut().and_then(Responder::take_buffer);
                }
                return self.fail(core, None);
            }
            QpState::RST => {
                self.close(core);
                if let Ok(fresh) =
                    Self::new(self.number, context, &self.extension, self.ring.clone())
                {
                    *self = Self { ticket: self.ticket, ..fresh };
                }
                return;
            }
            // A doorbell from before the command has just stopped the QP.
            _ if old == QpState::ERR => return,
            _ => self.context = *context,
        }
        self.target.reconfigure(context, &self.extension);
        let (route, qpn) =
            (core.port.path(context.primary_address_path()), context.remote_qpn().value());
        let connected = self.transport.is_connected() && new != QpState::INIT;
        let service = match self.transport.delivery {
            Delivery::Extended => Service::Extended { srq: u24::new(0) },
            Delivery::Unacknowledged => Service::Unacknowledged,
            _ => Service::Connected,
        };
        if connected {
            let peer = Peer { route, service, qpn };
            self.responder
                .get_or_insert_with(|| {
                    Responder::new(peer, Psn::new(context.next_rcv_psn().value()))
                })
                .peer = peer;
        }
        if let Some(requester) = &mut self.requester {
            requester.configure(context);
            if connected {
                requester.connect(route, service, qpn);
            }
            if matches!(old, QpState::RST | QpState::INIT | QpState::RTR) {
                requester.start(context.next_send_psn());
            }
        }
    }

    /// Stops without completing anything, for a reset or the QP's end.
    pub(super) fn close(&mut self, core: &mut Core) {
        core.memory.settle_all();
        if let Some(responder) = &mut self.responder {
            responder.close(&mut self.target, core, None);
        }
        self.requester.iter_mut().for_each(|requester| requester.hang_up(core));
        core.flushing.remove(&self.number.value());
        core.lingering.remove(&self.number.value());
    }

    /// Enters the error state, and flushes both queues.
    pub(super) fn fail(&mut self, core: &mut Core, event: Option<EventType>) {
        if self.context.state() == QpState::ERR {
            return;
        }
        self.context.set_state(QpState::ERR);
        if let Some(event) = event {
            core.raise_about(event, EventQueueType::QP, self.number);
        }
        if let Some(responder) = &mut self.responder {
            responder.close(&mut self.target, core, Some(Failure::FLUSHED));
        }
        if let Some(requester) = &mut self.requester {
            requester.wind_up(core);
            requester.flush(core);
        }
        self.read_record(core);
        match self.target.source {
            Source::Own(_) => {
                self.target.flush(core);
                core.flushing.insert(self.number.value());
            }
            Source::Shared(_) if self.unflushed.is_some() => {
                core.lingering.insert(self.number.value(), FLUSH_STEPS);
            }
            Source::Shared(_) => self.leave_srq(core),
            Source::None => {}
        }
    }

    /// Ends the flush of a QP on an SRQ.
    pub(super) fn leave_srq(&mut self, core: &mut Core) {
        if let Some(slot) = self.unflushed.take() {
            self.target.fail(core, slot, Failure::FLUSHED);
        }
        core.close_blocks();
        if !core.has(Quirk::NoLastWqeEvent) {
            core.raise_about(EventType::SRQ_LAST_WQE, EventQueueType::QP, self.number);
        }
    }

    /// Flushes receive WQEs that were posted in the error state. Returns whether there were any.
    pub(super) fn flush_receives(&mut self, core: &mut Core) -> bool {
        self.target.flush(core)
    }

    /// Lets go of an XRC SRQ that has been destroyed. The rest of a message for it is refused.
    pub(super) fn forget_queue(&mut self, srq: u24) {
        if matches!(self.target.source, Source::Shared(number) if number == srq) {
            self.unflushed = None;
            self.responder.iter_mut().for_each(|responder| _ = responder.take_buffer());
        }
    }

    pub(super) fn reset_stream(&mut self, stream: u16) -> bool {
        self.requester.as_mut().is_some_and(|requester| requester.reset_stream(stream))
    }

    /// A failed request stops only the send queue of a UD or UC QP, and may stop only its stream.
    fn fail_sending(&mut self, core: &mut Core, failed: Failed) {
        if self.requester.as_mut().is_some_and(|requester| requester.fail_stream(core, failed)) {
            return;
        }
        match &mut self.requester {
            Some(requester) if self.transport.sends_unacknowledged() => {
                self.context.set_state(QpState::SQER);
                requester.flush(core);
            }
            _ => self.fail(core, None),
        }
    }

    fn may_post(&self) -> bool {
        !matches!(self.context.state(), QpState::RST | QpState::INIT | QpState::RTR)
    }

    /// Takes on the send queue's doorbell record. Returns whether it had moved.
    pub(super) fn read_record(&mut self, core: &mut Core) -> bool {
        let (may_post, state, qpn) = (self.may_post(), self.context.state(), self.number);
        let Some(requester) = self.requester.as_mut().filter(|_| may_post) else { return false };
        let posted = requester.ring.posted(&core.memory.dma);
        match posted {
            Ok(posted) if posted == requester.ring.producer => return false,
            Ok(posted) if requester.set_producer(posted) => {
                if matches!(state, QpState::ERR | QpState::SQER) {
                    requester.flush(core);
                }
                return true;
            }
            _ if state == QpState::ERR => return false,
            Ok(posted) => core.log.violation(format_args!(
                "the doorbell record of QP {qpn:#x} went from {:#x} to {posted:#x}, back or over unfinished WQEs",
                requester.ring.producer
            )),
            Err(fault) => core.log.violation(format_args!("the doorbell record of QP {qpn:#x}: {fault}")),
        }
        self.fail(core, Some(EventType::WQ_CATAS_ERROR));
        true
    }

    pub(super) fn ring(&mut self, core: &mut Core, doorbell: &WqeCtrlSeg) {
        let failed_before = self.context.state() == QpState::ERR;
        self.read_record(core);
        let flaw = match &self.requester {
            Some(_) if !failed_before && self.context.state() == QpState::ERR => None,
            Some(requester) if self.may_post() => requester.check_doorbell(core, doorbell),
            _ => Some("the QP is not ready to send"),
        };
        if let Some(flaw) = flaw {
            let (index, qpn) = (doorbell.wqe_index(), self.number);
            core.log.violation(format_args!(
                "a doorbell rang for WQE {index:#x} of QP {qpn:#x}, but {flaw}"
            ));
        }
    }

    fn is_sending(&self) -> bool {
        matches!(self.context.state(), QpState::RTS | QpState::SQD)
    }

    fn is_receiving(&self) -> bool {
        self.is_sending() || matches!(self.context.state(), QpState::RTR | QpState::SQER)
    }

    /// Whether the send queue might get further in a turn.
    pub(super) fn wants_turn(&self) -> bool {
        self.is_sending() && self.requester.as_ref().is_some_and(Requester::has_work)
    }

    /// Sends a burst of requests. Returns whether another turn is needed.
    pub(super) fn request(&mut self, core: &mut Core) -> bool {
        let (sending, fetch) = (self.is_sending(), self.context.state() == QpState::RTS);
        let Some(requester) = self.requester.as_mut().filter(|_| sending) else { return false };
        let busy = requester.turn(core, fetch).unwrap_or_else(|failed| {
            self.fail_sending(core, failed);
            self.wants_turn()
        });
        if self.stopping && !self.wants_turn() {
            self.fail(core, None);
        }
        busy
    }

    /// Sends a burst of responses. Returns whether another turn is needed.
    pub(super) fn respond(&mut self, core: &mut Core) -> bool {
        let receiving = self.is_receiving();
        let Some(responder) = self.responder.as_mut().filter(|_| receiving) else { return false };
        let progress = responder.respond(&self.target, core);
        if let Progress::Failed(event) = progress {
            self.fail(core, event);
        }
        progress == Progress::Busy
    }

    pub(super) fn receive_response(&mut self, core: &mut Core, packet: &Packet) {
        if self.is_sending()
            && let Some(requester) = &mut self.requester
            && let Err(failed) = requester.receive(core, packet)
        {
            self.fail_sending(core, failed);
        }
    }

    pub(super) fn receive_request(&mut self, core: &mut Core, packet: &mut Packet) {
        if !self.is_receiving() {
            return;
        }
        match self.transport.arrivals {
            Arrivals::Requests | Arrivals::DomainRequests | Arrivals::Messages => {
                let Some(responder) = &mut self.responder else { return };
                if (packet.service.of_connection(), packet.route.from)
                    != (responder.peer.service, responder.peer.route.to)
                {
                    return;
                }
                if self.context.state() == QpState::RTR
                    && !std::mem::replace(&mut self.established, true)
                {
                    core.raise_about(EventType::COMM_EST, EventQueueType::QP, self.number);
                }
                packet.source_qp = responder.peer.qpn;
                responder.receive(&mut self.target, core, packet);
            }
            Arrivals::Datagrams => {
                let management = self.transport.role == Role::GeneralServices;
                if packet.service == (Service::Datagram { qkey: self.context.q_key() })
                    && !self.target.accept_datagram(core, packet, management)
                {
                    self.fail(core, None);
                }
            }
            Arrivals::Nothing | Arrivals::Impossible => {}
        }
    }
}

impl Scheduled for Qp {
    fn ticket(&mut self) -> &mut Ticket {
        &mut self.ticket
    }

    fn alarm(&self) -> Option<Duration> {
        self.requester.as_ref()?.alarm()
    }

    fn expire(&mut self, core: &mut Core) {
        self.requester.iter_mut().for_each(|requester| requester.expire(core));
    }
}
