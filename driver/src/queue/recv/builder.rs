//! Creating a shared receive queue.

#![allow(unsafe_code)]

use std::sync::Arc;

use mlx5_prm::wqe::SEGMENT_BYTES;
use mlx5_prm::{Bytes, CreateRmpIn, DoorbellCounter, RmpState, Rmpc, Strides, Wq, u24};

use super::queue::Poster;
use super::shared::Shared;
use super::xrc::{Parents, create_xrc_srq};
use super::{Inbox, Srq, SrqHandle, XrcDomain};
use crate::device::{DmaBuffer, FirmwareObject, Numbered, Pd, Record, Uses};
use crate::queue::cq::{Claim, CqHandle};
use crate::queue::memory::Region;
use crate::ring::{RecvMemory, RecvRing, address_in};
use crate::tracking::{Geometry, Lender, MAX_INBOX_BYTES, Receiver, Seat, Shelf, Tracker};
use crate::values::{
    Access, Error, Feature, MAX_MESSAGE, PlacementPolicy, Resolved, Result, Subject, Topology,
    TransportKind, at_most, log2,
};

/// No upstream driver makes a smaller ring.
const LEAST_WQES: u32 = 64;

/// The options of an [`Srq`] or an [`Inbox`].
///
/// ```
/// use mlx5::{Bytes, Cq, Device, Pd, SrqBuilder, Strides, Striding, Topology};
///
/// let device = Device::open("sim:cx5")?;
/// let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 4096)?);
/// let striding = Striding::new(Bytes::new(256), Strides::new(256));
/// let inbox = SrqBuilder::new(&pd, &cq, 16)
///     .prefer(&[Topology::MessageBased(striding), Topology::Cyclic])
///     .create_inbox(Bytes::new(8192))?;
/// assert_eq!(inbox.handle().topology(), Topology::Cyclic); // ConnectX-5 lacks the first.
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct SrqBuilder {
    pd: Pd,
    cq: CqHandle,
    depth: u32,
    max_slices: usize,
    preference: Vec<Topology>,
    transport: TransportKind,
    placement: Option<PlacementPolicy>,
    cookie: u64,
    context: u64,
    data_in_completions: bool,
    domain: Option<XrcDomain>,
}

impl SrqBuilder {
    /// For a queue of `depth` buffers, all of whose receives complete on `cq`.
    ///
    /// It reserves `depth` entries there, or if it is striding one for each stride.
    pub fn new(pd: &Pd, cq: &impl AsRef<CqHandle>, depth: u32) -> Self {
        Self {
            pd: pd.clone(),
            cq: cq.as_ref().clone(),
            depth,
            max_slices: 1,
            preference: vec![Topology::List],
            transport: TransportKind::Rc,
            placement: None,
            cookie: 0,
            context: 0,
            data_in_completions: true,
            domain: None,
        }
    }

    /// The topologies to try, best first. The first that the device, the transport and the
    /// placement allow is taken. The default is a list.
    pub fn prefer(self, topologies: &[Topology]) -> Self {
        Self { preference: topologies.to_vec(), ..self }
    }

    /// The transport that the topology must suit. The default is RC.
    pub fn transport(self, transport: TransportKind) -> Self {
        Self { transport, ..self }
    }

    /// Puts the queue in an XRC domain. Peers then reach it by its [number](SrqHandle::number),
    /// through the domain's [receivers](crate::XrcReceiver), and no queue pair can be created on it.
    ///
    /// Its receives complete with its own [context](Self::context). It can be a list or an emulated
    /// cyclic queue.
    pub fn xrc_domain(self, domain: &XrcDomain) -> Self {
        Self { domain: Some(domain.clone()), transport: TransportKind::Xrc, ..self }
    }

    /// The placement that the topology must suit: what the queue's users will be given.
    pub fn placement(self, policy: PlacementPolicy) -> Self {
        Self { placement: Some(policy), ..self }
    }

    /// For an [`Srq`]: how many slices one receive may have. The default is 1.
    pub fn max_slices(self, max_slices: usize) -> Self {
        Self { max_slices, ..self }
    }

    /// For an [`Inbox`]: the cookie of all its completions. The default is 0.
    pub fn cookie(self, cookie: u64) -> Self {
        Self { cookie, ..self }
    }

    /// For an [`Inbox`]: whether a small message may travel in its CQE, from where the driver copies
    /// it to its buffer. That saves the device a write, and is the default.
    pub fn data_in_completions(self, data_in_completions: bool) -> Self {
        Self { data_in_completions, ..self }
    }

