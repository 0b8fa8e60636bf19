//! The options of a queue pair.

use std::marker::PhantomData;
use std::time::Duration;

use super::create::{Receives, create};
use super::{DcTarget, Options, Qp, Unconnected, Unpaired, XrcReceiver, flush};
use crate::device::{CounterSet, Pd};
use crate::queue::cq::CqHandle;
use crate::queue::recv::{RecvQueue, SrqHandle, XrcDomain};
use crate::tracking::{NoReplay, Replay, Tracking};
use crate::values::{Dc, Mtu, PlacementPolicy, Rc, Result, Transport, Uc, Ud, Xrc};

/// The options of a queue pair or a DC target. One builder can create any number of them.
///
/// ```
/// use mlx5::{Cq, Device, Pd, QpBuilder};
///
/// let device = Device::open("sim")?;
/// let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 1024)?);
/// let builder = QpBuilder::rc(&pd, &cq).send_depth(64).max_inline(128);
/// let ((a, _a_receives), (b, _b_receives)) = (builder.create()?, builder.create()?);
/// let (to_a, to_b) = (a.endpoint(), b.endpoint());
/// let (a, b) = (a.connect(&to_b)?, b.connect(&to_a)?);
/// # Ok::<(), mlx5::Error>(())
/// ```
///
/// # Errors
///
/// The setters check nothing. Each way of creating a queue can fail with a
/// [device error](crate::Error#device-errors), or with one of these kinds:
///
/// - [`CqTooSmall`](crate::ErrorKind::CqTooSmall) if a CQ has fewer free entries than the queue
///   reserves.
/// - [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if a depth, a size or another option is
///   above its limit.
/// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks the transport or the
///   capability for an option.
/// - [`Unreachable`](crate::ErrorKind::Unreachable) if the port has no GID, or lacks the GID or
///   partition that was named.
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a depth is too small, the placement
///   cannot be met, or a CQ is on another device.
#[derive(Debug, Clone)]
#[must_use]
pub struct QpBuilder<T = Rc, R = NoReplay> {
    pd: Pd,
    cq: CqHandle,
    recv_cq: CqHandle,
    options: Options,
    counters: Option<CounterSet>,
    kind: PhantomData<(T, R)>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.options.$name = $name.into();
            self
        }
    )*};
}

impl<T: Transport, R: Tracking> QpBuilder<T, R> {
    fn new(pd: &Pd, cq: &CqHandle) -> Self {
        let (pd, options) = (pd.clone(), Options::DEFAULT);
        Self { pd, cq: cq.clone(), recv_cq: cq.clone(), options, counters: None, kind: PhantomData }
    }

    fn build(&self, receives: Receives<'_>) -> Result<(Qp<T, R>, Option<RecvQueue>)> {
        create(&self.pd, &self.cq, &self.options, self.counters.as_ref(), receives)
    }

    /// Counts what happens to the queue in `set`, and not in its [port's](crate::Device::counters).
    pub fn counters(self, set: &CounterSet) -> Self {
        Self { counters: Some(set.clone()), ..self }
    }

    setters! {
        /// A value of the caller's that comes back with the queue's completions and events. Unlike
        /// the queue's number, it never passes to a later queue. The default is 0.
        context: u64,
        /// How many requests may be outstanding, which is also what it reserves in its CQ. At
        /// least 2; the default is 128.
        send_depth: u32,
        /// How many slices one request may have. The default is 1.
        send_slices: usize,
        /// How many [inline](crate::Inline) bytes one request may have. The default is 0, but a few
        /// always fit: 28 on RC and UC, 44 on DC, 60 on UD and 76 on XRC.
        max_inline: usize,
        /// Whether to take a doorbell register of its own, through which a small request reaches
        /// the device whole. The default is yes, while the device has such registers left.
        blueflame: bool,
        /// The largest packet. The default, and the limit, is the port's.
        mtu: Mtu,
        /// The entry of the port's GID table to send from. The default is
        /// [`Port::default_gid`](crate::Port::default_gid). On InfiniBand, naming one also asks for
        /// global route headers.
        gid_index: u8,
        /// The service level, 0 to 15; on RoCE, the priority. The default is 0, or the first
        /// level that suits a [policy](PlacementPolicy::adaptive_routing) of `Yes` or `No`.
        service_level: u8,
        /// The traffic class; on RoCE v2, DSCP × 4 plus the bits of ECN. The default there is the
        /// one that the administrator set for the device, or else 106, and elsewhere it is 0.
        traffic_class: u8,
        /// The partition, by its P_Key with or without the membership bit. The default is the first
        /// in [`Port::pkeys`](crate::Port::pkeys) of which the port is a full member, or else the
        /// first of all.
        pkey: u16,
        /// The hop limit. The default is 64.
        hop_limit: u8,
        /// The 20-bit flow label. The default is derived from the two queues' numbers.
        flow_label: u32,
    }
}

