//! Polling the completions of requests.

use std::hint::black_box;

use anyhow::Result;
use mlx5::sim::Fabric;
use mlx5::{Access, Completion, CompletionError, Cq, CqBuilder, Qp, QpBuilder, Region, Request};

use super::posts::write;
use super::rig::{BATCH, Job, OPS, Row, domain, drain, jobs, looped, played};
use crate::common::{Counts, count};

/// What a wrapper in the manner of verbs hands up.
#[derive(Debug, Default, Clone, Copy)]
#[expect(dead_code, reason = "filling it in is the work")]
struct Summary {
    cookie: u64,
    kind: u8,
    len: u32,
    queue: u32,
    immediate: Option<u32>,
}

#[inline(never)]
pub(super) fn cookies(cq: &mut Cq, sum: &mut u64) -> usize {
    let mut polled = 0;
    for completion in cq.poll().take(BATCH) {
        *sum += completion.unwrap().cookie();
        polled += 1;
    }
    polled
}

#[inline(never)]
fn summaries(cq: &mut Cq, out: &mut [Summary; BATCH]) -> Result<usize, Box<CompletionError>> {
    let mut polled = 0;
    for (summary, completion) in out.iter_mut().zip(cq.poll()) {
        let done = completion?;
        let (cookie, kind, len) = (done.cookie(), done.kind() as u8, done.byte_len());
        *summary = Summary { cookie, kind, len, queue: done.queue(), immediate: done.immediate() };
        polled += 1;
    }
    Ok(polled)
}

#[inline(never)]
fn handled(cq: &mut Cq, sum: &mut u64) -> usize {
    let handler: fn(&Completion, &mut u64) = black_box(|done, sum| *sum += done.cookie());
    let mut polled = 0;
    for completion in cq.poll().take(BATCH) {
        handler(&completion.unwrap(), sum);
        polled += 1;
    }
    polled
}

#[inline(never)]
fn replies(cq: &mut Cq, sum: &mut u64) -> usize {
    let mut polled = 0;
    for completion in cq.poll().take(BATCH) {
        let done = completion.unwrap();
        *sum += done.cookie() + done.reply().map_or(0, |reply| u64::from(reply[0]) + 1000);
        polled += 1;
    }
    polled
}

/// The counts for an empty poll, for a poll that finds one CQE, and for full batches.
fn at_each_load(poll: &mut dyn FnMut(&mut Cq) -> usize) -> Result<[Counts; 3]> {
    let (app, cq, mut card) = played(true, |qp| qp)?;
    let jobs = Vec::from_iter(jobs(4096, 1).into_iter().map(|job| Job { signalled: true, ..job }));
    let poll = black_box(poll);
    poll(cq);
    let empty = count(&mut || (0..OPS).for_each(|_| _ = black_box(poll(cq))));
    let alone = |job| {
        write(app, job).unwrap();
        card.run(0);
        count(&mut || assert!(poll(cq) == 1))
    };
    let alone = jobs.iter().map(alone).sum();
    jobs.iter().try_for_each(|job| write(app, job))?;
    card.run(0);
    Ok([empty, alone, count(&mut || assert!(drain(|| poll(cq)) == OPS))])
}

/// Counts the second of two rounds whose CQEs the model writes.
fn on_the_model(
    compressed: bool,
    post: fn(&mut Qp, &Region) -> Result<()>,
    poll: fn(&mut Cq, &mut u64) -> usize,
    least_sum: u64,
) -> Result<Counts> {
    let fabric = Fabric::stepped(0);
    let pd = domain(&fabric)?;
    let mut cq = CqBuilder::new(pd.device(), 1024).compressed(compressed).create()?;
    let region = Region::new(&pd, 4096, Access::REMOTE)?;
    let builder = QpBuilder::rc(&pd, &cq).send_depth(512).replies_in_completions(!compressed);
    let (mut qp, mut counts) = (looped(builder.create_send_only()?)?, Counts::default());
    for _ in 0..2 {
        (0..OPS).try_for_each(|_| post(&mut qp, &region))?;
        fabric.run_until_idle();
        let sum = &mut 0;
        counts = count(&mut || assert!(drain(|| poll(&mut cq, sum)) == OPS));
        assert!(*sum >= least_sum * OPS as u64);
    }
    Ok(counts)
}

pub(super) fn rows() -> Result<Vec<Row>> {
    let (sum, out) = (&mut 0, &mut [Summary::default(); BATCH]);
    let [empty, alone, many] = at_each_load(&mut |cq| cookies(cq, sum))?;
    let [.., summarized] = at_each_load(&mut |cq| summaries(cq, out).unwrap())?;
    let [.., handled] = at_each_load(&mut |cq| handled(cq, sum))?;
    fn ends(region: &Region) -> Result<(mlx5::LocalSlice, mlx5::RemoteSlice)> {
        Ok((region.slice(0, 8)?, region.remote().slice(64, 8)?))
    }
    let read = |qp: &mut Qp, region: &Region| {
        let (local, remote) = ends(region)?;
        Ok(qp.post(Request::read(local, remote).signalled())?)
    };
    let add = |qp: &mut Qp, region: &Region| {
        let (local, remote) = ends(region)?;
        Ok(qp.post(Request::fetch_add(local, remote, 1).signalled())?)
    };
    let write = |qp: &mut Qp, region: &Region| {
        let (local, remote) = ends(region)?;
        Ok(qp.post(Request::write(local, remote).cookie(1).signalled())?)
    };
    let (burst, replied) = ("16 CQEs, each", |post| on_the_model(false, post, replies, 1000));
    Ok(vec![
        Row::new("empty poll", "empty", empty),
        Row::new("poll that finds one", "one CQE", alone),
        Row::new("completion, for its cookie", burst, many),
        Row::new("completion, into a summary", burst, summarized),
        Row::new("completion, to a handler", burst, handled),
        Row::new("completion, compressed", "", on_the_model(true, write, cookies, 1)?),
        Row::new("read's reply in the CQE", "8 B read reply in CQE", replied(read)?),
        Row::new("atomic's reply in the CQE", "fetch_add reply in CQE", replied(add)?),
    ])
}
