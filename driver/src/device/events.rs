//! Taking a device's events, and waiting for them.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::Device;
use crate::backend::{deadline, wait_readable};
use crate::values::{Event, Result};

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
        backend.hub().take()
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
        tokio::task::coop::consume_budget().await;
        loop {
            match self.try_next()? {
                Some(event) => return Ok(event),
                None => crate::backend::readable(self.as_fd()).await?,
            }
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.backend.hub().as_fd()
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
