//! The units in which WQEs are measured and stored.

// The widest store that every CPU of the architecture has.
#[cfg(target_arch = "aarch64")]
pub(super) use std::arch::aarch64::{uint64x2_t as Vector, vorrq_u64 as or};
#[cfg(target_arch = "x86_64")]
pub(super) use std::arch::x86_64::{__m128i as Vector, _mm_or_si128 as or};

use mlx5_prm::wqe::{BLOCK_BYTES, SEGMENT_BYTES};

/// The unit in which a WQE is measured.
pub(crate) type Segment = [u8; SEGMENT_BYTES];

/// The segments of a block, the unit in which a send ring is.
pub(crate) const BLOCK_SEGMENTS: usize = BLOCK_BYTES / SEGMENT_BYTES;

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
            #[derive(Clone, Copy)]
            #[repr(C, packed)]
            struct Unaligned(Vector);

            let mut at = 0;
            while at < len - 32 {
                // Volatile, or the compiler would turn the loop into a call.
                for half in [at, at + 16] {
                    let piece = from.add(half).cast::<Unaligned>().read();
                    to.add(half).cast::<Unaligned>().write_volatile(piece);
                }
                at += 32;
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
