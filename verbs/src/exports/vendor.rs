//! Stand-ins for the calls of libmlx5 that programs make on any device with Mellanox's identifiers.
//! The rest of that library refuses our devices by itself.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use mlx5_prm::QpDoorbellRecord;
use mlx5_prm::wqe::BLOCK_BYTES;

use crate::abi::*;
use crate::boundary::{Result, code, given, lacks};
use crate::context::Context;
use crate::queue::cq::Cq;
use crate::queue::qp::Qp;
use crate::queue::srq::Srq;
use crate::registry::find;

/// So a program keeps to plain verbs.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn mlx5dv_is_supported(_: *mut ibv_device) -> bool {
    false
}

/// Offers none of the optional capabilities. perftest creates no QP if this fails.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn mlx5dv_query_device(
    context: *mut ibv_context,
    out: Option<&mut mlx5dv_context>,
) -> c_int {
    code(|| {
        find::<Context>(context)?;
        *given(out)? =
            mlx5dv_context { version: 0, flags: MLX5DV_CONTEXT_FLAGS_CQE_V1, comp_mask: 0 };
        Ok(())
    })
}

fn address(pointer: NonNull<u8>) -> *mut c_void {
    pointer.as_ptr().cast()
}

fn describe_qp(qp: &Qp) -> Result<mlx5dv_qp> {
    let send = given(qp.sender.lock().as_ref().map(|queue| queue.sender.memory()))?;
    let rq = qp.receiver.lock().as_ref().map(|receiver| receiver.memory());
    Ok(mlx5dv_qp {
        dbrec: address(send.record).wrapping_byte_sub(QpDoorbellRecord::SEND.byte_offset()),
        sq: Ring { buf: address(send.ring), wqe_cnt: send.blocks, stride: BLOCK_BYTES as u32 },
        rq: rq.map_or_else(Ring::default, |rq| Ring {
            buf: address(rq.ring),
            wqe_cnt: rq.wqes,
            stride: rq.stride as u32,
        }),
        bf_reg: address(send.register),
        bf_size: send.blueflame_bytes as u32,
        comp_mask: 0,
    })
}

fn describe_cq(cq: &Cq) -> mlx5dv_cq {
    let memory = cq.memory();
    mlx5dv_cq {
        buf: address(memory.ring),
        dbrec: address(memory.record),
        cqe_cnt: memory.entries,
        cqe_size: memory.entry_bytes as u32,
        cq_uar: address(memory.uar_page),
        cqn: memory.cqn,
        comp_mask: 0,
    }
}

/// The ends of the list are those of an SRQ to which nothing has been posted.
fn describe_srq(srq: &Srq) -> mlx5dv_srq {
    let memory = srq.memory();
    let (buf, dbrec) = (address(memory.ring), address(memory.record));
    mlx5dv_srq {
        buf,
        dbrec,
        stride: memory.stride as u32,
        head: 0,
        tail: memory.wqes - 1,
        comp_mask: 0,
    }
}

/// Says where the rings of new queues are, for a program that drives or watches them itself.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn mlx5dv_init_obj(
    objects: Option<&mut mlx5dv_obj>,
    kinds: u64,
) -> c_int {
    /// # Safety
    ///
    /// `out` must be null or writable.
    unsafe fn give<T>(out: *mut T, value: T) -> Result {
        // SAFETY: it is writable.
        given(NonNull::new(out)).map(|out| unsafe { ptr::write(out.as_ptr(), value) })
    }

    // SAFETY: the program has room for each kind that it asks for.
    code(|| unsafe {
        let objects = given(objects)?;
        if kinds & !(MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ) != 0 {
            return Err(lacks("`mlx5dv_init_obj` on anything but a QP, a CQ or an SRQ"));
        }
        if kinds & MLX5DV_OBJ_QP != 0 {
            give(objects.qp_out, describe_qp(&*find(objects.qp)?)?)?;
        }
        if kinds & MLX5DV_OBJ_CQ != 0 {
            give(objects.cq_out, describe_cq(&*find(objects.cq)?))?;
        }
        if kinds & MLX5DV_OBJ_SRQ != 0 {
            give(objects.srq_out, describe_srq(&*find(objects.srq)?))?;
        }
        Ok(())
    })
}
