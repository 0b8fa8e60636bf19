//! Device memory, strided keys and the DMA engine.

use anyhow::{Result, ensure};
use mlx5::{Access, CompletionKind, Copier, DeviceMemory, Feature, IndirectRegion, Request, Rows};

use crate::rig::{Link, Rig, pattern, same};

pub(crate) fn device_memory(rig: &Rig) -> Result<String> {
    const LEN: u64 = 512;

    rig.require(Feature::Atomics)?;
    let memory = DeviceMemory::new(rig.far.device(), 64 + LEN as usize)?;
    let region = memory.register(&rig.far, 64, LEN, Access::REMOTE)?;
    let contents = |offset, len| {
        let mut bytes = vec![0; len as usize];
        memory.read(offset, &mut bytes).map(|()| bytes)
    };
    let Link { near, far, qp, peer, .. } = &mut rig.link(|qp| qp)?;

    let bytes = pattern(1, LEN);
    memory.write(64, &bytes)?;
    qp.post(Request::read(near.memory.slice(0, LEN)?, region.remote()).signalled())?;
    near.expect(0)?;
    near.holds(0, &bytes)?;
    peer.post(Request::write(region.slice(3, 100)?, near.memory.remote()).signalled())?;
    far.expect(0)?;
    qp.post(Request::read(near.memory.slice(LEN, 1)?, region.remote()).signalled())?;
    near.expect(0)?;
    near.holds(0, &bytes[3..103])?;

    let bytes = near.fill(0, LEN, 2)?;
    let (word, result) = (region.remote().slice(8, 8)?, near.memory.slice(LEN, 8)?);
    qp.post(Request::write(near.memory.slice(0, LEN)?, region.remote()))?;
    qp.fence();
    qp.post(Request::fetch_add(result, word, 5).signalled())?;
    near.expect(0)?;
    let sum = u64::from_ne_bytes(bytes[8..16].try_into()?).wrapping_add(5).to_ne_bytes();
    same(&contents(0, 64 + LEN)?, &[&[0; 64], &bytes[..8], &sum, &bytes[16..]].concat())?;
    Ok("copied in and out, read and written by a peer, sent from, and added to".into())
}

pub(crate) fn strided_key(rig: &Rig) -> Result<String> {
    const ROWS: usize = 300;
    /// The offset, length and pitch of the rows that are taken, and of those that they go to.
    const FROM: [(usize, usize, usize); 2] = [(7, 24, 100), (40_000, 5, 5)];
    const TO: (usize, usize, usize) = (3, 29, 64);

    let Link { near, far, qp, peer, receives } = &mut rig.link(|qp| qp.max_key_parts(3))?;
    let rows = |memory: &mlx5::Region, (offset, len, pitch): (usize, usize, usize)| {
        Rows::new(memory.slice(offset as u64, (ROWS * pitch) as u64)?, len as u64, pitch as u64)
    };
    let (source, mut want) = (near.fill(0, 50_000, 1)?, far.fill(0, 20_000, 2)?);
    let mut gathered = IndirectRegion::with_capacity(&near.pd, 3)?;
    let mut scattered = IndirectRegion::with_capacity(&far.pd, 2)?;
    let to = [rows(&far.memory, TO)?];
    peer.post(scattered.map_rows(&to, ROWS as u32, Access::REMOTE_WRITE)?.signalled())?;
    far.expect(0)?;

    let from = [rows(&near.memory, FROM[0])?, rows(&near.memory, FROM[1])?];
    receives.post((), 1)?;
    qp.post(gathered.map_rows(&from, ROWS as u32, Access::empty())?)?;
    qp.post(Request::write(gathered.local(), scattered.remote()).immediate(0).signalled())?;
    near.expect(0)?;
    far.expect(1)?;
    for row in 0..ROWS {
        let parts = FROM.map(|(offset, len, pitch)| &source[offset + row * pitch..][..len]);
        want[TO.0 + row * TO.2..][..TO.1].copy_from_slice(&parts.concat());
    }
    far.holds(0, &want)?;
    Ok(format!("one write takes {ROWS} rows from two places, and spreads them out at the peer"))
}

pub(crate) fn dma_copy(rig: &Rig) -> Result<String> {
    const LEN: u64 = 10_001;
    const TO: u64 = 20_003;

    let copier = Copier::new(&rig.near)?;
    let Link { near, far, qp, receives, .. } = &mut rig.link(|qp| qp.copies(true))?;
    let (bytes, copy) = (near.fill(1, LEN, 1)?, near.memory.slice(TO, LEN)?);
    receives.post(far.memory.slice(0, LEN)?, 2)?;
    qp.post(copier.copy(near.memory.slice(1, LEN)?, copy)?.cookie(1).signalled())?;
    qp.fence();
    qp.post(Request::send(copy))?;
    let kind = near.expect(1)?.kind();
    ensure!(kind == CompletionKind::Copy, "the copy completed as {kind:?}");
    near.holds(TO, &bytes)?;
    far.expect(2)?;
    far.holds(0, &bytes)?;
    Ok("the card copies between local buffers, and a fenced send carries the copy".into())
}
