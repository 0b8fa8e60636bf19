//! The transports that name a destination in each request: UD and DC.

use std::marker::PhantomData;

use mlx5_prm::{WqeAv, u24};

use super::{Qp, SendBatch};
use crate::ring::op::{self, Class, RemoteOperation};
use crate::ring::{Payload, Request, Ring};
use crate::tracking::{Fences, Flags};
use crate::values::{Dc, Endpoint, FlushWord, PostError, Result, Ud};

/// The address of a UD queue pair or a DC target, resolved and ready to go into requests: an
/// address handle. It serves every queue of its transport on the device that made it.
///
/// ```
/// use mlx5::{Endpoint, Inline, Qp, Request, Ud};
///
/// fn greet(qp: &mut Qp<Ud>, peer: &Endpoint) -> mlx5::Result<()> {
///     let peer = qp.destination(peer)?;
///     Ok(qp.post_to(&peer, Request::send(Inline(b"hello")))?)
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Destination<T> {
    address: WqeAv,
    /// UD: the longest datagram.
    mtu: u32,
    /// DC: what fences must reckon with at the target.
    disorder: Fences,
    /// DC: what to read ahead of a fenced write.
    flush_word: Option<FlushWord>,
    transport: PhantomData<T>,
}

impl<T: super::Transport> Qp<T> {
    fn resolve(&self, peer: &Endpoint, key: u64) -> Result<Destination<T>> {
        let path = self.setup.path_to(self.core.device(), peer)?;
        Ok(Destination {
            address: path.address_vector(u24::new(peer.number), key),
            mtu: peer.mtu.min(self.setup.endpoint.mtu).bytes(),
            // The service level goes with the address, to whichever queue uses it.
            disorder: Fences::of(peer)
                | Fences::of(&self.setup.endpoint)
                | peer.flush_word.map_or(Fences::empty(), |_| Fences::UNUSUAL),
            flush_word: peer.flush_word,
            transport: PhantomData,
        })
    }
}

impl Qp<Ud> {
    /// What peers need to send to it.
    pub fn endpoint(&self) -> Endpoint {
        self.setup.endpoint
    }

    /// Resolves a peer's address. On RoCE this may wait for the neighbour's MAC, so keep the result.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if `peer` is not a UD endpoint or
    /// has a field out of range, [`Error::Address`](crate::Error::Address) if the port has no way
    /// to it, or a [device error](crate::Error#device-errors).
    pub fn destination(&self, peer: &Endpoint) -> Result<Destination<Ud>> {
        self.resolve(peer, WqeAv::new().with_qkey(peer.key as u32).dc_key())
    }

    /// Posts a send of at most one MTU and rings the doorbell.
    ///
    /// # Errors
    ///
    /// [`PostError::Full`] until the CQ has been polled, [`PostError::TooLong`] for more than the
    /// smaller MTU of the two ends, and [`PostError::TooLarge`] for more slices or inline bytes
    /// than the queue was made for.
    #[inline(always)]
    pub fn post_to<P: Payload>(
        &mut self,
        to: &Destination<Ud>,
        request: Request<op::Send, P>,
    ) -> Result<(), PostError> {
        self.send(to, request, Ring::Now)
    }

    /// Lets it send again after a request has failed. It must be [drained](Qp::drain), and in
    /// [`QpState::SendError`](crate::QpState::SendError).
    ///
    /// # Errors
    ///
    /// [`Busy`](crate::ErrorKind::Busy) if it is not drained,
    /// [`Error::Command`](crate::Error::Command) if it is in another state, or another
    /// [device error](crate::Error#device-errors).
    pub fn recover(&mut self) -> Result<()> {
        self.check_drained()?;
        self.core.resume(&self.setup)
    }

    #[inline(always)]
    pub(super) fn send<P: Payload>(
        &mut self,
        to: &Destination<Ud>,
        request: Request<op::Send, P>,
        ring: Ring,
    ) -> Result<(), PostError> {
        if request.payload.bytes() > to.mtu.into() {
            return Err(PostError::TooLong);
        }
        self.submit(Some(&to.address), request, Flags::NONE, ring)
    }
}