    /// A value of the caller's that comes back with the queue's events, in a
    /// [`Notice`](crate::Notice). Its receives complete with the context of the queue pair or DC
    /// target that took them. The default is 0.
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Creates a queue that takes its buffers from the user. It cannot be striding.
    ///
    /// # Errors
    ///
    /// - [`CqTooSmall`](crate::ErrorKind::CqTooSmall) if the CQ has fewer free entries than the
    ///   queue reserves.
    /// - [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if the depth or the number of slices is
    ///   above the device's limit.
    /// - [`Error::InvalidArgument`] if the depth is 0, the CQ is on another device, or the
    ///   placement cannot be met. Also if none of the preferred topologies can be used; the message
    ///   then gives the reason for each.
    /// - [`Error::Unsupported`] without [`Feature::SharedReceiveQueues`], or a
    ///   [device error](crate::Error#device-errors).
    pub fn create(&self) -> Result<Srq> {
        let topology = self.choose(false)?;
        let (ring, parts) = self.prepare(topology, self.max_slices)?;
        let tracker = Arc::new(Tracker::new(ring.memory().wqes, topology.relinks()));
        let handle = self.finish(parts, topology, None, Receiver::Posted(tracker.clone()))?;
        Ok(Srq { poster: Poster::new(ring, tracker, self.depth), handle })
    }

    /// Creates a queue that owns its buffers, for messages of up to `max_message` bytes; for UD,
    /// add the 40 of the [`Grh`](crate::Grh). With 0 it has no buffers, and serves only writes with
    /// immediate and empty sends.
    ///
    /// # Errors
    ///
    /// As for [`create`](Self::create). Also [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if
    /// `max_message` is more than the topology can take, and [`Error::InvalidArgument`] if a
    /// striding queue has fewer than 2 buffers, or the buffers together are too large.
    pub fn create_inbox(&self, max_message: Bytes<u32>) -> Result<Inbox> {
        at_most("the longest message", max_message.get().into(), MAX_MESSAGE, "log_max_msg")?;
        let topology = self.choose(true)?;
        // With one, a single message that is held would stop the queue at the next filler.
        if topology.striding().is_some() && self.depth < 2 {
            return Err(Error::invalid("a striding queue needs at least 2 buffers"));
        }
        let limit = topology.check_sizes(self.pd.device().caps(), max_message)?;
        let geometry = Geometry::new(topology, self.depth, max_message.get());
        let (ring, parts) = self.prepare(topology, 1)?;
        let bytes = (geometry.spacing * self.depth as usize).max(1);
        if bytes as u64 > MAX_INBOX_BYTES {
            let why =
                format!("an inbox can have {MAX_INBOX_BYTES} bytes of buffers, and not {bytes}");
            return Err(Error::invalid(why));
        }
        let region = Region::new(&self.pd, bytes, Access::LOCAL_WRITE)?;
        let stock = Inbox::stock(&region)?;
        // SAFETY: the shelf goes to the inbox, which drops it before its handle to the ring. Should
        // a step below fail, nothing has posted through it since.
        let shelf = unsafe { Shelf::new(ring, region.local(), geometry) };
        let (lender, shelf) = Lender::new(shelf, region.memory().clone(), geometry, self.cookie)?;
        let handle = self.finish(parts, topology, limit, Receiver::Lent(lender.into()))?;
        Ok(Inbox::new(shelf, handle, (region, stock), geometry))
    }

    fn choose(&self, owns_buffers: bool) -> Result<Topology> {
        let caps = self.pd.device().caps();
        self.cq.check_on(self.pd.device())?;
        caps.require(Feature::SharedReceiveQueues)?;
        match (&self.domain, self.transport == TransportKind::Xrc) {
            (Some(domain), true) => domain.check_on(self.pd.device())?,
            (None, false) => {}
            _ => {
                return Err(Error::invalid(
                    "a queue has an `xrc_domain` if, and only if, it is for XRC",
                ));
            }
        }
        let placement = Resolved::new(caps, self.transport, self.placement)?.level;
        let mut refusals = Vec::new();
        for &topology in &self.preference {
            match topology.check(caps, self.cq.is_compressed(), self.transport, placement) {
                Ok(()) if self.domain.is_some() && topology == Topology::Cyclic => {
                    refusals.push(format!("{topology}: the device has only lists for XRC"));
                }
                Ok(()) if owns_buffers || topology.striding().is_none() => return Ok(topology),
                Ok(()) => refusals.push(format!("{topology}: only an inbox can be striding")),
                Err(why) => refusals.push(format!("{topology}: {why}")),
            }
        }
        let why = if refusals.is_empty() { "none was named".into() } else { refusals.join("; ") };
        Err(Error::invalid(format!("no topology can be used for {}: {why}", self.transport)))
    }

