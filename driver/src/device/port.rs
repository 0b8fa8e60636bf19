//! Asking a device about its port and its peers.

use super::Device;
use crate::values::{Error, Gid, GidType, LocalAddress, Port, Result};

impl Device {
    /// Asks the device for the present state of its port.
    pub fn port(&self) -> Result<Port> {
        self.backend()?.port()
    }

    /// The address at `gid_index`, or else at [`Port::default_gid`].
    pub(crate) fn local_address(&self, gid_index: Option<u8>) -> Result<LocalAddress> {
        self.port()?.address(gid_index)
    }

    /// The destination MAC for packets from `local` to `remote`; zeros on InfiniBand.
    ///
    /// The kernel finds the next hop where there is a kernel; otherwise the peer must be on the
    /// same Ethernet segment, and `claimed`, the MAC in its endpoint, is used.
    pub(crate) fn resolve_mac(
        &self,
        local: &LocalAddress,
        remote: Gid,
        claimed: [u8; 6],
    ) -> Result<[u8; 6]> {
        if local.gid_type == GidType::InfiniBand {
            return Ok([0; 6]);
        }
        if local.gid.is_ipv4() != remote.is_ipv4() {
            return Err(Error::Address(format!(
                "{} cannot reach {remote}: one is IPv4 and the other IPv6; choose another GID index",
                local.gid
            )));
        }
        self.backend()?.resolve_mac(local, remote, claimed)
    }
}
