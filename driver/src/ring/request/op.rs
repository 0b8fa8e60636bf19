//! The kinds of [`Request`](crate::Request). They appear in its type, and are rarely named.

use mlx5_prm::wqe::SEGMENT_BYTES;
use mlx5_prm::{
    MaskedAtomicSize, WqeAtomicSeg, WqeCtrlSeg, WqeMaskedCs32Seg, WqeMaskedCs64Seg,
    WqeMaskedFa32Seg, WqeMaskedFa64Seg, WqeOpcode, WqeRaddrSeg, u24,
};
use zerocopy::{Immutable, IntoBytes, transmute};

pub(crate) use self::sealed::Word;
pub use super::copy::DmaCopy;
pub use super::encode::Operation;
pub(crate) use super::encode::{Class, Encode};
pub use super::key::{Bind, Invalidate, Map};
pub use super::routed::{OnStream, ToXrcSrq};
pub use super::strided::MapRows;
use super::{Masked, Segment, put};
use crate::ring::vector::remote_segment;
use crate::values::{PostError, RemoteSlice};

/// What a DC initiator and an XRC sender can do too: send, write, read and atomics.
pub trait RemoteOperation: Operation {}

impl<O: RemoteOperation> RemoteOperation for OnStream<O> {}

/// What an unreliable connection can do too: send and write.
#[diagnostic::on_unimplemented(message = "UC has only sends and writes, and not `{Self}`")]
pub trait UcOperation: Operation {}

impl UcOperation for Send {}
impl UcOperation for Write {}

/// A word that masked atomics work on: `u32` or `u64`.
pub trait AtomicWord: sealed::Word {}

mod sealed {
    use super::*;

    pub trait Word: Copy {
        fn compare_swap(remote: RemoteSlice, compare: Masked<Self>, swap: Masked<Self>) -> Atomic;
        fn fetch_add(remote: RemoteSlice, add: Self, boundaries: Self) -> Atomic;
    }
}

#[inline(always)]
fn control(plain: WqeOpcode, with_immediate: WqeOpcode, immediate: Option<u32>) -> WqeCtrlSeg {
    match immediate {
        Some(value) => WqeCtrlSeg::new().with_opcode(with_immediate).with_imm(value),
        None => WqeCtrlSeg::new().with_opcode(plain),
    }
}

#[inline(always)]
fn address(remote: &RemoteSlice) -> Segment {
    transmute!(remote_segment(remote.address, remote.key))
}

#[inline(always)]
fn covers(remote: &RemoteSlice, len: u64) -> Result<(), PostError> {
    if len <= remote.len { Ok(()) } else { Err(PostError::OutOfBounds) }
}

/// See [`Request::send`](crate::Request::send).
#[derive(Debug, Clone, Copy)]
pub struct Send {
    pub(crate) immediate: Option<u32>,
}

impl Operation for Send {}
impl RemoteOperation for Send {}

impl Encode for Send {
    #[inline(always)]
    fn class(&self) -> Class {
        Class::Send
    }

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        control(WqeOpcode::SEND, WqeOpcode::SEND_IMM, self.immediate)
    }
}

/// See [`Request::send_invalidate`](crate::Request::send_invalidate).
#[derive(Debug, Clone, Copy)]
pub struct SendInvalidate {
    pub(crate) key: u32,
}

impl Operation for SendInvalidate {}

impl Encode for SendInvalidate {
    #[inline(always)]
    fn class(&self) -> Class {
        Class::Send
    }

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        WqeCtrlSeg::new().with_opcode(WqeOpcode::SEND_INVAL).with_imm(self.key)
    }
}

/// See [`Request::write`](crate::Request::write).
#[derive(Debug, Clone, Copy)]
pub struct Write {
    pub(crate) remote: RemoteSlice,
    pub(crate) immediate: Option<u32>,
}

impl Operation for Write {}
impl RemoteOperation for Write {}

impl Encode for Write {
    #[inline(always)]
    fn class(&self) -> Class {
        Class::Write
    }

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        control(WqeOpcode::RDMA_WRITE, WqeOpcode::RDMA_WRITE_IMM, self.immediate)
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        1
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment], _: u24) {
        put(out, address(&self.remote));
    }

    #[inline(always)]
    fn check(&self, len: u64) -> Result<(), PostError> {
        covers(&self.remote, len)
    }

    #[inline(always)]
    fn strict_key(&self) -> Option<u32> {
        Some(self.remote.strict_key)
    }

    /// Only a write through the strict key stays behind earlier ones on the peer's PCI bus.
    #[inline(always)]
    fn after_fence(self) -> Self {
        Self { remote: self.remote.strict(), ..self }
    }
}

/// See [`Request::read`](crate::Request::read).
#[derive(Debug, Clone, Copy)]
pub struct Read {
    pub(crate) remote: RemoteSlice,
}

impl Operation for Read {}
impl RemoteOperation for Read {}

