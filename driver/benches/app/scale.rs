//! The time to poll one completion from each of many QPs, in shuffled order, as `peer_real scale` has it.

use std::time::{Duration, Instant};

use anyhow::Result;
use mlx5::sim::Fabric;
use mlx5::{Access, Cq, QpBuilder, Region, Request};

use super::rig::{Random, domain, forever, looped};
use crate::common::Card;

const DEPTH: u32 = 16;

/// Callgrind can count its cache misses by this name.
#[inline(never)]
fn poll_crowd(cq: &mut Cq) -> u64 {
    cq.poll().map(|completion| completion.unwrap().cookie()).sum()
}

/// The nanoseconds for a completion, in the quickest of 20 rounds.
fn measure(size: usize) -> Result<f64> {
    let pd = domain(&Fabric::stepped(0))?;
    let cq = forever(Cq::new(pd.device(), size as u32 * DEPTH)?);
    let region = forever(Region::new(&pd, 8, Access::REMOTE)?);
    let builder = QpBuilder::rc(&pd, cq).send_depth(DEPTH);
    let qps = (0..size).map(|_| looped(builder.create_send_only()?));
    let qps = forever(qps.collect::<mlx5::Result<Vec<_>>>()?);
    let (mut card, mut order) = (Card::new(cq), Vec::from_iter(0..size));
    qps.iter().for_each(|qp| card.add_sender(qp));
    Random::new().shuffle(&mut order);

    let write = Request::write(region.local(), region.remote()).cookie(1).signalled();
    let mut best = Duration::MAX;
    for _ in 0..20 {
        order.iter().try_for_each(|&at| qps[at].post(write))?;
        card.run_senders(order.iter().copied());
        let start = Instant::now();
        assert_eq!(poll_crowd(cq), size as u64);
        best = best.min(start.elapsed());
    }
    Ok(best.as_nanos() as f64 / size as f64)
}

pub(super) fn run() -> Result<()> {
    println!("QPs\tns a completion\tof the first");
    let mut first = None;
    for size in [1000, 10_000, 100_000] {
        let time = measure(size)?;
        println!("{size}\t{time:.1}\t{:.2}", time / *first.get_or_insert(time));
    }
    Ok(())
}
