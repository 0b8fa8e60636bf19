//! The function's port: its addresses, and the routes that address vectors spell.

use std::collections::BTreeMap;

use mlx5_prm::RoceAddrLayout;

use crate::wire::packet::Address;

pub(crate) struct Port {
    /// Gives the port's LID, MAC, GUID and InfiniBand GID.
    pub(crate) address: Address,
    /// The link layer is Ethernet, and so the transport RoCE.
    pub(crate) ethernet: bool,
    pub(crate) up: bool,
    /// The RoCE address table, by index.
    pub(crate) gids: BTreeMap<u16, RoceAddrLayout>,
}
