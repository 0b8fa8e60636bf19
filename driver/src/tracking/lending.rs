//! The poller's side of an inbox: from a CQE to the bytes that it lends out.
//!
//! Every buffer counts as some strides; one, if the queue is not striding. Each stride comes back
//! to the inbox exactly once: with a released message, or through `returns` if a filler or an
//! error took it. The device's CQE says how many strides were used and where; nothing is predicted.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use mlx5_prm::{Bytes, Cqe64, CqeFormat, CqeOpcode};

use super::{Message, Tracker};
use crate::backend::Span;
use crate::ring::{Counter, CqRing, Table, address_in, copy};
use crate::tracking::{Completion, Extra, Outcome};
use crate::values::{MAX_STRIDING_MESSAGE, Topology};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Granularity {
    Buffer,
    Message,
    Packet,
}

/// The shape of an inbox's buffers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Geometry {
    granularity: Granularity,
    stride: u32,
    pub(crate) strides: u32,
    pub(crate) buffer_len: u32,
    /// From one buffer to the next: whole cache lines.
    pub(crate) spacing: usize,
}

impl Geometry {
    pub(crate) fn new(topology: Topology, max_message: Bytes<u32>) -> Self {
        let granularity = match topology {
            Topology::MessageBased(_) => Granularity::Message,
            Topology::PerPacket(_) => Granularity::Packet,
            _ => Granularity::Buffer,
        };
        let (stride, strides) = match topology.striding() {
            Some(striding) => (striding.stride.get(), striding.per_buffer.get()),
            None => (max_message.get(), 1),
        };
        let buffer_len = stride * strides;
        let spacing = (buffer_len as usize).next_multiple_of(64);
        Self { granularity, stride, strides, buffer_len, spacing }
    }
}

/// Of one buffer that the device holds. Written by the poller.
#[derive(Debug, Default)]
struct Usage {
    used: AtomicU32,
    /// Those of `used` that no message has.
    wasted: AtomicU32,
}

#[derive(Debug, Default)]
struct Return {
    buffer: AtomicU32,
    strides: AtomicU32,
}

/// Why a CQE gives no message.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Unlent {
    Outside,
    Stray,
}

#[derive(Debug)]
pub(crate) struct Lender {
    tracker: Arc<Tracker>,
    memory: Span,
    /// The device address of `memory`, which no other inbox of this process ever has.
    identity: u64,
    pub(crate) geometry: Geometry,
    cookie: u64,
    usage: Table<Usage>,
    /// A ring that cannot overflow: a buffer is in it at most once until it is posted again.
    returns: Table<Return>,
    returned: AtomicUsize,
}

impl Lender {
    pub(crate) fn new(
        tracker: Arc<Tracker>,
        memory: Span,
        identity: u64,
        geometry: Geometry,
        buffers: u32,
        cookie: u64,
    ) -> Self {
        Self {
            tracker,
            memory,
            identity,
            geometry,
            cookie,
            usage: Table::zeroed(buffers as usize),
            returns: Table::zeroed(buffers as usize),
            returned: AtomicUsize::new(0),
        }
    }

    /// The next buffer with wasted strides, and how many, for an inbox that has seen `seen`.
    #[inline(always)]
    pub(crate) fn returned(&self, seen: usize) -> Option<(u32, u32)> {
        (seen != self.returned.load(Acquire)).then(|| {
            let entry = self.returns.at(seen as u32);
            (entry.buffer.load(Relaxed), entry.strides.load(Relaxed))
        })
    }

    /// Takes a successful CQE, which is the current one of `ring`.
    pub(crate) fn succeed(&self, cqe: &Cqe64, ring: &CqRing) -> Outcome<Completion> {
        let (count, striding) = (cqe.striding(), self.geometry.granularity != Granularity::Buffer);
        if striding && count.filler() {
            let consumed = self.consume(cqe, count.strides().get().value().into(), true);
            return consumed.map_or_else(|| Outcome::stray(cqe), |_| Outcome::Silent);
        }
        let data = match cqe.format() {
            CqeFormat::PLAIN => None,
            _ if striding => return Outcome::corrupt(cqe, "it holds data, on a striding queue"),
            _ if cqe.opcode() == CqeOpcode::RESP_WR_IMM => None,
            _ => match ring.scattered(cqe, cqe.byte_cnt().get() as usize) {
                None => return Outcome::corrupt(cqe, "it claims more data than it holds"),
                data => data,
            },
        };
        let completion = match self.lend(cqe) {
            Ok(completion) => completion,
            Err(Unlent::Outside) => {
                return Outcome::corrupt(cqe, "its message does not lie within its buffer");
            }
            Err(Unlent::Stray) => return Outcome::stray(cqe),
        };
        if let (Some(data), Extra::Message(message)) = (data, &completion.extra) {
            let to = address_in(&self.memory, message.offset, message.len as usize);
            // SAFETY: both ranges were checked. The buffer was the device's until this CQE, and
            // the only message that refers to it is still here.
            unsafe { copy(data.as_ptr(), to.as_ptr(), message.len as usize) };
        }
        Outcome::Done(completion)
    }

