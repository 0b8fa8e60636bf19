//! What we use of librdmacm, loaded when a program first listens or connects.
//!
//! As with [`sys`](super::sys), all is in rdma-core 44, and `tests/rdma-core/run` holds it against
//! the headers.

#![allow(non_camel_case_types, dead_code, reason = "the declarations follow C's")]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

#[cfg(test)]
use super::sys::Structure;
use super::sys::{
    constants, functions, ibv_ah_attr, ibv_context, ibv_qp_attr, missing, open, structures,
};
use crate::values::Result;

structures! {
    struct sockaddr_in {
        sin_family: u16,
        sin_port: [u8; 2],
        sin_addr: [u8; 4],
        sin_zero: [u8; 8],
    }
    struct sockaddr_in6 {
        sin6_family: u16,
        sin6_port: [u8; 2],
        sin6_flowinfo: u32,
        sin6_addr: [u8; 16],
        sin6_scope_id: u32,
    }
    struct rdma_event_channel "prefix" {
        fd: c_int,
    }
    struct rdma_cm_id "prefix" {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut c_void,
        source as "route.addr.src_storage": Storage,
        destination as "route.addr.dst_storage": Storage,
        sgid as "route.addr.addr.ibaddr.sgid": [u8; 16],
        dgid as "route.addr.addr.ibaddr.dgid": [u8; 16],
        pkey as "route.addr.addr.ibaddr.pkey": [u8; 2],
    }
    struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    struct rdma_ud_param {
        private_data: *const c_void,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }
    // `param` is a union, of which `rdma_ud_param` is the largest member.
    struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        param: rdma_ud_param,
    }
}

/// Room for a socket address of any family.
pub(super) type Storage = [u64; 16];

#[derive(Debug)]
pub(super) enum sockaddr {}

constants! {
    AF_INET: u16 = 2;
    AF_INET6: u16 = 10;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    RDMA_PS_TCP: u32 = 0x106;
    RDMA_PS_UDP: u32 = 0x111;
    RDMA_UDP_QKEY: u32 = crate::values::cm::QKEY;
    RDMA_OPTION_ID: c_int = 0;
    RDMA_OPTION_ID_TOS: c_int = 0;
    RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;
    RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
    RDMA_CM_EVENT_ADDR_ERROR: u32 = 1;
    RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
    RDMA_CM_EVENT_ROUTE_ERROR: u32 = 3;
    RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
    RDMA_CM_EVENT_CONNECT_RESPONSE: u32 = 5;
    RDMA_CM_EVENT_CONNECT_ERROR: u32 = 6;
    RDMA_CM_EVENT_UNREACHABLE: u32 = 7;
    RDMA_CM_EVENT_REJECTED: u32 = 8;
    RDMA_CM_EVENT_ESTABLISHED: u32 = 9;
    RDMA_CM_EVENT_DISCONNECTED: u32 = 10;
    RDMA_CM_EVENT_DEVICE_REMOVAL: u32 = 11;
}

functions! {
    "librdmacm.so.1" {
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        fn rdma_establish(*mut rdma_cm_id) -> c_int;
        fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    }
}

impl Api {
    /// Loads the library at the first call that succeeds.
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Api> = OnceLock::new();
        match API.get() {
            Some(api) => Ok(api),
            None => Self::load().map(|api| API.get_or_init(|| api)),
        }
    }
}
