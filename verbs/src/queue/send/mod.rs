//! Posting requests.
//!
//! Both `ibv_post_send` (in `list`) and `ibv_wr_*` (in `batch`) describe a request by an `ibv_send_wr`.
//! They try the `quick` way of writing it, and then the `general` one.

mod batch;
mod general;
mod list;
mod quick;

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use mlx5::op::Operation;
use mlx5::raw::{self, SendMemory, SendRing};
use mlx5::{LocalSlice, Payload, RemoteSlice, Request};
use mlx5_prm::{FenceMode, WqeAv, u24};

pub(crate) use self::batch::SendQueue;
use self::quick::Shape;
use super::route::{Kind, Route, Sent, Slots};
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

/// How far a queue has come. It is aligned, so that one instruction copies it.
#[derive(Default, Clone, Copy)]
#[repr(C, align(4))]
struct Progress {
    posted: u16,
    /// What the next request must wait for: after a change of a key, that.
    fence: FenceMode,
}

pub(crate) struct Sender {
    ring: SendRing,
    route: Arc<Route>,
    /// The route's, one step nearer.
    sent: Slots<Sent>,
    progress: Progress,
    /// For each opcode of the quick way, the shape that a request with no flags has now.
    shapes: [Shape; quick::OPCODES],
    is_open: bool,
    terms: Terms,
}

/// A request, with what the quick way knows of it at compile time set apart.
#[derive(Clone, Copy)]
struct Work<'a> {
    given: &'a ibv_send_wr,
    opcode: u32,
    flags: u32,
    fence: FenceMode,
}

impl Work<'_> {
    /// The peer's memory for a read or a write.
    #[inline(always)]
    fn remote(self) -> RemoteSlice {
        // SAFETY: any bytes are a value of it.
        let Rdma { remote_addr, rkey } = unsafe { self.given.wr.rdma };
        RemoteSlice::new(remote_addr, 0, rkey)
    }
}

impl Sender {
    fn new(ring: SendRing, route: Arc<Route>, terms: Terms) -> Self {
        let (sent, progress) = (route.sent.clone(), Progress::default());
        let mut sender =
            Self { ring, route, sent, progress, shapes: [Shape::NONE; _], is_open: false, terms };
        sender.reset();
        sender
    }

    pub(crate) fn memory(&self) -> SendMemory {
        self.ring.memory()
    }

    /// For a QP that has become ready to send, or has failed and so flushes what it is given.
    pub(super) fn open(&mut self) {
        self.is_open = true;
        self.set_fence(self.progress.fence);
    }

    /// For a QP that has been reset, and has no CQEs left.
    pub(super) fn reset(&mut self) {
        self.ring.seek(0);
        (self.progress.posted, self.is_open) = (0, false);
        self.set_fence(FenceMode::NONE);
        self.route.restart_sends(self.terms.depth);
    }

    /// Also works out what the quick way may take now.
    fn set_fence(&mut self, fence: FenceMode) {
        let Terms { qp_type, opcodes, max_sge, always, .. } = self.terms;
        let is_plain = matches!(qp_type, IBV_QPT_RC | IBV_QPT_UC) && max_sge > 0;
        let quick = if is_plain && self.is_open && fence == FenceMode::NONE { opcodes } else { 0 };
        self.progress.fence = fence;
        self.shapes = std::array::from_fn(|at| Shape::new(at, always, quick & bit(at as u32) == 0));
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.progress.posted != self.route.send_limit.load(Acquire)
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
        work: Work<'_>,
        payload: impl Payload,
    ) -> bool {
        let (send, immediate) = (Request::send(payload), || u32::from_be(work.given.imm_data));
        let write = || Request::write(payload, work.remote());
        let kind = Kind::new;
        // SAFETY: as the caller has it.
        unsafe {
            match work.opcode {
                IBV_WR_RDMA_WRITE => {
                    self.push::<XRC>(to, work, write(), kind(IBV_WC_RDMA_WRITE, 0))
                }
                IBV_WR_SEND => self.push::<XRC>(to, work, send, kind(IBV_WC_SEND, 0)),
                IBV_WR_RDMA_WRITE_WITH_IMM => {
                    let kind = kind(IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM);
                    self.push::<XRC>(to, work, write().immediate(immediate()), kind)
                }
                IBV_WR_SEND_WITH_IMM => {
                    let kind = kind(IBV_WC_SEND, IBV_WC_WITH_IMM);
                    self.push::<XRC>(to, work, send.immediate(immediate()), kind)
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
    unsafe fn read<const XRC: bool>(&mut self, work: Work<'_>, buffers: impl mlx5::Buffers) {
        let request = Request::read(buffers, work.remote());
        // SAFETY: as the caller has it.
        unsafe { self.push::<XRC>(None, work, request, Kind::new(IBV_WC_RDMA_READ, 0)) };
    }

    /// # Safety
    ///
    /// As for [`Sender::push`].
    #[inline(always)]
    unsafe fn atomic<const XRC: bool>(&mut self, work: Work<'_>, result: LocalSlice) {
        // SAFETY: any bytes are a value of the operands; the rest is as the caller has it.
        unsafe {
            let Atomic { remote_addr, compare_add, swap, rkey } = work.given.wr.atomic;
            let word = RemoteSlice::new(remote_addr, 0, rkey);
            if work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD {
                let request = Request::fetch_add(result, word, compare_add);
                self.push::<XRC>(None, work, request, Kind::new(IBV_WC_FETCH_ADD, 0).with_len(8));
            } else {
                let request = Request::compare_swap(result, word, compare_add, swap);
                self.push::<XRC>(None, work, request, Kind::new(IBV_WC_COMP_SWAP, 0).with_len(8));
            }
        }
    }

    /// Gives a request its flags, writes its WQE, and files what its completion will say. With
    /// `XRC`, that names the request's SRQ.
    ///
    /// # Safety
    ///
    /// The queue must have room, and the WQE must be within the size that the queue was made for.
    #[inline(always)]
    unsafe fn push<const XRC: bool>(
        &mut self,
        to: Option<&WqeAv>,
        Work { given, flags, fence, .. }: Work<'_>,
        request: Request<impl Operation, impl Payload>,
        kind: Kind,
    ) {
        let request = request.signalled_if(flags & IBV_SEND_SIGNALED != 0).fence_mode(fence);
        let request = if flags & IBV_SEND_FENCE != 0 { request.fenced() } else { request };
        let request = if flags & IBV_SEND_SOLICITED != 0 { request.solicited() } else { request };
        if fence != FenceMode::NONE {
            self.set_fence(FenceMode::NONE);
        }
        let index = self.ring.index();
        // SAFETY: with room for a request, the ring has the blocks for any, and their slots are free.
        unsafe {
            match XRC {
                true => self
                    .ring
                    .push(None, raw::to_xrc_srq(request, u24::extract_u32(given.remote_srqn, 0))),
                false => self.ring.push(to, request),
            }
            let number = self.progress.posted.wrapping_add(1);
            self.progress.posted = number;
            self.sent.at(index).write(Sent { wr_id: given.wr_id, number, kind });
        }
    }
}
