//! The streams of a DC initiator: asking for them, and resetting one that has failed.

use mlx5_prm::{QpState, Qpc, QpcExt, Rts2rtsQpExtIn, Rts2rtsQpIn, Rts2rtsQpOut};
use zerocopy::FromBytes;

use super::Firmware;
use super::call::Call;
use super::transition::Transition;
use crate::engine::Engine;
use crate::refusal::{Refusal, Result, require};
use crate::transport::{Delivery, Transport};

impl Firmware {
    pub(super) fn check_streams(&self, qpc: &Qpc) -> Result {
        let caps = self.caps.general();
        let (running, failed) =
            (qpc.log_num_dci_stream_channels(), qpc.log_num_dci_errored_streams());
        let is_initiator = Transport::accepted(qpc.st()).delivery == Delivery::Dynamic;
        require(
            is_initiator || running.max(failed).count() == 1,
            "only a DC initiator has streams",
        )?;
        require(
            running <= caps.log_max_dci_stream_channels(),
            "`log_num_dci_stream_channels` exceeds `log_max_dci_stream_channels`",
        )?;
        require(
            failed <= caps.log_max_dci_errored_streams(),
            "`log_num_dci_errored_streams` exceeds `log_max_dci_errored_streams`",
        )
    }

    /// The one transition that takes a field of the context's extension.
    pub(super) fn rts_to_rts(
        &self,
        engine: &mut Engine,
        call: Call<'_, Rts2rtsQpIn>,
    ) -> Result<Rts2rtsQpOut> {
        let (uid, qpn, optional) = (call.uid, call.qpn(), *call.optional());
        if call.opt_param_mask_95_32() == 0 {
            self.transition(engine, uid, qpn, Transition::RtsToRts, optional, call.qpc())?;
            return Ok(Rts2rtsQpOut::new());
        }
        let reset = Rts2rtsQpExtIn::new().with_reset_dci_stream(true).opt_param_mask_95_32();
        require(
            call.opt_param_mask_95_32() == reset && optional.bits() == 0,
            "`opt_param_mask_95_32` can name only `dci_stream_channel_id`, and only alone",
        )?;
        let extension = QpcExt::read_from_prefix(call.tail).ok().filter(|_| call.qpc_ext());
        let (extension, _) = extension.ok_or(Refusal::bad("resetting a stream needs `qpc_ext`"))?;
        let is_ready = self.own_qp(engine, uid, qpn)?.state() == QpState::RTS;
        // rdma-core's tests expect a card to refuse a stream that works.
        require(
            is_ready && engine.reset_stream(qpn.value(), extension.dci_stream_channel_id()),
            "the QP is not ready to send, or `dci_stream_channel_id` names no failed stream",
        )?;
        Ok(Rts2rtsQpOut::new())
    }
}
