//! The workloads, and how they are timed and counted.

mod report;
mod steps;

use std::hint::black_box;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use mlx5::replay::Tracking;
use mlx5::sim::{Fabric, Profile};
use mlx5::{Access, Cq, Device, Pd, Qp, QpBuilder, Rc, Region, SrqBuilder, Unconnected};
use serde_json::json;

use self::steps::{Bench, LENGTH, OPS, Step};
use crate::common::{self, Card};

/// Enough to wrap every 16-bit counter.
const WARMUP_ROUNDS: u64 = 300;
const PASSES: usize = 400;
const ROUNDS_PER_PASS: usize = 50;
const MANY: usize = 1000;

#[derive(Clone, Copy)]
struct Workload {
    name: &'static str,
    implementation: &'static str,
    post: Step,
    poll: Step,
    /// What one round adds to [`Bench::sum`].
    sum: u64,
}

fn workloads() -> Vec<Workload> {
    use steps::*;

    let cookies = |period: u64| (period - 1..OPS).step_by(period as usize).sum::<u64>();
    let row = |name, post, poll, sum| Workload { name, implementation: "mlx5", post, poll, sum };
    let sends = |name, post, period| row(name, post, poll::<false, false> as Step, cookies(period));
    let receives = |name, post| row(name, post, poll::<true, false>, cookies(1) + OPS * LENGTH);
    let fenced = |workload, poll| Workload { implementation: "mlx5_lfence", poll, ..workload };
    vec![
        sends("write8_inline", write8_inline as Step, 64),
        sends("write_sge", write_sge, 64),
        sends("write_batch32", write_batch32, 32),
        sends("send64_inline", send64_inline, 64),
        sends("read_sge", read_sge, 64),
        sends("fetch_add", fetch_add, 64),
        receives("post_recv", post_recv as Step),
        receives("srq_recv", srq_recv),
        sends("poll_send", write_signalled, 1),
        fenced(sends("poll_send", write_signalled, 1), poll::<false, true> as Step),
        receives("poll_recv", srq_recv),
        fenced(receives("poll_recv", srq_recv), poll::<true, true>),
        sends("poll_1000_qps", write_on_many, 1),
        fenced(sends("poll_1000_qps", write_on_many, 1), poll::<false, true>),
        sends("dc_write", dc_write, 64),
        sends("put32", put32, 32),
        sends("write_sge_replay", write_sge_replay, 64),
    ]
}

fn looped<R: Tracking>(qp: Unconnected<R>) -> mlx5::Result<Qp<Rc, R>> {
    let itself = qp.endpoint();
    Ok(qp.connect(&itself)?)
}

struct Trial {
    workload: Workload,
    bench: Bench,
    card: Card,
    best: Duration,
}

