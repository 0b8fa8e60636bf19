//! The entries that poll and arm a CQ.

use std::ffi::c_int;
use std::{mem, slice, thread};

use crate::abi::*;
use crate::boundary::{Errno, code};
use crate::queue::cq::{Cq, Poller, path_bits};

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    if room <= 0 {
        return 0;
    }
    // SAFETY: the CQ is alive, and the program has that much room.
    let (cq, out) = unsafe { (Cq::at(cq), slice::from_raw_parts_mut(out.cast(), room as usize)) };
    let mut poller = cq.poller.lock();
    let count = poller.poll(out);
    if count == 0 && poller.should_yield() {
        drop(poller);
        thread::yield_now();
    }
    count as c_int
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the CQ is alive.
    code(|| unsafe { Cq::at(cq) }.arm(solicited_only != 0))
}

/// The poller of a CQ from `ibv_start_poll` to `ibv_end_poll`.
#[inline(always)]
unsafe fn started<'a>(cq: *mut ibv_cq_ex) -> &'a mut Poller {
    // SAFETY: `start_poll` has left the lock held.
    unsafe { Cq::at(cq).poller.held() }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the CQ is alive. The lock stays held only if there is a completion.
    unsafe {
        if attr.as_ref().is_some_and(|attr| attr.comp_mask != 0) {
            return Errno::INVAL.raw_os_error();
        }
        mem::forget(Cq::at(cq).poller.lock());
        let outcome = next_poll(cq);
        if outcome != 0 {
            let should_yield = started(cq).should_yield();
            end_poll(cq);
            if should_yield {
                thread::yield_now();
            }
        } else {
            Cq::at(cq).set_held(true);
        }
        outcome
    }
}

#[inline(never)]
unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the lock is held, and it guards the two fields too.
    unsafe {
        let poller = started(cq);
        if !poller.advance() {
            return Errno::NOENT.raw_os_error();
        }
        ((*cq).wr_id, (*cq).status) = (poller.current.wr_id, poller.current.status);
    }
    0
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: `start_poll` has left the lock held.
    unsafe {
        Cq::at(cq).set_held(false);
        Cq::at(cq).poller.resume().publish();
    }
}

/// The functions of an extended CQ.
pub(super) fn table() -> ibv_cq_ex {
    macro_rules! reader {
        (|$outcome:pat_param, $cqe:pat_param| -> $ty:ty { $value:expr }) => {{
            unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $ty {
                // SAFETY: it is called between `start_poll` and `end_poll`.
                let ($outcome, $cqe) = unsafe {
                    let poller = &*started(cq);
                    (&poller.current, poller.cqe())
                };
                $value
            }
            Some(read)
        }};
    }
    unsafe extern "C" fn read_wall_clock(cq: *mut ibv_cq_ex) -> u64 {
        // SAFETY: it is called between `start_poll` and `end_poll`.
        unsafe { Cq::at(cq).wall_clock(started(cq).cqe().timestamp()) }
    }
    unsafe extern "C" fn read_tm_info(_: *mut ibv_cq_ex, out: *mut ibv_wc_tm_info) {
        // SAFETY: the program has room for it.
        unsafe { out.write(ibv_wc_tm_info::default()) };
    }

    ibv_cq_ex {
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: reader!(|outcome, _| -> u32 { outcome.opcode() }),
        read_vendor_err: reader!(|outcome, cqe| -> u32 { outcome.vendor_error(cqe) }),
        read_byte_len: reader!(|outcome, _| -> u32 { outcome.len() }),
        read_imm_data: reader!(|outcome, cqe| -> u32 { outcome.immediate(cqe) }),
        read_qp_num: reader!(|_, cqe| -> u32 { cqe.qpn().value() }),
        read_src_qp: reader!(|_, cqe| -> u32 { cqe.rqpn().value() }),
        read_wc_flags: reader!(|outcome, cqe| -> u32 { outcome.flags(cqe) }),
        read_slid: reader!(|_, cqe| -> u32 { cqe.slid().into() }),
        read_sl: reader!(|_, cqe| -> u8 { cqe.sl().value() }),
        read_dlid_path_bits: reader!(|_, cqe| -> u8 { path_bits(cqe) }),
        read_completion_ts: reader!(|_, cqe| -> u64 { cqe.timestamp() }),
        read_completion_wallclock_ns: Some(read_wall_clock),
        // No CQ can be made with these three, but a program that reads them should not crash.
        read_cvlan: reader!(|_, _| -> u16 { 0 }),
        read_flow_tag: reader!(|_, _| -> u32 { 0 }),
        read_tm_info: Some(read_tm_info),
        ..Default::default()
    }
}
