//! Requests and receives as futures.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use mlx5::sim::{Fabric, Profile};
use mlx5::*;
use mlx5_testkit::rig::*;
use tokio::task::JoinSet;

use crate::filled;

fn threaded_ends() -> (End, End) {
    let fabric = Fabric::threaded();
    (End::new(&fabric, Profile::cx8()), End::new(&fabric, Profile::cx8()))
}

/// A QP of `a` on a new CQ, and its peer.
fn attached(a: &End, b: &End, cq: Cq, depth: u32) -> (AsyncCq, AsyncQp, Qp) {
    let cq = AsyncCq::new(cq).unwrap();
    let qp = QpBuilder::rc(&a.pd, &cq).send_depth(depth).create_send_only().unwrap();
    let (qp, peer) = connect(qp, b.rc().send_depth(2).create_send_only().unwrap());
    (cq.clone(), cq.attach(qp).unwrap(), peer)
}

pub(crate) fn new_cq(end: &End) -> Cq {
    Cq::new(end.pd.device(), 256).unwrap()
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it hangs")
}

/// A future that is polled by hand, and only when it has been woken.
struct Driven<'a, T>(Pin<Box<dyn Future<Output = T> + 'a>>, Arc<Woken>);

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl<'a, T> Driven<'a, T> {
    fn start(future: impl Future<Output = T> + 'a) -> Self {
        let mut this = Self(Box::pin(future), Arc::new(Woken(true.into())));
        assert!(this.poll().is_none());
        this
    }

    fn poll(&mut self) -> Option<T> {
        self.1.0.swap(false, SeqCst).then_some(())?;
        match self.0.as_mut().poll(&mut Context::from_waker(&Waker::from(self.1.clone()))) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn many_tasks_share_a_short_queue_while_others_are_cancelled() {
    let (a, b) = threaded_ends();
    let (cq, qp, _peer) = attached(&a, &b, new_cq(&a), 3);
    let (pool, mut tasks) = (BufferPool::new(&a.pd, 600, 64).unwrap(), JoinSet::new());
    for task in 0..32 {
        let (cq, qp, pool, remote) =
            (cq.clone(), qp.clone(), pool.clone(), b.remote(task * 64, 64));
        tasks.spawn(async move {
            for round in 0..16 {
                let bytes = pattern(task * 100 + round, 64);
                let mut buffer = qp.write(filled(&pool, &bytes), remote).await.unwrap();
                tokio::select! {
                    _ = qp.read(pool.take().unwrap(), remote) => {}
                    () = tokio::task::yield_now() => {}
                }
                buffer.fill(0);
                assert_eq!(*qp.read(buffer, remote).await.unwrap(), *bytes);
                if task == 0 {
                    cq.resize([900, 200][round as usize % 2]).unwrap();
                }
            }
        });
    }
    soon(tasks.join_all()).await;
    soon(qp.post(Request::write((), b.remote(0, 0)))).await.unwrap();
    // The round that woke this task may still be dropping what was cancelled.
    cq.poll();
    assert_eq!(pool.available(), 600);
}

#[tokio::test]
async fn room_is_given_in_order_even_when_only_a_hidden_request_has_made_it() {
    let (fabric, a, b) = ends();
    let (cq, qp, _peer) = attached(&a, &b, new_cq(&a), 4);
    let write = |n: &'static [u8]| Request::write(Inline(n), b.remote(0, 1));
    qp.with(|qp| while qp.post(write(b"0")).is_ok() {});
    let [first, mut second, mut third] =
        [b"1", b"2", b"3"].map(|n| Driven::start(qp.post(write(n))));
    drop(first);
    assert!(second.poll().is_none() && third.poll().is_none());

    fabric.run_until_idle();
    assert_eq!((cq.poll(), b.bytes(0, 1)), (0, b"0".to_vec()));
    // There is room now, but a newcomer does not pass those who have waited.
    let mut fourth = Driven::start(qp.post(write(b"4")));
    assert_eq!(qp.with(|qp| qp.outstanding()), 0);
    for (future, n) in [(&mut second, b"2"), (&mut third, b"3"), (&mut fourth, b"4")] {
        assert!(future.poll().is_none());
        fabric.run_until_idle();
        assert_eq!((cq.poll(), b.bytes(0, 1)), (1, n.to_vec()));
        assert_eq!(future.poll().unwrap().unwrap().kind(), CompletionKind::Write);
    }
}

#[tokio::test]
async fn a_cancelled_or_forgotten_future_gives_no_buffer_back_early_and_misleads_no_heir() {
    let (fabric, a, b) = ends();
    let (cq, qp, _peer) = attached(&a, &b, new_cq(&a), 4);
    let (pool, mut others) = (BufferPool::new(&a.pd, 3, 8).unwrap(), cq.completions(0, 8).unwrap());
    let write = |bytes| Driven::start(qp.write(filled(&pool, bytes), b.remote(0, 8)));
    drop(write(b"dropped"));
    assert_eq!(pool.available(), 2);
    fabric.run_until_idle();

    let mut heir = write(b"heir");
    assert_eq!((cq.poll(), pool.available()), (1, 2));
    assert!(heir.poll().is_none());
    std::mem::forget(write(b"lost"));
    fabric.run_until_idle();
    assert_eq!((cq.poll(), pool.available()), (2, 1));
    assert_eq!(*heir.poll().unwrap().unwrap(), *b"heir");
    Driven::start(others.next());
}

#[tokio::test]
async fn a_failure_reaches_its_own_future_with_its_buffer() {
    let (a, b) = threaded_ends();
    let (_cq, qp, _peer) = attached(&a, &b, new_cq(&a), 2);
    let pool = BufferPool::new(&a.pd, 4, 8).unwrap();
    let write = async |bytes: &[u8], remote| {
        let (error, buffer) =
            qp.write(filled(&pool, bytes), remote).await.unwrap_err().into_parts();
        assert_eq!(*buffer.unwrap(), *bytes);
        error
    };
    assert!(matches!(write(b"long", b.remote(0, 1)).await, Error::Post(PostError::OutOfBounds)));
    let (bad, good) = (RemoteSlice::new(8, 8, 0xbad), b.remote(0, 8));
    let all = soon(async { tokio::join!(write(b"a", bad), write(b"b", good), write(b"c", good)) });
    let is_flush = |error| matches!(error, Error::Completion(it) if it.is_flush());
    assert_eq!(<[_; 3]>::from(all.await).map(is_flush), [false, true, true]);
}

#[tokio::test]
async fn receives_go_by_context_and_those_of_nobody_go_back_to_the_inbox() {
    let (a, b) = threaded_ends();
    let cq = AsyncCq::new(Cq::new(a.pd.device(), 1000).unwrap()).unwrap();
    let inbox =
        SrqBuilder::new(&a.pd, &cq, 3).cookie(u64::MAX).create_inbox(Bytes::new(8)).unwrap();
    let mut streams = [1, 2].map(|context| cq.completions(context, 8).unwrap());
    assert_refused(cq.completions(2, 8), "are taken");
    let mut links = [0, 1, 2].map(|context| {
        let qp = QpBuilder::rc(&a.pd, &cq).context(context).create_on(&inbox).unwrap();
        connect(qp, b.rc().create_send_only().unwrap())
    });
    for round in 0..10 {
        for (context, (_, peer)) in (0..).zip(&mut links) {
            peer.post(Request::send(Inline(&[context, round]))).unwrap();
        }
        for (context, stream) in (1..).zip(&mut streams) {
            let message = soon(stream.next()).await.unwrap().into_message().unwrap();
            assert_eq!(inbox.bytes(&message), [context, round]);
        }
    }
    drop(streams);
    cq.completions(2, 8).unwrap();
}

#[tokio::test]
async fn a_flood_holds_no_more_buffers_than_its_backlog() {
    let (fabric, a, b) = ends();
    let cq = AsyncCq::new(new_cq(&a)).unwrap();
    let inbox = SrqBuilder::new(&a.pd, &cq, 4).create_inbox(Bytes::new(8)).unwrap();
    let mut stream = cq.completions(0, 3).unwrap();
    let qp = QpBuilder::rc(&a.pd, &cq).create_on(&inbox).unwrap();
    let (_qp, mut peer) = connect(qp, b.rc().create_send_only().unwrap());
    for n in 0..20 {
        peer.post(Request::send(Inline(&[n]))).unwrap();
        fabric.run_until_idle();
        assert_eq!(cq.poll(), 1, "the inbox has run dry");
        if n >= 18 {
            let message = stream.next().await.unwrap().into_message().unwrap();
            assert_eq!(inbox.bytes(&message), [n - 18]);
        }
    }
    stream.next().await.unwrap();
    for _ in 0..2 {
        assert_eq!(stream.next().await.unwrap_err().kind(), ErrorKind::LimitExceeded);
    }
}

#[test]
fn nothing_is_posted_once_the_cq_has_stopped() {
    let (fabric, a, b) = ends();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let (cq, qp, _peer) = runtime.block_on(async { attached(&a, &b, new_cq(&a), 2) });
    let pool = BufferPool::new(&a.pd, 4, 8).unwrap();
    let write = |n| Driven::start(qp.write(filled(&pool, &[n]), b.remote(0, 8)));
    let mut futures = [1, 2, 3, 4].map(write);
    drop(runtime);
    fabric.run_until_idle();
    assert_eq!(cq.poll(), 2);
    let back = futures.each_mut().map(|it| it.poll().unwrap().map_err(|it| it.into_parts().1));
    assert!(matches!(back, [Ok(_), Ok(_), Err(Some(_)), Err(Some(_))]), "{back:?}");

    drop(futures);
    assert!(qp.clone().into_inner().is_err());
    assert_eq!(qp.into_inner().unwrap().outstanding(), 0);
}

#[tokio::test]
async fn an_overrun_fails_every_future_and_keeps_the_buffers_until_the_qp_goes() {
    let (fabric, a, b) = ends();
    let cq = CqBuilder::new(a.pd.device(), 50).overcommit(true).create().unwrap();
    let (cq, qp, _peer) = attached(&a, &b, cq, 200);
    let (pool, mut stream) =
        (BufferPool::new(&a.pd, 200, 8).unwrap(), cq.completions(0, 8).unwrap());
    let write = || Driven::start(qp.write(pool.take().unwrap(), b.remote(0, 8)));
    let mut futures = Vec::from_iter((0..200).map(|_| write()));
    fabric.run_until_idle();
    assert!(!a.watch.0.take_violations().is_empty());

    assert!(matches!(soon(stream.next()).await, Err(Error::CqOverrun { .. })));
    for (n, future) in futures.iter_mut().enumerate() {
        match future.poll().unwrap().map_err(Refused::into_parts) {
            Ok(_) => assert!(n < 128),
            Err(parts) => assert!(n >= 128 && matches!(parts, (Error::CqOverrun { .. }, None))),
        }
    }
    let late = qp.send(pool.take().unwrap()).await.unwrap_err().into_parts();
    assert!(matches!(late, (Error::CqOverrun { .. }, Some(_))));
    drop((late, futures));
    assert_eq!(pool.available(), 128);
    drop(qp);
    assert_eq!(pool.available(), 200);
}

#[tokio::test]
async fn a_device_that_fails_ends_the_wait_for_a_completion_and_for_room() {
    let (a, b) = threaded_ends();
    let (_cq, qp, _peer) = attached(&a, &b, new_cq(&a), 2);
    b.watch.0.set_port_up(false);
    let write = || qp.post(Request::write((), b.remote(0, 0)));
    let unplug = async { a.watch.0.unplug() };
    let (w, x, y, z, ()) =
        soon(async { tokio::join!(biased; write(), write(), write(), write(), unplug) }).await;
    assert!([w, x, y, z].iter().all(|outcome| matches!(outcome, Err(Error::Fatal(_)))));
    a.watch.0.take_violations();
}

#[test]
fn the_task_ends_with_the_last_handle_and_the_futures_fail_with_the_runtime() {
    let (_fabric, a, b) = ends();
    assert_refused(AsyncCq::new(new_cq(&a)), "inside a tokio runtime");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let (alive, turn) = (|| runtime.metrics().num_alive_tasks(), tokio::task::yield_now);
    let (cq, qp, _peer) = runtime.block_on(async { attached(&a, &b, new_cq(&a), 2) });
    assert_refused(cq.attach(link(&a, &b, |qp| qp).0), "complete on another CQ");
    runtime.block_on(turn());
    drop(cq);
    assert_eq!(alive(), 1);
    drop(qp);
    runtime.block_on(turn());
    assert_eq!(alive(), 0);

    let (_, qp, _peer) = runtime.block_on(async { attached(&a, &b, new_cq(&a), 2) });
    let mut future = Driven::start(qp.post(Request::write((), b.remote(0, 0))));
    drop(runtime);
    assert_refused(future.poll().unwrap(), "runtime has shut down");
}

#[test]
fn a_cq_sleeps_on_one_runtime_after_another() {
    let (mut a, b) = threaded_ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (idle, mut cookie) = (runtime(), 0);
    let mut sleep_on = |runtime: &tokio::runtime::Runtime| {
        runtime.block_on(async {
            let mut ready = pin!(a.cq.ready());
            assert!(ready.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            cookie += 1;
            qp.post(Request::write((), b.remote(0, 0)).cookie(cookie).signalled()).unwrap();
            soon(ready).await.unwrap();
        });
        assert_eq!(a.cq.poll().next().unwrap().unwrap().cookie(), cookie);
    };
    [&idle, &idle, &runtime(), &idle].into_iter().for_each(&mut sleep_on);
    sleep_on(&runtime());
    sleep_on(&runtime());
}
