//! The shared receive queues of XRC domains. Each is kept as the linked-list RMP that it resembles.

use mlx5_prm::{RmpState, Rmpc, XrcSrqc, u4, u24};

use super::receive::Rmp;
use super::{Engine, Ring, TooSmall};

impl Engine {
    /// `shape` describes the same ring as `context`.
    pub(crate) fn create_xrc_srq(
        &mut self,
        number: u32,
        (context, shape): (&XrcSrqc, &Rmpc),
        ring: Ring,
    ) -> Result<(), TooSmall> {
        self.core.rmps.insert(number, Rmp { xrc: Some(*context), ..Rmp::new(shape, &ring)? });
        Ok(())
    }

    pub(crate) fn query_xrc_srq(&self, number: u32) -> Option<XrcSrqc> {
        let Rmp { context, receives, xrc } = self.core.rmps.get(number)?;
        let state = u4::new((context.state() != RmpState::RDY).into());
        Some((*xrc)?.with_state(state).with_lwm(context.wq().lwm()).with_wqe_cnt(receives.taken))
    }

    /// No QP keeps such a queue alive, so a message may be halfway through one of its buffers.
    pub(crate) fn destroy_xrc_srq(&mut self, number: u32) {
        self.core.memory.settle_all();
        self.core.rmps.remove(number);
        self.qps.values_mut().for_each(|qp| qp.forget_queue(u24::new(number)));
    }
}
