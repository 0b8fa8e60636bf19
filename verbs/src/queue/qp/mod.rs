//! Queue pairs.

mod create;
mod multicast;
mod rules;
mod sizes;
mod states;
mod target;

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use mlx5::{Gid, raw};

use self::states::Core;
use super::cq::Completions;
use super::lock::Lock;
use super::receive::Receiver;
use super::send::SendQueue;
use super::srq::Srq;
use super::xrc::Xrcd;
use crate::abi::*;
use crate::boundary::{Errno, Result, lock, refuse};
use crate::context::{Context, Subject, Unacknowledged};
use crate::host;
use crate::memory::Pd;
use crate::registry::{self, Object, Public};

#[repr(C)]
pub(crate) struct Qp {
    public: Public<ibv_qp_ex>,
    /// Entries that later releases add to the table stay null. Their operations cannot be asked for.
    _later: [usize; 8],
    pub(crate) sender: Lock<Option<SendQueue>>,
    pub(crate) receiver: Lock<Option<Receiver>>,
    /// These three must be dropped in this order: the attachments, the QP in firmware, and its CQEs.
    groups: Mutex<HashMap<Gid, raw::Object>>,
    core: Arc<Core>,
    completions: Option<Completions>,
    pub(crate) unacknowledged: Arc<Unacknowledged>,
    /// Whether it has the table of `ibv_wr_*`.
    pub(crate) is_extended: bool,
    /// Whether the QP's events come to this handle.
    listens: bool,
    cap: ibv_qp_cap,
    signals_all: bool,
    _srq: Option<Arc<Srq>>,
    xrcd: Option<Arc<Xrcd>>,
    _pd: Option<Arc<Pd>>,
    context: Arc<Context>,
}

impl Qp {
    /// A handle that has no rings.
    fn bare(context: Arc<Context>, core: Arc<Core>, qp_context: *mut c_void) -> Self {
        let qp_base = ibv_qp {
            context: context.public(),
            qp_context,
            handle: registry::next_handle(),
            qp_num: core.number.value(),
            state: IBV_QPS_RESET,
            qp_type: core.qp_type,
            ..Default::default()
        };
        Self {
            public: Public::new(ibv_qp_ex { qp_base, ..Default::default() }),
            _later: [0; _],
            sender: Lock::new(None, true),
            receiver: Lock::new(None, true),
            groups: Mutex::default(),
            core,
            completions: None,
            unacknowledged: Arc::default(),
            is_extended: false,
            listens: false,
            cap: ibv_qp_cap::default(),
            signals_all: false,
            _srq: None,
            xrcd: None,
            _pd: None,
            context,
        }
    }

    /// Gives it its address, and has its events delivered.
    fn listening(self) -> Result<Arc<Self>> {
        raw::report_establishment(&self.context.device, self.core.number.value())?;
        let qp = Arc::new(Self { listens: true, ..self });
        qp.context.listen(qp.subject(), qp.public(), &qp.unacknowledged);
        Ok(qp)
    }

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
                self.sender.lock().iter_mut().for_each(|queue| queue.sender.reset());
                self.receiver.lock().iter_mut().for_each(Receiver::reset);
            } else {
                self.receiver.lock().iter_mut().for_each(Receiver::open);
            }
            if state >= IBV_QPS_RTS {
                self.sender.lock().iter_mut().for_each(|queue| queue.sender.open());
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

    fn check_idle(&self) -> Result {
        match lock(&self.groups).is_empty() {
            true => Ok(()),
            false => {
                Err(refuse(Errno::BUSY, "a QP cannot be destroyed while it is attached to a group"))
            }
        }
    }

    fn retire(&self, patiently: bool) {
        host::hasten(&self.context.device);
        if self.listens {
            self.context.ignore(self.subject());
        }
        if patiently {
            self.unacknowledged.wait(Self::KIND);
        }
    }
}
