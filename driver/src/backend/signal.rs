//! A flag that can be waited for with `poll`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::values::{Error, Result};

const WAITING: &str = "wait for an event";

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
            ready => return ready.map(|n| n > 0).map_err(Error::io(WAITING)),
        }
    }
}

/// A descriptor that a tokio runtime watches. The runtime has a duplicate, so any number of
/// these may stand for one descriptor.
#[cfg(feature = "tokio")]
#[derive(Debug)]
pub(crate) struct Registration {
    runtime: tokio::runtime::Id,
    fd: tokio::io::unix::AsyncFd<OwnedFd>,
}

#[cfg(feature = "tokio")]
impl Registration {
    /// With the current runtime.
    #[allow(unsafe_code)]
    pub(crate) fn new(fd: BorrowedFd<'_>) -> Result<Self> {
        use tokio::io::Interest;
        use tokio::io::unix::AsyncFd;

        let duplicate = fd.try_clone_to_owned().map_err(Error::io(WAITING))?;
        // SAFETY: an `OwnedFd` is one open descriptor for as long as it lives.
        let fd = unsafe { AsyncFd::register_with_interest(duplicate, Interest::READABLE) };
        let fd = fd.map_err(Error::io(WAITING))?;
        Ok(Self { runtime: tokio::runtime::Handle::current().id(), fd })
    }

    /// Whether its runtime is the current one. Another may be idle, or gone.
    pub(crate) fn is_current(&self) -> bool {
        self.runtime == tokio::runtime::Handle::current().id()
    }

    /// Ready once for each time that the descriptor has become readable.
    pub(crate) fn poll_edge(&self, cx: &mut std::task::Context<'_>) -> std::task::Poll<Result<()>> {
        let ready = self.fd.poll_read_ready(cx);
        ready.map(|ready| ready.map(|mut ready| ready.clear_ready()).map_err(Error::io(WAITING)))
    }
}

/// Waits until `fd` is readable. It is registered for just this wait, so any number of tasks may wait
/// at once, on any runtime, and a future that is forgotten stands in no later one's way.
#[cfg(feature = "tokio")]
pub(crate) async fn readable(fd: BorrowedFd<'_>) -> Result<()> {
    let registration = Registration::new(fd)?;
    std::future::poll_fn(|cx| registration.poll_edge(cx)).await
}
