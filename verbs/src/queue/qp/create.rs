//! Creating a queue pair that has rings.

use std::sync::Arc;

use mlx5::Feature;
use mlx5::raw::{self, Doorbell, RecvMemory, RecvRing, SendRing};
use mlx5_prm::wqe::Transport;
use mlx5_prm::{
    Bytes, CreateQpIn, PmState, Pow2, QpDoorbellRecord, Qpc, RqType, ServiceType, TimestampFormat,
    u24,
};

use super::Qp;
use super::sizes::Sizes;
use super::states::Core;
use crate::abi::*;
use crate::boundary::{Errno, Result, lacks, refuse, require};
use crate::context::Context;
use crate::memory::Pd;
use crate::queue::cq::{Completions, Cq};
use crate::queue::lock::Lock;
use crate::queue::receive::Receiver;
use crate::queue::route::{Route, Wqes};
use crate::queue::send::SendQueue;
use crate::queue::srq::{RECORD_BYTES, Srq, log2};
use crate::queue::xrc::Domain;
use crate::registry::{self, Object, Public};

/// How firmware and the WQE parser call a type of QP.
fn transport(context: &Context, qp_type: u32) -> Result<(ServiceType, Transport)> {
    let (feature, service, wqes) = match qp_type {
        IBV_QPT_RC => (Feature::Rc, ServiceType::RC, Transport::Rc),
        IBV_QPT_UC => (Feature::Uc, ServiceType::UC, Transport::Rc),
        IBV_QPT_UD => (Feature::Ud, ServiceType::UD, Transport::Ud),
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => (Feature::Xrc, ServiceType::XRC, Transport::Xrc),
        IBV_QPT_RAW_PACKET => return Err(lacks("raw Ethernet QPs")),
        IBV_QPT_DRIVER => return Err(lacks("a vendor's own types of QP")),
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

/// The objects that a new QP names.
struct Parents {
    pd: Arc<Pd>,
    send_cq: Arc<Cq>,
    recv_cq: Arc<Cq>,
    srq: Option<Arc<Srq>>,
}

impl Parents {
    fn find(context: &Context, attr: &ibv_qp_init_attr_ex) -> Result<Self> {
        // An XRC sender receives nothing, whatever it names.
        let receives = attr.qp_type != IBV_QPT_XRC_SEND;
        let recv_cq = if receives { attr.recv_cq } else { attr.send_cq };
        require(attr.comp_mask & IBV_QP_INIT_ATTR_PD != 0, "this type of QP needs a PD")?;
        require(!attr.send_cq.is_null() && !recv_cq.is_null(), "a QP lacks one of its CQs")?;
        let found = Self {
            pd: registry::find(attr.pd)?,
            send_cq: registry::find(attr.send_cq)?,
            recv_cq: registry::find(recv_cq)?,
            srq: if receives { registry::find_optional(attr.srq)? } else { None },
        };
        context.check_owns(&found.pd.context, Pd::KIND)?;
        context.check_owns(&found.send_cq.context, Cq::KIND)?;
        context.check_owns(&found.recv_cq.context, Cq::KIND)?;
        if let Some(srq) = &found.srq {
            context.check_owns(&srq.pd.context, Srq::KIND)?;
            require(!srq.is_xrc(), "no QP can have an XRC SRQ as its own")?;
        }
        Ok(found)
    }

    /// Adds them, and the receive ring, to a context.
    fn describe(&self, sizes: &Sizes, qpc: Qpc) -> Qpc {
        let mut qpc = qpc
            .with_pd(u24::new(self.pd.domain.number()))
            .with_cqn_snd(u24::new(self.send_cq.number))
            .with_cqn_rcv(u24::new(self.recv_cq.number));
        if self.send_cq.has_timestamps || self.recv_cq.has_timestamps {
            qpc.set_ts_format(TimestampFormat::FREE_RUNNING);
        }
        match (&self.srq, sizes.recv_wqes) {
            (Some(srq), _) => qpc.with_rq_type(RqType::SRQ).with_srqn_rmpn_xrqn(srq.number),
            (None, 0) => qpc.with_rq_type(RqType::ZERO_LENGTH),
            (None, wqes) => {
                let stride = Pow2::new(Bytes::new(sizes.recv_stride as u64));
                let stride =
                    stride.expect("a receive WQE is a power of two, within `max_wqe_sz_rq`");
                qpc.with_rq_type(RqType::REGULAR)
                    .with_log_rq_size(log2(wqes))
                    .with_rq_stride(stride)
            }
        }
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
        if qp_type == IBV_QPT_XRC_RECV {
            return Self::target(context, attr);
        }
        let (sizes, parents) = (Sizes::new(&context, attr)?, Parents::find(&context, attr)?);
        let memory = Arc::new(
            parents.pd.ring_memory(sizes.record_offset() + RECORD_BYTES, MLX5DV_RES_TYPE_QP)?,
        );
        let (doorbell, site) = (Doorbell::new(device)?, raw::qp_context(device)?);
        // In an empty domain, a peer that answers with requests of its own reaches nothing.
        let domain =
            (qp_type == IBV_QPT_XRC_SEND).then(|| Domain::new(device, None)).transpose()?;
        let (offset, blocks) = (sizes.send_offset(), sizes.send_blocks as usize);
        let wqes = Wqes { memory: memory.clone(), offset, blocks, transport };
        let route = Route::new(
            Some(wqes),
            sizes.recv_wqes,
            parents.srq.as_ref().map(|srq| srq.ring.clone()),
        )?;
        let qpc = Qpc::new()
            .with_st(service)
            .with_pm_state(PmState::MIGRATED)
            .with_ts_format(site.ts_format())
            .with_block_lb_mc(blocks_multicast)
            .with_xrcd(domain.as_ref().map(|domain| domain.number).unwrap_or_default())
            .with_log_sq_size(log2(sizes.send_blocks))
            .with_user_index(route.user_index())
            .with_uar_page(u24::new(doorbell.id()))
            .with_dbr_umem_id(memory.id())
            .with_dbr_addr(sizes.record_offset() as u64);
        let qpc = parents.describe(&sizes, qpc);
        let command = CreateQpIn::new().with_qpc(qpc).with_wq_umem_id(memory.id());
        // SAFETY: it reaches only the memory that it is about to keep, and the program's buffers.
        let (mut object, made) = unsafe { raw::Object::create(device, &command, &[]) }?;

        // SAFETY: the rings and the record lie in the memory. The route keeps that, and the rings'
        // owners keep the route. The object keeps the doorbell until the QP is destroyed.
        let (send_ring, recv_ring) = unsafe {
            let (start, record) = (memory.as_ptr(), memory.as_ptr().add(sizes.record_offset()));
            let [sent, received] = [QpDoorbellRecord::SEND, QpDoorbellRecord::RECEIVE]
                .map(|it| record.add(it.byte_offset()));
            let send =
                doorbell.memory(made.qpn().value(), start.add(offset), sizes.send_blocks, sent);
            let receive = RecvMemory::new(start, sizes.recv_wqes, sizes.recv_stride, received);
            (SendRing::new(send), (sizes.recv_wqes > 0).then(|| RecvRing::new(receive)))
        };
        let Parents { pd, send_cq, recv_cq, srq } = parents;
        object.keep((
            memory,
            doorbell,
            domain,
            pd.domain.clone(),
            send_cq.handle.clone(),
            recv_cq.handle.clone(),
        ));

        attr.cap = sizes.granted();
        let core = Core::new(object, made.qpn(), qp_type, &site, &qpc);
        let bare = Self::bare(context, core.into(), attr.qp_context);
        let qp_base = ibv_qp {
            pd: attr.pd,
            send_cq: attr.send_cq,
            recv_cq: attr.recv_cq,
            srq: attr.srq,
            // For a program that plays the device, as the benchmark does.
            handle: route.user_index().value(),
            // SAFETY: the program does not have it yet.
            ..unsafe { *bare.public() }
        };
        let qp = Self {
            public: Public::new(ibv_qp_ex { qp_base, ..table }),
            sender: Lock::new(
                Some(SendQueue::new(send_ring, route.clone(), sizes.terms)),
                pd.needs_locks(),
            ),
            receiver: Lock::new(
                recv_ring.map(|ring| Receiver::new(ring, route.clone())),
                pd.needs_locks(),
            ),
            completions: Some(Completions::new(route, vec![send_cq, recv_cq])),
            is_extended: attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0,
            cap: attr.cap,
            signals_all: attr.sq_sig_all != 0,
            _srq: srq,
            _pd: Some(pd),
            ..bare
        };
        qp.listening()
    }
}
