//! The site around a function: its subnet's partitions and service levels, its neighbours, its bond.

use std::net::Ipv6Addr;

use super::Function;

/// What an administrator sets up. It outlasts resets.
impl Function {
    /// Replaces the P_Key table of an InfiniBand port, with an event, as a subnet manager does. At
    /// first it has only `0xffff`. A packet passes between two queues of one partition, unless
    /// neither key has the top bit of full membership.
    pub fn set_pkeys(&self, table: &[u16]) {
        self.with(|device| {
            device.engine.port_mut().pkeys = table.to_vec();
            device.engine.announce(mlx5_prm::PortChange::PKEY);
        });
    }

    /// Replaces the GUIDs that make an InfiniBand port's GIDs from index 1 on, with an event, as a
    /// subnet manager does. Zero leaves an entry empty, and those beyond the table are dropped.
    pub fn set_alias_guids(&self, guids: &[u64]) {
        self.with(|device| {
            let room = device.firmware.gid_table_len() - 1;
            device.engine.port_mut().alias_guids = guids[..guids.len().min(room)].to_vec();
            device.engine.announce(mlx5_prm::PortChange::GUID);
        });
    }

    /// Gives adaptive routing to just the InfiniBand service levels whose bits are set, with an
    /// event. A driver can read them if the card has the capability `ooo_sl_mask`, as it has with
    /// [`Quirk::AdaptiveLevels`](crate::Quirk::AdaptiveLevels).
    pub fn set_adaptive_levels(&self, levels: u16) {
        self.with(|device| {
            device.engine.port_mut().adaptive_levels = Some(levels);
            device.engine.announce(mlx5_prm::PortChange::CLIENT_REREG);
        });
    }

    /// How many QPs send through each port of the bond; empty if the port is no bond. A QP without
    /// affinity takes the first.
    pub fn qps_by_port(&self) -> Vec<usize> {
        self.with(|device| {
            let on = |port| device.engine.affinities().filter(|&it| it.max(1) == port).count();
            (1..=device.firmware.bond_ports()).map(on).collect()
        })
    }

    /// The MAC at which this function reaches the RoCE address `gid`. It stands in for ARP and
    /// neighbour discovery, as the model carries no such frames.
    ///
    /// It finds the functions of the same fabric. For a function with a socket, any other IPv4
    /// address that it may send to is taken to be a function's in another process.
    pub fn find_neighbour(&self, gid: Ipv6Addr) -> Option<[u8; 6]> {
        Some(self.0.fabric.lock().find_neighbour(self.0.slot, gid)?.mac())
    }
}
