//! What the function counts. A counter of a set is named by its field in the answer to a query.

use std::collections::BTreeMap;

use mlx5_prm::{CqeSyndrome, Field, QueryQCounterOut, TrafficCounter};
use zerocopy::big_endian::U32;
use zerocopy::transmute;

use super::failure::Failure;
use crate::wire::packet::Packet;

pub(super) type Counter = QueryQCounterOut;

type Counts = [U32; Counter::BYTES / size_of::<U32>()];

/// The sets that queues count in.
#[derive(Default)]
pub(crate) struct CounterSets(BTreeMap<u8, Box<Counts>>);

impl CounterSets {
    /// A set counts from when it is first cleared, so set 0 never does.
    pub(crate) fn clear(&mut self, set: u8) {
        self.0.insert(set, Box::new([U32::ZERO; _]));
    }

    pub(crate) fn read(&self, set: u8) -> QueryQCounterOut {
        self.0.get(&set).map_or_else(Counter::new, |counts| transmute!(**counts))
    }

    pub(super) fn count(&mut self, set: u8, counter: Field) {
        if let Some(counts) = self.0.get_mut(&set) {
            let count = &mut counts[counter.dword_offset() / size_of::<U32>()];
            count.set(count.get().wrapping_add(1));
        }
    }

    /// Counts the error completion of a request.
    pub(super) fn request_failed(&mut self, set: u8, failure: Failure) {
        self.count(set, Counter::REQ_CQE_ERROR);
        let cause = match failure.syndrome() {
            CqeSyndrome::WR_FLUSH_ERR => Counter::REQ_CQE_FLUSH_ERROR,
            CqeSyndrome::LOCAL_LENGTH_ERR => Counter::REQ_LOCAL_LENGTH_ERROR,
            CqeSyndrome::LOCAL_QP_OP_ERR => Counter::LOCAL_OPERATION_ERROR,
            CqeSyndrome::LOCAL_PROT_ERR => Counter::REQ_LOCAL_PROTECTION,
            CqeSyndrome::MW_BIND_ERR => Counter::REQ_MW_BINDING,
            CqeSyndrome::BAD_RESP_ERR => Counter::REQ_BAD_RESPONSE,
            CqeSyndrome::REMOTE_INVAL_REQ_ERR => Counter::REQ_REMOTE_INVALID_REQUEST,
            CqeSyndrome::REMOTE_ACCESS_ERR => Counter::REQ_REMOTE_ACCESS_ERRORS,
            CqeSyndrome::REMOTE_OP_ERR => Counter::REQ_REMOTE_OPERATION_ERRORS,
            CqeSyndrome::TRANSPORT_RETRY_EXC_ERR => Counter::REQ_TRANSPORT_RETRIES_EXCEEDED,
            CqeSyndrome::RNR_RETRY_EXC_ERR => Counter::REQ_RNR_RETRIES_EXCEEDED,
            _ => return,
        };
        self.count(set, cause);
    }

    /// Counts the error completion of a receive.
    pub(super) fn receive_failed(&mut self, set: u8, failure: Failure) {
        self.count(set, Counter::RESP_CQE_ERROR);
        let cause = match failure.syndrome() {
            CqeSyndrome::WR_FLUSH_ERR => Counter::RESP_CQE_FLUSH_ERROR,
            CqeSyndrome::LOCAL_LENGTH_ERR => Counter::RESP_LOCAL_LENGTH_ERROR,
            CqeSyndrome::LOCAL_QP_OP_ERR => Counter::RESP_LOCAL_QP_ERROR,
            CqeSyndrome::LOCAL_PROT_ERR => Counter::RESP_LOCAL_PROTECTION,
            _ => return,
        };
        self.count(set, cause);
    }
}

/// Packets, and their bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Volume {
    pub(crate) packets: u64,
    bytes: u64,
}

impl Volume {
    pub(super) fn add(&mut self, packet: &Packet) {
        self.packets += 1;
        self.bytes += packet.counted_bytes();
    }
}

impl From<Volume> for TrafficCounter {
    fn from(volume: Volume) -> Self {
        Self::new().with_packets(volume.packets).with_octets(volume.bytes)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PortCounts {
    pub(crate) sent: Volume,
    pub(crate) sent_to_groups: Volume,
    pub(crate) received: Volume,
    /// For a group that has a member here.
    pub(crate) received_for_groups: Volume,
    /// Dropped because the port was down.
    pub(crate) unsent: Volume,
    /// Reached the port, but were for another address or partition.
    pub(crate) refused: Volume,
    pub(crate) times_down: u64,
}
