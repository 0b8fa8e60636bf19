//! The seam between the API of the connection manager and the two that can do its work.
//!
//! It has the shape of librdmacm without a QP: the caller moves its queue pair from state to state.
//! No call waits for a peer. Private data has been held against what its message has room for.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use crate::values::Result;
use crate::values::cm::{Arrival, Call, Offer, Space, Step};

/// A device's connection manager.
pub(crate) trait Manager {
    fn listen(&self, space: Space, address: SocketAddr) -> Result<Box<dyn Listening>>;

    /// Starts to ask.
    fn call(&self, call: Call) -> Result<Box<dyn Exchange>>;
}

/// A port that is listened on. Its descriptor is readable while there may be something to take.
pub(crate) trait Listening: AsFd + Debug + Send + Sync {
    /// With the port that was chosen, if 0 was asked for.
    fn address(&self) -> SocketAddr;

    fn take(&mut self) -> Result<Option<(Box<dyn Exchange>, Arrival)>>;
}

/// One request, and the connection that comes of it. Its descriptor is readable while there may be
/// something to take. Dropping it tells the peer that it is over, in whatever state it is.
pub(crate) trait Exchange: AsFd + Debug + Send + Sync {
    /// Our end's address. That of a request of ours is known once it has been answered.
    fn address(&self) -> SocketAddr;

    fn take(&mut self) -> Result<Option<Step>>;

    /// Answers an [`Arrival`]. It fails if the peer has withdrawn.
    fn accept(&mut self, offer: Offer, data: &[u8]) -> Result<()>;

    /// Answers an [`Arrival`], unless the peer has withdrawn.
    fn reject(&mut self, data: &[u8]);

    /// Answers [`Step::Accepted`]. It fails if the peer has withdrawn.
    fn establish(&mut self) -> Result<()>;

    /// Asks to end an established connection, or answers [`Step::Disconnected`]. In any other
    /// state it does nothing.
    fn disconnect(&mut self);
}
