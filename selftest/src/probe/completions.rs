//! The contents and number of CQEs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5::prm::zerocopy::IntoBytes;
use mlx5::prm::{Cqe64, CqeFormat, CqeSyndrome, ErrCqe};
use mlx5::{Cq, Feature, QpBuilder, Request};

use super::bare::{self, Bench};
use super::lab::{Lab, within};
use crate::rig::{Link, connect};

pub(super) fn flush_order(lab: &Lab) -> Result<()> {
    let impatient = |qp: QpBuilder| qp.retries(0).ack_timeout(Duration::from_millis(20));
    let Link { near, far, mut qp, peer, .. } = lab.link(impatient)?;
    peer.fail()?;
    let mut batch = qp.batch();
    for n in 0..4 {
        batch.push(
            Request::write(near.memory.slice(0, 8)?, far.memory.remote()).signalled_if(n == 3),
        )?;
    }
    drop(batch);
    let mut entries = bare::awaited(&near.cq, 1)?;
    while entries.last().is_some_and(|last| last.wqe_counter() < 3) {
        entries = bare::awaited(&near.cq, entries.len() + 1)?;
    }
    let syndrome = |cqe| bare::as_error(cqe).map(|error| error.syndrome());
    let found = Vec::from_iter(entries.iter().map(|cqe| (cqe.wqe_counter(), syndrome(cqe))));
    let named = found.iter().map(|(index, syndrome)| match syndrome {
        Some(syndrome) => format!("{index} {syndrome}"),
        None => format!("{index} success"),
    });
    lab.note(format_args!(
        "four writes to a dead peer, the last signalled, gave {}",
        Vec::from_iter(named).join(", ")
    ));
    let (first, flush) =
        (Some(CqeSyndrome::TRANSPORT_RETRY_EXC_ERR), Some(CqeSyndrome::WR_FLUSH_ERR));
    lab.quirk("flushes-only-signalled", found == [(0, first), (3, flush)]);
    ensure!(
        found == [(0, first), (1, flush), (2, flush), (3, flush)],
        "replay would miss requests"
    );
    Ok(())
}

pub(super) fn atomic_reply_order(lab: &Lab) -> Result<()> {
    const VALUE: u64 = 0x0102_0304_0506_0708;
    let caps = lab.device().caps();
    caps.require(Feature::Atomics)?;
    let Link { near, far, mut qp, peer: _peer, .. } =
        lab.link(|qp| qp.replies_in_completions(true))?;
    lab.note(format_args!(
        "results in memory are {}",
        if caps.atomics_in_host_order() { "in the host's order" } else { "big-endian" }
    ));
    far.memory.write(0, &VALUE.to_ne_bytes())?;
    qp.post(Request::fetch_add(near.memory.slice(0, 8)?, far.memory.remote(), 1).signalled())?;
    let cqe = bare::awaited(&near.cq, 1)?[0];
    bare::succeeded(&cqe)?;
    ensure!(cqe.format() == CqeFormat::SCATTER_32, "the result is not in the CQE");
    let bytes = &cqe.scatter_32()[..size_of::<u64>()];
    lab.quirk("host-order-replies", bytes == VALUE.to_le_bytes());
    ensure!(bytes == VALUE.to_be_bytes(), "the CQE has 1 to 8 as {bytes:?}");
    lab.note("that in the CQE is big-endian");
    Ok(())
}

pub(super) fn cqe_signature(lab: &Lab) -> Result<()> {
    const COUNT: usize = 8;
    let Link { near, mut qp, far: _far, peer: _peer, .. } = lab.link(|qp| qp)?;
    let mut bench = Bench::new(&mut qp, &near.cq);
    (0..COUNT).try_for_each(|_| bench.nop())?;
    let entries = bare::entries(&near.cq);
    let fold = |cqe: &Cqe64| cqe.as_bytes().iter().fold(0, |sum, byte| sum ^ byte);
    let sums = Vec::from_iter(entries.iter().map(fold));
    lab.quirk("no-cqe-signature", entries.iter().all(|cqe| cqe.signature() == 0));
    let found = format!("the bytes of the first {COUNT} CQEs fold to {sums:02x?}");
    ensure!(sums.iter().zip(0..).all(|(&sum, index): (_, u8)| sum == !index), found);
    lab.note(found);
    Ok(())
}

pub(super) fn vendor_syndromes(lab: &Lab) -> Result<()> {
    let mut found: Vec<(&str, ErrCqe, u8)> = Vec::new();
    let mut link = lab.link(|qp| qp.rnr_retries(0))?;
    link.qp.post(Request::send(()).signalled())?;
    found.push(("a send with no buffer", *link.near.failure()?.cqe(), 0x87));

    let Link { mut near, mut far, mut qp, peer: _peer, mut receives } = lab.link(|qp| qp)?;
    receives.post(far.memory.slice(0, 8)?, 0)?;
    qp.post(Request::send(near.memory.slice(0, 200)?).signalled())?;
    found.push(("a send to a short buffer", *near.failure()?.cqe(), 0x8a));
    found.push(("that buffer", *far.failure()?.cqe(), 0));

    let Link { mut near, mut far, mut qp, peer: _peer, mut receives } = lab.link(|qp| qp)?;
    receives.post(far.memory.local(), 0)?;
    qp.post(Request::send_invalidate((), far.memory.remote()).signalled())?;
    near.failure().context("invalidating a region")?;
    found.push(("the buffer of a send that may not invalidate its key", *far.failure()?.cqe(), 0));

    for (what, error, _) in &found {
        lab.note(format_args!("{what} gave {}", bare::codes(error)));
    }
    lab.quirk(
        "no-vendor-syndromes",
        found.iter().all(|(_, error, _)| error.vendor_err_synd() == 0),
    );
    for (what, error, assumed) in found {
        ensure!(error.vendor_err_synd() == assumed, "{assumed:#x} was assumed of {what}");
    }
    Ok(())
}

pub(super) fn cq_capacity(lab: &Lab) -> Result<()> {
    let (mut near, far) = lab.ends()?;
    near.cq = Cq::new(lab.device(), 16)?;
    let create = |end| lab.rc(end).send_depth(2).create_send_only();
    let (mut qp, _peer) = connect(create(&near)?, create(&far)?)?;
    let size = near.cq.memory().entries as usize;
    let mut bench = Bench::new(&mut qp, &near.cq);
    (1..size).try_for_each(|_| bench.nop())?;
    bench.post_nop()?;
    let full = within(lab.patience, || Ok((bare::entries(&near.cq).len() == size).then_some(())))?;
    lab.quirk("cq-keeps-spare", full.is_none());
    full.with_context(|| format!("a CQ of {size} entries held {}", size - 1))?;
    lab.note(format_args!("a CQ of {size} entries held {size}"));
    Ok(())
}
