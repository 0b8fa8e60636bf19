//! The sending side of a QP: from the doorbell record to the completion.
//!
//! As on a card, nothing of a WQE's segments or payload is kept. They are read again for every
//! retransmission and reply, so a driver that reuses either too early is caught.
//!
//! Packets are counted in 64 bits, of which the PSN is the low 24.

mod admit;
mod responses;
mod ring;
mod streams;
mod transmit;

use std::collections::VecDeque;
use std::time::Duration;

use mlx5_prm::{
    Bytes, CompletionMode, Cqe64, CqeFormat, CqeOpcode, Qpc, RequesterScatter, WqeCtrlSeg,
    WqeOpcode, u24,
};
use zerocopy::IntoBytes;

pub(super) use ring::SendRing;

use super::cq::Completion;
use super::failure::Failure;
use super::{BURST, Core, MAX_MESSAGE, Ordering, mtu_bytes};
use crate::memory::Stream;
use crate::memory::keys::User;
use crate::profile::Quirk;
use crate::transport::{Role, Transport};
use crate::wire::packet::{Address, Psn, Route, Service};

/// What the QP's context says about sending.
struct Config {
    user: User,
    user_index: u24,
    cqn: u32,
    counter_set: u8,
    transport: Transport,
    mtu: u32,
    max_message: u32,
    max_replies: usize,
    retries: u8,
    rnr_retries: u8,
    timeout: Option<Duration>,
    ordering: Ordering,
    /// The longest reply that goes in its CQE.
    scatter: u32,
    qkey: u32,
    pkey_index: u16,
    source_qp: u32,
    writes: bool,
}

impl Config {
    fn new(qpn: u24, context: &Qpc) -> Self {
        let transport = Transport::accepted(context.st());
        Self {
            user: User { pd: context.pd(), qpn },
            user_index: context.user_index(),
            cqn: context.cqn_snd().value(),
            counter_set: context.counter_set_id(),
            transport,
            mtu: mtu_bytes(context.mtu()),
            max_message: context.log_msg_max().count().min(MAX_MESSAGE.into()) as u32,
            max_replies: context.log_sra_max().count() as usize,
            retries: context.retry_count().value(),
            rnr_retries: context.rnr_retry().value(),
            timeout: context.primary_address_path().ack_wait().map(|wait| wait.get()),
            ordering: Ordering::new(
                context.dp_ordering(),
                context.dp_ordering_force(),
                context.data_in_order(),
            ),
            scatter: match context.cs_req() {
                RequesterScatter::UP_TO_32B => 32,
                RequesterScatter::UP_TO_64B => 64,
                _ => 0,
            },
            qkey: context.q_key(),
            pkey_index: context.primary_address_path().pkey_index(),
            source_qp: match (transport.role, context.deth_sqpn().value()) {
                (Role::GeneralServices, _) => super::MANAGEMENT_QP,
                (Role::Ordinary, named @ 1..) if transport.sends_datagrams() => named,
                (Role::Ordinary | Role::SubnetManagement | Role::Registration, _) => qpn.value(),
            },
            writes: !context.rdma_wr_disabled(),
        }
    }
}

/// Where packets go: fixed for RC, that of the latest WQE for UD and DC.
#[derive(Clone, Copy)]
struct Destination {
    route: Route,
    service: Service,
    qpn: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Sends no packet.
    Local,
    /// A send or write.
    Message,
    Read,
    Atomic,
}

/// A WQE that has been taken from the ring and has not completed.
struct Request {
    control: WqeCtrlSeg,
    index: u16,
    digest: u64,
    kind: Kind,
    len: u32,
    /// Its packets, or for a read those of the reply.
    first: u64,
    end: u64,
    /// A reply that is bound for the CQE.
    scattered: Vec<u8>,
    /// Is reported once every earlier request has completed.
    failure: Option<Failure>,
}

impl Request {
    fn has_reply(&self) -> bool {
        matches!(self.kind, Kind::Read | Kind::Atomic)
    }

    fn is_copy(&self) -> bool {
        self.control.opcode() == WqeOpcode::MMO
    }

    /// Whether a responder may hold a part of it, given the first packet that was never `sent`.
    fn is_divisible(&self, sent: u64) -> bool {
        self.kind == Kind::Message && self.first < sent && self.end > self.first + 1
    }

    fn is_signalled(&self) -> bool {
        is_signalled(&self.control)
    }
}

/// A request has completed in error.
#[derive(Clone, Copy)]
pub(super) struct Failed {
    failure: Failure,
    /// Means something on a DC initiator with streams.
    stream: u16,
}

