//! The port, and the addresses at which it can be reached.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use crate::values::{Error, Result};

/// A global identifier: a port's 128-bit address, on RoCE v2 an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Whether it stands for an IPv4 address.
    pub fn is_ipv4(self) -> bool {
        Ipv6Addr::from(self.0).to_ipv4_mapped().is_some()
    }

    /// The link-local address that RFC 4291 derives from a MAC.
    pub(crate) fn link_local([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }

    /// The MAC that it was derived from in that way, if it is on the same link as `neighbour`.
    pub(crate) fn embedded_mac(self, neighbour: Self) -> Option<[u8; 6]> {
        let [prefix @ .., a, b, c, 0xff, 0xfe, d, e, f] = self.0 else { return None };
        let on_link = self.is_link_local() || neighbour.0.starts_with(&prefix);
        (on_link && !self.is_ipv4() && a & 1 == 0).then_some([a ^ 2, b, c, d, e, f])
    }

    fn is_link_local(self) -> bool {
        let address = Ipv6Addr::from(self.0);
        address.to_ipv4_mapped().map_or(address.is_unicast_link_local(), |v4| v4.is_link_local())
    }
}

/// The address that it stands for on RoCE v2.
impl From<Gid> for IpAddr {
    fn from(gid: Gid) -> Self {
        Ipv6Addr::from(gid.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// The framing that a GID is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidType {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1: directly in Ethernet.
    RoceV1,
    /// RoCE v2: in UDP.
    RoceV2,
}

/// An entry of a port's GID table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// Its framing.
    pub gid_type: GidType,
}

/// What a port is cabled to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum LinkLayer {
    /// An InfiniBand subnet.
    InfiniBand,
    /// Ethernet, which carries RoCE.
    Ethernet,
}

/// A port's logical state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// No link.
    Down,
    /// The link is up, and waits for a subnet manager.
    Init,
    /// Configured, but not yet carrying data.
    Armed,
    /// Carrying data.
    Active,
}

impl PortState {
    pub(crate) fn of(state: mlx5_prm::PortState) -> Self {
        match state {
            mlx5_prm::PortState::INIT => Self::Init,
            mlx5_prm::PortState::ARMED => Self::Armed,
            mlx5_prm::PortState::ACTIVE | mlx5_prm::PortState::ACTIVE_DEFER => Self::Active,
            _ => Self::Down,
        }
    }

    /// From InfiniBand's numbering, which both verbs and firmware use.
    pub(crate) fn from_code(code: u32) -> Self {
        let code = code.try_into().ok().and_then(|code| mlx5_prm::u4::try_new(code).ok());
        match code {
            Some(code) => Self::of(mlx5_prm::PortState::from_raw(code)),
            None => Self::Down,
        }
    }
}

/// The most payload that one packet carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mtu {
    /// 256 bytes.
    Bytes256 = 1,
    /// 512 bytes.
    Bytes512,
    /// 1024 bytes.
    Bytes1024,
    /// 2048 bytes.
    Bytes2048,
    /// 4096 bytes.
    Bytes4096,
}

impl Mtu {
    const ALL: [Self; 5] =
        [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        match self {
            Self::Bytes256 => 256,
            Self::Bytes512 => 512,
            Self::Bytes1024 => 1024,
            Self::Bytes2048 => 2048,
            Self::Bytes4096 => 4096,
        }
    }

    /// As a context holds it.
    pub(crate) const fn field(self) -> mlx5_prm::Mtu {
        match self {
            Self::Bytes256 => mlx5_prm::Mtu::BYTES_256,
            Self::Bytes512 => mlx5_prm::Mtu::BYTES_512,
            Self::Bytes1024 => mlx5_prm::Mtu::BYTES_1024,
            Self::Bytes2048 => mlx5_prm::Mtu::BYTES_2048,
            Self::Bytes4096 => mlx5_prm::Mtu::BYTES_4096,
        }
    }

    /// The largest MTU of at most `bytes`.
    pub fn at_most(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() <= bytes)
    }

    /// From InfiniBand's numbering, which `mtu as u8` gives back.
    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&mtu| u32::from(mtu.field().raw()) == code)
    }
}

