//! The subnet administrator, which InfiniBand ports ask for paths and for multicast groups.
//!
//! It answers what IPoIB and the kernel's connection manager ask, each in one datagram. Whatever
//! else it is asked gets the status that says so.

mod groups;
mod paths;

use std::net::Ipv6Addr;

use mlx5_prm::{Layout, Mad, MadClass, MadMethod, MadStatus, Pkey, PortState, u5, u6};
use zerocopy::{FromBytes, IntoBytes};

use self::groups::Groups;
use crate::engine::Port;
use crate::wire::headers::{ClassPortInfo, SaData, SaStatus, Selector, SubnetAttribute};
use crate::wire::packet::{DEFAULT_PKEY, MANAGER_LID, Packet, Route, Service};

/// The QP and the Q_Key of every port's general services.
const GENERAL_SERVICES: (u32, Service) = (1, Service::Datagram { qkey: 0x8001_0000 });
/// The versions of the MAD format and of this class.
const VERSIONS: (u8, u8) = (1, 2);
/// The code for 100 Gb/s, the rate of every link.
const RATE: u6 = u6::new(16);
/// About a second, as the ports' `subnet_timeout` is.
const LIFETIME: u6 = u6::new(18);

type Answer<T> = Result<T, SaStatus>;

/// The active ports, as one of them sees them.
struct Subnet<'a> {
    ports: Vec<&'a Port>,
    asker: &'a Port,
}

impl Subnet<'_> {
    fn port_with_gid(&self, gid: [u8; 16]) -> Option<&Port> {
        self.ports.iter().copied().find(|port| port.has_gid(Ipv6Addr::from(gid)))
    }
}

/// The port's best P_Key in the partition of `pkey`.
fn membership(port: &Port, pkey: u16) -> Option<Pkey> {
    let partition = Pkey::new().with_pkey(pkey).partition();
    (port.pkeys.iter().map(|&entry| Pkey::new().with_pkey(entry)))
        .filter(|entry| entry.partition() == partition && partition.value() != 0)
        .max_by_key(Pkey::is_full_member)
}

/// What a request asks of an MTU, a rate or a lifetime.
#[derive(Clone, Copy)]
struct Demand(Selector, u6);

impl Demand {
    /// Each part comes with whether the request means it. A value alone is meant exactly.
    fn new(selector: (bool, Selector), value: (bool, u6)) -> Self {
        match (selector, value) {
            (_, (false, value)) => Self(Selector::BEST, value),
            ((false, _), (_, value)) => Self(Selector::EXACTLY, value),
            ((_, selector), (_, value)) => Self(selector, value),
        }
    }

    /// The codes of rates are not in order of speed, and the administrator does not compare them.
    fn of_rate(self) -> Answer<Self> {
        let plain = [Selector::EXACTLY, Selector::BEST].contains(&self.0);
        plain.then_some(self).ok_or(SaStatus::INVALID_REQUEST)
    }

    fn is_met_by(self, value: u6) -> bool {
        match self.0 {
            Selector::GREATER => value > self.1,
            Selector::LESS => value < self.1,
            Selector::EXACTLY => value == self.1,
            _ => true,
        }
    }

    /// The largest code up to `most` that meets it.
    fn largest(self, most: u6) -> Option<u6> {
        (1..=most.value()).rev().map(u6::new).find(|&value| self.is_met_by(value))
    }
}

pub(super) fn is_addressed(packet: &Packet) -> bool {
    packet.route.to.lid() == MANAGER_LID
        && packet.route.to == packet.route.from.neighbour(MANAGER_LID)
}

#[derive(Default)]
pub(super) struct Administrator {
    groups: Groups,
}

impl Administrator {
    /// What is no request of an active port in the default partition gets no answer.
    pub(super) fn answer<'a>(
        &mut self,
        ports: impl Iterator<Item = &'a Port>,
        packet: &Packet,
    ) -> Option<Packet> {
        let ports = Vec::from_iter(
            ports.filter(|port| !port.ethernet && port.state() == PortState::ACTIVE),
        );
        let asker = *ports.iter().find(|port| port.address == packet.route.from)?;
        let request = Mad::read_from_bytes(&packet.payload).ok()?;
        let partition = |pkey| Pkey::new().with_pkey(pkey).partition();
        let is_request = (packet.destination_qp, packet.service) == GENERAL_SERVICES
            && partition(packet.route.pkey) == partition(DEFAULT_PKEY)
            && request.mgmt_class() == MadClass::ADMINISTRATION
            && !request.response();
        if !is_request {
            return None;
        }

        let mut data = SaData::from_array(request.data());
        let status = match self.serve(&Subnet { ports, asker }, &request, &mut data) {
            Ok(()) => MadStatus::OK,
            Err(status) => MadStatus::from_raw(status.raw()),
        };
        let method = Some(request.method()).filter(|&method| method != MadMethod::SET);
        let response = (request.with_response(true).with_method(method.unwrap_or(MadMethod::GET)))
            .with_status(status)
            .with_data(data.with_sm_key(0).to_array());
        Some(Packet {
            route: Route { pkey: DEFAULT_PKEY, ..packet.route.reversed() },
            source_qp: packet.destination_qp,
            destination_qp: packet.source_qp,
            payload: response.as_bytes().to_vec(),
            ..packet.clone()
        })
    }

    /// Replaces the request's record with the answer's.
    fn serve(&mut self, subnet: &Subnet<'_>, request: &Mad, data: &mut SaData) -> Answer<()> {
        use {MadMethod as Method, SubnetAttribute as Attribute};
        if (request.base_version(), request.class_version()) != VERSIONS {
            return Err(SaStatus::BAD_VERSION);
        }
        let (of_path, of_member) = (data.path_components(), data.member_components());
        self.groups.forget_absent(subnet);
        match (request.method(), Attribute::from_raw(request.attr_id().raw())) {
            (Method::GET, Attribute::CLASS_PORT_INFO) => replace(data, |_| Ok(class_port_info())),
            (Method::GET, Attribute::PATH_RECORD) => {
                replace(data, |given| paths::find(subnet, of_path, &given))
            }
            (Method::SET, Attribute::MEMBER_RECORD) => {
                replace(data, |given| self.groups.join(subnet, of_member, &given))
            }
            (Method::DELETE, Attribute::MEMBER_RECORD) => {
                replace(data, |given| self.groups.leave(subnet, of_member, &given))
            }
            (Method::GET | Method::SET | Method::DELETE, _) => Err(SaStatus::UNSUPPORTED_ATTRIBUTE),
            _ => Err(SaStatus::UNSUPPORTED_METHOD),
        }
    }
}

fn replace<R: Layout>(data: &mut SaData, handler: impl FnOnce(R) -> Answer<R>) -> Answer<()> {
    let room = data.record_mut();
    let answer = handler(R::read_from_prefix(room).expect("a record fits a MAD").0)?;
    room.fill(0);
    room[..size_of::<R>()].copy_from_slice(answer.as_bytes());
    Ok(())
}

fn class_port_info() -> ClassPortInfo {
    (ClassPortInfo::new().with_base_version(VERSIONS.0).with_class_version(VERSIONS.1))
        .with_send_only_full_members(true)
        .with_response_time(u5::new(LIFETIME.value()))
}
