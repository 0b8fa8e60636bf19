//! The receiving side of a QP or DC target: its rights, its receive queue and its completions.

use mlx5_prm::{
    AtomicMode, Bytes, Cqe64, CqeFormat, CqeGranularity, CqeOpcode, CqeStridingCount, Dctc,
    EventQueueType, EventType, Field, Qpc, QpcExt, ResponderScatter, RmpState, Strides, XrcSrqc,
    u4, u13, u24,
};

use super::Rejection;
use crate::engine::counters::Counter;
use crate::engine::cq::Completion;
use crate::engine::failure::Failure;
use crate::engine::receive::{Broken, Claim, Receives, Rmp, Slot};
use crate::engine::{Core, Ordering, mtu_bytes};
use crate::memory::keys::User;
use crate::memory::{Order, Stream};
use crate::profile::Quirk;
use crate::table::Table;
use crate::transport::{Arrivals, Transport};
use crate::wire::packet::{Body, Disorder, Extra, Packet, Service, Verdict};

/// A DC target has no limit on reads and atomics, so this is the most that an initiator can have.
const DCT_REPLIES: usize = 128;

/// Where receive WQEs come from.
pub(in crate::engine) enum Source {
    None,
    Own(Receives),
    Shared(u24),
}

impl Source {
    fn receives<'a>(&'a mut self, rmps: &'a mut Table<Rmp>) -> Option<&'a mut Receives> {
        match self {
            Self::None => None,
            Self::Own(receives) => Some(receives),
            Self::Shared(rmpn) => rmps.get_mut(rmpn.value()).map(|rmp| &mut rmp.receives),
        }
    }
}

pub(in crate::engine) struct Target {
    pub(in crate::engine) source: Source,
    pub(super) user: User,
    user_index: u24,
    cqn: u32,
    /// Of an XRC QP, whose source, protection domain, user index and CQ are those of the queue that
    /// the latest request named.
    domain: Option<u24>,
    counter_set: u8,
    pub(super) mtu: u32,
    pub(super) readable: bool,
    pub(super) writable: bool,
    pub(super) atomic_mode: AtomicMode,
    pub(super) max_replies: usize,
    pub(super) rnr_timer: u8,
    pub(super) ordering: Ordering,
    scatter: ResponderScatter,
    /// A DC target's CQEs keep their first half, which names the sender.
    names_sender: bool,
    /// On a striding queue, the strides of the longest message, if there is one CQE per message.
    message_strides: Option<u32>,
}

fn message_strides(granularity: CqeGranularity, most: Strides<u16>) -> Option<u32> {
    (granularity == CqeGranularity::PER_MESSAGE).then_some(most.get().into())
}

/// A target from the fields that `qpc` and `dctc` name alike, and the given others.
macro_rules! target {
    ($number:expr, $context:expr, $granularity:expr, { $($others:tt)* }) => {
        Target {
            user: User { pd: $context.pd(), qpn: $number },
            counter_set: $context.counter_set_id(),
            user_index: $context.user_index(),
            mtu: mtu_bytes($context.mtu()),
            readable: $context.rre(),
            writable: $context.rwe(),
            atomic_mode: if $context.rae() { $context.atomic_mode() } else { AtomicMode::NONE },
            rnr_timer: $context.min_rnr_nak().value(),
            ordering: Ordering::new(
                $context.dp_ordering(),
                $context.dp_ordering_force(),
                $context.data_in_order(),
            ),
            scatter: $context.cs_res(),
            message_strides: message_strides(
                $granularity.receive_send_cqe_granularity(),
                $granularity.max_receive_send_message_size(),
            ),
            $($others)*
        }
    };
}

impl Target {
    pub(in crate::engine) fn of_qp(
        qpn: u24,
        context: &Qpc,
        extension: &QpcExt,
        source: Source,
    ) -> Self {
        target!(qpn, context, extension, {
            source,
            cqn: context.cqn_rcv().value(),
            max_replies: context.log_rra_max().count() as usize,
            names_sender: false,
            domain: (Transport::accepted(context.st()).arrivals == Arrivals::DomainRequests)
                .then(|| context.xrcd()),
        })
    }

    /// Takes on a QP's context after a transition.
    pub(in crate::engine) fn reconfigure(&mut self, context: &Qpc, extension: &QpcExt) {
        let source = std::mem::replace(&mut self.source, Source::None);
        let Self { user, user_index, cqn, .. } = *self;
        *self = Self { user, user_index, cqn, ..Self::of_qp(user.qpn, context, extension, source) };
    }

