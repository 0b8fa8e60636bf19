//! Reliable connections: connecting, posting, and starting over.

use super::handshake::{ConnectOptions, KeepAlive};
use super::pairing::Stage;
use super::{Qp, SendBatch};
use crate::queue::recv::RecvQueue;
use crate::ring::op::{self, Class, Operation};
use crate::ring::{Payload, Request, Ring};
use crate::tracking::{Fences, Flags, NoReplay, Tracking};
use crate::values::{Endpoint, Error, PostError, Rc, Refused, RemoteSlice, Result, Work};

/// An RC queue pair that waits for its peer's [`Endpoint`]. It cannot post.
#[derive(Debug)]
pub struct Unconnected<R = NoReplay>(Qp<Rc, R>, Stage);

impl<R: Tracking> Unconnected<R> {
    pub(super) fn new(qp: Qp<Rc, R>) -> Self {
        Self(qp, Stage::Fresh)
    }

    /// The queue pair within, for what does not depend on its state.
    pub(crate) fn qp(&self) -> &Qp<Rc, R> {
        &self.0
    }

    /// What the peer needs to connect to it.
    pub fn endpoint(&self) -> Endpoint {
        self.0.setup.endpoint
    }

    /// What the peer needs, if this end is to [connect with](Self::connect_with) these settings.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if a setting is out of range, [`Error::Address`] if it names a
    /// GID or partition that the port lacks, or a [device error](crate::Error#device-errors).
    pub fn endpoint_with(&self, options: &ConnectOptions) -> Result<Endpoint> {
        let Qp { core, setup, .. } = &self.0;
        Ok(setup.agreed(core.device(), options)?.map_or(setup.endpoint, |it| it.endpoint))
    }

    /// The peer that it already receives from, if the device refused the second half of a
    /// [`connect`](Self::connect).
    pub fn half_connected_to(&self) -> Option<Endpoint> {
        self.1.half_connected_to()
    }

