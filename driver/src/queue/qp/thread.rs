//! Queue pairs that stay on one thread, and so need one barrier to a post in place of two.

use std::marker::PhantomData;
use std::ops::Deref;

use super::Qp;
use super::datagram::Destination;
use super::xrc::XrcSrqNumber;
use crate::backend::barrier;
use crate::ring::op::{self, Operation, RemoteOperation, UcOperation};
use crate::ring::{Payload, Request, Ring};
use crate::tracking::{Flags, NoReplay, Tracking};
use crate::values::{Dc, PostError, Rc, Transport, Uc, Ud, Xrc};

/// A [`Qp`] that cannot leave its thread; see [`Qp::stay_on_thread`].
///
/// A `Qp` ends each post with a store barrier. Without it, a BlueFlame copy could still be in one
/// core's write-combining buffer when another core writes the same register, and the device would
/// get the two mixed or in the wrong order. One thread cannot race with itself in that way: the
/// barrier before its next doorbell comes first, and so does the kernel's if the thread is moved
/// to another core. So this type leaves the barrier out, and executes it on every way back to a
/// `Qp`. An 8-byte doorbell keeps both barriers, as it would not leave the buffer by itself.
///
/// ```
/// use mlx5::{Inline, PostError, Qp, Request};
///
/// fn greet_often(qp: Qp) -> Result<Qp, PostError> {
///     let mut qp = qp.stay_on_thread();
///     for _ in 0..100 {
///         qp.post(Request::send(Inline(b"hello")))?;
///     }
///     Ok(qp.into_inner())
/// }
/// ```
#[derive(Debug)]
pub struct ThreadQp<T = Rc, R = NoReplay> {
    /// First, so that the last copy is out before the register can pass to another queue.
    _flush: Flush,
    qp: Qp<T, R>,
}

/// Empties this core's write-combining buffers when it is dropped.
#[derive(Debug)]
struct Flush(PhantomData<*const ()>);

impl Drop for Flush {
    fn drop(&mut self) {
        barrier::flush_stores();
    }
}

impl<T: Transport, R: Tracking> Qp<T, R> {
    /// Ties it to this thread, which saves a store barrier in each post by BlueFlame.
    pub fn stay_on_thread(self) -> ThreadQp<T, R> {
        ThreadQp { _flush: Flush(PhantomData), qp: self }
    }
}

impl<T: Transport, R: Tracking> ThreadQp<T, R> {
    /// The queue pair, for all that this type does not offer itself. It costs the barrier.
    #[inline]
    pub fn get_mut(&mut self) -> &mut Qp<T, R> {
        barrier::flush_stores();
        &mut self.qp
    }

    /// Lets it move between threads again.
    pub fn into_inner(self) -> Qp<T, R> {
        self.qp
    }
}

impl<T, R> Deref for ThreadQp<T, R> {
    type Target = Qp<T, R>;

    fn deref(&self) -> &Qp<T, R> {
        &self.qp
    }
}

impl<R: Tracking> ThreadQp<Rc, R> {
    /// As [`Qp::post`].
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as there.
    #[inline(always)]
    pub fn post<O: Operation, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.qp.submit(None, request, Flags::NONE, Ring::NowOnThisThread)
    }

    /// As [`Qp::fence`].
    #[inline]
    pub fn fence(&mut self) {
        self.qp.sender.fence();
    }
}

impl ThreadQp<Ud> {
    /// As [`Qp::post_to`] on UD.
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as there.
    #[inline(always)]
    pub fn post_to<P: Payload>(
        &mut self,
        to: &Destination<Ud>,
        request: Request<op::Send, P>,
    ) -> Result<(), PostError> {
        self.qp.send(to, request, Ring::NowOnThisThread)
    }
}

impl ThreadQp<Dc> {
    /// As [`Qp::post_to`] on DC.
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as there.
    #[inline(always)]
    pub fn post_to<O: RemoteOperation, P: Payload>(
        &mut self,
        to: &Destination<Dc>,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.qp.request(to, request, Ring::NowOnThisThread)
    }

    /// As [`Qp::fence`].
    #[inline]
    pub fn fence(&mut self) {
        self.qp.sender.fence();
    }
}

impl ThreadQp<Uc> {
    /// As [`Qp::post`] on UC.
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as there.
    #[inline(always)]
    pub fn post<O: UcOperation, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.qp.submit(None, request, Flags::NONE, Ring::NowOnThisThread)
    }
}

impl ThreadQp<Xrc> {
    /// As [`Qp::post_to`] on XRC.
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as there.
    #[inline(always)]
    pub fn post_to<O: RemoteOperation, P: Payload>(
        &mut self,
        srq: XrcSrqNumber,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.qp.request(srq, request, Ring::NowOnThisThread)
    }

    /// As [`Qp::fence`].
    #[inline]
    pub fn fence(&mut self) {
        self.qp.sender.fence();
    }
}
