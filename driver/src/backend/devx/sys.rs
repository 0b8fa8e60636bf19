//! What we use of libibverbs and libmlx5, loaded at run time.
//!
//! Everything here is in rdma-core 44. `tests/rdma-core/run` has gcc hold each declaration
//! against the installed headers.

#![allow(non_camel_case_types, dead_code, reason = "the declarations follow C's")]

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::sync::OnceLock;

use libloading::Library;

use crate::values::{Error, Result};

/// A structure as we declare it.
#[cfg(test)]
pub(super) struct Structure {
    pub(super) name: &'static str,
    pub(super) size: usize,
    /// Empty if we declare all of it, and otherwise "prefix" or "suffix".
    pub(super) extent: &'static str,
    /// Name, offset and size.
    pub(super) fields: &'static [(&'static str, usize, usize)],
}

/// Declares structures. One marked "prefix" goes on, in C, past the fields that we read. One
/// marked "suffix" starts earlier in C. A field whose name starts with `_` stands for several of C's.
macro_rules! structures {
    ($(struct $name:ident $($partial:literal)? { $($field:ident $(as $c:literal)?: $ty:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Debug)]
            pub(super) struct $name { $(pub(super) $field: $ty,)* }
        )*

        #[cfg(test)]
        pub(super) const STRUCTURES: &[Structure] = &[$(Structure {
            name: stringify!($name),
            size: size_of::<$name>(),
            extent: concat!($($partial)?),
            fields: &[$((
                [$($c,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$ty>(),
            ),)*],
        },)*];
    };
}

macro_rules! constants {
    ($($name:ident: $ty:ty = $value:expr;)*) => {
        $(pub(super) const $name: $ty = $value;)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64),)*];
    };
}

