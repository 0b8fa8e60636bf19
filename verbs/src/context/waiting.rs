//! Sleeping for events, and keeping count of those that the program has yet to acknowledge.
//!
//! A program may cancel a thread that sleeps here, which unwinds it. So nothing that needs dropping
//! is held across a sleep, and the sleep is a call of the C library.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::{mem, ptr};

use crate::abi::ibv_async_event;
use crate::bell::Bell;
use crate::boundary::{Errno, Failure, Result, lock};

unsafe extern "C-unwind" {
    fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// The events of one queue that the program has taken and not acknowledged.
#[derive(Debug, Default)]
pub(crate) struct Unacknowledged {
    count: Mutex<u32>,
    changed: Condvar,
}

impl Unacknowledged {
    pub(crate) fn add(&self) {
        *lock(&self.count) += 1;
    }

    pub(crate) fn acknowledge(&self, events: u32) {
        let mut count = lock(&self.count);
        *count = count.saturating_sub(events);
        self.changed.notify_all();
    }

    /// Waits until there are none. libibverbs hangs here in silence, so after a while this says why.
    pub(crate) fn wait(&self, kind: &str) {
        let (patience, some) = (std::time::Duration::from_secs(2), |count: &mut u32| *count > 0);
        let waited = self.changed.wait_timeout_while(lock(&self.count), patience, some);
        let (count, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if *count > 0 {
            crate::host::note(format_args!(
                "destroying the {kind} waits until the program has acknowledged its events; {count} are left"
            ));
            drop(self.changed.wait_while(count, some));
        }
    }
}

type Letter = (ibv_async_event, Option<Arc<Unacknowledged>>);

/// A context's asynchronous events.
pub(crate) struct Mailbox {
    letters: Mutex<VecDeque<Letter>>,
    bell: Bell,
}

impl Mailbox {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { letters: Mutex::default(), bell: Bell::new()? })
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.bell.descriptor()
    }

    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<Letter>) -> T) -> T {
        self.bell.change(&mut lock(&self.letters), change)
    }

    pub(super) fn deliver(&self, event: ibv_async_event, count: Option<Arc<Unacknowledged>>) {
        self.change(|letters| letters.push_back((event, count)));
    }

    pub(super) fn withdraw(&self, element: usize) {
        self.change(|letters| letters.retain(|(event, _)| event.element != element));
    }

    pub(crate) fn take(&self) -> Option<ibv_async_event> {
        self.change(|letters| {
            let (event, count) = letters.pop_front()?;
            count.inspect(|count| count.add());
            Some(event)
        })
    }
}

/// Sleeps until a descriptor that cannot be read is readable, as nearly like a `read` as can be.
pub(crate) fn wait_readable(fd: RawFd) -> Result {
    // SAFETY: the call takes no pointer.
    if unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK != 0 {
        return Err(Errno::AGAIN.into());
    }
    // SAFETY: the list has one entry.
    if unsafe { poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1) } >= 0 {
        return Ok(());
    }
    match io::Error::last_os_error().into() {
        Failure(Errno::INTR) if !some_handler_interrupts() => Ok(()),
        failure => Err(failure),
    }
}

/// A `read` goes on after a handler with `SA_RESTART`, and a `poll` never does. Which signal came
/// cannot be told, so the sleep goes on if all the handlers have that flag.
fn some_handler_interrupts() -> bool {
    let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
    (1..=libc::SIGRTMAX()).filter(|signal| !faults.contains(signal)).any(|signal| {
        // SAFETY: zeros are a `sigaction`, and the call only fills it in.
        let action = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        };
        ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            && action.sa_flags & libc::SA_RESTART == 0
    })
}
