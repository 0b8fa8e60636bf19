//! The atomics of the data path. Under `--cfg mlx5_loom` they are loom's; see `tests/loom/run`.

use std::ops::Deref;
#[cfg(not(mlx5_loom))]
pub(crate) use std::{
    hint::spin_loop,
    sync::atomic::{AtomicU32, AtomicU64, fence},
    thread::yield_now,
};

#[cfg(mlx5_loom)]
pub(crate) use loom::{
    cell::UnsafeCell,
    hint::spin_loop,
    sync::atomic::{AtomicU32, AtomicU64, fence},
    thread::yield_now,
};

/// The size of a cache line.
pub(crate) const LINE: usize = 64;

/// A value that has a cache line to itself.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct Line<T>(pub(crate) T);

impl<T> Deref for Line<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// The standard cell, with the methods by which loom's sees each access.
#[cfg(not(mlx5_loom))]
#[derive(Debug)]
#[repr(transparent)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(mlx5_loom))]
impl<T> UnsafeCell<T> {
    #[inline(always)]
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Starts loading the cache line at any address, mapped or not.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// The same value, of which the compiler then knows nothing. It takes no instruction.
#[inline(always)]
pub(crate) fn opaque(mut value: u64) -> u64 {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}

/// A relaxed load of a word that no other thread is writing, unless the device is faulty. Unlike an
/// atomic load, the compiler folds it into the instruction that uses it.
#[inline(always)]
pub(crate) fn own(word: &AtomicU64) -> u64 {
    #[cfg(mlx5_loom)]
    return word.load(std::sync::atomic::Ordering::Relaxed);
    #[cfg(not(mlx5_loom))]
    // SAFETY: the word is aligned, so this is one load on both architectures.
    return unsafe { word.as_ptr().read_volatile() };
}

/// What `test` makes of an acquiring load. On x86 every load is one, and written so it is folded as
/// [`own`] is.
#[inline(always)]
pub(crate) fn acquire<R>(word: &AtomicU64, test: impl FnOnce(u64) -> R) -> R {
    use std::sync::atomic::Ordering::Acquire;

    if cfg!(any(mlx5_loom, not(target_arch = "x86_64"))) {
        return test(word.load(Acquire));
    }
    let result = test(own(word));
    std::sync::atomic::compiler_fence(Acquire);
    result
}

/// The same pointer, as one register. The compiler would else keep its parts, and add them twice.
#[inline(always)]
pub(crate) fn settled<T>(pointer: *const T) -> *const T {
    std::ptr::with_exposed_provenance(opaque(pointer.expose_provenance() as u64) as usize)
}

/// A function of this crate, for a rare call in a loop of another's. The compiler would keep the
/// address of a direct call in a register all through that loop; this one is loaded where it is used.
#[inline(always)]
pub(crate) fn afar<F: Copy>(function: &'static F) -> F {
    // SAFETY: it is a reference.
    unsafe { std::ptr::read_volatile(function) }
}

/// Whatever some register holds, for a field that will not be read. It takes no instruction.
#[inline(always)]
pub(crate) fn anything() -> u64 {
    let value;
    // SAFETY: there is no instruction, and a register always holds some value.
    unsafe {
        std::arch::asm!("/* {} */", out(reg) value, options(nomem, nostack, preserves_flags))
    };
    value
}
