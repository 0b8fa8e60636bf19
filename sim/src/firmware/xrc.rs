//! XRC domains and their shared receive queues.

use mlx5_prm::{
    AllocXrcdIn, AllocXrcdOut, ArmXrcSrqIn, ArmXrcSrqOp, ArmXrcSrqOut, CreateXrcSrqIn,
    CreateXrcSrqOut, DeallocXrcdIn, DeallocXrcdOut, DestroyXrcSrqIn, DestroyXrcSrqOut,
    DoorbellCounter, Log2, Pow2, Qpc, QueryXrcSrqIn, QueryXrcSrqOut, Rmpc, RqType, Wq, WqType,
    XrcSrqc, u24,
};

use super::Firmware;
use super::call::Call;
use super::objects::{Kind, Uses};
use super::ring::{Place, SIZED, Shape};
use crate::engine::{Engine, Ring};
use crate::refusal::{Refusal, Result, require};

/// The ring of an XRC SRQ, as an RMP's context would describe it.
fn as_list(context: &XrcSrqc) -> Wq {
    const FITS: &str = "an RMP's sizes have more bits";
    Wq::new()
        .with_wq_type(WqType::LINKED_LIST)
        .with_pd(context.pd())
        .with_log_wq_sz(Log2::from_count(context.log_xrc_srq_size().count()).expect(FITS))
        .with_log_wq_stride(Log2::from_count(context.rq_stride().get().get()).expect(FITS))
        .with_wq_signature(context.wq_signature())
        .with_lwm(context.lwm())
}

impl Firmware {
    pub(super) fn alloc_xrcd(&mut self, call: Call<'_, AllocXrcdIn>) -> Result<AllocXrcdOut> {
        require(self.caps.general().xrc(), "an XRC domain needs `xrc`")?;
        Ok(AllocXrcdOut::new().with_xrcd(u24::new(self.create(Kind::Xrcd, Uses::new(call.uid))?)))
    }

    pub(super) fn dealloc_xrcd(&mut self, call: Call<'_, DeallocXrcdIn>) -> Result<DeallocXrcdOut> {
        self.objects.destroy(call.uid, Kind::Xrcd, call.xrcd())?;
        Ok(DeallocXrcdOut::new())
    }

    /// What an XRC QP names in place of a receive queue. Linux adds an SRQ and a CQ of its own,
    /// which nothing reaches.
    pub(super) fn domain_side(&self, uses: &mut Uses, qpc: &Qpc) -> Result {
        uses.add(&self.objects, Kind::Xrcd, qpc.xrcd())?;
        match qpc.rq_type() {
            RqType::ZERO_LENGTH => Ok(()),
            RqType::SRQ => {
                uses.add(&self.objects, Kind::XrcSrq, qpc.srqn_rmpn_xrqn())?;
                uses.add(&self.objects, Kind::Cq, qpc.cqn_rcv())
            }
            _ => Err(Refusal::bad("an XRC QP has no receive queue")),
        }
    }

    pub(super) fn create_xrc_srq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, CreateXrcSrqIn>,
    ) -> Result<CreateXrcSrqOut> {
        let context = call.xrc_srq_context_entry();
        let unusual = context.cont_srq()
            || context.rlky()
            || context.basic_cyclic_rcv_wqe()
            || context.user_index_equal_xrc_srqn();
        require(
            !unusual,
            "`cont_srq`, `rlky`, `basic_cyclic_rcv_wqe` and `user_index_equal_xrc_srqn` are not supported",
        )?;
        let list = as_list(context);
        self.check_rmp(&list)?;
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::Xrcd, context.xrcd())?;
        uses.add(&self.objects, Kind::Cq, context.cqn())?;
        uses.add(&self.objects, Kind::Pd, context.pd())?;

        let place = if call.xrc_srq_umem_valid() {
            Place::Umem { id: call.xrc_srq_umem_id(), offset: call.xrc_srq_umem_offset() }
        } else {
            let size = Pow2::from_exponent(context.page_size().exponent());
            Place::Pages {
                list: call.pas(call.tail),
                page_size: size.ok_or(Refusal::bad("`log_page_size` is too large"))?,
                page_offset: context.page_offset().value(),
            }
        };
        let shape = Shape::work_queue(list.log_wq_sz().count() * list.log_wq_stride().count());
        let pages = self.ring(&mut uses, place, shape)?;
        let umem = context.dbr_umem_valid().then(|| context.dbr_umem_id());
        let address = context.db_record_addr().get().get();
        let record = self.doorbell_record::<DoorbellCounter>(&mut uses, umem, address)?;

        let number = self.create(Kind::XrcSrq, uses)?;
        let contexts = (context, &Rmpc::new().with_wq(list));
        engine.create_xrc_srq(number, contexts, Ring { pages, record }).expect(SIZED);
        Ok(CreateXrcSrqOut::new().with_xrc_srqn(u24::new(number)))
    }

    pub(super) fn query_xrc_srq(
        &self,
        engine: &Engine,
        call: Call<'_, QueryXrcSrqIn>,
    ) -> Result<QueryXrcSrqOut> {
        self.objects.visible(call.uid, Kind::XrcSrq, call.xrc_srqn())?;
        let context = engine.query_xrc_srq(call.xrc_srqn().value()).unwrap_or_default();
        Ok(QueryXrcSrqOut::new().with_xrc_srq_context_entry(context))
    }

    pub(super) fn arm_xrc_srq(
        &self,
        engine: &mut Engine,
        call: Call<'_, ArmXrcSrqIn>,
    ) -> Result<ArmXrcSrqOut> {
        require(call.op_mod() == ArmXrcSrqOp::XRC_SRQ.raw(), "the `op_mod` is not `xrc_srq`")?;
        self.objects.owned(call.uid, Kind::XrcSrq, call.xrc_srqn())?;
        let number = call.xrc_srqn().value();
        let context = engine.query_xrc_srq(number).unwrap_or_default();
        self.check_rmp(&as_list(&context.with_lwm(call.lwm())))?;
        engine.arm_rmp(number, call.lwm());
        Ok(ArmXrcSrqOut::new())
    }

    pub(super) fn destroy_xrc_srq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DestroyXrcSrqIn>,
    ) -> Result<DestroyXrcSrqOut> {
        engine.destroy_xrc_srq(self.objects.destroy(call.uid, Kind::XrcSrq, call.xrc_srqn())?);
        Ok(DestroyXrcSrqOut::new())
    }
}
