//! Receive memory pools.

use mlx5_prm::{
    CommandStatus, CreateRmpIn, CreateRmpOut, DestroyRmpIn, DestroyRmpOut, DoorbellCounter,
    ModifyRmpIn, ModifyRmpOut, QueryRmpIn, QueryRmpOut, RmpBitmask, RmpState, Wq, WqType,
    WqeDataSeg, u24,
};

use super::Firmware;
use super::call::Call;
use super::objects::{Kind, Uses};
use super::ring::{Place, SIZED, Shape};
use crate::engine::{Engine, Ring};
use crate::refusal::{Refusal, Result, require, require_or};

/// A WQE with fewer strides than this needs `ext_stride_num_range`.
const FEWEST_PLAIN_STRIDES: u64 = 512;
const FEWEST_STRIDES: u64 = 8;

/// How a WQE's buffer is cut up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Striding {
    pub(super) count: u64,
    pub(super) size: u64,
}

pub(super) fn striding(wq: &Wq) -> Option<Striding> {
    let (count, size) = (wq.strides_per_wqe().get().get(), wq.stride_size().get().get());
    [WqType::LINKED_LIST_STRIDING, WqType::CYCLIC_STRIDING]
        .contains(&wq.wq_type())
        .then_some(Striding { count, size })
}

impl Firmware {
    pub(super) fn create_rmp(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, CreateRmpIn>,
    ) -> Result<CreateRmpOut> {
        let (rmpc, wq) = (call.ctx(), call.ctx().wq());
        require(rmpc.state() == RmpState::RDY, "an RMP's `state` must be ready")?;
        require(!rmpc.basic_cyclic_rcv_wqe(), "`basic_cyclic_rcv_wqe` is not supported")?;
        self.check_rmp(wq)?;
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::Pd, wq.pd())?;
        let ring = self.wq_ring::<DoorbellCounter>(&mut uses, wq, call.tail)?;

        let rmpn = self.create(Kind::Rmp, uses)?;
        engine.create_rmp(rmpn, rmpc, ring).expect(SIZED);
        Ok(CreateRmpOut::new().with_rmpn(u24::new(rmpn)))
    }

    /// The memory of a `wq` whose doorbell record is an `R`. Its pages, if any, are in `list`.
    pub(crate) fn wq_ring<R>(&self, uses: &mut Uses, wq: &Wq, list: &[u8]) -> Result<Ring> {
        let place = if wq.wq_umem_valid() {
            Place::Umem { id: wq.wq_umem_id(), offset: wq.wq_umem_offset() }
        } else {
            Place::Pages {
                list: wq.pas(list),
                page_size: wq.page_size(),
                page_offset: wq.page_offset().value(),
            }
        };
        let shape = Shape::work_queue(wq.log_wq_sz().count() * wq.log_wq_stride().count());
        let pages = self.ring(uses, place, shape)?;
        let umem = wq.dbr_umem_valid().then(|| wq.dbr_umem_id());
        Ok(Ring { pages, record: self.doorbell_record::<R>(uses, umem, wq.dbr_addr())? })
    }

    pub(super) fn check_rmp(&self, wq: &Wq) -> Result {
        let (caps, wqes) = (self.caps.general(), wq.log_wq_sz().count());
        require(caps.log_max_rmp().count() > 1, "an RMP needs `log_max_rmp`")?;
        require(wqes <= caps.log_max_srq_sz().count(), "`log_wq_sz` exceeds `log_max_srq_sz`")?;
        // The shortest WQE is a header and one data segment.
        let sizes = 2 * WqeDataSeg::BYTES as u64..=caps.max_wqe_sz_rq().get().into();
        require(
            sizes.contains(&wq.log_wq_stride().count()),
            "`log_wq_stride` is below 32 bytes or above `max_wqe_sz_rq`",
        )?;
        require(u64::from(wq.lwm()) < wqes, "`lwm` is not below the number of WQEs")?;
        require(
            !wq.wq_signature() && !wq.two_byte_shift_en(),
            "`wq_signature` and `two_byte_shift_en` are not supported",
        )?;

        let Some(Striding { count, size }) = striding(wq) else {
            let plain = [WqType::LINKED_LIST, WqType::CYCLIC].contains(&wq.wq_type());
            return require(plain, "the `wq_type` is unknown");
        };
        let sizes = caps.log_min_stride_sz_rq().count()..=caps.log_max_stride_sz_rq().count();
        require(
            sizes.contains(&size),
            "`log_wqe_stride_size` is outside `log_min_stride_sz_rq` to `log_max_stride_sz_rq`",
        )?;
        match count {
            FEWEST_PLAIN_STRIDES.. => Ok(()),
            FEWEST_STRIDES.. => {
                require(caps.ext_stride_num_range(), "so few strides need `ext_stride_num_range`")
            }
            _ => Err(Refusal::bad("`log_wqe_num_of_strides` gives fewer than 8 strides")),
        }
    }

    pub(super) fn query_rmp(
        &self,
        engine: &Engine,
        call: Call<'_, QueryRmpIn>,
    ) -> Result<QueryRmpOut> {
        self.objects.visible(call.uid, Kind::Rmp, call.rmpn())?;
        Ok(QueryRmpOut::new()
            .with_rmp_context(engine.query_rmp(call.rmpn().value()).unwrap_or_default()))
    }

    pub(super) fn modify_rmp(
        &self,
        engine: &mut Engine,
        call: Call<'_, ModifyRmpIn>,
    ) -> Result<ModifyRmpOut> {
        self.objects.owned(call.uid, Kind::Rmp, call.rmpn())?;
        let (rmpn, limit) = (call.rmpn().value(), call.ctx().wq().lwm());
        let rmpc = engine.query_rmp(rmpn).unwrap_or_default();
        let wrong_state = "`rmp_state` is not the state that the RMP is in";
        require_or(
            call.rmp_state() == rmpc.state(),
            CommandStatus::BAD_RESOURCE_STATE,
            wrong_state,
        )?;
        require(call.ctx().state() == RmpState::RDY, "an RMP's `state` must be ready")?;
        require(call.bitmask().with_lwm(false) == RmpBitmask::new(), "only `lwm` can be modified")?;
        if call.bitmask().lwm() {
            self.check_rmp(&rmpc.wq().with_lwm(limit))?;
            engine.arm_rmp(rmpn, limit);
        }
        Ok(ModifyRmpOut::new())
    }

    pub(super) fn destroy_rmp(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DestroyRmpIn>,
    ) -> Result<DestroyRmpOut> {
        engine.destroy_rmp(self.objects.destroy(call.uid, Kind::Rmp, call.rmpn())?);
        Ok(DestroyRmpOut::new())
    }
}
