//! The receiving end of an XRC connection, which has no rings and may be open several times.

use std::sync::Arc;

use mlx5::raw::{self, Umem};
use mlx5_prm::wqe::BLOCK_BYTES;
use mlx5_prm::{CreateQpIn, PmState, Qpc, RqType, ServiceType, u24};

use super::Qp;
use super::states::Core;
use crate::abi::*;
use crate::boundary::{Errno, Result, refuse, require};
use crate::context::Context;
use crate::queue::route::Route;
use crate::queue::srq::RECORD_BYTES;
use crate::queue::xrc::Xrcd;
use crate::registry::{self, Object};

impl Qp {
    pub(super) fn target(
        context: Arc<Context>,
        attr: &mut ibv_qp_init_attr_ex,
    ) -> Result<Arc<Self>> {
        require(
            attr.comp_mask & IBV_QP_INIT_ATTR_XRCD != 0,
            "an XRC receive QP needs an XRC domain",
        )?;
        let (device, xrcd) = (&context.device, registry::find::<Xrcd>(attr.xrcd)?);
        context.check_owns(&xrcd.context, Xrcd::KIND)?;
        // DEVX demands a ring and a record of every QP.
        let (memory, site) =
            (Umem::new(device, BLOCK_BYTES + RECORD_BYTES)?, raw::qp_context(device)?);
        let (domain, route) = (&xrcd.domain, Route::new(None, 0, None)?);
        let qpc = Qpc::new()
            .with_st(ServiceType::XRC)
            .with_pm_state(PmState::MIGRATED)
            .with_ts_format(site.ts_format())
            .with_pd(u24::new(domain.pd.number()))
            .with_xrcd(domain.number)
            .with_no_sq(true)
            .with_rq_type(RqType::ZERO_LENGTH)
            .with_cqn_snd(u24::new(domain.cq.number()))
            .with_cqn_rcv(u24::new(domain.cq.number()))
            .with_user_index(route.user_index())
            .with_dbr_umem_id(memory.id())
            .with_dbr_addr(BLOCK_BYTES as u64);
        let command = CreateQpIn::new().with_qpc(qpc).with_wq_umem_id(memory.id());
        // SAFETY: it reaches only the memory that it is about to keep, and the program's buffers.
        let (mut object, made) = unsafe { raw::Object::create(device, &command, &[]) }?;
        object.keep((memory, route, domain.clone()));
        attr.cap = ibv_qp_cap::default();
        let core = Core::new(object, made.qpn(), IBV_QPT_XRC_RECV, &site, &qpc);
        let qp = Self { xrcd: Some(xrcd), ..Self::bare(context, core.into(), attr.qp_context) };
        qp.listening()
    }

    /// Another handle to a receiving QP of this process. Its events go to the one that created it.
    pub(crate) fn open(context: Arc<Context>, attr: &ibv_qp_open_attr) -> Result<Self> {
        let needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        require(
            attr.comp_mask & !IBV_QP_OPEN_ATTR_CONTEXT == needed
                && attr.qp_type == IBV_QPT_XRC_RECV,
            "opening a QP needs its number, its XRC domain and the type IBV_QPT_XRC_RECV",
        )?;
        let xrcd = registry::find::<Xrcd>(attr.xrcd)?;
        context.check_owns(&xrcd.context, Xrcd::KIND)?;
        let is_it = |qp: &Self| {
            qp.core.number.value() == attr.qp_num
                && qp.xrcd.as_ref().is_some_and(|its| Arc::ptr_eq(&its.domain, &xrcd.domain))
        };
        let missing =
            || refuse(Errno::INVAL, format_args!("the XRC domain has no QP {:#x}", attr.qp_num));
        let core = registry::search(is_it).ok_or_else(missing)?.core.clone();
        let has_context = attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0;
        let qp_context = if has_context { attr.qp_context } else { std::ptr::null_mut() };
        let qp = Self { xrcd: Some(xrcd), ..Self::bare(context, core, qp_context) };
        qp.query()?;
        Ok(qp)
    }
}
