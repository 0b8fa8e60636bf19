//! What a subnet manager has given the port: its LID, its state, and its GID and P_Key tables.

use mlx5_prm::{
    BitSet, CommandStatus, HcaVportContext, ModifyHcaVportContextIn, ModifyHcaVportContextOut, Mtu,
    Pkey, PortCapability, QueryHcaVportContextIn, QueryHcaVportContextOut, QueryHcaVportGidIn,
    QueryHcaVportGidOut, QueryHcaVportPkeyIn, QueryHcaVportPkeyOut, u4, u5,
};

use super::Firmware;
use super::call::Call;
use super::port::{ADAPTIVE_LEVELS, PORT, check_vport};
use crate::engine::{Engine, Port};
use crate::refusal::{Result, require, require_or};
use crate::wire::headers::{ExtendedSpeed, PortInfo, PortSpeed, PortWidth};
use crate::wire::packet::{MANAGER_LID, SUBNET_PREFIX};

/// As an index, asks for a whole table.
const WHOLE_TABLE: u16 = 0xffff;
/// Physical states of an InfiniBand port.
const POLLING: u4 = u4::new(2);
const LINK_UP: u4 = u4::new(5);
/// The code for eight data lanes.
pub(super) const VIRTUAL_LANES: u4 = u4::new(4);
/// The one capability that a driver may change.
const CHANGEABLE: PortCapability = PortCapability::CONNECTION_MANAGEMENT;

/// Writes entry `index` of a table, or all. The entries after `used` are zero.
fn write_table<const N: usize>(
    output: &mut [u8],
    len: usize,
    index: u16,
    used: &[[u8; N]],
) -> Result<u16> {
    let count = if index == WHOLE_TABLE { len } else { 1 };
    require(index == WHOLE_TABLE || usize::from(index) < len, "the index is beyond the table")?;
    let (entries, _) = output.as_chunks_mut();
    require_or(
        entries.len() >= count,
        CommandStatus::BAD_OUTPUT_LENGTH,
        "the output has no room for the entries",
    )?;
    let first = if index == WHOLE_TABLE { 0 } else { index.into() };
    entries[..count].iter_mut().zip(used.iter().skip(first)).for_each(|(to, from)| *to = *from);
    Ok(count as u16)
}

/// The GUIDs that [`Quirk::AliasGuids`](crate::Quirk::AliasGuids) adds: the port's own, with the
/// index in its second byte.
pub(super) fn alias_guids(port: &Port) -> Vec<u64> {
    let mut guid = port.address.guid().to_be_bytes();
    Vec::from_iter((1..=3).map(|index| {
        guid[1] = index;
        u64::from_be_bytes(guid)
    }))
}

impl Firmware {
    fn hca_vport(&self, port: &Port) -> HcaVportContext {
        let fixed = BitSet::from([
            PortCapability::SL_MAPPING,
            PortCapability::SYSTEM_IMAGE_GUID,
            PortCapability::EXTENDED_SPEEDS,
        ]);
        let claimed = if self.vport.connection_manager { fixed.with(CHANGEABLE) } else { fixed };
        let mut context = HcaVportContext::new()
            .with_has_smi(!port.ethernet)
            .with_port_physical_state(if port.up { LINK_UP } else { POLLING })
            .with_port_state(port.state())
            .with_vport_state(port.state())
            .with_system_image_guid(port.address.guid())
            .with_port_guid(port.address.guid())
            .with_node_guid(port.address.guid())
            .with_capabilities(claimed)
            .with_changed_capabilities([CHANGEABLE].into())
            .with_lid(port.address.lid())
            .with_sm_lid(MANAGER_LID)
            .with_subnet_timeout(u5::new(18));
        if self.caps.general().ooo_sl_mask() {
            context.set_ooo_sl_mask(port.adaptive_levels.unwrap_or(ADAPTIVE_LEVELS));
        }
        context
    }

