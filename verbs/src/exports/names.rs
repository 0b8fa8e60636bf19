//! The texts for verbs' enums, which programs print and scripts look for; and link rates.

use std::ffi::{CStr, c_char, c_int};

/// The text for `value`, in a list that starts with that for 0.
fn text(value: impl TryInto<usize>, texts: &[&'static CStr]) -> *const c_char {
    value.try_into().ok().and_then(|value| texts.get(value).copied()).unwrap_or(UNKNOWN).as_ptr()
}

const UNKNOWN: &CStr = c"unknown";

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_node_type_str(value: c_int) -> *const c_char {
    text(
        value,
        &[
            UNKNOWN,
            c"InfiniBand channel adapter",
            c"InfiniBand switch",
            c"InfiniBand router",
            c"iWARP NIC",
            c"usNIC",
            c"usNIC UDP",
            c"unspecified",
        ],
    )
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_port_state_str(value: u32) -> *const c_char {
    text(value, &[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"])
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_event_type_str(value: u32) -> *const c_char {
    text(
        value,
        &[
            c"CQ error",
            c"local work queue catastrophic error",
            c"invalid request local work queue error",
            c"local access violation work queue error",
            c"communication established",
            c"send queue drained",
            c"path migrated",
            c"path migration request error",
            c"local catastrophic error",
            c"port active",
            c"port error",
            c"LID change",
            c"P_Key change",
            c"SM change",
            c"SRQ catastrophic error",
            c"SRQ limit reached",
            c"last WQE reached",
            c"client reregistration",
            c"GID table change",
            c"WQ fatal",
            c"Device link speed change",
        ],
    )
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_wc_status_str(value: u32) -> *const c_char {
    text(
        value,
        &[
            c"success",
            c"local length error",
            c"local QP operation error",
            c"local EE context operation error",
            c"local protection error",
            c"Work Request Flushed Error",
            c"memory management operation error",
            c"bad response error",
            c"local access error",
            c"remote invalid request error",
            c"remote access error",
            c"remote operation error",
            c"transport retry counter exceeded",
            c"RNR retry counter exceeded",
            c"local RDD violation error",
            c"remote invalid RD request",
            c"aborted error",
            c"invalid EE context number",
            c"invalid EE context state",
            c"fatal error",
            c"response timeout error",
            c"general error",
            c"TM error",
            c"TM software rendezvous",
        ],
    )
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_wr_opcode_str(value: u32) -> *const c_char {
    text(
        value,
        &[
            c"rdma-write",
            c"rdma-write-with-imm",
            c"send",
            c"send-with-imm",
            c"rdma-read",
            c"atomic-cmp-and-swp",
            c"atomic-fetch-and-add",
            c"local-inv",
            c"bind-mw",
            c"send-with-inv",
            c"tso",
            c"driver1",
            UNKNOWN,
            UNKNOWN,
            c"flush",
            c"atomic-write",
        ],
    )
}

/// The rates from code 2 on: megabits a second, and the multiple of 2.5 Gb/s if verbs gives one.
#[rustfmt::skip]
const RATES: [(c_int, c_int); 23] = [
    (2_500, 1), (10_000, 4), (30_000, 12), (5_000, 2), (20_000, 8), (40_000, 16), (60_000, 24),
    (80_000, 32), (120_000, 48), (14_062, -1), (56_250, -1), (112_500, -1), (168_750, -1),
    (25_781, -1), (103_125, -1), (206_250, -1), (309_375, -1), (28_125, 11), (53_125, 20),
    (425_000, 160), (637_500, 240), (850_000, 320), (1_275_000, 480),
];
const FIRST_RATE: u32 = 2;

fn rate(code: u32) -> (c_int, c_int) {
    RATES.get(code.wrapping_sub(FIRST_RATE) as usize).copied().unwrap_or((-1, -1))
}

/// The code of the first rate that `is_it`, or else 0, which stands for the port's own.
fn code_of(is_it: impl Fn(&(c_int, c_int)) -> bool) -> u32 {
    RATES.iter().position(is_it).map_or(0, |at| at as u32 + FIRST_RATE)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_rate_to_mbps(code: u32) -> c_int {
    rate(code).0
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_rate_to_mult(code: u32) -> c_int {
    rate(code).1
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn mbps_to_ibv_rate(megabits: c_int) -> u32 {
    code_of(|rate| rate.0 == megabits)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn mult_to_ibv_rate(multiple: c_int) -> u32 {
    code_of(|rate| rate.1 == multiple && multiple > 0)
}