impl Trial {
    fn new(workload: Workload) -> mlx5::Result<Self> {
        let device = Device::on_sim(&Fabric::stepped(0).add(Profile::cx8()))?;
        let many = if workload.name == "poll_1000_qps" { MANY } else { 0 };
        let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 6 * OPS as u32 + 2 * many as u32)?);
        let region =
            Box::leak(Box::new(Region::new(&pd, (OPS * LENGTH) as usize, Access::REMOTE)?));
        let builder =
            QpBuilder::rc(&pd, &cq).send_depth(OPS as u32).recv_depth(OPS as u32).max_inline(64);
        let srq = SrqBuilder::new(&pd, &cq, OPS as u32).create()?;
        let (own, receives) = builder.create()?;
        let on_srq = matches!(workload.name, "srq_recv" | "poll_recv");
        let qp = looped(if on_srq { builder.create_on(&srq)? } else { own })?;
        let replaying = looped(builder.clone().replay().create_send_only()?)?;
        let dc = QpBuilder::dc(&pd, &cq).send_depth(OPS as u32);
        let initiator = dc.create_initiator()?;
        let target = initiator.destination(&dc.create_target(&srq)?.endpoint())?;
        assert!(
            [qp.memory(), replaying.memory(), initiator.memory()]
                .iter()
                .all(|ring| ring.blueflame_bytes > 0)
        );
        let small = builder.send_depth(2);
        let many = (0..many)
            .map(|_| looped(small.create_send_only()?))
            .collect::<mlx5::Result<Vec<_>>>()?;

        let mut card = Card::new(&cq);
        card.add_sender(&qp);
        card.add_sender(&replaying);
        card.add_sender(&initiator);
        many.iter().for_each(|qp| card.add_sender(qp));
        card.set_receiver(if on_srq { srq.memory() } else { receives.memory() }, on_srq);
        let (payload, local, remote) =
            (std::array::from_fn(|i| i as u8 + 1), region.local(), region.remote());
        let bench = Bench {
            payload,
            local,
            remote,
            addend: 1,
            sum: 0,
            cq,
            qp,
            receives,
            srq,
            replaying,
            initiator,
            target,
            many,
            next_of_many: 0,
        };
        Ok(Self { workload, bench, card, best: Duration::MAX })
    }

    /// Posts, completes and polls one round, with `meter` around the step of interest.
    fn round<T>(&mut self, meter: impl FnOnce(&mut dyn FnMut()) -> T) -> T {
        let Self { workload, bench, card, .. } = self;
        let run = |step: Step, bench: &mut Bench| black_box(step)(bench).unwrap();
        let result = if workload.name.starts_with("poll") {
            run(workload.post, bench);
            card.run(LENGTH as u32);
            meter(&mut || run(workload.poll, bench))
        } else {
            let result = meter(&mut || run(workload.post, bench));
            card.run(LENGTH as u32);
            run(workload.poll, bench);
            result
        };
        card.assert_all_polled();
        assert_eq!(std::mem::take(&mut bench.sum), workload.sum, "{}", workload.name);
        result
    }
}

#[inline(never)]
fn time(code: &mut dyn FnMut()) -> Duration {
    // Stores still in flight belong to the round that issued them.
    fence(Ordering::SeqCst);
    let start = Instant::now();
    code();
    fence(Ordering::SeqCst);
    start.elapsed()
}

pub(crate) fn run() -> mlx5::Result<()> {
    let (flags, names): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|arg| arg.starts_with("--"));
    let chosen = workloads()
        .into_iter()
        .filter(|w| names.is_empty() || names.iter().any(|name| name == w.name));
    // Never dropped: the model would find rings that somebody else has consumed.
    let trials = chosen.map(Trial::new).collect::<mlx5::Result<Vec<_>>>()?.leak();
    assert!(!trials.is_empty(), "no workload is called {names:?}");
    for trial in trials.iter_mut() {
        (0..WARMUP_ROUNDS).for_each(|_| trial.round(|code| code()));
    }
    // Short interleaved passes give every trial a share of the quiet moments.
    let mut empty = Duration::MAX;
    let only_counts = flags.iter().any(|flag| flag == "--counts");
    for _ in 0..if only_counts { 1 } else { PASSES } {
        for trial in trials.iter_mut() {
            for _ in 0..ROUNDS_PER_PASS {
                trial.best = trial.round(time).min(trial.best);
            }
        }
        empty =
            (0..ROUNDS_PER_PASS).map(|_| time(black_box(&mut || {}))).fold(empty, Duration::min);
    }

    let rows = trials.iter_mut().map(|trial| {
        let (counts, each) = (trial.round(common::count), |total: u64| total as f64 / OPS as f64);
        json!({
            "workload": trial.workload.name,
            "impl": trial.workload.implementation,
            "instructions": each(counts.instructions),
            "ns": each(trial.best.saturating_sub(empty).as_nanos() as u64),
            "sfence": each(counts.sfence),
            "lfence": each(counts.lfence),
            "locked": each(counts.locked),
        })
    });
    let rows: Vec<_> = rows.collect();
    match flags.iter().find_map(|flag| flag.strip_prefix("--against=")) {
        Some(peer) => report::against(&rows, peer),
        None if only_counts => report::counts(&rows),
        None if flags.iter().any(|flag| flag == "--json") => report::json(&rows),
        None => report::table(&rows),
    }
    Ok(())
}
