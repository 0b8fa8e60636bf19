//! The thread that takes what the managers report, and queues it on the ids' channels.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mlx5::ErrorKind;
use mlx5::cm::external::Step;
use mlx5::prm::CmRejectReason;
use rustix::event::{Timespec, epoll};

use super::abi::*;
use super::channel::{Key, News};
use super::id::{Id, Stage, Watched};
use super::nic::{self, Nic};
use super::state::{self, Post, State, listeners};
use crate::boundary::{Errno, Result};
use crate::host;

/// The key for what belongs to no single id: listeners, and claims on ports.
pub(super) const PORTS: Key = 0;
/// With this many requests that the program has not taken, a listener refuses further ones.
const BACKLOG: usize = 1024;
/// How often the thread looks for connections whose old packets are gone.
const TICK: Duration = Duration::from_millis(500);

/// Has the pump look at the id `key` whenever `handle` is readable. The first call starts it.
pub(super) fn watch<T: AsFd>(state: &mut State, key: Key, handle: T) -> Result<Watched<T>> {
    let epoll = match &state.epoll {
        Some(epoll) => epoll.clone(),
        None => state.epoll.insert(start()?).clone(),
    };
    Watched::new(epoll, key, handle)
}

fn start() -> Result<Arc<OwnedFd>> {
    let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
    let watched = epoll.clone();
    host::without_signals(|| {
        thread::Builder::new().name("mlx5-rdmacm".into()).spawn(move || run(&watched))
    })?;
    host::at_exit(|| state::lock().take_leave());
    Ok(epoll)
}

fn run(epoll: &OwnedFd) {
    let (mut buffer, tick) = ([MaybeUninit::uninit(); 32], Timespec::try_from(TICK).ok());
    loop {
        let ready = match epoll::wait(epoll, &mut buffer, tick.as_ref()) {
            Ok((ready, _)) => ready,
            Err(Errno::INTR) => continue,
            // The program has closed a descriptor that is not its own.
            Err(error) => return host::note(format_args!("the connection manager stops: {error}")),
        };
        let mut state = state::lock();
        for event in ready {
            match event.data.u64() as Key {
                PORTS => serve_ports(&mut state),
                key => take_steps(&mut state, key),
            }
        }
        let now = Instant::now();
        while let Some((_, key)) = state.time_wait.pop_front_if(|(until, _)| *until <= now) {
            state.report(key, News::Plain(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0));
        }
    }
}

fn take_steps(state: &mut State, key: Key) {
    while let Some(id) = state.ids.get_mut(&key)
        && let Some(exchange) = &mut id.exchange
        && let Some(step) = exchange.inner.take().transpose()
    {
        let second_try = id.second_try.take();
        if let (Ok(Step::Rejected(CmRejectReason::INVALID_SERVICE_ID, _)), Some(again)) =
            (&step, second_try)
            && thread::Builder::new().spawn(again).is_ok()
        {
            id.exchange = None;
            return;
        }
        let news = step.map(News::Step).unwrap_or_else(|error| {
            id.exchange = None;
            host::note(format_args!("{error}"));
            match error.kind() {
                ErrorKind::DeviceLost => News::Plain(RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
                _ => News::Plain(RDMA_CM_EVENT_UNREACHABLE, -libc::EHOSTUNREACH),
            }
        });
        state.report(key, news);
    }
}

fn serve_ports(state: &mut State) {
    for (id, claim) in state.ids.values().filter_map(|id| Some((id, id.claim.as_ref()?))) {
        let port = id.local().map_or(0, |local| local.port());
        let is_heard = listeners(&state.ids, id.space, port).next().is_some();
        let nic = id.place.as_ref().map(|place| place.nic).or_else(reachable);
        claim.inner.answer(nic.and_then(Nic::socket).filter(|_| is_heard).map(Into::into));
    }
    let mut posts = std::mem::take(&mut state.posts);
    posts.retain_mut(|post| take_requests(state, post));
    state.posts = posts;
}

/// The first device that other processes can reach as this machine.
pub(super) fn reachable() -> Option<&'static Nic> {
    nic::all().iter().find(|nic| nic.socket().is_some())
}

/// Says whether the post still works.
fn take_requests(state: &mut State, post: &mut Post) -> bool {
    let &mut Post { nic, space, address, .. } = post;
    let is_on_nic = |id: &&Id| id.place.as_ref().is_none_or(|place| place.nic == nic);
    loop {
        match post.listener.inner.take() {
            Ok(None) => return true,
            // Dropping a request refuses it.
            Ok(Some((exchange, arrival))) => {
                let heard = listeners(&state.ids, space, address.port())
                    .filter(is_on_nic)
                    .find(|id| id.hears(arrival.local.ip()))
                    .filter(|id| {
                        let channel = state.channels.get(&id.channel);
                        channel.is_some_and(|it| it.requests(id.key()) < BACKLOG)
                    });
                if let Some(key) = heard.map(Id::key) {
                    state.report(key, News::Request(nic, exchange, arrival.into()));
                }
            }
            Err(error) if error.kind() == ErrorKind::DeviceLost => {
                let bound = listeners(&state.ids, space, address.port()).filter(is_on_nic);
                for key in Vec::from_iter(bound.filter(|id| id.place.is_some()).map(Id::key)) {
                    state.ids.entry(key).and_modify(|id| id.stage = Stage::Over);
                    state.report(key, News::Plain(RDMA_CM_EVENT_DEVICE_REMOVAL, 0));
                }
                return false;
            }
            Err(error) => {
                host::note(format_args!("a request for {address} is refused: {error}"));
                return true;
            }
        }
    }
}
