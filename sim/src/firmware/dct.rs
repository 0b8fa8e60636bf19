//! Targets of the dynamically connected transport.

use mlx5_prm::{
    CommandStatus, CreateDctIn, CreateDctOut, DctState, DestroyDctIn, DestroyDctOut, DrainDctIn,
    DrainDctOut, QueryDctIn, QueryDctOut, ResponderScatter, u24,
};

use super::Firmware;
use super::call::Call;
use super::cq::is_wide;
use super::objects::{Kind, Uid, Uses};
use super::port::check_port_number;
use super::rules::check_mtu;
use crate::engine::Engine;
use crate::refusal::{Result, require, require_or};
use crate::transport::Reliable;

impl Firmware {
    pub(super) fn create_dct(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, CreateDctIn>,
    ) -> Result<CreateDctOut> {
        let (dctc, caps) = (call.dct_context_entry(), self.caps.general());
        require(caps.dct(), "a DC target needs `dct`")?;
        require(dctc.offload_type().value() == 0, "tag matching is not supported")?;
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::Pd, dctc.pd())?;
        uses.add(&self.objects, Kind::Cq, dctc.cqn())?;
        uses.add(&self.objects, Kind::Rmp, dctc.srqn_xrqn())?;
        self.check_counter_set(call.uid, dctc.counter_set_id())?;

        match self.bond_ports() {
            0 => check_port_number(dctc.port())?,
            ports => {
                require(caps.lag_dct().value() != 0, "a DC target on a bond needs `lag_dct`")?;
                require((1..=ports).contains(&dctc.port()), "the bond has no such `port`")?;
            }
        }
        check_mtu(dctc.mtu())?;
        self.check_pkey_index(dctc.pkey_index())?;
        self.check_source_gid(engine.port(), dctc.my_addr_index())?;
        if dctc.rae() {
            self.check_atomic_mode(Reliable::Dc, dctc.atomic_mode())?;
        }
        // The 32-byte form would overwrite the part of the CQE that names the sender.
        let fits = match dctc.cs_res() {
            ResponderScatter::DISABLE => true,
            ResponderScatter::UP_TO_64B => caps.sctr_data_cqe() && is_wide(engine, dctc.cqn()),
            _ => false,
        };
        require(fits, "a DC target scatters only to CQEs of 128 bytes, and up to 64")?;
        let rmpc = engine.query_rmp(dctc.srqn_xrqn().value()).unwrap_or_default();
        let queue = Some(rmpc.wq());
        self.check_ordering(Reliable::Dc, dctc.dp_ordering(), dctc.dp_ordering_force(), queue)?;
        let longest = dctc.max_receive_send_message_size();
        self.check_granularity(Reliable::Dc, dctc.receive_send_cqe_granularity(), longest, queue)?;

        let dctn = self.create(Kind::Dct, uses)?;
        engine.create_dct(dctn, &dctc.with_state(DctState::ACTIVE));
        Ok(CreateDctOut::new().with_dctn(u24::new(dctn)))
    }

    pub(super) fn query_dct(
        &self,
        engine: &Engine,
        call: Call<'_, QueryDctIn>,
    ) -> Result<QueryDctOut> {
        self.objects.visible(call.uid, Kind::Dct, call.dctn())?;
        Ok(QueryDctOut::new()
            .with_dct_context_entry(engine.query_dct(call.dctn().value()).unwrap_or_default()))
    }

    fn dct_state(&self, engine: &Engine, uid: Uid, dctn: u24) -> Result<DctState> {
        self.objects.owned(uid, Kind::Dct, dctn)?;
        Ok(engine.query_dct(dctn.value()).unwrap_or_default().state())
    }

    pub(super) fn drain_dct(
        &self,
        engine: &mut Engine,
        call: Call<'_, DrainDctIn>,
    ) -> Result<DrainDctOut> {
        let active = self.dct_state(engine, call.uid, call.dctn())? == DctState::ACTIVE;
        require_or(active, CommandStatus::BAD_RESOURCE_STATE, "the DCT is drained already")?;
        engine.drain_dct(call.dctn().value());
        Ok(DrainDctOut::new())
    }

    pub(super) fn destroy_dct(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DestroyDctIn>,
    ) -> Result<DestroyDctOut> {
        let drained = self.dct_state(engine, call.uid, call.dctn())? == DctState::DRAINED;
        require_or(drained, CommandStatus::BAD_RESOURCE_STATE, "the DCT has not been drained")?;
        engine.destroy_dct(self.objects.destroy(call.uid, Kind::Dct, call.dctn())?);
        Ok(DestroyDctOut::new())
    }
}
