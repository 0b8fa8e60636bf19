//! Fences, scatter lists and failover.

use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5::replay::{Fate, KeyMap};
use mlx5::{Access, Feature, Inline, PlacementPolicy, QpBuilder, Region, Request, Transfer};

use crate::rig::{End, Link, Rig, patiently, same};

fn out_of_order(qp: QpBuilder) -> QpBuilder {
    qp.placement(PlacementPolicy::new())
}

pub(crate) fn ordering_fence(rig: &Rig) -> Result<String> {
    const LEN: u64 = 20_000;
    const ROUNDS: u64 = 40;
    let mut link = rig.link(out_of_order)?;
    let Link { near, far, qp, receives, .. } = &mut link;
    let mut access = Access::REMOTE_WRITE;
    access.set(Access::RELAXED_ORDERING, far.pd.device().caps().supports(Feature::RelaxedOrdering));
    let target = Region::new(&far.pd, LEN as usize, access)?;
    for round in 0..ROUNDS {
        near.fill(0, LEN, round)?;
        let last = near.fill(LEN, LEN, !round)?;
        receives.post((), round)?;
        qp.post(Request::write(near.memory.slice(0, LEN)?, target.remote()))?;
        qp.fence();
        qp.post(Request::write(near.memory.slice(LEN, LEN)?, target.remote()))?;
        qp.post(Request::send(()).cookie(round).signalled())?;
        near.expect(round)?;
        far.expect(round)?;
        same(&target.to_vec(0, last.len())?, &last)?;
    }
    Ok(format!("{ROUNDS} fenced overwrites, with {}", qp.placement()))
}

/// `count` pages of the near memory from page `first` on, bound for the far one in reverse order.
fn pages(near: &End, far: &End, first: u64, count: u64) -> Result<Vec<Transfer>> {
    let page = |n| {
        let local = near.memory.slice((first + n) * PAGE, PAGE)?;
        Ok(Transfer {
            local,
            remote: far.memory.remote().slice((first + count - 1 - n) * PAGE, PAGE)?,
        })
    };
    (0..count).map(page).collect()
}

const PAGE: u64 = 3000;

fn reversed(bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(PAGE as usize).rev().flatten().copied().collect()
}

pub(crate) fn put_sgl(rig: &Rig) -> Result<String> {
    const COUNT: u64 = 64;
    let mut link = rig.link(|qp| out_of_order(qp).send_depth(COUNT as u32))?;
    let Link { near, far, qp, .. } = &mut link;
    let (bytes, list) = (near.fill(0, COUNT * PAGE, 1)?, pages(near, far, 0, COUNT)?);
    qp.put(list.iter().copied(), 1)?;
    near.expect(1)?;
    near.fill(0, COUNT * PAGE, 2)?;
    qp.get(list.iter().copied(), 2)?;
    near.expect(2)?;
    near.holds(0, &bytes)?;
    far.holds(0, &reversed(&bytes))?;
    qp.put([], 3)?;
    near.expect(3)?;
    Ok(format!("a put and a get of {COUNT} elements, and an empty one, with one completion each"))
}

pub(crate) fn put_notify(rig: &Rig) -> Result<String> {
    const COUNT: u64 = 16;
    let mut links = [rig.link(out_of_order)?, rig.link(out_of_order)?];
    let (near, far) = rig.ends()?;
    let bytes = near.fill(0, 2 * COUNT * PAGE, 1)?;
    let lists = [pages(&near, &far, 0, COUNT)?, pages(&near, &far, COUNT, COUNT)?];
    let mut lanes = Vec::new();
    for (link, list) in links.iter_mut().zip(&lists) {
        link.receives.post(link.far.memory.local(), 1)?;
        lanes.push(link.qp.lane(list, Inline(b"done"), 2));
    }
    mlx5::put_notify(&mut lanes)?;
    for ((n, link), bytes) in (0..).zip(&mut links).zip(bytes.chunks((COUNT * PAGE) as usize)) {
        link.far.expect(1)?;
        far.holds(n * COUNT * PAGE, &reversed(bytes))?;
        link.far.holds(0, b"done")?;
        link.near.expect(2)?;
    }
    Ok(format!("two lanes of {COUNT} writes, each in memory when its notice came"))
}

pub(crate) fn replay(rig: &Rig) -> Result<String> {
    let (near, far) = rig.ends()?;
    let mut link = Link::new(near, far, |qp| qp.rnr_delay(Duration::from_millis(10)).replay())?;
    let Link { near, far, qp, peer, receives } = &mut link;
    let bytes = near.fill(0, 9 * PAGE, 1)?;
    // The second send finds no receive, so the connection is stuck there when it fails.
    receives.post(far.memory.slice(20 * PAGE, 8)?, 1)?;
    qp.put(pages(near, far, 0, 4)?, 1)?;
    qp.post(Request::send(Inline(b"first")).cookie(2).signalled())?;
    qp.post(Request::send(Inline(b"second")).cookie(3).signalled())?;
    qp.put(pages(near, far, 4, 4)?, 4)?;
    qp.fence();
    qp.post(
        Request::write(near.memory.slice(8 * PAGE, PAGE)?, far.memory.remote())
            .cookie(5)
            .signalled(),
    )?;
    qp.post(Request::send(()).cookie(6).signalled())?;
    far.expect(1)?;
    qp.fail()?;
    let receipt = peer.receipt()?;

    let mut done = Vec::new();
    patiently("the flush", || {
        done.extend(near.cq.poll().flatten().map(|completion| completion.cookie()));
        Ok(qp.drain().then_some(()))
    })?;
    let mut keys = KeyMap::new();
    keys.local(near.memory.local(), &near.memory).remote(far.memory.remote(), far.memory.remote());
    let mut plan = qp.take_outstanding()?.plan(receipt, &keys)?;
    for (request, fate) in plan.settled() {
        ensure!(fate == Fate::Delivered, "request {} is {fate:?}", request.cookie());
        done.push(request.cookie());
    }
    ensure!(done == [1, 2], "requests {done:?} completed before the failover, and not 1 and 2");

    let mut spare = rig.link(|qp| qp)?;
    spare.receives.post(far.memory.slice(21 * PAGE, 8)?, 3)?;
    spare.receives.post((), 6)?;
    plan.reissue(&mut spare.qp)?;
    (3..=6).try_for_each(|cookie| spare.near.expect(cookie).map(drop))?;
    [3, 6].into_iter().try_for_each(|cookie| spare.far.expect(cookie).map(drop))?;
    let page = PAGE as usize;
    far.holds(
        0,
        &[&bytes[8 * page..], &reversed(&bytes[..3 * page]), &reversed(&bytes[4 * page..8 * page])]
            .concat(),
    )?;
    far.holds(20 * PAGE, b"first")?;
    far.holds(21 * PAGE, b"second")?;
    Ok("two requests had arrived; four were read from the ring and reissued on another QP".into())
}
