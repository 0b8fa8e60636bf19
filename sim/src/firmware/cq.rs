//! Event queues and completion queues.

use mlx5_prm::{
    CommandStatus, CqDoorbellRecord, CqStatus, Cqc, Cqe64, CqeCompressionLayout, CqeSize,
    CreateCqIn, CreateCqOut, CreateEqIn, CreateEqOut, DestroyCqIn, DestroyCqOut, DestroyEqIn,
    DestroyEqOut, Eqe, EventType, MiniCqeFormat, ModerationStart, ModifyCqIn, ModifyCqOp,
    ModifyCqOut, QueryCqIn, QueryCqOut, QueryEqIn, QueryEqOut, u24,
};

use super::Firmware;
use super::call::Call;
use super::config::VECTORS;
use super::objects::{Kind, Uses};
use super::ring::{Place, SIZED, Shape};
use crate::engine::{Engine, Ring};
use crate::refusal::{Refusal, Result, require, require_or};

impl Firmware {
    pub(super) fn create_eq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, CreateEqIn>,
    ) -> Result<CreateEqOut> {
        let eqc = call.eq_context_entry();
        let entries = eqc.log_eq_size().count();
        require(
            entries <= self.caps.general().log_max_eq_sz().count(),
            "`log_eq_size` exceeds `log_max_eq_sz`",
        )?;
        require(
            u32::from(eqc.intr()) < VECTORS,
            "`intr` is not one of the function's MSI-X vectors",
        )?;
        let events = call.events();
        require(
            !call.uid.is_user() || events.is_empty(),
            "a user's EQ takes only completion events",
        )?;

        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::Uar, eqc.uar_page())?;
        let place = Place::Pages {
            list: call.pas(call.tail),
            page_size: eqc.page_size(),
            page_offset: eqc.page_offset().value(),
        };
        let pages = self.ring(&mut uses, place, Shape::written(entries, Eqe::BYTES))?;

        let eqn = self.create(Kind::Eq, uses)? as u8;
        engine.create_eq(eqn, eqc, events, pages).expect(SIZED);
        if events.contains(EventType::CMD) {
            self.command_eqs.push(eqn);
        }
        Ok(CreateEqOut::new().with_eq_number(eqn))
    }

    pub(super) fn query_eq(
        &self,
        engine: &Engine,
        call: Call<'_, QueryEqIn>,
    ) -> Result<QueryEqOut> {
        self.objects.visible(call.uid, Kind::Eq, call.eq_number())?;
        Ok(QueryEqOut::new()
            .with_eq_context_entry(engine.query_eq(call.eq_number()).unwrap_or_default()))
    }

    pub(super) fn destroy_eq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DestroyEqIn>,
    ) -> Result<DestroyEqOut> {
        self.objects.destroy(call.uid, Kind::Eq, call.eq_number())?;
        engine.destroy_eq(call.eq_number());
        self.command_eqs.retain(|&eqn| eqn != call.eq_number());
        Ok(DestroyEqOut::new())
    }

    pub(super) fn create_cq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, CreateCqIn>,
    ) -> Result<CreateCqOut> {
        let cqc = call.cq_context();
        let entry_size = self.check_cq(cqc)?;
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::Uar, cqc.uar_page())?;
        uses.add(&self.objects, Kind::Eq, cqc.c_eqn_or_apu_element())?;
        let place = if call.cq_umem_valid() {
            Place::Umem { id: call.cq_umem_id(), offset: call.cq_umem_offset() }
        } else {
            let (page_size, page_offset) = (cqc.page_size(), cqc.page_offset().value());
            Place::Pages { list: call.pas(call.tail), page_size, page_offset }
        };
        let pages =
            self.ring(&mut uses, place, Shape::written(cqc.log_cq_size().count(), entry_size))?;
        let umem = cqc.dbr_umem_valid().then(|| cqc.dbr_umem_id());
        let record = self.doorbell_record::<CqDoorbellRecord>(&mut uses, umem, cqc.dbr_addr())?;

        let cqn = self.create(Kind::Cq, uses)?;
        self.cq_umems.extend(call.cq_umem_valid().then(|| (cqn, call.cq_umem_id())));
        engine.create_cq(cqn, cqc, Ring { pages, record }).expect(SIZED);
        Ok(CreateCqOut::new().with_cqn(u24::new(cqn)))
    }

    /// Gives the size of an entry.
    fn check_cq(&self, cqc: &Cqc) -> Result<usize> {
        let (caps, entries) = (self.caps.general(), cqc.log_cq_size().count());
        require(entries <= caps.log_max_cq_sz().count(), "`log_cq_size` exceeds `log_max_cq_sz`")?;
        require(!cqc.oi() || caps.cq_oi(), "`oi` needs `cq_oi`")?;
        require(!cqc.cc() || entries == 1, "`cc` is supported only on a CQ of one entry")?;
        require(!cqc.as_notify() && !cqc.apu_cq(), "`as_notify` and `apu_cq` are not supported")?;
        let (entry_size, compresses) = match cqc.cqe_sz() {
            CqeSize::BYTES_64 => (Cqe64::BYTES, caps.cqe_compression()),
            CqeSize::BYTES_128 => (2 * Cqe64::BYTES, caps.cqe_compression_128()),
            CqeSize::BYTES_128_PADDED => {
                require(caps.cqe_128_always(), "padded entries need `cqe_128_always`")?;
                (2 * Cqe64::BYTES, caps.cqe_compression_128())
            }
            _ => return Err(Refusal::bad("`cqe_sz` is neither 64 nor 128 bytes")),
        };
        let moderates = cqc.cq_period().value() != 0 || cqc.cq_max_count() != 0;
        require(!moderates || caps.cq_moderation(), "moderation needs `cq_moderation`")?;
        require(
            cqc.period_start() == ModerationStart::FROM_EQE,
            "a `cq_period_mode` other than 0 is not supported",
        )?;
        require(cqc.cq_timestamp_format().value() == 0, "`cq_timestamp_format` is not supported")?;
        if cqc.cqe_comp_en() {
            require(compresses, "`cqe_comp_en` needs `cqe_compression` or `cqe_compression_128`")?;
            let known = match cqc.mini_format() {
                MiniCqeFormat::HASH | MiniCqeFormat::CHECKSUM => true,
                MiniCqeFormat::STRIDE_INDEX => caps.mini_cqe_resp_stride_index(),
                _ => false,
            };
            require(
                known,
                "`mini_cqe_res_format` is unknown, or needs `mini_cqe_resp_stride_index`",
            )?;
            let supported = match cqc.cqe_compression_layout() {
                CqeCompressionLayout::BASIC => true,
                CqeCompressionLayout::ENHANCED => caps.enhanced_cqe_compression(),
                _ => false,
            };
            require(supported, "`cqe_compression_layout` needs `enhanced_cqe_compression`")?;
        }
        Ok(entry_size)
    }

    pub(super) fn query_cq(
        &self,
        engine: &Engine,
        call: Call<'_, QueryCqIn>,
    ) -> Result<QueryCqOut> {
        self.objects.visible(call.uid, Kind::Cq, call.cqn())?;
        Ok(QueryCqOut::new()
            .with_cq_context(engine.query_cq(call.cqn().value()).unwrap_or_default()))
    }

    pub(super) fn modify_cq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, ModifyCqIn>,
    ) -> Result<ModifyCqOut> {
        self.objects.owned(call.uid, Kind::Cq, call.cqn())?;
        match call.operation() {
            ModifyCqOp::MODIFY => {}
            ModifyCqOp::RESIZE => return self.resize_cq(engine, &call),
            _ => return Err(Refusal::unsupported("`op_mod` is neither to modify nor to resize")),
        }
        let others =
            call.with_modify_oi(false).with_modify_cq_period(false).with_modify_cq_max_count(false);
        require(
            others.modify_field_select_resize_field_select() == 0,
            "the field cannot be modified",
        )?;
        let moderates = call.modify_cq_period() || call.modify_cq_max_count();
        require(!moderates || self.caps.general().cq_moderation(), "it needs `cq_moderation`")?;

        let (given, cqn) = (call.cq_context(), call.cqn().value());
        let mut cqc = engine.query_cq(cqn).unwrap_or_default();
        if call.modify_oi() {
            cqc.set_oi(given.oi());
        }
        if call.modify_cq_period() {
            cqc.set_cq_period(given.cq_period());
        }
        if call.modify_cq_max_count() {
            cqc.set_cq_max_count(given.cq_max_count());
        }
        self.check_cq(&cqc)?;
        engine.modify_cq(cqn, &cqc);
        Ok(ModifyCqOut::new())
    }

    /// As Linux's `mlx5_ib_resize_cq` asks for it.
    fn resize_cq(
        &mut self,
        engine: &mut Engine,
        call: &Call<'_, ModifyCqIn>,
    ) -> Result<ModifyCqOut> {
        require(self.caps.general().cq_resize(), "resizing needs `cq_resize`")?;
        let all = (ModifyCqIn::new().with_resize_log_cq_size(true))
            .with_resize_page_offset(true)
            .with_resize_log_page_size(true);
        require(
            call.modify_field_select_resize_field_select()
                == all.modify_field_select_resize_field_select(),
            "a resize selects the size, the page offset and the page size",
        )?;
        let (given, cqn) = (call.cq_context(), call.cqn().value());
        let old = engine.query_cq(cqn).unwrap_or_default();
        let stopped = "the CQ has stopped";
        require_or(old.status() == CqStatus::OK, CommandStatus::BAD_RESOURCE_STATE, stopped)?;
        require(given.cqe_sz() == old.cqe_sz(), "a resize cannot change `cqe_sz`")?;
        let cqc = (old.with_log_cq_size(given.log_cq_size()))
            .with_page_offset(given.page_offset())
            .with_log_page_size(given.log_page_size());
        let shape = Shape::written(cqc.log_cq_size().count(), self.check_cq(&cqc)?);
        let place = if call.cq_umem_valid() {
            Place::Umem { id: call.cq_umem_id(), offset: call.cq_umem_offset() }
        } else {
            let (page_size, page_offset) = (cqc.page_size(), cqc.page_offset().value());
            Place::Pages { list: call.pas(call.tail), page_size, page_offset }
        };
        let mut uses = Uses::new(call.uid);
        let pages = self.ring(&mut uses, place, shape)?;
        require_or(
            engine.resize_cq(cqn, &cqc, pages),
            CommandStatus::BAD_SIZE_OUTSTANDING_CQES,
            "the unread entries and the one that marks the resize do not fit both rings",
        )?;
        let old = self.cq_umems.remove(&cqn).map(|id| (Kind::Umem, id));
        self.cq_umems.extend(call.cq_umem_valid().then(|| (cqn, call.cq_umem_id())));
        self.objects.exchange((Kind::Cq, cqn), old, uses);
        Ok(ModifyCqOut::new())
    }

    pub(super) fn destroy_cq(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DestroyCqIn>,
    ) -> Result<DestroyCqOut> {
        engine.destroy_cq(self.objects.destroy(call.uid, Kind::Cq, call.cqn())?);
        self.cq_umems.remove(&call.cqn().value());
        Ok(DestroyCqOut::new())
    }
}

/// Whether a CQ's entries have room for 64 bytes of data.
pub(super) fn is_wide(engine: &Engine, cqn: u24) -> bool {
    engine.query_cq(cqn.value()).is_some_and(|cqc| cqc.cqe_sz() != CqeSize::BYTES_64)
}
