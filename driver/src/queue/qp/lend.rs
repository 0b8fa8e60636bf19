//! Posting requests that hold a buffer.

use std::fmt;

use super::{Destination, Qp, SendBatch, XrcSrqNumber};
use crate::ring::op::{self, RemoteOperation, UcOperation};
use crate::ring::{LentSlice, Request};
use crate::tracking::Buffer;
use crate::values::{Dc, Error, PostError, Rc, Uc, Ud, Xrc};

/// A request was not posted, so its buffer was not lent.
#[derive(Debug)]
#[non_exhaustive]
pub struct NotLent {
    /// Why.
    pub error: PostError,
    /// The buffer, as it was.
    pub buffer: Buffer,
}

impl fmt::Display for NotLent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for NotLent {}

impl From<NotLent> for Error {
    fn from(refused: NotLent) -> Self {
        refused.error.into()
    }
}

impl<T> Qp<T> {
    /// `post` must post the request to this queue, once, or else fail.
    ///
    /// A queue with replay cannot lend, as it would hand out the slices of its failed requests.
    #[inline(always)]
    fn lend_by<O>(
        &mut self,
        request: Request<O, ()>,
        buffer: Buffer,
        post: impl FnOnce(&mut Self, Request<O, LentSlice>) -> Result<(), PostError>,
    ) -> Result<(), NotLent> {
        let request = request.lending(buffer.slice());
        let kept = self.sender.progress.lent().push(buffer);
        kept.map_err(|(error, buffer)| NotLent { error, buffer })?;
        post(self, request)
            .map_err(|error| NotLent { error, buffer: self.sender.progress.lent().retract() })
    }
}

impl Qp<Rc> {
    /// Posts a send, write or read with `buffer` as its payload, in place of the request's `()`.
    ///
    /// The request is always signalled. [`Completion::take_buffer`](crate::Completion::take_buffer)
    /// or [`CompletionError::take_buffer`](crate::CompletionError::take_buffer) gives the buffer back.
    /// If the queue pair is destroyed first, the buffer is dropped then.
    ///
    /// ```
    /// use mlx5::{Buffer, Cq, Qp, RemoteSlice, Request};
    ///
    /// fn fetch(qp: &mut Qp, cq: &mut Cq, from: RemoteSlice, into: Buffer) -> mlx5::Result<Buffer> {
    ///     qp.lend(Request::read((), from), into)?;
    ///     loop {
    ///         if let Some(completion) = cq.poll().next() {
    ///             return Ok(completion?.take_buffer().expect("nothing else is outstanding"));
    ///         }
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Qp::post`]. The buffer comes back in the error.
    #[inline(always)]
    pub fn lend<O: RemoteOperation>(
        &mut self,
        request: Request<O, ()>,
        buffer: Buffer,
    ) -> Result<(), NotLent> {
        self.lend_by(request, buffer, Self::post)
    }
}

impl SendBatch<'_, Rc> {
    /// As [`Qp::lend`], under the batch's doorbell.
    ///
    /// # Errors
    ///
    /// As there. The requests before it still go.
    #[inline(always)]
    pub fn lend<O: RemoteOperation>(
        &mut self,
        request: Request<O, ()>,
        buffer: Buffer,
    ) -> Result<(), NotLent> {
        self.0.lend_by(request, buffer, |qp, request| {
            std::mem::ManuallyDrop::new(qp.batch()).push(request)
        })
    }
}

impl Qp<Uc> {
    /// As [`Qp::lend`] on a reliable connection, for a send or a write.
    ///
    /// # Errors
    ///
    /// As there.
    #[inline(always)]
    pub fn lend<O: UcOperation>(
        &mut self,
        request: Request<O, ()>,
        buffer: Buffer,
    ) -> Result<(), NotLent> {
        self.lend_by(request, buffer, Self::post)
    }
}

impl Qp<Xrc> {
    /// As [`Qp::lend`] on a reliable connection.
    ///
    /// # Errors
    ///
    /// As there.
    #[inline(always)]
    pub fn lend_to<O: RemoteOperation>(
        &mut self,
        to: XrcSrqNumber,
        request: Request<O, ()>,
        buffer: Buffer,
    ) -> Result<(), NotLent> {
        self.lend_by(request, buffer, |qp, request| qp.post_to(to, request))
    }
}

impl Qp<Ud> {
    /// As [`Qp::lend`] on a connection, for a send of at most one MTU.
    ///
    /// # Errors
    ///
    /// As there.
    #[inline(always)]
    pub fn lend_to(
        &mut self,
        to: &Destination<Ud>,
        request: Request<op::Send, ()>,
        buffer: Buffer,
    ) -> Result<(), NotLent> {
        self.lend_by(request, buffer, |qp, request| qp.post_to(to, request))
    }
}

impl Qp<Dc> {
    /// As [`Qp::lend`] on a connection.
    ///
    /// # Errors
    ///
    /// As there.
    #[inline(always)]
    pub fn lend_to<O: RemoteOperation>(
        &mut self,
        to: &Destination<Dc>,
        request: Request<O, ()>,
        buffer: Buffer,
    ) -> Result<(), NotLent> {
        self.lend_by(request, buffer, |qp, request| qp.post_to(to, request))
    }
}
