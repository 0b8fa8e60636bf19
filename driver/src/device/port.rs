//! Asking a device about its port and its peers.

use std::sync::Arc;

use mlx5_prm::{GlobalIdentifier, QueryHcaVportContextIn, QueryNicVportContextIn};

use super::Device;
use super::site::Site;
use crate::backend::typed;
use crate::values::{Error, Gid, GidType, LocalAddress, Port, PortState, Result};

impl Device {
    /// Asks the device for the present state of its port.
    ///
    /// # Errors
    ///
    /// Only a [device error](crate::Error#device-errors). A port that is down is no error.
    pub fn port(&self) -> Result<Port> {
        let port = self.backend()?.port()?;
        let Site { ref pkeys, adaptive_levels, bond_ports, .. } = *self.site(&port)?;
        Ok(Port { pkeys: pkeys.clone(), adaptive_levels, bond_ports, ..port })
    }

    /// The nominal speed of its link in megabits a second, such as 100,000 for four lanes of EDR.
    /// It is `None` while the port is down, or if the device does not say.
    ///
    /// # Errors
    ///
    /// Only a [device error](crate::Error#device-errors).
    pub fn link_speed(&self) -> Result<Option<u32>> {
        let backend = self.backend()?;
        // Linux makes up a speed for an Ethernet port that has none.
        if backend.port()?.state == PortState::Down { Ok(None) } else { backend.link_speed() }
    }

    /// The address at `gid_index`, or else at [`Port::default_gid`], and the site around it.
    pub(crate) fn local_address(&self, gid_index: Option<u8>) -> Result<(LocalAddress, Arc<Site>)> {
        let port = self.backend()?.port()?;
        Ok((port.address(gid_index)?, self.site(&port)?))
    }

    /// The GUID by which peers tell this function from others. One that was given none, as virtual
    /// functions often are, goes by its port's.
    pub(crate) fn node_guid(&self, local: &LocalAddress) -> Result<u64> {
        let backend = self.backend()?;
        let run = |input: &[u8], output: &mut [u8]| backend.general(input, output);
        let (guid, port) = if local.gid_type == GidType::InfiniBand {
            let (_, answer) = typed(&QueryHcaVportContextIn::new(), &[], run)?;
            (answer.hca_vport_context().node_guid(), local.gid)
        } else {
            let (_, answer) = typed(&QueryNicVportContextIn::new(), &[], run)?;
            (answer.nic_vport_context().node_guid(), Gid::link_local(local.mac))
        };
        Ok(if guid == 0 { GlobalIdentifier::from_array(port.0).interface_id() } else { guid })
    }

    /// The destination MAC for packets from `local` to `remote`; zeros on InfiniBand.
    ///
    /// The kernel finds the next hop where there is a kernel; otherwise the peer must be on the
    /// same Ethernet segment, and `claimed`, the MAC in its endpoint, is used unless it is zero.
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
