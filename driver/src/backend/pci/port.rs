//! The port, asked of firmware directly.

use std::net::IpAddr;

use mlx5_prm::zerocopy::{FromBytes, IntoBytes};
use mlx5_prm::{
    AccessRegisterOp, CapType, DeleteL2TableEntryIn, HcaCapUnion, MacAddressLayout,
    ModifyNicVportContextIn, ModifyVportStateIn, PaosReg, PmtuReg, PortStatus, PortType,
    PtysProtocol, PtysReg, QueryHcaVportContextIn, QueryHcaVportGidIn, QueryHcaVportGidOut,
    QueryHcaVportPkeyIn, QueryHcaVportPkeyOut, QueryNicVportContextIn, QueryVportStateIn,
    RegisterId, RoceL3Type, RoceVersion, SetL2TableEntryIn, SetRoceAddressIn, VportAdminState,
    VportListType, VportStateOp, u4, u24,
};

use super::boot::access_register;
use super::command::CommandQueue;
use super::firmware::Firmware;
use super::speed::megabits;
use crate::values::{
    Capabilities, Error, Feature, Gid, GidEntry, GidType, LinkLayer, Mtu, Port, PortState, Result,
    log,
};

/// A function has one port.
const PORT: u8 = 1;
/// The function's L2 table is ours alone.
const L2_INDEX: u24 = u24::new(0);
/// What an Ethernet frame needs besides RoCE payload, as Linux reckons it: 22 bytes of Ethernet
/// with a VLAN tag, and 96 of IP, UDP and transport headers.
const ROCE_OVERHEAD: u16 = 22 + 96;

/// What was settled about the port when the function was opened.
#[derive(Debug, Clone, Copy)]
pub(super) enum Link {
    InfiniBand,
    Roce { gid: Gid, entries: u8, has_l2_entry: bool },
}

impl Link {
    /// On Ethernet, turns RoCE on, makes `address`, or else the link-local one, the first `entries`
    /// GIDs, claims the MAC and raises the port.
    pub(super) fn open(firmware: &Firmware, address: Option<IpAddr>, entries: u8) -> Result<Self> {
        let (queue, caps) = (&firmware.queue, &firmware.caps);
        if caps.port_type() != PortType::ETH {
            return Ok(Self::InfiniBand);
        }
        let general = HcaCapUnion::new().with_cmd_hca_cap(*caps);
        Capabilities::from_pages(|which| (which == CapType::GENERAL).then_some(general))
            .require(Feature::Roce)?;
        if let Some(address) = address.filter(|it| it.is_unspecified() || it.is_multicast()) {
            return Err(Error::Address(format!("{address} cannot be the address of a port")));
        }
        let mut enable = ModifyNicVportContextIn::new();
        enable.field_select_mut().set_roce_en(true);
        enable.nic_vport_context_mut().set_roce_en(true);
        queue.run(&enable)?;

        let vport = queue.run(&QueryNicVportContextIn::new())?;
        let mac = vport.nic_vport_context().permanent_address().mac_addr();
        if mac == [0; 6] {
            return Err(Error::Address(
                "the function has no MAC address, as is usual for a new virtual function; give it \
                 one on the host with `ip link set PF vf NUMBER mac ADDRESS`"
                    .into(),
            ));
        }
        let gid = address.map_or(Gid::link_local(mac), Gid::from);

        let mut command = SetRoceAddressIn::new();
        if caps.num_vhca_ports() > 0 {
            command.set_vhca_port_num(u4::new(PORT));
        }
        let entry = command.roce_address_mut();
        entry.set_source_l3_address(gid.0);
        entry.set_source_mac(mac);
        entry.set_roce_version(RoceVersion::V2);
        entry.set_roce_l3_type(if gid.is_ipv4() { RoceL3Type::IPV4 } else { RoceL3Type::IPV6 });
        for index in 0..entries {
            queue.run(&command.with_roce_address_index(index.into()))?;
        }
        let has_l2_entry = claim(firmware, mac)?;
        raise(firmware)?;
        Ok(Self::Roce { gid, entries, has_l2_entry })
    }

    /// Gives the MAC up. If firmware refuses, the next opening resets the function.
    pub(super) fn close(self, firmware: &Firmware) {
        if let Self::Roce { has_l2_entry: true, .. } = self {
            let _ = firmware.queue.run(&DeleteL2TableEntryIn::new().with_table_index(L2_INDEX));
        }
    }

    pub(super) fn speed(self, queue: &CommandQueue) -> Result<Option<u32>> {
        let question = PtysReg::new().with_local_port(PORT).with_proto_mask(match self {
            Self::InfiniBand => PtysProtocol::INFINIBAND,
            Self::Roce { .. } => PtysProtocol::ETHERNET,
        });
        let answer = access_register(queue, AccessRegisterOp::READ, RegisterId::PTYS, question)?;
        Ok(megabits(&answer.with_proto_mask(question.proto_mask())))
    }

    pub(super) fn query(self, queue: &CommandQueue) -> Result<Port> {
        match self {
            Self::InfiniBand => infiniband(queue),
            Self::Roce { gid, entries, .. } => ethernet(queue, gid, entries),
        }
    }
}

