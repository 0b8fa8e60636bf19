//! The thread of a threaded fabric, and the lock that it shares with callers.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::world::World;

/// For this long after its last work, the thread only yields between looks at the UAR pages.
const ALERT: Duration = Duration::from_micros(200);
/// The longest sleep while a driver can ring a doorbell by storing to memory.
const NAP: Duration = Duration::from_millis(1);

pub(super) struct Shared {
    world: Mutex<World>,
    /// Callers that want the lock. The thread, which would otherwise keep it, lets them go first.
    waiting: AtomicUsize,
    /// The thread is asleep until woken or until a timer.
    dormant: AtomicBool,
    stopping: AtomicBool,
}

impl Shared {
    pub(super) fn new(world: World) -> Self {
        let (waiting, dormant, stopping) = Default::default();
        Self { world: world.into(), waiting, dormant, stopping }
    }

    fn acquire(&self) -> MutexGuard<'_, World> {
        let mut world = self.world.lock().unwrap_or_else(PoisonError::into_inner);
        world.read_clock();
        world
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, World> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let world = self.acquire();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        world
    }

    fn run(&self) {
        let mut last_work = Instant::now();
        while !self.stopping.load(Ordering::Relaxed) {
            if self.waiting.load(Ordering::Relaxed) > 0 {
                thread::yield_now();
            }
            let mut world = self.acquire();
            if world.step() {
                last_work = Instant::now();
                continue;
            }
            let (polling, idle) = (world.needs_polling(), last_work.elapsed());
            if polling && idle < ALERT {
                drop(world);
                thread::yield_now();
                continue;
            }
            let timer = world.next_timer().map_or(Duration::MAX, |at| at.saturating_sub(world.now));
            self.dormant.store(!polling, Ordering::Relaxed);
            drop(world);
            thread::park_timeout(if polling { timer.min(idle / 4).min(NAP) } else { timer });
        }
    }
}

pub(super) struct Worker {
    shared: Arc<Shared>,
    thread: Thread,
    handle: Option<JoinHandle<()>>,
}

impl Worker {
    pub(super) fn spawn(shared: &Arc<Shared>) -> Self {
        let (shared, own) = (Arc::clone(shared), Arc::clone(shared));
        let handle = thread::Builder::new().name("mlx5-sim".into()).spawn(move || own.run());
        let handle = handle.expect("the fabric's thread starts");
        Self { shared, thread: handle.thread().clone(), handle: Some(handle) }
    }

    pub(super) fn thread(&self) -> &Thread {
        &self.thread
    }

    /// Does the first of any new work on the caller's thread, and wakes the fabric's if it would
    /// otherwise miss something.
    pub(super) fn nudge(&self, mut world: MutexGuard<'_, World>) {
        let had_work = world.has_work();
        if had_work {
            world.step();
        }
        let wake = match self.shared.dormant.load(Ordering::Relaxed) {
            true => had_work || world.needs_polling() || world.next_timer().is_some(),
            false => had_work,
        };
        drop(world);
        if wake {
            self.thread.unpark();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.thread.unpark();
        // If the thread panicked, it has said so.
        let _ = self.handle.take().map(JoinHandle::join);
    }
}
