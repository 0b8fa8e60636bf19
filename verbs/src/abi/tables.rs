//! The tables of functions through which the inline calls of `verbs.h` go. An entry that is
//! declared as a number stays null.

use std::ffi::{c_int, c_void};

use libc::pthread_mutex_t;

use super::*;

/// A pointer that the function takes as a reference, which it does not keep.
type Given<T> = Option<&'static mut T>;

/// An `ibv_port_attr` that ends before `flags`, as the first release had it.
#[repr(C)]
pub(crate) struct _compat_ibv_port_attr([u32; 0]);

#[cfg(test)]
impl spelling::Spelled for _compat_ibv_port_attr {
    fn in_c() -> String {
        "struct _compat_ibv_port_attr".into()
    }
}

structures! {
    struct ibv_context_ops {
        _compat_query_device: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_device_attr>) -> c_int>,
        _compat_query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int>,
        _compat_alloc_pd: usize,
        _compat_dealloc_pd: usize,
        _compat_reg_mr: usize,
        _compat_rereg_mr: usize,
        _compat_dereg_mr: usize,
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, Given<ibv_mw_bind>) -> c_int>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _compat_create_cq: usize,
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _compat_cq_event: usize,
        _compat_resize_cq: usize,
        _compat_destroy_cq: usize,
        _compat_create_srq: usize,
        _compat_modify_srq: usize,
        _compat_query_srq: usize,
        _compat_destroy_srq: usize,
        post_srq_recv: Option<unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
        _compat_create_qp: usize,
        _compat_query_qp: usize,
        _compat_modify_qp: usize,
        _compat_destroy_qp: usize,
        post_send: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
        post_recv: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
        _compat_create_ah: usize,
        _compat_destroy_ah: usize,
        _compat_attach_mcast: usize,
        _compat_detach_mcast: usize,
        _compat_async_event: usize,
    }
    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: usize,
    }
    /// Later releases add entries at its front.
    struct verbs_context {
        query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int>,
        advise_mr: usize,
        alloc_null_mr: usize,
        read_counters: usize,
        attach_counters_point_flow: usize,
        create_counters: usize,
        destroy_counters: usize,
        reg_dm_mr: Option<unsafe extern "C" fn(*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr>,
        alloc_dm: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_alloc_dm_attr>) -> *mut ibv_dm>,
        free_dm: Option<unsafe extern "C" fn(*mut ibv_dm) -> c_int>,
        modify_flow_action_esp: usize,
        destroy_flow_action: usize,
        create_flow_action_esp: usize,
        modify_qp_rate_limit: usize,
        alloc_parent_domain: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_parent_domain_init_attr>) -> *mut ibv_pd>,
        dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> c_int>,
        alloc_td: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_td_init_attr>) -> *mut ibv_td>,
        modify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, Given<ibv_modify_cq_attr>) -> c_int>,
        post_srq_ops: usize,
        destroy_rwq_ind_table: usize,
        create_rwq_ind_table: usize,
        destroy_wq: usize,
        modify_wq: usize,
        create_wq: usize,
        query_rt_values: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_values_ex>) -> c_int>,
        create_cq_ex: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_cq_init_attr_ex>) -> *mut ibv_cq_ex>,
        private as "priv": usize,
        query_device_ex: Option<unsafe extern "C" fn(*mut ibv_context, Option<&'static ibv_query_device_ex_input>, *mut ibv_device_attr_ex, usize) -> c_int>,
        ibv_destroy_flow: usize,
        placeholder2 as "ABI_placeholder2": usize,
        ibv_create_flow: usize,
        placeholder1 as "ABI_placeholder1": usize,
        open_qp: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_qp_open_attr>) -> *mut ibv_qp>,
        create_qp_ex: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_qp_init_attr_ex>) -> *mut ibv_qp>,
        get_srq_num: Option<unsafe extern "C" fn(*mut ibv_srq, Given<u32>) -> c_int>,
        create_srq_ex: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_srq_init_attr_ex>) -> *mut ibv_srq>,
        open_xrcd: Option<unsafe extern "C" fn(*mut ibv_context, Given<ibv_xrcd_init_attr>) -> *mut ibv_xrcd>,
        close_xrcd: Option<unsafe extern "C" fn(*mut ibv_xrcd) -> c_int>,
        placeholder3 as "_ABI_placeholder3": u64,
        sz: usize,
        context: ibv_context,
    }
    struct ibv_qp_ex: prefix {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64)>,
        wr_atomic_fetch_add: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64)>,
        wr_bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_mw, u32, *const ibv_mw_bind_info)>,
        wr_local_inv: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
        wr_rdma_read: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        wr_rdma_write_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
        wr_send: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_send_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
        wr_send_inv: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
        wr_send_tso: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut c_void, u16, u16)>,
        wr_set_ud_addr: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32)>,
        wr_set_xrc_srqn: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
        wr_set_inline_data: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut c_void, usize)>,
        wr_set_inline_data_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_data_buf)>,
        wr_set_sge: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
        wr_set_sge_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge)>,
        wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
        wr_abort: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_atomic_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, *const c_void)>,
    }
    struct ibv_cq_ex: prefix {
        /// C repeats the fields of an `ibv_cq` here.
        cq as "": ibv_cq,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
        next_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> c_int>,
        end_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex)>,
        read_opcode: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_vendor_err: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_byte_len: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_imm_data: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_qp_num: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_src_qp: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_wc_flags: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_slid: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_sl: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u8>,
        read_dlid_path_bits: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u8>,
        read_completion_ts: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u64>,
        read_cvlan: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u16>,
        read_flow_tag: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_tm_info: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_wc_tm_info)>,
        read_completion_wallclock_ns: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u64>,
    }
}
