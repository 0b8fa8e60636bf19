//! The transports, as values and as types.

use std::fmt;

use mlx5_prm::{ServiceType, wqe};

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

impl TransportKind {
    pub(crate) fn for_parser(self) -> wqe::Transport {
        match self {
            Self::Rc => wqe::Transport::Rc,
            Self::Ud => wqe::Transport::Ud,
            Self::Dc => wqe::Transport::Dc,
        }
    }

    pub(crate) fn service_type(self) -> ServiceType {
        match self {
            Self::Rc => ServiceType::RC,
            Self::Ud => ServiceType::UD,
            Self::Dc => ServiceType::DCI,
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rc => "RC",
            Self::Ud => "UD",
            Self::Dc => "DC",
        })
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
    ($($(#[$doc:meta])* $name:ident),*) => {$(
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
