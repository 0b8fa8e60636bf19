//! Runs in the guest, and uses the library where it leans on the kernel and `mlx5 selftest` does not.
//!
//! Usage: embedder CASE DEVICE PEER
#![allow(unsafe_code)]

mod counters;
mod keys;
mod lifetime;
mod memory;
mod peers;
mod verbs;

use std::env;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mlx5::{Access, Cq, Device, LocalSlice, Pd, Qp, QpBuilder, Region, RemoteSlice, Request};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

fn main() -> Result<()> {
    let args: Vec<_> = env::args().skip(1).collect();
    let [case, device, peer] = &args[..] else { bail!("usage: embedder CASE DEVICE PEER") };
    let peer = Pd::new(&Device::open(peer)?)?;
    let case = match case.as_str() {
        "adopt" => return verbs::adopt(device, &peer),
        "counters" => counters::of_the_port,
        "dma_buf" => memory::dma_buf,
        "huge_pages" => memory::huge_pages,
        "own_memory" => memory::own_memory,
        "mapped_file" => memory::mapped_file,
        "read_only" => memory::read_only,
        "stale_keys" => keys::stale_keys,
        "events" => lifetime::events,
        "shared_events" => lifetime::shared_events,
        "fork" => lifetime::fork,
        "killed" => lifetime::killed,
        "vectors" => peers::vectors,
        "removal" => lifetime::removal,
        _ => bail!("no case is called {case}"),
    };
    case(&Pd::new(&Device::open(device)?)?, &peer)
}

/// A connection on which the near end makes requests.
struct Link {
    pd: Pd,
    cq: Cq,
    qp: Qp,
    far: Qp,
}

impl Link {
    fn new(near: &Pd, far: &Pd) -> Result<Self> {
        let (cq, far_cq) = (Cq::new(near.device(), 256)?, Cq::new(far.device(), 256)?);
        let a = QpBuilder::rc(near, &cq).max_key_parts(1).create_send_only()?;
        let b = QpBuilder::rc(far, &far_cq).create_send_only()?;
        let (to_a, to_b) = (a.endpoint(), b.endpoint());
        Ok(Self { pd: near.clone(), cq, qp: a.connect(&to_b)?, far: b.connect(&to_a)? })
    }

    fn complete(&mut self) -> Result<()> {
        while self.cq.poll().next().transpose()?.is_none() {
            ensure!(self.cq.wait(PATIENCE)?, "no completion came");
        }
        Ok(())
    }

    fn write(&mut self, from: LocalSlice, to: RemoteSlice) -> Result<()> {
        self.qp.post(Request::write(from, to).signalled())?;
        self.complete()
    }

    /// Writes random bytes over all of `target`, reads them back, and returns them.
    fn fill(&mut self, target: RemoteSlice) -> Result<Vec<u8>> {
        let len = target.len() as usize;
        let bytes = random_bytes(len);
        let buffer = Region::new(&self.pd, len, Access::LOCAL_WRITE)?;
        buffer.write(0, &bytes)?;
        self.write(buffer.local(), target)?;
        buffer.write(0, &vec![0; len])?;
        self.qp.post(Request::read(buffer.local(), target).signalled())?;
        self.complete()?;
        ensure!(buffer.to_vec(0, len)? == bytes, "what was read is not what was written");
        Ok(bytes)
    }
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}
