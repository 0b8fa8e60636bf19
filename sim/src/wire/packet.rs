//! Packets as functions hand them to each other.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::{Add, Range, Sub};

use mlx5_prm::u24;

use crate::memory::keys::Buffer;

/// Full membership of the default partition.
pub(crate) const DEFAULT_PKEY: u16 = 0xffff;

/// The LID of the subnet's manager and administrator: the last unicast one, which no port has.
pub(crate) const MANAGER_LID: u16 = 0xbfff;
/// The first half of every InfiniBand GID.
pub(crate) const SUBNET_PREFIX: u64 = 0xfe80 << 48;
/// The LIDs of multicast groups.
pub(crate) const GROUP_LIDS: Range<u16> = 0xc000..0xffff;
/// The destination QP of a datagram for a multicast group.
pub(crate) const MULTICAST_QP: u32 = u24::MASK;

/// Whether a GID is that of a multicast group. RoCE v2 spells an IPv4 group as a mapped address.
pub(crate) fn is_group(gid: Ipv6Addr) -> bool {
    gid.to_canonical().is_multicast()
}

/// A packet sequence number: 24 bits, wrapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Psn(u32);

impl Psn {
    const MASK: u32 = u24::MASK;

    pub(crate) fn new(value: u32) -> Self {
        Self(value & Self::MASK)
    }

    pub(crate) fn value(self) -> u32 {
        self.0
    }

    pub(crate) fn previous(self) -> Self {
        self + Self::MASK
    }

    /// Whether this lies in the half of the number space behind `other`.
    pub(crate) fn precedes(self, other: Self) -> bool {
        self - other > Self::MASK / 2
    }
}

impl From<u24> for Psn {
    fn from(field: u24) -> Self {
        Self(field.value())
    }
}

impl From<Psn> for u24 {
    fn from(psn: Psn) -> Self {
        Self::new(psn.0)
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

impl Sub for Psn {
    type Output = u32;

    /// How many packets lie from `earlier` up to this.
    fn sub(self, earlier: Self) -> u32 {
        Self::new(self.0.wrapping_sub(earlier.0)).0
    }
}

/// A port's place on a fabric. Its LID, MAC and GUID all spell this one IPv4 address, so a packet
/// finds a function in another process with no directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address(pub(crate) Ipv4Addr);

impl Address {
    /// Where a packet with a foreign MAC goes.
    pub(crate) const NOWHERE: Self = Self(Ipv4Addr::UNSPECIFIED);

    /// Where a packet with a multicast LID or MAC goes: to every port. Sockets carry all groups in
    /// this one IP group, as a GID does not fit in an IPv4 address.
    pub(crate) const GROUPS: Self = Self(Ipv4Addr::new(239, 88, 0, 1));

    /// The port with this LID in the default subnet, 127.88.0.0/16.
    pub(crate) fn loopback(lid: u16) -> Self {
        Self(Ipv4Addr::new(127, 88, 0, 0)).neighbour(lid)
    }

    /// The port with this LID in the same subnet.
    pub(crate) fn neighbour(self, lid: u16) -> Self {
        let ([a, b, ..], [c, d]) = (self.0.octets(), lid.to_be_bytes());
        Self(Ipv4Addr::new(a, b, c, d))
    }

    pub(crate) fn from_mac(mac: [u8; 6]) -> Self {
        match mac {
            [0x02, 0x00, a, b, c, d] => Self(Ipv4Addr::new(a, b, c, d)),
            _ => Self::NOWHERE,
        }
    }

    pub(crate) fn lid(self) -> u16 {
        self.0.to_bits() as u16
    }

    pub(crate) fn mac(self) -> [u8; 6] {
        let [a, b, c, d] = self.0.octets();
        match self.0.is_multicast() {
            true => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
            false => [0x02, 0x00, a, b, c, d],
        }
    }

    pub(crate) fn guid(self) -> u64 {
        let [a, b, c, d, e, f] = self.mac();
        u64::from_be_bytes([a, b, c, 0xff, 0xfe, d, e, f])
    }

    /// The InfiniBand port's GID: the default subnet prefix and the GUID.
    pub(crate) fn gid(self) -> Ipv6Addr {
        gid_of(self.guid())
    }
}

/// The InfiniBand GID that ends in `guid`.
pub(crate) fn gid_of(guid: u64) -> Ipv6Addr {
    Ipv6Addr::from_bits(u128::from(SUBNET_PREFIX) << u64::BITS | u128::from(guid))
}

/// The network-layer header: a GRH, or under RoCE v2 an IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Global {
    pub(crate) source: Ipv6Addr,
    pub(crate) destination: Ipv6Addr,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
    pub(crate) flow_label: u32,
    pub(crate) over_udp: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) from: Address,
    pub(crate) to: Address,
    pub(crate) service_level: u8,
    /// The sender's P_Key. A socket carries only the default one.
    pub(crate) pkey: u16,
    pub(crate) global: Option<Global>,
}

impl Route {
    pub(crate) fn local(from: Address, to: Address) -> Self {
        Self { from, to, service_level: 0, pkey: DEFAULT_PKEY, global: None }
    }

    /// The multicast group that its global header names.
    pub(crate) fn group(&self) -> Option<Ipv6Addr> {
        self.global.map(|global| global.destination).filter(|&gid| is_group(gid))
    }

