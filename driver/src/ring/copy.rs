//! Copies that may race with the device.

use std::arch::asm;
use std::ffi::c_void;

unsafe extern "C" {
    fn memcpy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
}

/// Copies bytes that the device, or another thread, may be writing.
///
/// This is the C library's `memcpy`, which is tuned for each CPU. It is called from assembly, so
/// the compiler cannot take it for a copy that is free of races. To the compiler it is a run of
/// relaxed one-byte atomic accesses, and a race gives a mixture of old and new bytes, nothing worse.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes, and the two must not overlap.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: a call by the C convention, which touches only the two ranges.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) memcpy, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) memcpy, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
}
