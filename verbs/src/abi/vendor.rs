//! What programs ask of libmlx5 about any device with Mellanox's identifiers.

use std::ffi::c_void;

use super::{constants, ibv_cq, ibv_qp, ibv_srq, structures};

constants! {
    u64 {
        MLX5DV_OBJ_QP = 1,
        MLX5DV_OBJ_CQ = 2,
        MLX5DV_OBJ_SRQ = 4,
        MLX5DV_CONTEXT_FLAGS_CQE_V1 = 1,
        MLX5DV_RES_TYPE_QP = 1 << 32 | 1,
        MLX5DV_RES_TYPE_SRQ = 1 << 32 | 4,
    }
}

structures! {
    struct mlx5dv_context: prefix {
        version: u8,
        flags: u64,
        comp_mask: u64,
    }
    struct mlx5dv_obj: prefix {
        qp as "qp.in": *mut ibv_qp,
        qp_out as "qp.out": *mut mlx5dv_qp,
        cq as "cq.in": *mut ibv_cq,
        cq_out as "cq.out": *mut mlx5dv_cq,
        srq as "srq.in": *mut ibv_srq,
        srq_out as "srq.out": *mut mlx5dv_srq,
    }
    struct Ring as "__typeof__(((struct mlx5dv_qp *)0)->sq)" {
        buf: *mut c_void,
        wqe_cnt: u32,
        stride: u32,
    }
    struct mlx5dv_qp: prefix {
        dbrec: *mut c_void,
        sq: Ring,
        rq: Ring,
        bf_reg as "bf.reg": *mut c_void,
        bf_size as "bf.size": u32,
        comp_mask: u64,
    }
    struct mlx5dv_cq {
        buf: *mut c_void,
        dbrec: *mut c_void,
        cqe_cnt: u32,
        cqe_size: u32,
        cq_uar: *mut c_void,
        cqn: u32,
        comp_mask: u64,
    }
    struct mlx5dv_srq: prefix {
        buf: *mut c_void,
        dbrec: *mut c_void,
        stride: u32,
        head: u32,
        tail: u32,
        comp_mask: u64,
    }
}
