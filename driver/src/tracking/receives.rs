//! Where a queue's receive CQEs go.

use std::sync::Arc;

use super::lending::Lender;
use super::tracker::Tracker;
use crate::values::Topology;

/// A receive queue, as its poller knows it.
#[derive(Debug, Clone)]
pub(crate) enum Receiver {
    /// Takes buffers that the user posts.
    Posted(Arc<Tracker>),
    /// Owns its buffers.
    Lent(Arc<Lender>),
}

/// The kinds of [`Receiver`] that the poller tells apart. A route holds the kind beside its CQ, so
/// that one comparison checks both.
pub(super) mod kind {
    pub(crate) const LIST: u64 = 0;
    pub(crate) const CYCLIC: u64 = 1;
    /// An inbox that is not striding.
    pub(crate) const INBOX: u64 = 2;
    pub(crate) const INBOX_BY_MESSAGE: u64 = 3;
    pub(crate) const INBOX_BY_PACKET: u64 = 4;
}

impl Receiver {
    pub(super) fn kind(&self) -> u64 {
        match self {
            Self::Posted(tracker) if tracker.is_list => kind::LIST,
            Self::Posted(_) => kind::CYCLIC,
            Self::Lent(lender) => match lender.geometry.topology {
                Topology::List | Topology::Cyclic | Topology::EmulatedCyclic => kind::INBOX,
                Topology::MessageBased(_) => kind::INBOX_BY_MESSAGE,
                Topology::PerPacket(_) => kind::INBOX_BY_PACKET,
            },
        }
    }
}

/// The receive side of one queue pair or DC target.
#[derive(Debug)]
pub(crate) struct RecvTarget {
    pub(crate) queue: Receiver,
    pub(crate) context: u64,
}
