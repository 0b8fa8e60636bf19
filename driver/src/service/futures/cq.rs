//! The task that polls a CQ for its futures.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Poll, Waker};

use super::waiters::{Blocked, Chores, Waiters};
use crate::queue::cq::{Cq, CqHandle};
use crate::tracking::{Completion, SendProgress, Serial};
use crate::values::{Error, Result, lock};

/// The most completions that are handed out before other tasks get a turn.
const ROUND: usize = 256;

/// A [`Cq`] that a task of the tokio runtime polls, so that other tasks can await its completions.
///
/// [`AsyncCq::attach`] gives a queue pair futures for its requests, and [`AsyncCq::completions`] gives
/// one for receives. Clones are the same CQ, and it lasts as long as one of these three types uses it.
///
/// ```
/// use mlx5::{Access, AsyncCq, BufferPool, Cq, Device, Pd, QpBuilder, Region};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> mlx5::Result<()> {
/// let pd = Pd::new(&Device::open("sim")?)?;
/// let cq = AsyncCq::new(Cq::new(pd.device(), 256)?)?;
/// let qp = QpBuilder::rc(&pd, &cq).create_send_only()?;
/// let itself = qp.endpoint();
/// let qp = cq.attach(qp.connect(&itself)?)?;
///
/// let (pool, target) = (BufferPool::new(&pd, 4, 5)?, Region::new(&pd, 5, Access::REMOTE)?);
/// let mut buffer = pool.take().unwrap();
/// buffer.copy_from_slice(b"hello");
/// qp.write(buffer, target.remote()).await?;
/// assert_eq!(*qp.read(pool.take().unwrap(), target.remote()).await?, *b"hello");
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct AsyncCq(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    handle: CqHandle,
    /// Taken before `waiters`.
    polling: Mutex<Polling>,
    waiters: Mutex<Waiters>,
}

#[derive(Debug)]
struct Polling {
    cq: Cq,
    chores: Chores,
    task: Option<Waker>,
}

impl Drop for Polling {
    fn drop(&mut self) {
        self.task.take().into_iter().for_each(Waker::wake);
    }
}

impl AsyncCq {
    /// Spawns the task that polls `cq`, on the current runtime.
    ///
    /// From now on, request cookies of 2^63 and more are the futures' own. A completion that
    /// neither a future nor a [`Completions`](crate::Completions) is there for is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] outside a tokio runtime, and [`Error::Io`] if the process has no
    /// descriptor left.
    ///
    /// # Panics
    ///
    /// As tokio's sockets do, if the runtime has no I/O enabled.
    #[inline]
    pub fn new(mut cq: Cq) -> Result<Self> {
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| Error::invalid("an AsyncCq must be made inside a tokio runtime"))?;
        cq.registration()?;
        let handle = cq.handle();
        let polling = Mutex::new(Polling { cq, chores: Chores::default(), task: None });
        let shared = Arc::new(Shared { handle, polling, waiters: Mutex::default() });
        runtime.spawn(Task(Arc::downgrade(&shared)));
        Ok(Self(shared))
    }

    /// Hands out up to 256 completions that are ready now, and says how many. The task does that by
    /// itself; a program that spins on this call is spared the interrupt's delay.
    #[inline]
    pub fn poll(&self) -> usize {
        self.0.round(&mut lock(&self.0.polling))
    }

    /// As [`Cq::resize`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        let mut polling = lock(&self.0.polling);
        // The task must arm the new ring.
        polling.task.iter().for_each(Waker::wake_by_ref);
        polling.cq.resize(capacity)
    }

    /// As [`Cq::capacity`].
    pub fn capacity(&self) -> u32 {
        lock(&self.0.polling).cq.capacity()
    }

    #[inline]
    pub(super) fn waiters(&self) -> MutexGuard<'_, Waiters> {
        lock(&self.0.waiters)
    }

    #[inline]
    pub(super) fn ticket(&self, waker: &Waker) -> Result<Ticket<'_>> {
        Ok(Ticket { cookie: self.waiters().issue(waker)?, cq: Some(self), is_fresh: true })
    }
}

impl AsRef<CqHandle> for AsyncCq {
    fn as_ref(&self) -> &CqHandle {
        &self.0.handle
    }
}

impl Shared {
    #[inline]
    fn round(&self, Polling { cq, chores, .. }: &mut Polling) -> usize {
        let (mut waiters, mut count) = (lock(&self.waiters), 0);
        for outcome in cq.poll().take(ROUND) {
            waiters.deliver(outcome, chores);
            count += 1;
        }
        waiters.unblock(chores);
        drop(waiters);
        chores.run();
        count
    }

    fn stop(&self, why: Error) {
        let mut chores = Chores::default();
        lock(&self.waiters).stop(why, &mut chores);
        chores.run();
    }
}

/// It does not keep the CQ.
struct Task(Weak<Shared>);

impl Future for Task {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(shared) = self.0.upgrade() else { return Poll::Ready(()) };
        let mut polling = lock(&shared.polling);
        polling.task.get_or_insert_with(|| cx.waker().clone());
        let is_busy = shared.round(&mut polling) == ROUND;
        match if is_busy { Poll::Ready(Ok(())) } else { polling.cq.poll_ready(cx) } {
            Poll::Pending => {}
            // After the tasks that have just been woken.
            Poll::Ready(Ok(())) => cx.waker().wake_by_ref(),
            Poll::Ready(Err(error)) => {
                drop(polling);
                shared.stop(error);
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(shared) = self.0.upgrade() {
            let why = io::Error::other("its runtime has shut down");
            shared.stop(Error::io("poll the CQ")(why));
        }
    }
}

/// The right to the completion of one request.
#[derive(Debug)]
pub(super) struct Ticket<'a> {
    /// Until it is retired.
    cq: Option<&'a AsyncCq>,
    pub(super) cookie: u64,
    /// Whether this is still the poll of the task in which it was issued, with that poll's waker.
    pub(super) is_fresh: bool,
}

impl Ticket<'_> {
    /// Waits until a send queue has got past `seen`.
    pub(super) async fn room(&self, progress: SendProgress, seen: Serial) -> Result<()> {
        let (cq, cookie) = (self.cq.expect("the ticket is live"), self.cookie);
        cq.waiters().block(Blocked { cookie, progress: progress.clone(), seen });
        poll_fn(|cx| {
            // The waker first, as the poller may move on at any moment.
            let slept = cq.waiters().sleep(cookie, cx.waker());
            slept?;
            if progress.completed() == seen { Poll::Pending } else { Poll::Ready(Ok(())) }
        })
        .await
    }
}

impl Future for Ticket<'_> {
    type Output = Result<Completion>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if std::mem::take(&mut self.is_fresh) {
            return Poll::Pending;
        }
        let mut waiters = self.cq.expect("the future has finished").waiters();
        if !waiters.is_complete(self.cookie) {
            let slept = waiters.sleep(self.cookie, cx.waker());
            drop(waiters);
            return slept.map_or_else(|error| Poll::Ready(Err(error)), |_| Poll::Pending);
        }
        self.cq = None;
        let (outcome, _waker) = waiters.retire(self.cookie);
        drop(waiters);
        Poll::Ready(Ok(outcome.expect("it is complete")?))
    }
}

impl Drop for Ticket<'_> {
    #[inline]
    fn drop(&mut self) {
        // What was in the slot is dropped after the lock is released.
        let _left = self.cq.map(|cq| cq.waiters().retire(self.cookie));
    }
}
