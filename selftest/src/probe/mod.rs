//! Experiments that settle, on a card, what the driver and the model only infer.
//!
//! Each says what was assumed and what happened. It makes objects of its own, changes no setting,
//! and runs on a thread of its own under a time limit.
//!
//! ```
//! use mlx5::Device;
//! use mlx5_selftest::probe::{Experiment, Probe, Verdict};
//!
//! let device = Device::open("sim:cx8,no-srq-events")?; // or "mlx5_0"
//! let experiment = Experiment::named("srq_events").unwrap();
//! let finding = Probe::new().run(experiment, &device, None);
//! println!("{} {}", experiment.assumption(), finding.detail);
//! assert_eq!((finding.verdict, &finding.quirks[..]), (Verdict::Differed, &["no-srq-events"][..]));
//! # Ok::<(), mlx5::Error>(())
//! ```

// The only module that uses the raw API.
mod bare;

// What an experiment is given.
mod lab;

// The experiments.
mod completions;
mod dynamic;
mod firmware;
mod keys;
mod messages;
mod requests;
mod shared;
mod site;

// Their names and assumptions.
mod list;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::anyhow;
use mlx5::{Device, Error};

pub use lab::Refusal;
use lab::{Lab, Notebook, Skip};
pub use list::Experiment;

/// Whether an assumption was borne out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The card did as was assumed.
    Held,
    /// It did something else, or the experiment failed or ran out of time.
    Differed,
    /// The question does not arise on this card or port, or cannot be put to it.
    Skipped,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Held => "held",
            Self::Differed => "differed",
            Self::Skipped => "skipped",
        })
    }
}

/// What an experiment found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Finding {
    /// Whether the assumption was borne out.
    pub verdict: Verdict,
    /// What happened, for people. The text of an error may name the port's addresses.
    pub detail: String,
    /// The commands that firmware refused, whether or not that was expected.
    pub refusals: Vec<Refusal>,
    /// The names of the model's quirks that imitate what the card did.
    pub quirks: Vec<&'static str>,
}

/// Runs experiments.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Probe {
    time_limit: Duration,
    patience: Duration,
}

impl Default for Probe {
    fn default() -> Self {
        Self { time_limit: Duration::from_secs(60), patience: Duration::from_secs(2) }
    }
}

impl Probe {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long an experiment may take before it is given up. The default is a minute.
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// How long to wait for an event that a card may never raise. The default is 2 seconds. A
    /// timeout of the card's own, or a subnet manager, is given eight times as long.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Runs one experiment. A `peer` is a second device on the same network, which some use if
    /// they have it. A model must be on a threaded fabric.
    ///
    /// An experiment that runs out of time is left behind, and keeps the devices open until it
    /// ends. One that finds a fault in firmware can leave the device failed, as
    /// [`Device::health`] then says: open it again before the next.
    pub fn run(&self, experiment: Experiment, device: &Device, peer: Option<&Device>) -> Finding {
        let notebook = Notebook::default();
        let (sender, receiver) = mpsc::channel();
        let (device, peer, notes, patience) =
            (device.clone(), peer.cloned(), notebook.clone(), self.patience);
        let thread = thread::Builder::new().name(experiment.name().into()).spawn(move || {
            // The lab is gone, with all that it made, before the result is known.
            let result =
                Lab::new(device, peer, notes, patience).and_then(|lab| experiment.run(&lab));
            _ = sender.send(result);
        });
        let result =
            thread.map_err(Into::into).and_then(|_| match receiver.recv_timeout(self.time_limit) {
                Ok(result) => result,
                Err(RecvTimeoutError::Timeout) => {
                    Err(anyhow!("it did not end within {:?}", self.time_limit))
                }
                Err(RecvTimeoutError::Disconnected) => Err(anyhow!("it panicked")),
            });
        let verdict = match &result {
            Ok(()) => Verdict::Held,
            Err(error) if error.is::<Skip>() => Verdict::Skipped,
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unsupported { .. })) => {
                Verdict::Skipped
            }
            Err(_) => Verdict::Differed,
        };
        let notes = notebook.close(result.err());
        Finding {
            verdict,
            detail: notes.remarks.join("; "),
            refusals: notes.refusals,
            quirks: notes.quirks,
        }
    }
}
