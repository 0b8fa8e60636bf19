//! Shared receive queues, plain and of an XRC domain.

use std::sync::Arc;

use mlx5::Feature;
use mlx5::raw::{self, RecvMemory, RecvRing, Umem};
use mlx5_prm::{
    ArmXrcSrqIn, ArmXrcSrqOp, Bytes, CreateRmpIn, CreateXrcSrqIn, Log2, ModifyRmpIn, Multiple,
    Pow2, QueryRmpIn, QueryXrcSrqIn, RmpState, Rmpc, Wq, WqType, XrcSrqc, u24,
};

use super::cq::{Completions, Cq};
use super::lock::Lock;
use super::route::{Route, SharedRing, Slots};
use super::xrc::Xrcd;
use crate::abi::*;
use crate::boundary::{Result, lacks, require};
use crate::context::{Subject, Unacknowledged};
use crate::memory::Pd;
use crate::registry::{self, Object, Public};

/// The bytes that a doorbell record has to itself after a ring: a cache line.
pub(super) const RECORD_BYTES: usize = 64;

/// The field for a power of two that has been held against its limit.
pub(super) fn log2<T: mlx5_prm::arbitrary_int::traits::UnsignedInteger>(count: u32) -> Log2<T> {
    Log2::from_count(count.into()).expect("a power of two within the field's range")
}

#[repr(C)]
pub(crate) struct Srq {
    public: Public<ibv_srq>,
    object: raw::Object,
    pub(crate) ring: Arc<Lock<SharedRing>>,
    pub(crate) number: u24,
    /// An XRC SRQ completes on a CQ of its own. Dropped after the object, this takes its CQEs out.
    xrc: Option<(Completions, Arc<Xrcd>)>,
    /// What it was granted.
    sizes: ibv_srq_attr,
    pub(crate) unacknowledged: Arc<Unacknowledged>,
    pub(super) pd: Arc<Pd>,
}

/// The domain and the CQ, if the SRQ is to be of XRC.
fn xrc_parents(pd: &Pd, attr: &ibv_srq_init_attr_ex) -> Result<Option<(Arc<Xrcd>, Arc<Cq>)>> {
    const PARENTS: u32 = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;

    require(attr.comp_mask < IBV_SRQ_INIT_ATTR_TM << 1, "an SRQ's `comp_mask` has an unknown bit")?;
    match if attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 { attr.srq_type } else { IBV_SRQT_BASIC }
    {
        IBV_SRQT_BASIC => return Ok(None),
        IBV_SRQT_TM => return Err(lacks("tag matching")),
        other => require(other == IBV_SRQT_XRC, format_args!("{other} is no type of SRQ"))?,
    }
    require(attr.comp_mask & PARENTS == PARENTS, "an XRC SRQ needs an XRC domain and a CQ")?;
    let (xrcd, cq) = (registry::find::<Xrcd>(attr.xrcd)?, registry::find::<Cq>(attr.cq)?);
    pd.context.check_owns(&xrcd.context, Xrcd::KIND)?;
    pd.context.check_owns(&cq.context, Cq::KIND)?;
    Ok(Some((xrcd, cq)))
}

/// Creates a plain SRQ over a `ring` that starts `memory`, with its record right after it.
fn create_plain(pd: &Pd, memory: &Arc<Umem>, ring: RecvMemory) -> Result<(raw::Object, u24)> {
    let queue = Wq::new()
        .with_wq_type(WqType::LINKED_LIST)
        .with_pd(u24::new(pd.domain.number()))
        .with_log_wq_sz(log2(ring.wqes))
        .with_log_wq_stride(log2(ring.stride as u32))
        .with_wq_umem_id(memory.id())
        .with_dbr_umem_id(memory.id())
        .with_dbr_addr(u64::from(ring.wqes) * ring.stride as u64);
    let command = CreateRmpIn::new().with_ctx(Rmpc::new().with_state(RmpState::RDY).with_wq(queue));
    // SAFETY: it reaches only the memory that it is about to keep, and the program's buffers.
    let (mut object, made) = unsafe { raw::Object::create(&pd.context.device, &command, &[]) }?;
    object.keep((memory.clone(), pd.domain.clone()));
    Ok((object, made.rmpn()))
}

/// The same for one of an XRC domain.
fn create_xrc(
    pd: &Pd,
    memory: &Arc<Umem>,
    ring: RecvMemory,
    (xrcd, cq, route): (&Xrcd, &Cq, &Route),
) -> Result<(raw::Object, u24)> {
    let record = Multiple::new(Bytes::new(u64::from(ring.wqes) * ring.stride as u64));
    let stride = Pow2::new(Bytes::new(ring.stride as u64));
    let context = XrcSrqc::new()
        .with_xrcd(xrcd.domain.number)
        .with_pd(u24::new(pd.domain.number()))
        .with_cqn(u24::new(cq.number))
        .with_user_index(route.user_index())
        .with_log_xrc_srq_size(log2(ring.wqes))
        .with_rq_stride(stride.expect("a receive WQE is a power of two, within `max_wqe_sz_rq`"))
        .with_dbr_umem_id(memory.id())
        .with_db_record_addr(record.expect("a ring is of whole words"));
    let command =
        CreateXrcSrqIn::new().with_xrc_srq_context_entry(context).with_xrc_srq_umem_id(memory.id());
    // SAFETY: it reaches only the memory that it is about to keep, and the program's buffers.
    let (mut object, made) = unsafe { raw::Object::create(&pd.context.device, &command, &[]) }?;
    object.keep((memory.clone(), pd.domain.clone(), xrcd.domain.clone(), cq.handle.clone()));
    Ok((object, made.xrc_srqn()))
}