/// The options of the queue pairs that receive.
macro_rules! receive_options {
    () => {
        /// Another CQ for the completions of its own receive queue.
        pub fn recv_cq(self, cq: &impl AsRef<CqHandle>) -> Self {
            Self { recv_cq: cq.as_ref().clone(), ..self }
        }

        setters! {
            /// How many receives its own queue holds, which is also what it reserves in its CQ.
            /// The default is 128. With direct placement both are doubled, to leave room behind a
            /// receive that completes late.
            recv_depth: u32,
            /// How many slices one receive may have. The default is 1.
            recv_slices: usize,
        }
    };
}

/// The options of the transports that have one peer.
macro_rules! connection_options {
    () => {
        setters! {
            /// The 24-bit sequence number of its first packet. The default is random, which keeps the
            /// late packets of a dropped QP from passing for those of the heir of its number; one
            /// value for both gives that up. After a [reset](Qp::reset) it always starts elsewhere.
            psn: u32,
        }
    };
}

/// The options of the reliable transports.
macro_rules! reliable_options {
    () => {
        setters! {
            /// Whether to issue and serve masked atomics. Off by default.
            masked_atomics: bool,
            /// Whether the result of a signalled read or atomic that fits in a CQE comes in
            /// [`Completion::reply`](crate::Completion::reply), and **not** in its buffer. For a
            /// [`Qp::get`], that is its last element. Off by default.
            replies_in_completions: bool,
            /// How far data may be placed out of order. The default is in order.
            placement: PlacementPolicy,
            /// How long to wait for an acknowledgement, rounded up to 4.096 µs times a power of
            /// two. Beyond 2.4 hours it is for ever. The default is about a second.
            ack_timeout: Duration,
            /// How often to send again after a timeout, 0 to 7. The default is 7.
            retries: u8,
            /// How long a peer is to wait when there is no receive for its send, rounded up to one
            /// of InfiniBand's steps from 10 µs to 655 ms. The default is about a millisecond.
            rnr_delay: Duration,
            /// How often to send again when the peer has no receive, 0 to 6. The default is for
            /// ever.
            rnr_retries: u8,
            /// How many reads and atomics may be in progress in each direction, rounded up to a
            /// power of two. The default is 16.
            read_depth: u8,
        }
    };
}

impl QpBuilder<Rc> {
    /// For reliable connections whose requests and receives complete on `cq`.
    pub fn rc(pd: &Pd, cq: &impl AsRef<CqHandle>) -> Self {
        Self::new(pd, cq.as_ref())
    }

    /// Keeps failed requests for [`replay`](crate::replay), at the cost of counting packets.
    pub fn replay(self) -> QpBuilder<Rc, Replay> {
        let Self { pd, cq, recv_cq, options, counters, .. } = self;
        QpBuilder { pd, cq, recv_cq, options, counters, kind: PhantomData }
    }
}

impl<R: Tracking> QpBuilder<Rc, R> {
    receive_options!();
    reliable_options!();
    connection_options!();
    setters! {
        /// How many parts a request may [map](crate::IndirectRegion::map); binding a
        /// [`Window`](crate::Window) takes 1. The default is 0.
        max_key_parts: usize,
        /// Whether it takes the requests of a [`Copier`](crate::Copier). Off by default.
        copies: bool,
    }

    /// Creates a queue pair with a receive queue of its own, which can be filled at once.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors).
    pub fn create(&self) -> Result<(Unconnected<R>, RecvQueue)> {
        let (qp, receives) = self.build(Receives::Own(&self.recv_cq))?;
        Ok((Unconnected::new(qp), receives.expect("it has its own")))
    }

    /// Creates a queue pair that receives through a shared queue.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors), and [`Error::InvalidArgument`](crate::Error::InvalidArgument)
    /// if `srq` is on another device, or its topology does not suit the transport or the placement.
    pub fn create_on(&self, srq: &impl AsRef<SrqHandle>) -> Result<Unconnected<R>> {
        Ok(Unconnected::new(self.build(Receives::Shared(srq.as_ref()))?.0))
    }

    /// Creates a queue pair with no receive queue. It still serves writes, reads and atomics.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors).
    pub fn create_send_only(&self) -> Result<Unconnected<R>> {
        Ok(Unconnected::new(self.build(Receives::None)?.0))
    }
}

impl QpBuilder<Ud> {
    /// For datagram queues whose requests and receives complete on `cq`.
    pub fn ud(pd: &Pd, cq: &impl AsRef<CqHandle>) -> Self {
        Self::new(pd, cq.as_ref())
    }

    receive_options!();

    /// Makes it the port's QP 1, which only the driver of the whole function may create.
    pub(crate) fn management(mut self) -> Self {
        self.options.management = true;
        self
    }

    /// The Q_Key that a datagram must carry to be received. The default is `0x11111111`.
    ///
    /// Only a key of its own keeps out datagrams for a dropped queue that had the same number.
    pub fn qkey(mut self, qkey: u32) -> Self {
        self.options.key = Some(qkey.into());
        self
    }

    /// Creates a queue pair with a receive queue of its own. Each buffer's first
    /// [`Grh::BYTES`](crate::Grh::BYTES) are for the header.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors).
    pub fn create(&self) -> Result<(Qp<Ud>, RecvQueue)> {
        let (qp, receives) = self.build(Receives::Own(&self.recv_cq))?;
        Ok((qp.started()?, receives.expect("it has its own")))
    }

