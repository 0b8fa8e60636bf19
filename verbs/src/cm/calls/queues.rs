//! The queues that an id owns.

use std::ffi::c_int;
use std::mem::take;

use mlx5::cm::external::Space;

use super::call;
use crate::abi::*;
use crate::boundary::{Result, given, lacks, require};
use crate::cm::abi::rdma_cm_id;
use crate::cm::address::c_gid;
use crate::cm::id::{Id, created};
use crate::cm::state;
use crate::exports::*;

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attr: Option<&mut ibv_qp_attr>,
    mask: Option<&mut c_int>,
) -> c_int {
    call(|| {
        let (attr, mask) = (given(attr)?, given(mask)?);
        let (wanted, which) = state::lock().id(id)?.attributes(attr.qp_state)?;
        (*attr, *mask) = (wanted, which as c_int);
        Ok(())
    })
}

/// A CQ with a channel of its own, whose context is the id, as `rdma_get_send_comp` expects.
fn create_cq(id: &mut Id, entries: u32) -> Result<(*mut ibv_comp_channel, *mut ibv_cq)> {
    let context = id.placed()?.nic.context;
    let channel = created(ibv_create_comp_channel(context))?;
    let cq = created(ibv_create_cq(context, entries.max(1) as c_int, id.key() as _, channel, 0));
    Ok((channel, cq.inspect_err(|_| _ = ibv_destroy_comp_channel(channel))?))
}

/// Destroys the CQs that were created for an id. That waits for the program to acknowledge their
/// events, so the lock is not held meanwhile.
fn destroy_cqs(id: *mut rdma_cm_id) -> Result {
    let mut state = state::lock();
    let id = state.id(id)?.c();
    let sending = (take(&mut id.send_cq), take(&mut id.send_cq_channel));
    let receiving = (take(&mut id.recv_cq), take(&mut id.recv_cq_channel));
    drop(state);
    for (cq, channel) in [sending, receiving].into_iter().filter(|(cq, _)| !cq.is_null()) {
        ibv_destroy_cq(cq);
        ibv_destroy_comp_channel(channel);
    }
    Ok(())
}

fn create_qp(id: &mut Id, attr: &mut ibv_qp_init_attr_ex) -> Result {
    if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || attr.pd.is_null() {
        (attr.pd, attr.comp_mask) = (id.c().pd, attr.comp_mask | IBV_QP_INIT_ATTR_PD);
    }
    if attr.send_cq.is_null() {
        (id.c().send_cq_channel, attr.send_cq) = create_cq(id, attr.cap.max_send_wr)?;
        id.c().send_cq = attr.send_cq;
    }
    if attr.recv_cq.is_null() {
        (id.c().recv_cq_channel, attr.recv_cq) = create_cq(id, attr.cap.max_recv_wr)?;
        id.c().recv_cq = attr.recv_cq;
    }
    if attr.srq.is_null() {
        attr.srq = id.c().srq;
    }
    id.c().qp = created(create_qp_ex(id.placed()?.nic.context, Some(attr)))?;
    let states: &[u32] = match id.space {
        Space::Connections => &[IBV_QPS_INIT],
        _ => &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS],
    };
    id.move_qp(states).inspect_err(|_| _ = ibv_destroy_qp(take(&mut id.c().qp)))?;
    id.c().pd = attr.pd;
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    attr: Option<&mut ibv_qp_init_attr_ex>,
) -> c_int {
    call(|| {
        let (mut state, attr) = (state::lock(), given(attr)?);
        let owner = state.id(id)?;
        require(owner.c().qp.is_null(), "the id has a QP already")?;
        if attr.qp_type != owner.c().qp_type {
            return Err(lacks(
                "QPs other than RC in RDMA_PS_TCP, and other than UD in RDMA_PS_UDP",
            ));
        }
        let outcome = create_qp(owner, attr);
        drop(state);
        outcome.inspect_err(|_| _ = destroy_cqs(id))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    let Some(attr) = attr else { return rdma_create_qp_ex(id, None) };
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
    let mut extended = ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    let status = rdma_create_qp_ex(id, Some(&mut extended));
    if status == 0 {
        let ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, .. } = extended;
        *attr = ibv_qp_init_attr { send_cq, recv_cq, srq, cap, ..*attr };
    }
    status
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    call(|| {
        let mut state = state::lock();
        let owner = state.id(id)?;
        let (qp, groups) = (take(&mut owner.c().qp), owner.groups.clone());
        drop(state);
        if !qp.is_null() {
            for group in groups.iter().filter(|group| group.receives) {
                ibv_detach_mcast(qp, Some(&c_gid(group.gid)), 0);
            }
            ibv_destroy_qp(qp);
        }
        destroy_cqs(id)
    });
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    attr: Option<&mut ibv_srq_init_attr_ex>,
) -> c_int {
    call(|| {
        let (mut state, attr) = (state::lock(), given(attr)?);
        let id = state.id(id)?;
        require(id.c().srq.is_null(), "the id has an SRQ already")?;
        given((attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0).then_some(()))?;
        if attr.srq_type != IBV_SRQT_BASIC {
            return Err(lacks("XRC and tag matching in the connection manager"));
        }
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || attr.pd.is_null() {
            (attr.pd, attr.comp_mask) = (id.c().pd, attr.comp_mask | IBV_SRQ_INIT_ATTR_PD);
        }
        id.c().srq = created(create_srq_ex(id.placed()?.nic.context, Some(attr)))?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_srq_init_attr>,
) -> c_int {
    let Some(ibv_srq_init_attr { srq_context, attr }) = attr else {
        return rdma_create_srq_ex(id, None);
    };
    let mut extended = ibv_srq_init_attr_ex {
        srq_context: *srq_context,
        attr: *attr,
        comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
        srq_type: IBV_SRQT_BASIC,
        pd,
        ..Default::default()
    };
    let status = rdma_create_srq_ex(id, Some(&mut extended));
    *attr = extended.attr;
    status
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    call(|| {
        let srq = take(&mut state::lock().id(id)?.c().srq);
        if !srq.is_null() {
            ibv_destroy_srq(srq);
        }
        Ok(())
    });
}
