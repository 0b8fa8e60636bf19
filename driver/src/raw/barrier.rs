//! Memory barriers between the CPU and the device, and copies that may race with it.
//!
//! On aarch64 they are those of rdma-core's `udma_barrier.h`; `tests/aarch64/run` checks that.

use std::arch::asm;

#[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")))]
compile_error!("mlx5 has memory barriers for x86-64 and little-endian aarch64 only");

macro_rules! barrier {
    (x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        // SAFETY: a barrier changes no register and no memory.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!($x86_64, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!($aarch64, options(nostack, preserves_flags));
        }
    };
}

/// Orders the stores of a WQE before the store of the doorbell record, which the device reads first.
#[inline(always)]
pub(crate) fn to_device() {
    barrier!(x86_64: "", aarch64: "dmb oshst");
}

/// Orders the load of a CQE's ownership before the loads of the CQE and of the data it announces,
/// which the device wrote first; and the loads of a CQE before the store that gives it back.
#[inline(always)]
pub(crate) fn from_device() {
    barrier!(x86_64: "", aarch64: "dmb oshld");
}

/// Orders earlier stores, to memory or to a write-combining page, before later ones.
///
/// Before a doorbell it publishes the doorbell record. After one it empties this core's
/// write-combining buffer, so that the next doorbell cannot overtake it from another core.
#[inline(always)]
pub(crate) fn flush_stores() {
    barrier!(x86_64: "sfence", aarch64: "dsb st");
}

/// Copies bytes that the device, or another thread, may be writing.
///
/// To the compiler this is a run of relaxed one-byte atomic accesses, so a race gives a mixture
/// of old and new bytes and nothing worse.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes.
#[inline]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: touches only the two ranges, which the caller vouches for.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "rep movsb",
            inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "2: cmp {len}, #16",
            "b.lo 3f",
            "ldp {a}, {b}, [{from}], #16",
            "stp {a}, {b}, [{to}], #16",
            "sub {len}, {len}, #16",
            "b 2b",
            "3: cbz {len}, 4f",
            "ldrb {a:w}, [{from}], #1",
            "strb {a:w}, [{to}], #1",
            "sub {len}, {len}, #1",
            "b 3b",
            "4:",
            from = inout(reg) from => _, to = inout(reg) to => _, len = inout(reg) len => _,
            a = out(reg) _, b = out(reg) _,
            options(nostack),
        );
    }
}
