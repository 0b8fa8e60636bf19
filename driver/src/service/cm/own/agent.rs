//! The thread that joins the protocol to QP 1 and to the clock.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::machine::{Id, Local, Machine};
use super::qp1::Qp1;
use crate::backend::{Signal, wait_any};
use crate::device::Device;
use crate::values::{Error, Result, lock};

/// How long the last messages get to leave. A model that nobody steps never sends them.
const FAREWELL: Duration = Duration::from_secs(1);

/// What the thread and the program's calls take turns with.
#[derive(Debug)]
pub(super) struct State {
    pub(super) machine: Machine,
    qp1: Qp1,
    /// Of each listener and exchange that the program holds.
    pub(super) signals: HashMap<Id, Arc<Signal>>,
    /// Why the thread has stopped, if it was not told to.
    failure: Option<String>,
    /// When the thread is to stop at the latest, once it has been told to.
    closing: Option<Instant>,
}

impl State {
    fn raise_signals(&mut self) {
        let woken = self.machine.woken.drain(..);
        woken.filter_map(|id| self.signals.get(&id)).for_each(|signal| signal.raise());
    }

    /// Fails if the thread has.
    pub(super) fn check(&self) -> Result<()> {
        let Some(failure) = &self.failure else { return Ok(()) };
        Err(Error::io("run the connection manager")(io::Error::other(failure.clone())))
    }
}

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    /// Tells the thread that its timers have changed, or that it is to stop.
    bell: Signal,
}

/// A device's connection manager, while it runs.
#[derive(Debug)]
pub(super) struct Agent {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Agent {
    #[inline]
    pub(super) fn start(device: &Device, local: Local, is_ethernet: bool) -> Result<Self> {
        let mut qp1 = Qp1::open(device, is_ethernet)?;
        let completions = qp1.descriptor()?;
        let machine = Machine::new(local, RandomState::new().hash_one(()));
        let state = State { machine, qp1, signals: HashMap::new(), failure: None, closing: None };
        let shared = Arc::new(Shared { state: state.into(), bell: Signal::new()? });
        let served = shared.clone();
        let thread = thread::Builder::new().name("mlx5-cm".into()).spawn(move || {
            if let Err(error) = serve(&served, completions.as_fd()) {
                let mut state = lock(&served.state);
                state.failure = Some(error.to_string());
                state.signals.values().for_each(|signal| signal.raise());
            }
        });
        let thread = thread.map_err(Error::io("start the thread of the connection manager"))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Runs a call of the program's, and sets going whatever it has caused.
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.shared.state);
        let result = call(&mut state);
        state.raise_signals();
        let State { machine, qp1, .. } = &mut *state;
        // A timer starts only with a message.
        if !machine.outbox.is_empty() {
            // Sent from here, a confirmation leaves before the connection's first data. What fails
            // here fails for the thread too.
            _ = qp1.send(&mut machine.outbox);
            self.shared.bell.raise();
        }
        result
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        lock(&self.shared.state).closing = Some(Instant::now() + FAREWELL);
        self.shared.bell.raise();
        // A panic there has been reported already.
        _ = self.thread.take().map(JoinHandle::join);
    }
}

#[inline]
fn serve(shared: &Shared, completions: BorrowedFd<'_>) -> Result<()> {
    loop {
        shared.bell.clear();
        let (mut state, now) = (lock(&shared.state), Instant::now());
        let State { machine, qp1, closing, .. } = &mut *state;
        let arrived = qp1.receive()?;
        if closing.is_none() {
            arrived.iter().for_each(|(route, mad)| machine.receive(*route, mad.as_bytes(), now));
            machine.expire(now);
        }
        qp1.send(&mut machine.outbox)?;
        if closing.is_some_and(|latest| qp1.is_idle() || now >= latest) {
            return Ok(());
        }
        let (alarm, may_sleep) = (closing.or(machine.alarm()), qp1.arm()?);
        state.raise_signals();
        drop(state);
        if may_sleep {
            wait_any([completions, shared.bell.as_fd()], alarm)?;
        } else {
            // The lock is not fair, and a flood must not keep the program's calls from it.
            thread::yield_now();
        }
    }
}
