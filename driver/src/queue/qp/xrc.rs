//! The two ends of an extended reliable connection.

use mlx5_prm::wqe::BLOCK_BYTES;
use mlx5_prm::{CreateQpIn, PmState, Qpc, u24};

use super::create::{in_domain, timestamp_format};
use super::{Core, Options, Qp, QpStatus, SendBatch, Setup};
use crate::device::{CounterSet, DmaBuffer, Numbered, Pd, Record, Uses};
use crate::queue::cq::CqHandle;
use crate::queue::recv::XrcDomain;
use crate::ring::op::{Encode, RemoteOperation, ToXrcSrq};
use crate::ring::{Payload, Request, Ring};
use crate::tracking::{Fences, Flags, Tag};
use crate::values::{Endpoint, Error, PostError, Result, TransportKind, Xrc};

/// Names one of the queues in a peer's [`XrcDomain`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct XrcSrqNumber(u24);

impl XrcSrqNumber {
    /// From what [`SrqHandle::number`](crate::SrqHandle::number) gave the peer.
    ///
    /// # Errors
    ///
    /// If it has more than 24 bits.
    pub fn new(number: u32) -> Result<Self> {
        let too_large =
            |_| Error::over_limit("an SRQ's number", number.into(), u24::MASK.into(), None);
        u24::try_new(number).map(Self).map_err(too_large)
    }
}

/// The receiving end of an extended reliable connection. It has no queues of its own, and passes
/// each request of its sender to a shared receive queue of its [`XrcDomain`].
///
/// A request for a queue that is not in the domain fails both ends.
///
/// ```
/// use mlx5::{Bytes, Cq, Device, Inline, Pd, QpBuilder, Request, SrqBuilder};
/// use mlx5::{XrcDomain, XrcSrqNumber};
///
/// let device = Device::open("sim")?;
/// let (pd, cq, domain) = (Pd::new(&device)?, Cq::new(&device, 256)?, XrcDomain::new(&device)?);
/// let inbox = SrqBuilder::new(&pd, &cq, 64).xrc_domain(&domain).create_inbox(Bytes::new(256))?;
/// let builder = QpBuilder::xrc(&pd, &cq);
/// let (sender, receiver) = (builder.create_sender()?, builder.create_receiver(&domain)?);
/// let (to_sender, to_receiver) = (sender.endpoint(), receiver.endpoint());
/// let (mut sender, _receiver) = (sender.connect(&to_receiver)?, receiver.connect(&to_sender)?);
///
/// sender.post_to(XrcSrqNumber::new(inbox.handle().number())?, Request::send(Inline(b"hello")))?;
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
pub struct XrcReceiver {
    pub(super) setup: Box<Setup>,
    pub(crate) core: Core,
}

impl XrcReceiver {
    /// Creates it, and takes it to the INIT state. Nothing is to complete on `cq`.
    pub(super) fn new(
        pd: &Pd,
        cq: &CqHandle,
        options: &Options,
        counters: Option<&CounterSet>,
        domain: &XrcDomain,
    ) -> Result<Self> {
        let device = pd.device();
        let mut setup = Setup::new(pd, options, TransportKind::Xrc)?;
        cq.check_on(device)?;
        domain.check_on(device)?;
        // DEVX demands both of every queue pair.
        let (rings, record) = (DmaBuffer::new(device, BLOCK_BYTES, false)?, Record::new(device)?);
        // With an index that has no route, a CQE of its own could not pass for another queue's.
        let tag = Tag::new()?;

        let mut uses = Uses::new(device);
        setup.count_in(&mut uses, counters)?;
        let (cqn, (record_umem, record_offset)) = (uses.name(cq), uses.name(&record));
        let context = Qpc::new()
            .with_st(setup.service_type())
            .with_pm_state(PmState::MIGRATED)
            .with_pd(uses.name(pd))
            .with_no_sq(true)
            .with_cqn_snd(cqn)
            .with_cqn_rcv(cqn)
            .with_ts_format(timestamp_format(device.caps()))
            .with_user_index(uses.name(&Numbered::new(tag.user_index(), tag)))
            .with_dbr_umem_id(record_umem)
            .with_dbr_addr(record_offset);
        let context = in_domain(context, &mut uses, domain, (pd, cq))?;
        let command = CreateQpIn::new().with_qpc(context).with_wq_umem_id(uses.name(&rings));
        let (object, output) = uses.create(&command, &[])?;

        setup.endpoint.number = output.qpn().value();
        let core = Core::new(object, &context, &setup, true);
        core.initialize(&setup)?;
        Ok(Self { setup: setup.into(), core })
    }

    /// Its own end of the connection. Completions of receives have its number as their
    /// [`queue`](crate::Completion::queue).
    pub fn endpoint(&self) -> Endpoint {
        self.setup.endpoint
    }

    /// Asks the device for its state.
    ///
    /// # Errors
    ///
    /// If the device has failed, or refuses.
    pub fn query(&self) -> Result<QpStatus> {
        QpStatus::of(&self.core)
    }
}

impl Qp<Xrc> {
    /// Its own end of the connection.
    pub fn endpoint(&self) -> Endpoint {
        self.setup.endpoint
    }

    /// Posts a request for one of the peer's queues, and rings the doorbell. A write, read or atomic
    /// must be for a region in that queue's protection domain.
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as on RC.
    #[inline(always)]
    pub fn post_to<O: RemoteOperation, P: Payload>(
        &mut self,
        srq: XrcSrqNumber,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.request(srq, request, Ring::Now)
    }

    /// As [`Qp::fence`] on RC.
    #[inline]
    pub fn fence(&mut self) {
        self.sender.fence();
    }

    #[inline(always)]
    pub(super) fn request<O: RemoteOperation, P: Payload>(
        &mut self,
        XrcSrqNumber(srq): XrcSrqNumber,
        request: Request<O, P>,
        ring: Ring,
    ) -> Result<(), PostError> {
        let mut request = request.wrapped(|op| ToXrcSrq { op, srq });
        if self.sender.knows(Fences::DUE) {
            request.op = request.op.after_fence();
        }
        self.submit(None, request, Flags::NONE, ring)
    }
}

impl SendBatch<'_, Xrc> {
    /// As [`Qp::fence`] on RC.
    #[inline]
    pub fn fence(&mut self) {
        self.0.fence();
    }

    /// Adds a request. If it is refused, those before it still go.
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as on RC.
    #[inline(always)]
    pub fn push_to<O: RemoteOperation, P: Payload>(
        &mut self,
        srq: XrcSrqNumber,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.0.request(srq, request, Ring::Later)
    }
}
