//! What a device reports on its own, apart from completions.

use mlx5_prm::{CqErrorSyndrome, Eqe, EventQueueType, EventType, PortChange};

use crate::values::Fault;

/// An asynchronous event.
///
/// Queues are named by number. Numbers are reused, so an event read after its queue was dropped
/// may seem to be about a newer one.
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
    /// The SRQ of this number has fallen below the low-water mark it was armed with.
    SrqLowWater(u32),
    /// The SRQ of this number has failed.
    SrqFatal(u32),
    /// The CQ of this number overran, and completes nothing more.
    CqOverrun(u32),
    /// The CQ of this number could not be written, and completes nothing more.
    CqFatal(u32),
    /// Events came faster than they were read, and some were dropped.
    Lost,
    /// The device has failed. This is the last event.
    Fatal(Fault),
}

impl Event {
    /// The event types that a QP raises and [`Event::from_eqe`] understands.
    pub(crate) const OF_QP: &[EventType] = &[
        EventType::WQ_CATAS_ERROR,
        EventType::WQ_INVAL_REQ_ERROR,
        EventType::WQ_ACCESS_ERROR,
        EventType::SRQ_LAST_WQE,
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