pub(super) struct Requester {
    pub(super) ring: SendRing,
    /// The extension's `mmo`: the QP may use the DMA engine.
    pub(super) copies: bool,
    config: Config,
    destination: Destination,
    streams: Option<streams::Streams>,
    requests: VecDeque<Request>,
    /// The first request that may have packets to send.
    cursor: usize,
    /// The reads and atomics among the requests.
    replies: usize,
    /// Keys that UMRs have changed since the last fence, each with the producer index at the time.
    unfenced: Vec<(u24, u16)>,
    /// The block after the last WQE that has had a completion.
    reported: u16,
    /// The first packet that is not acknowledged.
    acknowledged: u64,
    /// The next packet to send.
    sending: u64,
    /// The first packet that was never sent.
    sent: u64,
    /// The first packet of the next request.
    assigned: u64,
    retries: u8,
    rnr_retries: u8,
    /// A gap in the replies has led to a retry, and nothing has been gained since.
    recovering: bool,
    /// A request has failed of which the responder may hold a part.
    cut_short: bool,
    /// Waits for the responder's receive queue, until `deadline`.
    paused: bool,
    /// The end of the latest span that the fabric has skipped, and the RNR NAKs since it began.
    naks: (Duration, u32),
    /// When the pause ends, or the oldest packet times out.
    deadline: Option<Duration>,
    /// When to send again without counting a retry, and the wait that led up to it.
    probe: Option<(Duration, Duration)>,
}

impl Requester {
    pub(super) fn new(qpn: u24, context: &Qpc, ring: SendRing) -> Self {
        let nowhere = Route::local(Address::NOWHERE, Address::NOWHERE);
        Self {
            ring,
            copies: false,
            config: Config::new(qpn, context),
            destination: Destination { route: nowhere, service: Service::Connected, qpn: 0 },
            streams: streams::Streams::of(context),
            requests: VecDeque::new(),
            cursor: 0,
            replies: 0,
            unfenced: Vec::new(),
            reported: 0,
            acknowledged: 0,
            sending: 0,
            sent: 0,
            assigned: 0,
            retries: 0,
            rnr_retries: 0,
            recovering: false,
            cut_short: false,
            paused: false,
            naks: (Duration::ZERO, 0),
            deadline: None,
            probe: None,
        }
    }

    pub(super) fn configure(&mut self, context: &Qpc) {
        self.config = Config::new(self.config.user.qpn, context);
    }

    pub(super) fn connect(&mut self, route: Route, service: Service, qpn: u32) {
        self.destination = Destination { route, service, qpn };
    }

    pub(super) fn start(&mut self, psn: u24) {
        [self.acknowledged, self.sending, self.sent, self.assigned] = [psn.value().into(); 4];
        (self.retries, self.rnr_retries) = (self.config.retries, self.config.rnr_retries);
    }

    /// Sets the fields of the context that sending changes.
    pub(super) fn describe(&self, core: &Core, context: &mut Qpc) {
        context.set_next_send_psn(u24::new(psn(self.assigned).value()));
        context.set_last_acked_psn(u24::new(psn(self.acknowledged).previous().value()));
        let lazy = core.has(Quirk::LazySendCounter);
        context.set_hw_sq_wqebb_counter(if lazy { self.reported } else { self.oldest() });
        context.set_sw_sq_wqebb_counter(self.ring.producer);
    }

    fn stream(&self) -> Stream {
        Stream::Replies(self.config.user.qpn.value())
    }

    /// The first block that the driver may not overwrite.
    fn oldest(&self) -> u16 {
        self.requests.front().map_or(self.ring.fetched, |request| request.index)
    }

    /// Whether a turn might achieve something.
    pub(super) fn has_work(&self) -> bool {
        !self.requests.is_empty() || self.ring.fetched != self.ring.producer
    }

    /// Takes on the count in the doorbell record, unless it is impossible.
    pub(super) fn set_producer(&mut self, producer: u16) -> bool {
        let oldest = self.oldest();
        let possible = u32::from(self.ring.producer.wrapping_sub(oldest))..=self.ring.blocks;
        let sound = possible.contains(&producer.wrapping_sub(oldest).into());
        if sound {
            self.ring.producer = producer;
        }
        sound
    }

