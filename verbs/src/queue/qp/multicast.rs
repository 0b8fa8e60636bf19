//! A UD QP's multicast groups.

use std::collections::hash_map::Entry;
use std::net::IpAddr;

use mlx5::{Feature, Gid, LinkLayer, raw};
use mlx5_prm::AttachToMcgIn;

use super::Qp;
use crate::abi::IBV_QPT_UD;
use crate::boundary::{Errno, Result, lock, refuse, require};

/// InfiniBand's local identifiers of groups.
const GROUP_LIDS: std::ops::Range<u16> = 0xc000..0xffff;

impl Qp {
    /// Attaching twice is the same as once.
    pub(crate) fn attach(&self, gid: Gid, lid: u16) -> Result {
        let device = &self.context.device;
        device.caps().require(Feature::Multicast)?;
        require(self.core.qp_type == IBV_QPT_UD, "only a UD QP can be attached to a group")?;
        require(IpAddr::from(gid).is_multicast(), format_args!("{gid} is no multicast address"))?;
        require(
            GROUP_LIDS.contains(&lid) || device.port()?.link_layer == LinkLayer::Ethernet,
            format_args!("{lid:#x} is no multicast LID"),
        )?;
        if let Entry::Vacant(entry) = lock(&self.groups).entry(gid) {
            let command = AttachToMcgIn::new().with_qpn(self.core.number).with_multicast_gid(gid.0);
            // SAFETY: it only lets more datagrams reach the QP's receives.
            entry.insert(unsafe { raw::Object::create(device, &command, &[]) }?.0);
        }
        Ok(())
    }

    pub(crate) fn detach(&self, gid: Gid) -> Result {
        let attachment = lock(&self.groups).remove(&gid);
        attachment
            .map(drop)
            .ok_or_else(|| refuse(Errno::INVAL, format_args!("the QP is not attached to {gid}")))
    }
}
