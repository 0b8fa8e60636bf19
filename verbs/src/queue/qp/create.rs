//! Creating a queue pair.

use std::sync::Arc;

use mlx5::Feature;
use mlx5::raw::{self, Doorbell, RecvMemory, RecvRing, SendRing};
use mlx5_prm::wqe::Transport;
use mlx5_prm::{Bytes, CreateQpIn, PmState, Pow2, QpDoorbellRecord, Qpc, RqType, ServiceType, u24};

use super::sizes::Sizes;
use super::states::Core;
use super::{Completions, Qp};
use crate::abi::*;
use crate::boundary::{Errno, Result, lacks, refuse, require};
use crate::context::Context;
use crate::memory::Pd;
use crate::queue::cq::Cq;
use crate::queue::lock::Lock;
use crate::queue::receive::Receiver;
use crate::queue::route::{Route, Wqes};
use crate::queue::send::Sender;
use crate::queue::srq::{RECORD_BYTES, Srq, log2};
use crate::registry::{self, Object, Public};

/// How firmware and the WQE parser call a type of QP.
fn transport(context: &Context, qp_type: u32) -> Result<(ServiceType, Transport)> {
    let (feature, service, wqes) = match qp_type {
        IBV_QPT_RC => (Feature::Rc, ServiceType::RC, Transport::Rc),
        IBV_QPT_UD => (Feature::Ud, ServiceType::UD, Transport::Ud),
        IBV_QPT_UC => (Feature::Uc, ServiceType::UC, Transport::Rc),
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => return Err(lacks("UC or XRC")),
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => {
            return Err(lacks("raw Ethernet QPs, or a vendor's own types"));
        }
        _ => return Err(refuse(Errno::INVAL, format_args!("{qp_type} is no type of QP"))),
    };
    context.device.caps().require(feature)?;
    Ok((service, wqes))
}

/// Checks the optional attributes, and says whether the QP is to be deaf to its own multicasts.
fn check_options(attr: &ibv_qp_init_attr_ex) -> Result<bool> {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_XRCD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;

    let flags =
        if attr.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 { attr.create_flags } else { 0 };
    match (attr.comp_mask & !KNOWN, flags & !IBV_QP_CREATE_BLOCK_SELF_MCAST_LB) {
        (0, 0) => Ok(flags != 0),
        (0, flags) => Err(lacks(format_args!("a QP with the `create_flags` {flags:#x}"))),
        (mask, _) => Err(lacks(format_args!("a QP with the `comp_mask` {mask:#x}"))),
    }
}

