//! Counting packets as requests are posted.

use std::fmt;

use crate::ring::op::Class;
use crate::values::Mtu;

/// Whether a queue pair can replay: [`Replay`] or [`NoReplay`].
pub trait Tracking: Count + fmt::Debug + Copy + Send + Sync + 'static {}

/// Not nameable outside the crate.
pub trait Count {
    const KEEPS_FAILED: bool;

    fn start(psn: u32, mtu: Mtu) -> Self;

    /// Notes a request that moves `len` bytes, at most 1 GiB.
    fn count(&mut self, class: Class, len: u64);
}

/// A queue pair that reports each failed request at once, and pays nothing for replay.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct NoReplay;

impl Tracking for NoReplay {}

impl Count for NoReplay {
    const KEEPS_FAILED: bool = false;

    fn start(_: u32, _: Mtu) -> Self {
        Self
    }

    #[inline(always)]
    fn count(&mut self, _: Class, _: u64) {}
}

/// A queue pair that keeps its failed requests for [replay](crate::replay).
#[derive(Debug, Clone, Copy)]
pub struct Replay {
    /// The sequence number of the next request's first packet. Only its low 24 bits matter.
    pub(crate) psn: u32,
    /// Of the connection, which may be less than the port's.
    log_mtu: u32,
    /// The packets of the failed requests that have been taken. A receipt may lie among them.
    pub(crate) taken: u64,
}

impl Replay {
    #[inline(always)]
    pub(crate) fn packets(&self, class: Class, len: u64) -> u32 {
        match class {
            Class::Nop | Class::Key | Class::Copy => 0,
            Class::Send | Class::Write | Class::Fetch => {
                ((len as u32).saturating_sub(1) >> self.log_mtu) + 1
            }
        }
    }
}

impl Tracking for Replay {}

impl Count for Replay {
    const KEEPS_FAILED: bool = true;

    fn start(psn: u32, mtu: Mtu) -> Self {
        Self { psn, log_mtu: mtu.bytes().ilog2(), taken: 0 }
    }

    #[inline(always)]
    fn count(&mut self, class: Class, len: u64) {
        self.psn = self.psn.wrapping_add(self.packets(class, len));
    }
}
