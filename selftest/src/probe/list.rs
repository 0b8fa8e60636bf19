//! Every experiment, with what it assumes.

use super::lab::Lab;
use super::{completions, dynamic, firmware, keys, messages, requests, shared, site};

/// One experiment. Its name is stable.
#[derive(Clone, Copy, Debug)]
pub struct Experiment {
    name: &'static str,
    assumption: &'static str,
    /// Fails if the assumption does.
    run: fn(&Lab) -> anyhow::Result<()>,
}

macro_rules! experiments {
    ($($module:ident::$name:ident: $assumption:literal,)*) => {
        &[$(Experiment { name: stringify!($name), assumption: $assumption, run: $module::$name }),*]
    };
}

/// Those that ask the least of firmware come first.
const EXPERIMENTS: &[Experiment] = experiments![
    site::subnet_manager: "On InfiniBand, firmware answers the subnet manager with no help from the host.",
    site::roce_addressing: "With no kernel driver, RoCE works once the port is raised and its MAC is in the L2 table and the unicast list.",
    keys::high_addresses: "A memory key may start at 2^60.",
    keys::large_pages: "A key over large pages places each byte at its own offset.",
    keys::relaxed_keys: "A card refuses strict keys only if it says so, and a relaxed key needs no `order_read_after_write`.",
    keys::umr_atomic: "A UMR may name the atomic right, unless the card says that it may not.",
    keys::send_counter: "QUERY_QP's send counter passes an unsignalled UMR, and only once that has run.",
    site::forced_order: "The card accepts forced order at service level 0.",
    site::bond_affinity: "On a bond, each QP keeps the port that it is given.",
    site::counter_set: "A QP's errors are counted in the counter set that the driver gives it.",
    requests::ud_transitions: "A UD QP's transitions may repeat the fields that it was created with.",
    requests::ud_nop: "A UD queue accepts a NOP.",
    requests::strong_ordering: "A request with strong ordering waits for earlier reads and atomics, and holds back those behind it.",
    requests::sequence_numbers: "A NOP and a UMR take no sequence number, and a read takes one for each packet of its reply.",
    requests::failed_qp: "A QP in the error state accepts no packet, and still tells how far it had received.",
    requests::stopped_qp: "A QP runs no more requests once 2ERR has returned.",
    requests::no_receive_queue: "A send to a QP with no receive queue is an invalid request.",
    shared::srq_events: "Firmware and kernel pass on a shared queue's low-water event.",
    shared::srq_flush: "A failed QP raises its last-WQE event, and has by then given its shared queue's buffers back.",
    messages::message_placement: "A message-based queue places messages back to back in whole strides, and an empty one takes none.",
    messages::message_fillers: "A message-based queue gives a buffer's tail back as a filler once it is shorter than the longest message.",
    messages::message_too_long: "A message-based queue fails a message that exceeds its longest with a length error.",
    dynamic::dc_wrong_key: "A wrong DC access key gives a remote access error.",
    dynamic::dc_reads: "A DC target takes as many reads at once as an initiator may send.",
    dynamic::dc_abandoned_message: "A DC target gives back the buffer of a message whose initiator has failed.",
    completions::flush_order: "The first error CQE names the oldest unfinished WQE, and each later WQE gets a flush.",
    completions::atomic_reply_order: "An atomic's result in a CQE is big-endian.",
    completions::cqe_signature: "A CQE's signature is the inverse of its index, folded with its other bytes.",
    completions::vendor_syndromes: "Errors that no public log shows have the vendor syndromes that the model gives them.",
    completions::cq_capacity: "A CQ of N entries holds N.",
    firmware::refusals: "Firmware refuses what the model refuses, with the same statuses.",
];

impl Experiment {
    /// Every experiment, in the order in which `mlx5 probe` runs them.
    pub fn all() -> impl Iterator<Item = Self> {
        EXPERIMENTS.iter().copied()
    }

    /// The experiment of this name, such as `srq_events`.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|experiment| experiment.name == name)
    }

    /// Its name.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// What it expects of a card, in a sentence.
    pub fn assumption(self) -> &'static str {
        self.assumption
    }

    pub(super) fn run(self, lab: &Lab) -> anyhow::Result<()> {
        (self.run)(lab)
    }
}
