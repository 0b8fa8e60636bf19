//! What the workloads share: their requests, and queues on a model that stands still.

use anyhow::Result;
use mlx5::sim::{Fabric, Profile};
use mlx5::{Access, Cq, Device, LocalSlice, Pd, Qp, QpBuilder, Region, RemoteSlice, Unconnected};

use crate::common::{Card, Counts};

/// The operations of one round.
pub(super) const OPS: usize = 256;
/// The most completions that one poll takes.
pub(super) const BATCH: usize = 16;
pub(super) const DEPTH: u32 = 128;

#[derive(Debug, Clone)]
pub(super) struct Row {
    pub(super) name: String,
    /// What `peer_real` calls the same work; empty if it has none.
    pub(super) peer_name: &'static str,
    pub(super) counts: Counts,
    pub(super) operations: usize,
}

impl Row {
    /// For one round.
    pub(super) fn new(name: impl Into<String>, peer_name: &'static str, counts: Counts) -> Self {
        Self { name: name.into(), peer_name, counts, operations: OPS }
    }
}

/// The generator that the peers use, so that all get the same requests.
pub(super) struct Random(u32);

impl Random {
    pub(super) fn new() -> Self {
        Self(1)
    }

    pub(super) fn below(&mut self, end: u32) -> u32 {
        self.0 = self.0.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (self.0 >> 8) % end
    }

    pub(super) fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|at| items.swap(at, self.below(at as u32 + 1) as usize));
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Verb {
    Send,
    SendInline,
    Write,
    WriteImmediate,
    Read,
    FetchAdd,
    CompareSwap,
}

/// A request as an application's upper layer hands it down.
#[derive(Debug, Clone, Copy)]
pub(super) struct Job {
    pub(super) qp: u32,
    pub(super) region: u32,
    pub(super) local: u64,
    pub(super) remote: u64,
    pub(super) len: u32,
    pub(super) cookie: u64,
    pub(super) signalled: bool,
    pub(super) verb: Verb,
    /// Of slices, or of a header's bytes.
    pub(super) count: u32,
}

/// One round, over four QPs. Every 16th job of each is signalled.
pub(super) fn jobs(longest: u32, count: u32) -> Vec<Job> {
    use Verb::*;

    let verbs = [Send, SendInline, Write, WriteImmediate, Read, FetchAdd, CompareSwap];
    let mut random = Random::new();
    let job = |(at, verb): (u32, Verb)| Job {
        qp: at % 4,
        region: random.below(2),
        local: (8 * random.below(4096)).into(),
        remote: (8 * random.below(4096)).into(),
        len: 1 + random.below(longest),
        cookie: at.into(),
        signalled: at / 4 % 16 == 15,
        verb,
        count,
    };
    (0..OPS as u32).zip(verbs.into_iter().cycle()).map(job).collect()
}

/// The tables in which an application finds what a job names.
pub(super) struct App<Q = Qp> {
    pub(super) qps: Vec<Q>,
    pub(super) local: Vec<LocalSlice>,
    pub(super) remote: Vec<RemoteSlice>,
    pub(super) bytes: Vec<u8>,
}

/// For queues whose card is played by hand. The model would find that somebody else has consumed
/// their rings, so they are never dropped.
pub(super) fn forever<T>(value: T) -> &'static mut T {
    Box::leak(Box::new(value))
}

pub(super) fn domain(fabric: &Fabric) -> Result<Pd> {
    Ok(Pd::new(&Device::on_sim(&fabric.add(Profile::cx8()))?)?)
}

pub(super) fn looped(qp: Unconnected) -> mlx5::Result<Qp> {
    let itself = qp.endpoint();
    Ok(qp.connect(&itself)?)
}

/// Four QPs on one CQ, each as `wrap` leaves it.
pub(super) fn played<Q>(
    blueflame: bool,
    wrap: fn(Qp) -> Q,
) -> Result<(&'static mut App<Q>, &'static mut Cq, Card)> {
    let pd = domain(&Fabric::stepped(0))?;
    let cq = forever(Cq::new(pd.device(), 2048)?);
    let region = || Region::new(&pd, 1 << 16, Access::REMOTE);
    let regions = forever([region()?, region()?]);
    let builder = QpBuilder::rc(&pd, cq).send_depth(DEPTH).max_inline(200).send_slices(4);
    let (builder, mut card, mut qps) = (builder.blueflame(blueflame), Card::new(cq), Vec::new());
    for _ in 0..4 {
        let qp = looped(builder.create_send_only()?)?;
        card.add_sender(&qp);
        qps.push(wrap(qp));
    }
    let (local, remote) = regions.iter().map(|region| (region.local(), region.remote())).unzip();
    Ok((forever(App { qps, local, remote, bytes: vec![7; 1 << 16] }), cq, card))
}

/// Polls until the queue is empty, and gives the number of completions.
#[inline(always)]
pub(super) fn drain(mut poll: impl FnMut() -> usize) -> usize {
    let mut all = 0;
    loop {
        let polled = poll();
        all += polled;
        if polled < BATCH {
            return all;
        }
    }
}
