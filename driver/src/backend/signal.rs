//! A flag that can be waited for with `poll`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::values::{Error, Result};

/// An eventfd: readable from when it is raised until it is cleared.
#[derive(Debug)]
pub(crate) struct Signal(OwnedFd);

impl Signal {
    pub(crate) fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        eventfd(0, flags).map(Self).map_err(Error::io("create an eventfd"))
    }

    pub(crate) fn raise(&self) {
        // Fails only if the counter is full, and then it is raised already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Lowers the flag, and says how often it had been raised.
    pub(crate) fn clear(&self) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(&self.0, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// When `timeout` from now ends; `None` is never.
pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

/// Sleeps until `fd` is readable or `deadline` has passed, and says whether it is readable.
pub(crate) fn wait_readable(fd: BorrowedFd<'_>, deadline: Option<Instant>) -> Result<bool> {
    wait_any([fd], deadline)
}

/// The same for any one of `fds`.
pub(crate) fn wait_any<const N: usize>(
    fds: [BorrowedFd<'_>; N],
    deadline: Option<Instant>,
) -> Result<bool> {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        match poll(&mut fds, left.as_ref()) {
            Err(Errno::INTR) => {}
            ready => return ready.map(|n| n > 0).map_err(Error::io("wait for an event")),
        }
    }
}

/// Waits until `fd` is readable.
///
/// The runtime gets a duplicate for just this wait, so any number of tasks may wait at once, on
/// any runtime, and a future that is forgotten stands in no later one's way.
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
pub(crate) async fn readable(fd: BorrowedFd<'_>) -> Result<()> {
    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    let wait = async {
        let duplicate = fd.try_clone_to_owned()?;
        // SAFETY: an `OwnedFd` is one open descriptor for as long as it lives.
        let registered = unsafe { AsyncFd::register_with_interest(duplicate, Interest::READABLE) }?;
        registered.readable().await.map(drop)
    };
    wait.await.map_err(Error::io("wait for an event"))
}
