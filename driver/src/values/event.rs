//! What a device reports on its own, apart from completions.

use mlx5_prm::{CommandOpcode, CqErrorSyndrome, Eqe, EventQueueType, EventType, PortChange};

use crate::values::Fault;

/// An asynchronous event.
///
/// Queues are named by number, and numbers are reused. [`Events`](crate::Events) never gives a bare
/// event whose number has since gone to another queue; a [`Notice`] tells the two apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The port now carries data.
    PortActive,
    /// The port no longer carries data.
    PortDown,
    /// The port's LID, GIDs or partitions have changed: see [`Device::port`](crate::Device::port).
    PortChanged,
    /// The QP of this number went to the error state through a fault of its own.
    QpFatal(u32),
    /// The QP of this number went to the error state because its peer sent a malformed request.
    QpInvalidRequest(u32),
    /// The QP of this number went to the error state because its peer had no right to some memory.
    QpAccessViolation(u32),
    /// The QP of this number, in the error state, will take nothing more from its SRQ.
    QpLastReceive(u32),
    /// The QP of this number has had its first packet before it was ready to send. Only a QP that
    /// [asks for it](crate::raw::report_establishment) gives this.
    QpEstablished(u32),
    /// The SRQ of this number has fallen below the low-water mark it was armed with.
    SrqLowWater(u32),
    /// The SRQ of this number has failed.
    SrqFatal(u32),
    /// The CQ of this number overran, and completes nothing more.
    CqOverrun(u32),
    /// The CQ of this number could not be written, and completes nothing more.
    CqFatal(u32),
    /// Events came faster than they were read, and some may have been dropped. Query what matters.
    Lost,
    /// The device has failed. This is the last event.
    Fatal(Fault),
}

/// An [`Event`], and which queue it is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// What happened.
    pub event: Event,
    /// The context that the [QP](crate::QpBuilder::context), [SRQ](crate::SrqBuilder::context) or
    /// [CQ](crate::CqBuilder::context) was created with; 0 for an event that is about no queue.
    pub context: u64,
    /// Whether the queue has since been reset, or dropped and its number given to another. The
    /// event then says nothing of the queue that has the number now.
    pub outdated: bool,
}

/// A queue that has events, by its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Qp(u32),
    Srq(u32),
    Cq(u32),
}

impl Subject {
    /// What the command `opcode` has made, if it has events.
    pub(crate) fn made_by(opcode: CommandOpcode, number: u32) -> Option<Self> {
        match opcode {
            CommandOpcode::CREATE_QP => Some(Self::Qp(number)),
            CommandOpcode::CREATE_RMP | CommandOpcode::CREATE_XRC_SRQ => Some(Self::Srq(number)),
            CommandOpcode::CREATE_CQ => Some(Self::Cq(number)),
            _ => None,
        }
    }

    pub(crate) fn event_types(self) -> &'static [EventType] {
        match self {
            Self::Qp(_) => Event::OF_QP,
            Self::Srq(_) => Event::OF_SRQ,
            Self::Cq(_) => Event::OF_CQ,
        }
    }
}

impl Event {
    pub(crate) fn subject(self) -> Option<Subject> {
        match self {
            Self::QpFatal(number)
            | Self::QpInvalidRequest(number)
            | Self::QpAccessViolation(number)
            | Self::QpEstablished(number)
            | Self::QpLastReceive(number) => Some(Subject::Qp(number)),
            Self::SrqLowWater(number) | Self::SrqFatal(number) => Some(Subject::Srq(number)),
            Self::CqOverrun(number) | Self::CqFatal(number) => Some(Subject::Cq(number)),
            Self::PortActive | Self::PortDown | Self::PortChanged | Self::Lost | Self::Fatal(_) => {
                None
            }
        }
    }

    /// The event types that a QP raises and [`Event::from_eqe`] understands.
    pub(crate) const OF_QP: &[EventType] = &[
        EventType::WQ_CATAS_ERROR,
        EventType::WQ_INVAL_REQ_ERROR,
        EventType::WQ_ACCESS_ERROR,
        EventType::SRQ_LAST_WQE,
        EventType::COMM_EST,
    ];
    pub(crate) const OF_SRQ: &[EventType] = &[EventType::SRQ_RQ_LIMIT, EventType::SRQ_CATAS_ERROR];
    pub(crate) const OF_CQ: &[EventType] = &[EventType::CQ_ERROR];
    pub(crate) const OF_PORT: &[EventType] = &[EventType::PORT_CHANGE];

    pub(crate) fn from_eqe(eqe: &Eqe) -> Option<Self> {
        let data = eqe.event_data();
        let number = data.queue().number().value();
        let of_qp = data.queue().queue_type() == EventQueueType::QP;
        Some(match eqe.event_type() {
            EventType::PORT_CHANGE => match eqe.port_change() {
                PortChange::ACTIVE => Self::PortActive,
                PortChange::DOWN | PortChange::INITIALIZED => Self::PortDown,
                _ => Self::PortChanged,
            },
            EventType::WQ_CATAS_ERROR if of_qp => Self::QpFatal(number),
            EventType::WQ_INVAL_REQ_ERROR if of_qp => Self::QpInvalidRequest(number),
            EventType::WQ_ACCESS_ERROR if of_qp => Self::QpAccessViolation(number),
            EventType::COMM_EST if of_qp => Self::QpEstablished(number),
            EventType::SRQ_LAST_WQE => Self::QpLastReceive(number),
            EventType::SRQ_RQ_LIMIT => Self::SrqLowWater(number),
            EventType::SRQ_CATAS_ERROR => Self::SrqFatal(number),
            EventType::CQ_ERROR => match data.cq_error().syndrome() {
                CqErrorSyndrome::OVERRUN => Self::CqOverrun(data.cq_error().cqn().value()),
                _ => Self::CqFatal(data.cq_error().cqn().value()),
            },
            _ => return None,
        })
    }
}
