//! The entries that post requests and receives.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use mlx5_prm::Mkey;

use crate::abi::*;
use crate::boundary::{Errno, code, given, lacks, refuse, require};
use crate::queue::qp::Qp;
use crate::queue::receive::{Receives, blame};
use crate::queue::send::SendQueue;
use crate::queue::srq::Srq;

/// Refuses a list for a QP that lacks the queue for it.
#[cold]
#[inline(never)]
unsafe fn no_queue<T>(work: *mut T, bad: *mut *mut T, errno: Errno, why: &str) -> c_int {
    // SAFETY: the program gave the place for this.
    unsafe { blame(Err(refuse(errno, why)), work, bad) }
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    work: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the arguments are the program's to get right.
    unsafe {
        match &mut *Qp::at(qp).sender.lock() {
            Some(queue) => queue.sender.post(work, bad),
            None => {
                no_queue(work, bad, Errno::INVAL, "a request was posted to a QP that only receives")
            }
        }
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    work: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the arguments are the program's to get right.
    unsafe {
        match &mut *Qp::at(qp).receiver.lock() {
            Some(receiver) => receiver.post(work, bad),
            None => no_queue(
                work,
                bad,
                Errno::NOMEM,
                "a receive was posted to a QP that has no receive queue of its own",
            ),
        }
    }
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    work: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the arguments are the program's to get right.
    unsafe { Srq::at(srq).ring.lock().post(work, bad) }
}

/// Binds a window of type 1, which takes its next key.
pub(super) unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: Option<&mut ibv_mw_bind>,
) -> c_int {
    // SAFETY: the QP and the window are alive, and the program does not bind the window twice at once.
    code(|| unsafe {
        let ibv_mw_bind { wr_id, send_flags, bind_info } = *given(bind)?;
        require(
            bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED == 0,
            "a window of type 1 cannot be zero-based",
        )?;
        let old = Mkey::new().with_key(given(mw.as_ref())?.rkey);
        let rkey = old.with_tag(old.tag().wrapping_add(1)).key();
        let (opcode, bind_mw) = (IBV_WR_BIND_MW, BindMw { mw, rkey, bind_info });
        let mut work = ibv_send_wr { wr_id, opcode, send_flags, bind_mw, ..Default::default() };
        match post_send(qp, &mut work, ptr::null_mut()) {
            0 => (*mw).rkey = rkey,
            errno => return Err(Errno::from_raw_os_error(errno).into()),
        }
        Ok(())
    })
}

/// The send queue of a QP from `ibv_wr_start` to `ibv_wr_complete`.
#[inline(always)]
unsafe fn started<'a>(qp: *mut ibv_qp_ex) -> &'a mut SendQueue {
    // SAFETY: `start` has left the lock held, and only a QP with a send queue is extended.
    unsafe { Qp::at(qp).sender.held().as_mut().unwrap_unchecked() }
}

/// Starts a request with the `wr_id` and `wr_flags` that the program has stored.
#[inline(always)]
unsafe fn begin<'a, const ADDRESSED: bool>(qp: *mut ibv_qp_ex, opcode: u32) -> &'a mut ibv_send_wr {
    // SAFETY: a batch has been started.
    unsafe { started(qp).begin::<ADDRESSED>(opcode, (*qp).wr_id, (*qp).wr_flags) }
}

/// Declares the entries of `ibv_wr_*`, which need a batch to have been started.
macro_rules! entries {
    ($(fn $name:ident $(<$addressed:ident>)? ($($argument:ident: $ty:ty),*) $body:block)*) => {$(
        unsafe extern "C" fn $name $(<const $addressed: bool>)? ($($argument: $ty),*) {
            // SAFETY: the program has started a batch, and answers for the arguments.
            unsafe { $body }
        }
    )*};
}

