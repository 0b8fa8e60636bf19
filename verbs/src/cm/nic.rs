//! The devices as the connection manager holds them, and which of them an address leads to.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::{ptr, slice};

use mlx5::{Device, GidEntry, LinkLayer, Port};

use super::address::{is_this_machine, source_towards};
use crate::abi::{ibv_context, ibv_device_attr, ibv_pd};
use crate::boundary::{Errno, Result, refuse};
use crate::exports::{
    ibv_alloc_pd, ibv_free_device_list, ibv_get_device_list, ibv_open_device, ibv_query_device,
};
use crate::host::{self, Card, PerProcess};

/// A device, with the context and the protection domain that all its ids share. They stay open.
#[derive(Debug)]
pub(super) struct Nic {
    pub(super) index: usize,
    pub(super) card: &'static Card,
    pub(super) device: Device,
    pub(super) context: *mut ibv_context,
    pub(super) pd: *mut ibv_pd,
    /// How many reads and atomics a QP can serve at once, and how many it can issue.
    pub(super) most_served: u8,
    pub(super) most_issued: u8,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Nic {}
// SAFETY: as for `Send`.
unsafe impl Sync for Nic {}

/// A device, and the address on it that an id uses.
#[derive(Debug, Clone)]
pub(super) struct Place {
    pub(super) nic: &'static Nic,
    pub(super) port: Port,
    pub(super) gid: GidEntry,
}

/// The devices that can be opened.
pub(super) fn all() -> &'static [Nic] {
    static NICS: PerProcess<OnceLock<Vec<Nic>>> = PerProcess::new();
    NICS.get().get_or_init(open_all)
}

fn open_all() -> Vec<Nic> {
    let (mut nics, mut count) = (Vec::new(), 0);
    let list = ibv_get_device_list(Some(&mut count));
    if list.is_null() {
        return nics;
    }
    // SAFETY: the list has that many entries until it is freed.
    let listed = unsafe { slice::from_raw_parts(list, count as usize) };
    for (&listed, card) in listed.iter().zip(host::cards()) {
        let (Ok(device), context) = (card.open(), ibv_open_device(listed)) else { continue };
        let (pd, mut limits) = (ibv_alloc_pd(context), ibv_device_attr::default());
        if !pd.is_null() && ibv_query_device(context, Some(&mut limits)) == 0 {
            host::gone("PD");
            let [most_served, most_issued] = [limits.max_qp_rd_atom, limits.max_qp_init_rd_atom]
                .map(|most| most.try_into().unwrap_or(u8::MAX));
            nics.push(Nic {
                index: nics.len(),
                card,
                device,
                context,
                pd,
                most_served,
                most_issued,
            });
        }
    }
    // SAFETY: nothing points into the list any more.
    unsafe { ibv_free_device_list(list) };
    nics
}

impl PartialEq for Nic {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Nic {
    /// The address of its socket, if it is a model that other processes can reach.
    pub(super) fn socket(&self) -> Option<IpAddr> {
        Some((*self.device.model()?.udp_address()?.ip()).into())
    }

    /// Its place with this address, or else with its default one.
    pub(super) fn place(&'static self, ip: Option<IpAddr>) -> Result<Place> {
        let mut port = self.device.port()?;
        let all = port.gids.clone();
        let default = port.default_gid();
        port.gids.retain(|entry| Some(entry.gid.into()) == ip.map(|ip| ip.to_canonical()));
        let gid = port.default_gid().or(default).ok_or(Errno::ADDRNOTAVAIL)?;
        port.gids = all;
        Ok(Place { nic: self, port, gid })
    }
}

impl Place {
    pub(super) fn ip(&self) -> IpAddr {
        self.gid.gid.into()
    }

    pub(super) fn is_ethernet(&self) -> bool {
        self.port.link_layer == LinkLayer::Ethernet
    }

    /// Whether `address` is the name of the machine, and stands for this model.
    pub(super) fn is_known_as(&self, address: SocketAddr) -> bool {
        self.nic.card.is_model() && is_this_machine(address)
    }

    /// Whether only the kernel can say which addresses are its own: those of IPoIB are not GIDs.
    fn has_other_addresses(&self) -> bool {
        self.nic.card.is_kernels() && !self.is_ethernet()
    }
}

fn find(ip: Option<IpAddr>, suits: impl Fn(&Place) -> bool) -> Option<Place> {
    all().iter().filter_map(|nic| nic.place(ip).ok()).find(suits)
}

fn owner_of(ip: IpAddr) -> Option<Place> {
    find(Some(ip), |place| place.ip() == ip.to_canonical())
}

/// The device that a program means by one of its own addresses.
pub(super) fn with_address(address: SocketAddr) -> Result<Place> {
    let is_ours = is_this_machine(address);
    let stands_in = |place: &Place| place.nic.card.is_model() || place.has_other_addresses();
    owner_of(address.ip()).or_else(|| find(None, stands_in).filter(|_| is_ours)).ok_or_else(|| {
        let places = all().iter().filter_map(|nic| nic.place(None).ok());
        let known = places.map(|place| format!("{} has {}", place.nic.card.name, place.ip()));
        refuse(
            if is_ours { Errno::NODEV } else { Errno::ADDRNOTAVAIL },
            format_args!(
                "no device has the address {}; {}",
                address.ip(),
                Vec::from_iter(known).join(", ")
            ),
        )
    })
}

/// The device from which to reach `peer`, for a program that has chosen none.
pub(super) fn towards(peer: SocketAddr) -> Option<Place> {
    let has_cards = all().iter().any(|nic| !nic.card.is_model());
    (has_cards.then(|| source_towards(peer)).flatten().and_then(owner_of))
        .or_else(|| find(None, |place| place.nic.socket().is_some()))
        .or_else(|| find(None, |place| !place.nic.card.is_kernels()))
        .or_else(|| find(None, Place::has_other_addresses))
}
