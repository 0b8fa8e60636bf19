//! Posting on an unreliable connection.

use super::{Qp, SendBatch};
use crate::ring::op::UcOperation;
use crate::ring::{Payload, Request, Ring};
use crate::tracking::Flags;
use crate::values::{Endpoint, PostError, Result, Uc};

impl Qp<Uc> {
    /// Its own end of the connection.
    pub fn endpoint(&self) -> Endpoint {
        self.setup.endpoint
    }

    /// Posts a send or a write and rings the doorbell. Its completion says only that it has left.
    ///
    /// Nothing else compiles:
    ///
    /// ```compile_fail,E0277
    /// use mlx5::{LocalSlice, Qp, RemoteSlice, Request, Uc};
    ///
    /// fn fetch(qp: &mut Qp<Uc>, local: LocalSlice, remote: RemoteSlice) {
    ///     qp.post(Request::read(local, remote));
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as on RC.
    #[inline(always)]
    pub fn post<O: UcOperation, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.submit(None, request, Flags::NONE, Ring::Now)
    }

    /// Lets it send again after a request has failed, which has left it in
    /// [`QpState::SendError`](crate::QpState::SendError).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Busy`](crate::ErrorKind::Busy) unless it is [drained](Qp::drain), or the device's
    /// refusal if it is in another state.
    pub fn recover(&mut self) -> Result<()> {
        self.check_drained()?;
        self.core.resume(&self.setup)
    }
}

impl SendBatch<'_, Uc> {
    /// Adds a send or a write. If it is refused, those before it still go.
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as on RC.
    #[inline(always)]
    pub fn push<O: UcOperation, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.0.submit(None, request, Flags::NONE, Ring::Later)
    }
}
