//! The port: its state, its RoCE addresses, and the paths that may leave it.

use std::net::Ipv6Addr;

use mlx5_prm::{
    Ads, CapType, CommandStatus, MacAddressLayout, ModifyNicVportContextIn,
    ModifyNicVportContextOut, NicVportContext, QueryNicVportContextIn, QueryNicVportContextOut,
    QueryRoceAddressIn, QueryRoceAddressOut, QueryVportStateIn, QueryVportStateOut, RoceAddrLayout,
    RoceCap, RoceL3Type, RoceVersion, SetRoceAddressIn, SetRoceAddressOut, VportListType,
    VportStateOp, u4,
};

use super::Firmware;
use super::call::{Call, list};
use crate::engine::{Engine, Port};
use crate::profile::Quirk;
use crate::refusal::{Refusal, Result, require, require_or};

/// A function has one port.
pub(super) const PORT: u8 = 1;
/// The service levels that are said to have adaptive routing, until a test names others.
pub(super) const ADAPTIVE_LEVELS: u16 = 0x00f0;

/// The settings of the port that a driver may change.
#[derive(Debug)]
pub(super) struct Vport {
    nic: NicVportContext,
    pub(super) mtu: u16,
    pub(super) max_mtu: u16,
    /// A driver has said that a connection manager listens on the port.
    pub(super) connection_manager: bool,
}

impl Vport {
    pub(super) fn new(ethernet: bool) -> Self {
        // Jumbo frames, so that RoCE has its largest MTU too.
        let (mtu, max_mtu) = if ethernet { (9022, 10000) } else { (4096, 4096) };
        Self { nic: NicVportContext::new(), mtu, max_mtu, connection_manager: false }
    }
}

pub(super) fn check_port_number(number: u8) -> Result {
    require(number == PORT, "the port number is not 1")
}

/// In a query, a function with one port may leave the number out.
pub(super) fn check_vport(other_vport: bool, number: u4) -> Result {
    require(!other_vport, "the function manages no other vport")?;
    check_port_number(number.value().max(PORT))
}

fn check_ethernet(port: &Port) -> Result {
    require_or(port.ethernet, CommandStatus::BAD_OP, "the port is not Ethernet")
}

impl Firmware {
    /// Of an InfiniBand port. Linux's `mlx5_get_gid_table_len` knows no longer table.
    pub(crate) fn gid_table_len(&self) -> usize {
        self.caps.general().gid_table_len().get().min(128) as usize
    }

    /// Linux's `mlx5_to_sw_pkey_sz` knows no longer table.
    pub(super) fn pkey_table_len(&self) -> usize {
        self.caps.general().pkey_table_len().get().min(4096) as usize
    }

    fn roce_caps(&self) -> &RoceCap {
        self.caps.get(CapType::ROCE)
    }

    pub(super) fn check_pkey_index(&self, index: u16) -> Result {
        require(usize::from(index) < self.pkey_table_len(), "`pkey_index` is beyond the table")
    }

