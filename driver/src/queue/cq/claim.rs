//! Giving a new queue its room in one CQ or two, and the routes from there.

use std::sync::Arc;

use super::CqHandle;
use crate::device::Numbered;
use crate::tracking::{Failures, Receiver, RecvTarget, Seat, SendProgress, Tag};
use crate::values::Result;

/// What a receive side needs of its CQ.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) cq: CqHandle,
    pub(crate) entries: u64,
    pub(crate) queue: Receiver,
}

impl CqHandle {
    /// Reserves entries. A shared receive queue needs no more, as its CQEs come by the routes of
    /// its users.
    pub(crate) fn reserve(&self, entries: u64) -> Result<Seat> {
        self.0.roster.reserve(entries)
    }

    /// Routes the CQEs of a queue pair whose requests complete here: up to `depth` of them, in a
    /// ring of `blocks`. Gives its `user_index`, which must be kept until it is destroyed.
    pub(crate) fn attach(
        &self,
        (depth, blocks): (u32, u32),
        failures: Failures,
        receives: Option<Claim>,
        context: u64,
    ) -> Result<(Numbered, SendProgress)> {
        let here = receives.as_ref().filter(|claim| claim.cq.is(self));
        let mut seat = self.reserve(u64::from(depth) + here.map_or(0, |claim| claim.entries))?;
        let elsewhere = receives.as_ref().filter(|claim| !claim.cq.is(self));
        let mut other = elsewhere.map(|claim| claim.cq.reserve(claim.entries)).transpose()?;
        let tag = Arc::new(Tag::new()?);
        if let Some(Claim { queue, .. }) = receives {
            other.as_mut().unwrap_or(&mut seat).route_receives(&tag, RecvTarget { queue, context });
        }
        let progress = seat.route_sends(&tag, blocks as usize, context, failures);
        Ok((Numbered::new(tag.user_index(), (seat, other)), progress))
    }
}

impl Claim {
    /// As [`CqHandle::attach`], for a queue that only receives.
    pub(crate) fn attach(self, context: u64) -> Result<Numbered> {
        let (mut seat, tag) = (self.cq.reserve(self.entries)?, Arc::new(Tag::new()?));
        seat.route_receives(&tag, RecvTarget { queue: self.queue, context });
        Ok(Numbered::new(tag.user_index(), seat))
    }
}
