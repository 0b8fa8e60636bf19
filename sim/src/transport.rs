//! What each kind of QP is and may do. Nothing else in the model looks at a service type.

use mlx5_prm::{CmdHcaCap, ServiceType, wqe};

/// The reliable transports, each of which has capabilities of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reliable {
    Rc,
    Dc,
    Xrc,
}

impl Reliable {
    /// For a capability that is stated once for QPs with a fixed peer, and once for DC.
    pub(crate) fn pick<T>(self, rc: T, dc: T) -> T {
        match self {
            Self::Rc | Self::Xrc => rc,
            Self::Dc => dc,
        }
    }
}

/// How a QP's requests find their peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// Over the one connection that its context describes.
    Connected,
    /// Over such a connection, to the shared receive queue that each WQE names.
    Extended,
    /// To the peer that its context describes, which acknowledges nothing.
    Unacknowledged,
    /// Over a connection that is made to the target that each WQE names.
    Dynamic,
    /// As single packets that nobody acknowledges.
    Datagrams,
    /// It has no requests that leave the function.
    Local,
    /// Its WQEs hold Ethernet frames, and complete unread.
    Frames,
}

/// What arrives at a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrivals {
    /// Requests of every kind, from its connection.
    Requests,
    /// The same, each for a shared receive queue of its XRC domain.
    DomainRequests,
    /// Sends and writes from its peer, which are dropped unless they come whole.
    Messages,
    Datagrams,
    /// Nothing, though it may have a receive queue.
    Nothing,
    /// It has no receive queue.
    Impossible,
}

/// Who may create a QP.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Creator {
    /// Any context, if the card has a capability. The text is the refusal if it has not.
    Anyone(fn(&CmdHcaCap) -> bool, &'static str),
    Driver,
    /// The firmware, as part of another object.
    Firmware,
}

/// The part that a QP plays for the function as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Ordinary,
    /// Its packets go nowhere, as there is no subnet manager.
    SubnetManagement,
    /// Peers know it as QP 1.
    GeneralServices,
    /// It has no protection domain, and changes the keys of all.
    Registration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Transport {
    pub(crate) delivery: Delivery,
    pub(crate) arrivals: Arrivals,
    pub(crate) creator: Creator,
    pub(crate) role: Role,
    /// The segments that its WQEs have.
    pub(crate) wqe: wqe::Transport,
    /// It may receive into a striding queue.
    pub(crate) strides: bool,
}

impl Transport {
    /// `None` for a service type that the model does not have.
    #[rustfmt::skip]
    pub(crate) fn of(service: ServiceType) -> Option<Self> {
        use wqe::Transport as Wqe;
        use {Arrivals as A, Creator::*, Delivery as D, Role::*};

        let rc = Anyone(|caps| caps.rc(), "an RC QP needs `rc`");
        let ud = Anyone(|caps| caps.ud(), "a UD QP needs `ud`");
        let dc = Anyone(|caps| caps.dct(), "a DC initiator needs `dct`");
        let uc = Anyone(|caps| caps.uc(), "a UC QP needs `uc`");
        let xrc = Anyone(|caps| caps.xrc(), "an XRC QP needs `xrc`");
        let (delivery, arrivals, creator, role, wqe, strides) = match service {
            ServiceType::RC           => (D::Connected,      A::Requests,       rc,       Ordinary,         Wqe::Rc,       true),
            ServiceType::XRC          => (D::Extended,       A::DomainRequests, xrc,      Ordinary,         Wqe::Xrc,      false),
            ServiceType::UC           => (D::Unacknowledged, A::Messages,       uc,       Ordinary,         Wqe::Rc,       false),
            ServiceType::DCI          => (D::Dynamic,        A::Impossible,     dc,       Ordinary,         Wqe::Dc,       false),
            ServiceType::UD           => (D::Datagrams,      A::Datagrams,      ud,       Ordinary,         Wqe::Ud,       false),
            ServiceType::QP0          => (D::Datagrams,      A::Nothing,        Driver,   SubnetManagement, Wqe::Ud,       false),
            ServiceType::QP1          => (D::Datagrams,      A::Datagrams,      Driver,   GeneralServices,  Wqe::Ud,       false),
            ServiceType::REG_UMR      => (D::Local,          A::Nothing,        Driver,   Registration,     Wqe::Rc,       false),
            ServiceType::RAW_DATAGRAM => (D::Frames,         A::Impossible,     Firmware, Ordinary,         Wqe::Ethernet, false),
            _ => return None,
        };
        Some(Self { delivery, arrivals, creator, role, wqe, strides })
    }

    /// The transport of a QP that the firmware has accepted.
    pub(crate) fn accepted(service: ServiceType) -> Self {
        Self::of(service).expect("the firmware refuses other service types")
    }

    pub(crate) fn reliable(self) -> Option<Reliable> {
        match self.delivery {
            Delivery::Connected => Some(Reliable::Rc),
            Delivery::Extended => Some(Reliable::Xrc),
            Delivery::Dynamic => Some(Reliable::Dc),
            Delivery::Unacknowledged | Delivery::Datagrams | Delivery::Local | Delivery::Frames => {
                None
            }
        }
    }

    /// Whether each message is one packet.
    pub(crate) fn sends_datagrams(self) -> bool {
        self.delivery == Delivery::Datagrams
    }

    /// Whether a request is complete once it has left. A failed one then stops only the send queue.
    pub(crate) fn sends_unacknowledged(self) -> bool {
        matches!(self.delivery, Delivery::Datagrams | Delivery::Unacknowledged)
    }

    /// Whether its context names its one peer.
    pub(crate) fn is_connected(self) -> bool {
        matches!(self.delivery, Delivery::Connected | Delivery::Extended | Delivery::Unacknowledged)
    }

    /// Whether it has RDMA writes.
    pub(crate) fn writes(self) -> bool {
        self.is_connected() || self.reliable().is_some()
    }

    pub(crate) fn has_receive_queue(self) -> bool {
        match self.arrivals {
            Arrivals::Requests | Arrivals::Messages | Arrivals::Datagrams | Arrivals::Nothing => {
                true
            }
            Arrivals::DomainRequests | Arrivals::Impossible => false,
        }
    }
}
