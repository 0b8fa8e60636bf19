//! A future allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Waker};

use mlx5::*;
use mlx5_testkit::rig::*;

use crate::futures::new_cq;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn receiving_forwarding_and_waiting_for_room_allocate_nothing_once_warm() {
    let (fabric, a, b) = ends();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let _inside = runtime.enter();
    let cq = AsyncCq::new(new_cq(&a)).unwrap();
    let inbox = SrqBuilder::new(&a.pd, &cq, 4).create_inbox(Bytes::new(100)).unwrap();
    let qp = QpBuilder::rc(&a.pd, &cq).send_depth(2).create_on(&inbox).unwrap();
    let (qp, mut peer) = connect(qp, b.rc().create_send_only().unwrap());
    let (qp, mut arrivals) = (cq.attach(qp).unwrap(), cq.completions(0, 8).unwrap());
    let (pool, remote) = (BufferPool::new(&a.pd, 4, 100).unwrap(), b.remote(0, 100));

    let mut round = || {
        let (before, mut of_the_model) = (ALLOCATIONS.get(), 0);
        peer.post(Request::send(Inline(b"hello"))).unwrap();
        let write = || qp.write(pool.take().unwrap(), remote);
        let mut all = pin!(async {
            let message = arrivals.next().await.unwrap().into_message().unwrap();
            tokio::try_join!(write(), write(), write(), qp.write(inbox.buffer(message), remote))
        });
        while all
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .map(Result::unwrap)
            .is_pending()
        {
            let start = ALLOCATIONS.get();
            fabric.run_until_idle();
            of_the_model += ALLOCATIONS.get() - start;
            cq.poll();
        }
        ALLOCATIONS.get() - before - of_the_model
    };
    assert!(round() > 0, "the tables grow at first");
    round();
    assert_eq!([(); 20].map(|()| round()), [0; 20]);
}
