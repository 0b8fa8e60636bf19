//! Which attributes each change of a QP's state needs and allows, as `ibv_modify_qp`'s manual page
//! and Linux's `ib_modify_qp_is_ok` have it.

use std::fmt;

use crate::abi::*;
use crate::boundary::{Errno, Result, lacks, refuse, require};
use crate::context::{Context, check_port};

const STATES: [&str; 7] = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];

/// By their bits in an `attr_mask`.
const ATTRIBUTES: [&str; 21] = [
    "STATE",
    "CUR_STATE",
    "EN_SQD_ASYNC_NOTIFY",
    "ACCESS_FLAGS",
    "PKEY_INDEX",
    "PORT",
    "QKEY",
    "AV",
    "PATH_MTU",
    "TIMEOUT",
    "RETRY_CNT",
    "RNR_RETRY",
    "RQ_PSN",
    "MAX_QP_RD_ATOMIC",
    "ALT_PATH",
    "MIN_RNR_TIMER",
    "SQ_PSN",
    "MAX_DEST_RD_ATOMIC",
    "PATH_MIG_STATE",
    "CAP",
    "DEST_QPN",
];

fn names(mask: u32) -> impl fmt::Display {
    let name = |bit: u32| match ATTRIBUTES.get(bit as usize) {
        Some(name) => format!("IBV_QP_{name}"),
        None => format!("{:#x}", 1u32 << bit),
    };
    Vec::from_iter((0..u32::BITS).filter(|bit| mask >> bit & 1 != 0).map(name)).join(" | ")
}

/// The required and the optional attributes; `None` if there is no such transition.
fn attributes(qp_type: u32, from: u32, to: u32) -> Option<(u32, u32)> {
    let only = |applies: bool, mask: u32| if applies { mask } else { 0 };
    let is_connected = qp_type != IBV_QPT_UD;
    let (asks, answers) = (
        matches!(qp_type, IBV_QPT_RC | IBV_QPT_XRC_SEND),
        matches!(qp_type, IBV_QPT_RC | IBV_QPT_XRC_RECV),
    );
    let guard = if is_connected { IBV_QP_ACCESS_FLAGS } else { IBV_QP_QKEY };
    let running = IBV_QP_CUR_STATE
        | guard
        | only(is_connected, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
        | only(answers, IBV_QP_MIN_RNR_TIMER);
    Some(match (from, to) {
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (IBV_QP_PKEY_INDEX | IBV_QP_PORT | guard, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | guard),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            only(is_connected, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
                | only(answers, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            IBV_QP_PKEY_INDEX | guard | only(is_connected, IBV_QP_ALT_PATH),
        ),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (
            IBV_QP_SQ_PSN
                | only(asks || answers, IBV_QP_TIMEOUT)
                | only(asks, IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
            running,
        ),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, running),
        (IBV_QPS_SQE, IBV_QPS_RTS) => (0, IBV_QP_CUR_STATE | guard),
        _ => return None,
    })
}

/// Drops the attributes that mean nothing to a type of QP, as Linux does for XRC.
pub(super) fn relevant(qp_type: u32, mask: u32) -> u32 {
    mask & !match qp_type {
        IBV_QPT_XRC_SEND => IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        IBV_QPT_XRC_RECV => IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
        _ => 0,
    }
}

pub(super) fn check_transition(qp_type: u32, from: u32, to: u32, mask: u32) -> Result {
    let state = |state: u32| STATES.get(state as usize).copied().unwrap_or("an unknown state");
    let change = fmt::from_fn(|f| write!(f, "from {} to {}", state(from), state(to)));
    if (from, to) == (IBV_QPS_RTS, IBV_QPS_SQD) {
        return Err(lacks("the SQD state"));
    }
    if mask & (IBV_QP_ALT_PATH | IBV_QP_RATE_LIMIT) != 0 {
        return Err(lacks("alternate paths or rate limits"));
    }
    let Some((required, optional)) = attributes(qp_type, from, to).filter(|_| from <= IBV_QPS_ERR)
    else {
        return Err(refuse(Errno::INVAL, format_args!("a QP cannot go {change}")));
    };
    match (required & !mask, mask & !(required | optional | IBV_QP_STATE)) {
        (0, 0) => Ok(()),
        (0, extra) => Err(refuse(
            Errno::INVAL,
            format_args!("taking this QP {change} does not allow {}", names(extra)),
        )),
        (missing, _) => Err(refuse(
            Errno::INVAL,
            format_args!("taking this QP {change} also needs {}", names(missing)),
        )),
    }
}

/// Checks the values of the attributes in `mask`, but for the address.
pub(super) fn check_values(context: &Context, attr: &ibv_qp_attr, mask: u32) -> Result {
    const NUMBER: u32 = mlx5_prm::u24::MASK;

    let has = |attribute| mask & attribute != 0;
    if has(IBV_QP_PORT) {
        check_port(attr.port_num)?;
    }
    let pkeys =
        if has(IBV_QP_PKEY_INDEX) { context.pkey_table_len(&context.device.port()?) } else { 1 };
    for (attribute, name, value, range) in [
        (IBV_QP_PKEY_INDEX, "pkey_index", attr.pkey_index.into(), 0..=u32::from(pkeys) - 1),
        (IBV_QP_PATH_MTU, "path_mtu", attr.path_mtu, IBV_MTU_256..=IBV_MTU_4096),
        (IBV_QP_DEST_QPN, "dest_qp_num", attr.dest_qp_num, 0..=NUMBER),
        (IBV_QP_TIMEOUT, "timeout", attr.timeout.into(), 0..=31),
        (IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", attr.min_rnr_timer.into(), 0..=31),
        (IBV_QP_RETRY_CNT, "retry_cnt", attr.retry_cnt.into(), 0..=7),
        (IBV_QP_RNR_RETRY, "rnr_retry", attr.rnr_retry.into(), 0..=7),
        (
            IBV_QP_MAX_QP_RD_ATOMIC,
            "max_rd_atomic",
            attr.max_rd_atomic.into(),
            0..=context.limits.reads_issued.into(),
        ),
        (
            IBV_QP_MAX_DEST_RD_ATOMIC,
            "max_dest_rd_atomic",
            attr.max_dest_rd_atomic.into(),
            0..=context.limits.reads_served.into(),
        ),
    ] {
        let (least, most) = (range.start(), range.end());
        require(
            !has(attribute) || range.contains(&value),
            format_args!("`{name}` is {value}, and must be from {least} to {most}"),
        )?;
    }
    if has(IBV_QP_PATH_MIG_STATE) && attr.path_mig_state != IBV_MIG_MIGRATED {
        return Err(lacks("path migration"));
    }
    Ok(())
}