/// A snapshot of a device's port.
///
/// ```
/// let port = mlx5::Device::open("sim,roce")?.port()?;
/// assert_eq!(port.state, mlx5::PortState::Active);
/// println!("peers reach it at {}", port.default_gid().unwrap().gid);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number on the device, from 1.
    pub number: u8,
    /// Its logical state.
    pub state: PortState,
    /// InfiniBand or Ethernet.
    pub link_layer: LinkLayer,
    /// The MTU in force.
    pub active_mtu: Mtu,
    /// Its local identifier; 0 on Ethernet.
    pub lid: u16,
    /// Its MAC address; zeros on InfiniBand.
    pub mac: [u8; 6],
    /// The entries in use in its GID table, in order.
    pub gids: Vec<GidEntry>,
    /// Whether packets must carry GIDs: on Ethernet, and on InfiniBand for most virtual functions.
    pub grh_required: bool,
    /// Its table of P_Keys, up to the last in use. A key's top bit stands for full membership, and
    /// 0 is an empty entry. Ethernet has only the default partition, `0xffff`.
    pub pkeys: Vec<u16>,
    /// On InfiniBand, a bit for each service level that has adaptive routing, if the device tells.
    pub adaptive_levels: Option<u16>,
    /// How many physical ports are bonded into it; 0 if it is no bond.
    pub bond_ports: u8,
}

/// Full membership of the default partition.
pub(crate) const DEFAULT_PKEY: u16 = 0xffff;

/// Where `table` has the partition `wanted`, or else any: the first entry with full membership, or
/// else the first.
pub(crate) fn pkey_index(table: &[u16], wanted: Option<u16>) -> Result<u16> {
    let parts = |pkey| mlx5_prm::Pkey::new().with_pkey(pkey);
    let partition = |pkey| parts(pkey).partition().value();
    let suits =
        |pkey| partition(pkey) != 0 && wanted.is_none_or(|it| partition(it) == partition(pkey));
    let entries = table.iter().zip(0..=u16::MAX).filter(|(pkey, _)| suits(**pkey));
    let chosen = entries.min_by_key(|(pkey, _)| !parts(**pkey).is_full_member());
    chosen.map(|(_, index)| index).ok_or_else(|| {
        Error::Address(match wanted {
            Some(pkey) => format!("the port is not in partition {pkey:04x}; it has {table:04x?}"),
            None => "the port is in no partition; has a subnet manager configured it?".into(),
        })
    })
}

/// One of the port's addresses: what a path needs to know of its own end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LocalAddress {
    pub(crate) port: u8,
    pub(crate) lid: u16,
    pub(crate) gid: Gid,
    pub(crate) gid_index: u8,
    /// Also tells the link layer.
    pub(crate) gid_type: GidType,
    pub(crate) mac: [u8; 6],
    pub(crate) mtu: Mtu,
    pub(crate) grh_required: bool,
}

impl Port {
    /// A port that is down, has no address, and is at a site that has set nothing up.
    pub(crate) fn new(number: u8, link_layer: LinkLayer) -> Self {
        Self {
            number,
            state: PortState::Down,
            link_layer,
            active_mtu: Mtu::Bytes256,
            lid: 0,
            mac: [0; 6],
            gids: Vec::new(),
            grh_required: link_layer == LinkLayer::Ethernet,
            pkeys: Vec::new(),
            adaptive_levels: None,
            bond_ports: 0,
        }
    }

    /// The entry used when none is asked for: the first of those most likely to reach a peer,
    /// which means RoCE v2 before v1, routable before link-local and IPv4 before IPv6.
    pub fn default_gid(&self) -> Option<GidEntry> {
        self.gids.iter().copied().min_by_key(|entry| match entry.gid_type {
            GidType::InfiniBand => (false, false, false),
            roce => (roce == GidType::RoceV1, entry.gid.is_link_local(), !entry.gid.is_ipv4()),
        })
    }

