//! Queue pairs.

use mlx5_prm::zerocopy::big_endian::U64;
use mlx5_prm::{
    CommandStatus, CqeGranularity, CreateQpIn, CreateQpOut, DestroyQpIn, DestroyQpOut,
    Init2initQpIn, Init2initQpOut, Qp2errIn, Qp2errOut, Qp2rstIn, Qp2rstOut, QpDoorbellRecord,
    QpExtOptParams, QpOptParams, QpState, Qpc, QpcExt, QueryQpIn, QueryQpOut, RequesterScatter,
    ResponderScatter, RqType, ServiceType, TimestampFormat, Wq, u24,
};
use zerocopy::{FromBytes, IntoBytes};

use super::Firmware;
use super::call::{Call, LIST_TOO_SHORT};
use super::cq::is_wide;
use super::objects::{Kind, Uid, Uses};
use super::ring::{BASIC_BLOCK, Place, SIZED, Shape};
use super::rmp::striding;
use super::transition::{Change, Transition};
use crate::engine::{Engine, Ring};
use crate::memory::pages::Pages;
use crate::refusal::{Refusal, Result, require};
use crate::transport::{Arrivals, Creator, Reliable, Role, Transport};

/// The RMP that a QP receives from. A DC initiator receives nothing, whatever it names.
fn shared_queue(engine: &Engine, qpc: &Qpc) -> Option<Wq> {
    let rmp = || engine.query_rmp(qpc.srqn_rmpn_xrqn().value()).map(|rmpc| *rmpc.wq());
    (qpc.rq_type() == RqType::SRQ && Transport::accepted(qpc.st()).has_receive_queue()).then(rmp)?
}

impl Firmware {
    pub(super) fn create_qp(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, CreateQpIn>,
    ) -> Result<CreateQpOut> {
        let qpc = &call.qpc().with_state(QpState::RST);
        require(call.input_qpn().value() == 0, "`input_qpn` is not supported")?;
        let transport = self.check_service(call.uid, qpc.st())?;
        self.check_qp_features(qpc)?;

        let mut uses = Uses::new(call.uid);
        // Linux gives the QP with which it registers memory no PD.
        if transport.role != Role::Registration {
            uses.add(&self.objects, Kind::Pd, qpc.pd())?;
        }
        let send_len = self.send_side(engine, &mut uses, qpc)?;
        let receive_len = self.receive_side(engine, &mut uses, qpc)?;
        let (extension, list) = self.extension(engine, &call)?;

        let place = if call.wq_umem_valid() {
            Place::Umem { id: call.wq_umem_id(), offset: call.wq_umem_offset() }
        } else {
            Place::Pages {
                // Linux gives an XRC receiver, which has neither queue, no page. None is ever read.
                list: if send_len + receive_len == 0 { &[U64::ZERO] } else { list },
                page_size: qpc.page_size(),
                page_offset: qpc.page_offset().value(),
            }
        };
        // The send queue follows the receive queue.
        let len = receive_len.next_multiple_of(BASIC_BLOCK) + send_len;
        let pages = match place {
            // Linux gives the receiving end of XRC, which has neither queue, no memory.
            Place::Pages { .. } if len == 0 => Pages::default(),
            _ => self.ring(&mut uses, place, Shape::work_queue(len.max(BASIC_BLOCK)))?,
        };
        let umem = qpc.dbr_umem_valid().then(|| qpc.dbr_umem_id());
        let record = self.doorbell_record::<QpDoorbellRecord>(&mut uses, umem, qpc.dbr_addr())?;

        let qpn = self.create(Kind::Qp, uses)?;
        engine.create_qp(qpn, qpc, &extension, Ring { pages, record }).expect(SIZED);
        if call.qpc_ext() {
            self.qp_extensions.insert(qpn, extension);
        }
        Ok(CreateQpOut::new().with_qpn(u24::new(qpn)))
    }

    fn check_service(&self, uid: Uid, service: ServiceType) -> Result<Transport> {
        const UNKNOWN: Refusal = Refusal::bad("the service type `st` is not supported");
        let transport = Transport::of(service).ok_or(UNKNOWN)?;
        match transport.creator {
            Creator::Anyone(capable, otherwise) => {
                require(capable(self.caps.general()), otherwise)?
            }
            Creator::Driver => require(!uid.is_user(), "special QPs are for the driver alone")?,
            Creator::Firmware => return Err(UNKNOWN),
        }
        Ok(transport)
    }

