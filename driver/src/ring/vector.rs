//! The units in which WQEs are measured and stored.

// The widest store that every CPU of the architecture has.
#[cfg(target_arch = "aarch64")]
pub(super) use std::arch::aarch64::uint64x2_t as Vector;
#[cfg(target_arch = "x86_64")]
pub(super) use std::arch::x86_64::__m128i as Vector;

use mlx5_prm::wqe::{BLOCK_BYTES, SEGMENT_BYTES};
use mlx5_prm::{Bytes, WqeCtrlSeg, WqeDataSeg, WqeRaddrSeg};
use zerocopy::{Immutable, IntoBytes, transmute};

use super::sync::opaque;

/// The unit in which a WQE is measured.
pub(crate) type Segment = [u8; SEGMENT_BYTES];

/// The segments of a block, the unit in which a send ring is.
pub(crate) const BLOCK_SEGMENTS: usize = BLOCK_BYTES / SEGMENT_BYTES;

pub(super) type Block = [Vector; BLOCK_SEGMENTS];

/// Stores a block segment by segment, in order.
///
/// # Safety
///
/// `to` must be writable and aligned.
#[inline(always)]
pub(super) unsafe fn store_block(to: *mut Block, block: Block) {
    for (at, segment) in block.into_iter().enumerate() {
        // SAFETY: the segment lies within the block.
        unsafe { to.cast::<Vector>().add(at).write_volatile(segment) };
    }
}

/// A segment's layout as a vector.
#[inline(always)]
pub(super) fn vector(segment: impl IntoBytes + Immutable) -> Vector {
    let bytes: Segment = *segment.as_bytes().first_chunk().expect("it is a segment");
    transmute!(bytes)
}

#[inline(always)]
pub(super) fn xor(a: Vector, b: Vector) -> Vector {
    // SAFETY: every CPU of the architecture has the instruction.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::_mm_xor_si128(a, b);
        #[cfg(target_arch = "aarch64")]
        return std::arch::aarch64::veorq_u64(a, b);
    }
}

/// The same vector, which the compiler must have in a register here. So it cannot put off building
/// it, and keep all its parts in ordinary registers meanwhile.
#[inline(always)]
pub(super) fn settled(mut vector: Vector) -> Vector {
    // SAFETY: there is no instruction.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("/* {} */", inout(xmm_reg) vector, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("/* {:v} */", inout(vreg) vector, options(nomem, nostack, preserves_flags));
    }
    vector
}

/// Whatever some vector register holds. It takes no instruction.
#[inline(always)]
pub(super) fn any_vector() -> Vector {
    let vector;
    // SAFETY: there is no instruction, and a register always holds some value.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("/* {} */", out(xmm_reg) vector, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("/* {:v} */", out(vreg) vector, options(nomem, nostack, preserves_flags));
    }
    vector
}

/// Whether one instruction swaps the bytes of a segment's fields.
pub(super) const HAS_SHUFFLE: bool = cfg!(all(target_arch = "x86_64", target_feature = "ssse3"));

/// Builds a segment from a 64-bit and two 32-bit values. With SSSE3 one shuffle swaps all their
/// bytes, and the layout itself gives its pattern: built from the bytes' positions, it says where
/// each goes. Positions count down, so that a reserved byte takes the last, which must then be 0.
macro_rules! segment_of {
    (($wide:expr, $first:expr, $second:expr), $build:expr) => {{
        #[cfg(all(target_arch = "x86_64", target_feature = "ssse3"))]
        // SAFETY: the program is compiled for a CPU that has these instructions.
        unsafe {
            use std::arch::x86_64::*;

            let down = vector($build(0x0809_0a0b_0c0d_0e0f, 0x0405_0607, 0x0001_0203));
            let values = _mm_insert_epi32::<2>(_mm_cvtsi64_si128($wide as i64), $first as i32);
            let values = _mm_insert_epi32::<3>(values, $second as i32);
            _mm_shuffle_epi8(values, _mm_xor_si128(down, _mm_set1_epi8(0x0f)))
        }
        #[cfg(not(all(target_arch = "x86_64", target_feature = "ssse3")))]
        vector($build($wide, $first, $second))
    }};
}

/// A control segment that holds only its WQE's index.
#[inline(always)]
pub(super) fn indexed_control(index: u16) -> Vector {
    segment_of!((u64::from(index), 0u32, 0u32), |index: u64, _: u32, _: u32| {
        WqeCtrlSeg::new().with_wqe_index(index as u16)
    })
}

/// The segment that points to local bytes.
#[inline(always)]
pub(super) fn data_segment(address: u64, len: u32, key: u32) -> Vector {
    segment_of!((address, len, key), |address, len, key| {
        WqeDataSeg::new().with_addr(address).with_byte_count(Bytes::new(len)).with_lkey(key)
    })
}

/// The segment that points to a peer's bytes.
#[inline(always)]
pub(super) fn remote_segment(address: u64, key: u32) -> Vector {
    segment_of!((address, key, 0u32), |address, key, _: u32| {
        WqeRaddrSeg::new().with_raddr(address).with_rkey(key)
    })
}

/// Copies a few bytes without a call, which would cost more in saved registers than the copy does.
///
/// # Safety
///
/// `to` must be writable for the length of `from`.
#[inline(always)]
pub(super) unsafe fn copy_short(from: &[u8], to: *mut u8) {
    let (len, from) = (from.len(), from.as_ptr());
    // The first and the last piece of each size overlap as far as need be.
    macro_rules! piece {
        ($type:ty, $at:expr) => {
            to.add($at)
                .cast::<$type>()
                .write_unaligned(from.add($at).cast::<$type>().read_unaligned())
        };
    }
    // SAFETY: every piece lies within the first `len` bytes.
    unsafe {
        if len > 32 {
            piece!([Vector; 2], 0);
            let mut at = 32;
            while at < len - 32 {
                piece!([Vector; 2], at);
                // Or the compiler would unroll the loop, or turn it into a call.
                at = opaque(at as u64 + 32) as usize;
            }
            piece!([Vector; 2], len - 32);
        } else if len >= 16 {
            piece!(Vector, 0);
            piece!(Vector, len - 16);
        } else if len >= 8 {
            piece!(u64, 0);
            piece!(u64, len - 8);
        } else if len >= 4 {
            piece!(u32, 0);
            piece!(u32, len - 4);
        } else if len > 0 {
            piece!(u8, 0);
            piece!(u8, len / 2);
            piece!(u8, len - 1);
        }
    }
}
