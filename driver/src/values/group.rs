//! Multicast groups, as endpoints.

use std::net::IpAddr;
use std::ops::Range;

use mlx5_prm::u24;

use crate::values::{Endpoint, Error, Gid, GidType, LocalAddress, Mtu, Result, TransportKind};

/// The Q_Key of a UD queue pair or a group that is given none.
pub(crate) const DEFAULT_QKEY: u64 = 0x1111_1111;
/// The LIDs that InfiniBand sets aside for groups.
const LIDS: Range<u16> = 0xc000..0xffff;

impl Endpoint {
    /// Describes a multicast group, which UD queue pairs can [join](crate::Qp::join) and send to.
    ///
    /// On RoCE v2, `gid` is the group's IP address and `lid` is unused. On InfiniBand, `lid` is the
    /// one that the subnet's administrator gave the group. The [`key`](Self::key) starts as the
    /// default [Q_Key](crate::QpBuilder::qkey), and must be that of every member.
    ///
    /// ```
    /// use std::net::IpAddr;
    ///
    /// let group = mlx5::Endpoint::group(IpAddr::from([239, 1, 2, 3]).into(), 0);
    /// assert_eq!(group.mac, [0x01, 0x00, 0x5e, 1, 2, 3]);
    /// ```
    pub fn group(gid: Gid, lid: u16) -> Self {
        let endpoint = Self::new(TransportKind::Ud, u24::MASK, Mtu::Bytes4096);
        Self { gid, lid, mac: mac(gid), key: DEFAULT_QKEY, ..endpoint }
    }

    pub(crate) fn is_group(&self) -> bool {
        (self.transport, self.number) == (TransportKind::Ud, u24::MASK)
    }

    /// Checks that it is a group that a port can use, and gives its MAC, or zeros on InfiniBand.
    pub(crate) fn group_mac(&self, local: &LocalAddress) -> Result<[u8; 6]> {
        let Self { gid, lid, .. } = *self;
        let is_ipv4 = local.gid_type == GidType::RoceV2 && local.gid.is_ipv4();
        let why = if !self.is_group() {
            "the endpoint is no multicast group; make one with `Endpoint::group`".into()
        } else if !IpAddr::from(gid).is_multicast() {
            format!("{gid} is no multicast address")
        } else if gid.is_ipv4() != is_ipv4 {
            let family = if is_ipv4 { "an IPv4 address" } else { "a GID that starts with ff" };
            format!("a group of the port at {} needs {family}, and not {gid}", local.gid)
        } else if local.gid_type != GidType::InfiniBand {
            return Ok(mac(gid));
        } else if LIDS.contains(&lid) {
            return Ok([0; 6]);
        } else {
            format!("a group's LID is from 0xc000 to 0xfffe, and not {lid:#x}")
        };
        Err(Error::Address(why))
    }
}

/// As RFC 1112 and RFC 2464 derive it.
fn mac(gid: Gid) -> [u8; 6] {
    let [.., a, b, c, d] = gid.0;
    if gid.is_ipv4() { [0x01, 0x00, 0x5e, b & 0x7f, c, d] } else { [0x33, 0x33, a, b, c, d] }
}
