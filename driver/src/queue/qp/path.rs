//! Choosing the way to a peer.

use mlx5_prm::{u4, u20};

use super::Options;
use crate::device::Device;
use crate::values::{Endpoint, Error, Gid, GidType, LocalAddress, Path, Result};

/// The path from the queue numbered `number` at `local` to `peer`, for checked `options`.
pub(super) fn path_to(
    device: &Device,
    local: &LocalAddress,
    number: u32,
    options: &Options,
    peer: &Endpoint,
) -> Result<Path> {
    let has_gid = peer.gid != Gid::default();
    let global = match local.gid_type {
        GidType::InfiniBand if peer.lid == 0 => {
            return Err(Error::Address("the port is InfiniBand, and the peer has no LID".into()));
        }
        GidType::InfiniBand => {
            let other_subnet = peer.gid.0[..8] != local.gid.0[..8];
            has_gid && (other_subnet || local.grh_required || options.gid_index.is_some())
        }
        _ if has_gid => true,
        _ => {
            return Err(Error::Address("the port is Ethernet, and the peer has no GID".into()));
        }
    };
    // Spreads connections over the network's paths, and gives both ends the same label.
    let spread = u64::from(number) * u64::from(peer.number);
    let spread = u20::extract_u64(spread ^ spread >> 20 ^ spread >> 40, 0);
    Ok(Path {
        lid: peer.lid,
        mac: device.resolve_mac(local, peer.gid, peer.mac)?,
        service_level: u4::new(options.service_level),
        gid: global.then_some(peer.gid),
        gid_index: local.gid_index,
        traffic_class: options.traffic_class,
        hop_limit: options.hop_limit,
        flow_label: options.flow_label.map_or(spread, u20::new),
        ..Path::new(local.gid_type)
    })
}