    fn check_qp_features(&self, qpc: &Qpc) -> Result {
        require(!qpc.wq_signature(), "`wq_signature` is not supported")?;
        require(qpc.offload_type().value() == 0, "tag matching is not supported")?;
        let cross_channel = qpc.cd_master() || qpc.cd_slave_send() || qpc.cd_slave_receive();
        require(!cross_channel, "cross-channel QPs are not supported")?;
        require(qpc.send_dbr_mode().value() == 0, "`send_dbr_mode` is not supported")?;
        self.check_streams(qpc)?;
        let may_block = self.caps.general().block_lb_mc();
        require(
            !qpc.block_lb_mc() || may_block,
            "`block_lb_mc` needs the capability of that name",
        )?;
        let clocks = [TimestampFormat::FREE_RUNNING, TimestampFormat::DEFAULT];
        require(clocks.contains(&qpc.ts_format()), "the `ts_format` is not supported")?;
        let scatters =
            qpc.cs_req() != RequesterScatter::DISABLE || qpc.cs_res() != ResponderScatter::DISABLE;
        require(
            !scatters || self.caps.general().sctr_data_cqe(),
            "scatter to CQE needs `sctr_data_cqe`",
        )
    }

    /// Gives the bytes of the send queue.
    fn send_side(&self, engine: &Engine, uses: &mut Uses, qpc: &Qpc) -> Result<u64> {
        if qpc.no_sq() {
            return Ok(0);
        }
        uses.add(&self.objects, Kind::Uar, qpc.uar_page())?;
        uses.add(&self.objects, Kind::Cq, qpc.cqn_snd())?;
        let fits = match qpc.cs_req() {
            RequesterScatter::DISABLE | RequesterScatter::UP_TO_32B => true,
            RequesterScatter::UP_TO_64B => is_wide(engine, qpc.cqn_snd()),
            _ => false,
        };
        require(fits, "`cs_req` does not suit the size of the CQ's entries")?;
        let blocks = qpc.log_sq_size().count();
        require(
            blocks <= self.caps.general().log_max_qp_sz().count(),
            "`log_sq_size` exceeds `log_max_qp_sz`",
        )?;
        Ok(blocks * BASIC_BLOCK)
    }

    /// Gives the bytes of the QP's own receive queue.
    fn receive_side(&self, engine: &Engine, uses: &mut Uses, qpc: &Qpc) -> Result<u64> {
        if Transport::accepted(qpc.st()).arrivals == Arrivals::DomainRequests {
            return self.domain_side(uses, qpc).map(|()| 0);
        }
        if !Transport::accepted(qpc.st()).has_receive_queue() {
            // Linux names an RMP and a CQ of its own here.
            let none = [RqType::SRQ, RqType::ZERO_LENGTH].contains(&qpc.rq_type());
            return require(none, "a DC initiator has no receive queue").map(|()| 0);
        }
        if qpc.rq_type() != RqType::ZERO_LENGTH || qpc.cqn_rcv().value() != 0 {
            uses.add(&self.objects, Kind::Cq, qpc.cqn_rcv())?;
        }
        let fits = match qpc.cs_res() {
            ResponderScatter::DISABLE | ResponderScatter::UP_TO_32B => true,
            ResponderScatter::UP_TO_64B => is_wide(engine, qpc.cqn_rcv()),
            _ => false,
        };
        require(fits, "`cs_res` does not suit the size of the CQ's entries")?;
        match qpc.rq_type() {
            RqType::ZERO_LENGTH => Ok(0),
            RqType::SRQ => uses.add(&self.objects, Kind::Rmp, qpc.srqn_rmpn_xrqn()).map(|()| 0),
            RqType::REGULAR => {
                let (caps, wqes) = (self.caps.general(), qpc.log_rq_size().count());
                let wqe_size = qpc.rq_stride().get().get();
                require(
                    wqes <= caps.log_max_qp_sz().count(),
                    "`log_rq_size` exceeds `log_max_qp_sz`",
                )?;
                require(
                    wqe_size <= caps.max_wqe_sz_rq().get().into(),
                    "`log_rq_stride` exceeds `max_wqe_sz_rq`",
                )?;
                Ok(wqes * wqe_size)
            }
            _ => Err(Refusal::bad("the `rq_type` is not supported")),
        }
    }

