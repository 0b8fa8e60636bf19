//! What a queue pair's options come to on its device, at its site.

use std::hash::{BuildHasher, RandomState};

use mlx5_prm::{GlobalIdentifier, Ipv4Header, ServiceType, u2, u4, u6, u20, u24};

use super::flush::Landing;
use super::handshake::ConnectOptions;
use super::options::Options;
use crate::device::{CounterSet, Device, FirmwareObject, Pd, Uses};
use crate::values::{
    Access, Addressing, DEFAULT_QKEY, Endpoint, Error, Gid, GidType, LocalAddress, Path, PeerKey,
    Placement, Resolved, Result, TransportKind, is_among, pkey_index,
};

/// UCX's default on RoCE v2: DSCP 26, which sites usually make lossless, and able to carry ECN.
const DEFAULT_TRAFFIC_CLASS: u8 =
    Ipv4Header::new().with_dscp(u6::new(26)).traffic_class() | ECN_CAPABLE;
/// In a traffic class: switches may mark the packet instead of dropping it.
const ECN_CAPABLE: u8 = Ipv4Header::new().with_ecn(u2::new(2)).traffic_class();
/// The golden section of the PSNs. Stepping by it stays far from all recent starts.
const PSN_STEP: u24 = u24::new(0x9e_3779);

/// What a queue pair or DC target was created with.
#[derive(Debug)]
pub(super) struct Setup {
    pub(super) options: Options,
    pub(super) local: LocalAddress,
    pub(super) placement: Resolved,
    pub(super) endpoint: Endpoint,
    pub(super) has_recv_queue: bool,
    /// For a DC initiator.
    pub(super) landing: Option<Landing>,
    /// For UD: its attachments to multicast groups.
    pub(super) groups: Vec<(Gid, FirmwareObject)>,
    pub(super) service_level: u8,
    pub(super) traffic_class: u8,
    pub(super) pkey_index: u16,
    /// The entry at that index.
    pub(super) pkey: u16,
    pub(super) counter_set: u8,
    /// How many ports the bond has, and over how many QPs are spread; either may be 0.
    pub(super) bond_ports: u8,
    pub(super) affinity_ports: u8,
    /// What a peer may do.
    pub(super) granted: Access,
    /// How many reads to have in progress, if the peer's endpoint is not to decide.
    pub(super) reads_issued: Option<u8>,
    /// The most that the peer's endpoint can raise that to.
    pub(super) most_reads: u8,
    /// Whether the partition is another than the queue pair was initialized in.
    pub(super) names_partition: bool,
    /// Of a connection that has settings of its own: what was there before it, and is after it.
    pub(super) built: Option<Box<Setup>>,
}

impl Setup {
    /// Checks the options. The endpoint lacks only its number.
    pub(super) fn new(pd: &Pd, options: &Options, transport: TransportKind) -> Result<Self> {
        Self::on(pd.device(), options, transport)
    }

    fn on(device: &Device, options: &Options, transport: TransportKind) -> Result<Self> {
        let (caps, properties) = (device.caps(), transport.properties());
        options.check(caps, transport)?;
        let mut placement = Resolved::new(caps, transport, options.placement)?;
        let (local, site) = device.local_address(options.gid_index)?;
        let mut service_level = options.service_level.unwrap_or(0);
        if let Some(reliable) = properties.reliable {
            if site.bond_ports > 0 {
                caps.require(reliable.on_bonds)?;
            }
            if let Some(adaptive) = site.adaptive_levels {
                let policy = options.placement.unwrap_or_default();
                service_level = policy.service_level(options.service_level, adaptive)?;
                // That forcing keeps the order on such a level has never been shown.
                placement.may_reorder |= is_among(adaptive, service_level);
            }
        }
        let endpoint = Endpoint {
            mtu: options.mtu.map_or(local.mtu, |mtu| mtu.min(local.mtu)),
            psn: match properties.addressing {
                Addressing::Connected => {
                    options.psn.unwrap_or_else(|| u24::extract_u64(random(), 0).value())
                }
                Addressing::PerRequest => 0,
            },
            key: match properties.key {
                PeerKey::Unused => 0,
                PeerKey::Queue => options.key.unwrap_or(DEFAULT_QKEY),
                PeerKey::Access => options.key.unwrap_or_else(random),
            },
            read_depth: options.responder_depth(caps),
            placement: match placement.may_reorder {
                true => placement.level.max(Placement::ReadsAndWrites),
                false => Placement::InOrder,
            },
            relaxed_only: properties.reliable.is_some()
                && caps.general().mkc_order_write_after_write_ro_only(),
            ..Endpoint::at(&local, transport, 0)
        };
        let pkey_index = pkey_index(&site.pkeys, options.pkey)?;
        Ok(Self {
            options: *options,
            local,
            placement,
            endpoint,
            has_recv_queue: false,
            landing: None,
            groups: Vec::new(),
            service_level,
            traffic_class: options.traffic_class.unwrap_or(match local.gid_type {
                GidType::RoceV2 => site.traffic_class.unwrap_or(DEFAULT_TRAFFIC_CLASS),
                GidType::RoceV1 | GidType::InfiniBand => 0,
            }),
            pkey_index,
            pkey: site.pkeys[usize::from(pkey_index)],
            counter_set: device.counter_set()?,
            bond_ports: site.bond_ports,
            affinity_ports: site.affinity_ports,
            granted: Access::REMOTE,
            reads_issued: None,
            most_reads: endpoint.read_depth,
            names_partition: false,
            built: None,
        })
    }

