//! A queue of events with a descriptor that is readable while it has any.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::boundary::{Errno, Result};

/// Two ends of a socket, with a byte between them while there are events. Waiting peeks at it, which
/// takes nothing, and leaves `O_NONBLOCK`, signals and cancelling to the kernel and the C library.
#[derive(Debug)]
pub(crate) struct Bell {
    heard: UnixStream,
    rung: UnixStream,
}

impl Bell {
    pub(crate) fn new() -> Result<Self> {
        let (heard, rung) = UnixStream::pair()?;
        Ok(Self { heard, rung })
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.heard.as_raw_fd()
    }

    /// Whether the program has left `O_NONBLOCK` off.
    pub(crate) fn blocks(&self) -> bool {
        fcntl_getfl(&self.heard).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    }

    /// Changes the queue, and has the descriptor follow. Each new event rings anew, for a program that
    /// waits for edges.
    pub(crate) fn change<E, T>(
        &self,
        queue: &mut VecDeque<E>,
        change: impl FnOnce(&mut VecDeque<E>) -> T,
    ) -> T {
        let (before, result) = (queue.len(), change(queue));
        let has_grown = queue.len() > before;
        // Either fails only if the program has closed the descriptor, and then nobody waits.
        if has_grown {
            _ = send(&self.rung, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        if before > 0 && (has_grown || queue.is_empty()) {
            _ = recv(&self.heard, &mut [0], RecvFlags::DONTWAIT);
        }
        result
    }

    /// Sleeps until the bell with this descriptor has rung, just as a `read` would. The thread may be
    /// cancelled here, so it must hold no lock and be outside `catch_unwind`.
    pub(crate) fn wait(descriptor: RawFd) -> Result {
        unsafe extern "C-unwind" {
            fn recv(socket: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
        }
        let mut byte = 0_u8;
        // SAFETY: the buffer has the one byte.
        match unsafe { recv(descriptor, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
            1 => Ok(()),
            0 => Err(Errno::IO.into()),
            _ => Err(io::Error::last_os_error().into()),
        }
    }
}
