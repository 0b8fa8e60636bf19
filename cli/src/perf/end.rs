//! One end of a measurement: its queues and memory, and how it waits.

use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Result, ensure};
use mlx5::{Access, Cq, Device, Grh, HugePage, Mtu, Pd, Region};

use super::control::Control;
use super::plan::{Connection, Plan, Verb};
use super::queues::{Queues, RECEIVE};
use super::route::Route;
use super::site::Site;
use super::work::Work;
use crate::device::is_model;

/// How long an end waits for traffic before it looks for other news.
const GLANCE: Duration = Duration::from_millis(10);
/// How long an end goes without a completion before it gives up.
const STALL: Duration = Duration::from_secs(60);

/// How long an end waits for messages that an unreliable transport may still deliver.
const STRAGGLE: Duration = Duration::from_millis(500);

pub(super) struct End {
    pub(super) queues: Queues,
    pub(super) is_server: bool,
    /// The messages of this size so far.
    pub(super) sent: u64,
    pub(super) received: u64,
    cq: Cq,
    source: Region,
    target: Region,
    device: Device,
    plan: Plan,
    /// The model needs the CPU too.
    yields: bool,
}

impl End {
    /// Creates the queues, and connects them to those that the other end creates meanwhile.
    pub(super) fn connect(
        device: &Device,
        plan: &Plan,
        route: &Route,
        control: &mut Control,
        is_server: bool,
    ) -> Result<Self> {
        let (pd, port) = (Pd::new(device)?, device.port()?);
        // Queues round their depths up, and keep some entries for the driver.
        let room = |depth: u32| 2 * depth.next_power_of_two() + 8;
        let (own, shared) = match (plan.shares_receives(), plan.uses_receives()) {
            (true, _) => (0, room(plan.rx_depth)),
            (false, true) => (plan.rx_depth, 0),
            (false, false) => (0, 0),
        };
        let cq = Cq::new(
            device,
            plan.qp.saturating_mul(room(plan.tx_depth + own)).saturating_add(shared),
        )?;
        let largest = plan.sizes(port.active_mtu)?.into_iter().max().unwrap_or(1) as usize;
        let header = if plan.connection == Connection::Ud { Grh::BYTES } else { 0 };
        let access = match plan.test.verb() {
            Verb::Write => Access::REMOTE_WRITE,
            Verb::Read => Access::REMOTE_READ,
            Verb::Send => Access::empty(),
            Verb::Atomic => Access::REMOTE_ATOMIC,
        };
        let region = |len, access| match plan.use_hugepages {
            true => Region::on_huge_pages(&pd, len, HugePage::Mib2, access),
            false => Region::new(&pd, len, access),
        };
        let source = region(largest, Access::LOCAL_WRITE)?;
        let target = region(header + largest, access | Access::LOCAL_WRITE)?;
        let memory = (target.local(), target.remote());
        let site = Site { device, port, pd: &pd, cq: &cq, plan, route, is_server, target: memory };
        Ok(Self {
            queues: site.connect(control)?,
            is_server,
            sent: 0,
            received: 0,
            cq,
            source,
            target,
            device: device.clone(),
            plan: plan.clone(),
            yields: is_model(device.name()),
        })
    }

    pub(super) fn mtu(&self) -> Mtu {
        self.queues.mtu
    }

    pub(super) fn sizes(&self) -> Result<Vec<u64>> {
        self.plan.sizes(self.mtu())
    }

    pub(super) fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The test's request, for messages of `size` bytes.
    pub(super) fn work(&self, size: u64) -> Result<Work> {
        let inline = size <= self.plan.inline_size() as u64;
        Ok(Work {
            verb: self.plan.test.verb(),
            atomic_type: self.plan.atomic_type,
            has_immediate: self.plan.has_immediate(),
            local: self.source.slice(0, size)?,
            remote: self.queues.peer.slice(0, size)?,
            inline: inline.then(|| vec![0; size as usize]),
        })
    }

    /// Makes `mark` the last byte of what `work` sends.
    pub(super) fn set_mark(&self, work: &mut Work, mark: u8) -> Result<()> {
        match work.inline.as_mut().and_then(|bytes| bytes.last_mut()) {
            Some(last) => *last = mark,
            None => self.source.write(work.local.len() - 1, &[mark])?,
        }
        Ok(())
    }

    /// The last byte of what the other end's `work` writes.
    pub(super) fn mark(&self, work: &Work) -> Result<u8> {
        let mut mark = [0];
        self.target.read(work.local.len() - 1, &mut mark)?;
        Ok(mark[0])
    }

    /// Takes what has completed. Posts each receive again, and gives the cookie of each request to
    /// `completed`. Says whether there was anything.
    #[inline]
    pub(super) fn reap(&mut self, mut completed: impl FnMut(u64)) -> Result<bool> {
        let mut has_any = false;
        for completion in self.cq.poll() {
            match completion?.cookie() {
                cookie @ ..RECEIVE => completed(cookie),
                cookie => {
                    self.queues.receives.post(cookie)?;
                    self.received += 1;
                }
            }
            has_any = true;
        }
        Ok(has_any)
    }

    /// Takes the last receives for the `sent` messages of the other end. Gives how many never came.
    pub(super) fn await_stragglers(&mut self, sent: u64) -> Result<u64> {
        let mut latest = Instant::now();
        while self.plan.uses_receives() && self.received < sent && latest.elapsed() < STRAGGLE {
            match self.reap(drop)? {
                true => latest = Instant::now(),
                false => thread::yield_now(),
            }
        }
        Ok(if self.plan.may_lose_messages() { sent.saturating_sub(self.received) } else { 0 })
    }

    /// Passes a moment in which nothing has happened. Says whether the other end has spoken.
    #[inline]
    pub(super) fn idle(&mut self, idle: &mut Idle, control: &mut Control) -> Result<bool> {
        idle.spins += 1;
        if self.plan.events {
            self.cq.wait(Some(GLANCE))?;
        } else if self.yields {
            thread::yield_now();
        } else if !idle.spins.is_multiple_of(1024) {
            hint::spin_loop();
            return Ok(false);
        }
        let waited = idle.since.get_or_insert_with(Instant::now).elapsed();
        if waited < GLANCE * (idle.glances + 1) {
            return Ok(false);
        }
        idle.glances += 1;
        self.device.health()?;
        ensure!(waited < STALL, "nothing has arrived for {STALL:?}");
        control.is_pending()
    }
}

/// A stretch of waiting. Start a new one whenever something has happened.
#[derive(Debug, Default)]
pub(super) struct Idle {
    spins: u64,
    since: Option<Instant>,
    glances: u32,
}