    /// Creates a queue pair that receives through a shared queue.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors), and [`Error::InvalidArgument`](crate::Error::InvalidArgument)
    /// if `srq` is on another device, or its topology does not suit the transport or the placement.
    pub fn create_on(&self, srq: &impl AsRef<SrqHandle>) -> Result<Qp<Ud>> {
        self.build(Receives::Shared(srq.as_ref()))?.0.started()
    }
}

impl QpBuilder<Dc> {
    /// For DC initiators whose requests complete on `cq`, and for DC targets.
    pub fn dc(pd: &Pd, cq: &impl AsRef<CqHandle>) -> Self {
        Self::new(pd, cq.as_ref())
    }

    reliable_options!();
    setters! {
        /// Gives an initiator [streams](Qp::post_on), of which this many can run at once. It is at
        /// least 2, and is rounded up to a power of two. Any 16-bit number names a stream.
        ///
        /// A failed request then flushes only its own stream, until that is
        /// [reset](Qp::reset_stream). By default all requests are one stream.
        streams: u32,
        /// How many streams that have failed, and have not been reset, fail the whole initiator. It
        /// is rounded up to a power of two. The default is the most that the device allows.
        failed_streams: u32,
    }

    /// The key that a target demands of initiators. The default is random, so that a
    /// [`Destination`](crate::Destination) for a dropped target does not reach the heir of its
    /// number; one key for both gives that up.
    pub fn access_key(mut self, key: u64) -> Self {
        self.options.key = Some(key);
        self
    }

    /// Creates an initiator.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors).
    pub fn create_initiator(&self) -> Result<Qp<Dc>> {
        let mut qp = self.build(Receives::None)?.0;
        qp.setup.landing = Some(flush::Landing::new(&self.pd, &qp.setup.endpoint)?);
        qp.started()
    }

    /// Creates a target, whose receives complete on the CQ of `srq`.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors), and [`Error::InvalidArgument`](crate::Error::InvalidArgument)
    /// if `srq` is on another device, or its topology does not suit the transport or the placement.
    pub fn create_target(&self, srq: &impl AsRef<SrqHandle>) -> Result<DcTarget> {
        DcTarget::new(&self.pd, &self.options, self.counters.as_ref(), srq.as_ref())
    }
}

impl QpBuilder<Uc> {
    /// For unreliable connections whose requests and receives complete on `cq`.
    pub fn uc(pd: &Pd, cq: &impl AsRef<CqHandle>) -> Self {
        Self::new(pd, cq.as_ref())
    }

    receive_options!();
    connection_options!();

    /// Creates a queue pair with a receive queue of its own, which can be filled at once.
    ///
    /// # Errors
    ///
    /// If the device has no UC, an option exceeds its limits, a CQ lacks room, or the device refuses.
    pub fn create(&self) -> Result<(Unpaired<Qp<Uc>>, RecvQueue)> {
        let (qp, receives) = self.build(Receives::Own(&self.recv_cq))?;
        Ok((Unpaired::new(qp), receives.expect("it has its own")))
    }

    /// Creates a queue pair that receives through a shared queue.
    ///
    /// # Errors
    ///
    /// As for [`create`](Self::create), and if the queue is striding or in an XRC domain.
    pub fn create_on(&self, srq: &impl AsRef<SrqHandle>) -> Result<Unpaired<Qp<Uc>>> {
        Ok(Unpaired::new(self.build(Receives::Shared(srq.as_ref()))?.0))
    }

    /// Creates a queue pair with no receive queue. It still serves writes.
    ///
    /// # Errors
    ///
    /// As for [`create`](Self::create).
    pub fn create_send_only(&self) -> Result<Unpaired<Qp<Uc>>> {
        Ok(Unpaired::new(self.build(Receives::None)?.0))
    }
}

impl QpBuilder<Xrc> {
    /// For XRC senders whose requests complete on `cq`, and for XRC receivers.
    pub fn xrc(pd: &Pd, cq: &impl AsRef<CqHandle>) -> Self {
        Self::new(pd, cq.as_ref())
    }

    reliable_options!();
    connection_options!();

    /// Creates a sender. It receives nothing, so traffic in both directions takes a sender and a
    /// receiver at each end.
    ///
    /// # Errors
    ///
    /// If the device has no XRC, an option exceeds its limits, the CQ lacks room, or the device refuses.
    pub fn create_sender(&self) -> Result<Unpaired<Qp<Xrc>>> {
        Ok(Unpaired::new(self.build(Receives::EmptyDomain)?.0))
    }

    /// Creates a receiver for the queues of `domain`. Each receive completes on its queue's CQ.
    ///
    /// # Errors
    ///
    /// If the domain is another device's, an option exceeds the device's limits, or the device refuses.
    pub fn create_receiver(&self, domain: &XrcDomain) -> Result<Unpaired<XrcReceiver>> {
        XrcReceiver::new(&self.pd, &self.cq, &self.options, self.counters.as_ref(), domain)
            .map(Unpaired::new)
    }
}
