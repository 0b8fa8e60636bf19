//! Requests for a send queue: what to do, with which bytes, and how to complete.

mod copy;
mod encode;
mod key;
mod lent;
pub mod op;
mod payload;
mod routed;
mod strided;

pub(crate) use key::{ANY_QP, Grant, translation, translation_slots};
pub(crate) use lent::LentSlice;
pub(crate) use payload::put;
pub use payload::{Buffers, Inline, InlineList, Payload};
pub use strided::Rows;

use mlx5_prm::FenceMode;

use self::op::{Atomic, AtomicWord, Read, Write};
use super::vector::Segment;
use crate::values::{LocalSlice, RemoteSlice};

/// One operation for a send queue. It starts out unsignalled, unfenced and with cookie 0.
///
/// ```
/// use mlx5::{Inline, LocalSlice, RemoteSlice, Request};
///
/// fn examples(local: LocalSlice, remote: RemoteSlice) {
///     let _ = Request::send(Inline(b"hello")).solicited();
///     let _ = Request::write(local, remote).immediate(7).cookie(1).signalled();
///     let _ = Request::read(&[local, local], remote).cookie(2).signalled();
///     let _ = Request::fetch_add(local, remote, 1).fenced();
/// }
/// ```
#[derive(Debug, Clone, Copy)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<O, P> {
    pub(crate) op: O,
    pub(crate) payload: P,
    pub(crate) cookie: u64,
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
    pub(crate) fence: FenceMode,
}

impl<O, P> Request<O, P> {
    #[inline(always)]
    pub(crate) fn new(op: O, payload: P) -> Self {
        Self { op, payload, cookie: 0, signalled: false, solicited: false, fence: FenceMode::NONE }
    }

    /// A copy made field by field. A general path takes one by reference, so that the fast path
    /// beside it need not keep the request in memory.
    #[inline(always)]
    pub(crate) fn copied(self) -> Self {
        let Self { op, payload, cookie, signalled, solicited, fence } = self;
        Self { op, payload, cookie, signalled, solicited, fence }
    }

    /// The same request with its operation wrapped in another.
    #[inline(always)]
    pub(crate) fn wrapped<W>(self, wrap: impl FnOnce(O) -> W) -> Request<W, P> {
        let Self { op, payload, cookie, signalled, solicited, fence } = self;
        Request { op: wrap(op), payload, cookie, signalled, solicited, fence }
    }

    /// The value that its completion carries.
    #[inline(always)]
    pub fn cookie(self, cookie: u64) -> Self {
        Self { cookie, ..self }
    }

    /// Asks for a completion on success too. That completion also vouches for all earlier requests
    /// of the queue.
    #[inline(always)]
    pub fn signalled(self) -> Self {
        self.signalled_if(true)
    }

    /// As [`Request::signalled`], if `signalled`.
    #[inline(always)]
    pub fn signalled_if(self, signalled: bool) -> Self {
        Self { signalled, ..self }
    }

    /// Wakes a receiver that waits for solicited completions only.
    #[inline(always)]
    pub fn solicited(self) -> Self {
        Self { solicited: true, ..self }
    }

    /// Holds it back until the queue's earlier reads, atomics and copies have completed, as verbs'
    /// `IBV_SEND_FENCE` does. To order writes, see [`Qp::fence`](crate::Qp::fence).
    #[inline(always)]
    pub fn fenced(self) -> Self {
        self.fence_mode(FenceMode::SMALL_AND_FENCE)
    }

    /// Sets the WQE's fence mode itself. The queue raises it where a [fence](crate::Qp::fence)
    /// demands more.
    #[inline(always)]
    pub fn fence_mode(self, fence: FenceMode) -> Self {
        Self { fence, ..self }
    }
}

impl<P: Payload> Request<op::Send, P> {
    /// Sends a message to a receive buffer of the peer's.
    #[inline(always)]
    pub fn send(payload: P) -> Self {
        Self::new(op::Send { immediate: None }, payload)
    }

    /// Adds a value for the receiver's completion.
    #[inline(always)]
    pub fn immediate(self, immediate: u32) -> Self {
        Self { op: op::Send { immediate: Some(immediate) }, ..self }
    }
}

impl<P: Payload> Request<op::SendInvalidate, P> {
    /// Sends a message, and closes the peer's [`Window`](crate::Window) that `window` came from.
    #[inline(always)]
    pub fn send_invalidate(payload: P, window: RemoteSlice) -> Self {
        Self::new(op::SendInvalidate { key: window.key }, payload)
    }
}

impl<P: Payload> Request<Write, P> {
    /// Writes to the start of `remote`.
    #[inline(always)]
    pub fn write(payload: P, remote: RemoteSlice) -> Self {
        Self::new(Write { remote, immediate: None }, payload)
    }

    /// Also tells the peer: uses up one of its receives, whose completion carries the value.
    #[inline(always)]
    pub fn immediate(self, immediate: u32) -> Self {
        Self { op: Write { immediate: Some(immediate), ..self.op }, ..self }
    }
}

impl<B: Buffers> Request<Read, B> {
    /// Fills `buffers` from the start of `remote`.
    #[inline(always)]
    pub fn read(buffers: B, remote: RemoteSlice) -> Self {
        Self::new(Read { remote }, buffers)
    }
}

/// Each atomic works on the aligned word at the start of `remote`, and leaves its old value in
/// `result`, which has the size of the word.
impl Request<Atomic, LocalSlice> {
    /// Stores `swap` if the 64-bit word equals `compare`.
    #[inline(always)]
    pub fn compare_swap(result: LocalSlice, remote: RemoteSlice, compare: u64, swap: u64) -> Self {
        Self::new(Atomic::compare_swap(remote, compare, swap), result)
    }

    /// Adds to the 64-bit word, wrapping.
    #[inline(always)]
    pub fn fetch_add(result: LocalSlice, remote: RemoteSlice, add: u64) -> Self {
        Self::new(Atomic::fetch_add(remote, add), result)
    }

    /// If the bits in `compare.mask` equal those of `compare.value`, replaces the bits in
    /// `swap.mask` with those of `swap.value`. An empty compare mask gives AND, OR and swap.
    ///
    /// Both ends need [`QpBuilder::masked_atomics`](crate::QpBuilder::masked_atomics).
    #[inline(always)]
    pub fn masked_compare_swap<W: AtomicWord>(
        result: LocalSlice,
        remote: RemoteSlice,
        compare: Masked<W>,
        swap: Masked<W>,
    ) -> Self {
        Self::new(W::compare_swap(remote, compare, swap), result)
    }

    /// Adds, with no carry out of any bit that is set in `boundaries`. So no boundary gives a
    /// plain addition, and all of them XOR.
    ///
    /// Both ends need [`QpBuilder::masked_atomics`](crate::QpBuilder::masked_atomics).
    #[inline(always)]
    pub fn masked_fetch_add<W: AtomicWord>(
        result: LocalSlice,
        remote: RemoteSlice,
        add: W,
        boundaries: W,
    ) -> Self {
        Self::new(W::fetch_add(remote, add, boundaries), result)
    }
}

/// Some bits of a word.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Masked<W> {
    /// What they are.
    pub value: W,
    /// Which they are.
    pub mask: W,
}