    /// Checks the sizes, and makes the ring for WQEs of `slices` and all else that the queue needs.
    fn prepare(&self, topology: Topology, slices: usize) -> Result<(RecvRing<true>, Parts)> {
        let Self { ref pd, ref cq, depth, .. } = *self;
        let (device, caps) = (pd.device(), pd.device().caps().general());
        if depth == 0 {
            return Err(Error::at_least("a shared receive queue's depth", 1));
        }
        let most = caps.log_max_srq_sz().count().min(1 << 15) - 1;
        at_most("the shared receive queue's depth", depth.into(), most, "log_max_srq_sz")?;
        let most = (u64::from(caps.max_wqe_sz_rq().get()) / SEGMENT_BYTES as u64).saturating_sub(1);
        at_most("the slices of a receive", slices as u64, most, "max_wqe_sz_rq")?;

        let strides = topology.striding().map_or(1, |striding| striding.per_buffer.get());
        let seat = cq.reserve(u64::from(depth) * u64::from(strides))?;
        let wqes = (depth + 1).next_power_of_two().max(LEAST_WQES);
        let stride = RecvRing::<true>::stride_for(slices);
        let buffer = DmaBuffer::new(device, wqes as usize * stride, false)?;
        let record = Record::new(device)?;
        let counter = address_in(record.page(), record.offset(), DoorbellCounter::BYTES);
        // SAFETY: the buffer and the record go to the object, which the ring's owner keeps.
        let ring = unsafe {
            RecvRing::<true>::new(RecvMemory::new(buffer.as_ptr(), wqes, stride, counter))
        };
        Ok((ring, Parts { seat, wqes, buffer, record }))
    }

    fn finish(
        &self,
        Parts { seat, wqes, buffer, record }: Parts,
        topology: Topology,
        message_limit: Option<Strides<u16>>,
        receiver: Receiver,
    ) -> Result<SrqHandle> {
        let Self { ref pd, ref cq, depth, data_in_completions, .. } = *self;
        let mut uses = Uses::new(pd.device());
        uses.hold(seat);
        let (object, number) = match &self.domain {
            None => create_rmp(uses, pd, topology, wqes, &buffer, &record)?,
            Some(domain) => {
                let claim = Claim { cq: cq.clone(), entries: 0, queue: receiver.clone() };
                let user_index = uses.name(&claim.attach(self.context)?);
                create_xrc_srq(
                    uses,
                    &Parents { domain, pd, cq, user_index },
                    wqes,
                    &buffer,
                    &record,
                )?
            }
        };
        pd.device().set_context(Subject::Srq(number.value()), self.context);
        let cq = cq.clone();
        let shared = Shared {
            object,
            number,
            depth,
            topology,
            message_limit,
            data_in_completions,
            is_in_domain: self.domain.is_some(),
            receiver,
            cq,
        };
        Ok(SrqHandle(Arc::new(shared)))
    }
}

/// What a queue is about to be created with.
struct Parts {
    seat: Seat,
    wqes: u32,
    buffer: DmaBuffer,
    record: Record,
}

/// A queue that stays empty. Linux and UCX name one in every DC initiator, although it receives
/// nothing, so firmware may insist on it.
pub(crate) fn placeholder(pd: &Pd) -> Result<Numbered> {
    let (uses, (buffer, record)) = (Uses::new(pd.device()), empty_ring(pd)?);
    let (object, number) = create_rmp(uses, pd, Topology::List, LEAST_WQES, &buffer, &record)?;
    Ok(Numbered::new(number, object))
}

/// The same for an XRC queue pair, as Linux names one there. Its domain has no receiver, so nothing
/// ever completes on `cq`.
pub(crate) fn xrc_placeholder(pd: &Pd, cq: &CqHandle) -> Result<Numbered> {
    let (domain, (buffer, record)) = (&XrcDomain::new(pd.device())?, empty_ring(pd)?);
    let parents = Parents { domain, pd, cq, user_index: u24::new(0) };
    let (object, number) =
        create_xrc_srq(Uses::new(pd.device()), &parents, LEAST_WQES, &buffer, &record)?;
    Ok(Numbered::new(number, object))
}

fn empty_ring(pd: &Pd) -> Result<(DmaBuffer, Record)> {
    let bytes = LEAST_WQES as usize * RecvRing::<true>::stride_for(1);
    Ok((DmaBuffer::new(pd.device(), bytes, false)?, Record::new(pd.device())?))
}

/// The firmware object for `wqes` entries that fill `buffer`.
fn create_rmp(
    mut uses: Uses<'_>,
    pd: &Pd,
    topology: Topology,
    wqes: u32,
    buffer: &DmaBuffer,
    record: &Record,
) -> Result<(FirmwareObject, u24)> {
    let (record_umem, record_offset) = uses.name(record);
    let queue = Wq::new()
        .with_pd(uses.name(pd))
        .with_log_wq_sz(log2(wqes))
        .with_log_wq_stride(log2((buffer.len() / wqes as usize) as u32))
        .with_wq_umem_id(uses.name(buffer))
        .with_dbr_umem_id(record_umem)
        .with_dbr_addr(record_offset);
    let context = Rmpc::new().with_state(RmpState::RDY).with_wq(topology.describe(queue));
    let (object, output) = uses.create(&CreateRmpIn::new().with_ctx(context), &[])?;
    Ok((object, output.rmpn()))
}
