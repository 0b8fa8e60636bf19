//! The buffers that a send queue's requests hold.
//!
//! A request that holds one is signalled and marked, and requests complete in order. So each such
//! completion frees the oldest buffer here, and nothing else does until the queue is destroyed.

use std::collections::VecDeque;
use std::fmt;
use std::sync::OnceLock;

use super::buffer::Buffer;
use crate::ring::{Busy, Gated};
use crate::values::PostError;

/// Empty until the queue first lends.
#[derive(Default)]
pub(crate) struct Lent(OnceLock<Gated<VecDeque<Buffer>>>);

impl Lent {
    /// Keeps the buffer of a request that is about to be posted.
    #[inline]
    pub(crate) fn push(&self, buffer: Buffer) -> Result<(), (PostError, Buffer)> {
        let Some(gate) = self.0.get().or_else(|| self.open()) else {
            return Err((PostError::OutOfResources, buffer));
        };
        // Only in a child of `fork` does the owner's own pass fail.
        let Some(mut buffers) = gate.enter(gate.pass()) else {
            return Err((PostError::Failed, buffer));
        };
        buffers.get().push_back(buffer);
        Ok(())
    }

    #[cold]
    fn open(&self) -> Option<&Gated<VecDeque<Buffer>>> {
        let gate = Gated::new(VecDeque::new()).ok()?;
        Some(self.0.get_or_init(|| gate))
    }

    /// Undoes the last [`Lent::push`], for a request that was not posted after all.
    #[cold]
    pub(crate) fn retract(&self) -> Buffer {
        let buffer = self.0.get().and_then(|gate| gate.pass().enter()?.get().pop_back());
        buffer.expect("no completion can come for a request that was not posted")
    }

    /// For the poller, which has found the completion of a marked request.
    #[inline]
    pub(super) fn take_oldest(&self) -> Result<Option<Buffer>, Busy> {
        let Some(gate) = self.0.get() else { return Ok(None) };
        Ok(gate.pass().try_enter()?.and_then(|mut buffers| buffers.get().pop_front()))
    }

    /// For a queue that is destroyed.
    pub(super) fn take_all(&self) -> Option<VecDeque<Buffer>> {
        Some(std::mem::take(self.0.get()?.pass().enter()?.get()))
    }
}

impl fmt::Debug for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lent").finish_non_exhaustive()
    }
}
