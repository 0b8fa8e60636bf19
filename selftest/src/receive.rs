//! Shared receive queues, and the forms that a completion can take.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5::prm::CqeFormat;
use mlx5::{Bytes, CqBuilder, EntrySize, Request, SrqBuilder, Strides, Striding, Topology};
use mlx5::{Feature, Inline, Wake};
use rustix::event::{PollFd, PollFlags, poll};

use crate::rig::{End, Link, PATIENCE, Rig, connect, pattern, same};

const SENDERS: usize = 3;
const MESSAGES: u64 = 300;

/// Sends messages of the lengths that `len_of` gives from several QPs to one inbox, and holds a
/// few at a time. Returns how many came within their CQE.
fn exchange(
    near: &mut End,
    far: &mut End,
    topology: Topology,
    len_of: fn(u64) -> u64,
) -> Result<u64> {
    let mut inbox =
        SrqBuilder::new(&far.pd, &far.cq, 12).prefer(&[topology]).create_inbox(Bytes::new(8192))?;
    let pair =
        |_| connect(near.rc().create_send_only()?, far.rc().send_depth(2).create_on(&inbox)?);
    let mut pairs = (0..SENDERS).map(pair).collect::<Result<Vec<_>>>()?;
    let mut scattered = 0;
    for first in (0..MESSAGES).step_by(SENDERS) {
        for (n, (qp, _)) in (first..).zip(&mut pairs) {
            let offset = (n - first) * 8192;
            near.fill(offset, len_of(n), n)?;
            qp.post(
                Request::send(near.memory.slice(offset, len_of(n))?)
                    .immediate(n as u32)
                    .signalled(),
            )?;
        }
        let mut held = Vec::new();
        for _ in 0..SENDERS {
            near.expect(0)?;
            let completion = far.expect(0)?;
            scattered += u64::from(completion.cqe().format() != CqeFormat::PLAIN);
            let n = completion.immediate().context("the immediate is missing")?;
            held.push((u64::from(n), completion.into_message().context("the message is missing")?));
        }
        held.sort_by_key(|&(n, _)| std::cmp::Reverse(n));
        for (want, (n, message)) in (first..first + SENDERS as u64).rev().zip(held) {
            ensure!(n == want, "message {n} came in place of {want}");
            same(inbox.bytes(&message), &pattern(n, len_of(n)))
                .with_context(|| format!("message {n}"))?;
            inbox.release(message);
        }
    }
    Ok(scattered)
}

fn mixed_sizes(rig: &Rig, topologies: &[Topology]) -> Result<String> {
    for &topology in topologies {
        let (mut near, mut far) = rig.ends()?;
        exchange(&mut near, &mut far, topology, |n| {
            [0, 20, 256, 257, 1500, 4097, 8192][n as usize % 7]
        })?;
    }
    let names: Vec<_> = topologies.iter().map(ToString::to_string).collect();
    Ok(format!("{MESSAGES} messages of 0 to 8192 bytes from {SENDERS} QPs: {}", names.join(", ")))
}

pub(crate) fn srq_list(rig: &Rig) -> Result<String> {
    mixed_sizes(rig, &[Topology::List])
}

pub(crate) fn srq_cyclic(rig: &Rig) -> Result<String> {
    mixed_sizes(rig, &[Topology::Cyclic, Topology::EmulatedCyclic])
}

pub(crate) fn srq_message_based(rig: &Rig) -> Result<String> {
    rig.far.device().caps().require(Feature::MessageBasedRc)?;
    mixed_sizes(rig, &[Topology::MessageBased(Striding::new(Bytes::new(256), Strides::new(128)))])
}

pub(crate) fn scatter_to_cqe(rig: &Rig) -> Result<String> {
    rig.require(Feature::ScatterToCqe)?;
    for (size, fits) in [(EntrySize::Bytes64, 32), (EntrySize::Bytes128, 64)] {
        let (mut near, mut far) = rig.ends()?;
        for end in [&mut near, &mut far] {
            end.cq = CqBuilder::new(end.pd.device(), 900).entry_size(size).create()?;
        }
        let scattered = exchange(&mut near, &mut far, Topology::List, |n| 1 + n % 70)?;
        ensure!(scattered > 0, "no message came within a CQE of {} bytes", size as u32);

        let mut link = Link::new(near, far, |qp| qp.replies_in_completions(true))?;
        let bytes = link.far.fill(0, fits, fits)?;
        link.qp.post(
            Request::read(link.near.memory.slice(0, fits)?, link.far.memory.remote()).signalled(),
        )?;
        same(
            link.near.expect(0)?.reply().context("the read's data is not in its completion")?,
            &bytes,
        )?;
    }
    Ok("messages and read replies within CQEs of 64 and 128 bytes".into())
}

