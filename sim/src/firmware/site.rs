//! What surrounds an Ethernet port: the switch in front of it, its administrative state, a bond.

use std::collections::BTreeMap;

use mlx5_prm::{
    DeleteL2TableEntryIn, DeleteL2TableEntryOut, LagPortSelection, ModifyVportStateIn,
    ModifyVportStateOut, QueryLagIn, QueryLagOut, SetL2TableEntryIn, SetL2TableEntryOut,
    VportAdminState, VportStateOp, u3, u4, u24,
};

use super::Firmware;
use super::call::Call;
use crate::engine::Engine;
use crate::profile::Quirk;
use crate::refusal::{Refusal, Result, require};

/// The two switches by which a driver takes the port down. They outlast a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Admin {
    /// In the register PAOS.
    pub(super) port_up: bool,
    pub(super) uplink_up: bool,
}

impl Admin {
    pub(super) const UP: Self = Self { port_up: true, uplink_up: true };

    pub(super) fn is_up(self) -> bool {
        self == Self::UP
    }
}

/// The addresses for which frames are passed to the function.
#[derive(Debug, Default)]
pub(super) struct Claims {
    l2_table: BTreeMap<u24, [u8; 6]>,
    pub(super) unicast_list: Vec<[u8; 6]>,
    pub(super) promiscuous: bool,
}

impl Firmware {
    pub(super) fn set_admin(&mut self, engine: &mut Engine, admin: Admin) {
        if std::mem::replace(&mut self.admin, admin).is_up() != admin.is_up() {
            engine.set_port_up(admin.is_up());
        }
    }

    pub(super) fn modify_vport_state(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, ModifyVportStateIn>,
    ) -> Result<ModifyVportStateOut> {
        if call.op_mod() != VportStateOp::UPLINK.raw() || !self.caps.general().uplink_follow() {
            return Err(Refusal::unsupported(
                "only an uplink with `uplink_follow` has a state to set",
            ));
        }
        require(!call.other_vport(), "the uplink is no `other_vport`")?;
        let state = VportAdminState::from_raw(call.admin_state());
        require(state.name().is_some(), "the `admin_state` is unknown")?;
        self.set_admin(engine, Admin { uplink_up: state != VportAdminState::DOWN, ..self.admin });
        Ok(ModifyVportStateOut::new())
    }

    /// 0 unless Linux's `mlx5_mpfs_init` would find a table.
    fn l2_table_len(&self) -> u64 {
        let caps = self.caps.general();
        Some(caps.log_max_l2_table().count())
            .filter(|&len| len > 1 && caps.eswitch_manager())
            .unwrap_or(0)
    }

    fn check_l2_index(&self, index: u24) -> Result {
        match self.l2_table_len() {
            0 => Err(Refusal::unsupported("the function has no L2 table")),
            len => require(u64::from(index) < len, "`table_index` exceeds `log_max_l2_table`"),
        }
    }

    pub(super) fn set_l2_entry(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, SetL2TableEntryIn>,
    ) -> Result<SetL2TableEntryOut> {
        self.check_l2_index(call.table_index())?;
        require(!call.vlan_valid(), "`vlan_valid` is not supported")?;
        self.claims.l2_table.insert(call.table_index(), call.mac_address().mac_addr());
        self.apply_claims(engine);
        Ok(SetL2TableEntryOut::new())
    }

    pub(super) fn delete_l2_entry(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DeleteL2TableEntryIn>,
    ) -> Result<DeleteL2TableEntryOut> {
        self.check_l2_index(call.table_index())?;
        self.claims.l2_table.remove(&call.table_index());
        self.apply_claims(engine);
        Ok(DeleteL2TableEntryOut::new())
    }

    /// A function that has an L2 table gets frames only if its MAC is there and in its list.
    pub(super) fn apply_claims(&self, engine: &mut Engine) {
        let (port, claims) = (engine.port_mut(), &self.claims);
        let mac = port.address.mac();
        let claimed = claims.l2_table.values().any(|&entry| entry == mac)
            && (claims.promiscuous || claims.unicast_list.contains(&mac));
        port.unclaimed = port.ethernet && self.l2_table_len() > 0 && !claimed;
    }

    /// 0 if the port is no bond.
    pub(crate) fn bond_ports(&self) -> u8 {
        let bonds =
            [Quirk::Bonded, Quirk::BondRefusesDct, Quirk::BondNeedsAffinity, Quirk::HashingBond];
        let bonded = bonds.into_iter().any(|quirk| self.profile.has(quirk));
        if bonded { self.caps.general().num_lag_ports().value() } else { 0 }
    }

    pub(super) fn query_lag(&self, _: Call<'_, QueryLagIn>) -> Result<QueryLagOut> {
        let mut answer = QueryLagOut::new();
        answer.ctx_mut().set_lag_state(u3::new((self.bond_ports() > 0).into()));
        if self.profile.has(Quirk::HashingBond) {
            answer.ctx_mut().set_port_select_mode(LagPortSelection::FLOW_TABLE.raw());
        }
        Ok(answer)
    }

    /// Off a bond, a QP's affinity means nothing.
    pub(super) fn check_affinity(&self, affinity: u4) -> Result {
        match (self.bond_ports(), affinity.value()) {
            (0, _) => Ok(()),
            (_, 0) => require(
                !self.profile.has(Quirk::BondNeedsAffinity),
                "a QP on a bond needs `lag_tx_port_affinity`",
            ),
            (ports, port) => {
                require(port <= ports, "`lag_tx_port_affinity` exceeds `num_lag_ports`")
            }
        }
    }
}