    /// What a queue pair comes to in a connection with these settings, unless they are none.
    ///
    /// The peer may have been told the endpoint already. So what the settings do not name stays as
    /// it is, even if the port's defaults have changed since.
    pub(super) fn agreed(&self, device: &Device, given: &ConnectOptions) -> Result<Option<Self>> {
        if *given == ConnectOptions::new() {
            return Ok(None);
        }
        let options = given.over(&self.options)?;
        let pinned = Options {
            psn: given.psn.or(Some(self.endpoint.psn)),
            mtu: given.mtu.or(Some(self.endpoint.mtu)),
            gid_index: given.gid_index.or(Some(self.local.gid_index)),
            service_level: given.service_level.or(Some(self.service_level)),
            ..options
        };
        let new = Self::on(device, &pinned, self.endpoint.transport)?;
        let keeps_class = given.traffic_class.is_none() && given.gid_index.is_none();
        Ok(Some(Self {
            options,
            endpoint: Endpoint { number: self.endpoint.number, ..new.endpoint },
            has_recv_queue: self.has_recv_queue,
            traffic_class: if keeps_class { self.traffic_class } else { new.traffic_class },
            pkey_index: if given.pkey.is_none() { self.pkey_index } else { new.pkey_index },
            pkey: if given.pkey.is_none() { self.pkey } else { new.pkey },
            granted: given.granted() & self.granted,
            reads_issued: given.reads_issued,
            most_reads: self.most_reads,
            names_partition: given.pkey.is_some() && new.pkey_index != self.pkey_index,
            ..new
        }))
    }

    /// Forgets the last connection's settings, and keeps its packets from passing for the next one's.
    pub(super) fn renew(&mut self) {
        let psn = u24::new(self.endpoint.psn).wrapping_add(PSN_STEP).value();
        if let Some(built) = self.built.take() {
            *self = *built;
        }
        self.endpoint.psn = psn;
    }

    /// Has it count in `set`, if there is one.
    pub(super) fn count_in(&mut self, uses: &mut Uses<'_>, set: Option<&CounterSet>) -> Result<()> {
        let Some(set) = set else { return Ok(()) };
        if set.device() != uses.device() {
            return Err(Error::invalid("the counters and the PD belong to different devices"));
        }
        self.counter_set = uses.name(set);
        Ok(())
    }

    pub(super) fn service_type(&self) -> ServiceType {
        let usual = self.endpoint.transport.properties().service_type;
        if self.options.management { ServiceType::QP1 } else { usual }
    }

    /// Checks `peer`, and finds the way to it.
    pub(super) fn path_to(&self, device: &Device, peer: &Endpoint) -> Result<Path> {
        let Self { options, local, endpoint, .. } = self;
        peer.check_for(endpoint.transport)?;
        let has_gid = peer.gid != Gid::default();
        let group_mac = peer.is_group().then(|| peer.group_mac(local)).transpose()?;
        let global = match local.gid_type {
            _ if group_mac.is_some() => Ok(true),
            GidType::InfiniBand if peer.lid == 0 => {
                Err("the port is InfiniBand, and the peer has no LID")
            }
            GidType::InfiniBand => {
                let subnet = |gid: Gid| GlobalIdentifier::from_array(gid.0).subnet_prefix();
                let other_subnet = subnet(peer.gid) != subnet(local.gid);
                Ok(has_gid && (other_subnet || local.grh_required || options.gid_index.is_some()))
            }
            GidType::RoceV1 | GidType::RoceV2 if has_gid => Ok(true),
            GidType::RoceV1 | GidType::RoceV2 => {
                Err("the port is Ethernet, and the peer has no GID")
            }
        }
        .map_err(|why| Error::Address(why.into()))?;
        // Linux's `create_ib_ah` sets the bit in every address vector, and in no connection's path.
        let ecn = match endpoint.transport.properties().addressing {
            Addressing::PerRequest if local.gid_type == GidType::RoceV2 => ECN_CAPABLE,
            Addressing::PerRequest | Addressing::Connected => 0,
        };
        // Spreads connections over the network's paths, and gives both ends the same label.
        let spread = u64::from(endpoint.number) * u64::from(peer.number);
        let spread = u20::extract_u64(spread ^ spread >> 20 ^ spread >> 40, 0);
        Ok(Path {
            lid: peer.lid,
            mac: group_mac.map_or_else(|| device.resolve_mac(local, peer.gid, peer.mac), Ok)?,
            service_level: u4::new(self.service_level),
            gid: global.then_some(peer.gid),
            gid_index: local.gid_index,
            traffic_class: self.traffic_class | ecn,
            hop_limit: options.hop_limit,
            flow_label: options.flow_label.map_or(spread, u20::new),
            ..Path::new(local.gid_type)
        })
    }
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}
