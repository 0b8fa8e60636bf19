//! What is measured: the loops of `tests/peer/peer_bench.c`, through the safe API.

use mlx5::replay::{Replay, Tracking};
use mlx5::{
    Cq, Dc, Destination, Inline, LocalSlice, PostError, Qp, Rc, RecvQueue, RemoteSlice, Request,
    Srq, Transfer,
};

pub(crate) const OPS: u64 = 256;
/// Of each slice, and the step between addresses.
pub(crate) const LENGTH: u64 = 64;
const BATCH: u64 = 32;
const POLL_BATCH: usize = 16;
const SIGNAL_EVERY: u64 = 64;

pub(crate) type Step = fn(&mut Bench) -> Result<(), PostError>;

pub(crate) struct Bench {
    pub(crate) payload: [u8; 64],
    pub(crate) local: LocalSlice,
    pub(crate) remote: RemoteSlice,
    pub(crate) addend: u64,
    /// Of every cookie and received length polled.
    pub(crate) sum: u64,
    pub(crate) cq: Cq,
    pub(crate) qp: Qp,
    pub(crate) receives: RecvQueue,
    pub(crate) srq: Srq,
    pub(crate) replaying: Qp<Rc, Replay>,
    pub(crate) initiator: Qp<Dc>,
    pub(crate) target: Destination<Dc>,
    pub(crate) many: Vec<Qp>,
    pub(crate) next_of_many: usize,
}

#[inline(always)]
fn flagged<O, P>(request: Request<O, P>, op: u64, period: u64) -> Request<O, P> {
    request.cookie(op).signalled_if(op % period == period - 1)
}

#[inline(always)]
fn transfer(local: LocalSlice, remote: RemoteSlice, op: u64) -> Result<Transfer, PostError> {
    Ok(Transfer {
        local: local.slice(op * LENGTH, LENGTH)?,
        remote: remote.slice(op * LENGTH, LENGTH)?,
    })
}

pub(crate) fn write8_inline(b: &mut Bench) -> Result<(), PostError> {
    let remote = b.remote;
    for op in 0..OPS {
        let write = Request::write(Inline(&b.payload[..8]), remote.slice(op * LENGTH, 8)?);
        b.qp.post(flagged(write, op, SIGNAL_EVERY))?;
    }
    Ok(())
}

#[inline(always)]
fn writes<R: Tracking>(
    qp: &mut Qp<Rc, R>,
    local: LocalSlice,
    remote: RemoteSlice,
    period: u64,
) -> Result<(), PostError> {
    for op in 0..OPS {
        let Transfer { local, remote } = transfer(local, remote, op)?;
        qp.post(flagged(Request::write(local, remote), op, period))?;
    }
    Ok(())
}

pub(crate) fn write_sge(b: &mut Bench) -> Result<(), PostError> {
    writes(&mut b.qp, b.local, b.remote, SIGNAL_EVERY)
}

pub(crate) fn write_sge_replay(b: &mut Bench) -> Result<(), PostError> {
    writes(&mut b.replaying, b.local, b.remote, SIGNAL_EVERY)
}

pub(crate) fn write_signalled(b: &mut Bench) -> Result<(), PostError> {
    writes(&mut b.qp, b.local, b.remote, 1)
}

/// One write on each of the next of many QPs.
pub(crate) fn write_on_many(b: &mut Bench) -> Result<(), PostError> {
    for op in 0..OPS {
        let Transfer { local, remote } = transfer(b.local, b.remote, op)?;
        b.many[b.next_of_many].post(flagged(Request::write(local, remote), op, 1))?;
        b.next_of_many = (b.next_of_many + 1) % b.many.len();
    }
    Ok(())
}

pub(crate) fn write_batch32(b: &mut Bench) -> Result<(), PostError> {
    let (local, remote) = (b.local, b.remote);
    for first in (0..OPS / BATCH).map(|n| n * BATCH) {
        let mut batch = b.qp.batch();
        for op in first..first + BATCH {
            let Transfer { local, remote } = transfer(local, remote, op)?;
            batch.push(flagged(Request::write(local, remote), op, BATCH))?;
        }
    }
    Ok(())
}

pub(crate) fn put32(b: &mut Bench) -> Result<(), PostError> {
    let (local, remote) = (b.local, b.remote);
    for first in (0..OPS / BATCH).map(|n| n * BATCH) {
        let element = move |n| transfer(local, remote, first + u64::from(n)).unwrap();
        b.qp.put((0..BATCH as u32).map(element), first + BATCH - 1)?;
    }
    Ok(())
}

pub(crate) fn send64_inline(b: &mut Bench) -> Result<(), PostError> {
    for op in 0..OPS {
        b.qp.post(flagged(Request::send(Inline(&b.payload)), op, SIGNAL_EVERY))?;
    }
    Ok(())
}

pub(crate) fn read_sge(b: &mut Bench) -> Result<(), PostError> {
    let (local, remote) = (b.local, b.remote);
    for op in 0..OPS {
        let Transfer { local, remote } = transfer(local, remote, op)?;
        b.qp.post(flagged(Request::read(local, remote), op, SIGNAL_EVERY))?;
    }
    Ok(())
}

pub(crate) fn fetch_add(b: &mut Bench) -> Result<(), PostError> {
    let (local, remote, addend) = (b.local, b.remote, b.addend);
    for op in 0..OPS {
        let add =
            Request::fetch_add(local.slice(op * LENGTH, 8)?, remote.slice(op * LENGTH, 8)?, addend);
        b.qp.post(flagged(add, op, SIGNAL_EVERY))?;
    }
    Ok(())
}

pub(crate) fn dc_write(b: &mut Bench) -> Result<(), PostError> {
    let (local, remote) = (b.local, b.remote);
    for op in 0..OPS {
        let Transfer { local, remote } = transfer(local, remote, op)?;
        b.initiator.post_to(&b.target, flagged(Request::write(local, remote), op, SIGNAL_EVERY))?;
    }
    Ok(())
}

macro_rules! receives {
    ($name:ident, $queue:ident) => {
        pub(crate) fn $name(b: &mut Bench) -> Result<(), PostError> {
            let local = b.local;
            for first in (0..OPS / BATCH).map(|n| n * BATCH) {
                let mut batch = b.$queue.batch();
                for op in first..first + BATCH {
                    batch.push(local.slice(op * LENGTH, LENGTH)?, op)?;
                }
            }
            Ok(())
        }
    };
}

receives!(post_recv, receives);
receives!(srq_recv, srq);

/// With `LFENCE`, pays for the barrier that libmlx5 has after each CQE.
pub(crate) fn poll<const RECEIVES: bool, const LFENCE: bool>(
    b: &mut Bench,
) -> Result<(), PostError> {
    let (mut sum, mut polled) = (0, POLL_BATCH);
    while polled == POLL_BATCH {
        polled = 0;
        for completion in b.cq.poll().take(POLL_BATCH) {
            #[cfg(target_arch = "x86_64")]
            #[allow(unsafe_code)]
            if LFENCE {
                // SAFETY: every x86-64 CPU has it.
                unsafe { std::arch::x86_64::_mm_lfence() };
            }
            let completion = completion.unwrap();
            sum += completion.cookie() + if RECEIVES { completion.byte_len().into() } else { 0 };
            polled += 1;
        }
    }
    b.sum += sum;
    Ok(())
}
