//! The queues and interfaces of Linux's network device, on which RoCE's addresses depend.
//!
//! A send queue completes its WQEs and drops their frames. A receive queue never receives.

use mlx5_prm::{
    AllocTransportDomainIn, AllocTransportDomainOut, CommandStatus, CreateRqIn, CreateRqOut,
    CreateRqtIn, CreateRqtOut, CreateSqIn, CreateSqOut, CreateTirIn, CreateTirOut, CreateTisIn,
    CreateTisOut, DeallocTransportDomainIn, DeallocTransportDomainOut, DestroyRqIn, DestroyRqOut,
    DestroyRqtIn, DestroyRqtOut, DestroySqIn, DestroySqOut, DestroyTirIn, DestroyTirOut,
    DestroyTisIn, DestroyTisOut, EthernetQueueState as State, Log2, ModifyRqIn, ModifyRqOut,
    ModifyRqtIn, ModifyRqtOut, ModifySqIn, ModifySqOut, ModifyTirIn, ModifyTirOut,
    QpDoorbellRecord, QpState, Qpc, QpcExt, RqType, Rqtc, ServiceType, TirDispatch, Wq, WqType, u4,
    u24,
};

use crate::engine::{Engine, Ring};
use crate::firmware::Firmware;
use crate::firmware::call::{Call, LIST_TOO_SHORT};
use crate::firmware::objects::{Kind, Uid, Uses};
use crate::firmware::ring::{BASIC_BLOCK, Place, SIZED, Shape};
use crate::refusal::{Refusal, Result, require, require_or};

/// Checks a queue's step from `now`, which the command believes to be `claimed`, to `next`.
fn check_transition(now: State, claimed: State, next: State) -> Result {
    require_or(now == claimed, CommandStatus::BAD_RESOURCE_STATE, "the queue is in another state")?;
    let allowed = matches!(
        (now, next),
        (State::RST, State::RDY)
            | (State::RDY, State::RDY | State::ERR | State::RST)
            | (State::ERR, State::RST)
    );
    require(allowed, "an Ethernet queue has no such transition")
}

impl Firmware {
    pub(super) fn alloc_transport_domain(
        &mut self,
        call: Call<'_, AllocTransportDomainIn>,
    ) -> Result<AllocTransportDomainOut> {
        require(
            self.caps.general().eth_net_offloads(),
            "a transport domain needs `eth_net_offloads`",
        )?;
        let number = self.create(Kind::TransportDomain, Uses::new(call.uid))?;
        Ok(AllocTransportDomainOut::new().with_transport_domain(u24::new(number)))
    }

    pub(super) fn dealloc_transport_domain(
        &mut self,
        call: Call<'_, DeallocTransportDomainIn>,
    ) -> Result<DeallocTransportDomainOut> {
        self.objects.destroy(call.uid, Kind::TransportDomain, call.transport_domain())?;
        Ok(DeallocTransportDomainOut::new())
    }