    /// What is wrong with a doorbell, given that the doorbell record has been read since.
    pub(super) fn check_doorbell(
        &self,
        core: &Core,
        doorbell: &WqeCtrlSeg,
    ) -> Option<&'static str> {
        let index = doorbell.wqe_index();
        if index.wrapping_sub(self.ring.producer).cast_signed() >= 0 {
            return Some("the doorbell record does not count its WQE");
        }
        let unread = index.wrapping_sub(self.ring.fetched)
            < self.ring.producer.wrapping_sub(self.ring.fetched);
        let mut start = doorbell.doorbell();
        let differs = unread
            && self.ring.block(&core.memory.dma, index, &mut start).is_ok()
            && start != doorbell.doorbell();
        differs.then_some("it is not the start of the WQE in the ring")
    }

    /// Sends a burst, taking new WQEs if `fetch`. Returns whether another turn is needed.
    pub(super) fn turn(&mut self, core: &mut Core, fetch: bool) -> Result<bool, Failed> {
        core.memory.trickle(self.stream());
        let (mut budget, mut wqe) = (BURST, [0; _]);
        loop {
            self.retire(core)?;
            while self
                .requests
                .get(self.cursor)
                .is_some_and(|request| request.failure.is_none() && request.end <= self.sending)
            {
                self.cursor += 1;
            }
            let moved = budget > 0
                && !self.paused
                && match self.cursor < self.requests.len() {
                    true => self.resume(core, &mut wqe, &mut budget),
                    false => fetch && self.admit(core, &mut wqe, &mut budget),
                };
            if !moved {
                self.start_timer(core);
                return Ok(budget == 0 || core.memory.holds(self.stream()));
            }
        }
    }

    /// Completes the requests that are finished, in order.
    fn retire(&mut self, core: &mut Core) -> Result<(), Failed> {
        let landed = !core.memory.holds(self.stream());
        let finished = |request: &mut Request| {
            request.failure.is_some()
                || request.end <= self.acknowledged
                    && (landed || !request.has_reply() && !request.is_copy())
        };
        while let Some(request) = self.requests.pop_front_if(finished) {
            self.cursor = self.cursor.saturating_sub(1);
            self.replies -= usize::from(request.has_reply());
            if let Some(failure) = request.failure {
                core.memory.settle(self.stream());
                self.fail(core, &request.control, request.index, failure);
                self.cut_short |= request.is_divisible(self.sent);
                return Err(Failed { failure, stream: request.control.dci_stream_channel_id() });
            }
            if request.is_signalled() {
                self.reported = self.oldest();
                // A card counts the bytes that arrived, and so none for a send or write.
                let arrived = Bytes::new(if request.has_reply() { request.len } else { 0 });
                let cqe = self.cqe(&request.control, request.index).with_byte_cnt(arrived);
                let format = if request.scattered.is_empty() {
                    CqeFormat::PLAIN
                } else {
                    self.reply_format(core, &request)
                };
                let urgent = request.control.ce() == CompletionMode::ALWAYS_WITH_EVENT;
                core.complete(
                    self.config.cqn,
                    Completion { cqe: cqe.with_format(format), data: &request.scattered, urgent },
                );
            }
        }
        Ok(())
    }

    /// Whether a reply goes in its CQE, and where.
    fn reply_format(&self, core: &Core, request: &Request) -> CqeFormat {
        core.scatter_format(
            self.config.cqn,
            if request.is_signalled() { self.config.scatter } else { 0 },
            request.len,
        )
    }

    fn cqe(&self, control: &WqeCtrlSeg, index: u16) -> Cqe64 {
        Cqe64::new()
            .with_opcode(CqeOpcode::REQ)
            .with_qpn(self.config.user.qpn)
            .with_user_index(self.config.user_index)
            .with_wqe_opcode(control.opcode())
            .with_wqe_counter(index)
    }

    fn fail(&self, core: &mut Core, control: &WqeCtrlSeg, index: u16, failure: Failure) {
        if failure == Failure::FLUSHED
            && !is_signalled(control)
            && core.has(Quirk::FlushesOnlySignalled)
        {
            return;
        }
        core.counters.request_failed(self.config.counter_set, failure);
        core.complete(self.config.cqn, failure.mark(self.cqe(control, index)).into());
    }

    /// Completes what is finished, as the QP is about to stop.
    pub(super) fn wind_up(&mut self, core: &mut Core) {
        core.memory.settle(self.stream());
        // The QP is stopping whether or not a request has failed.
        let _ = self.retire(core);
    }

    /// Completes in error the WQEs that have been taken from the ring.
    fn flush_requests(&mut self, core: &mut Core) {
        self.hang_up(core);
        for request in std::mem::take(&mut self.requests) {
            self.fail(core, &request.control, request.index, Failure::FLUSHED);
        }
        (self.cursor, self.replies, self.paused, self.deadline, self.probe) =
            (0, 0, false, None, None);
    }

    /// Completes every WQE in error, signalled or not.
    pub(super) fn flush(&mut self, core: &mut Core) {
        self.flush_requests(core);
        if self.config.transport.sends_unacknowledged() {
            // The queue may send again, and what was never sent has used no PSN.
            self.assigned = self.sending;
        }
        while let left @ 1.. = self.ring.producer.wrapping_sub(self.ring.fetched) {
            let (index, mut control) = (self.ring.fetched, WqeCtrlSeg::new());
            // An unmapped ring is flushed a block at a time.
            let _ = self.ring.block(&core.memory.dma, index, control.as_mut_bytes());
            self.ring.fetched = index.wrapping_add(control.wqe_blocks().clamp(1, left));
            self.fail(core, &control, index, Failure::FLUSHED);
        }
    }
}

fn is_signalled(control: &WqeCtrlSeg) -> bool {
    matches!(control.ce(), CompletionMode::ALWAYS | CompletionMode::ALWAYS_WITH_EVENT)
}

fn psn(packet: u64) -> Psn {
    Psn::new(packet as u32)
}
