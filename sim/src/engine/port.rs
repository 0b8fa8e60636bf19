//! The function's port: its addresses, and the routes that address vectors spell.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use mlx5_prm::{Ads, Ipv4Header, Pkey, PortState, RoceAddrLayout, RoceVersion, WqeAv, u6};

use crate::wire::packet::{Address, DEFAULT_PKEY, GROUP_LIDS, Global, Route, gid_of, is_group};

pub(crate) struct Port {
    /// Gives the port's LID, MAC, GUID and InfiniBand GID.
    pub(crate) address: Address,
    /// The link layer is Ethernet, and so the transport RoCE.
    pub(crate) ethernet: bool,
    pub(crate) up: bool,
    /// On InfiniBand, a subnet manager has made it active and answers its queries.
    pub(crate) managed: bool,
    /// On InfiniBand, the GUIDs of the GID table from index 1 on. Zero is an empty entry.
    pub(crate) alias_guids: Vec<u64>,
    /// The RoCE address table, by index.
    pub(crate) gids: BTreeMap<u16, RoceAddrLayout>,
    /// Frames from other functions do not get to it, as its driver has not claimed its MAC.
    pub(crate) unclaimed: bool,
    /// The P_Key table, up to its last entry in use.
    pub(crate) pkeys: Vec<u16>,
    /// The service levels that have adaptive routing, if it goes by service level.
    pub(crate) adaptive_levels: Option<u16>,
}

impl Port {
    pub(super) fn new(address: Address) -> Self {
        Self {
            address,
            ethernet: false,
            up: true,
            managed: true,
            alias_guids: Vec::new(),
            gids: BTreeMap::new(),
            unclaimed: false,
            pkeys: vec![DEFAULT_PKEY],
            adaptive_levels: None,
        }
    }

    pub(crate) fn state(&self) -> PortState {
        match (self.up, self.managed) {
            (false, _) => PortState::DOWN,
            (true, false) => PortState::INIT,
            (true, true) => PortState::ACTIVE,
        }
    }

    /// The GID table of an InfiniBand port, up to its last entry in use.
    pub(crate) fn infiniband_gids(&self) -> impl Iterator<Item = Option<Ipv6Addr>> {
        let guids = std::iter::once(self.address.guid()).chain(self.alias_guids.iter().copied());
        guids.map(|guid| (guid != 0).then(|| gid_of(guid)))
    }

    /// Ethernet has no partitions.
    pub(super) fn pkey(&self, index: u16) -> u16 {
        if self.ethernet {
            DEFAULT_PKEY
        } else {
            self.pkeys.get(usize::from(index)).copied().unwrap_or(0)
        }
    }

    /// Whether a queue with this index takes a packet: they must share a partition, and one of them
    /// must be a full member.
    pub(super) fn shares_partition(&self, index: u16, route: &Route) -> bool {
        let [ours, theirs] = [self.pkey(index), route.pkey].map(|key| Pkey::new().with_pkey(key));
        let is_valid = ours.partition().value() != 0;
        is_valid
            && ours.partition() == theirs.partition()
            && (ours.is_full_member() || theirs.is_full_member())
    }

    /// The route of a connected QP.
    pub(super) fn path(&self, path: &Ads) -> Route {
        let vector = WqeAv::new()
            .with_fl(path.fl())
            .with_sl(path.sl())
            .with_rlid(path.rlid())
            .with_rmac(path.rmac())
            .with_grh(path.grh())
            .with_rgid(path.rgid_rip())
            .with_src_addr_index(path.src_addr_index())
            .with_tclass(path.tclass())
            .with_hop_limit(path.hop_limit())
            .with_flow_label(path.flow_label());
        with_dscp(self.route(&vector, path.pkey_index()), path.dscp())
    }

    /// The route of an address vector. It leads nowhere if the source GID is not in the table.
    pub(super) fn route(&self, vector: &WqeAv, pkey_index: u16) -> Route {
        // The lowest bit of a MAC's first byte marks a group.
        let spreads = match self.ethernet {
            true => vector.rmac()[0] % 2 == 1,
            false => GROUP_LIDS.contains(&vector.rlid()),
        };
        let route = |to, global: Option<Global>| Route {
            from: self.address,
            to: match global {
                Some(global) if spreads && is_group(global.destination) => Address::GROUPS,
                _ => to,
            },
            service_level: vector.sl().value(),
            pkey: self.pkey(pkey_index),
            global,
        };
        let global = |source, over_udp| Global {
            source,
            destination: vector.rgid().into(),
            traffic_class: vector.tclass(),
            hop_limit: vector.hop_limit(),
            flow_label: vector.flow_label().value(),
            over_udp,
        };
        if vector.fl() {
            return route(self.address, None);
        }
        if !self.ethernet {
            let to = self.address.neighbour(vector.rlid());
            if !vector.grh() {
                return route(to, None);
            }
            return match self.infiniband_gids().nth(vector.src_addr_index().into()).flatten() {
                Some(source) => route(to, Some(global(source, false))),
                None => route(Address::NOWHERE, None),
            };
        }
        match self.gids.get(&vector.src_addr_index().into()) {
            Some(source) => {
                let global = global(
                    source.source_l3_address().into(),
                    source.roce_version() == RoceVersion::V2,
                );
                route(Address::from_mac(vector.rmac()), Some(global))
            }
            None => route(Address::NOWHERE, None),
        }
    }

    /// The global header of a packet from a socket, which carries only IPv4 addresses. The sender
    /// is taken to spell its GID as this port does.
    pub(crate) fn global_from(&self, sender: Address) -> Option<Global> {
        let destination: Ipv6Addr =
            self.gids.values().next().filter(|_| self.ethernet)?.source_l3_address().into();
        let source = if destination.to_ipv4_mapped().is_some() {
            sender.0.to_ipv6_mapped()
        } else {
            sender.gid()
        };
        Some(Global {
            source,
            destination,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
            over_udp: true,
        })
    }

    /// Whether a packet that reached the port is meant for it.
    pub(super) fn accepts(&self, route: &Route) -> bool {
        self.up
            && (!self.unclaimed || route.from == self.address)
            && route.global.is_none_or(|global| self.has_gid(global.destination))
    }

    pub(crate) fn has_gid(&self, gid: Ipv6Addr) -> bool {
        match self.ethernet {
            true => self.gids.values().any(|entry| *entry.source_l3_address_ref() == gid.octets()),
            false => self.infiniband_gids().any(|entry| entry == Some(gid)),
        }
    }
}

/// Under RoCE v2, a context's `dscp` decides that part of the traffic class. UCX sets nothing else.
pub(super) fn with_dscp(mut route: Route, dscp: u6) -> Route {
    if let Some(global) = route.global.as_mut().filter(|global| global.over_udp) {
        let header = Ipv4Header::new().with_traffic_class(global.traffic_class);
        global.traffic_class = header.with_dscp(dscp).traffic_class();
    }
    route
}