    pub(super) fn create_tis(&mut self, call: Call<'_, CreateTisIn>) -> Result<CreateTisOut> {
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::TransportDomain, call.ctx().transport_domain())?;
        Ok(CreateTisOut::new().with_tisn(u24::new(self.create(Kind::Tis, uses)?)))
    }

    pub(super) fn destroy_tis(&mut self, call: Call<'_, DestroyTisIn>) -> Result<DestroyTisOut> {
        self.objects.destroy(call.uid, Kind::Tis, call.tisn())?;
        Ok(DestroyTisOut::new())
    }

    pub(super) fn create_tir(&mut self, call: Call<'_, CreateTirIn>) -> Result<CreateTirOut> {
        let context = call.ctx();
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::TransportDomain, context.transport_domain())?;
        match context.disp_type() {
            TirDispatch::DIRECT => uses.add(&self.objects, Kind::Rq, context.inline_rqn())?,
            TirDispatch::INDIRECT => {
                uses.add(&self.objects, Kind::Rqt, context.indirect_table())?
            }
            _ => return Err(Refusal::bad("`disp_type` is unknown")),
        }
        Ok(CreateTirOut::new().with_tirn(u24::new(self.create(Kind::Tir, uses)?)))
    }

    pub(super) fn modify_tir(&self, call: Call<'_, ModifyTirIn>) -> Result<ModifyTirOut> {
        self.objects.owned(call.uid, Kind::Tir, call.tirn())?;
        Ok(ModifyTirOut::new())
    }

    pub(super) fn destroy_tir(&mut self, call: Call<'_, DestroyTirIn>) -> Result<DestroyTirOut> {
        self.objects.destroy(call.uid, Kind::Tir, call.tirn())?;
        Ok(DestroyTirOut::new())
    }

    fn check_rq_list(&self, uid: Uid, context: &Rqtc, tail: &[u8], room: u16) -> Result {
        require(context.rqt_actual_size() <= room, "`rqt_actual_size` is above `rqt_max_size`")?;
        let queues = context.rq_num(tail).ok_or(LIST_TOO_SHORT)?;
        queues.iter().try_for_each(|queue| self.objects.visible(uid, Kind::Rq, queue.rq_num()))
    }

    pub(super) fn create_rqt(&mut self, call: Call<'_, CreateRqtIn>) -> Result<CreateRqtOut> {
        let room = call.rqt_context().rqt_max_size();
        let fits = u64::from(room) <= self.caps.general().log_max_rqt_size().count();
        require(fits, "`rqt_max_size` is above `log_max_rqt_size`")?;
        self.check_rq_list(call.uid, call.rqt_context(), call.tail, room)?;
        let number = self.create(Kind::Rqt, Uses::new(call.uid))?;
        self.stock.rqt_sizes.insert(number, room);
        Ok(CreateRqtOut::new().with_rqtn(u24::new(number)))
    }

    pub(super) fn modify_rqt(&self, call: Call<'_, ModifyRqtIn>) -> Result<ModifyRqtOut> {
        self.objects.owned(call.uid, Kind::Rqt, call.rqtn())?;
        if call.bitmask().rqn_list() {
            self.check_rq_list(
                call.uid,
                call.ctx(),
                call.tail,
                self.stock.rqt_sizes[&call.rqtn().value()],
            )?;
        }
        Ok(ModifyRqtOut::new())
    }

    pub(super) fn destroy_rqt(&mut self, call: Call<'_, DestroyRqtIn>) -> Result<DestroyRqtOut> {
        self.stock.rqt_sizes.remove(&self.objects.destroy(call.uid, Kind::Rqt, call.rqtn())?);
        Ok(DestroyRqtOut::new())
    }

    /// The ring and the doorbell record of a send or receive queue.
    fn ethernet_ring(&self, uses: &mut Uses, wq: &Wq, tail: &[u8]) -> Result<Ring> {
        require(
            wq.log_wq_sz() <= self.caps.general().log_max_wq_sz(),
            "`log_wq_sz` is above `log_max_wq_sz`",
        )?;
        let place = if wq.wq_umem_valid() {
            Place::Umem { id: wq.wq_umem_id(), offset: wq.wq_umem_offset() }
        } else {
            Place::Pages {
                list: wq.pas(tail),
                page_size: wq.page_size(),
                page_offset: wq.page_offset().value(),
            }
        };
        let len = wq.log_wq_sz().count() * wq.log_wq_stride().count();
        let pages = self.ring(uses, place, Shape::work_queue(len))?;
        let umem = wq.dbr_umem_valid().then(|| wq.dbr_umem_id());
        Ok(Ring {
            pages,
            record: self.doorbell_record::<QpDoorbellRecord>(uses, umem, wq.dbr_addr())?,
        })
    }

    pub(super) fn create_rq(&mut self, call: Call<'_, CreateRqIn>) -> Result<CreateRqOut> {
        require(self.caps.general().eth_net_offloads(), "an RQ needs `eth_net_offloads`")?;
        let context = call.ctx();
        require(context.state() == State::RST, "an Ethernet queue starts in the reset `state`")?;
        let mut uses = Uses::new(call.uid);
        // Linux's queue for dropped frames has neither a PD nor a UAR.
        uses.add(&self.objects, Kind::Cq, context.cqn())?;
        self.ethernet_ring(&mut uses, context.wq(), call.tail)?;
        let number = self.create(Kind::Rq, uses)?;
        self.stock.receive_queues.insert(number, State::RST);
        Ok(CreateRqOut::new().with_rqn(u24::new(number)))
    }

    pub(super) fn modify_rq(&mut self, call: Call<'_, ModifyRqIn>) -> Result<ModifyRqOut> {
        self.objects.owned(call.uid, Kind::Rq, call.rqn())?;
        let (number, next) = (call.rqn().value(), call.ctx().state());
        check_transition(self.stock.receive_queues[&number], call.rq_state(), next)?;
        self.stock.receive_queues.insert(number, next);
        Ok(ModifyRqOut::new())
    }

    pub(super) fn destroy_rq(&mut self, call: Call<'_, DestroyRqIn>) -> Result<DestroyRqOut> {
        self.stock.receive_queues.remove(&self.objects.destroy(call.uid, Kind::Rq, call.rqn())?);
        Ok(DestroyRqOut::new())
    }

    /// Linux makes one on InfiniBand too, to learn whether write combining works.
    pub(super) fn create_sq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, CreateSqIn>,
    ) -> Result<CreateSqOut> {
        let (context, wq) = (call.ctx(), call.ctx().wq());
        require(context.state() == State::RST, "an Ethernet queue starts in the reset `state`")?;
        let blocks = wq.wq_type() == WqType::CYCLIC && wq.log_wq_stride().count() == BASIC_BLOCK;
        require(blocks, "an SQ is a cyclic queue of 64-byte blocks")?;
        let log_size = u4::try_new(wq.log_wq_sz().exponent().value());
        let log_size =
            log_size.map_err(|_| Refusal::bad("`log_wq_sz` is above `log_max_wq_sz`"))?;
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::Cq, context.cqn())?;
        uses.add(&self.objects, Kind::Uar, wq.uar_page())?;
        if context.tis_lst_sz() > 0 {
            uses.add(&self.objects, Kind::Tis, context.tis_num_0())?;
        }
        let ring = self.ethernet_ring(&mut uses, wq, call.tail)?;

        let number = self.create(Kind::Sq, uses)?;
        let qp = Qpc::new()
            .with_st(ServiceType::RAW_DATAGRAM)
            .with_rq_type(RqType::ZERO_LENGTH)
            .with_pd(wq.pd())
            .with_uar_page(wq.uar_page())
            .with_user_index(context.user_index())
            .with_cqn_snd(context.cqn())
            .with_cqn_rcv(context.cqn())
            .with_log_sq_size(Log2::new(log_size));
        engine.create_qp(number, &qp, &QpcExt::new(), ring).expect(SIZED);
        Ok(CreateSqOut::new().with_sqn(u24::new(number)))
    }

    pub(super) fn modify_sq(
        &self,
        engine: &mut Engine,
        call: Call<'_, ModifySqIn>,
    ) -> Result<ModifySqOut> {
        self.objects.owned(call.uid, Kind::Sq, call.sqn())?;
        let number = call.sqn().value();
        let qp = engine.query_qp(number).expect("the engine has every SQ");
        let now = match qp.state() {
            QpState::RST => State::RST,
            QpState::RTS => State::RDY,
            _ => State::ERR,
        };
        check_transition(now, call.sq_state(), call.ctx().state())?;
        let next = match call.ctx().state() {
            State::RST => QpState::RST,
            State::RDY => QpState::RTS,
            _ => QpState::ERR,
        };
        engine.modify_qp(number, &qp.with_state(next));
        Ok(ModifySqOut::new())
    }

    pub(super) fn destroy_sq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DestroySqIn>,
    ) -> Result<DestroySqOut> {
        engine.destroy_qp(self.objects.destroy(call.uid, Kind::Sq, call.sqn())?);
        Ok(DestroySqOut::new())
    }
}
