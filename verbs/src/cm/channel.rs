//! Event channels.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;

use mlx5::Gid;
use mlx5::cm::external::{Arrival, Exchange, Step};

use super::abi::rdma_event_channel;
use super::nic::Nic;
use crate::bell::Bell;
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

impl Channel {
    pub(super) fn new() -> Result<Self> {
        let bell = Arc::new(Bell::new()?);
        let public = Box::new(rdma_event_channel { fd: bell.descriptor() });
        Ok(Self { public, queue: VecDeque::new(), bell })
    }

    pub(super) fn pointer(&mut self) -> *mut rdma_event_channel {
        &raw mut *self.public
    }

    pub(super) fn bell(&self) -> Arc<Bell> {
        self.bell.clone()
    }

    /// How many requests wait for a listener.
    pub(super) fn requests(&self, listener: Key) -> usize {
        let is_its =
            |(id, news): &&(Key, News)| *id == listener && matches!(news, News::Request(..));
        self.queue.iter().filter(is_its).count()
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut VecDeque<(Key, News)>) -> T) -> T {
        self.bell.change(&mut self.queue, change)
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
