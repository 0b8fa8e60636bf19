//! The streams of a DC initiator, which neither wait for each other nor fail together.

use mlx5_prm::{QpcExt, Rts2rtsQpExtIn, u24};

use super::datagram::Destination;
use super::{Qp, SendBatch};
use crate::ring::op::{OnStream, RemoteOperation};
use crate::ring::{Payload, Request, Ring};
use crate::values::{Dc, PostError, Result};

impl Qp<Dc> {
    /// As [`post_to`](Self::post_to), which uses stream 0, but on any
    /// [stream](crate::QpBuilder::streams). Only the requests of one stream run in order, and a
    /// [fence](Self::fence) orders no others. Completions come in the order of posting all the same.
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as there.
    #[inline(always)]
    pub fn post_on<O: RemoteOperation, P: Payload>(
        &mut self,
        stream: u16,
        to: &Destination<Dc>,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.request(to, request.wrapped(|op| OnStream { op, stream }), Ring::Now)
    }

    /// Lets a stream work again after one of its requests has failed. Call it once all that was
    /// posted to the stream has been flushed, or some of that may run.
    ///
    /// # Errors
    ///
    /// The device refuses if the stream has not failed, or if the whole queue has; see
    /// [`recover`](Self::recover).
    pub fn reset_stream(&mut self, stream: u16) -> Result<()> {
        let command = Rts2rtsQpExtIn::new()
            .with_qpn(u24::new(self.number()))
            .with_qpc_ext(true)
            .with_reset_dci_stream(true)
            .with_qpc_data_ext(QpcExt::new().with_dci_stream_channel_id(stream));
        self.core.object.modify(&command).map(drop)
    }
}

impl SendBatch<'_, Dc> {
    /// Adds a request on a stream; see [`Qp::post_on`].
    ///
    /// # Errors
    ///
    /// Any [`PostError`], as there.
    #[inline(always)]
    pub fn push_on<O: RemoteOperation, P: Payload>(
        &mut self,
        stream: u16,
        to: &Destination<Dc>,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        self.0.request(to, request.wrapped(|op| OnStream { op, stream }), Ring::Later)
    }
}
