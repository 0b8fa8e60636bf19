//! Functions, and the network between them.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::engine::Engine;
use crate::firmware::Firmware;
use crate::function::Device;
use crate::wire::packet::Address;
use crate::{Function, Profile};

#[derive(Default)]
pub(crate) struct World(Vec<Option<Device>>);

impl World {
    pub(crate) fn device(&mut self, slot: usize) -> &mut Device {
        self.0[slot].as_mut().expect("a handle keeps its function")
    }

    pub(crate) fn remove(&mut self, slot: usize) -> Option<Device> {
        self.0[slot].take()
    }
}

/// A network of functions, and the clock that they share. Clones are handles to the same fabric.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<World>>);

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}

impl Fabric {
    /// A fabric that runs by itself, on a thread of its own and in real time.
    pub fn threaded() -> Self {
        Self(Arc::default())
    }

    /// A fabric that moves only when told to, in virtual time. The same seed and the same calls
    /// give the same run.
    pub fn stepped(_seed: u64) -> Self {
        Self(Arc::default())
    }

    /// Adds a function.
    pub fn add(&self, profile: Profile) -> Function {
        let mut world = self.lock();
        let mut engine = Engine::new(Address::loopback(world.0.len() as u16 + 1), 0);
        let firmware = Firmware::new(profile, &mut engine);
        world.0.push(Some(Device { firmware, engine }));
        Function::new(self.clone(), world.0.len() - 1)
    }

    /// Gives every queue with work one turn. Returns whether anything happened.
    pub fn step(&self) -> bool {
        false
    }

    /// Steps until only timers are left.
    pub fn run_until_idle(&self) {}

    /// Runs for a span of the fabric's time.
    pub fn advance(&self, _span: Duration) {}

    /// Moves the clock to the next timer and runs until idle. Returns whether there was a timer.
    pub fn skip_to_timer(&self) -> bool {
        false
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn nudge(&self, _world: MutexGuard<'_, World>) {}
}