entries! {
    fn send<A>(qp: *mut ibv_qp_ex) {
        begin::<A>(qp, IBV_WR_SEND);
    }
    fn send_imm<A>(qp: *mut ibv_qp_ex, immediate: u32) {
        begin::<A>(qp, IBV_WR_SEND_WITH_IMM).imm_data = immediate;
    }
    fn send_inv<A>(qp: *mut ibv_qp_ex, key: u32) {
        begin::<A>(qp, IBV_WR_SEND_WITH_INV).imm_data = key;
    }
    fn read<A>(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64) {
        begin::<A>(qp, IBV_WR_RDMA_READ).wr.rdma = Rdma { remote_addr, rkey };
    }
    fn write<A>(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64) {
        begin::<A>(qp, IBV_WR_RDMA_WRITE).wr.rdma = Rdma { remote_addr, rkey };
    }
    fn write_imm<A>(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, immediate: u32) {
        let work = begin::<A>(qp, IBV_WR_RDMA_WRITE_WITH_IMM);
        (work.wr.rdma, work.imm_data) = (Rdma { remote_addr, rkey }, immediate);
    }
    fn compare_swap<A>(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) {
        let operands = Atomic { remote_addr, compare_add, swap, rkey };
        begin::<A>(qp, IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = operands;
    }
    fn fetch_add<A>(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, compare_add: u64) {
        let operands = Atomic { remote_addr, compare_add, swap: 0, rkey };
        begin::<A>(qp, IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = operands;
    }
    fn bind(qp: *mut ibv_qp_ex, mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) {
        let bind_mw = BindMw { mw, rkey, bind_info: *info };
        started(qp).add(&ibv_send_wr { bind_mw, ..whole(qp, IBV_WR_BIND_MW) });
    }
    fn invalidate(qp: *mut ibv_qp_ex, key: u32) {
        started(qp).add(&ibv_send_wr { imm_data: key, ..whole(qp, IBV_WR_LOCAL_INV) });
    }
    fn segmentation(qp: *mut ibv_qp_ex, _header: *mut c_void, _len: u16, _most: u16) {
        started(qp).attempt(|_| Err(lacks("segmentation offload")));
    }
    fn atomic_write(qp: *mut ibv_qp_ex, _rkey: u32, _remote_addr: u64, _word: *const c_void) {
        started(qp).attempt(|_| Err(lacks("atomic writes")));
    }
    fn set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) {
        started(qp).set_address(|work| work.wr.ud = Datagram { ah, remote_qpn, remote_qkey });
    }
    fn set_xrc_srqn(qp: *mut ibv_qp_ex, number: u32) {
        started(qp).set_address(|work| work.remote_srqn = number);
    }
    fn set_inline_data(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
        started(qp).set_inline(ibv_data_buf { addr, length });
    }
    fn set_inline_data_list(qp: *mut ibv_qp_ex, count: usize, pieces: *const ibv_data_buf) {
        started(qp).set_inline_list(pieces, count);
    }
    fn set_sge(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
        started(qp).set_entry(ibv_sge { addr, length, lkey });
    }
    fn set_sge_list(qp: *mut ibv_qp_ex, count: usize, entries: *const ibv_sge) {
        match entries.as_ref() {
            Some(only) if count == 1 => set_sge(qp, only.lkey, only.addr, only.length),
            _ => started(qp).set_entries(entries, count),
        }
    }
    fn abort(qp: *mut ibv_qp_ex) {
        started(qp).abort_batch();
        drop(Qp::at(qp).sender.resume());
    }
}

/// A request that has no data, with the `wr_id` and `wr_flags` that the program has stored.
unsafe fn whole(qp: *mut ibv_qp_ex, opcode: u32) -> ibv_send_wr {
    // SAFETY: the QP is alive.
    let (wr_id, send_flags) = unsafe { ((*qp).wr_id, (*qp).wr_flags) };
    ibv_send_wr { wr_id, opcode, send_flags, ..Default::default() }
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is alive, and its lock stays held until the batch ends.
    unsafe {
        mem::forget(Qp::at(qp).sender.lock());
        started(qp).start_batch();
    }
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the program has started a batch.
    unsafe {
        if !started(qp).complete_batch() {
            return fail(qp);
        }
        drop(Qp::at(qp).sender.resume());
    }
    0
}

#[cold]
#[inline(never)]
unsafe extern "C" fn fail(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the program has started a batch, which ends here.
    unsafe {
        let errno = started(qp).fail_batch();
        drop(Qp::at(qp).sender.resume());
        errno
    }
}

/// The functions of `ibv_wr_*` for a type of QP.
pub(super) fn table(qp_type: u32) -> ibv_qp_ex {
    fn of<const ADDRESSED: bool>() -> ibv_qp_ex {
        ibv_qp_ex {
            wr_atomic_cmp_swp: Some(compare_swap::<ADDRESSED>),
            wr_atomic_fetch_add: Some(fetch_add::<ADDRESSED>),
            wr_bind_mw: Some(bind),
            wr_local_inv: Some(invalidate),
            wr_rdma_read: Some(read::<ADDRESSED>),
            wr_rdma_write: Some(write::<ADDRESSED>),
            wr_rdma_write_imm: Some(write_imm::<ADDRESSED>),
            wr_send: Some(send::<ADDRESSED>),
            wr_send_imm: Some(send_imm::<ADDRESSED>),
            wr_send_inv: Some(send_inv::<ADDRESSED>),
            wr_send_tso: Some(segmentation),
            wr_set_ud_addr: Some(set_ud_addr),
            wr_set_xrc_srqn: Some(set_xrc_srqn),
            wr_set_inline_data: Some(set_inline_data),
            wr_set_inline_data_list: Some(set_inline_data_list),
            wr_set_sge: Some(set_sge),
            wr_set_sge_list: Some(set_sge_list),
            wr_start: Some(start),
            wr_complete: Some(complete),
            wr_abort: Some(abort),
            wr_atomic_write: Some(atomic_write),
            ..Default::default()
        }
    }
    if matches!(qp_type, IBV_QPT_UD | IBV_QPT_XRC_SEND) { of::<true>() } else { of::<false>() }
}
