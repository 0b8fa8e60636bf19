//! What a connection manager is told and what it reports, be it the kernel's or ours.

use std::net::SocketAddr;
use std::time::Duration;

use mlx5_prm::{CmRejectReason, CmSidrStatus, u3, u4, u5, u20, u24};

use super::endpoint::Endpoint;
use super::port::{Gid, LocalAddress, Mtu};

/// The Q_Key of every UD service that is known by a port.
pub const QKEY: u32 = 0x0123_4567;

/// How many requests wait for a listener's program. It is also the most that Linux allows.
pub(crate) const BACKLOG: usize = 1024;

/// What is behind a port. Each kind has ports of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Space {
    /// Reliable connections.
    Connections,
    /// A UD queue.
    Datagrams,
}

/// What both ends of a connection must agree on. The end that connects chooses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Way {
    /// The longest payload of a packet.
    pub mtu: Mtu,
    /// The partition.
    pub pkey: u16,
    /// The service level.
    pub service_level: u4,
    /// The traffic class of the global header.
    pub traffic_class: u8,
    /// Zero leaves it open.
    pub flow_label: u20,
    /// As a QP's context holds it.
    pub ack_timeout: u5,
    /// How often a request is sent again.
    pub retries: u3,
}

/// What one end says of its queue pair.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// The QP's number.
    pub number: u24,
    /// How many reads and atomics it serves at once.
    pub serves: u8,
    /// How many it issues at once.
    pub issues: u8,
    /// How often the other end is to send again when this one has no receive; 7 is for ever.
    pub rnr_retries: u3,
    /// Whether it takes its receives from a shared queue.
    pub on_srq: bool,
}

/// All that our queue pair needs to be connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Terms {
    /// Its address, number and first PSN.
    pub peer: Endpoint,
    /// What the peer says of its queue pair.
    pub offer: Offer,
    /// What both ends use.
    pub way: Way,
    /// Our first PSN, which the peer chooses.
    pub send_psn: u24,
    /// The GID to send from, if the kernel has chosen one.
    pub gid_index: Option<u8>,
}

/// A request of ours.
#[derive(Debug, Clone)]
pub(crate) struct Call {
    pub(crate) space: Space,
    pub(crate) from: LocalAddress,
    pub(crate) to: SocketAddr,
    /// The address that the request says it comes from, if the program has chosen one.
    pub(crate) source: Option<SocketAddr>,
    /// The port to send it to, if `to` is only a name for that.
    pub(crate) via: Option<Gid>,
    /// The peer's on InfiniBand, if the program knows it; else 0.
    pub(crate) lid: u16,
    pub(crate) hop_limit: u8,
    pub(crate) way: Way,
    pub(crate) offer: Offer,
    /// No longer than the request holds.
    pub(crate) data: Vec<u8>,
    pub(crate) timeout: Duration,
}

/// A request of a peer's.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Arrival {
    /// The address that the peer asked for.
    pub local: SocketAddr,
    /// The address that the peer says it has.
    pub peer: SocketAddr,
    /// `None` if it asks for a UD queue.
    pub terms: Option<Terms>,
    /// Its private data, padded with zeros.
    pub data: Vec<u8>,
}

/// What happens after a request was sent or accepted. Bytes are the peer's private data.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// The peer accepts our request, and waits to hear that our queue is ready.
    Accepted(Terms, Vec<u8>),
    /// The peer names its UD queue.
    Found(Endpoint, Vec<u8>),
    /// The queue of the peer that we accepted is ready.
    Established,
    /// The peer refuses or withdraws.
    Rejected(CmRejectReason, Vec<u8>),
    /// The peer did not answer.
    Unreachable,
    /// The peer asks to disconnect, or our own asking is over.
    Disconnected,
}

impl Step {
    /// A UD service's refusal, in the words of a connection's.
    pub(crate) fn not_found(status: CmSidrStatus, data: Vec<u8>) -> Self {
        let reason = match status {
            CmSidrStatus::UNSUPPORTED => CmRejectReason::INVALID_SERVICE_ID,
            CmSidrStatus::REJECT => CmRejectReason::CONSUMER,
            CmSidrStatus::NO_QP => CmRejectReason::NO_QP,
            _ => CmRejectReason::UNSUPPORTED,
        };
        Self::Rejected(reason, data)
    }
}
