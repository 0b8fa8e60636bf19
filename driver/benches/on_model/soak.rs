//! Ten million mixed operations over a bad link. Every result is checked, and memory is watched.

use std::time::Duration;

use fastrand::Rng;
use mlx5::sim::{Fabric, LinkFault, Traffic};
use mlx5::{Access, Mtu, Region, Request, SrqBuilder};

use super::meter::{heap, resident};
use super::{Node, Result, connect};

const OPERATIONS: u64 = 10_000_000;
const QPS: u64 = 8;
/// Operations in flight together, each with a slot of memory at both ends.
const ROUND: u64 = 200;
const SLOT: u64 = 2560;
const REPORTS: u64 = 5;
/// Where the counter of the atomics is.
const COUNTER: u64 = ROUND * SLOT;

pub(crate) fn run() -> Result {
    let (fabric, mut rng) = (Fabric::stepped(1), Rng::with_seed(1));
    let node = || Node::new(&fabric, 4096, COUNTER as usize + 8);
    let (mut a, mut b) = (node()?, node()?);
    let mut srq = SrqBuilder::new(&b.pd, &b.cq, ROUND as u32).create()?;
    let [near, far] = [&a, &b].map(|node| node.rc().send_depth(64).mtu(Mtu::Bytes1024));
    let pair = |_| connect(near.create_send_only()?, far.create_on(&srq)?);
    let mut pairs = (0..QPS).map(pair).collect::<Result<Vec<_>>>()?;
    let late = LinkFault::delay(Duration::from_micros(50));
    for fault in [LinkFault::drop(), LinkFault::duplicate(), late] {
        a.function.add_link_fault(fault.one_in(200));
    }
    let inbox = Region::new(&b.pd, COUNTER as usize, Access::LOCAL_WRITE)?;
    (0..ROUND).try_for_each(|slot| srq.post(inbox.slice(slot * SLOT, SLOT).unwrap(), slot))?;
    let mut noise = vec![0; 1 << 16];
    rng.fill(&mut noise);

    println!("  operations     packets      faults   heap, KiB  resident, KiB");
    let mut counted = 0;
    for first in (0..OPERATIONS).step_by(ROUND as usize) {
        // For each slot: its kind, and the bytes that are to arrive.
        let mut plan = Vec::new();
        for slot in 0..ROUND {
            let longest = if rng.u8(..16) == 0 { SLOT } else { 64 };
            let (kind, len, at) = (rng.u8(..4), rng.u64(1..=longest), slot * SLOT);
            let bytes = &noise[rng.usize(..noise.len() - SLOT as usize)..][..len as usize];
            let (local, remote) = (a.memory.slice(at, len)?, b.memory.remote().slice(at, len)?);
            (if kind == 0 { &b } else { &a }).memory.write(at, bytes)?;
            let (qp, cookie) = (&mut pairs[(slot % QPS) as usize][0], first + slot);
            match kind {
                0 => qp.post(Request::read(local, remote).cookie(cookie).signalled()),
                1 => qp.post(Request::write(local, remote).cookie(cookie).signalled()),
                2 => {
                    qp.post(Request::send(local).immediate(slot as u32).cookie(cookie).signalled())
                }
                _ => {
                    let word = b.memory.remote().slice(COUNTER, 8)?;
                    let add = Request::fetch_add(a.memory.slice(at, 8)?, word, 1);
                    qp.post(add.cookie(cookie).signalled())
                }
            }?;
            plan.push((kind, bytes));
        }
        while fabric.skip_to_timer() {}

        let cookies = a.cq.poll().map(|completion| Ok(completion?.cookie()));
        let mut cookies = cookies.collect::<Result<Vec<_>>>()?;
        cookies.sort_unstable();
        assert!(cookies.into_iter().eq(first..first + ROUND), "each completes once");
        let mut received = vec![None; ROUND as usize];
        for completion in Vec::from_iter(b.cq.poll()) {
            let completion = completion?;
            let (buffer, slot) = (completion.cookie(), completion.immediate().ok_or("no slot")?);
            let bytes = inbox.to_vec(buffer * SLOT, completion.byte_len() as usize)?;
            assert_eq!(received[slot as usize].replace(bytes), None, "no send arrives twice");
            srq.post(inbox.slice(buffer * SLOT, SLOT)?, buffer)?;
        }
        let mut fetched = Vec::new();
        for ((slot, (kind, bytes)), received) in (0..).zip(plan).zip(received) {
            match kind {
                0 => assert_eq!(a.memory.to_vec(slot * SLOT, bytes.len())?, bytes),
                1 => assert_eq!(b.memory.to_vec(slot * SLOT, bytes.len())?, bytes),
                2 => assert_eq!(received.as_deref(), Some(bytes)),
                _ => {
                    let mut word = [0; 8];
                    a.memory.read(slot * SLOT, &mut word)?;
                    fetched.push(u64::from_ne_bytes(word));
                }
            }
        }
        fetched.sort_unstable();
        let before = counted;
        counted += fetched.len() as u64;
        assert!(fetched.into_iter().eq(before..counted), "each atomic is applied once");

        if (first + ROUND).is_multiple_of(OPERATIONS / REPORTS) {
            let Traffic { packets, faults, .. } = a.function.traffic();
            let (done, heap, resident) = (first + ROUND, heap(), resident()?);
            println!("{done:>12}{packets:>12}{faults:>12}{heap:>12}{resident:>15}");
        }
    }
    assert_eq!([a, b].map(|node| node.function.take_violations()), [[], []]);
    println!("Nothing was lost.");
    Ok(())
}