    /// The IPv4 address that it leads to on a real network.
    pub(crate) fn next_hop(&self) -> Address {
        self.group().map_or(self.to, |gid| gid.to_ipv4_mapped().map_or(Address::GROUPS, Address))
    }

    pub(crate) fn reversed(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            global: self.global.map(|global| Global {
                source: global.destination,
                destination: global.source,
                ..global
            }),
            ..self
        }
    }
}

/// One connection of a DC initiator to a target. The real protocol is not published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Session {
    pub(crate) access_key: u64,
    /// Rises with every connection that a function makes. The start is random, so that a function
    /// is not taken for an earlier one that had its address.
    pub(crate) number: u64,
    pub(crate) first_psn: Psn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Connected,
    /// XRC. Only a request names a queue; in a response `srq` is 0.
    Extended {
        srq: u24,
    },
    /// UC.
    Unacknowledged,
    Datagram {
        qkey: u32,
    },
    Dynamic(Session),
}

impl Service {
    /// What is the same in all packets of a connection, in both directions.
    pub(crate) fn of_connection(self) -> Self {
        match self {
            Self::Extended { .. } => Self::Extended { srq: u24::new(0) },
            other => other,
        }
    }
}

/// What may be placed out of order: the `dp_ordering` level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Disorder {
    #[default]
    None,
    ReadsAndWrites,
    All,
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub(crate) first: bool,
    pub(crate) last: bool,
}

impl Part {
    pub(crate) const ONLY: Self = Self { first: true, last: true };
}

/// What the last packet of a message carries beside its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extra {
    None,
    Immediate(u32),
    Invalidate(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Atomic {
    CompareSwap {
        swap: u64,
        compare: u64,
    },
    FetchAdd {
        add: u64,
    },
    MaskedCompareSwap {
        swap: u64,
        compare: u64,
        swap_mask: u64,
        compare_mask: u64,
    },
    /// Each set bit of `boundary` is the top bit of a field, from which no carry leaves.
    MaskedFetchAdd {
        add: u64,
        boundary: u64,
    },
}

impl Atomic {
    pub(crate) fn is_masked(self) -> bool {
        matches!(self, Self::MaskedCompareSwap { .. } | Self::MaskedFetchAdd { .. })
    }

    /// The value that replaces `old`.
    pub(crate) fn apply(self, old: u64) -> u64 {
        match self {
            Self::CompareSwap { swap, compare } if old == compare => swap,
            Self::MaskedCompareSwap { swap, compare, swap_mask, compare_mask }
                if (old ^ compare) & compare_mask == 0 =>
            {
                old & !swap_mask | swap & swap_mask
            }
            Self::CompareSwap { .. } | Self::MaskedCompareSwap { .. } => old,
            Self::FetchAdd { add } => old.wrapping_add(add),
            Self::MaskedFetchAdd { add, boundary } => {
                (old & !boundary).wrapping_add(add & !boundary) ^ (old ^ add) & boundary
            }
        }
    }
}

/// An acknowledgement. All but `Ack` refuse their own PSN and acknowledge those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Ack,
    NotReady { timer: u8 },
    OutOfSequence,
    InvalidRequest,
    AccessError,
    OperationError,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    Send {
        part: Part,
        extra: Extra,
    },
    /// `remote` means something in the first packet only.
    Write {
        part: Part,
        remote: Buffer,
        extra: Extra,
    },
    Read(Buffer),
    /// `remote.len` is the operand's size.
    Atomic {
        remote: Buffer,
        operation: Atomic,
    },
    /// A DC initiator has given up its connection. Nothing answers this, or sends it again.
    Disconnect,
    ReadResponse(Part),
    AtomicResponse(u64),
    Acknowledge(Verdict),
}

impl Body {
    pub(crate) fn is_response(&self) -> bool {
        matches!(self, Self::ReadResponse(_) | Self::AtomicResponse(_) | Self::Acknowledge(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Packet {
    pub(crate) route: Route,
    pub(crate) service: Service,
    /// Zero in an RC packet that came through a socket, as RC does not send it.
    pub(crate) source_qp: u32,
    pub(crate) destination_qp: u32,
    pub(crate) psn: Psn,
    pub(crate) solicited: bool,
    /// What the sender allows.
    pub(crate) disorder: Disorder,
    pub(crate) body: Body,
    pub(crate) payload: Vec<u8>,
}

impl Packet {
    /// What a port's counters take for its length: the payload and the header that all packets have.
    pub(crate) fn counted_bytes(&self) -> u64 {
        (super::headers::Bth::BYTES + self.payload.len()) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequence_numbers_compare_across_the_wrap() {
        let (last, first) = (Psn::new(0xff_ffff), Psn::new(0));
        assert_eq!((last + 1, first.previous(), first - last), (first, last, 1));
        assert!(last.precedes(first) && !first.precedes(last) && !first.precedes(first));
    }

    #[test]
    fn a_masked_add_carries_only_within_fields() {
        let add = |add, boundary, old| Atomic::MaskedFetchAdd { add, boundary }.apply(old);
        assert_eq!(add(0x0101, 0, 0x01ff), 0x0300);
        assert_eq!(add(0x0101, 0x8080, 0x01ff), 0x0200);
        assert_eq!(add(0b0110, !0, 0b0011), 0b0101);
    }
}
