//! What each kind of QP is and may do. Nothing else in the model looks at a service type.

use mlx5_prm::{CmdHcaCap, ServiceType, wqe};

/// The reliable transports, each of which has capabilities of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reliable {
    Rc,
    Dc,
}

impl Reliable {
    pub(crate) fn pick<T>(self, rc: T, dc: T) -> T {
        match self {
            Self::Rc => rc,
            Self::Dc => dc,
        }
    }
}

/// How a QP's requests find their peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// Over the one connection that its context describes.
    Connected,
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
        let (delivery, arrivals, creator, role, wqe, strides) = match service {
            ServiceType::RC           => (D::Connected, A::Requests,   rc,       Ordinary,         Wqe::Rc,       true),
            ServiceType::DCI          => (D::Dynamic,   A::Impossible, dc,       Ordinary,         Wqe::Dc,       false),
            ServiceType::UD           => (D::Datagrams, A::Datagrams,  ud,       Ordinary,         Wqe::Ud,       false),
            ServiceType::QP0          => (D::Datagrams, A::Nothing,    Driver,   SubnetManagement, Wqe::Ud,       false),
            ServiceType::QP1          => (D::Datagrams, A::Datagrams,  Driver,   GeneralServices,  Wqe::Ud,       false),
            ServiceType::REG_UMR      => (D::Local,     A::Nothing,    Driver,   Registration,     Wqe::Rc,       false),
            ServiceType::RAW_DATAGRAM => (D::Frames,    A::Impossible, Firmware, Ordinary,         Wqe::Ethernet, false),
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
            Delivery::Dynamic => Some(Reliable::Dc),
            Delivery::Datagrams | Delivery::Local | Delivery::Frames => None,
        }
    }

    /// Whether each message is one packet. A failed one then stops only the send queue.
    pub(crate) fn sends_datagrams(self) -> bool {
        match self.delivery {
            Delivery::Datagrams => true,
            Delivery::Connected | Delivery::Dynamic | Delivery::Local | Delivery::Frames => false,
        }
    }

    pub(crate) fn has_receive_queue(self) -> bool {
        match self.arrivals {
            Arrivals::Requests | Arrivals::Datagrams | Arrivals::Nothing => true,
            Arrivals::Impossible => false,
        }
    }
}
