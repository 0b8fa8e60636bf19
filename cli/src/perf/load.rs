//! `--cpu_util`: how busy the whole machine is, which is what perftest gives too.

use std::{fs, mem};

use anyhow::{Context, Result};

/// The clock ticks that all CPUs have spent so far.
pub(super) struct Meter {
    idle: u64,
    total: u64,
}

impl Meter {
    pub(super) fn start() -> Result<Self> {
        let text = fs::read_to_string("/proc/stat").context("--cpu_util needs /proc/stat")?;
        // User, nice, system, idle, waiting, two kinds of interrupts, and stolen.
        let ticks = text.split_whitespace().skip(1).take(8).map(str::parse);
        let ticks: Vec<u64> = ticks.collect::<Result<_, _>>().context("/proc/stat has no times")?;
        Ok(Self { idle: ticks.iter().skip(3).take(2).sum(), total: ticks.iter().sum() })
    }

    /// The busy share of the time since the last call, in percent.
    pub(super) fn lap(&mut self) -> Result<f64> {
        let before = mem::replace(self, Self::start()?);
        let total = self.total.saturating_sub(before.total);
        let busy = total.saturating_sub(self.idle.saturating_sub(before.idle));
        Ok(100.0 * busy as f64 / total.max(1) as f64)
    }
}