    /// Connects it. Post only once the peer has connected too, or the first packets wait out the
    /// [timeout](crate::QpBuilder::ack_timeout).
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the endpoint is of another transport or has a field out of
    /// range, [`Error::Address`] if the port has no way to it, or a
    /// [device error](crate::Error#device-errors). Nothing is sent to the peer, so one that is gone
    /// shows only in the first completion.
    ///
    /// The queue pair comes back in the error, and can try again. If it is [half
    /// connected](Self::half_connected_to) and has a receive queue of its own, it can try only the
    /// same peer.
    pub fn connect(self, peer: &Endpoint) -> Result<Qp<Rc, R>, Refused<Self>> {
        self.connect_with(peer, &ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with settings that were not known when it was created.
    ///
    /// # Errors
    ///
    /// As there, and as for [`endpoint_with`](Self::endpoint_with). Where only the same peer can be
    /// tried again, so can only the same settings.
    pub fn connect_with(
        mut self,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<Qp<Rc, R>, Refused<Self>> {
        if let Err(error) = self.1.connect(&self.0.core, &mut self.0.setup, peer, options) {
            return Err(Refused::new(error, self));
        }
        let mut qp = self.0;
        let ours = &qp.setup.endpoint;
        qp.sender.set_disorder(Fences::of(ours) | Fences::of(peer));
        qp.tracking = R::start(ours.psn, ours.mtu.min(peer.mtu));
        Ok(qp)
    }
}

impl<R: Tracking> Qp<Rc, R> {
    /// Its own end of the connection.
    pub fn endpoint(&self) -> Endpoint {
        self.setup.endpoint
    }

    /// Posts a request and rings the doorbell.
    ///
    /// # Errors
    ///
    /// [`PostError::Full`] until the CQ has been polled. [`PostError::TooLong`],
    /// [`PostError::TooLarge`], [`PostError::OutOfBounds`] or [`PostError::BadAtomic`] if the
    /// request can never be posted here. [`PostError::Failed`] on a failed queue with
    /// [replay](crate::replay) that is full, or after a [reset](Self::reset) that the device
    /// refused. What goes wrong after the post is told by a completion.
    #[inline(always)]
    pub fn post<O: Operation, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.submit(None, request, Flags::NONE, Ring::Now)
    }

    /// Makes the next write, read, atomic or scatter list take effect after all that was posted
    /// before this call. It posts nothing; that request gets the cheapest fence mode that will do,
    /// and a write goes through the strictly ordered key.
    ///
    /// A send needs no fence to follow earlier writes, and leaves this one for the request after it.
    #[inline]
    pub fn fence(&mut self) {
        self.sender.fence();
    }

    /// Posts an empty write that completes in silence, or else with an error that has no cookie.
    /// So an idle connection finds out that its peer is gone. For a peer that allows no remote
    /// write, see [`keep_alive_by`](Self::keep_alive_by).
    ///
    /// # Errors
    ///
    /// [`PostError::Full`] or [`PostError::Failed`], as for [`Qp::post`].
    pub fn keep_alive(&mut self) -> Result<(), PostError> {
        self.submit(None, Request::new(op::KeepAlive, ()).signalled(), Flags::HIDDEN, Ring::Now)?;
        self.tracking.count(Class::Write, 0);
        Ok(())
    }

    /// As [`keep_alive`](Self::keep_alive), with a request that the peer's rights allow.
    ///
    /// # Errors
    ///
    /// [`PostError::Full`] or [`PostError::Failed`], as for any request.
    pub fn keep_alive_by(&mut self, request: KeepAlive) -> Result<(), PostError> {
        // A fence is for the caller's next request, and not for this one.
        let fence_due = self.sender.take_fence_due();
        let (nowhere, hidden) = (RemoteSlice::new(0, 0, 0), Flags::HIDDEN);
        let posted = match request {
            KeepAlive::Write => self.keep_alive(),
            KeepAlive::Read => {
                self.submit(None, Request::read((), nowhere).signalled(), hidden, Ring::Now)
            }
            KeepAlive::Send => self.submit(None, Request::send(()).signalled(), hidden, Ring::Now),
        };
        if fence_due {
            self.fence();
        }
        posted
    }

    /// Disconnects it, so that it can connect again, to any peer, under a new [`Endpoint`].
    ///
    /// It must be [drained](Qp::drain). If it has its own receive queue, pass that in with nothing
    /// outstanding: [`Qp::fail`] and polling empty it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Busy`](crate::ErrorKind::Busy) if work is outstanding, or the device's refusal
    /// of a step. The queue pair comes back in the error, and can try again. If the device had begun
    /// to disconnect it, a request is meanwhile either flushed or refused with [`PostError::Failed`].
    pub fn reset(
        mut self,
        receives: Option<&mut RecvQueue>,
    ) -> Result<Unconnected<R>, Refused<Self>> {
        match self.try_reset(receives) {
            Ok(()) => Ok(Unconnected::new(self)),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    fn try_reset(&mut self, receives: Option<&mut RecvQueue>) -> Result<()> {
        match &receives {
            Some(queue) if !queue.belongs_to(&self.core) => Err("the receive queue is another's"),
            Some(queue) if queue.outstanding() > 0 => Err(Work::Receives.advice()),
            None if self.setup.has_recv_queue => Err("its receive queue must be reset with it"),
            _ if self.sender.progress.first_failed().is_some() => {
                Err(Work::FailedRequests.advice())
            }
            _ => Ok(()),
        }
        .map_err(|why| Error::invalid(format!("cannot reset QP {:#x}: {why}", self.number())))?;
        self.check_drained()?;

        self.core.reset()?;
        self.sender.restart();
        receives.into_iter().for_each(RecvQueue::restart);
        self.setup.renew();
        self.core.initialize(&self.setup).inspect_err(|_| self.sender.close())
    }
}

impl<R: Tracking> SendBatch<'_, Rc, R> {
    /// As [`Qp::fence`], so that data and the flag that follows it go under one doorbell.
    #[inline]
    pub fn fence(&mut self) {
        self.0.fence();
    }

    /// Adds a request. If it is refused, those before it still go.
    ///
    /// # Errors
    ///
    /// As for [`Qp::post`].
    #[inline(always)]
    pub fn push<O: Operation, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.0.submit(None, request, Flags::NONE, Ring::Later)
    }
}
