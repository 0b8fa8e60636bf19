//! A request from its post to its outcome: with a slice, with a lent buffer, and as a future.

use std::hint::black_box;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::Result;
use mlx5::sim::Fabric;
use mlx5::{
    Access, AsyncCq, Buffer, BufferPool, Cq, LocalSlice, Qp, QpBuilder, Region, RemoteSlice,
    Request,
};
use tokio::runtime::{Builder, Runtime};

use super::rig::{BATCH, OPS, Row, domain, drain, forever, looped};
use crate::common::{Card, Counts, count, count_system_calls};

struct Rig {
    qp: Qp,
    cq: Cq,
    pool: BufferPool,
    region: &'static Region,
    fabric: Fabric,
}

fn rig() -> Result<Rig> {
    let fabric = Fabric::stepped(0);
    let pd = domain(&fabric)?;
    let cq = Cq::new(pd.device(), 1024)?;
    let qp = looped(QpBuilder::rc(&pd, &cq).send_depth(2 * OPS as u32).create_send_only()?)?;
    let region = forever(Region::new(&pd, 4096, Access::REMOTE)?);
    Ok(Rig { qp, cq, pool: BufferPool::new(&pd, OPS as u32, 4096)?, region, fabric })
}

fn played(rig: &Rig) -> Card {
    let mut card = Card::new(&rig.cq);
    card.add_sender(&rig.qp);
    card
}

/// Counts a round, after enough others for the rings to have wrapped and the tables to have grown.
fn steady<S>(card: &mut Card, state: &mut S, post: fn(&mut S), finish: fn(&mut S)) -> Counts {
    for _ in 0..9 {
        post(state);
        card.run(0);
        finish(state);
    }
    let posting = count(&mut || black_box(post)(state));
    card.run(0);
    [posting, count(&mut || black_box(finish)(state))].into_iter().sum()
}

#[inline(never)]
fn write(qp: &mut Qp, local: &LocalSlice, remote: &RemoteSlice) {
    assert!(qp.post(Request::write(*local, *remote).signalled()).is_ok());
}

#[inline(never)]
fn lend(qp: &mut Qp, pool: &BufferPool, remote: &RemoteSlice) {
    assert!(qp.lend(Request::write((), *remote), pool.take().unwrap()).is_ok());
}

#[inline(never)]
fn buffers(cq: &mut Cq) -> usize {
    let mut polled = 0;
    for completion in cq.poll().take(BATCH) {
        drop(black_box::<Buffer>(completion.unwrap().take_buffer().unwrap()));
        polled += 1;
    }
    polled
}

fn polled(post: fn(&mut Rig), finish: fn(&mut Rig)) -> Result<Counts> {
    let rig = forever(rig()?);
    Ok(steady(&mut played(rig), rig, post, finish))
}

/// The futures are polled by hand, so a runtime's own work for each wake-up is left out.
fn awaited<F: Future<Output = bool>>(
    cq: &AsyncCq,
    card: &mut Card,
    make: impl Fn() -> F,
) -> Counts {
    #[inline(never)]
    fn poll<F: Future>(future: Pin<&mut Option<F>>) -> Poll<F::Output> {
        future.as_pin_mut().unwrap().poll(&mut Context::from_waker(black_box(Waker::noop())))
    }

    let places = Vec::from_iter((0..OPS).map(|_| Box::pin(None::<F>)));
    steady(
        card,
        &mut (places, make, cq),
        |(places, make, _)| {
            for place in places {
                place.set(Some(make()));
                assert!(poll(place.as_mut()).is_pending());
            }
        },
        |(places, _, cq)| {
            assert!(cq.poll() == OPS);
            places.iter_mut().for_each(|place| assert!(poll(place.as_mut()) == Poll::Ready(true)));
        },
    )
}

fn runtime(on_park: impl Fn() + Send + Sync + 'static) -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_io().on_thread_park(on_park).build()?)
}

pub(super) fn rows() -> Result<Vec<Row>> {
    let with_slices = polled(
        |Rig { qp, region, .. }| {
            (0..OPS).for_each(|_| write(qp, &region.local(), &region.remote()))
        },
        |Rig { cq, .. }| assert!(drain(|| super::polls::cookies(cq, &mut 0)) == OPS),
    )?;
    let with_buffers = polled(
        |Rig { qp, pool, region, .. }| (0..OPS).for_each(|_| lend(qp, pool, &region.remote())),
        |Rig { cq, .. }| assert!(drain(|| buffers(cq)) == OPS),
    )?;

    let (runtime, rig) = (runtime(|| ())?, rig()?);
    let (_inside, card) = (runtime.enter(), &mut played(&rig));
    let Rig { qp, cq, pool, region, .. } = rig;
    let cq = forever(AsyncCq::new(cq)?);
    let (qp, local, remote) = (&*forever(cq.attach(qp)?), region.local(), region.remote());
    let slices = awaited(cq, card, async || qp.post(Request::write(local, remote)).await.is_ok());
    let lent = awaited(cq, card, async || qp.write(pool.take().unwrap(), remote).await.is_ok());
    Ok(vec![
        Row::new("write and its completion", "", with_slices),
        Row::new("write and its completion, lent buffer", "", with_buffers),
        Row::new("write as a future", "", slices),
        Row::new("write as a future, lent buffer", "", lent),
    ])
}

/// Prints the system calls of a runtime's thread for each request that it sleeps for. The model runs
/// on another thread, and only once the runtime has nothing left to do.
pub(super) fn sleep() -> Result<()> {
    const SLEEPS: u64 = 32;

    let Rig { qp, cq, region, fabric, .. } = rig()?;
    let is_parked = Arc::new(AtomicBool::new(false));
    let flag = is_parked.clone();
    let runtime = runtime(move || flag.store(true, SeqCst))?;
    std::thread::spawn(move || {
        loop {
            let was_parked = is_parked.swap(false, SeqCst);
            std::thread::sleep(Duration::from_millis(20));
            was_parked.then(|| fabric.run_until_idle());
        }
    });
    let qp = runtime.block_on(async { anyhow::Ok(AsyncCq::new(cq)?.attach(qp)?) })?;
    let calls = |requests: u64| {
        let qp = qp.clone();
        let mut task = runtime.spawn(async move {
            for _ in 0..requests {
                qp.post(Request::write(region.local(), region.remote())).await.unwrap();
            }
        });
        count_system_calls(&mut || runtime.block_on(&mut task).unwrap())
    };
    calls(1);
    // The difference leaves out starting and ending the task.
    let (few, many) = (calls(1), calls(1 + SLEEPS));
    println!("system calls for a sleep\t{:.0}", (many - few) as f64 / SLEEPS as f64);
    Ok(())
}