impl Qp {
    /// Writes the sizes that it grants back to `attr`. `table` has the functions of `ibv_wr_*`.
    pub(crate) fn new(
        context: Arc<Context>,
        attr: &mut ibv_qp_init_attr_ex,
        table: ibv_qp_ex,
    ) -> Result<Arc<Self>> {
        let (device, qp_type) = (&context.device, attr.qp_type);
        let ((service, transport), blocks_multicast) =
            (transport(&context, qp_type)?, check_options(attr)?);
        let sizes = Sizes::new(&context, attr)?;
        require(attr.comp_mask & IBV_QP_INIT_ATTR_PD != 0, "this type of QP needs a PD")?;
        require(
            !attr.send_cq.is_null() && !attr.recv_cq.is_null(),
            "this type of QP needs both its CQs",
        )?;
        let (pd, srq) = (registry::find::<Pd>(attr.pd)?, registry::find_optional::<Srq>(attr.srq)?);
        let (send_cq, recv_cq) =
            (registry::find::<Cq>(attr.send_cq)?, registry::find::<Cq>(attr.recv_cq)?);
        context.check_owns(&pd.context, Pd::KIND)?;
        [&send_cq, &recv_cq]
            .into_iter()
            .try_for_each(|cq| context.check_owns(&cq.context, Cq::KIND))?;
        srq.iter().try_for_each(|srq| context.check_owns(&srq.pd.context, Srq::KIND))?;

        let memory =
            Arc::new(pd.ring_memory(sizes.record_offset() + RECORD_BYTES, MLX5DV_RES_TYPE_QP)?);
        let (doorbell, site) = (Doorbell::new(device)?, raw::qp_context(device)?);
        let (offset, blocks) = (sizes.send_offset(), sizes.send_blocks as usize);
        let wqes = Wqes { memory: memory.clone(), offset, blocks, transport };
        let route =
            Route::new(Some(wqes), sizes.recv_wqes, srq.as_ref().map(|srq| srq.ring.clone()))?;
        let mut qpc = Qpc::new()
            .with_st(service)
            .with_pm_state(PmState::MIGRATED)
            .with_ts_format(site.ts_format())
            .with_block_lb_mc(blocks_multicast)
            .with_pd(u24::new(pd.domain.number()))
            .with_log_sq_size(log2(sizes.send_blocks))
            .with_cqn_snd(u24::new(send_cq.number))
            .with_cqn_rcv(u24::new(recv_cq.number))
            .with_rq_type(RqType::ZERO_LENGTH)
            .with_user_index(route.user_index())
            .with_uar_page(u24::new(doorbell.id()))
            .with_dbr_umem_id(memory.id())
            .with_dbr_addr(sizes.record_offset() as u64);
        if let Some(srq) = &srq {
            qpc.set_rq_type(RqType::SRQ);
            qpc.set_srqn_rmpn_xrqn(srq.number);
        } else if sizes.recv_wqes > 0 {
            let stride = Pow2::new(Bytes::new(sizes.recv_stride as u64));
            qpc.set_rq_type(RqType::REGULAR);
            qpc.set_log_rq_size(log2(sizes.recv_wqes));
            qpc.set_rq_stride(
                stride.expect("a receive WQE is a power of two, within `max_wqe_sz_rq`"),
            );
        }
        let command = CreateQpIn::new().with_qpc(qpc).with_wq_umem_id(memory.id());
        // SAFETY: it reaches only the memory that it is about to keep, and the program's buffers.
        let (mut object, made) = unsafe { raw::Object::create(device, &command, &[]) }?;
        let number = made.qpn();

        // SAFETY: the rings and the record lie in the memory. The route keeps that, and the rings'
        // owners keep the route. The object keeps the doorbell until the QP is destroyed.
        let (send_ring, recv_ring) = unsafe {
            let (start, record) = (memory.as_ptr(), memory.as_ptr().add(sizes.record_offset()));
            let [sent, received] = [QpDoorbellRecord::SEND, QpDoorbellRecord::RECEIVE]
                .map(|it| record.add(it.byte_offset()));
            let send = doorbell.memory(number.value(), start.add(offset), sizes.send_blocks, sent);
            let receive = RecvMemory::new(start, sizes.recv_wqes, sizes.recv_stride, received);
            (SendRing::new(send), (sizes.recv_wqes > 0).then(|| RecvRing::new(receive)))
        };
        object.keep((
            memory,
            doorbell,
            pd.domain.clone(),
            send_cq.handle.clone(),
            recv_cq.handle.clone(),
        ));

        attr.cap = sizes.granted();
        let qp_base = ibv_qp {
            context: context.public(),
            qp_context: attr.qp_context,
            pd: attr.pd,
            send_cq: attr.send_cq,
            recv_cq: attr.recv_cq,
            srq: attr.srq,
            handle: route.user_index().value(),
            qp_num: number.value(),
            state: IBV_QPS_RESET,
            qp_type,
            ..Default::default()
        };
        let mut cqs = vec![send_cq, recv_cq];
        cqs.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let qp = Arc::new(Self {
            public: Public::new(ibv_qp_ex { qp_base, ..table }),
            _later: [0; _],
            sender: Lock::new(
                Some(Sender::new(send_ring, route.clone(), sizes.terms)),
                pd.needs_locks(),
            ),
            receiver: Lock::new(
                recv_ring.map(|ring| Receiver::new(ring, route.clone())),
                pd.needs_locks(),
            ),
            core: Core::new(object, number, qp_type, &site, &qpc).into(),
            completions: Some(Completions { route, cqs }),
            unacknowledged: Arc::default(),
            is_extended: attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0,
            cap: attr.cap,
            signals_all: attr.sq_sig_all != 0,
            _srq: srq,
            _pd: Some(pd),
            context,
        });
        qp.context.listen(qp.subject(), qp.public(), &qp.unacknowledged);
        Ok(qp)
    }
}
