//! Creating, changing and destroying queues, and waiting for completions.

use std::ffi::{c_int, c_void};
use std::ptr;

use mlx5::Gid;

use super::{poll, post};
use crate::abi::*;
use crate::boundary::{Failure, Result, code, given, guarded, pointer, require};
use crate::context::{Context, wait_readable};
use crate::memory::Pd;
use crate::queue::cq::{Channel, Cq};
use crate::queue::qp::Qp;
use crate::queue::srq::Srq;
use crate::queue::xrc::Xrcd;
use crate::registry::{Object, destroy, enter, find};

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    pointer(|| Ok(enter::<Channel>(context, Channel::new(find(context)?)?)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    code(|| destroy::<Channel>(channel))
}

#[unsafe(no_mangle)]
pub(crate) extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: Option<&mut *mut ibv_cq>,
    cq_context: Option<&mut *mut c_void>,
) -> c_int {
    let take = || {
        let channel = find::<Channel>(channel)?;
        // SAFETY: the CQ lives until the program has acknowledged this event.
        let taken = channel.take()?.inspect(|&cq| unsafe { Cq::at(cq) }.heard());
        Ok(taken.ok_or(channel.descriptor()))
    };
    let wait = || -> Result {
        let (cq, cq_context) = (given(cq)?, given(cq_context)?);
        loop {
            match guarded(take)? {
                // SAFETY: the CQ lives until the program has acknowledged this event.
                Ok(found) => break (*cq, *cq_context) = (found, unsafe { (*found).cq_context }),
                Err(descriptor) => wait_readable(descriptor)?,
            }
        }
        Ok(())
    };
    wait().map_err(Failure::raise).map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) {
    if !cq.is_null() {
        // SAFETY: the CQ lives until this has acknowledged its events, and no longer.
        unsafe { Cq::at(cq) }.unacknowledged.clone().acknowledge(events);
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    let (cqe, comp_vector) = (cqe.cast_unsigned(), vector.cast_unsigned());
    let mut attr =
        ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    create_cq_ex(context, Some(&mut attr)).cast()
}

pub(crate) extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: Option<&mut ibv_cq_init_attr_ex>,
) -> *mut ibv_cq_ex {
    pointer(|| {
        Ok(enter::<Cq>(context, Cq::new(find(context)?, given(attr)?, poll::table())?).cast())
    })
}

pub(crate) extern "C" fn modify_cq(
    cq: *mut ibv_cq,
    attr: Option<&mut ibv_modify_cq_attr>,
) -> c_int {
    code(|| find::<Cq>(cq)?.modify(given(attr)?))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    code(|| find::<Cq>(cq)?.resize(cqe.cast_unsigned()))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    code(|| destroy::<Cq>(cq))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_srq_init_attr>,
) -> *mut ibv_srq {
    pointer(|| {
        let (context, attr) = (find::<Pd>(pd)?.context.public(), given(attr)?);
        let (srq_context, comp_mask) = (attr.srq_context, IBV_SRQ_INIT_ATTR_PD);
        let mut extended = ibv_srq_init_attr_ex {
            srq_context,
            attr: attr.attr,
            comp_mask,
            pd,
            ..Default::default()
        };
        create_srq(context, &mut extended).inspect(|_| attr.attr = extended.attr)
    })
}

fn create_srq(context: *mut ibv_context, attr: &mut ibv_srq_init_attr_ex) -> Result<*mut ibv_srq> {
    require(attr.comp_mask & IBV_SRQ_INIT_ATTR_PD != 0, "an SRQ needs a PD")?;
    let pd = find::<Pd>(attr.pd)?;
    find::<Context>(context)?.check_owns(&pd.context, Pd::KIND)?;
    Ok(enter::<Srq>(context, Srq::new(pd, attr)?))
}

pub(crate) extern "C" fn create_srq_ex(
    context: *mut ibv_context,
    attr: Option<&mut ibv_srq_init_attr_ex>,
) -> *mut ibv_srq {
    pointer(|| create_srq(context, given(attr)?))
}

pub(crate) extern "C" fn get_srq_num(srq: *mut ibv_srq, out: Option<&mut u32>) -> c_int {
    code(|| {
        *given(out)? = find::<Srq>(srq)?.number.value();
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn open_xrcd(
    context: *mut ibv_context,
    attr: Option<&mut ibv_xrcd_init_attr>,
) -> *mut ibv_xrcd {
    // SAFETY: the program keeps its descriptor open during the call.
    pointer(|| Ok(enter::<Xrcd>(context, unsafe { Xrcd::open(find(context)?, given(attr)?) }?)))
}

pub(crate) extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    code(|| destroy::<Xrcd>(xrcd))
}

pub(crate) extern "C" fn open_qp(
    context: *mut ibv_context,
    attr: Option<&mut ibv_qp_open_attr>,
) -> *mut ibv_qp {
    pointer(|| Ok(enter::<Qp>(context, Qp::open(find(context)?, given(attr)?)?)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    attr: Option<&mut ibv_srq_attr>,
    mask: c_int,
) -> c_int {
    code(|| find::<Srq>(srq)?.modify(given(attr)?, mask.cast_unsigned()))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_query_srq(srq: *mut ibv_srq, out: Option<&mut ibv_srq_attr>) -> c_int {
    code(|| {
        *given(out)? = find::<Srq>(srq)?.query()?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    code(|| destroy::<Srq>(srq))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_create_qp(
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> *mut ibv_qp {
    pointer(|| {
        let (context, attr) = (find::<Pd>(pd)?.context.public(), given(attr)?);
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
            *attr;
        let comp_mask = IBV_QP_INIT_ATTR_PD;
        let mut extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask,
            pd,
            ..Default::default()
        };
        create_qp(context, &mut extended).inspect(|_| attr.cap = extended.cap)
    })
}

fn create_qp(context: *mut ibv_context, attr: &mut ibv_qp_init_attr_ex) -> Result<*mut ibv_qp> {
    Ok(enter::<Qp>(context, Qp::new(find(context)?, attr, post::table(attr.qp_type))?))
}

pub(crate) extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: Option<&mut ibv_qp_init_attr_ex>,
) -> *mut ibv_qp {
    pointer(|| create_qp(context, given(attr)?))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    // SAFETY: it is alive. Some programs ask before each request, so this does not look it up.
    if !qp.is_null() && unsafe { Qp::at(qp) }.is_extended { qp.cast() } else { ptr::null_mut() }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    attr: Option<&mut ibv_qp_attr>,
    mask: c_int,
) -> c_int {
    code(|| find::<Qp>(qp)?.modify(given(attr)?, mask.cast_unsigned()))
}

/// Gives all the attributes, whichever are asked for.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: Option<&mut ibv_qp_attr>,
    _mask: c_int,
    created: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    code(|| {
        (*given(attr)?, *given(created)?) = find::<Qp>(qp)?.query()?;
        Ok(())
    })
}

/// Promises nothing: the device may write the bytes of a message in any order.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_query_qp_data_in_order(
    _: *mut ibv_qp,
    _opcode: u32,
    _flags: u32,
) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    code(|| destroy::<Qp>(qp))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_attach_mcast(
    qp: *mut ibv_qp,
    gid: Option<&ibv_gid>,
    lid: u16,
) -> c_int {
    code(|| find::<Qp>(qp)?.attach(Gid(given(gid)?.raw), lid))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_detach_mcast(
    qp: *mut ibv_qp,
    gid: Option<&ibv_gid>,
    _lid: u16,
) -> c_int {
    code(|| find::<Qp>(qp)?.detach(Gid(given(gid)?.raw)))
}
