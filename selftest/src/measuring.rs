//! Timestamps and counters, and the options of a CQ that change only how it is written.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mlx5::{CounterSet, CqBuilder, EntrySize, Feature, Request, Timestamp};

use crate::rig::{End, Link, PATIENCE, Rig, connect, patiently};

pub(crate) fn timestamps(rig: &Rig) -> Result<String> {
    const PAUSE: Duration = Duration::from_millis(20);

    rig.require(Feature::Timestamps)?;
    let (mut near, far) = rig.ends()?;
    let device = rig.near.device();
    near.cq = CqBuilder::new(device, 256).timestamps(true).create()?;
    let Link { near, far, qp, .. } = &mut Link::new(near, far, |qp| qp)?;
    let began = Instant::now();
    let mut write = || -> Result<[Timestamp; 3]> {
        let posted = device.clock()?;
        qp.post(Request::write(near.memory.slice(0, 64)?, far.memory.remote()).signalled())?;
        let next = || Ok(near.cq.poll_timed()?.next().transpose()?);
        Ok([posted, patiently("a completion", next)?.1, device.clock()?])
    };
    let first = write()?;
    thread::sleep(PAUSE);
    let times = [first, write()?].concat();
    let ticks = Vec::from_iter(times.iter().map(|time| time.ticks()));
    ensure!(times.is_sorted(), "clock, completion and clock, twice, are out of order: {ticks:?}");
    // There is no lower bound, as a busy model's clock falls behind.
    let (counted, passed) = (times[5].since(times[0]), began.elapsed());
    ensure!(
        counted > Duration::ZERO && counted < 2 * passed,
        "the clock counted {counted:?} in {passed:?}"
    );
    Ok(format!(
        "each completion lies between two readings of the clock; the last took {:?}",
        times[4].since(times[3])
    ))
}

pub(crate) fn counters(rig: &Rig) -> Result<String> {
    const WRITES: u32 = 5;

    let (ours, theirs) = (CounterSet::new(rig.near.device())?, CounterSet::new(rig.far.device())?);
    let (mut near, mut far) = rig.ends()?;
    let (peer, mut receives) = far.rc().counters(&theirs).create()?;
    let (mut qp, _peer) = connect(near.rc().counters(&ours).create_send_only()?, peer)?;
    let write = Request::write(near.memory.slice(0, 1000)?, far.memory.remote()).signalled();
    for _ in 0..WRITES {
        qp.post(write)?;
        near.expect(0)?;
    }
    qp.post(Request::send(()).signalled())?;
    patiently("an RNR NAK to be counted", || {
        Ok((ours.read()?.rnr_nak_retry_err > 0).then_some(()))
    })?;
    receives.post((), 1)?;
    far.expect(1)?;
    near.expect(0)?;
    let (sent, served) = (ours.read()?, theirs.read()?);
    ensure!(
        served.rx_write_requests == WRITES && served.out_of_buffer > 0 && sent.req_cqe_error == 0,
        "after {WRITES} writes and a send that had to wait: {sent:?} and {served:?}"
    );

    // Queues without a set count in their port's. A card may keep its own traffic from the port.
    let [sender, receiver] = [rig.near.device(), rig.far.device()];
    let before = (sender.counters()?, receiver.counters()?);
    let Link { near, far, qp, .. } = &mut rig.link(|qp| qp)?;
    qp.post(Request::write(near.memory.slice(0, 1000)?, far.memory.remote()).signalled())?;
    near.expect(0)?;
    patiently("the ports to count a write", || {
        let (sent, served) = (sender.counters()?, receiver.counters()?);
        let crossed = sent.sent_bytes > before.0.sent_bytes
            && served.received_bytes > before.1.received_bytes;
        let writes = served.queues.since(&before.1.queues).rx_write_requests;
        Ok((writes > 0 && (crossed || sender == receiver)).then_some(()))
    })?;
    Ok("two sets count writes, a missing receive and its RNR NAK; the ports count a write".into())
}

pub(crate) fn cq_moderation(rig: &Rig) -> Result<String> {
    let Link { near, far, qp, .. } = &mut rig.link(|qp| qp)?;
    near.cq.moderate(4, Duration::from_micros(500))?;
    let write = Request::write(near.memory.slice(0, 64)?, far.memory.remote()).signalled();
    // First too few completions for the count, and then enough.
    for burst in [1, 8] {
        (0..burst).try_for_each(|cookie| qp.post(write.cookie(cookie)))?;
        for cookie in 0..burst {
            ensure!(near.cq.wait(Some(PATIENCE))?, "a moderated CQ never woke its sleeper");
            near.expect(cookie)?;
        }
    }
    Ok("a moderated CQ wakes its sleeper for one completion, and for many".into())
}

pub(crate) fn padded_cqes(rig: &Rig) -> Result<String> {
    let padded = |pd| -> Result<End> {
        let end = End::new(pd)?;
        let builder = CqBuilder::new(end.pd.device(), 300).entry_size(EntrySize::Bytes128);
        Ok(End { cq: builder.padded(true).create()?, ..end })
    };
    let link = &mut Link::new(padded(&rig.near)?, padded(&rig.far)?, |qp| qp)?;
    let Link { near, far, qp, receives, .. } = link;
    for round in 0..20 {
        let bytes = near.fill(0, 10 * round, round)?;
        receives.post(far.memory.slice(0, 200)?, round)?;
        qp.post(Request::send(near.memory.slice(0, 10 * round)?).cookie(round).signalled())?;
        near.expect(round)?;
        far.expect(round)?;
        far.holds(0, &bytes)?;
    }
    Ok("sends and receives complete in padded entries of 128 bytes".into())
}