    /// Checks the index of a source GID. On RoCE, gives its entry.
    pub(super) fn check_source_gid<'a>(
        &self,
        port: &'a Port,
        index: u8,
    ) -> Result<Option<&'a RoceAddrLayout>> {
        if !port.ethernet {
            let inside = usize::from(index) < self.gid_table_len();
            return require(inside, "the source GID index is beyond the table").map(|()| None);
        }
        require(self.vport.nic.roce_en(), "the vport's `roce_en` is clear")?;
        let entry = port.gids.get(&index.into());
        entry.ok_or(Refusal::bad("the source GID index has no RoCE address")).map(Some)
    }

    /// The path of a connected QP. Whether anything answers there shows only when it is used.
    pub(super) fn check_path(&self, port: &Port, path: &Ads) -> Result {
        check_port_number(path.vhca_port_num())?;
        require(!path.fl(), "forced loopback is not supported")?;
        if !port.ethernet && !path.grh() {
            return Ok(());
        }
        let Some(source) = self.check_source_gid(port, path.src_addr_index())? else {
            return Ok(());
        };
        if source.roce_version() == RoceVersion::V2 {
            let to_ipv4 = Ipv6Addr::from(path.rgid_rip()).to_ipv4_mapped().is_some();
            require(
                to_ipv4 == (source.roce_l3_type() == RoceL3Type::IPV4),
                "`rgid_rip` and the source GID are of different IP versions",
            )?;
            let caps = self.roce_caps();
            let ports = caps.r_roce_min_src_udp_port()..=caps.r_roce_max_src_udp_port();
            require(
                ports.contains(&path.udp_sport()),
                "`udp_sport` is below `r_roce_min_src_udp_port`",
            )?;
        }
        Ok(())
    }

    pub(super) fn query_nic_vport(
        &self,
        engine: &Engine,
        call: Call<'_, QueryNicVportContextIn>,
    ) -> Result<QueryNicVportContextOut> {
        check_vport(call.other_vport(), u4::new(PORT))?;
        let address = engine.port().address;
        let guid = address.guid();
        let mut context =
            self.vport.nic.with_system_image_guid(guid).with_port_guid(guid).with_node_guid(guid);
        if !self.profile.has(Quirk::NoMac) {
            context.permanent_address_mut().set_mac_addr(address.mac());
        }
        Ok(QueryNicVportContextOut::new().with_nic_vport_context(context))
    }

    /// Of the address lists only the unicast one is kept, as no frame but RoCE's ever arrives.
    pub(super) fn modify_nic_vport(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, ModifyNicVportContextIn>,
    ) -> Result<ModifyNicVportContextOut> {
        check_ethernet(engine.port())?;
        check_vport(call.other_vport(), u4::new(PORT))?;
        let (select, given) = (call.field_select(), call.nic_vport_context());
        let identity = select.permanent_address() || select.node_guid() || select.port_guid();
        require(!identity && !select.affiliation(), "the vport's addresses cannot be changed")?;
        require(
            !select.mtu() || given.mtu() <= self.vport.max_mtu,
            "`mtu` exceeds the port's `max_mtu`",
        )?;
        let turns_on = select.roce_en() && given.roce_en();
        require(!turns_on || self.caps.general().roce(), "`roce_en` needs `roce`")?;

        if select.addresses_list() && given.allowed_list_type() == VportListType::UNICAST.raw() {
            let len = given.allowed_list_size().into();
            let most = self.caps.general().log_max_current_uc_list().count();
            require(len <= most, "`allowed_list_size` exceeds `log_max_current_uc_list`")?;
            let addresses = list::<MacAddressLayout>(call.tail, len)?;
            self.claims.unicast_list = addresses.iter().map(|entry| entry.mac_addr()).collect();
        }
        let nic = &mut self.vport.nic;
        if select.roce_en() {
            nic.set_roce_en(given.roce_en());
        }
        if select.mtu() {
            nic.set_mtu(given.mtu());
        }
        if select.promisc() {
            nic.set_promisc_uc(given.promisc_uc());
            nic.set_promisc_mc(given.promisc_mc());
            nic.set_promisc_all(given.promisc_all());
        }
        self.claims.promiscuous = nic.promisc_uc() || nic.promisc_all();
        self.apply_claims(engine);
        Ok(ModifyNicVportContextOut::new())
    }

    pub(super) fn query_vport_state(
        &self,
        engine: &Engine,
        call: Call<'_, QueryVportStateIn>,
    ) -> Result<QueryVportStateOut> {
        check_vport(call.other_vport(), u4::new(PORT))?;
        let admin = match VportStateOp::from_raw(call.op_mod()) {
            VportStateOp::UPLINK => self.admin.uplink_up,
            _ => self.admin.port_up,
        };
        let [state, admin] = [engine.port().up, admin].map(|up| u4::new(up.into()));
        Ok(QueryVportStateOut::new().with_state(state).with_admin_state(admin))
    }

    fn check_roce_index(&self, port: &Port, number: u4, index: u16) -> Result {
        check_ethernet(port)?;
        check_vport(false, number)?;
        require(
            index < self.roce_caps().roce_address_table_size(),
            "the index exceeds `roce_address_table_size`",
        )
    }

    /// An address of all zeros clears the entry.
    pub(super) fn set_roce_address(
        &self,
        engine: &mut Engine,
        call: Call<'_, SetRoceAddressIn>,
    ) -> Result<SetRoceAddressOut> {
        let (index, entry) = (call.roce_address_index(), *call.roce_address());
        self.check_roce_index(engine.port(), call.vhca_port_num(), index)?;
        let address = Ipv6Addr::from(entry.source_l3_address());
        if address.is_unspecified() {
            engine.port_mut().gids.remove(&index);
            return Ok(SetRoceAddressOut::new());
        }
        let version = entry.roce_version();
        let offered = self.roce_caps().roce_versions().contains(version);
        require(offered, "the `roce_version` is not among the capabilities")?;
        if version == RoceVersion::V2 {
            let l3_type = if address.to_ipv4_mapped().is_some() {
                RoceL3Type::IPV4
            } else {
                RoceL3Type::IPV6
            };
            require(entry.roce_l3_type() == l3_type, "`roce_l3_type` does not match the address")?;
        }
        engine.port_mut().gids.insert(index, entry);
        Ok(SetRoceAddressOut::new())
    }

    pub(super) fn query_roce_address(
        &self,
        engine: &Engine,
        call: Call<'_, QueryRoceAddressIn>,
    ) -> Result<QueryRoceAddressOut> {
        let index = call.roce_address_index();
        self.check_roce_index(engine.port(), call.vhca_port_num(), index)?;
        let entry = engine.port().gids.get(&index).copied().unwrap_or_default();
        Ok(QueryRoceAddressOut::new().with_roce_address(entry))
    }
}