    pub(crate) fn address(&self, gid_index: Option<u8>) -> Result<LocalAddress> {
        let entry = match gid_index {
            Some(index) => self.gids.iter().copied().find(|e| e.index == index).ok_or_else(|| {
                let used: Vec<_> = self.gids.iter().map(|entry| entry.index).collect();
                Error::Address(format!("GID index {index} is empty; the port has {used:?}"))
            }),
            None => self.default_gid().ok_or_else(|| {
                Error::Address(
                    "the port has no GID; bring its network interface up and give it an IP address"
                        .into(),
                )
            }),
        }?;
        Ok(LocalAddress {
            port: self.number,
            lid: self.lid,
            gid: entry.gid,
            gid_index: entry.index,
            gid_type: entry.gid_type,
            mac: self.mac,
            mtu: self.active_mtu,
            grh_required: self.grh_required,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A port with the table that Linux builds: each address as v1, then as v2.
    fn roce_port(addresses: &[&str]) -> Port {
        let gids = addresses
            .iter()
            .map(|text| Gid(text.parse::<Ipv6Addr>().unwrap().octets()))
            .flat_map(|gid| [(gid, GidType::RoceV1), (gid, GidType::RoceV2)])
            .zip(0..)
            .map(|((gid, gid_type), index)| GidEntry { index, gid, gid_type });
        Port { gids: gids.collect(), ..Port::new(1, LinkLayer::Ethernet) }
    }

    #[test]
    fn the_default_gid_is_v2_routable_and_ipv4_in_that_order() {
        let chosen = |addresses| roce_port(addresses).address(None).unwrap().gid_index;
        assert_eq!(chosen(&["fe80::1"]), 1);
        assert_eq!(chosen(&["fe80::1", "2001:db8::1", "::ffff:192.0.2.1"]), 5);
        assert_eq!(chosen(&["fe80::1", "::ffff:169.254.0.9", "2001:db8::1"]), 5);
    }

    #[test]
    fn an_empty_gid_index_is_refused_with_the_choices() {
        let error = roce_port(&["fe80::1"]).address(Some(3)).unwrap_err();
        assert_eq!(error.to_string(), "GID index 3 is empty; the port has [0, 1]");
        assert!(matches!(roce_port(&[]).address(None), Err(Error::Address(_))));
    }

    #[test]
    fn a_mac_is_read_only_from_an_address_on_the_link() {
        let gid = |text: &str| Gid(text.parse::<Ipv6Addr>().unwrap().octets());
        let (mac, ours) = ([0xb8, 0x3f, 0xd2, 1, 2, 3], gid("2001:db8::1"));
        assert_eq!(Gid::link_local(mac), gid("fe80::ba3f:d2ff:fe01:203"));
        assert_eq!(Gid::link_local(mac).embedded_mac(ours), Some(mac));
        assert_eq!(gid("2001:db8::ba3f:d2ff:fe01:203").embedded_mac(ours), Some(mac));
        for other in ["2001:db8:1::ba3f:d2ff:fe01:203", "fe80::1", "::ffff:254.0.0.1"] {
            assert_eq!(gid(other).embedded_mac(gid("::ffff:192.0.2.1")), None);
        }
    }

    #[test]
    fn a_full_member_goes_before_a_limited_one() {
        let table = [0, 0x7fff, 0x0002, 0x8001, 0x8002];
        let chosen = [None, Some(2), Some(0x8002), Some(0xffff)].map(|it| pkey_index(&table, it));
        assert_eq!(chosen.map(Result::unwrap), [3, 4, 4, 1]);
        assert_eq!(pkey_index(&table[..3], None).unwrap(), 1);
        assert!(pkey_index(&table, Some(3)).is_err() && pkey_index(&[0, 0x8000], None).is_err());
    }

    #[test]
    fn an_mtu_rounds_down() {
        assert_eq!(Mtu::at_most(1500), Some(Mtu::Bytes1024));
        assert_eq!(Mtu::at_most(9000).map(Mtu::bytes), Some(4096));
        assert_eq!(Mtu::at_most(255), None);
    }
}
