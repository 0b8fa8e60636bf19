//! What each of the two ends brings to a test.

use mlx5::{Cq, Device, Endpoint, LocalSlice, Mtu, Pd, Port, RemoteSlice};

use super::plan::Plan;
use super::route::Route;

/// What an end's queues are made from.
pub(super) struct Site<'a> {
    pub(super) device: &'a Device,
    pub(super) port: Port,
    pub(super) pd: &'a Pd,
    pub(super) cq: &'a Cq,
    pub(super) plan: &'a Plan,
    pub(super) route: &'a Route,
    pub(super) is_server: bool,
    /// The memory that the other end's messages go into, as each of the two names it.
    pub(super) target: (LocalSlice, RemoteSlice),
}

/// What the other end has said of itself.
pub(super) struct Peer {
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) listener: Option<std::net::SocketAddr>,
    pub(super) target: RemoteSlice,
    pub(super) srq: Option<u32>,
    pub(super) mtu: Mtu,
}
