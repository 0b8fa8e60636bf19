//! What a connection manager is told and what it reports, be it the kernel's or ours.

use std::net::SocketAddr;
use std::time::Duration;

use mlx5_prm::{CmRejectReason, CmSidrStatus, u3, u4, u5, u20, u24};

use super::endpoint::Endpoint;
use super::port::{LocalAddress, Mtu};

/// The Q_Key of every UD service that is known by a port.
pub const QKEY: u32 = 0x0123_4567;

/// How many requests wait for a listener's program. It is also the most that Linux allows.
pub(crate) const BACKLOG: usize = 1024;

/// What is behind a port. Each kind has ports of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    /// Reliable connections.
    Connections,
    /// A UD queue.
    Datagrams,
}

/// What both ends of a connection must agree on. The end that connects chooses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Way {
    pub(crate) mtu: Mtu,
    pub(crate) pkey: u16,
    pub(crate) service_level: u4,
    pub(crate) traffic_class: u8,
    /// Zero leaves it open.
    pub(crate) flow_label: u20,
    /// As a QP's context holds it.
    pub(crate) ack_timeout: u5,
    pub(crate) retries: u3,
}

/// What one end says of its queue pair.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) number: u24,
    /// How many reads and atomics it serves at once.
    pub(crate) serves: u8,
    /// How many it issues at once.
    pub(crate) issues: u8,
    /// How often the other end is to send again when this one has no receive; 7 is for ever.
    pub(crate) rnr_retries: u3,
    pub(crate) on_srq: bool,
}

/// All that our queue pair needs to be connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Terms {
    /// Its address, number and first PSN.
    pub(crate) peer: Endpoint,
    pub(crate) offer: Offer,
    pub(crate) way: Way,
    /// Our first PSN, which the peer chooses.
    pub(crate) send_psn: u24,
    /// The GID to send from, if the kernel has chosen one.
    pub(crate) gid_index: Option<u8>,
}

/// A request of ours.
#[derive(Debug, Clone)]
pub(crate) struct Call {
    pub(crate) space: Space,
    pub(crate) from: LocalAddress,
    pub(crate) to: SocketAddr,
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
pub(crate) struct Arrival {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// `None` if it asks for a UD queue.
    pub(crate) terms: Option<Terms>,
    pub(crate) data: Vec<u8>,
}

/// What happens after a request was sent or accepted. Bytes are the peer's private data.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Step {
    /// The peer accepts our request, and waits to hear that our queue is ready.
    Accepted(Terms, Vec<u8>),
    /// The peer names its UD queue.
    Found(Endpoint, Vec<u8>),
    /// The queue of the peer that we accepted is ready.
    Established,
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