impl Encode for Read {
    #[inline(always)]
    fn class(&self) -> Class {
        Class::Fetch
    }

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        WqeCtrlSeg::new().with_opcode(WqeOpcode::RDMA_READ)
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        1
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment], _: u24) {
        put(out, address(&self.remote));
    }

    #[inline(always)]
    fn check(&self, len: u64) -> Result<(), PostError> {
        covers(&self.remote, len)
    }
}

/// See [`Request::fetch_add`](crate::Request::fetch_add) and the other atomics.
#[derive(Debug, Clone, Copy)]
pub struct Atomic {
    opcode: WqeOpcode,
    modifier: u8,
    pub(crate) remote: RemoteSlice,
    word_bytes: u64,
    operands: [Segment; 2],
    operand_segments: usize,
}

impl Atomic {
    #[inline(always)]
    fn new<T: IntoBytes + Immutable>(
        opcode: WqeOpcode,
        size: Option<MaskedAtomicSize>,
        remote: RemoteSlice,
        values: T,
    ) -> Self {
        let mut operands = [Segment::default(); 2];
        put(&mut operands, values);
        Self {
            opcode,
            modifier: size.map_or(0, |size| size.raw()),
            remote: remote.strict(),
            word_bytes: if size == Some(MaskedAtomicSize::BYTES_4) { 4 } else { 8 },
            operands,
            operand_segments: size_of::<T>() / SEGMENT_BYTES,
        }
    }

    #[inline(always)]
    pub(crate) fn compare_swap(remote: RemoteSlice, compare: u64, swap: u64) -> Self {
        let values = WqeAtomicSeg::new().with_compare(compare).with_swap_add(swap);
        Self::new(WqeOpcode::ATOMIC_CS, None, remote, values)
    }

    #[inline(always)]
    pub(crate) fn fetch_add(remote: RemoteSlice, add: u64) -> Self {
        Self::new(WqeOpcode::ATOMIC_FA, None, remote, WqeAtomicSeg::new().with_swap_add(add))
    }
}

macro_rules! atomic_word {
    ($word:ty, $size:ident, $compare_swap:ty, $fetch_add:ty) => {
        impl AtomicWord for $word {}

        impl sealed::Word for $word {
            #[inline(always)]
            fn compare_swap(
                remote: RemoteSlice,
                compare: Masked<Self>,
                swap: Masked<Self>,
            ) -> Atomic {
                let values = <$compare_swap>::new()
                    .with_compare(compare.value)
                    .with_compare_mask(compare.mask)
                    .with_swap(swap.value)
                    .with_swap_mask(swap.mask);
                let size = Some(MaskedAtomicSize::$size);
                Atomic::new(WqeOpcode::ATOMIC_MASKED_CS, size, remote, values)
            }

            #[inline(always)]
            fn fetch_add(remote: RemoteSlice, add: Self, boundaries: Self) -> Atomic {
                let values = <$fetch_add>::new().with_add(add).with_field_boundary(boundaries);
                let size = Some(MaskedAtomicSize::$size);
                Atomic::new(WqeOpcode::ATOMIC_MASKED_FA, size, remote, values)
            }
        }
    };
}

atomic_word!(u32, BYTES_4, WqeMaskedCs32Seg, WqeMaskedFa32Seg);
atomic_word!(u64, BYTES_8, WqeMaskedCs64Seg, WqeMaskedFa64Seg);

impl Operation for Atomic {}
impl RemoteOperation for Atomic {}

impl Encode for Atomic {
    #[inline(always)]
    fn class(&self) -> Class {
        Class::Fetch
    }

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        WqeCtrlSeg::new().with_opcode(self.opcode).with_opmod(self.modifier)
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        1 + self.operand_segments
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment], _: u24) {
        let out = put(out, address(&self.remote));
        out[0] = self.operands[0];
        if self.operand_segments > 1 {
            out[1] = self.operands[1];
        }
    }

    #[inline(always)]
    fn is_narrow(&self) -> bool {
        self.word_bytes == 4
    }

    #[inline(always)]
    fn check(&self, len: u64) -> Result<(), PostError> {
        if len != self.word_bytes || !self.remote.address.is_multiple_of(self.word_bytes) {
            return Err(PostError::BadAtomic);
        }
        covers(&self.remote, len)
    }
}

/// Does nothing but complete.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Nop;

impl Operation for Nop {}

impl Encode for Nop {
    #[inline(always)]
    fn class(&self) -> Class {
        Class::Nop
    }

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        WqeCtrlSeg::new().with_opcode(WqeOpcode::NOP)
    }
}

/// An empty write to nowhere. It counts as a NOP, so that it leaves a fence for the next request.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KeepAlive;

impl Operation for KeepAlive {}

impl Encode for KeepAlive {
    fn class(&self) -> Class {
        Class::Nop
    }

    fn control(&self) -> WqeCtrlSeg {
        WqeCtrlSeg::new().with_opcode(WqeOpcode::RDMA_WRITE)
    }

    fn segments(&self) -> usize {
        1
    }

    fn write(&self, out: &mut [Segment], _: u24) {
        put(out, WqeRaddrSeg::new());
    }
}
