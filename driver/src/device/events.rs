//! Taking a device's events, and waiting for them.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::thread;
use std::time::{Duration, Instant};

use super::Device;
use crate::backend::hub::LastReceive;
use crate::backend::{deadline, wait_readable};
use crate::values::{Event, Notice, Result, Subject, log};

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
    /// Takes the oldest event, without waiting. It passes over those that are
    /// [outdated](Notice::outdated).
    ///
    /// # Errors
    ///
    /// [`Error::Fatal`](crate::Error::Fatal) once [`Event::Fatal`] has been taken, and
    /// [`Error::Forked`](crate::Error::Forked) in a child of `fork`.
    pub fn try_next(&self) -> Result<Option<Event>> {
        Ok(self.take(false)?.map(|notice| notice.event))
    }

    /// Sleeps until there is an event and takes it; `None` if `timeout` passes first.
    ///
    /// # Errors
    ///
    /// As for [`Events::try_next`], and [`Error::Io`](crate::Error::Io) if the system cannot wait
    /// on the descriptor.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        Ok(self.wait_for(false, timeout)?.map(|notice| notice.event))
    }

    /// As [`Events::wait`], for a task of a tokio runtime that has I/O enabled.
    ///
    /// The event is taken in the poll that returns it, so dropping the future loses none. It counts
    /// against the task's budget, so a flood of events still lets other tasks run.
    ///
    /// # Errors
    ///
    /// As for [`Events::wait`].
    #[cfg(feature = "tokio")]
    pub async fn next(&self) -> Result<Event> {
        Ok(self.next_of(false).await?.event)
    }

    /// As [`Events::try_next`], but with the queue's context, and passing over nothing.
    ///
    /// ```
    /// use mlx5::{Event, Events};
    ///
    /// /// Each QP was created with its index in `broken` as its context.
    /// fn mark(events: &Events, broken: &mut [bool]) -> mlx5::Result<()> {
    ///     while let Some(notice) = events.try_next_notice()? {
    ///         if matches!(notice.event, Event::QpFatal(_)) && !notice.outdated {
    ///             broken[notice.context as usize] = true;
    ///         }
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Events::try_next`].
    pub fn try_next_notice(&self) -> Result<Option<Notice>> {
        self.take(true)
    }

    /// As [`Events::wait`], for a [notice](Events::try_next_notice).
    ///
    /// # Errors
    ///
    /// As for [`Events::wait`].
    pub fn wait_notice(&self, timeout: Option<Duration>) -> Result<Option<Notice>> {
        self.wait_for(true, timeout)
    }

    /// As [`Events::next`], for a [notice](Events::try_next_notice).
    ///
    /// # Errors
    ///
    /// As for [`Events::wait`].
    #[cfg(feature = "tokio")]
    pub async fn next_notice(&self) -> Result<Notice> {
        self.next_of(true).await
    }

    fn take(&self, outdated_too: bool) -> Result<Option<Notice>> {
        let backend = self.0.backend()?;
        backend.refresh();
        loop {
            match backend.hub().take()? {
                Some(notice) if notice.outdated && !outdated_too => {}
                notice => return Ok(notice),
            }
        }
    }

    fn wait_for(&self, outdated_too: bool, timeout: Option<Duration>) -> Result<Option<Notice>> {
        let deadline = deadline(timeout);
        loop {
            let notice = self.take(outdated_too)?;
            if notice.is_some() || !wait_readable(self.as_fd(), deadline)? {
                return Ok(notice);
            }
        }
    }

    #[cfg(feature = "tokio")]
    async fn next_of(&self, outdated_too: bool) -> Result<Notice> {
        tokio::task::coop::consume_budget().await;
        loop {
            match self.take(outdated_too)? {
                Some(notice) => return Ok(notice),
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

    /// Gives a queue that has just been created the context for its events.
    pub(crate) fn set_context(&self, queue: Subject, context: u64) {
        self.0.backend.hub().set_context(queue, context);
    }

    /// For a queue that has just been reset.
    pub(crate) fn outdate_events(&self, queue: Subject) {
        self.0.backend.collect_events();
        self.0.backend.hub().renew(queue);
    }

    /// Waits until a failed QP has let go of its SRQ, or the event that says so is given up on.
    /// Between two looks it runs `query`, a command that also finds out a device that has died.
    pub(crate) fn await_last_receive(
        &self,
        qpn: u32,
        query: impl Fn() -> Result<()>,
    ) -> Result<()> {
        /// The time that these commands take is all that a doubtful event gets.
        const QUICK_LOOKS: u32 = 16;
        const PATIENCE: Duration = Duration::from_secs(1);

        let (backend, start) = (self.backend()?, Instant::now());
        for look in 0.. {
            // Read first, so that a thread that lost the CPU still gets a look after the limit.
            let late = start.elapsed() > PATIENCE;
            backend.collect_events();
            match backend.hub().last_receive(qpn) {
                LastReceive::Came => break,
                _ if look < QUICK_LOOKS => {}
                LastReceive::Doubtful => break,
                LastReceive::Expected if late => {
                    log!(info, "{self:?} gave no last-WQE event for QP {qpn:#x}; going on without");
                    backend.hub().doubt_last_receives();
                    break;
                }
                LastReceive::Expected => thread::sleep(Duration::from_millis(1)),
            }
            query()?;
        }
        Ok(())
    }
}
