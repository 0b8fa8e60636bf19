//! The transports, as values and as types, and the one table of what sets them apart.
//!
//! The rest of the driver asks [`TransportKind::properties`] and never compares transports, so a
//! new one does not compile until its row says how it behaves in each respect.

use std::fmt;

use mlx5_prm::{CmdHcaCap, Field, ServiceType, wqe};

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
    pub(crate) key: PeerKey,
    /// The field of the general page that has its longest WQE, in bytes.
    pub(crate) max_wqe: Field,
    /// Whether its context names an SRQ even if it receives nothing.
    pub(crate) names_an_srq: bool,
    /// Whether a NOP has an address vector, as UCX's has on DC.
    pub(crate) addresses_nops: bool,
    /// Whether a received message may lie in a CQE of 64 bytes, and in one of 128. It may not where
    /// it would displace what names the sender.
    pub(crate) receives_in_cqes: [bool; 2],
    /// `None` if it only sends, and nothing is acknowledged.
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

/// What only a transport with acknowledgements, RDMA and atomics has.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reliable {
    pub(crate) masked_atomics: Feature,
    pub(crate) adaptive_routing: Feature,
    pub(crate) direct_placement: Feature,
    pub(crate) message_based: Feature,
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
                key: PeerKey::Unused,
                max_wqe: CmdHcaCap::MAX_WQE_SZ_SQ,
                names_an_srq: false,
                addresses_nops: false,
                receives_in_cqes: [true, true],
                reliable: Some(Reliable {
                    masked_atomics: Feature::MaskedAtomicsRc,
                    adaptive_routing: Feature::AdaptiveRoutingRc,
                    direct_placement: Feature::DirectPlacementRc,
                    message_based: Feature::MessageBasedRc,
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
                key: PeerKey::Queue,
                max_wqe: CmdHcaCap::MAX_WQE_SZ_SQ,
                names_an_srq: false,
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
                key: PeerKey::Access,
                max_wqe: CmdHcaCap::MAX_WQE_SZ_SQ_DC,
                names_an_srq: true,
                addresses_nops: true,
                receives_in_cqes: [false, true],
                reliable: Some(Reliable {
                    masked_atomics: Feature::MaskedAtomicsDc,
                    adaptive_routing: Feature::AdaptiveRoutingDc,
                    direct_placement: Feature::DirectPlacementDc,
                    message_based: Feature::MessageBasedDc,
                    replies_in_small_cqes: Feature::ScatterToSmallCqeDc,
                    on_bonds: Feature::DcOnBonds,
                    max_reads: |caps| caps.log_max_ra_req_dc().count(),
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
    Dc
);