impl SendBatch<'_, Ud> {
    /// Adds a send. If it is refused, those before it still go.
    ///
    /// # Errors
    ///
    /// As for [`post_to`](Qp::post_to) on the queue itself.
    #[inline(always)]
    pub fn push_to<P: Payload>(
        &mut self,
        to: &Destination<Ud>,
        request: Request<op::Send, P>,
    ) -> Result<(), PostError> {
        self.0.send(to, request, Ring::Later)
    }
}

impl Qp<Dc> {
    /// Resolves a target's address. On RoCE this may wait for the neighbour's MAC, so keep the
    /// result. The target's MTU must be at least the initiator's.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if `target` is not a DC endpoint,
    /// has a field out of range or has a smaller MTU, [`Error::Address`](crate::Error::Address) if
    /// the port has no way to it, or a [device error](crate::Error#device-errors).
    pub fn destination(&self, target: &Endpoint) -> Result<Destination<Dc>> {
        let (ours, theirs) = (self.setup.endpoint.mtu.bytes(), target.mtu.bytes());
        if theirs < ours {
            return Err(crate::values::Error::invalid(format!(
                "the target's MTU is {theirs} and the initiator's {ours}; create it with that MTU"
            )));
        }
        if target.flush_word.is_some() {
            // Here a failure can be explained, and no post has to wait for it.
            self.landing()?;
        }
        self.resolve(target, target.key)
    }

    /// Posts a request and rings the doorbell. Requests run in order, whatever their targets, so
    /// one slow target holds up those behind it.
    ///
    /// # Errors
    ///
    /// As for [`Qp::post`], with [`PostError::Failed`] after a `recover` that the device refused.
    /// [`PostError::OutOfResources`] can come only for a destination that another queue resolved.
    #[inline(always)]
    pub fn post_to<O: RemoteOperation, P: Payload>(
        &mut self,
        to: &Destination<Dc>,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.request(to, request, Ring::Now)
    }

    /// As [`Qp::fence`] on a connection.
    #[inline]
    pub fn fence(&mut self) {
        self.sender.fence();
    }

    /// Lets it work again after one target has failed it. It must be [drained](Qp::drain); the
    /// requests that were flushed, to whichever target, are the caller's to post again.
    ///
    /// If the device refuses a step, call it again. Until it has succeeded, a request is either
    /// flushed or refused with [`PostError::Failed`].
    ///
    /// # Errors
    ///
    /// [`Busy`](crate::ErrorKind::Busy) if it is not drained, or a
    /// [device error](crate::Error#device-errors).
    pub fn recover(&mut self) -> Result<()> {
        self.check_drained()?;
        self.core.reset()?;
        self.sender.restart();
        let started = self.core.initialize(&self.setup).and_then(|()| self.core.start(&self.setup));
        started.inspect_err(|_| self.sender.close())
    }

    #[inline(always)]
    pub(super) fn request<O: RemoteOperation, P: Payload>(
        &mut self,
        to: &Destination<Dc>,
        request: Request<O, P>,
        ring: Ring,
    ) -> Result<(), PostError> {
        if !self.sender.knows(to.disorder) {
            std::hint::cold_path();
            self.sender.add_disorder(to.disorder - Fences::UNUSUAL);
            // A fence that is due always takes a queue off its fast path.
            if request.op.class() == Class::Write
                && !self.sender.is_clear_for(1)
                && let Some(word) = to.flush_word
            {
                return self.write_after_flush(&to.address, word, &request.copied(), ring);
            }
        }
        self.submit(Some(&to.address), request, Flags::NONE, ring)
    }
}

impl SendBatch<'_, Dc> {
    /// As [`Qp::fence`] on a connection.
    #[inline]
    pub fn fence(&mut self) {
        self.0.fence();
    }

    /// Adds a request. If it is refused, those before it still go.
    ///
    /// # Errors
    ///
    /// As for `post_to` on the queue itself.
    #[inline(always)]
    pub fn push_to<O: RemoteOperation, P: Payload>(
        &mut self,
        to: &Destination<Dc>,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.0.request(to, request, Ring::Later)
    }
}
