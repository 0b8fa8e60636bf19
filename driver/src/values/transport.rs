//! The transports, as values and as types, and the one table of what sets them apart.
//!
//! The rest of the driver asks [`TransportKind::properties`] and never compares transports, so a
//! new one does not compile until its row says how it behaves in each respect.

use std::fmt;

use mlx5_prm::{CmdHcaCap, Field, ServiceType, WqeAv, WqeXrcSeg, wqe};

use super::feature::Feature;

/// A transport, as a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportKind {
    /// See [`Rc`].
    Rc = 0,
    /// See [`Ud`].
    Ud = 1,
    /// See [`Dc`].
    Dc = 2,
    /// See [`Uc`].
    Uc = 3,
    /// See [`Xrc`].
    Xrc = 4,
}

/// What the driver must know of a transport.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Properties {
    name: &'static str,
    pub(crate) feature: Feature,
    pub(crate) service_type: ServiceType,
    /// How its WQEs are parsed.
    pub(crate) parser: wqe::Transport,
    pub(crate) addressing: Addressing,
    /// What a WQE has between its control segment and its operation.
    pub(crate) address_bytes: usize,
    /// Whether it has RDMA writes.
    pub(crate) writes: bool,
    pub(crate) key: PeerKey,
    /// The field of the general page that has its longest WQE, in bytes.
    pub(crate) max_wqe: Field,
    /// Whether its context names an SRQ even if it receives nothing.
    pub(crate) names_an_srq: bool,
    /// Whether only Linux is known to start such a QP, so that its transitions say all that Linux's do.
    pub(crate) follows_linux: bool,
    /// Whether a NOP has an address vector, as UCX's has on DC.
    pub(crate) addresses_nops: bool,
    /// Whether a received message may lie in a CQE of 64 bytes, and in one of 128. It may not where
    /// it would displace what names the sender.
    pub(crate) receives_in_cqes: [bool; 2],
    /// `None` if nothing is acknowledged.
    pub(crate) reliable: Option<Reliable>,
}

/// Where a transport keeps its peer's address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Addressing {
    /// In the context: it has one peer, and a PSN that the peer must know.
    Connected,
    /// In each request.
    PerRequest,
}

/// What [`Endpoint::key`](crate::Endpoint::key) is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PeerKey {
    Unused,
    /// A Q_Key of 32 bits, in the QP's context.
    Queue,
    /// The access key of a target.
    Access,
}

/// What only a transport with acknowledgements, reads and atomics has.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reliable {
    pub(crate) masked_atomics: Feature,
    pub(crate) adaptive_routing: Feature,
    /// `None` if its context cannot know which receive queues it will use. Both need that.
    pub(crate) direct_placement: Option<Feature>,
    pub(crate) message_based: Option<Feature>,
    /// What it takes to have a reply in a CQE of 64 bytes.
    pub(crate) replies_in_small_cqes: Feature,
    /// What it takes on a bond.
    pub(crate) on_bonds: Feature,
    /// How many reads and atomics a requester can have in progress.
    pub(crate) max_reads: fn(&CmdHcaCap) -> u64,
}

