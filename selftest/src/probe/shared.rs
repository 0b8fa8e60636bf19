//! Shared receive queues: their events, and the buffers of a QP that leaves.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx5::{Event, Request, SrqBuilder};

use super::bare;
use super::lab::Lab;
use crate::rig::connect;

pub(super) fn srq_events(lab: &Lab) -> Result<()> {
    let (mut near, mut far) = lab.ends()?;
    let events = lab.device().events();
    let mut srq = SrqBuilder::new(&far.pd, &far.cq, 4).create()?;
    let (mut qp, _peer) =
        connect(lab.rc(&near).create_send_only()?, lab.rc(&far).create_on(&srq)?)?;
    (0..2).try_for_each(|_| srq.post(far.memory.local(), 0))?;
    srq.handle().arm_low_water(2)?;
    for _ in 0..2 {
        qp.post(Request::send(()).signalled())?;
        near.expect(0)?;
        far.expect(0)?;
    }
    let seen = lab.sees(&events, Event::SrqLowWater(srq.handle().number()))?;
    lab.quirk("no-srq-events", !seen);
    ensure!(seen, "no event came within {:?} of the last buffer's use", lab.patience);
    lab.note("the event came");
    Ok(())
}

pub(super) fn srq_flush(lab: &Lab) -> Result<()> {
    const BUFFERS: usize = 3;
    let (mut near, mut far) = lab.ends()?;
    let events = lab.device().events();
    let mut srq = SrqBuilder::new(&far.pd, &far.cq, 4).create()?;
    (0..BUFFERS).try_for_each(|_| srq.post(far.memory.local(), 0))?;
    let pair = |near, far| {
        connect(
            lab.rc(near).send_slices(2).rnr_retries(0).create_send_only()?,
            lab.rc(far).create_on(&srq)?,
        )
    };
    let ((mut qp, peer), (mut second, _peer)) = (pair(&near, &far)?, pair(&near, &far)?);
    let start = bare::query(&peer)?.next_rcv_psn();
    qp.post(Request::send(&lab.cut_short(near.memory.slice(0, 64 << 10)?)?[..]).signalled())?;
    near.failure()?;
    let packets = bare::query(&peer)?.next_rcv_psn().wrapping_sub(start);
    lab.note(format_args!("{packets} packets of a long send had come"));

    let began = Instant::now();
    peer.fail()?;
    let (returned, at_return) = (began.elapsed(), bare::entries(&far.cq).len());
    let seen = lab.sees(&events, Event::QpLastReceive(peer.number()))?;
    let (raised, at_event) = (began.elapsed(), bare::entries(&far.cq).len());
    lab.note(format_args!("2ERR returned after {returned:.0?} with {at_return} flushed"));
    lab.quirk("no-last-wqe-event", !seen);
    ensure!(seen, "no last-WQE event came within {:?}", lab.patience);
    lab.note(format_args!("the event came after {raised:.0?} with {at_event} flushed"));

    for _ in 0..at_event {
        far.failure()?;
    }
    for left in (1..=BUFFERS.saturating_sub(at_event)).rev() {
        second.post(Request::send(()).signalled())?;
        near.expect(0).with_context(|| format!("{left} of {BUFFERS} buffers are lost"))?;
    }
    lab.note(format_args!("all {BUFFERS} buffers are accounted for"));
    Ok(())
}
