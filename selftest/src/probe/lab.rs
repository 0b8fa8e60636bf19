//! What an experiment is given: a device, ways to set up queues on it, and a notebook.

use std::cell::OnceCell;
use std::fmt::{self, Display};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mlx5::prm::{CommandOpcode, CommandStatus};
use mlx5::{
    Access, Dc, Device, Error, Event, Events, LocalSlice, Pd, PlacementPolicy, PortState,
    QpBuilder, Region,
};

use crate::rig::{End, Link, connect};

/// A command that firmware refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// What it was to do.
    pub during: String,
    /// Its opcode.
    pub opcode: CommandOpcode,
    /// The status in its output.
    pub status: CommandStatus,
    /// The syndrome in its output, which identifies the check that failed.
    pub syndrome: u32,
}

impl Refusal {
    /// The refusal that `error` reports, if it is one.
    pub fn of(during: impl Display, error: &Error) -> Option<Self> {
        let &Error::Command { opcode, status, syndrome, .. } = error else { return None };
        Some(Self { during: during.to_string(), opcode, status, syndrome })
    }
}

/// As an error or its context, says why an experiment cannot be made.
#[derive(Debug)]
pub(super) struct Skip(pub(super) &'static str);

impl Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// Skips the experiment unless the question `arises`.
pub(super) fn only_if(arises: bool, otherwise: &'static str) -> Result<()> {
    arises.then_some(()).context(Skip(otherwise))
}

#[derive(Default)]
pub(super) struct Notes {
    pub(super) remarks: Vec<String>,
    pub(super) refusals: Vec<Refusal>,
    pub(super) quirks: Vec<&'static str>,
}

fn refusal(during: &str, error: &anyhow::Error) -> Option<Refusal> {
    error.chain().find_map(|cause| Refusal::of(during, cause.downcast_ref()?))
}

/// Shared, so that what an experiment has seen is not lost if it never ends.
#[derive(Clone, Default)]
pub(super) struct Notebook(Arc<Mutex<Notes>>);

impl Notebook {
    fn open(&self) -> MutexGuard<'_, Notes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The notes, led by the error that ended the experiment.
    pub(super) fn close(self, error: Option<anyhow::Error>) -> Notes {
        let mut notes = std::mem::take(&mut *self.open());
        if let Some(error) = error {
            notes.refusals.extend(refusal("the experiment itself", &error));
            notes.remarks.insert(0, format!("{error:#}"));
        }
        notes
    }
}

pub(super) struct Lab {
    pub(super) pd: Pd,
    pub(super) peer: Option<Device>,
    /// For what may never happen.
    pub(super) patience: Duration,
    /// For what the card or the network does in its own time.
    pub(super) long_patience: Duration,
    notebook: Notebook,
    can_force: OnceCell<bool>,
}

impl Lab {
    pub(super) fn new(
        device: Device,
        peer: Option<Device>,
        notebook: Notebook,
        patience: Duration,
    ) -> Result<Self> {
        let (pd, long_patience) = (Pd::new(&device)?, patience.saturating_mul(8));
        Ok(Self { pd, peer, patience, long_patience, notebook, can_force: OnceCell::new() })
    }

    pub(super) fn device(&self) -> &Device {
        self.pd.device()
    }

    pub(super) fn note(&self, remark: impl Display) {
        self.notebook.open().remarks.push(remark.to_string());
    }

    /// Says that the card has done as the model does with this quirk, if it is `seen`.
    pub(super) fn quirk(&self, name: &'static str, seen: bool) {
        let quirks = &mut self.notebook.open().quirks;
        if seen && !quirks.contains(&name) {
            quirks.push(name);
        }
    }

    /// Notes how something went whose failure does not end the experiment.
    pub(super) fn attempt<T>(&self, what: &str, result: Result<T>) -> Option<T> {
        match &result {
            Ok(_) => self.note(format_args!("{what} works")),
            Err(error) => {
                let refusal = refusal(what, error);
                match &refusal {
                    Some(Refusal { opcode, status, syndrome, .. }) => {
                        self.note(format_args!(
                            "{what} fails ({opcode}: {status}, syndrome {syndrome:#x})"
                        ));
                    }
                    None => self.note(format_args!("{what} fails ({error:#})")),
                }
                self.notebook.open().refusals.extend(refusal);
            }
        }
        result.ok()
    }

    /// Whether this process runs the function itself, with no kernel driver.
    pub(super) fn owns_function(&self) -> bool {
        matches!(self.device().name().split([':', ',']).next(), Some("vfio" | "sim"))
    }

    pub(super) fn require_link(&self) -> Result<()> {
        only_if(self.device().port()?.state == PortState::Active, "the port is not active")
    }

    /// Other experiments find out why a card cannot make these.
    pub(super) fn ends(&self) -> Result<(End, End)> {
        self.require_link()?;
        let end = || End::new(&self.pd).context(Skip("it needs a CQ and a region"));
        Ok((end()?, end()?))
    }

    /// A card that refuses to force the order should still answer the other questions.
    fn can_force(&self, end: &End) -> bool {
        let pair = || {
            connect(
                end.rc().send_depth(2).create_send_only()?,
                end.rc().send_depth(2).create_send_only()?,
            )
        };
        *self.can_force.get_or_init(|| pair().is_ok())
    }

    pub(super) fn rc(&self, end: &End) -> QpBuilder {
        if self.can_force(end) { end.rc() } else { end.rc().placement(PlacementPolicy::new()) }
    }

    pub(super) fn dc(&self, end: &End) -> QpBuilder<Dc> {
        let builder = QpBuilder::dc(&end.pd, &end.cq);
        if self.can_force(end) { builder } else { builder.placement(PlacementPolicy::new()) }
    }

    /// A connection whose ends both have the options that `options` adds.
    pub(super) fn link(&self, options: impl Fn(QpBuilder) -> QpBuilder) -> Result<Link> {
        let (near, far) = self.ends()?;
        let (peer, receives) = options(self.rc(&far)).create()?;
        let (qp, peer) = connect(options(self.rc(&near)).create_send_only()?, peer)?;
        Ok(Link { near, far, qp, peer, receives })
    }

    /// A payload that fails when the card has sent all of `start`, as the rest has no key.
    pub(super) fn cut_short(&self, start: LocalSlice) -> Result<[LocalSlice; 2]> {
        Ok([start, Region::new(&self.pd, 64, Access::empty())?.local()])
    }

    /// Whether `wanted` comes soon enough.
    pub(super) fn sees(&self, events: &Events, wanted: Event) -> Result<bool> {
        let seen =
            within(self.patience, || Ok(events.try_next()?.filter(|event| *event == wanted)))?;
        Ok(seen.is_some())
    }
}

/// Tries until there is a value, or the time is up.
pub(super) fn within<T>(
    time: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let late = start.elapsed() > time;
        match attempt()? {
            None if !late => std::thread::sleep(Duration::from_micros(50)),
            outcome => return Ok(outcome),
        }
    }
}

/// Whether firmware refused a command, as opposed to anything else going wrong.
pub(super) fn is_refused<T>(result: &Result<T>) -> bool {
    status(result).is_some()
}

/// The status with which firmware refused a command.
pub(super) fn status<T>(result: &Result<T>) -> Option<CommandStatus> {
    refusal("", result.as_ref().err()?).map(|refusal| refusal.status)
}
