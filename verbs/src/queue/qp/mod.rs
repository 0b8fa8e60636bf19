//! Queue pairs.

mod create;
mod rules;
mod sizes;
mod states;

use std::sync::Arc;

use self::states::Core;
use super::cq::Cq;
use super::lock::Lock;
use super::receive::Receiver;
use super::route::Route;
use super::send::Sender;
use super::srq::Srq;
use crate::abi::*;
use crate::boundary::Result;
use crate::context::{Context, Subject, Unacknowledged};
use crate::memory::Pd;
use crate::registry::{Object, Public};

#[repr(C)]
pub(crate) struct Qp {
    pub(crate) public: Public<ibv_qp_ex>,
    /// Entries that later releases add to the table stay null. Their operations cannot be asked for.
    _later: [usize; 8],
    pub(crate) sender: Lock<Option<Sender>>,
    pub(crate) receiver: Lock<Option<Receiver>>,
    /// The fields from here on are dropped in this order: first the QP in firmware, then its CQEs.
    core: Arc<Core>,
    completions: Option<Completions>,
    pub(crate) unacknowledged: Arc<Unacknowledged>,
    /// Whether it has the table of `ibv_wr_*`.
    pub(crate) is_extended: bool,
    cap: ibv_qp_cap,
    signals_all: bool,
    _srq: Option<Arc<Srq>>,
    _pd: Option<Arc<Pd>>,
    context: Arc<Context>,
}

/// Where a QP's CQEs are.
struct Completions {
    route: Arc<Route>,
    cqs: Vec<Arc<Cq>>,
}

impl Completions {
    fn purge(&self) {
        self.cqs.iter().for_each(|cq| cq.poller.lock().purge(&self.route));
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        self.purge();
    }
}

impl Qp {
    /// # Safety
    ///
    /// It must be the `ibv_qp` or `ibv_qp_ex` of a QP of this library that stays alive.
    #[inline(always)]
    pub(crate) unsafe fn at<'a, C>(public: *mut C) -> &'a Self {
        // SAFETY: it starts with what the program sees of it.
        unsafe { &*public.cast() }
    }

    fn subject(&self) -> Subject {
        Subject::Qp(self.core.number.value())
    }

    fn show_state(&self, state: u32) {
        // SAFETY: the field is the library's to write.
        unsafe { (*self.public()).state = state };
    }

    pub(crate) fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result {
        self.core.modify(&self.context, attr, mask, |state| {
            if state == IBV_QPS_RESET {
                self.completions.iter().for_each(Completions::purge);
                self.sender.lock().iter_mut().for_each(Sender::reset);
                self.receiver.lock().iter_mut().for_each(Receiver::reset);
            } else {
                self.receiver.lock().iter_mut().for_each(Receiver::open);
            }
            if state >= IBV_QPS_RTS {
                self.sender.lock().iter_mut().for_each(Sender::open);
            }
            self.show_state(state);
        })
    }

    pub(crate) fn query(&self) -> Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        let (attr, cap) = (self.core.query()?, self.cap);
        self.show_state(attr.qp_state);
        // SAFETY: the program does not change these while it asks for them.
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = unsafe { *self.public() };
        let sq_sig_all = self.signals_all.into();
        let created =
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        Ok((ibv_qp_attr { cap, ..attr }, created))
    }
}

impl Object for Qp {
    type C = ibv_qp;
    const KIND: &'static str = "QP";

    fn public(&self) -> *mut ibv_qp {
        self.public.get().cast()
    }

    fn retire(&self, patiently: bool) {
        self.context.ignore(self.subject());
        if patiently {
            self.unacknowledged.wait(Self::KIND);
        }
    }
}
