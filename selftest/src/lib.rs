//! Moves data through every kind of queue of a ConnectX card, and checks every byte.
//!
//! The checks make queues and memory of their own, so a program can run them on a device that it is
//! using. They wait in real time, so a model must be on a threaded fabric, as one that is opened by
//! name is. The module [`probe`] has the experiments that find out what a card does where the driver
//! only infers it.
//!
//! ```
//! use mlx5::Device;
//! use mlx5_selftest::{Check, Outcome, SelfTest};
//!
//! let device = Device::open("sim")?; // or "mlx5_0"
//! let test = SelfTest::new(&device)?;
//! for check in Check::all().filter(|check| check.name().starts_with("rc_")) {
//!     if let Outcome::Failed(why) = test.run(check) {
//!         panic!("{}: {why}", check.name());
//!     }
//! }
//! # Ok::<(), mlx5::Error>(())
//! ```

mod cm;
mod datagram;
mod lending;
mod measuring;
mod memory;
mod offloads;
mod ordering;
pub mod probe;
mod rc;
mod receive;
mod rig;
mod transports;

use mlx5::{Device, Error};

use crate::rig::{Rig, Skip};

/// One check. Its name is stable.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    name: &'static str,
    /// Says what it verified.
    run: fn(&Rig) -> anyhow::Result<String>,
}

macro_rules! checks {
    ($($module:ident::$name:ident),* $(,)?) => {
        &[$(Check { name: stringify!($name), run: $module::$name }),*]
    };
}

const CHECKS: &[Check] = checks![
    rc::rc_send,
    rc::rc_write,
    rc::rc_read,
    rc::rc_atomic,
    rc::masked_atomic,
    rc::inline,
    rc::ring_wrap,
    rc::error_completion,
    receive::srq_list,
    receive::srq_cyclic,
    receive::srq_message_based,
    receive::scatter_to_cqe,
    receive::cqe_compression,
    cm::cm_connect,
    datagram::ud_send,
    datagram::dc_write,
    datagram::dc_send,
    transports::dc_streams,
    transports::uc_write,
    transports::xrc_send,
    transports::multicast,
    ordering::ordering_fence,
    ordering::put_notify,
    ordering::put_sgl,
    ordering::replay,
    memory::indirect_key,
    memory::memory_window,
    memory::virtual_address,
    lending::lent_buffers,
    receive::cq_event,
    receive::cq_resize,
    offloads::device_memory,
    offloads::strided_key,
    offloads::dma_copy,
    measuring::timestamps,
    measuring::counters,
    measuring::cq_moderation,
    measuring::padded_cqes,
];

impl Check {
    /// Every check, in the order in which `mlx5 selftest` runs them.
    pub fn all() -> impl Iterator<Item = Self> {
        CHECKS.iter().copied()
    }

    /// The check of this name, such as `rc_write`.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|check| check.name == name)
    }

    /// Its name.
    pub fn name(self) -> &'static str {
        self.name
    }
}

/// How a check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// With what it verified.
    Passed(String),
    /// With the capability that a device lacks, or what the host lacks.
    Skipped(String),
    /// With what went wrong.
    Failed(String),
}

/// Runs checks on a device, or between two.
#[derive(Debug)]
pub struct SelfTest(Rig);

impl SelfTest {
    /// For a device that is to talk to itself.
    ///
    /// # Errors
    ///
    /// As for [`Pd::new`](mlx5::Pd::new).
    pub fn new(device: &Device) -> mlx5::Result<Self> {
        Self::between(device, device)
    }

    /// For two devices on one network. `near` makes the requests, and `far` answers them.
    ///
    /// # Errors
    ///
    /// As for [`Pd::new`](mlx5::Pd::new).
    pub fn between(near: &Device, far: &Device) -> mlx5::Result<Self> {
        Rig::new(near, far).map(Self)
    }

    /// Runs one check, which fails if it waits 15 seconds for any one thing.
    pub fn run(&self, check: Check) -> Outcome {
        match (check.run)(&self.0) {
            Ok(detail) => Outcome::Passed(detail),
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unsupported { .. })) => {
                Outcome::Skipped(error.to_string())
            }
            Err(error) if error.is::<Skip>() => Outcome::Skipped(error.to_string()),
            Err(error) => Outcome::Failed(format!("{error:#}")),
        }
    }
}
