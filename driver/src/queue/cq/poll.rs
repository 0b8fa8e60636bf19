//! Taking completions.

#![allow(unsafe_code)]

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
}

impl<'a> Poll<'a> {
    #[inline(always)]
    pub(super) fn new(cq: &'a mut Cq) -> Self {
        Self { cursor: cq.poller.ring.cursor(), cq }
    }
}

impl Drop for Poll<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cq.poller.ring.publish_at(self.cursor);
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
