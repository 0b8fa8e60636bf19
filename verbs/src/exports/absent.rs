//! Exports for what the library lacks. Left out, they would lead to rdma-core's own functions, which
//! would crash on our objects. None reads its arguments, so none declares them.

use std::ffi::{c_int, c_void};

use crate::boundary::{Errno, Failure};

/// Programs probe for these, so their absence is not worth a line on standard error.
fn unsupported() -> c_int {
    Failure(Errno::OPNOTSUPP).raise()
}

macro_rules! absent {
    ($($result:ty = $value:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            let convert: fn(c_int) -> $result = $value;
            convert(unsupported())
        }
    )*)*};
}

absent! {
    c_int = |errno| errno =>
        ibv_set_ece ibv_query_ece ibv_dealloc_dmah ibv_query_port_speed _ibv_query_comp_cntr_caps
        ibv_destroy_comp_cntr ibv_inc_comp_cntr ibv_inc_err_comp_cntr ibv_qp_attach_comp_cntr
        ibv_read_comp_cntr ibv_read_err_comp_cntr ibv_set_comp_cntr ibv_set_err_comp_cntr;
    c_int = |_| -1 => ibv_dm_export_dmabuf_fd ibv_export_buf_dmabuf_fd;
    *mut c_void = |_| std::ptr::null_mut() =>
        ibv_alloc_dmah ibv_reg_mr_ex ibv_alloc_buf ibv_reg_buf_mr ibv_create_comp_cntr
        mlx5dv_open_device mlx5dv_create_qp mlx5dv_create_cq mlx5dv_qp_ex_from_ibv_qp_ex;
    () = |_| () => ibv_free_buf;
}
