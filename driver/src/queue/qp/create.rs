//! Laying out a queue pair's memory, and creating it in firmware.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use mlx5_prm::wqe::{BLOCK_BYTES, SEGMENT_BYTES};
use mlx5_prm::{
    Bytes, CqeGranularity, CreateQpExtIn, CreateQpIn, DoorbellCounter, Field, PmState, Pow2,
    QpDoorbellRecord, Qpc, QpcExt, RequesterScatter, RqType, Strides, TimestampFormat,
};

use super::sender::Sender;
use super::{Core, Options, Qp, Setup};
use crate::device::{CounterSet, DmaBuffer, FirmwareObject, Pd, Record, Register, Uses};
use crate::queue::cq::{Claim, CqHandle, EntrySize};
use crate::queue::recv::{RecvQueue, SrqHandle, XrcDomain, placeholder, xrc_placeholder};
use crate::ring::{
    BLOCK_SEGMENTS, RecvMemory, RecvRing, SendMemory, SendRing, SendView, address_in,
};
use crate::tracking::{Failures, Fences, Receiver, Tracker, Tracking, Wqes};
use crate::values::{Access, Capabilities, Error, Placement, Result, Transport, at_most, log2};

/// Where a queue pair's incoming sends go.
#[derive(Debug, Clone, Copy)]
pub(super) enum Receives<'a> {
    None,
    /// To a queue of its own, which completes on this CQ.
    Own(&'a CqHandle),
    Shared(&'a SrqHandle),
    /// An XRC sender's: to the queues of a domain that has none.
    EmptyDomain,
}

/// The two rings, which lie in one buffer with the receive ring first.
#[derive(Debug, Clone, Copy)]
struct Rings {
    /// How many receives may be outstanding.
    recv_room: u32,
    recv_wqes: u32,
    recv_stride: usize,
    send_blocks: u32,
}

impl Rings {
    fn new(
        options: &Options,
        caps: &Capabilities,
        segments: usize,
        placement: Placement,
        receives: Receives,
    ) -> Result<Self> {
        let caps = caps.general();
        // A context holds each size as a 4-bit exponent.
        let longest = caps.log_max_qp_sz().count().min(1 << 15);
        if options.send_depth < 2 {
            return Err(Error::at_least("send_depth", 2));
        }
        let blocks = segments.div_ceil(BLOCK_SEGMENTS) as u32;
        let most = longest / u64::from(blocks);
        at_most(
            "send_depth, at this size of request,",
            options.send_depth.into(),
            most,
            "log_max_qp_sz",
        )?;
        let send_blocks = (options.send_depth * blocks).next_power_of_two();
        if !matches!(receives, Receives::Own(_)) {
            return Ok(Self { recv_room: 0, recv_wqes: 0, recv_stride: 0, send_blocks });
        }

        if options.recv_depth == 0 {
            return Err(Error::at_least("recv_depth", 1));
        }
        // Receives that complete early keep their places until the oldest does. libmlx5 doubles
        // such a ring too, so that a new one can be posted for each.
        let factor = if placement == Placement::All { 2 } else { 1 };
        let most = longest / u64::from(factor);
        at_most("recv_depth", options.recv_depth.into(), most, "log_max_qp_sz")?;
        let recv_room = options.recv_depth * factor;
        let most = (usize::from(caps.max_wqe_sz_rq().get()) / SEGMENT_BYTES).min(128);
        at_most("recv_slices", options.recv_slices as u64, most as u64, "max_wqe_sz_rq")?;
        let recv_stride = RecvRing::<false>::stride_for(options.recv_slices);
        // The send ring must start on a block.
        let least = (BLOCK_BYTES / recv_stride) as u32;
        Ok(Self {
            recv_room,
            recv_wqes: recv_room.next_power_of_two().max(least),
            recv_stride,
            send_blocks,
        })
    }

    fn send_offset(self) -> usize {
        self.recv_wqes as usize * self.recv_stride
    }

    fn bytes(self) -> usize {
        self.send_offset() + self.send_blocks as usize * BLOCK_BYTES
    }
}

/// Creates a queue pair and takes it to the INIT state.
pub(super) fn create<T: Transport, R: Tracking>(
    pd: &Pd,
    cq: &CqHandle,
    options: &Options,
    counters: Option<&CounterSet>,
    receives: Receives<'_>,
) -> Result<(Qp<T, R>, Option<RecvQueue>)> {
    let (device, caps) = (pd.device(), pd.device().caps());
    let properties = T::KIND.properties();
    let mut setup = Setup::new(pd, options, T::KIND)?;
    let segments = options.max_segments(caps, T::KIND)?;
    let rings = Rings::new(options, caps, segments, setup.placement.level, receives)?;
    cq.check_on(device)?;

    let [streams, failed_streams] = options.streams(caps)?;

    let mut uses = Uses::new(device);
    setup.count_in(&mut uses, counters)?;
    let cqn = uses.name(cq);
    let mut context = Qpc::new()
        .with_st(setup.service_type())
        .with_pm_state(PmState::MIGRATED)
        .with_pd(uses.name(pd))
        .with_log_sq_size(log2(rings.send_blocks))
        .with_cqn_snd(cqn)
        .with_cqn_rcv(cqn)
        .with_rq_type(RqType::ZERO_LENGTH)
        .with_log_num_dci_stream_channels(streams)
        .with_log_num_dci_errored_streams(failed_streams)
        .with_ts_format(timestamp_format(caps));
    if let Some(reliable) = properties.reliable.filter(|_| options.replies_in_completions) {
        context.set_cs_req(match cq.entry_size() {
            EntrySize::Bytes64 => {
                caps.require(reliable.replies_in_small_cqes)?;
                RequesterScatter::UP_TO_32B
            }
            EntrySize::Bytes128 => RequesterScatter::UP_TO_64B,
        });
    }
    let (mut tracker, mut srq) = (None, None);
    let recv_claim = match receives {
        Receives::None if properties.names_an_srq => {
            context.set_rq_type(RqType::SRQ);
            context.set_srqn_rmpn_xrqn(uses.name(&placeholder(pd)?));
            None
        }
        Receives::None => None,
        Receives::EmptyDomain => {
            context = in_domain(context, &mut uses, &XrcDomain::new(device)?, (pd, cq))?;
            setup.granted = Access::empty();
            None
        }
        Receives::Own(cq) => {
            cq.check_on(device)?;
            context.set_rq_type(RqType::REGULAR);
            context.set_cqn_rcv(uses.name(cq));
            context.set_log_rq_size(log2(rings.recv_wqes));
            let stride = Pow2::new(Bytes::new(rings.recv_stride as u64));
            context.set_rq_stride(
                stride.expect("a receive WQE is a power of two, within `max_wqe_sz_rq`"),
            );
            let queue = Receiver::Posted(
                tracker.insert(Arc::new(Tracker::new(rings.recv_wqes, false))).clone(),
            );
            Some(Claim { cq: cq.clone(), entries: rings.recv_room.into(), queue })
        }
        Receives::Shared(shared) => {
            let claim = srq.insert(shared.clone()).claim(device, T::KIND, setup.placement)?;
            context.set_rq_type(RqType::SRQ);
            context.set_cqn_rcv(uses.name(&claim.cq));
            context.set_srqn_rmpn_xrqn(uses.name(shared));
            context.set_cs_res(shared.scatter(T::KIND));
            Some(claim)
        }
    };

    if cq.has_timestamps() || recv_claim.as_ref().is_some_and(|claim| claim.cq.has_timestamps()) {
        // The default may be a real-time clock.
        context.set_ts_format(TimestampFormat::FREE_RUNNING);
    }

    let buffer = Arc::new(DmaBuffer::new(device, rings.bytes(), false)?);
    let record = Record::new(device)?;
    let register = if options.blueflame { Register::exclusive } else { Register::shared }(device)?;
    let view = SendView::new(buffer.clone(), rings.send_offset(), rings.send_blocks as usize);
    let failures = Failures::new(Wqes::Ring(view), T::KIND, R::KEEPS_FAILED);
    let sizes = (options.send_depth, rings.send_blocks);
    let (tag, progress) = cq.attach(sizes, failures, recv_claim, options.context)?;
    let user_index = uses.name(&tag);
    let (record_umem, record_offset) = uses.name(&record);
    let context = context
        .with_user_index(user_index)
        .with_uar_page(uses.name(&register))
        .with_dbr_umem_id(record_umem)
        .with_dbr_addr(record_offset);
    let message_limit = srq.as_ref().and_then(SrqHandle::message_limit);
    let (object, number) = create_object(uses, context, &buffer, message_limit)?;

    let counter = |field: Field| {
        address_in(record.page(), record.offset() + field.byte_offset(), DoorbellCounter::BYTES)
    };
    let start = address_in(&buffer, rings.send_offset(), BLOCK_BYTES);
    // SAFETY: a register's offset is within its page.
    let doorbell = unsafe { register.page().add(register.offset()) };
    let mut memory = SendMemory::new(
        number,
        start,
        rings.send_blocks,
        counter(QpDoorbellRecord::SEND),
        doorbell,
    );
    memory.blueflame_bytes = register.blueflame_bytes(caps);
    let recv_counter = counter(QpDoorbellRecord::RECEIVE);
    let recv_memory =
        RecvMemory::new(buffer.as_ptr(), rings.recv_wqes, rings.recv_stride, recv_counter);
    // SAFETY: the object keeps the buffer, the record and the register, and each ring's owner keeps
    // the object.
    let (ring, recv_ring) =
        unsafe { (SendRing::new(memory), tracker.is_some().then(|| RecvRing::new(recv_memory))) };
    let on_srq = srq.is_some();

    setup.endpoint.number = number;
    let core = Arc::new(Core::new(object, &context, &setup, on_srq));
    setup.has_recv_queue = tracker.is_some();
    core.initialize(&setup)?;
    let receives = recv_ring
        .zip(tracker)
        .map(|(ring, tracker)| RecvQueue::new(ring, tracker, rings.recv_room, core.clone()));
    let mut sender =
        Sender::new(ring, progress, options.send_depth, segments, properties.addresses_nops);
    sender.set_disorder(Fences::of(&setup.endpoint));
    let tracking = R::start(setup.endpoint.psn, setup.endpoint.mtu);
    Ok((Qp { sender, tracking, setup: setup.into(), core, transport: PhantomData }, receives))
}

/// Names what Linux does in every XRC queue pair: a domain, and a queue that is outside it.
pub(super) fn in_domain(
    context: Qpc,
    uses: &mut Uses<'_>,
    domain: &XrcDomain,
    (pd, cq): (&Pd, &CqHandle),
) -> Result<Qpc> {
    let unused = uses.name(&xrc_placeholder(pd, cq)?);
    Ok(context.with_xrcd(uses.name(domain)).with_rq_type(RqType::SRQ).with_srqn_rmpn_xrqn(unused))
}

/// Only a queue on a message-based SRQ needs the context's extension.
fn create_object(
    mut uses: Uses<'_>,
    context: Qpc,
    rings: &DmaBuffer,
    message_limit: Option<Strides<u16>>,
) -> Result<(FirmwareObject, u32)> {
    let (object, output) = match message_limit {
        None => {
            let command = CreateQpIn::new().with_qpc(context).with_wq_umem_id(uses.name(rings));
            uses.create(&command, &[])
        }
        Some(limit) => {
            let extension = QpcExt::new()
                .with_receive_send_cqe_granularity(CqeGranularity::PER_MESSAGE)
                .with_max_receive_send_message_size(limit);
            let command = CreateQpExtIn::new()
                .with_qpc(context)
                .with_wq_umem_id(uses.name(rings))
                .with_qpc_ext(true)
                .with_qpc_data_extension(extension);
            uses.create(&command, &[])
        }
    }?;
    Ok((object, output.qpn().value()))
}

/// As Linux's `mlx5_get_qp_default_ts`: a device with a real-time clock refuses the other value.
pub(crate) fn timestamp_format(caps: &Capabilities) -> TimestampFormat {
    let offered = if caps.general().roce() {
        caps.roce().qp_ts_format()
    } else {
        caps.general().sq_ts_format()
    };
    if offered.value() == 0 { TimestampFormat::FREE_RUNNING } else { TimestampFormat::DEFAULT }
}
