//! The types of librdmacm's functions as we define them, for gcc to hold against the headers.

use super::calls::*;
use crate::abi::spelling::Function;

fn type_of<F: Function>(_: F) -> String {
    F::in_c()
}

/// Each function has a `_` for each argument.
macro_rules! typed {
    ($($abi:literal: $($name:ident($($argument:tt),*))*;)*) => {
        vec![$($((stringify!($name), type_of($name as unsafe extern $abi fn($($argument),*) -> _)),)*)*]
    };
}

pub(crate) fn functions() -> Vec<(&'static str, String)> {
    typed! {
        "C":
            rdma_create_event_channel() rdma_destroy_event_channel(_) rdma_ack_cm_event(_)
            rdma_event_str(_) rdma_create_id(_, _, _, _) rdma_destroy_id(_) rdma_migrate_id(_, _)
            rdma_set_option(_, _, _, _, _) rdma_get_src_port(_) rdma_get_dst_port(_)
            rdma_get_devices(_) rdma_free_devices(_) rdma_init_qp_attr(_, _, _)
            rdma_create_qp(_, _, _) rdma_create_qp_ex(_, _) rdma_destroy_qp(_)
            rdma_create_srq(_, _, _) rdma_create_srq_ex(_, _) rdma_destroy_srq(_)
            rdma_bind_addr(_, _) rdma_listen(_, _) rdma_establish(_) rdma_reject(_, _, _)
            rdma_notify(_, _) rdma_get_remote_ece(_, _) rdma_set_local_ece(_, _)
            rdma_reject_ece(_, _, _) rdma_leave_multicast(_, _) rdma_getaddrinfo(_, _, _, _)
            rdma_freeaddrinfo(_) rdma_create_ep(_, _, _, _) rdma_destroy_ep(_);
        "C-unwind":
            rdma_get_cm_event(_, _) rdma_resolve_addr(_, _, _, _) rdma_resolve_route(_, _)
            rdma_connect(_, _) rdma_accept(_, _) rdma_disconnect(_) rdma_get_request(_, _)
            rdma_join_multicast(_, _, _) rdma_join_multicast_ex(_, _, _);
    }
}
