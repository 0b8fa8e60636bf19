//! The way to a peer, as a QP context and a WQE hold it.

use mlx5_prm::{Ads, Ipv4Header, WqeAv, u3, u4, u6, u7, u20, u24};

use crate::values::{Gid, GidType};

/// The way from a port to a peer's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The framing, which also tells the link layer.
    pub gid_type: GidType,
    /// InfiniBand: the peer's local identifier.
    pub lid: u16,
    /// InfiniBand: the low bits of the source's local identifier.
    pub source_path_bits: u7,
    /// RoCE: the next hop.
    pub mac: [u8; 6],
    /// The service level; on RoCE its low three bits are the priority.
    pub service_level: u4,
    /// The peer's global identifier. Without one there is no global route header, and the fields
    /// below are unused.
    pub gid: Option<Gid>,
    /// The source's entry in the GID table.
    pub gid_index: u8,
    /// The traffic class; on RoCE v2, DSCP and ECN.
    pub traffic_class: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// The flow label, which on RoCE v2 also picks the UDP source port.
    pub flow_label: u20,
}

impl Path {
    /// A path with every other field zero.
    pub fn new(gid_type: GidType) -> Self {
        Self {
            gid_type,
            lid: 0,
            source_path_bits: u7::new(0),
            mac: [0; 6],
            service_level: u4::new(0),
            gid: None,
            gid_index: 0,
            traffic_class: 0,
            hop_limit: 0,
            flow_label: u20::new(0),
        }
    }

    /// The address segment of a UD or DC request to the queue `number`. `key` is its Q_Key in the
    /// high half, or its DC access key.
    pub fn address_vector(&self, number: u24, key: u64) -> WqeAv {
        let mut vector = WqeAv::new().with_dc_key(key).with_ext(true).with_dqp_dct(number);
        if self.gid_type == GidType::InfiniBand {
            vector.set_sl(self.service_level);
            vector.set_mlid(self.source_path_bits);
            vector.set_rlid(self.lid);
            vector.set_grh(self.gid.is_some());
        } else {
            vector.set_eth_prio(self.priority());
            vector.set_udp_sport(self.udp_source_port());
            vector.set_rmac(self.mac);
        }
        let Some(gid) = self.gid else { return vector };
        vector
            .with_rgid(gid.0)
            .with_src_addr_index(self.gid_index)
            .with_tclass(self.traffic_class)
            .with_hop_limit(self.hop_limit)
            .with_flow_label(self.flow_label)
    }

    /// Fills in the path of a connected QP's context, and leaves its port, partition and timeout.
    pub fn describe(&self, mut path: Ads) -> Ads {
        if self.gid_type == GidType::InfiniBand {
            path.set_sl(self.service_level);
            path.set_mlid(self.source_path_bits);
            path.set_rlid(self.lid);
            path.set_grh(self.gid.is_some());
        } else {
            path.set_eth_prio(self.priority());
            path.set_udp_sport(self.udp_source_port());
            path.set_rmac(self.mac);
            path.set_dscp(dscp(self.gid_type, self.traffic_class));
        }
        let Some(gid) = self.gid else { return path };
        path.with_rgid_rip(gid.0)
            .with_src_addr_index(self.gid_index)
            .with_tclass(self.traffic_class)
            .with_hop_limit(self.hop_limit)
            .with_flow_label(self.flow_label)
    }

    fn priority(&self) -> u3 {
        priority(self.service_level.value())
    }

    /// The flow label folded into the 14 free bits of a dynamic port, as Linux folds it.
    fn udp_source_port(&self) -> u16 {
        let label = self.flow_label.value();
        let folded = (label ^ label >> 14) as u16;
        if self.gid_type == GidType::RoceV2 { 0xc000 | folded } else { 0 }
    }
}

/// The Ethernet priority that a service level stands for.
pub(crate) fn priority(service_level: u8) -> u3 {
    u3::extract_u8(service_level, 0)
}

/// The IP code point in a traffic class.
pub(crate) fn dscp(gid_type: GidType, traffic_class: u8) -> u6 {
    let class = if gid_type == GidType::RoceV2 { traffic_class } else { 0 };
    Ipv4Header::new().with_traffic_class(class).dscp()
}
