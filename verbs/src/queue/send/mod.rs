//! Posting requests.
//!
//! Both `ibv_post_send` and `ibv_wr_*` describe a request by an `ibv_send_wr`. One with a single
//! buffer, on a connection, is written by the inlined code here. Any other goes to `general`.

mod batch;
mod general;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use mlx5::op::Operation;
use mlx5::raw::{self, SendMemory, SendRing};
use mlx5::{Inline, LocalSlice, Payload, RemoteSlice, Request};
use mlx5_prm::{FenceMode, WqeAv, u24};

use self::batch::Batch;
use super::receive::{blame, ordinary};
use super::route::{Kind, Route, Sent};
use crate::abi::*;

/// The bit of an opcode in a set of them, which is also its bit in `send_ops_flags`.
pub(crate) const fn bit(opcode: u32) -> u32 {
    1 << opcode
}

pub(crate) const SENDS: u32 = bit(IBV_WR_SEND) | bit(IBV_WR_SEND_WITH_IMM);
pub(crate) const WRITES: u32 = bit(IBV_WR_RDMA_WRITE) | bit(IBV_WR_RDMA_WRITE_WITH_IMM);
pub(crate) const ATOMICS: u32 = bit(IBV_WR_ATOMIC_CMP_AND_SWP) | bit(IBV_WR_ATOMIC_FETCH_AND_ADD);
pub(crate) const KEY_CHANGES: u32 = bit(IBV_WR_LOCAL_INV) | bit(IBV_WR_BIND_MW);

/// What a send queue takes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) qp_type: u32,
    pub(crate) opcodes: u32,
    pub(crate) depth: u16,
    pub(crate) max_sge: u32,
    pub(crate) max_inline: u32,
    /// `IBV_SEND_SIGNALED` if every request is, and else 0.
    pub(crate) always: u32,
}

pub(crate) struct Sender {
    ring: SendRing,
    route: Arc<Route>,
    posted: u16,
    /// What the next request must wait for: after a change of a key, that.
    fence: FenceMode,
    /// The opcodes that the inlined code may take, in the present state.
    quick: u32,
    is_open: bool,
    terms: Terms,
    batch: Batch,
}

// SAFETY: the pointers of a batch are used only by the thread that holds the queue's lock.
unsafe impl Send for Sender {}

/// What an `ibv_send_wr` says of the peer's memory for a read or a write.
#[inline(always)]
fn remote(work: &ibv_send_wr) -> RemoteSlice {
    // SAFETY: any bytes are a value of it.
    let Rdma { remote_addr, rkey } = unsafe { work.wr.rdma };
    RemoteSlice::new(remote_addr, 0, rkey)
}

impl Sender {
    pub(super) fn new(ring: SendRing, route: Arc<Route>, terms: Terms) -> Self {
        let (fence, batch) = (FenceMode::NONE, Batch::default());
        let mut sender =
            Self { ring, route, posted: 0, fence, quick: 0, is_open: false, terms, batch };
        sender.reset();
        sender
    }

    pub(crate) fn memory(&self) -> SendMemory {
        self.ring.memory()
    }

    /// For a QP that has become ready to send, or has failed and so flushes what it is given.
    pub(super) fn open(&mut self) {
        let Terms { qp_type, opcodes, max_sge, .. } = self.terms;
        let is_plain = matches!(qp_type, IBV_QPT_RC | IBV_QPT_UC) && max_sge > 0;
        (self.is_open, self.quick) = (true, if is_plain { opcodes } else { 0 });
    }

    /// For a QP that has been reset, and has no CQEs left.
    pub(super) fn reset(&mut self) {
        self.ring.seek(0);
        (self.posted, self.fence, self.quick, self.is_open) = (0, FenceMode::NONE, 0, false);
        self.route.send_limit.store(self.terms.depth, Relaxed);
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.posted != self.route.send_limit.load(Acquire)
    }

    /// Posts a list of requests, as `ibv_post_send` does.
    ///
    /// # Safety
    ///
    /// The arguments must be as the manual page says.
    #[inline(always)]
    pub(crate) unsafe fn post(
        &mut self,
        mut next: *mut ibv_send_wr,
        bad: *mut *mut ibv_send_wr,
    ) -> c_int {
        // SAFETY: the list and its entries are the program's to get right.
        unsafe {
            while let Some(work) = next.as_ref() {
                let is_written = work.num_sge == 1
                    && match (&*work.sg_list, work.send_flags & IBV_SEND_INLINE) {
                        (entry, 0) => self.quick_slice(work, entry),
                        (entry, _) => self.quick_inline(work, entry.addr as _, entry.length as _),
                    };
                if !is_written && let refusal @ Err(_) = self.push_listed(work) {
                    self.ring.ring();
                    return blame(refusal, next, bad);
                }
                next = work.next;
            }
        }
        self.ring.ring();
        0
    }

    #[inline(always)]
    fn takes_quickly(&self, opcode: u32) -> bool {
        opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD && self.quick & bit(opcode) != 0 && self.has_room()
    }

