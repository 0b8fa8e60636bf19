//! Posting from many tasks, and waiting for room.

use std::future::poll_fn;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;

use super::cq::{AsyncCq, Ticket};
use crate::queue::qp::{NotLent, Qp};
use crate::ring::op::{Operation, RemoteOperation};
use crate::ring::{Payload, Request};
use crate::tracking::{Buffer, Completion};
use crate::values::{Error, PostError, Rc, Refused, RemoteSlice, Result, Transport, lock};

/// A [`Qp`] whose requests are futures. Clones are the same queue pair, for any tasks and threads.
///
/// A future posts its request when it is first polled. If the queue is full it waits for room,
/// behind those that were waiting already. Dropping it later does not withdraw the request: that
/// runs to its end, and its completion and its buffer are then dropped.
#[derive(Debug)]
pub struct AsyncQp<T = Rc>(Arc<Shared<T>>);

#[derive(Debug)]
struct Shared<T> {
    qp: Mutex<Qp<T>>,
    cq: AsyncCq,
    /// Held by the first of those who wait for room, and handed on in order.
    line: tokio::sync::Mutex<()>,
    in_line: AtomicUsize,
}

/// Counts one who is in line.
struct InLine<'a>(&'a AtomicUsize);

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl<T> Clone for AsyncQp<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl AsyncCq {
    /// Gives futures to a queue pair whose requests complete on this CQ.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if they complete on another. The queue pair comes back in the error.
    pub fn attach<T: Transport>(&self, qp: Qp<T>) -> Result<AsyncQp<T>, Refused<Qp<T>>> {
        if !qp.completes_on(self.as_ref()) {
            let why = format!("the requests of QP {:#x} complete on another CQ", qp.number());
            return Err(Refused::new(Error::invalid(why), qp));
        }
        let (line, in_line) = (tokio::sync::Mutex::new(()), AtomicUsize::new(0));
        Ok(AsyncQp(Arc::new(Shared { qp: Mutex::new(qp), cq: self.clone(), line, in_line })))
    }
}

impl<T: Transport> AsyncQp<T> {
    /// Lends the queue pair to `work`, for what needs no future. No task can post meanwhile, so
    /// `work` must not use this handle.
    pub fn with<R>(&self, work: impl FnOnce(&mut Qp<T>) -> R) -> R {
        work(&mut lock(&self.0.qp))
    }

