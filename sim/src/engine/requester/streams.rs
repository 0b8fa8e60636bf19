//! The streams of a DC initiator, each of which can fail without the others.
//!
//! A card may run several streams at once. The model runs one at a time: a request waits until
//! those of another stream have completed. So all requests in progress fail together.

use std::collections::BTreeSet;

use mlx5_prm::{Qpc, WqeCtrlSeg};

use super::{Failed, Requester};
use crate::engine::Core;
use crate::engine::failure::Failure;

pub(super) struct Streams {
    /// The QP fails when this many streams have.
    limit: u64,
    failed: BTreeSet<u16>,
}

impl Streams {
    /// `None` for a QP without streams.
    pub(super) fn of(context: &Qpc) -> Option<Self> {
        let limit = context.log_num_dci_errored_streams().count();
        (context.log_num_dci_stream_channels().count() > 1)
            .then(|| Self { limit, failed: BTreeSet::new() })
    }
}

impl Requester {
    pub(super) fn waits_for_another_stream(&self, control: &WqeCtrlSeg) -> bool {
        let running = self.requests.back().map(|request| request.control.dci_stream_channel_id());
        self.streams.is_some() && running.is_some_and(|id| id != control.dci_stream_channel_id())
    }

    pub(super) fn stream_has_failed(&self, control: &WqeCtrlSeg) -> bool {
        let id = control.dci_stream_channel_id();
        self.streams.as_ref().is_some_and(|streams| streams.failed.contains(&id))
    }

    /// Flushes the stream of a request that has failed. Returns whether the QP goes on.
    pub(in crate::engine) fn fail_stream(&mut self, core: &mut Core, failed: Failed) -> bool {
        // A malformed WQE belongs to no stream.
        let Some(streams) = self.streams.as_mut().filter(|_| failed.failure != Failure::BAD_WQE)
        else {
            return false;
        };
        if failed.failure != Failure::FLUSHED {
            streams.failed.insert(failed.stream);
        }
        if streams.failed.len() as u64 >= streams.limit {
            return false;
        }
        self.flush_requests(core);
        [self.acknowledged, self.sending, self.sent] = [self.assigned; 3];
        (self.retries, self.rnr_retries) = (self.config.retries, self.config.rnr_retries);
        (self.recovering, self.cut_short) = (false, false);
        true
    }

    /// Returns whether the stream had failed.
    pub(in crate::engine) fn reset_stream(&mut self, stream: u16) -> bool {
        self.streams.as_mut().is_some_and(|streams| streams.failed.remove(&stream))
    }
}
