//! Event channels.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use mlx5::Gid;
use mlx5::cm::external::{Arrival, Exchange, Step};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::abi::rdma_event_channel;
use super::nic::Nic;
use crate::boundary::Result;

/// The address of a structure that the program holds, by which we know it.
pub(super) type Key = usize;

/// Something that has happened to an id, before the program has taken it.
#[derive(Debug)]
pub(super) enum News {
    /// An event with nothing but a status.
    Plain(u32, c_int),
    Request(&'static Nic, Exchange, Box<Arrival>),
    Step(Step),
    Joined(Gid),
}

/// A queue of news, and a descriptor that is readable while it has any.
pub(super) struct Channel {
    public: Box<rdma_event_channel>,
    queue: VecDeque<(Key, News)>,
    bell: Arc<Bell>,
}

/// Two ends of a socket, with a byte between them while there is news. Waiting peeks at it, which
/// takes nothing, and leaves `O_NONBLOCK`, signals and cancelling to the kernel and the C library.
#[derive(Debug)]
pub(super) struct Bell([OwnedFd; 2]);

impl Channel {
    pub(super) fn new() -> Result<Self> {
        let (heard, rung) = UnixDatagram::pair()?;
        let public = Box::new(rdma_event_channel { fd: heard.as_raw_fd() });
        Ok(Self {
            public,
            queue: VecDeque::new(),
            bell: Arc::new(Bell([heard.into(), rung.into()])),
        })
    }

    pub(super) fn pointer(&mut self) -> *mut rdma_event_channel {
        &raw mut *self.public
    }

    pub(super) fn bell(&self) -> Arc<Bell> {
        self.bell.clone()
    }

    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    /// Changes the queue, and has the descriptor follow.
    fn change<T>(&mut self, change: impl FnOnce(&mut VecDeque<(Key, News)>) -> T) -> T {
        let (was_empty, result) = (self.queue.is_empty(), change(&mut self.queue));
        let [heard, rung] = &self.bell.0;
        match (was_empty, self.queue.is_empty()) {
            (true, false) => _ = send(rung, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
            (false, true) => _ = recv(heard, &mut [0], RecvFlags::DONTWAIT),
            _ => {}
        }
        result
    }

    pub(super) fn push(&mut self, id: Key, news: News) {
        self.change(|queue| queue.push_back((id, news)));
    }

    pub(super) fn pop(&mut self) -> Option<(Key, News)> {
        self.change(VecDeque::pop_front)
    }

    /// Takes out all that concerns one id.
    pub(super) fn withdraw(&mut self, id: Key) -> Vec<News> {
        self.change(|queue| {
            let (its, others): (VecDeque<_>, _) = queue.drain(..).partition(|(of, _)| *of == id);
            *queue = others;
            its.into_iter().map(|(_, news)| news).collect()
        })
    }
}

impl Bell {
    /// Returns when there has been news. The thread may be cancelled here, so it must hold no lock
    /// and be outside `catch_unwind`.
    pub(super) fn wait(&self) -> Result {
        unsafe extern "C-unwind" {
            fn recv(socket: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
        }
        let mut byte = 0_u8;
        // SAFETY: the buffer has the one byte.
        match unsafe { recv(self.0[0].as_raw_fd(), (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error().into()),
        }
    }
}
