//! One buffer written over several connections at once, with a notice on each.
//!
//! ```text
//! cargo run --example multi_lane            # on the model
//! cargo run --example multi_lane mlx5_0
//! ```

use anyhow::{Result, ensure};
use mlx5::{Access, Cq, Device, Pd, PlacementPolicy, QpBuilder, Region, Transfer, put_notify};

const LANES: u64 = 4;
const CHUNKS: u64 = 64;
const CHUNK: u64 = 16 << 10;
const LEN: usize = (CHUNKS * CHUNK) as usize;

fn main() -> Result<()> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or("sim".into()))?;
    let pd = Pd::new(&device)?;
    let (mut sender_cq, mut receiver_cq) = (Cq::new(&device, 1024)?, Cq::new(&device, 1024)?);
    let source = Region::new(&pd, LEN, Access::empty())?;
    let target = Region::new(&pd, LEN, Access::REMOTE_WRITE)?;
    let bytes: Vec<_> = (0..LEN).map(|at| (at % 251) as u8).collect();
    source.write(0, &bytes)?;

    // Data may land in any order that the device supports. A notice still follows its lane's writes.
    let builder = |cq| QpBuilder::rc(&pd, cq).placement(PlacementPolicy::new());
    let (mut qps, mut peers) = (Vec::new(), Vec::new());
    for lane in 0..LANES {
        let qp = builder(&sender_cq).create_send_only()?;
        let (peer, mut receives) = builder(&receiver_cq).create()?;
        receives.post((), lane)?;
        let (to_qp, to_peer) = (qp.endpoint(), peer.endpoint());
        peers.push(peer.connect(&to_qp)?);
        qps.push(qp.connect(&to_peer)?);
    }

    let mut shares = vec![Vec::new(); qps.len()];
    for chunk in 0..CHUNKS {
        shares[(chunk % LANES) as usize].push(Transfer {
            local: source.slice(chunk * CHUNK, CHUNK)?,
            remote: target.remote().slice(chunk * CHUNK, CHUNK)?,
        });
    }
    let lanes = qps.iter_mut().zip(&shares).map(|(qp, share)| qp.lane(share, (), 0));
    put_notify(&mut lanes.collect::<Vec<_>>())?;

    // Lanes have no order among themselves, so the receiver waits for every notice.
    complete(&mut receiver_cq, LANES)?;
    ensure!(target.to_vec(0, LEN)? == bytes, "the notices came before the data");
    // The sender may change its buffer once each lane has completed.
    complete(&mut sender_cq, LANES)?;
    println!("{LEN} bytes over {LANES} lanes with {}, all intact", qps[0].placement());
    Ok(())
}

fn complete(cq: &mut Cq, count: u64) -> Result<()> {
    for _ in 0..count {
        while cq.poll().next().transpose()?.is_none() {
            cq.wait(None)?;
        }
    }
    Ok(())
}
