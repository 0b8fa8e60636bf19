//! The messages of the connection manager, and the ports that they travel between.

use std::net::{IpAddr, SocketAddr};

use mlx5_prm::{
    CmDrep, CmDreq, CmIpAddress, CmIpHeader, CmMra, CmPortSpace, CmRej, CmRep, CmReq, CmRtu,
    CmServiceId, CmSidrRep, CmSidrReq, Mad, MadAttribute, MadClass, MadMethod, u4,
};
use zerocopy::FromBytes;

use crate::values::Gid;
use crate::values::cm::Space;

const BASE_VERSION: u8 = 1;
const CLASS_VERSION: u8 = 2;

/// The port that a message came from or goes to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Route {
    /// 0 on Ethernet.
    pub(super) lid: u16,
    /// Zeros if the packet had no global header.
    pub(super) gid: Gid,
}

/// What is the same in all routes to one port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Station {
    Lid(u16),
    Ip(Gid),
}

impl Route {
    pub(super) fn station(self) -> Station {
        if self.lid == 0 { Station::Ip(self.gid) } else { Station::Lid(self.lid) }
    }
}

macro_rules! messages {
    ($($name:ident($layout:ident) = $attribute:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(super) enum Message {
            $($name($layout),)*
        }

        impl Message {
            fn of(mad: &Mad) -> Option<Self> {
                match mad.attr_id() {
                    $(MadAttribute::$attribute => Some(Self::$name($layout::from_array(mad.data()))),)*
                    _ => None,
                }
            }

            fn fill(self, mad: Mad) -> Mad {
                match self {
                    $(Self::$name(body) => {
                        mad.with_attr_id(MadAttribute::$attribute).with_data(body.to_array())
                    })*
                }
            }
        }
    };
}

messages! {
    Req(CmReq) = CM_REQ,
    Mra(CmMra) = CM_MRA,
    Rej(CmRej) = CM_REJ,
    Rep(CmRep) = CM_REP,
    Rtu(CmRtu) = CM_RTU,
    Dreq(CmDreq) = CM_DREQ,
    Drep(CmDrep) = CM_DREP,
    SidrReq(CmSidrReq) = CM_SIDR_REQ,
    SidrRep(CmSidrRep) = CM_SIDR_REP,
}

impl Message {
    /// The transaction and the message in a datagram, unless it is anything else.
    pub(super) fn parse(datagram: &[u8]) -> Option<(u64, Self)> {
        let mad = Mad::ref_from_bytes(datagram).ok()?;
        let header = (mad.base_version(), mad.mgmt_class(), mad.class_version(), mad.method());
        let is_ours =
            header == (BASE_VERSION, MadClass::CONNECTION, CLASS_VERSION, MadMethod::SEND);
        Some((mad.tid(), Self::of(mad).filter(|_| is_ours && !mad.response())?))
    }

    pub(super) fn in_transaction(self, transaction: u64) -> Mad {
        let header = Mad::new()
            .with_base_version(BASE_VERSION)
            .with_mgmt_class(MadClass::CONNECTION)
            .with_class_version(CLASS_VERSION)
            .with_method(MadMethod::SEND);
        self.fill(header.with_tid(transaction))
    }
}

/// Private data as a message holds it. The API has refused any that is longer.
pub(super) fn padded<const N: usize>(data: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| data.get(at).copied().unwrap_or(0))
}

pub(super) fn service_id(space: Space, port: u16) -> CmServiceId {
    CmServiceId::new().with_port(port).with_port_space(match space {
        Space::Connections => CmPortSpace::TCP,
        Space::Datagrams => CmPortSpace::UDP,
    })
}

/// Both addresses are of one family.
pub(super) fn ip_header(from: SocketAddr, to: IpAddr) -> CmIpHeader {
    let address = |ip| match ip {
        IpAddr::V4(ip) => CmIpAddress::new().with_ipv4(ip.octets()),
        IpAddr::V6(ip) => CmIpAddress::new().with_ipv6(ip.octets()),
    };
    CmIpHeader::new()
        .with_ip_version(u4::new(if to.is_ipv4() { 4 } else { 6 }))
        .with_source_port(from.port())
        .with_source(address(from.ip()))
        .with_destination(address(to))
}

/// The sender's address, and the one that it asks for.
pub(super) fn addresses(header: &CmIpHeader) -> Option<(SocketAddr, IpAddr)> {
    let address = |address: &CmIpAddress| match (header.version(), header.ip_version().value()) {
        (0, 4) => Some(IpAddr::from(address.ipv4())),
        (0, 6) => Some(IpAddr::from(address.ipv6())),
        _ => None,
    };
    Some(((address(header.source())?, header.source_port()).into(), address(header.destination())?))
}