/// Says whether firmware took a step. Linux goes on after a refusal of any of these: a virtual
/// function has no say in some, and RoCE may well work without them.
fn attempt<T>(outcome: Result<T>) -> Result<bool> {
    match outcome {
        Err(error @ Error::Command { .. }) => {
            log!(info, "the port is opened without this step, and may pass no frames: {error}");
            Ok(false)
        }
        outcome => outcome.map(|_| true),
    }
}

/// Has frames for `mac` passed to this function, as Linux's Ethernet driver does for its interface.
/// Says whether that took an entry in the L2 table.
fn claim(Firmware { queue, caps, .. }: &Firmware, mac: [u8; 6]) -> Result<bool> {
    let address = MacAddressLayout::new().with_mac_addr(mac);
    let mut list = ModifyNicVportContextIn::new();
    list.field_select_mut().set_addresses_list(true);
    list.nic_vport_context_mut().set_allowed_list_type(VportListType::UNICAST.raw());
    list.nic_vport_context_mut().set_allowed_list_size(1);
    attempt(queue.run_with(&list, address.as_bytes()))?;

    let has_table = caps.eswitch_manager() && caps.log_max_l2_table().count() > 1;
    let entry = SetL2TableEntryIn::new().with_table_index(L2_INDEX).with_mac_address(address);
    Ok(has_table && attempt(queue.run(&entry))?)
}

/// Undoes what Linux's `mlx5e_modify_admin_state` did when its interface went down.
fn raise(Firmware { queue, caps, .. }: &Firmware) -> Result<()> {
    let up = PaosReg::new().with_local_port(PORT).with_ase(true).with_admin(PortStatus::UP);
    attempt(access_register(queue, AccessRegisterOp::WRITE, RegisterId::PAOS, up))?;
    if caps.uplink_follow() && caps.eswitch_manager() {
        let follow = ModifyVportStateIn::new()
            .with_op_mod(VportStateOp::UPLINK.raw())
            .with_admin_state(VportAdminState::FOLLOW.raw());
        attempt(queue.run(&follow))?;
    }
    Ok(())
}

/// Asks for one entry at a time, as Linux does.
pub(super) fn pkeys(Firmware { queue, caps, .. }: &Firmware) -> Result<Vec<u16>> {
    let entry = |index| {
        let mut answer = [0; QueryHcaVportPkeyOut::PKEY.element_offset(1)];
        queue.execute(QueryHcaVportPkeyIn::new().with_pkey_index(index).as_bytes(), &mut answer)?;
        let (head, rest) =
            QueryHcaVportPkeyOut::ref_from_prefix(&answer).expect("there is room for it");
        Ok(head.pkey(rest)[0].pkey())
    };
    // Linux knows no longer table.
    (0..caps.pkey_table_len().get().min(4096) as u16).map(entry).collect()
}

fn infiniband(queue: &CommandQueue) -> Result<Port> {
    let vport = *queue.run(&QueryHcaVportContextIn::new())?.hca_vport_context();
    let mut answer = [0; QueryHcaVportGidOut::GID.element_offset(1)];
    queue.execute(QueryHcaVportGidIn::new().as_bytes(), &mut answer)?;
    let (head, rest) = QueryHcaVportGidOut::ref_from_prefix(&answer).expect("there is room for it");
    let gid = Gid(head.gid(rest)[0]);
    Ok(Port {
        state: PortState::of(vport.vport_state()),
        active_mtu: at_most(port_mtu(queue)?),
        lid: vport.lid(),
        gids: vec![GidEntry { index: 0, gid, gid_type: GidType::InfiniBand }],
        grh_required: vport.grh_required(),
        ..Port::new(PORT, LinkLayer::InfiniBand)
    })
}

fn ethernet(queue: &CommandQueue, gid: Gid, entries: u8) -> Result<Port> {
    let vport = *queue.run(&QueryNicVportContextIn::new())?.nic_vport_context();
    let up = queue.run(&QueryVportStateIn::new())?.state().value() != 0;
    // As in Linux's `mlx5e_query_mtu`, the port's MTU stands in for a vport that has none.
    let frame = if vport.mtu() == 0 { port_mtu(queue)? } else { vport.mtu() };
    Ok(Port {
        state: if up { PortState::Active } else { PortState::Down },
        active_mtu: at_most(frame.saturating_sub(ROCE_OVERHEAD)),
        mac: vport.permanent_address().mac_addr(),
        gids: (0..entries)
            .map(|index| GidEntry { index, gid, gid_type: GidType::RoceV2 })
            .collect(),
        ..Port::new(PORT, LinkLayer::Ethernet)
    })
}

fn port_mtu(queue: &CommandQueue) -> Result<u16> {
    let register = PmtuReg::new().with_local_port(PORT);
    Ok(access_register(queue, AccessRegisterOp::READ, RegisterId::PMTU, register)?.oper_mtu())
}

fn at_most(bytes: u16) -> Mtu {
    Mtu::at_most(bytes.into()).unwrap_or(Mtu::Bytes256)
}
