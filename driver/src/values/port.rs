//! The port, and the addresses at which it can be reached.

use std::fmt;
use std::net::Ipv6Addr;

use crate::values::{Error, Result};

/// A global identifier: a port's 128-bit address, on RoCE v2 an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Whether it stands for an IPv4 address.
    pub fn is_ipv4(self) -> bool {
        Ipv6Addr::from(self.0).to_ipv4_mapped().is_some()
    }

    fn is_link_local(self) -> bool {
        let address = Ipv6Addr::from(self.0);
        address.to_ipv4_mapped().map_or(address.is_unicast_link_local(), |v4| v4.is_link_local())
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
        Port {
            number: 1,
            state: PortState::Active,
            link_layer: LinkLayer::Ethernet,
            active_mtu: Mtu::Bytes1024,
            lid: 0,
            mac: [2, 0, 0, 0, 0, 1],
            gids: gids.collect(),
            grh_required: true,
        }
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
    fn an_mtu_rounds_down() {
        assert_eq!(Mtu::at_most(1500), Some(Mtu::Bytes1024));
        assert_eq!(Mtu::at_most(9000).map(Mtu::bytes), Some(4096));
        assert_eq!(Mtu::at_most(255), None);
    }
}
