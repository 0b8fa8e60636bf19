//! Shared receive queues.

use std::ffi::c_void;
use std::sync::Arc;

use mlx5::Feature;
use mlx5::raw::{self, RecvMemory, RecvRing};
use mlx5_prm::{CreateRmpIn, Log2, ModifyRmpIn, QueryRmpIn, RmpState, Rmpc, Wq, WqType, u24};

use super::lock::Lock;
use super::route::{SharedRing, Slots};
use crate::abi::*;
use crate::boundary::{Result, require};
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
    pub(super) number: u24,
    /// What it was granted.
    sizes: ibv_srq_attr,
    pub(crate) unacknowledged: Arc<Unacknowledged>,
    pub(super) pd: Arc<Pd>,
}

impl Srq {
    /// Writes the sizes that it grants back to `attr`.
    pub(crate) fn new(
        pd: Arc<Pd>,
        srq_context: *mut c_void,
        attr: &mut ibv_srq_attr,
    ) -> Result<Arc<Self>> {
        let (device, limits) = (&pd.context.device, pd.context.limits);
        device.caps().require(Feature::SharedReceiveQueues)?;
        let (most, most_sge) = (limits.srq_wr, limits.srq_sge);
        require(
            (1..=most).contains(&attr.max_wr),
            format_args!("an SRQ's `max_wr` is from 1 to {most}"),
        )?;
        require(
            attr.max_sge <= most_sge,
            format_args!("an SRQ's `max_sge` is at most {most_sge}"),
        )?;

        // One WQE always stays behind, and a ring fills at least a block.
        let wqes = (attr.max_wr + 1).next_power_of_two();
        let stride = RecvRing::<true>::stride_for(attr.max_sge as usize);
        let len = wqes as usize * stride;
        let memory = Arc::new(pd.ring_memory(len + RECORD_BYTES, MLX5DV_RES_TYPE_SRQ)?);
        // SAFETY: the ring and the record lie in the memory, which the ring's owner keeps.
        let ring = unsafe {
            let start = memory.as_ptr();
            RecvRing::<true>::new(RecvMemory::new(start, wqes, stride, start.add(len)))
        };
        let queue = Wq::new()
            .with_wq_type(WqType::LINKED_LIST)
            .with_pd(u24::new(pd.domain.number()))
            .with_log_wq_sz(log2(wqes))
            .with_log_wq_stride(log2(stride as u32))
            .with_wq_umem_id(memory.id())
            .with_dbr_umem_id(memory.id())
            .with_dbr_addr(len as u64);
        let command =
            CreateRmpIn::new().with_ctx(Rmpc::new().with_state(RmpState::RDY).with_wq(queue));
        // SAFETY: it reaches only the memory that it is about to keep, and the program's buffers.
        let (mut object, made) = unsafe { raw::Object::create(device, &command, &[]) }?;
        object.keep((memory.clone(), pd.domain.clone()));

        (attr.max_wr, attr.max_sge) = (wqes - 1, ring.capacity() as u32);
        let ring = SharedRing { ring, wr_ids: Slots::new(wqes), _memory: memory };
        let (context, handle) = (pd.context.public(), registry::next_handle());
        let srq = Arc::new(Self {
            public: Public::new(ibv_srq {
                context,
                srq_context,
                pd: pd.public(),
                handle,
                ..Default::default()
            }),
            object,
            ring: Lock::new(ring, !pd.context.single_threaded).into(),
            number: made.rmpn(),
            sizes: *attr,
            unacknowledged: Arc::default(),
            pd,
        });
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

    pub(crate) fn memory(&self) -> RecvMemory {
        self.ring.lock().ring.memory()
    }

    pub(crate) fn modify(&self, attr: &ibv_srq_attr, mask: u32) -> Result {
        require(mask & !IBV_SRQ_LIMIT == 0, "only the limit of an SRQ can be changed")?;
        if mask == 0 {
            return Ok(());
        }
        let most = self.sizes.max_wr;
        require(attr.srq_limit <= most, format_args!("this SRQ's limit is at most {most}"))?;
        let mut command = ModifyRmpIn::new().with_rmp_state(RmpState::RDY).with_rmpn(self.number);
        command.bitmask_mut().set_lwm(true);
        command.ctx_mut().set_state(RmpState::RDY);
        command.ctx_mut().wq_mut().set_lwm(attr.srq_limit as u16);
        // SAFETY: the limit only asks for an event.
        unsafe { raw::modify(&self.object, &command) }?;
        Ok(())
    }

    pub(crate) fn query(&self) -> Result<ibv_srq_attr> {
        // SAFETY: a query changes nothing.
        let answer =
            unsafe { raw::query(&self.object, &QueryRmpIn::new().with_rmpn(self.number)) }?;
        Ok(ibv_srq_attr { srq_limit: answer.rmp_context().wq().lwm().into(), ..self.sizes })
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
