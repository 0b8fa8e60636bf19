//! Taking completions.

#![allow(unsafe_code)]

use std::iter::Take;

use super::Cq;
use crate::ring::Cursor;
use crate::tracking::Completion;
use crate::values::CompletionError;

/// The completions that are ready; see [`Cq::poll`]. Dropping it gives their entries back.
#[derive(Debug)]
#[must_use = "completions are taken only as the iterator is advanced"]
pub struct Poll<'a> {
    cq: &'a mut Cq,
    /// Always the ring's present one.
    cursor: Cursor,
    /// Whether there was nothing to poll or to publish at the start, if that was looked at.
    is_idle: Option<bool>,
}

impl<'a> Poll<'a> {
    #[inline(always)]
    pub(super) fn new(cq: &'a mut Cq) -> Self {
        Self { cursor: cq.poller.ring.cursor(), cq, is_idle: None }
    }

    /// As [`Iterator::take`], which this stands in for. If the queue is empty now, the result is
    /// too, which lets the caller skip its loop before it has saved any registers.
    #[inline(always)]
    pub fn take(mut self, most: usize) -> Take<Self> {
        let ring = &self.cq.poller.ring;
        let is_idle = ring.is_idle();
        (self.is_idle, self.cursor) = (Some(is_idle), ring.cursor());
        Iterator::take(self, if is_idle { 0 } else { most })
    }
}

impl Drop for Poll<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.is_idle {
            Some(true) => {}
            Some(false) => self.cq.poller.ring.publish_anyway(self.cursor),
            None => self.cq.poller.ring.publish_at(self.cursor),
        }
    }
}

impl Iterator for Poll<'_> {
    type Item = Result<Completion, CompletionError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        // SAFETY: only this call has moved the ring since the cursor was taken.
        unsafe { self.cq.poller.next(&mut self.cursor) }
    }
}
