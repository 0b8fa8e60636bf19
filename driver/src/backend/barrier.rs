//! Memory barriers between the CPU and the device.
//!
//! On aarch64 they are those of rdma-core's `udma_barrier.h`; `tests/aarch64/run` checks that.

#![allow(unsafe_code)]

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

/// Asks for earlier stores to a write-combining page to go out now, and orders nothing. x86 sends
/// a full buffer on by itself. UCX has the same after a BlueFlame copy on a single thread.
#[inline(always)]
pub(crate) fn gather_stores() {
    // This hint is `dgh`, which older CPUs ignore and older assemblers do not know.
    barrier!(x86_64: "", aarch64: "hint #6");
}
