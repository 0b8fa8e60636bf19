//! The Ethernet, IP and UDP headers around a transport packet.

use std::net::SocketAddrV4;

use etherparse::{
    EtherType, Ethernet2Header, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header, UdpHeader,
};

use super::packet::{Global, Route};

/// The UDP port of RoCE v2.
pub(crate) const PORT: u16 = 4791;
/// The length of the GRH that precedes a datagram in its receive buffer.
pub(crate) const GRH_LEN: usize = Ipv6Header::LEN;
/// Of packets that have no global header to give one.
pub(super) const HOP_LIMIT: u8 = 64;
/// In a GRH, says that the base transport header follows.
const INFINIBAND: IpNumber = IpNumber(0x1b);

/// The IPv4 and UDP headers before a UDP payload.
pub(super) struct Envelope {
    ip: Ipv4Header,
    udp: UdpHeader,
}

impl Envelope {
    /// It has no identification and no UDP checksum, and may not be fragmented.
    pub(super) fn new(from: SocketAddrV4, to: SocketAddrV4, payload: usize) -> Self {
        let length = (UdpHeader::LEN + payload) as u16;
        let ip = Ipv4Header {
            total_len: length.wrapping_add(Ipv4Header::MIN_LEN_U16),
            dont_fragment: true,
            time_to_live: HOP_LIMIT,
            protocol: IpNumber::UDP,
            source: from.ip().octets(),
            destination: to.ip().octets(),
            ..Default::default()
        };
        let (source_port, destination_port) = (from.port(), to.port());
        Self { ip, udp: UdpHeader { source_port, destination_port, length, checksum: 0 } }
    }

    /// Sets the fields that routers may change, and the checksum that covers them.
    fn routed(mut self, class: u8, hop_limit: u8) -> Self {
        let class = Ipv6Header { traffic_class: class, ..Default::default() };
        (self.ip.dscp, self.ip.ecn, self.ip.time_to_live) = (class.dscp(), class.ecn(), hop_limit);
        self.ip.header_checksum = self.ip.calc_header_checksum();
        self
    }

    /// Adds the headers to an invariant CRC, which takes as ones all that a router may change.
    pub(super) fn hash(self, crc: &mut crc32fast::Hasher) {
        let Self { mut ip, mut udp } = self.routed(u8::MAX, u8::MAX);
        (ip.header_checksum, udp.checksum) = (u16::MAX, u16::MAX);
        crc.update(&ip.to_bytes());
        crc.update(&udp.to_bytes());
    }
}

/// Where the two ends of a route would have their sockets.
pub(super) fn sockets(route: &Route) -> [SocketAddrV4; 2] {
    [route.from, route.next_hop()].map(|end| SocketAddrV4::new(end.0, PORT))
}

/// The Ethernet frame that carries `datagram` between a route's [`sockets`].
pub(super) fn frame(route: &Route, datagram: &[u8]) -> Vec<u8> {
    let (source, destination) = (route.from.mac(), route.next_hop().mac());
    let link = Ethernet2Header { source, destination, ether_type: EtherType::IPV4 };
    let [from, to] = sockets(route);
    let (class, hop_limit) =
        route.global.map_or((0, HOP_LIMIT), |global| (global.traffic_class, global.hop_limit));
    let Envelope { ip, udp } = Envelope::new(from, to, datagram.len()).routed(class, hop_limit);
    [&link.to_bytes()[..], &ip.to_bytes(), &udp.to_bytes(), datagram].concat()
}

/// The bytes before a received datagram whose transport packet has `len` bytes: a GRH or IPv6
/// header, or an IPv4 header at their end.
pub(super) fn grh(global: &Global, len: usize) -> [u8; GRH_LEN] {
    let Global { source, destination, traffic_class, hop_limit, flow_label, over_udp } = *global;
    if let (Some(from), Some(to), true) =
        (source.to_ipv4_mapped(), destination.to_ipv4_mapped(), over_udp)
    {
        let [from, to] = [from, to].map(|address| SocketAddrV4::new(address, PORT));
        let header = Envelope::new(from, to, len).routed(traffic_class, hop_limit).ip.to_bytes();
        let mut grh = [0; GRH_LEN];
        grh[GRH_LEN - header.len()..].copy_from_slice(&header);
        return grh;
    }
    let (len, next_header) =
        if over_udp { (len + UdpHeader::LEN, IpNumber::UDP) } else { (len, INFINIBAND) };
    let header = Ipv6Header {
        traffic_class,
        flow_label: Ipv6FlowLabel::try_new(flow_label).unwrap_or_default(),
        payload_length: len as u16,
        next_header,
        hop_limit,
        source: source.octets(),
        destination: destination.octets(),
    };
    header.to_bytes()
}