    /// Gives the queue pair back, as for a [reset](Qp::reset), if this is its only handle.
    ///
    /// # Errors
    ///
    /// The handle itself, if it has a clone.
    pub fn into_inner(self) -> Result<Qp<T>, Self> {
        let Shared { qp, .. } = Arc::try_unwrap(self.0).map_err(Self)?;
        Ok(qp.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    /// Awaits any request of any transport, such as a datagram or a scatter list.
    ///
    /// `post` must post it signalled and with the cookie that it is given, or the future never ends.
    /// No other task posts during a call, so it can also put a [fence](Qp::fence) before the request.
    ///
    /// After [`PostError::Full`] it is called again, from its start, when there may be room. If it
    /// posts several requests, it must therefore remember which have gone.
    ///
    /// ```
    /// use mlx5::{AsyncQp, Destination, Inline, Request, Ud};
    ///
    /// async fn greet(qp: &AsyncQp<Ud>, peer: &Destination<Ud>) -> mlx5::Result<()> {
    ///     let hello = Request::send(Inline(b"hello")).signalled();
    ///     qp.submit(|qp, cookie| qp.post_to(peer, hello.cookie(cookie))).await.map(drop)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Post`] if the request is refused for good, and [`Error::Completion`] if it fails.
    /// Once the CQ completes nothing more, every future fails: with [`Error::Fatal`],
    /// [`Error::CqOverrun`] or [`Error::CqFatal`], or with [`Error::Io`] after a corrupt CQE or if the
    /// CQ's runtime has shut down.
    pub async fn submit(
        &self,
        mut post: impl FnMut(&mut Qp<T>, u64) -> Result<(), PostError>,
    ) -> Result<Completion> {
        let mut ticket = poll_fn(|cx| Poll::Ready(self.0.cq.ticket(cx.waker()))).await?;
        let posted = match self.0.in_line.load(Relaxed) {
            0 => post(&mut lock(&self.0.qp), ticket.cookie),
            _ => Err(PostError::Full),
        };
        match posted {
            Err(PostError::Full) => {
                ticket.is_fresh = false;
                self.post_in_turn(&ticket, post).await?;
            }
            posted => posted?,
        }
        (&mut ticket).await
    }

    async fn post_in_turn(
        &self,
        ticket: &Ticket<'_>,
        mut post: impl FnMut(&mut Qp<T>, u64) -> Result<(), PostError>,
    ) -> Result<()> {
        self.0.in_line.fetch_add(1, Relaxed);
        let _counted = InLine(&self.0.in_line);
        let _turn = self.0.line.lock().await;
        loop {
            self.0.cq.waiters().check()?;
            let (progress, seen) = {
                let qp = &mut *lock(&self.0.qp);
                let seen = qp.sender.progress.completed();
                match post(qp, ticket.cookie) {
                    Err(PostError::Full) => (qp.sender.progress.clone(), seen),
                    posted => return Ok(posted?),
                }
            };
            ticket.room(progress, seen).await?;
        }
    }
}

impl AsyncQp<Rc> {
    /// Awaits a request with slices or inline bytes. Its cookie is replaced, and it is signalled.
    ///
    /// # Errors
    ///
    /// As for [`AsyncQp::submit`].
    pub fn post<O: Operation, P: Payload>(
        &self,
        request: Request<O, P>,
    ) -> impl Future<Output = Result<Completion>> {
        self.submit(move |qp, cookie| qp.post(request.cookie(cookie).signalled()))
    }

    /// Awaits a request that is [lent](Qp::lend) `buffer`, and gives the buffer back.
    ///
    /// # Errors
    ///
    /// As for [`AsyncQp::submit`]. The buffer comes back in the error, unless the CQ stopped while
    /// the device had it. It is then dropped when the queue pair is destroyed.
    pub async fn lend<O: RemoteOperation>(
        &self,
        request: Request<O, ()>,
        buffer: Buffer,
    ) -> Result<Buffer, Refused<Option<Buffer>>> {
        let mut ours = Some(buffer);
        let post = |qp: &mut Qp, cookie| {
            let buffer = ours.take().expect("each refusal gives it back");
            qp.lend(request.cookie(cookie), buffer).map_err(|NotLent { error, buffer }| {
                ours = Some(buffer);
                error
            })
        };
        let error = match self.submit(post).await.map(|mut done| done.take_buffer()) {
            Ok(Some(buffer)) => return Ok(buffer),
            Ok(None) => Error::invalid("another request had the future's cookie"),
            Err(error) => error,
        };
        if let Error::Completion(failure) = &error {
            ours = ours.or_else(|| failure.take_buffer());
        }
        Err(Refused::new(error, ours))
    }

    /// Sends the buffer as a message.
    ///
    /// # Errors
    ///
    /// As for [`AsyncQp::lend`].
    pub fn send(
        &self,
        buffer: Buffer,
    ) -> impl Future<Output = Result<Buffer, Refused<Option<Buffer>>>> {
        self.lend(Request::send(()), buffer)
    }

    /// Writes the buffer to the start of `remote`.
    ///
    /// # Errors
    ///
    /// As for [`AsyncQp::lend`].
    pub fn write(
        &self,
        buffer: Buffer,
        remote: RemoteSlice,
    ) -> impl Future<Output = Result<Buffer, Refused<Option<Buffer>>>> {
        self.lend(Request::write((), remote), buffer)
    }

    /// Fills the buffer from the start of `remote`.
    ///
    /// # Errors
    ///
    /// As for [`AsyncQp::lend`].
    pub fn read(
        &self,
        buffer: Buffer,
        remote: RemoteSlice,
    ) -> impl Future<Output = Result<Buffer, Refused<Option<Buffer>>>> {
        self.lend(Request::read((), remote), buffer)
    }
}
