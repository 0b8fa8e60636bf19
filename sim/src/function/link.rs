//! What a test may do to a function's link.

use std::net::SocketAddrV4;

use super::Function;
use crate::wire::fault::{LinkFault, Traffic};

/// The link, and faults of the data path.
impl Function {
    /// Plans a fault of the link. Faults add up, and outlast resets.
    pub fn add_link_fault(&self, fault: LinkFault) {
        self.station(|station| station.link.faults.push(fault));
    }

    /// Mends the link. Packets that are already delayed stay so.
    pub fn clear_link_faults(&self) {
        self.station(|station| station.link.faults.clear());
    }

    /// What has crossed the link since the function was added.
    pub fn traffic(&self) -> Traffic {
        self.station(|station| Traffic {
            bad_datagrams: station.socket.as_ref().map_or(0, |socket| socket.bad_datagrams()),
            ..station.link.traffic
        })
    }

    /// Where the function listens, if it was added with [`Fabric::add_udp`](crate::Fabric::add_udp).
    pub fn udp_address(&self) -> Option<SocketAddrV4> {
        self.station(|station| station.socket.as_ref().map(|socket| socket.local()))
    }

    /// Takes the port down or brings it up, with an event. A port that is down passes no packet.
    pub fn set_port_up(&self, up: bool) {
        self.with(|device| device.engine.set_port_up(up));
    }

    /// Switches adaptive routing on for the whole adapter, as an administrator can. Reads and
    /// writes are then placed out of order, unless either end forces its QP's ordering level.
    pub fn set_adaptive_routing(&self, on: bool) {
        self.with(|device| device.engine.conditions_mut().adaptive_routing = on);
    }

    /// Has the bytes within a message land out of order on every QP without `data_in_order`, as
    /// the standard allows, and not only on those that enable out-of-order placement.
    pub fn set_scrambled_messages(&self, on: bool) {
        self.with(|device| device.engine.conditions_mut().scrambled_messages = on);
    }
}