    /// The context of the XRC SRQ numbered `srq`, if it is in the QP's domain.
    fn queue_in_domain<'a>(&self, core: &'a Core, srq: u24) -> Option<&'a XrcSrqc> {
        core.rmps.get(srq.value())?.xrc.as_ref().filter(|queue| Some(queue.xrcd()) == self.domain)
    }

    /// Turns to the queue that an XRC request names. Returns whether that is allowed.
    pub(super) fn turn_to(&mut self, core: &Core, srq: u24, in_message: bool) -> bool {
        let stays = matches!(self.source, Source::Shared(number) if number == srq);
        let Some(queue) = self.queue_in_domain(core, srq).filter(|_| stays || !in_message) else {
            return false;
        };
        self.source = Source::Shared(srq);
        (self.user.pd, self.user_index, self.cqn) =
            (queue.pd(), queue.user_index(), queue.cqn().value());
        true
    }

    /// Whose keys a request may use.
    pub(super) fn user_for(&self, core: &Core, packet: &Packet) -> Option<User> {
        let Service::Extended { srq } = packet.service else { return Some(self.user) };
        Some(User { pd: self.queue_in_domain(core, srq)?.pd(), ..self.user })
    }

    pub(in crate::engine) fn of_dct(core: &Core, dctn: u24, context: &Dctc) -> Self {
        target!(dctn, context, context, {
            source: Source::Shared(context.srqn_xrqn()),
            cqn: context.cqn().value(),
            max_replies: if core.has(Quirk::DcOneRead) { 1 } else { DCT_REPLIES },
            names_sender: true,
            domain: None,
        })
    }

    pub(super) fn stream(&self) -> Stream {
        Stream::Requests(self.user.qpn.value())
    }

    pub(in crate::engine) fn count(&self, core: &mut Core, counter: Field) {
        core.counters.count(self.counter_set, counter);
    }

    /// Counts the request that a packet which has been executed ends.
    pub(super) fn count_request(&self, core: &mut Core, packet: &Packet) {
        match packet.body {
            Body::Write { part, .. } if part.last => self.count(core, Counter::RX_WRITE_REQUESTS),
            Body::Read(_) => self.count(core, Counter::RX_READ_REQUESTS),
            Body::Atomic { .. } => self.count(core, Counter::RX_ATOMIC_REQUESTS),
            _ => {}
        }
    }

    /// The packets in a message of `len` bytes.
    pub(super) fn packets(&self, len: u32) -> u32 {
        len.div_ceil(self.mtu).max(1)
    }

    fn stride_bytes(&self, core: &Core) -> Option<u32> {
        let Source::Shared(rmpn) = self.source else { return None };
        core.rmps.get(rmpn.value())?.receives.stride_bytes()
    }

    /// Whether each packet gets strides and a CQE of its own.
    pub(super) fn completes_packets(&self, core: &Core) -> bool {
        self.message_strides.is_none() && self.stride_bytes(core).is_some()
    }

    /// Room for a message whose first packet has `len` bytes, from a sender that allows `disorder`.
    pub(super) fn claim(
        &mut self,
        core: &mut Core,
        len: u32,
        disorder: Disorder,
    ) -> Result<Slot, Rejection> {
        const BROKEN: Rejection = Rejection::Reported(Verdict::OperationError);
        if matches!(self.source, Source::Shared(rmpn) if core.rmps.get(rmpn.value()).is_some_and(|rmp| rmp.context.state() != RmpState::RDY))
        {
            return Err(BROKEN);
        }
        let dice = (disorder.min(self.ordering.level) == Disorder::All).then(|| core.rng.usize(..));
        let absent =
            if core.has(Quirk::RnrWithoutQueue) { Rejection::NotReady } else { Rejection::Invalid };
        // A first packet does not say how long its message is, unless it is short of the MTU.
        let longest =
            self.message_strides.filter(|_| len >= self.mtu || !core.has(Quirk::LateFillers));
        let receives = self.source.receives(&mut core.rmps).ok_or(absent)?;
        let claim = match receives.stride_bytes() {
            Some(stride) => receives
                .claim_strides(&core.memory.dma, longest.unwrap_or(len.div_ceil(stride).max(1))),
            None => receives.claim(&core.memory.dma, dice),
        };
        let Claim { filler, slot } = claim.map_err(|broken| {
            self.report(core, broken);
            BROKEN
        })?;
        if let Some(filler) = filler {
            let cqe = self.cqe(core, filler, 0, CqeStridingCount::new().with_filler(true));
            core.complete(self.cqn, cqe.into());
        }
        self.check_limit(core);
        slot.ok_or_else(|| {
            if !core.has(Quirk::NoBufferCount) {
                self.count(core, Counter::OUT_OF_BUFFER);
            }
            Rejection::NotReady
        })
    }

    #[cold]
    fn report(&self, core: &mut Core, broken: Broken) {
        let (name, kind, queue_type, number) = match self.source {
            Source::Shared(rmpn) => ("RMP", EventType::SRQ_CATAS_ERROR, EventQueueType::RQ, rmpn),
            _ => ("QP", EventType::WQ_CATAS_ERROR, EventQueueType::QP, self.user.qpn),
        };
        if let (Source::Shared(_), Some(rmp)) = (&self.source, core.rmps.get_mut(number.value())) {
            rmp.context.set_state(RmpState::ERR);
        }
        core.log
            .violation(format_args!("the receive queue of {name} {number:#x} stopped: {broken}"));
        core.raise_about(kind, queue_type, number);
    }

    /// Raises the low-water event, once for each time that it is armed.
    fn check_limit(&self, core: &mut Core) {
        if let Source::Shared(rmpn) = self.source
            && let Some(rmp) = core.rmps.get_mut(rmpn.value())
            && let limit @ 1.. = rmp.context.wq().lwm()
            && rmp.receives.unclaimed(&core.memory.dma) < limit.into()
        {
            rmp.context.wq_mut().set_lwm(0);
            if !core.has(Quirk::NoSrqEvents) {
                core.raise_about(EventType::SRQ_RQ_LIMIT, EventQueueType::RQ, rmpn);
            }
        }
    }

    /// With a CQE per packet, even an empty one keeps its stride: UCX counts a WQE done after as
    /// many CQEs as it has strides.
    pub(super) fn shrink(&mut self, core: &mut Core, slot: &mut Slot, len: u32) {
        let len = len.max(core.has(Quirk::EmptyMessageTakesStride).into());
        if self.message_strides.is_some()
            && let Some(receives) = self.source.receives(&mut core.rmps)
        {
            receives.shrink(slot, len);
        }
    }

    /// Lets a message that has come to `len` bytes outgrow its strides, if the card is that kind.
    pub(super) fn grow(&mut self, core: &mut Core, slot: &mut Slot, len: u32) {
        if core.has(Quirk::LongMessagesFit)
            && let Some(receives) = self.source.receives(&mut core.rmps)
        {
            receives.grow(slot, len);
        }
    }

    pub(super) fn scatter(
        &mut self,
        core: &mut Core,
        at: (Slot, u32),
        bytes: &[u8],
        placement: Option<(Stream, Order)>,
    ) -> Result<(), Failure> {
        let receives = self.source.receives(&mut core.rmps).ok_or(Failure::BAD_WQE)?;
        receives.scatter(&mut core.memory, self.user.qpn, at, bytes, placement)
    }

    /// Whether a message of one packet goes in its CQE, and where.
    pub(super) fn scatter_format(&self, core: &Core, len: u32) -> CqeFormat {
        let most = match self.scatter {
            ResponderScatter::UP_TO_32B => 32,
            ResponderScatter::UP_TO_64B => 64,
            _ => 0,
        };
        match core.scatter_format(self.cqn, most, len) {
            CqeFormat::SCATTER_32
                if self.names_sender
                    && core.scatter_format(self.cqn, most, 64) == CqeFormat::SCATTER_64 =>
            {
                CqeFormat::SCATTER_64
            }
            format => format,
        }
    }

    /// The CQE of a slot that holds `len` bytes. `flags` count on a striding queue only.
    pub(super) fn cqe(&self, core: &Core, slot: Slot, len: u32, flags: CqeStridingCount) -> Cqe64 {
        let cqe = Cqe64::new()
            .with_opcode(CqeOpcode::RESP_SEND)
            .with_qpn(self.user.qpn)
            .with_user_index(self.user_index)
            .with_wqe_counter(slot.counter);
        if self.stride_bytes(core).is_none() {
            return cqe.with_byte_cnt(Bytes::new(len));
        }
        let whole = self.message_strides.is_some() && !flags.filler();
        let count = (flags.with_first(flags.first() || whole))
            .with_strides(Strides::new(u13::extract_u32(slot.strides, 0)))
            .with_length(Bytes::new(len as u16));
        cqe.with_stride_index(slot.first as u16).with_striding(count)
    }

    /// Completes a receive, once everything before it has landed.
    pub(super) fn deliver(
        &self,
        core: &mut Core,
        packet: &Packet,
        extra: Extra,
        mut completion: Completion<'_>,
    ) {
        core.memory.settle(self.stream());
        let (cqe, route) = (&mut completion.cqe, &packet.route);
        cqe.set_se(packet.solicited);
        cqe.set_rqpn(u24::new(packet.source_qp));
        if let Extra::Immediate(word) | Extra::Invalidate(word) = extra {
            cqe.set_imm_inval_pkey(word);
        }
        if core.port.ethernet {
            // In place of the service level: a GRH, an IPv6 header or an IPv4 header.
            let global = route.global.filter(|global| global.over_udp);
            cqe.set_sl(u4::new(
                global.map_or(
                    0,
                    |global| if global.source.to_ipv4_mapped().is_some() { 2 } else { 1 },
                ),
            ));
        } else {
            cqe.set_slid(route.from.lid());
            cqe.set_sl(u4::new(route.service_level));
        }
        core.complete(self.cqn, completion);
    }

    pub(in crate::engine) fn fail(&self, core: &mut Core, slot: Slot, failure: Failure) {
        core.memory.settle(self.stream());
        let cqe = self.cqe(core, slot, 0, CqeStridingCount::new());
        core.counters.receive_failed(self.counter_set, failure);
        core.complete(self.cqn, failure.mark(cqe).into());
    }

    /// Flushes the WQEs of a QP's own queue. Returns whether there were any.
    pub(in crate::engine) fn flush(&mut self, core: &mut Core) -> bool {
        let mut flushed = false;
        while let Source::Own(receives) = &mut self.source
            && let Ok(Claim { slot: Some(slot), .. }) = receives.claim(&core.memory.dma, None)
        {
            self.fail(core, slot, Failure::FLUSHED);
            flushed = true;
        }
        flushed
    }
}