    /// Gives the message that a successful CQE announces, or does nothing.
    #[inline(always)]
    pub(crate) fn lend(&self, cqe: &Cqe64) -> Result<Completion, Unlent> {
        let Geometry { granularity, stride, strides: per_buffer, spacing, .. } = self.geometry;
        let is_write = cqe.opcode() == CqeOpcode::RESP_WR_IMM;
        let done = |message, cqe| {
            Ok(Completion { cookie: self.cookie, cqe, extra: Extra::Message(message) })
        };
        let whole = |buffer: u32, len| Message {
            inbox: self.identity,
            offset: buffer as usize * spacing,
            len,
            buffer,
            strides: 1,
            is_first: true,
            is_last: true,
        };
        if granularity == Granularity::Buffer {
            let len = if is_write { 0 } else { cqe.byte_cnt().get() };
            if len > stride {
                return Err(Unlent::Outside);
            }
            let buffer = self.tracker.complete(Counter::of(cqe)).ok_or(Unlent::Stray)?;
            return done(whole(buffer as u32, len), *cqe);
        }

        let (count, first) = (cqe.striding(), u32::from(cqe.stride_index()));
        let (mut strides, mut byte_len) =
            (u32::from(count.strides().get().value()), u32::from(count.length().get()));
        let by_packet = granularity == Granularity::Packet;
        if by_packet {
            strides = strides.max(1);
        } else if byte_len == 0 && strides > 0 && !is_write {
            byte_len = MAX_STRIDING_MESSAGE;
        }
        let len = if is_write { 0 } else { byte_len };
        if count.filler() || len > strides * stride || (strides > 0 && first + strides > per_buffer)
        {
            return Err(Unlent::Outside);
        }
        let buffer = whole(self.consume(cqe, strides, false).ok_or(Unlent::Stray)?, len);
        let message = Message {
            offset: buffer.offset + if len == 0 { 0 } else { (first * stride) as usize },
            strides,
            is_first: !by_packet || count.first(),
            is_last: !by_packet || count.last(),
            ..buffer
        };
        done(message, cqe.with_byte_cnt(Bytes::new(byte_len)))
    }

    /// Takes an error CQE, and gives the inbox's cookie.
    pub(crate) fn fail(&self, cqe: &Cqe64) -> Option<u64> {
        let strides = match self.geometry.granularity {
            Granularity::Buffer => 1,
            _ => cqe.striding().strides().get().value().into(),
        };
        self.consume(cqe, strides, true).map(|_| self.cookie)
    }

    /// Counts strides of the WQE that `cqe` names as used, and gives its buffer. Does nothing if
    /// that WQE is not outstanding or has fewer left.
    #[inline(always)]
    fn consume(&self, cqe: &Cqe64, strides: u32, wasted: bool) -> Option<u32> {
        if strides == 0 {
            return Some(0);
        }
        let buffer = self.tracker.cookie(cqe.wqe_counter())? as u32;
        let usage = self.usage.at(buffer);
        let used = usage.used.load(Relaxed) + strides;
        let wasted = usage.wasted.load(Relaxed) + if wasted { strides } else { 0 };
        if used < self.geometry.strides {
            usage.used.store(used, Relaxed);
            usage.wasted.store(wasted, Relaxed);
            return Some(buffer);
        }
        if used > self.geometry.strides {
            return None;
        }
        usage.used.store(0, Relaxed);
        usage.wasted.store(0, Relaxed);
        self.tracker.complete(Counter::of(cqe));
        if wasted > 0 {
            let returned = self.returned.load(Relaxed);
            let entry = self.returns.at(returned as u32);
            entry.buffer.store(buffer, Relaxed);
            entry.strides.store(wasted, Relaxed);
            self.returned.store(returned.wrapping_add(1), Release);
        }
        Some(buffer)
    }
}