impl Srq {
    /// Writes the sizes that it grants back to `attr`.
    pub(crate) fn new(pd: Arc<Pd>, attr: &mut ibv_srq_init_attr_ex) -> Result<Arc<Self>> {
        pd.context.device.caps().require(Feature::SharedReceiveQueues)?;
        let (parents, ibv_srq_attr { max_wr, max_sge, .. }) = (xrc_parents(&pd, attr)?, attr.attr);
        let (most, most_sge) = (pd.context.limits.srq_wr, pd.context.limits.srq_sge);
        require(
            (1..=most).contains(&max_wr),
            format_args!("an SRQ's `max_wr` is from 1 to {most}"),
        )?;
        require(max_sge <= most_sge, format_args!("an SRQ's `max_sge` is at most {most_sge}"))?;

        // One WQE always stays behind.
        let wqes = (max_wr + 1).next_power_of_two();
        let stride = RecvRing::<true>::stride_for(max_sge as usize);
        let len = wqes as usize * stride;
        let memory = Arc::new(pd.ring_memory(len + RECORD_BYTES, MLX5DV_RES_TYPE_SRQ)?);
        // SAFETY: the ring and the record lie in the memory, which the ring's owner keeps.
        let ring = unsafe {
            let start = memory.as_ptr();
            RecvRing::<true>::new(RecvMemory::new(start, wqes, stride, start.add(len)))
        };
        let (place, max_sge) = (ring.memory(), ring.capacity() as u32);
        let ring = SharedRing { ring, wr_ids: Slots::new(wqes), _memory: memory.clone() };
        let ring = Arc::new(Lock::new(ring, !pd.context.single_threaded));
        let ((object, number), xrc) = match parents {
            None => (create_plain(&pd, &memory, place)?, None),
            Some((xrcd, cq)) => {
                let route = Route::new(None, 0, Some(ring.clone()))?;
                let made = create_xrc(&pd, &memory, place, (&xrcd, &cq, &route))?;
                (made, Some((Completions::new(route, vec![cq]), xrcd)))
            }
        };

        attr.attr = ibv_srq_attr { max_wr: wqes - 1, max_sge, ..attr.attr };
        let public = Public::new(ibv_srq {
            context: pd.context.public(),
            srq_context: attr.srq_context,
            pd: pd.public(),
            handle: registry::next_handle(),
            ..Default::default()
        });
        let (sizes, unacknowledged) = (attr.attr, Arc::default());
        let srq = Arc::new(Self { public, object, ring, number, xrc, sizes, unacknowledged, pd });
        srq.pd.context.listen(srq.subject(), srq.public(), &srq.unacknowledged);
        Ok(srq)
    }

    /// # Safety
    ///
    /// It must be an SRQ of this library that stays alive.
    #[inline(always)]
    pub(crate) unsafe fn at<'a>(public: *mut ibv_srq) -> &'a Self {
        // SAFETY: it starts with what the program sees of it.
        unsafe { &*public.cast() }
    }

    fn subject(&self) -> Subject {
        Subject::Srq(self.number.value())
    }

    pub(super) fn is_xrc(&self) -> bool {
        self.xrc.is_some()
    }

    pub(crate) fn memory(&self) -> RecvMemory {
        self.ring.lock().ring.memory()
    }

    pub(crate) fn modify(&self, attr: &ibv_srq_attr, mask: u32) -> Result {
        require(mask & !IBV_SRQ_LIMIT == 0, "only the limit of an SRQ can be changed")?;
        if mask == 0 {
            return Ok(());
        }
        let (most, limit) = (self.sizes.max_wr, attr.srq_limit as u16);
        require(attr.srq_limit <= most, format_args!("this SRQ's limit is at most {most}"))?;
        if self.is_xrc() {
            let command =
                ArmXrcSrqIn::new().with_op_mod(ArmXrcSrqOp::XRC_SRQ.raw()).with_lwm(limit);
            // SAFETY: the limit only asks for an event.
            unsafe { raw::modify(&self.object, &command.with_xrc_srqn(self.number)) }?;
            return Ok(());
        }
        let mut command = ModifyRmpIn::new().with_rmp_state(RmpState::RDY).with_rmpn(self.number);
        command.bitmask_mut().set_lwm(true);
        command.ctx_mut().set_state(RmpState::RDY);
        command.ctx_mut().wq_mut().set_lwm(limit);
        // SAFETY: the limit only asks for an event.
        unsafe { raw::modify(&self.object, &command) }?;
        Ok(())
    }

    pub(crate) fn query(&self) -> Result<ibv_srq_attr> {
        // SAFETY: a query changes nothing.
        let limit = unsafe {
            match self.is_xrc() {
                true => raw::query(&self.object, &QueryXrcSrqIn::new().with_xrc_srqn(self.number))?
                    .xrc_srq_context_entry()
                    .lwm(),
                false => raw::query(&self.object, &QueryRmpIn::new().with_rmpn(self.number))?
                    .rmp_context()
                    .wq()
                    .lwm(),
            }
        };
        Ok(ibv_srq_attr { srq_limit: limit.into(), ..self.sizes })
    }
}

impl Object for Srq {
    type C = ibv_srq;
    const KIND: &'static str = "SRQ";

    fn public(&self) -> *mut ibv_srq {
        self.public.get()
    }

    fn retire(&self, patiently: bool) {
        self.pd.context.ignore(self.subject());
        if patiently {
            self.unacknowledged.wait(Self::KIND);
        }
    }
}
