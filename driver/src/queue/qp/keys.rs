//! Posting requests that change a key, and stopping them when the key goes; see [`Lease`].

use std::sync::{Arc, Weak};

use mlx5_prm::{QpState, WqeAv};

use super::{Core, Qp};
use crate::device::{Lease, Position, SendQueue, Watch};
use crate::ring::op::Operation;
use crate::ring::{Payload, Request, Ring};
use crate::tracking::{Flags, SendProgress, Serial, Tracking};
use crate::values::{PostError, Transport, log};

/// A queue pair, as the keys that it was given requests for see it.
struct KeyUser {
    core: Weak<Core>,
    progress: SendProgress,
}

impl SendQueue for KeyUser {
    fn has_completed(&self, at: Position) -> bool {
        self.progress.completed().since(Serial::NONE) >= at.request
    }

    fn settle(&self, at: Position) -> bool {
        // Another thread may be in the middle of destroying it.
        let Some(core) = self.core.upgrade() else { return false };
        let is_over = core.query().is_ok_and(|context| {
            // Until the request has completed, the device is within one ring of it.
            let has_run = context.hw_sq_wqebb_counter().wrapping_sub(at.end).cast_signed() >= 0;
            has_run || [QpState::ERR, QpState::RST].contains(&context.state())
        });
        if is_over || self.has_completed(at) {
            return true;
        }
        log!(
            info,
            "a QP is failed, as it has yet to run a request for a key that is being dropped"
        );
        core.fail().is_ok()
    }
}

impl<T: Transport, R: Tracking> Qp<T, R> {
    /// Posts a request for the key of `lease`, or if that is gone, one that fails in its place.
    #[inline(never)]
    pub(super) fn post_for_key<O: Operation, P: Payload>(
        &mut self,
        lease: Lease,
        to: Option<&WqeAv>,
        mut request: Request<O, P>,
        flags: Flags,
        ring: Ring,
    ) -> Result<(), PostError> {
        let Self { core, sender, .. } = self;
        let user = || KeyUser { core: Arc::downgrade(core), progress: sender.progress.clone() };
        lease.post(core.watch.get_or_init(|| Watch::new(&core.object, user())), |is_valid| {
            if !is_valid {
                request.op = request.op.without_key();
            }
            sender.post(to, request, flags, ring)?;
            Ok(Position { request: sender.posted().since(Serial::NONE), end: sender.ring.index() })
        })
    }
}