    /// Writes an ordinary request with one scatter entry, and says whether it was one.
    ///
    /// # Safety
    ///
    /// The program answers for what the device does with the memory.
    #[inline(always)]
    unsafe fn quick_slice(&mut self, work: &ibv_send_wr, entry: &ibv_sge) -> bool {
        // SAFETY: there is room, and every WQE of the queue has room for one entry.
        unsafe {
            let Some(slice) = ordinary(entry).filter(|_| self.takes_quickly(work.opcode)) else {
                return false;
            };
            match work.opcode {
                IBV_WR_RDMA_READ => self.read::<false>(work, slice, entry.length),
                IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD if entry.length == 8 => {
                    self.atomic::<false>(work, slice)
                }
                _ => return self.message::<false>(None, work, slice, entry.length),
            }
        }
        true
    }

    /// The same for one piece of inline data.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be readable.
    #[inline(always)]
    unsafe fn quick_inline(&mut self, work: &ibv_send_wr, start: *const u8, len: usize) -> bool {
        len.wrapping_sub(1) < self.terms.max_inline as usize
            && self.takes_quickly(work.opcode)
            // SAFETY: there is room, and every WQE of the queue has room for so many bytes.
            && unsafe {
                self.message::<false>(None, work, Inline(std::slice::from_raw_parts(start, len)), len as u32)
            }
    }

    /// Writes a send or a write, and says whether it was one.
    ///
    /// # Safety
    ///
    /// As for [`Sender::push`].
    #[inline(always)]
    unsafe fn message<const XRC: bool>(
        &mut self,
        to: Option<&WqeAv>,
        work: &ibv_send_wr,
        payload: impl Payload,
        len: u32,
    ) -> bool {
        let (send, immediate) = (Request::send(payload), || u32::from_be(work.imm_data));
        let write = || Request::write(payload, remote(work));
        let kind = Kind::new;
        // SAFETY: as the caller has it.
        unsafe {
            match work.opcode {
                IBV_WR_RDMA_WRITE => {
                    self.push::<XRC>(to, work, write(), kind(IBV_WC_RDMA_WRITE, 0), len)
                }
                IBV_WR_SEND => self.push::<XRC>(to, work, send, kind(IBV_WC_SEND, 0), len),
                IBV_WR_RDMA_WRITE_WITH_IMM => {
                    let kind = kind(IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM);
                    self.push::<XRC>(to, work, write().immediate(immediate()), kind, len)
                }
                IBV_WR_SEND_WITH_IMM => {
                    let kind = kind(IBV_WC_SEND, IBV_WC_WITH_IMM);
                    self.push::<XRC>(to, work, send.immediate(immediate()), kind, len)
                }
                _ => return false,
            }
        }
        true
    }

    /// # Safety
    ///
    /// As for [`Sender::push`].
    #[inline(always)]
    unsafe fn read<const XRC: bool>(
        &mut self,
        work: &ibv_send_wr,
        buffers: impl mlx5::Buffers,
        len: u32,
    ) {
        let request = Request::read(buffers, remote(work));
        // SAFETY: as the caller has it.
        unsafe { self.push::<XRC>(None, work, request, Kind::new(IBV_WC_RDMA_READ, 0), len) };
    }

    /// # Safety
    ///
    /// As for [`Sender::push`].
    #[inline(always)]
    unsafe fn atomic<const XRC: bool>(&mut self, work: &ibv_send_wr, result: LocalSlice) {
        // SAFETY: any bytes are a value of the operands; the rest is as the caller has it.
        unsafe {
            let Atomic { remote_addr, compare_add, swap, rkey } = work.wr.atomic;
            let word = RemoteSlice::new(remote_addr, 0, rkey);
            if work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD {
                let request = Request::fetch_add(result, word, compare_add);
                self.push::<XRC>(None, work, request, Kind::new(IBV_WC_FETCH_ADD, 0), 8);
            } else {
                let request = Request::compare_swap(result, word, compare_add, swap);
                self.push::<XRC>(None, work, request, Kind::new(IBV_WC_COMP_SWAP, 0), 8);
            }
        }
    }

    /// Gives a request its flags, files what its completion will say, and writes its WQE. With
    /// `XRC`, that names the SRQ of `work`.
    ///
    /// # Safety
    ///
    /// The queue must have room, and the WQE must be within the size that the queue was made for.
    #[inline(always)]
    unsafe fn push<const XRC: bool>(
        &mut self,
        to: Option<&WqeAv>,
        work: &ibv_send_wr,
        request: Request<impl Operation, impl Payload>,
        kind: Kind,
        len: u32,
    ) {
        let (flags, fence) = (work.send_flags | self.terms.always, self.fence);
        let request = request.signalled_if(flags & IBV_SEND_SIGNALED != 0).fence_mode(fence);
        let request = if flags & IBV_SEND_FENCE != 0 { request.fenced() } else { request };
        let request = if flags & IBV_SEND_SOLICITED != 0 { request.solicited() } else { request };
        (self.posted, self.fence) = (self.posted.wrapping_add(1), FenceMode::NONE);
        let limit = self.posted.wrapping_add(self.terms.depth);
        // SAFETY: with room for a request, the ring has the blocks for any, and their slots are free.
        unsafe {
            self.route.sent.at(self.ring.index()).write(Sent {
                wr_id: work.wr_id,
                len,
                limit,
                kind,
            });
            match XRC {
                true => self
                    .ring
                    .push(None, raw::to_xrc_srq(request, u24::extract_u32(work.remote_srqn, 0))),
                false => self.ring.push(to, request),
            }
        }
    }
}
