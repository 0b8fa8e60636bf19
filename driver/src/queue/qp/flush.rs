//! Fencing a DC write on a card that has only relaxed keys.
//!
//! UCX does not trust strong ordering there. It first reads from the target, since a PCI read pushes
//! earlier writes ahead of it, and holds the write back until the reply has come. So do we, but it is
//! the write's fence mode that does the holding.

use std::sync::OnceLock;

use mlx5_prm::WqeAv;

use super::Qp;
use crate::device::Pd;
use crate::queue::memory::Region;
use crate::ring::op::{OnStream, Operation};
use crate::ring::{Payload, Request, Ring};
use crate::tracking::Flags;
use crate::values::{Access, Dc, Endpoint, FlushWord, LocalSlice, PostError, Result, log};

/// The word that such a read takes from a target, if the `target` has only relaxed keys.
pub(super) fn word(pd: &Pd, target: &Endpoint) -> Result<Option<Region>> {
    target.relaxed_only.then(|| Region::new(pd, FlushWord::BYTES, Access::REMOTE_READ)).transpose()
}

/// Where an initiator reads that word to. An empty read would need no such place, but it touches no
/// memory at the target, and so pushes nothing.
#[derive(Debug)]
pub(super) struct Landing {
    pd: Pd,
    word: OnceLock<Region>,
}

impl Landing {
    /// On a card with strict keys, it registers nothing until it meets a target that needs it.
    pub(super) fn new(pd: &Pd, own: &Endpoint) -> Result<Self> {
        let landing = Self { pd: pd.clone(), word: OnceLock::new() };
        own.relaxed_only.then(|| landing.slice()).transpose()?;
        Ok(landing)
    }

    fn slice(&self) -> Result<LocalSlice> {
        if let Some(word) = self.word.get() {
            return Ok(word.local());
        }
        let word = Region::new(&self.pd, FlushWord::BYTES, Access::LOCAL_WRITE)?;
        Ok(self.word.get_or_init(|| word).local())
    }
}

impl Qp<Dc> {
    /// Where to read a target's word to. The first call may register it.
    pub(super) fn landing(&self) -> Result<LocalSlice> {
        self.setup.landing.as_ref().expect("every initiator has one").slice()
    }

    /// Posts a write for a target that has a `word`, behind a read of that if a fence is due.
    #[cold]
    #[inline(never)]
    pub(super) fn write_after_flush<O: Operation, P: Payload>(
        &mut self,
        to: &WqeAv,
        word: FlushWord,
        &write: &Request<O, P>,
        ring: Ring,
    ) -> Result<(), PostError> {
        if self.sender.take_fence_due() {
            self.sender.fence();
            self.sender.check(Some(to), &write)?;
            let into = self.landing().map_err(|error| {
                log!(info, "a fenced write is refused: {error}");
                PostError::OutOfResources
            })?;
            // The two fill the shortest queue, and a full queue needs a signalled request.
            let fills = self.depth() == 2;
            self.sender.reserve(2, write.signalled || fills)?;
            // As a part of the write, the read has no completion and lends it any error.
            let read = Request::read(into, word.remote()).signalled_if(fills);
            let stream = write.op.control().dci_stream_channel_id();
            let read = read.wrapped(|op| OnStream { op, stream });
            self.submit(Some(to), read, Flags::PART, Ring::Later)?;
            self.sender.fence();
        }
        self.submit(Some(to), write, Flags::NONE, ring)
    }
}
