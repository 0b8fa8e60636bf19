//! Multicast groups: which QPs are attached to each, and giving each of them its copy.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::Ipv6Addr;

use super::Engine;
use crate::wire::packet::{MULTICAST_QP, Packet, Service};
use crate::wire::udp::GroupSocket;

#[derive(Default)]
pub(super) struct Groups {
    /// No set is empty.
    pub(super) members: BTreeMap<Ipv6Addr, BTreeSet<u32>>,
    /// Of a function that has a socket.
    socket: Option<GroupSocket>,
}

impl Engine {
    pub(crate) fn set_group_socket(&mut self, socket: Option<GroupSocket>) {
        self.groups.socket = socket;
    }

    /// Makes sure that the multicast of other processes arrives.
    pub(crate) fn listen_to_groups(&mut self) -> io::Result<()> {
        self.groups.socket.as_mut().map_or(Ok(()), GroupSocket::open)
    }

    pub(crate) fn is_member(&self, group: Ipv6Addr) -> bool {
        self.groups.members.contains_key(&group)
    }

    /// How many groups have QPs, and how many QPs this one has.
    pub(crate) fn group_counts(&self, group: Ipv6Addr) -> (usize, usize) {
        (self.groups.members.len(), self.groups.members.get(&group).map_or(0, BTreeSet::len))
    }

    pub(crate) fn attach(&mut self, group: Ipv6Addr, qpn: u32) {
        self.groups.members.entry(group).or_default().insert(qpn);
    }

    pub(crate) fn detach(&mut self, group: Ipv6Addr, qpn: u32) {
        if let Some(members) = self.groups.members.get_mut(&group) {
            members.remove(&qpn);
            if members.is_empty() {
                self.groups.members.remove(&group);
            }
        }
    }

    /// Gives a datagram to every QP of its group, and so to its sender unless that has asked not to.
    pub(super) fn deliver_to_group(&mut self, group: Ipv6Addr, mut packet: Packet) {
        let (core, route) = (&mut self.core, packet.route);
        let well_formed = packet.destination_qp == MULTICAST_QP
            && matches!(packet.service, Service::Datagram { .. });
        if self.halted || !well_formed || !core.port.up {
            return;
        }
        let Some(members) = self.groups.members.get(&group) else { return };
        core.port_counts.received_for_groups.add(&packet);
        for &qpn in members {
            let Some(qp) = self.qps.get_mut(qpn) else { continue };
            let is_echo = (route.from, packet.source_qp) == (core.port.address, qpn);
            let pkey_index = qp.context.primary_address_path().pkey_index();
            if !(is_echo && qp.context.block_lb_mc())
                && core.port.shares_partition(pkey_index, &route)
            {
                qp.receive_request(core, &mut packet);
                self.schedule.ask(qpn);
            }
        }
        core.recycle(packet.payload);
    }
}