    /// The context's extension, zero if there is none, and the page list that follows.
    fn extension<'a>(
        &self,
        engine: &Engine,
        call: &Call<'a, CreateQpIn>,
    ) -> Result<(QpcExt, &'a [U64])> {
        let (qpc, queue) = (call.qpc(), shared_queue(engine, call.qpc()));
        let strides = queue.as_ref().and_then(striding).is_some();
        let may_stride = Transport::accepted(qpc.st()).strides;
        require(!strides || may_stride, "of QPs, only RC can use a striding RMP")?;
        if !call.qpc_ext() {
            return Ok((QpcExt::new(), call.pas(call.tail)));
        }
        require(self.caps.general().qpc_extension(), "`qpc_ext` needs `qpc_extension`")?;
        let (extension, list) = QpcExt::read_from_prefix(call.tail).map_err(|_| {
            Refusal::new(CommandStatus::BAD_INPUT_LENGTH, "the input ends before `qpc_ext` does")
        })?;
        let granularity = extension.receive_send_cqe_granularity();
        let longest = extension.max_receive_send_message_size();
        let known = QpcExt::new().with_receive_send_cqe_granularity(granularity);
        require(
            extension == known.with_max_receive_send_message_size(longest),
            "`qpc_ext` sets a field that is not supported",
        )?;
        let per_packet = granularity == CqeGranularity::PER_PACKET;
        require(per_packet || may_stride, "of QPs, only RC has a CQE per message")?;
        self.check_granularity(Reliable::Rc, granularity, longest, queue.as_ref())?;
        Ok((extension, call.pas(list)))
    }

    pub(super) fn query_qp(
        &self,
        engine: &Engine,
        call: Call<'_, QueryQpIn>,
    ) -> Result<QueryQpOut> {
        self.objects.visible(call.uid, Kind::Qp, call.qpn())?;
        let qpn = call.qpn().value();
        if call.qpc_ext() {
            require(self.caps.general().qpc_extension(), "`qpc_ext` needs `qpc_extension`")?;
            let extension = self.qp_extensions.get(&qpn).copied().unwrap_or_default();
            let extension = extension.with_mmo(engine.allows_copies(qpn));
            call.output_tail
                .iter_mut()
                .zip(extension.as_bytes())
                .for_each(|(to, from)| *to = *from);
        }
        Ok(QueryQpOut::new().with_qpc(engine.query_qp(qpn).unwrap_or_default()))
    }

    pub(super) fn destroy_qp(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DestroyQpIn>,
    ) -> Result<DestroyQpOut> {
        let qpn = self.objects.destroy(call.uid, Kind::Qp, call.qpn())?;
        engine.destroy_qp(qpn);
        self.qp_extensions.remove(&qpn);
        Ok(DestroyQpOut::new())
    }

    /// The context of a QP that `uid` may change.
    pub(super) fn own_qp(&self, engine: &Engine, uid: Uid, qpn: u24) -> Result<Qpc> {
        self.objects.owned(uid, Kind::Qp, qpn)?;
        Ok(engine.query_qp(qpn.value()).unwrap_or_default())
    }

    pub(super) fn transition(
        &self,
        engine: &mut Engine,
        uid: Uid,
        qpn: u24,
        transition: Transition,
        optional: QpOptParams,
        given: &Qpc,
    ) -> Result {
        let qpc = self.own_qp(engine, uid, qpn)?;
        let queue = shared_queue(engine, &qpc);
        let change = Change {
            firmware: self,
            port: engine.port(),
            uid,
            shared_queue: queue.as_ref(),
            given,
            qpc,
        };
        let qpc = change.apply(transition, optional)?;
        engine.modify_qp(qpn.value(), &qpc);
        Ok(())
    }

    /// The one transition that can change the extension, as libmlx5's `qp_enable_mmo` does.
    pub(super) fn init_to_init(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, Init2initQpIn>,
    ) -> Result<Init2initQpOut> {
        let (qpn, chosen) = (call.qpn(), *call.optional_ext());
        require(
            chosen == QpExtOptParams::new().with_mmo(chosen.mmo() && call.qpc_ext()),
            "`opt_param_mask_95_32` names a field that is not supported, or lacks `qpc_ext`",
        )?;
        let mut copies = None;
        if chosen.mmo() {
            require(self.caps.general().dma_mmo_qp(), "`mmo` needs `dma_mmo_qp`")?;
            let transport = Transport::accepted(self.own_qp(engine, call.uid, qpn)?.st());
            require(transport.reliable().is_some(), "only a reliable QP can have `mmo`")?;
            copies = Some(QpcExt::ref_from_prefix(call.tail).map_err(|_| LIST_TOO_SHORT)?.0.mmo());
        }
        let optional = *call.optional();
        self.transition(engine, call.uid, qpn, Transition::InitToInit, optional, call.qpc())?;
        copies.inspect(|&copies| engine.allow_copies(qpn.value(), copies));
        Ok(Init2initQpOut::new())
    }

    pub(super) fn qp_to_error(
        &self,
        engine: &mut Engine,
        call: Call<'_, Qp2errIn>,
    ) -> Result<Qp2errOut> {
        let qpc = self.own_qp(engine, call.uid, call.qpn())?;
        engine.modify_qp(call.qpn().value(), &qpc.with_state(QpState::ERR));
        Ok(Qp2errOut::new())
    }

    pub(super) fn qp_to_reset(
        &self,
        engine: &mut Engine,
        call: Call<'_, Qp2rstIn>,
    ) -> Result<Qp2rstOut> {
        let qpc = self.own_qp(engine, call.uid, call.qpn())?;
        engine.modify_qp(call.qpn().value(), &qpc.with_state(QpState::RST));
        Ok(Qp2rstOut::new())
    }
}