impl TransportKind {
    #[inline(always)]
    pub(crate) const fn properties(self) -> &'static Properties {
        match self {
            Self::Rc => &Properties {
                name: "RC",
                feature: Feature::Rc,
                service_type: ServiceType::RC,
                parser: wqe::Transport::Rc,
                addressing: Addressing::Connected,
                address_bytes: 0,
                writes: true,
                key: PeerKey::Unused,
                max_wqe: CmdHcaCap::MAX_WQE_SZ_SQ,
                names_an_srq: false,
                follows_linux: false,
                addresses_nops: false,
                receives_in_cqes: [true, true],
                reliable: Some(Reliable {
                    masked_atomics: Feature::MaskedAtomicsRc,
                    adaptive_routing: Feature::AdaptiveRoutingRc,
                    direct_placement: Some(Feature::DirectPlacementRc),
                    message_based: Some(Feature::MessageBasedRc),
                    replies_in_small_cqes: Feature::ScatterToCqe,
                    on_bonds: Feature::Rc,
                    max_reads: |caps| caps.log_max_ra_req_qp().count(),
                }),
            },
            Self::Ud => &Properties {
                name: "UD",
                feature: Feature::Ud,
                service_type: ServiceType::UD,
                parser: wqe::Transport::Ud,
                addressing: Addressing::PerRequest,
                address_bytes: WqeAv::BYTES,
                writes: false,
                key: PeerKey::Queue,
                max_wqe: CmdHcaCap::MAX_WQE_SZ_SQ,
                names_an_srq: false,
                follows_linux: true,
                addresses_nops: false,
                receives_in_cqes: [false, false],
                reliable: None,
            },
            Self::Dc => &Properties {
                name: "DC",
                feature: Feature::Dc,
                service_type: ServiceType::DCI,
                parser: wqe::Transport::Dc,
                addressing: Addressing::PerRequest,
                address_bytes: WqeAv::BYTES,
                writes: true,
                key: PeerKey::Access,
                max_wqe: CmdHcaCap::MAX_WQE_SZ_SQ_DC,
                names_an_srq: true,
                follows_linux: false,
                addresses_nops: true,
                receives_in_cqes: [false, true],
                reliable: Some(Reliable {
                    masked_atomics: Feature::MaskedAtomicsDc,
                    adaptive_routing: Feature::AdaptiveRoutingDc,
                    direct_placement: Some(Feature::DirectPlacementDc),
                    message_based: Some(Feature::MessageBasedDc),
                    replies_in_small_cqes: Feature::ScatterToSmallCqeDc,
                    on_bonds: Feature::DcOnBonds,
                    max_reads: |caps| caps.log_max_ra_req_dc().count(),
                }),
            },
            Self::Uc => &Properties {
                name: "UC",
                feature: Feature::Uc,
                service_type: ServiceType::UC,
                parser: wqe::Transport::Rc,
                addressing: Addressing::Connected,
                address_bytes: 0,
                writes: true,
                key: PeerKey::Unused,
                max_wqe: CmdHcaCap::MAX_WQE_SZ_SQ,
                names_an_srq: false,
                follows_linux: true,
                addresses_nops: false,
                receives_in_cqes: [true, true],
                reliable: None,
            },
            Self::Xrc => &Properties {
                name: "XRC",
                feature: Feature::Xrc,
                service_type: ServiceType::XRC,
                parser: wqe::Transport::Xrc,
                addressing: Addressing::Connected,
                address_bytes: WqeXrcSeg::BYTES,
                writes: true,
                key: PeerKey::Unused,
                max_wqe: CmdHcaCap::MAX_WQE_SZ_SQ,
                names_an_srq: true,
                follows_linux: true,
                addresses_nops: false,
                // A receiver would ask for that on behalf of all queues of its domain, and only
                // some of them own their buffers.
                receives_in_cqes: [false, false],
                reliable: Some(Reliable {
                    masked_atomics: Feature::MaskedAtomicsRc,
                    adaptive_routing: Feature::AdaptiveRoutingXrc,
                    direct_placement: None,
                    message_based: None,
                    replies_in_small_cqes: Feature::ScatterToCqe,
                    on_bonds: Feature::Xrc,
                    max_reads: |caps| caps.log_max_ra_req_qp().count(),
                }),
            },
        }
    }

    pub(crate) fn for_parser(self) -> wqe::Transport {
        self.properties().parser
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.properties().name)
    }
}

/// A transport, as the type that decides what a [`Qp`](crate::Qp) can do.
pub trait Transport: Sealed + fmt::Debug + Copy + Send + Sync + 'static {
    /// The same as a value.
    const KIND: TransportKind;
}

/// Not nameable outside the crate.
pub trait Sealed {}

macro_rules! transports {
    ($($(#[$doc:meta])* $name:ident),*) => {
        impl TransportKind {
            /// From the number that `kind as u8` gives.
            pub(crate) fn from_code(code: u8) -> Option<Self> {
                [$(Self::$name),*].into_iter().find(|&kind| kind as u8 == code)
            }
        }
    $(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum $name {}

        impl Sealed for $name {}

        impl Transport for $name {
            const KIND: TransportKind = TransportKind::$name;
        }
    )*};
}

transports!(
    /// Reliable connection: every operation, to one peer.
    Rc,
    /// Unreliable datagram: sends of up to one packet, each to any peer.
    Ud,
    /// Dynamically connected: reliable sends, writes, reads and atomics, each to any
    /// [`DcTarget`](crate::DcTarget).
    Dc,
    /// Unreliable connection: sends and writes of any length to one peer, which drops what does not
    /// arrive whole.
    Uc,
    /// Extended reliable connection: sends, writes, reads and atomics to one
    /// [`XrcReceiver`](crate::XrcReceiver), each for any shared receive queue of its domain.
    Xrc
);