    /// The same facts, as a management datagram reports them.
    pub(super) fn port_info(&self, port: &Port) -> PortInfo {
        let (context, mtu) = (self.hca_vport(port), u4::new(Mtu::BYTES_4096.raw().value()));
        PortInfo::new()
            .with_gid_prefix(SUBNET_PREFIX)
            .with_lid(context.lid())
            .with_sm_lid(context.sm_lid())
            .with_capability_mask(context.cap_mask1())
            .with_local_port_num(PORT)
            .with_port_state(context.port_state().raw())
            .with_physical_state(context.port_physical_state())
            .with_link_width_supported(PortWidth::X4)
            .with_link_width_enabled(PortWidth::X4)
            .with_link_width_active(PortWidth::X4)
            .with_link_speed_supported(PortSpeed::QDR)
            .with_link_speed_enabled(PortSpeed::QDR)
            .with_link_speed_active(PortSpeed::QDR)
            .with_link_speed_ext_supported(ExtendedSpeed::EDR)
            .with_link_speed_ext_enabled(ExtendedSpeed::EDR)
            .with_link_speed_ext_active(ExtendedSpeed::EDR)
            .with_mtu_cap(mtu)
            .with_neighbor_mtu(mtu)
            .with_vl_cap(VIRTUAL_LANES)
            .with_operational_vls(VIRTUAL_LANES)
            .with_guid_cap(self.gid_table_len() as u8)
            .with_subnet_timeout(context.subnet_timeout())
    }

    pub(super) fn query_hca_vport(
        &self,
        engine: &Engine,
        call: Call<'_, QueryHcaVportContextIn>,
    ) -> Result<QueryHcaVportContextOut> {
        check_vport(call.other_vport(), call.port_num())?;
        Ok(QueryHcaVportContextOut::new().with_hca_vport_context(self.hca_vport(engine.port())))
    }

    /// As Linux's `set_port_caps_atomic` sends it, when its connection manager comes or goes.
    pub(super) fn modify_hca_vport(
        &mut self,
        engine: &Engine,
        call: Call<'_, ModifyHcaVportContextIn>,
    ) -> Result<ModifyHcaVportContextOut> {
        require_or(!engine.port().ethernet, CommandStatus::BAD_OP, "the port is not InfiniBand")?;
        check_vport(call.other_vport(), call.port_num())?;
        let given = call.hca_vport_context();
        require(given.field_select() == 0, "the vport's GUIDs and state cannot be changed")?;
        let changes = given.changed_capabilities();
        require(
            (changes.is_empty() || changes == [CHANGEABLE].into())
                && given.cap_mask2_field_select() == 0,
            "of the port's capabilities, only `connection_management` can be changed",
        )?;
        if !changes.is_empty() {
            self.vport.connection_manager = given.capabilities().contains(CHANGEABLE);
        }
        Ok(ModifyHcaVportContextOut::new())
    }

    pub(super) fn query_gids(
        &self,
        engine: &Engine,
        call: Call<'_, QueryHcaVportGidIn>,
    ) -> Result<QueryHcaVportGidOut> {
        check_vport(call.other_vport(), call.port_num())?;
        let gids =
            engine.port().infiniband_gids().map(|gid| gid.map_or([0; _], |gid| gid.octets()));
        let (index, gids) = (call.gid_index(), Vec::from_iter(gids));
        let count = write_table(call.output_tail, self.gid_table_len(), index, &gids)?;
        Ok(QueryHcaVportGidOut::new().with_gids_num(count))
    }

    pub(super) fn query_pkeys(
        &self,
        engine: &Engine,
        call: Call<'_, QueryHcaVportPkeyIn>,
    ) -> Result<QueryHcaVportPkeyOut> {
        check_vport(call.other_vport(), call.port_num())?;
        let entries =
            engine.port().pkeys.iter().map(|&pkey| Pkey::new().with_pkey(pkey).to_array());
        let index = call.pkey_index();
        write_table(call.output_tail, self.pkey_table_len(), index, &Vec::from_iter(entries))?;
        Ok(QueryHcaVportPkeyOut::new())
    }
}
