//! What a device reports on its own, apart from completions.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use mlx5_prm::{CqErrorSyndrome, Eqe, EventQueueType, EventType, PortChange};

use super::{Device, deadline, wait_readable};
use crate::{Fault, Result};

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
    /// The port's LID, GIDs or partitions have changed: see [`Device::port`].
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

/// A device's queue of [`Event`]s.
///
/// Its descriptor is readable while an event waits, so it can join a `poll` or `epoll` loop. A
/// device has one queue: of several `Events`, one gets each event.
///
/// ```
/// let device = mlx5::Device::open("sim")?;
/// let events = device.events();
/// while let Some(event) = events.try_next()? {
///     println!("{event:?}");
/// }
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Events(Device);

impl Events {
    /// Takes the oldest event, without waiting.
    ///
    /// # Errors
    ///
    /// [`Error::Fatal`](crate::Error::Fatal) once [`Event::Fatal`] has been taken.
    pub fn try_next(&self) -> Result<Option<Event>> {
        let backend = self.0.backend()?;
        backend.refresh();
        backend.inbox().take()
    }

    /// Sleeps until there is an event and takes it; `None` if `timeout` passes first.
    ///
    /// # Errors
    ///
    /// As for [`Events::try_next`].
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let deadline = deadline(timeout);
        loop {
            let event = self.try_next()?;
            if event.is_some() || !wait_readable(self.as_fd(), deadline)? {
                return Ok(event);
            }
        }
    }

    /// As [`Events::wait`], for a task of a tokio runtime that has I/O enabled.
    ///
    /// The event is taken in the poll that returns it, so dropping the future loses none.
    #[cfg(feature = "tokio")]
    pub async fn next(&self) -> Result<Event> {
        loop {
            match self.try_next()? {
                Some(event) => return Ok(event),
                None => super::readable(self.as_fd()).await?,
            }
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.backend.inbox().as_fd()
    }
}

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Device {
    /// The queue of port, QP, SRQ, CQ and fatal events, which has filled since opening.
    pub fn events(&self) -> Events {
        Events(self.clone())
    }
}
