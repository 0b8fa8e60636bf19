//! Copies that may race with the device.

use std::arch::asm;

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