macro_rules! functions {
    ($($library:literal { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        #[derive(Debug)]
        pub(super) struct Api {
            $($(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        impl Api {
            fn load() -> Result<Self> {
                $(
                    let library = open($library)?;
                    // SAFETY: the function has the type that its field declares.
                    $(let $name = *unsafe { library.get(stringify!($name)) }.map_err(missing($library))?;)*
                )*
                Ok(Self { $($($name,)*)* })
            }
        }

        /// Each function's name, result and arguments.
        #[cfg(test)]
        pub(super) const FUNCTIONS: &[(&str, &str, &[&str])] =
            &[$($((stringify!($name), stringify!($($result)?), &[$(stringify!($argument)),*]),)*)*];
    };
}

pub(super) use {constants, functions, structures};

structures! {
    struct ibv_context "prefix" {
        device: *mut ibv_device,
        ops: [usize; 32],
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
    }
    // It ends where the `ibv_context` starts, and new calls are added at its start.
    struct verbs_context "suffix" {
        reg_dm_mr: Option<unsafe extern "C" fn(*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr>,
        alloc_dm: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm>,
        free_dm: Option<unsafe extern "C" fn(*mut ibv_dm) -> c_int>,
        _newer: [usize; 14],
        query_rt_values: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_values_ex) -> c_int>,
        _older: [usize; 14],
        sz: usize,
    }
    struct ibv_alloc_dm_attr {
        length: usize,
        log_align_req: u32,
        comp_mask: u32,
    }
    struct ibv_dm "prefix" {
        context: *mut ibv_context,
        memcpy_to_dm: unsafe extern "C" fn(*mut ibv_dm, u64, *const c_void, usize) -> c_int,
        memcpy_from_dm: unsafe extern "C" fn(*mut c_void, *mut ibv_dm, u64, usize) -> c_int,
    }
    struct ibv_values_ex {
        comp_mask: u32,
        seconds as "raw_clock.tv_sec": i64,
        ticks as "raw_clock.tv_nsec": u64,
    }
    struct ibv_pd "prefix" {
        context: *mut ibv_context,
    }
    struct ibv_mr "prefix" {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    // The exported `ibv_query_port` fills only the fields that the first release had.
    struct ibv_port_attr "prefix" {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
    }
    struct ibv_gid_entry {
        gid: [u64; 2],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    struct ibv_global_route {
        dgid: [u64; 2],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: [u32; 5],
        qp_type: u32,
        sq_sig_all: c_int,
    }
    struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: [u32; 5],
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    struct ibv_qp "prefix" {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        handle: u32,
        qp_num: u32,
    }
    struct ibv_async_event {
        element: PortOrObject,
        event_type: u32,
    }
    struct mlx5dv_context_attr "prefix" {
        flags: u32,
        comp_mask: u64,
    }
    // libmlx5 touches only the pairs that the call's mask names.
    struct mlx5dv_obj "prefix" {
        qp: [usize; 2],
        cq: [usize; 2],
        srq: [usize; 2],
        rwq: [usize; 2],
        dm: [usize; 2],
        ah_in as "ah.in": *mut ibv_ah,
        ah_out as "ah.out": *mut mlx5dv_ah,
        pd_in as "pd.in": *mut ibv_pd,
        pd_out as "pd.out": *mut mlx5dv_pd,
    }
    struct mlx5dv_pd {
        pdn: u32,
        comp_mask: u64,
    }
    struct mlx5dv_ah {
        av: *mut c_void,
        comp_mask: u64,
    }
    struct mlx5dv_devx_umem_in {
        addr: *mut c_void,
        size: usize,
        access: u32,
        pgsz_bitmap: u64,
        comp_mask: u64,
        dmabuf_fd: c_int,
    }
    struct mlx5dv_devx_umem "prefix" {
        umem_id: u32,
    }
    struct mlx5dv_devx_uar "prefix" {
        reg_addr: *mut c_void,
        base_addr: *mut c_void,
        page_id: u32,
    }
    struct mlx5dv_devx_event_channel "prefix" {
        fd: c_int,
    }
    struct mlx5dv_devx_async_event_hdr {
        cookie: u64,
    }
}

/// The union in an asynchronous event, seen as the port number that starts it.
#[repr(C, align(8))]
#[derive(Debug)]
pub(super) struct PortOrObject(pub(super) c_int, pub(super) c_int);

#[derive(Debug)]
pub(super) enum ibv_device {}
#[derive(Debug)]
pub(super) enum ibv_ah {}
#[derive(Debug)]
pub(super) enum ibv_cq {}
#[derive(Debug)]
pub(super) enum ibv_comp_channel {}
#[derive(Debug)]
pub(super) enum mlx5dv_devx_obj {}
pub(super) type ObjectCommand =
    unsafe extern "C" fn(*mut mlx5dv_devx_obj, *const c_void, usize, *mut c_void, usize) -> c_int;
pub(super) type _compat_ibv_port_attr = ibv_port_attr;

constants! {
    IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
    IBV_ACCESS_REMOTE_ATOMIC: u32 = 1 << 3;
    IBV_ACCESS_ZERO_BASED: u32 = 1 << 5;
    IBV_VALUES_MASK_RAW_CLOCK: u32 = 1;
    IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_QPF_GRH_REQUIRED: u8 = 1;
    IBV_QPT_RC: u32 = 2;
    IBV_QPS_INIT: u32 = 1;
    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_EVENT_PORT_ACTIVE: u32 = 9;
    IBV_EVENT_PORT_ERR: u32 = 10;
    IBV_EVENT_LID_CHANGE: u32 = 11;
    IBV_EVENT_PKEY_CHANGE: u32 = 12;
    IBV_EVENT_CLIENT_REREGISTER: u32 = 17;
    IBV_EVENT_GID_CHANGE: u32 = 18;
    MLX5DV_CONTEXT_FLAGS_DEVX: u32 = 1;
    MLX5DV_OBJ_AH: u64 = 1 << 5;
    MLX5DV_OBJ_PD: u64 = 1 << 6;
    MLX5DV_UAR_ALLOC_TYPE_BF: u32 = 0;
    MLX5DV_UAR_ALLOC_TYPE_NC: u32 = 1;
    // Newer than rdma-core 44, which refuses it.
    MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED: u32 = 1 << 31;
}

functions! {
    "libibverbs.so.1" {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
        fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
        fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
    }
    "libmlx5.so.1" {
        fn mlx5dv_is_supported(*mut ibv_device) -> bool;
        fn mlx5dv_open_device(*mut ibv_device, *mut mlx5dv_context_attr) -> *mut ibv_context;
        fn mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
        fn mlx5dv_devx_general_cmd(*mut ibv_context, *const c_void, usize, *mut c_void, usize) -> c_int;
        fn mlx5dv_devx_obj_create(*mut ibv_context, *const c_void, usize, *mut c_void, usize) -> *mut mlx5dv_devx_obj;
        fn mlx5dv_devx_obj_modify(*mut mlx5dv_devx_obj, *const c_void, usize, *mut c_void, usize) -> c_int;
        fn mlx5dv_devx_obj_query(*mut mlx5dv_devx_obj, *const c_void, usize, *mut c_void, usize) -> c_int;
        fn mlx5dv_devx_qp_query(*mut ibv_qp, *const c_void, usize, *mut c_void, usize) -> c_int;
        fn mlx5dv_devx_obj_destroy(*mut mlx5dv_devx_obj) -> c_int;
        fn mlx5dv_devx_umem_reg(*mut ibv_context, *mut c_void, usize, u32) -> *mut mlx5dv_devx_umem;
        fn mlx5dv_devx_umem_reg_ex(*mut ibv_context, *mut mlx5dv_devx_umem_in) -> *mut mlx5dv_devx_umem;
        fn mlx5dv_devx_umem_dereg(*mut mlx5dv_devx_umem) -> c_int;
        fn mlx5dv_devx_alloc_uar(*mut ibv_context, u32) -> *mut mlx5dv_devx_uar;
        fn mlx5dv_devx_free_uar(*mut mlx5dv_devx_uar);
        fn mlx5dv_devx_query_eqn(*mut ibv_context, u32, *mut u32) -> c_int;
        fn mlx5dv_devx_create_event_channel(*mut ibv_context, u32) -> *mut mlx5dv_devx_event_channel;
        fn mlx5dv_devx_destroy_event_channel(*mut mlx5dv_devx_event_channel);
        fn mlx5dv_devx_subscribe_devx_event(*mut mlx5dv_devx_event_channel, *mut mlx5dv_devx_obj, u16, *mut u16, u64) -> c_int;
        fn mlx5dv_devx_subscribe_devx_event_fd(*mut mlx5dv_devx_event_channel, c_int, *mut mlx5dv_devx_obj, u16) -> c_int;
        fn mlx5dv_devx_get_event(*mut mlx5dv_devx_event_channel, *mut mlx5dv_devx_async_event_hdr, usize) -> isize;
    }
}

impl Api {
    /// Loads the libraries at the first call that succeeds.
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Api> = OnceLock::new();
        match API.get() {
            Some(api) => Ok(api),
            None => Self::load().map(|api| API.get_or_init(|| api)),
        }
    }
}

/// A library is never unloaded: libibverbs keeps pointers into its providers.
pub(super) fn open(name: &'static str) -> Result<&'static Library> {
    // SAFETY: the libraries' initializers only register providers.
    let library = unsafe { Library::new(name) }.map_err(missing(name))?;
    // SAFETY: that is the function's type in every C library of Linux.
    if let Ok(errno) = unsafe { library.get("__errno_location") } {
        ERRNO.get_or_init(|| *errno);
    }
    Ok(Box::leak(Box::new(library)))
}

/// Finds the libraries' `errno`. Under `mlx5 run` they have a C library of their own.
static ERRNO: OnceLock<unsafe extern "C" fn() -> *mut c_int> = OnceLock::new();

/// Why this thread's last call to the libraries failed.
pub(super) fn last_error() -> io::Error {
    // SAFETY: it points to this thread's `errno`.
    let code = ERRNO.get().map(|errno| unsafe { *errno() });
    code.map_or_else(io::Error::last_os_error, io::Error::from_raw_os_error)
}

pub(super) fn missing(library: &'static str) -> impl Fn(libloading::Error) -> Error {
    move |error| {
        let reason = std::error::Error::source(&error).unwrap_or(&error).to_string();
        Error::MissingLibrary { library, reason }
    }
}
