//! Functions, and the network between them.

mod administrator;
mod worker;
mod world;

use std::io::{self, Write};
use std::sync::{Arc, MutexGuard};
use std::thread::Thread;
use std::time::Duration;
use std::{fmt, mem};

use worker::{Shared, Worker};
pub(crate) use world::{Device, Station, World};

use crate::wire::pcap::Capture;

/// A network of functions, and the clock that they share. Clones are handles to the same fabric.
///
/// ```
/// use mlx5_sim::{Fabric, Profile};
///
/// let fabric = Fabric::stepped(1);
/// let (a, b) = (fabric.add(Profile::cx8()), fabric.add(Profile::cx5()));
/// // Drivers take over `a` and `b`, connect QPs and post to them. Then:
/// fabric.run_until_idle();
/// assert_eq!(a.take_violations(), []);
/// ```
#[derive(Clone)]
pub struct Fabric {
    shared: Arc<Shared>,
    worker: Option<Arc<Worker>>,
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").field("threaded", &self.worker.is_some()).finish_non_exhaustive()
    }
}

impl Fabric {
    /// A fabric that runs by itself, on a thread of its own and in real time.
    ///
    /// # Panics
    /// If the thread cannot be started.
    pub fn threaded() -> Self {
        let shared = Arc::new(Shared::new(World::new(fastrand::u64(..), true)));
        Self { worker: Some(Arc::new(Worker::spawn(&shared))), shared }
    }

    /// A fabric that moves only when told to. Its clock moves only in [`advance`](Self::advance)
    /// and [`skip_to_timer`](Self::skip_to_timer). The same seed and calls give the same run.
    pub fn stepped(seed: u64) -> Self {
        Self { shared: Arc::new(Shared::new(World::new(seed, false))), worker: None }
    }

    /// Gives every queue with work one turn. Returns whether anything happened.
    pub fn step(&self) -> bool {
        self.lock().step()
    }

    /// Steps until only timers are left.
    pub fn run_until_idle(&self) {
        while self.step() {}
    }

    /// Moves the clock on by `span`, running until idle before, at each timer, and after.
    ///
    /// A span counts for at most 2^32 seconds, so [`Duration::MAX`] lets every timer expire and
    /// leaves the clock running. A QP that retries for ever at an empty receive queue does so 1,000
    /// times, and once more at the end of the span.
    pub fn advance(&self, span: Duration) {
        let end = self.now().saturating_add(span.min(world::LONGEST_SPAN));
        self.lock().set_horizon(end);
        while self.skip(Some(end)) {}
    }

    /// Runs until idle, moves the clock to the next timer, and runs until idle again. Returns
    /// whether there was a timer: a timeout, an RNR wait or a delayed packet.
    pub fn skip_to_timer(&self) -> bool {
        self.skip(None)
    }

    fn skip(&self, limit: Option<Duration>) -> bool {
        self.run_until_idle();
        let mut world = self.lock();
        let timer = world.next_timer().filter(|&at| limit.is_none_or(|limit| at <= limit));
        world.now = world.now.max(timer.or(limit).unwrap_or_default());
        drop(world);
        self.run_until_idle();
        timer.is_some()
    }

    /// Has `seed` decide from now on which packets a fault strikes and how data is reordered. On a
    /// threaded fabric the order of the packets themselves still depends on timing.
    pub fn reseed(&self, seed: u64) {
        self.lock().reseed(seed);
    }

    /// The fabric's clock, which starts at zero.
    pub fn now(&self) -> Duration {
        self.lock().now
    }

    /// Writes every packet from now on to `out`, as a pcap file of RoCE v2 frames. Packets are
    /// captured as they are sent, before any fault. The output is flushed when the fabric is idle.
    ///
    /// # Errors
    /// The first failure to write an earlier capture, which this one ends.
    pub fn start_capture(&self, out: impl Write + Send + 'static) -> io::Result<()> {
        self.replace_capture(Some(Capture::new(Box::new(out))))
    }

    /// Ends the capture, if there is one.
    ///
    /// # Errors
    /// The first failure to write it.
    pub fn finish_capture(&self) -> io::Result<()> {
        self.replace_capture(None)
    }

    fn replace_capture(&self, capture: Option<Capture>) -> io::Result<()> {
        let old = mem::replace(&mut self.lock().capture, capture);
        old.map_or(Ok(()), Capture::finish)
    }

    /// The thread that runs the fabric, if it runs by itself.
    pub(crate) fn thread(&self) -> Option<Thread> {
        self.worker.as_ref().map(|worker| worker.thread().clone())
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, World> {
        self.shared.lock()
    }

    /// Releases the lock after an access that may have made work.
    pub(crate) fn nudge(&self, world: MutexGuard<'_, World>) {
        if let Some(worker) = &self.worker {
            worker.nudge(world);
        }
    }
}
