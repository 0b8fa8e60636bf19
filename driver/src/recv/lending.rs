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

use super::topology::MAX_STRIDING_MESSAGE;
use super::{Message, Topology, Tracker};
use crate::Region;
use crate::cq::{Completion, Extra, Outcome};
use crate::dma::DmaBuffer;
use crate::raw::{Counter, CqRing, Table, address_in, copy};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Granularity {
    Buffer,
    Message,
    Packet,
}

/// The shape of an inbox's buffers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Geometry {
    granularity: Granularity,
    stride: u32,
    pub(super) strides: u32,
}

impl Geometry {
    pub(super) fn new(topology: Topology, max_message: Bytes<u32>) -> Self {
        let (granularity, striding) = match topology {
            Topology::MessageBased(striding) => (Granularity::Message, striding),
            Topology::PerPacket(striding) => (Granularity::Packet, striding),
            _ => {
                return Self {
                    granularity: Granularity::Buffer,
                    stride: max_message.get(),
                    strides: 1,
                };
            }
        };
        Self { granularity, stride: striding.stride.get(), strides: striding.per_buffer.get() }
    }

    #[inline(always)]
    pub(super) fn buffer_len(self) -> u32 {
        self.stride * self.strides
    }

    /// From one buffer to the next: whole cache lines.
    #[inline(always)]
    pub(super) fn spacing(self) -> usize {
        (self.buffer_len() as usize).next_multiple_of(64)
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

#[derive(Debug)]
pub(crate) struct Lender {
    tracker: Arc<Tracker>,
    memory: Arc<DmaBuffer>,
    /// The device address of `memory`, which no other inbox of this process ever has.
    pub(super) identity: u64,
    pub(super) geometry: Geometry,
    cookie: u64,
    usage: Table<Usage>,
    /// A ring that cannot overflow: a buffer is in it at most once until it is posted again.
    returns: Table<Return>,
    returned: AtomicUsize,
}

impl Lender {
    pub(super) fn new(
        tracker: Arc<Tracker>,
        region: &Region,
        geometry: Geometry,
        buffers: u32,
        cookie: u64,
    ) -> Self {
        Self {
            tracker,
            memory: region.memory().clone(),
            identity: region.local().address,
            geometry,
            cookie,
            usage: Table::zeroed(buffers as usize),
            returns: Table::zeroed(buffers as usize),
            returned: AtomicUsize::new(0),
        }
    }

    /// The next buffer with wasted strides, and how many, for an inbox that has seen `seen`.
    #[inline(always)]
    pub(super) fn returned(&self, seen: usize) -> Option<(u32, u32)> {
        (seen != self.returned.load(Acquire)).then(|| {
            let entry = self.returns.at(seen as u32);
            (entry.buffer.load(Relaxed), entry.strides.load(Relaxed))
        })
    }

    /// Takes a successful CQE, which is the current one of `ring`.
    #[inline(always)]
    pub(super) fn succeed(&self, cqe: &Cqe64, ring: &CqRing) -> Outcome<Completion> {
        let Geometry { granularity, stride, strides: per_buffer } = self.geometry;
        let (count, plain) = (cqe.striding(), cqe.format() == CqeFormat::PLAIN);
        let (reported, length) =
            (count.strides().get().value().into(), count.length().get().into());
        let is_write = cqe.opcode() == CqeOpcode::RESP_WR_IMM;
        let (first, strides, byte_len) = match granularity {
            Granularity::Buffer => (0, 1, cqe.byte_cnt().get()),
            _ if count.filler() => {
                let consumed = self.consume(cqe, reported, true);
                return consumed.map_or_else(|| Outcome::stray(cqe), |_| Outcome::Silent);
            }
            _ if !plain => return Outcome::corrupt(cqe, "it holds data, on a striding queue"),
            Granularity::Message if length == 0 && reported > 0 && !is_write => {
                (cqe.stride_index().into(), reported, MAX_STRIDING_MESSAGE)
            }
            Granularity::Message => (cqe.stride_index().into(), reported, length),
            Granularity::Packet => (cqe.stride_index().into(), reported.max(1), length),
        };
        let len = if is_write { 0 } else { byte_len };
        if len > strides * stride || (strides > 0 && first + strides > per_buffer) {
            return Outcome::corrupt(cqe, "its message does not lie within its buffer");
        }
        let data = match plain || is_write {
            true => None,
            false => match ring.scattered(cqe, len as usize) {
                None => return Outcome::corrupt(cqe, "it claims more data than it holds"),
                data => data,
            },
        };
        let Some(buffer) = self.consume(cqe, strides, false) else { return Outcome::stray(cqe) };

        let within = if len == 0 { 0 } else { first * stride };
        let offset = buffer as usize * self.geometry.spacing() + within as usize;
        if let Some(data) = data {
            let to = address_in(&self.memory, offset, len as usize);
            // SAFETY: both ranges were checked. The buffer was the device's until this CQE, so no
            // message refers to it.
            unsafe { copy(data.as_ptr(), to.as_ptr(), len as usize) };
        }
        let by_packet = granularity == Granularity::Packet;
        let (is_first, is_last) = (!by_packet || count.first(), !by_packet || count.last());
        let message =
            Message { inbox: self.identity, offset, len, buffer, strides, is_first, is_last };
        let cqe = cqe.with_byte_cnt(Bytes::new(byte_len));
        Outcome::Done(Completion { cookie: self.cookie, cqe, extra: Extra::Message(message) })
    }

    /// Takes an error CQE, and gives the inbox's cookie.
    pub(super) fn fail(&self, cqe: &Cqe64) -> Option<u64> {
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