pub(crate) fn cqe_compression(rig: &Rig) -> Result<String> {
    const BURST: u64 = 50;
    const BURSTS: u64 = 12;
    let (mut near, mut far) = rig.ends()?;
    for end in [&mut near, &mut far] {
        end.cq = CqBuilder::new(end.pd.device(), 2 * BURST as u32).compressed(true).create()?;
    }
    let mut link = Link::new(near, far, |qp| qp.send_depth(BURST as u32).recv_depth(BURST as u32))?;
    let Link { near, far, qp, receives, .. } = &mut link;
    for burst in 0..BURSTS {
        let bytes = near.fill(0, BURST * 128, burst)?;
        let (mut sends, len_of) = (qp.batch(), |n: u64| 1 + (n + burst) % 128);
        for n in 0..BURST {
            receives.post(far.memory.slice(n * 128, 128)?, n)?;
            sends.push(
                Request::send(near.memory.slice(n * 128, len_of(n))?).cookie(n).signalled(),
            )?;
        }
        drop(sends);
        for n in 0..BURST {
            near.expect(n)?;
            let len = u64::from(far.expect(n)?.byte_len());
            ensure!(len == len_of(n), "message {n} has {len} bytes, and not {}", len_of(n));
            far.holds(n * 128, &bytes[n as usize * 128..][..len as usize])?;
        }
    }
    Ok(format!("{BURSTS} bursts of {BURST} sends, with both CQs compressed"))
}

pub(crate) fn cq_event(rig: &Rig) -> Result<String> {
    const ROUNDS: u64 = 20;
    let Link { near: _near, mut far, mut qp, mut receives, peer: _peer } = rig.link(|qp| qp)?;
    ensure!(!far.cq.wait(Some(Duration::from_millis(20)))?, "an empty CQ woke its waiter");
    for round in 0..ROUNDS {
        let bytes = pattern(round, 16);
        receives.post(far.memory.local(), round)?;
        ensure!(far.cq.arm(Wake::Any)?, "there is a completion before anything was sent");
        qp.post(Request::send(Inline(&bytes)))?;
        // Only the event can end this wait, whereas `Cq::wait` looks at the ring first.
        let mut descriptor = [PollFd::from_borrowed_fd(far.cq.descriptor()?, PollFlags::IN)];
        ensure!(
            poll(&mut descriptor, Some(&PATIENCE.try_into()?))? == 1,
            "no event came for send {round}"
        );
        ensure!(far.cq.wait(Some(PATIENCE))?, "the event came without its completion");
        far.expect(round)?;
        far.holds(0, &bytes)?;
    }
    Ok(format!("{ROUNDS} sends, each of which made the armed CQ's descriptor readable"))
}

pub(crate) fn cq_resize(rig: &Rig) -> Result<String> {
    const BURST: u64 = 40;
    const CAPACITIES: [u32; 8] = [100, 5000, 100, 300, 100, 1000, 300, 100];
    rig.require(Feature::CqResize)?;
    let mut link = rig.link(|qp| qp.send_depth(BURST as u32).recv_depth(BURST as u32))?;
    let Link { near, far, qp, receives, .. } = &mut link;
    for (round, capacity) in (0..).zip(CAPACITIES) {
        let bytes = near.fill(0, BURST * 64, round)?;
        for n in 0..BURST {
            receives.post(far.memory.slice(n * 64, 64)?, n)?;
        }
        for n in 0..BURST {
            qp.post(Request::send(near.memory.slice(n * 64, 64)?).cookie(n).signalled())?;
        }
        // The sender's completions are still coming, and the receiver's are partly unread.
        near.cq.resize(capacity)?;
        (0..BURST).try_for_each(|n| near.expect(n).map(drop))?;
        (0..round).try_for_each(|n| far.expect(n).map(drop))?;
        far.cq.resize(capacity)?;
        (round..BURST).try_for_each(|n| far.expect(n).map(drop))?;
        far.holds(0, &bytes)?;
        let got = far.cq.capacity();
        ensure!((capacity..3 * capacity).contains(&got), "it holds {got}, for {capacity}");
        ensure!(far.cq.poll().next().is_none(), "a completion came twice");
    }
    Ok(format!("both CQs resized {} times, with completions unread", CAPACITIES.len()))
}
