//! The port, asked of firmware directly.

use std::net::{IpAddr, Ipv6Addr};

use mlx5_prm::zerocopy::{FromBytes, IntoBytes};
use mlx5_prm::{
    AccessRegisterOp, ModifyNicVportContextIn, PmtuReg, PortType, QueryHcaVportContextIn,
    QueryHcaVportGidIn, QueryHcaVportGidOut, QueryNicVportContextIn, QueryVportStateIn, RegisterId,
    RoceL3Type, RoceVersion, SetRoceAddressIn, u4,
};

use super::boot::access_register;
use super::command::CommandQueue;
use super::firmware::Firmware;
use crate::values::{Error, Gid, GidEntry, GidType, LinkLayer, Mtu, Port, PortState, Result};

/// A function has one port.
const PORT: u8 = 1;
/// What an Ethernet frame needs besides RoCE payload, as Linux reckons it: 22 bytes of Ethernet
/// with a VLAN tag, and 96 of IP, UDP and transport headers.
const ROCE_OVERHEAD: u16 = 22 + 96;

/// What was settled about the port when the function was opened.
#[derive(Debug, Clone, Copy)]
pub(super) enum Link {
    InfiniBand,
    Roce { gid: Gid },
}

impl Link {
    /// On Ethernet, turns RoCE on and makes `address`, or else the link-local one, GID 0.
    pub(super) fn open(firmware: &Firmware, address: Option<IpAddr>) -> Result<Self> {
        let (queue, caps) = (&firmware.queue, &firmware.caps);
        if caps.port_type() != PortType::ETH {
            return Ok(Self::InfiniBand);
        } else if !caps.roce() {
            return Err(Error::Unsupported { feature: "RDMA over Ethernet", capability: "roce" });
        }
        let mut enable = ModifyNicVportContextIn::new();
        enable.field_select_mut().set_roce_en(true);
        enable.nic_vport_context_mut().set_roce_en(true);
        queue.run(&enable)?;

        let vport = queue.run(&QueryNicVportContextIn::new())?;
        let mac = vport.nic_vport_context().permanent_address().mac_addr();
        let gid = Gid(match address {
            Some(IpAddr::V4(address)) => address.to_ipv6_mapped(),
            Some(IpAddr::V6(address)) => address,
            None => link_local(mac),
        }
        .octets());

        let mut command = SetRoceAddressIn::new();
        if caps.num_vhca_ports() > 0 {
            command.set_vhca_port_num(u4::new(PORT));
        }
        let entry = command.roce_address_mut();
        entry.set_source_l3_address(gid.0);
        entry.set_source_mac(mac);
        entry.set_roce_version(RoceVersion::V2);
        entry.set_roce_l3_type(if gid.is_ipv4() { RoceL3Type::IPV4 } else { RoceL3Type::IPV6 });
        queue.run(&command)?;
        Ok(Self::Roce { gid })
    }

    pub(super) fn query(self, queue: &CommandQueue) -> Result<Port> {
        match self {
            Self::InfiniBand => infiniband(queue),
            Self::Roce { gid } => ethernet(queue, gid),
        }
    }
}

fn infiniband(queue: &CommandQueue) -> Result<Port> {
    let vport = *queue.run(&QueryHcaVportContextIn::new())?.hca_vport_context();
    let mut answer = [0; QueryHcaVportGidOut::GID.element_offset(1)];
    queue.execute(QueryHcaVportGidIn::new().as_bytes(), &mut answer)?;
    let (head, rest) = QueryHcaVportGidOut::ref_from_prefix(&answer).expect("there is room for it");
    let gid = Gid(head.gid(rest)[0]);
    Ok(Port {
        number: PORT,
        state: PortState::of(vport.vport_state()),
        link_layer: LinkLayer::InfiniBand,
        active_mtu: at_most(port_mtu(queue)?),
        lid: vport.lid(),
        mac: [0; 6],
        gids: vec![GidEntry { index: 0, gid, gid_type: GidType::InfiniBand }],
        grh_required: vport.grh_required(),
    })
}

fn ethernet(queue: &CommandQueue, gid: Gid) -> Result<Port> {
    let vport = *queue.run(&QueryNicVportContextIn::new())?.nic_vport_context();
    let up = queue.run(&QueryVportStateIn::new())?.state().value() != 0;
    // As in Linux's `mlx5e_query_mtu`, the port's MTU stands in for a vport that has none.
    let frame = if vport.mtu() == 0 { port_mtu(queue)? } else { vport.mtu() };
    Ok(Port {
        number: PORT,
        state: if up { PortState::Active } else { PortState::Down },
        link_layer: LinkLayer::Ethernet,
        active_mtu: at_most(frame.saturating_sub(ROCE_OVERHEAD)),
        lid: 0,
        mac: vport.permanent_address().mac_addr(),
        gids: vec![GidEntry { index: 0, gid, gid_type: GidType::RoceV2 }],
        grh_required: true,
    })
}

fn port_mtu(queue: &CommandQueue) -> Result<u16> {
    let register = PmtuReg::new().with_local_port(PORT);
    Ok(access_register(queue, AccessRegisterOp::READ, RegisterId::PMTU, register)?.oper_mtu())
}

fn at_most(bytes: u16) -> Mtu {
    Mtu::at_most(bytes.into()).unwrap_or(Mtu::Bytes256)
}

/// The address that RFC 4291 derives from a MAC.
fn link_local([a, b, c, d, e, f]: [u8; 6]) -> Ipv6Addr {
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}
