//! The way to a peer, as verbs describes it, and address handles.

use std::sync::Arc;

use mlx5::raw::{self, Path};
use mlx5::{Device, Gid, GidType, Grh, LinkLayer};
use mlx5_prm::zerocopy::transmute;
use mlx5_prm::{DatagramPrefix, Ipv4Header, WqeAv, u2, u4, u7, u20, u24};

use crate::abi::*;
use crate::boundary::{Errno, Result, given, refuse, require};
use crate::context::check_port;
use crate::memory::Pd;
use crate::registry::{self, Object, Public};

pub(crate) fn path(device: &Device, attr: &ibv_ah_attr) -> Result<Path> {
    check_port(attr.port_num)?;
    let (port, route) = (device.port()?, attr.grh);
    let mut path = if attr.is_global != 0 {
        let index = route.sgid_index;
        require(
            port.gids.iter().any(|entry| entry.index == index),
            format_args!("the port has no GID at the `sgid_index` {index}"),
        )?;
        let mut path = raw::path_to(device, index, Gid(route.dgid.raw))?;
        (path.traffic_class, path.hop_limit) = (route.traffic_class, route.hop_limit);
        path.flow_label = u20::extract_u32(route.flow_label, 0);
        path
    } else {
        require(
            !port.grh_required,
            "on RoCE an address needs `is_global`, the peer's GID and an `sgid_index`",
        )?;
        Path::new(GidType::InfiniBand)
    };
    path.lid = attr.dlid;
    path.service_level = u4::extract_u8(attr.sl, 0);
    path.source_path_bits = u7::extract_u8(attr.src_path_bits, 0);
    Ok(path)
}

/// The way back to the sender of a datagram.
pub(crate) fn reply_to(
    device: &Device,
    port_num: u8,
    wc: &ibv_wc,
    header: Option<&ibv_grh>,
) -> Result<ibv_ah_attr> {
    check_port(port_num)?;
    let (dlid, sl, src_path_bits) = (wc.slid, wc.sl, wc.dlid_path_bits);
    let local = ibv_ah_attr { dlid, sl, src_path_bits, port_num, ..Default::default() };
    if wc.wc_flags & IBV_WC_GRH == 0 {
        return Ok(local);
    }
    let (bytes, port) = (given(header)?.bytes, device.port()?);
    let (Grh { source, destination, .. }, _) = given(Grh::split(&bytes))?;
    let prefix: DatagramPrefix = transmute!(bytes);
    let is_v2 = port.link_layer == LinkLayer::Ethernet
        && (source.is_ipv4() || prefix.global().next_header() == libc::IPPROTO_UDP as u8);
    let to_group = std::net::IpAddr::from(destination).is_multicast();
    let own = port.gids.iter().find(|entry| {
        let is_ours =
            entry.gid == destination || to_group && entry.gid.is_ipv4() == source.is_ipv4();
        is_ours && (entry.gid_type == GidType::RoceV2) == is_v2
    });
    let own = own.ok_or_else(|| {
        refuse(
            Errno::NOENT,
            format_args!("the datagram went to {destination}, which is no GID of the port"),
        )
    })?;
    let (traffic_class, hop_limit, flow_label) = match (source.is_ipv4(), prefix.global()) {
        (true, _) => (prefix.ipv4().traffic_class(), prefix.ipv4().time_to_live(), 0),
        (false, global) => {
            (global.traffic_class(), global.hop_limit(), global.flow_label().value())
        }
    };
    let dgid = ibv_gid { raw: source.0, ..Default::default() };
    let grh =
        ibv_global_route { dgid, flow_label, sgid_index: own.index, hop_limit, traffic_class };
    Ok(ibv_ah_attr { grh, is_global: 1, ..local })
}

#[repr(C)]
pub(crate) struct Ah {
    public: Public<ibv_ah>,
    vector: WqeAv,
    _pd: Arc<Pd>,
}

impl Ah {
    pub(crate) fn new(pd: Arc<Pd>, attr: &ibv_ah_attr) -> Result<Self> {
        let mut path = path(&pd.context.device, attr)?;
        if path.gid_type == GidType::RoceV2 {
            // As Linux's `create_ib_ah`, which marks every datagram as fit for congestion notices.
            path.traffic_class |= Ipv4Header::new().with_ecn(u2::new(2)).traffic_class();
        }
        let (context, handle) = (pd.context.public(), registry::next_handle());
        let public = Public::new(ibv_ah { context, pd: pd.public(), handle });
        Ok(Self { public, vector: path.address_vector(u24::new(0), 0), _pd: pd })
    }

    /// The address segment of a request; `None` if it has no handle.
    ///
    /// # Safety
    ///
    /// The handle must be null or alive.
    #[inline(always)]
    pub(crate) unsafe fn vector(to: Datagram) -> Option<WqeAv> {
        // SAFETY: a handle starts with what the program sees of it.
        let vector = unsafe { to.ah.cast::<Self>().as_ref() }?.vector;
        Some(vector.with_qkey(to.remote_qkey).with_dqp_dct(u24::extract_u32(to.remote_qpn, 0)))
    }
}

impl Object for Ah {
    type C = ibv_ah;
    const KIND: &'static str = "AH";

    fn public(&self) -> *mut ibv_ah {
        self.public.get()
    }
}
