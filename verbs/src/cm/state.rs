//! All ids, channels and events of the process.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use mlx5::cm::external::{Listener, Manager, Space};

use super::abi::{rdma_cm_event, rdma_cm_id};
use super::channel::{Channel, Key, News};
use super::id::{Id, Stage, Watched};
use super::nic::Nic;
use crate::boundary::{Errno, Result};
use crate::host::{self, PerProcess};

/// An event that the program has taken and not yet acknowledged.
pub(super) struct Taken {
    pub(super) public: Box<rdma_cm_event>,
    /// What `public` points to.
    pub(super) _private_data: Vec<u8>,
    /// The id that cannot be destroyed meanwhile. A synchronous id holds its events itself.
    pub(super) holds: Option<Key>,
}

// SAFETY: its pointers are only handed to the program.
unsafe impl Send for Taken {}

/// A port on which a device listens, for one id or for several with different addresses.
pub(super) struct Post {
    pub(super) nic: &'static Nic,
    pub(super) space: Space,
    pub(super) address: SocketAddr,
    pub(super) listener: Watched<Listener>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) ids: HashMap<Key, Id>,
    pub(super) channels: HashMap<Key, Channel>,
    /// The addresses of destroyed channels on which reading would have blocked.
    pub(super) gone_channels: HashSet<Key>,
    /// The port that a client was given last.
    pub(super) last_port: Option<u16>,
    pub(super) taken: HashMap<Key, Taken>,
    pub(super) posts: Vec<Post>,
    /// Connections that have ended, by when their QPs may be used again.
    pub(super) time_wait: VecDeque<(Instant, Key)>,
    /// What the pump sleeps on, once it runs.
    pub(super) epoll: Option<Arc<OwnedFd>>,
    managers: HashMap<usize, Manager>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    acknowledged: Condvar,
}

static SHARED: PerProcess<Shared> = PerProcess::new();

pub(super) type Locked = MutexGuard<'static, State>;

pub(super) fn lock() -> Locked {
    host::lock(&SHARED.get().state)
}

/// Waits until the program has acknowledged the events of `id`.
pub(super) fn when_acknowledged(state: Locked, id: Key) -> Locked {
    let is_held = |state: &mut State| state.taken.values().any(|taken| taken.holds == Some(id));
    SHARED.get().acknowledged.wait_while(state, is_held).unwrap_or_else(PoisonError::into_inner)
}

impl State {
    /// The id, unless it is none of this process's.
    pub(super) fn id(&mut self, id: *mut rdma_cm_id) -> Result<&mut Id> {
        Ok(self.ids.get_mut(&(id as Key)).ok_or(Errno::INVAL)?)
    }

    pub(super) fn new_channel(&mut self) -> Result<Key> {
        let mut channel = Channel::new()?;
        let key = channel.pointer() as Key;
        self.channels.insert(key, channel);
        self.gone_channels.remove(&key);
        Ok(key)
    }

    /// With no `channel`, the id gets one of its own and is synchronous.
    pub(super) fn new_id(
        &mut self,
        space: Space,
        channel: Option<Key>,
        context: usize,
    ) -> Result<&mut Id> {
        let used = match channel {
            Some(key) => self.channels.contains_key(&key).then_some(key).ok_or(Errno::INVAL)?,
            None => self.new_channel()?,
        };
        let id = Id::new(space, used, channel.is_none(), context);
        Ok(self.ids.entry(id.key()).or_insert(id))
    }

    /// Ends all that an id does, so that it gets no more events.
    pub(super) fn silence(&mut self, key: Key) {
        let Some(id) = self.ids.get_mut(&key) else { return };
        id.end();
        self.channels.get_mut(&id.channel).map(|channel| channel.withdraw(key));
        self.time_wait.retain(|&(_, waiting)| waiting != key);
        self.close_unused_posts();
    }

    pub(super) fn remove_id(&mut self, key: Key) {
        self.silence(key);
        let Some(mut id) = self.ids.remove(&key) else { return };
        self.acknowledge(id.c().event);
        if id.is_synchronous {
            self.channels.remove(&id.channel);
        }
    }

    pub(super) fn close_unused_posts(&mut self) {
        let ids = &self.ids;
        self.posts.retain(|post| listeners(ids, post.space, post.address.port()).next().is_some());
    }

    pub(super) fn report(&mut self, id: Key, news: News) {
        if let Some(channel) = self.ids.get(&id).and_then(|id| self.channels.get_mut(&id.channel)) {
            channel.push(id, news);
        }
    }

    /// Says whether there was such an event.
    pub(super) fn acknowledge(&mut self, event: *mut rdma_cm_event) -> bool {
        let taken = self.taken.remove(&(event as Key));
        SHARED.get().acknowledged.notify_all();
        taken.is_some()
    }

    /// The device's manager. It keeps running, so that it answers late messages as the kernel would.
    pub(super) fn manager(&mut self, nic: &Nic) -> Result<&Manager> {
        Ok(match self.managers.entry(nic.index) {
            Entry::Occupied(running) => running.into_mut(),
            Entry::Vacant(none) => {
                none.insert(host::without_signals(|| Manager::new(&nic.device))?)
            }
        })
    }

    /// Tells all peers that the process ends, as the kernel would. Other threads may still be running,
    /// so the ids and channels stay.
    pub(super) fn take_leave(&mut self) {
        self.posts.clear();
        self.ids.values_mut().for_each(|id| id.exchange = None);
        self.managers.clear();
    }
}

/// The ids that listen on a port.
pub(super) fn listeners(
    ids: &HashMap<Key, Id>,
    space: Space,
    port: u16,
) -> impl Iterator<Item = &Id> {
    ids.values().filter(move |id| {
        id.stage == Stage::Listening
            && id.space == space
            && id.local().is_some_and(|at| at.port() == port)
    })
}
