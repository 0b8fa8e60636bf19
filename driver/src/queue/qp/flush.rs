//! Fencing a DC write on a card that has only relaxed keys.
//!
//! UCX does not trust strong ordering there. It first reads from the target, since a PCI read pushes
//! earlier writes ahead of it, and holds the write back until the reply has come. So do we, but it is
//! the write's fence mode that does the holding.

use mlx5_prm::WqeAv;

use super::Qp;
use crate::device::Pd;
use crate::queue::memory::Region;
use crate::ring::op::Operation;
use crate::ring::{Payload, Request, Ring};
use crate::tracking::Flags;
use crate::values::{Access, Dc, Endpoint, FlushWord, PostError, Result};

/// The word that such a read takes from a target, or brings to an initiator, if `own` has only
/// relaxed keys.
pub(super) fn word(pd: &Pd, own: &Endpoint, access: Access) -> Result<Option<Region>> {
    own.relaxed_only.then(|| Region::new(pd, FlushWord::BYTES, access)).transpose()
}

impl Qp<Dc> {
    /// Posts a write for a target that has a `word`, behind a read of that if a fence is due.
    #[cold]
    #[inline(never)]
    pub(super) fn write_after_flush<O: Operation, P: Payload>(
        &mut self,
        to: &WqeAv,
        word: FlushWord,
        write: Request<O, P>,
        ring: Ring,
    ) -> Result<(), PostError> {
        if self.sender.take_fence_due() {
            self.sender.fence();
            self.sender.check(Some(to), &write)?;
            // The two fill the shortest queue, and a full queue needs a signalled request.
            let fills = self.depth() == 2;
            self.sender.reserve(2, write.signalled || fills)?;
            // As a part of the write, the read has no completion and lends it any error.
            let (to, part, from) = (Some(to), Flags::PART | Flags::HIDDEN, word.remote());
            match self.setup.flush_word.as_ref().map(Region::local) {
                Some(into) => self.submit(
                    to,
                    Request::read(into, from).signalled_if(fills),
                    part,
                    Ring::Later,
                ),
                // Our own card has strict keys, so this queue was given nowhere to read into.
                None => {
                    self.submit(to, Request::read((), from).signalled_if(fills), part, Ring::Later)
                }
            }?;
            self.sender.fence();
        }
        self.submit(Some(to), write, Flags::NONE, ring)
    }
}
