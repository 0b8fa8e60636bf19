//! Keys that stand for other keys, and keys at addresses of the caller's.

use anyhow::{Result, ensure};
use mlx5::prm::CqeSyndrome;
use mlx5::{Access, IndirectRegion, Region, RegionBuilder, RemoteSlice, Request, Window};

use crate::rig::{Link, Rig, pattern, same};

pub(crate) fn indirect_key(rig: &Rig) -> Result<String> {
    let mut link = rig.link(|qp| qp.max_key_parts(4))?;
    let Link { near, far, qp, receives, .. } = &mut link;
    let other = Region::new(&far.pd, 5000, Access::LOCAL_WRITE)?;
    let parts = [far.memory.slice(9000, 100)?, other.local(), far.memory.slice(1, 900)?];
    let joined = IndirectRegion::new(&far.pd, &parts, Access::REMOTE_WRITE)?;
    let mut gathered = IndirectRegion::with_capacity(&near.pd, 4)?;
    for round in 0..3 {
        let (head, tail) = (near.fill(50_000 + round, 2500, round)?, near.fill(7, 3500, !round)?);
        let parts = [near.memory.slice(50_000 + round, 2500)?, near.memory.slice(7, 3500)?];
        receives.post((), round)?;
        qp.post(gathered.map(&parts, Access::empty())?)?;
        qp.post(
            Request::write(gathered.local(), joined.remote())
                .immediate(0)
                .cookie(round)
                .signalled(),
        )?;
        near.expect(round)?;
        far.expect(round)?;
        let landed =
            [far.memory.to_vec(9000, 100)?, other.to_vec(0, 5000)?, far.memory.to_vec(1, 900)?];
        same(&landed.concat(), &[head, tail].concat())?;
    }
    Ok("writes from a key mapped by request to a key joined by command".into())
}

pub(crate) fn memory_window(rig: &Rig) -> Result<String> {
    let mut link = rig.link(|qp| qp.max_key_parts(1))?;
    let Link { near, far, qp, peer, receives } = &mut link;
    let private = Region::new(&far.pd, 4096, Access::LOCAL_WRITE)?;
    let mut window = Window::new(&far.pd)?;
    let source = near.memory.slice(0, 100)?;
    for (offset, closed_by_peer) in [(200, true), (1000, false)] {
        peer.post(window.bind(private.slice(offset, 100)?, Access::REMOTE_WRITE)?.signalled())?;
        far.expect(0)?;
        let bytes = near.fill(0, 100, offset)?;
        receives.post((), offset)?;
        qp.post(Request::write(source, window.remote()))?;
        match closed_by_peer {
            true => qp.post(Request::send_invalidate((), window.remote()))?,
            false => qp.post(Request::send(()))?,
        }
        let closed = far.expect(offset)?.invalidated_key();
        ensure!(
            closed == closed_by_peer.then(|| window.remote().key()),
            "the send closed {closed:x?}"
        );
        same(&private.to_vec(offset, 100)?, &bytes)?;
        near.drain(qp)?;
    }
    peer.post(window.invalidate().signalled())?;
    far.expect(0)?;
    near.fill(0, 100, 0)?;
    qp.post(Request::write(source, window.remote()))?;
    let error = near.failure()?;
    ensure!(
        error.syndrome() == Some(CqeSyndrome::REMOTE_ACCESS_ERR),
        "on a closed window: {error}"
    );
    same(&private.to_vec(1000, 100)?, &pattern(1000, 100))?;
    Ok("bound, written, closed by the peer and by its owner, and then refused".into())
}

pub(crate) fn virtual_address(rig: &Rig) -> Result<String> {
    const LEN: u64 = 10_000;
    const CHOSEN: u64 = 0x7_0000_0123;

    let mut link = rig.link(|qp| qp)?;
    let Link { near, far, qp, peer, receives } = &mut link;
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let builder = || RegionBuilder::new(&far.pd, access);
    let adopted = builder().virtual_address().adopt(vec![0; LEN as usize])?;
    let pointer = adopted.as_ptr().addr().get() as u64;
    let regions = [
        (adopted, pointer),
        (builder().address(0).allocate(LEN as usize)?, 0),
        (builder().address(CHOSEN).allocate(LEN as usize)?, CHOSEN),
    ];
    for (round, (region, address)) in (0..).zip(&regions) {
        // As a peer on verbs knows it: by one address, and a key for each card.
        let known = |region: &Region| RemoteSlice::new(*address, LEN, region.remote().key());
        let bytes = near.fill(0, LEN, round)?;
        receives.post((), round)?;
        qp.post(Request::write(near.memory.slice(0, LEN)?, known(region)).immediate(0))?;
        far.expect(round)?;
        same(&region.to_vec(0, bytes.len())?, &bytes)?;
        let first = region.word::<u8>(0)?.load();
        ensure!(first == bytes[0], "the first byte reads as {first:#04x} in place");

        let twin = region.share(&near.pd, access)?;
        peer.post(Request::read(far.memory.slice(0, LEN)?, known(&twin)).signalled())?;
        far.expect(0)?;
        far.holds(0, &bytes)?;

        // Its own requests use the other key.
        peer.post(Request::write(region.local(), near.memory.remote().slice(LEN, LEN)?))?;
        peer.post(Request::read(far.memory.slice(0, 1)?, near.memory.remote()).signalled())?;
        far.expect(0)?;
        near.holds(LEN, &bytes)?;
    }

    let [_, (region, _), _] = regions;
    let stale = region.local();
    drop(region);
    let _heir = RegionBuilder::new(&far.pd, access).address(0).allocate(LEN as usize)?;
    peer.post(Request::write(stale, near.memory.remote()))?;
    let error = far.failure()?;
    ensure!(error.syndrome() == Some(CqeSyndrome::LOCAL_PROT_ERR), "with a stale slice: {error}");
    Ok("a virtual address and two chosen ones, each on both ends; a stale slice fails".into())
}
