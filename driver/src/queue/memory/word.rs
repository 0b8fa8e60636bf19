//! Words of a region, read and written in place.
//!
//! Each access is one instruction, or one loop, of assembly. To the compiler it is a run of relaxed
//! one-byte atomic accesses with a fence, as a [copy](crate::ring::copy) is without one. So words of
//! any sizes and copies may race, which `std`'s atomics of different sizes may not. That a word is
//! never torn is the CPU's doing, and memory safety does not rest on it.

#![allow(unsafe_code)]

use std::arch::asm;
use std::cell::UnsafeCell;
use std::fmt;

use crate::backend::barrier;

/// An aligned integer in a [`Region`](crate::Region), which the device and other threads may be using.
///
/// It is in the CPU's byte order, as is a word that a peer changes by atomics on a card that has
/// [`atomics_in_host_order`](crate::Capabilities::atomics_in_host_order).
///
/// ```
/// use mlx5::{Access, Device, Pd, Region};
///
/// let region = Region::new(&Pd::new(&Device::open("sim")?)?, 4096, Access::REMOTE_WRITE)?;
/// let (flag, request) = (region.word::<u64>(0)?, region.words::<u32>(8, 14)?);
/// if flag.load() != 0 {
///     println!("a peer asks for key {}", request[0].load());
///     flag.store(0);
/// }
/// # Ok::<(), mlx5::Error>(())
/// ```
#[repr(transparent)]
pub struct Word<T>(UnsafeCell<T>);

// SAFETY: every access is atomic, as the module says.
unsafe impl<T: WordValue> Sync for Word<T> {}

/// What a [`Word`] can hold: `u8`, `u16`, `u32` or `u64`.
pub trait WordValue: sealed::Access {}

mod sealed {
    use super::Word;

    /// Every pattern of bits is a value, and the alignment is the size.
    pub trait Access: Copy + Eq + std::fmt::Debug {
        fn load(word: &Word<Self>) -> Self;
        fn store(word: &Word<Self>, value: Self);
        /// Gives what the word held.
        fn swap_if(word: &Word<Self>, current: Self, new: Self) -> Self;
    }
}

impl<T: WordValue> Word<T> {
    /// Reads it whole. Later reads of the region see all that had landed, or been stored, before it.
    #[inline(always)]
    pub fn load(&self) -> T {
        let value = T::load(self);
        barrier::from_device();
        value
    }

    /// Writes it whole. Whoever sees the value also sees this thread's earlier writes.
    #[inline(always)]
    pub fn store(&self, value: T) {
        barrier::to_device();
        T::store(self, value);
    }

    /// Replaces it by `new` if it is `current`, and gives what it was. It orders as a load and a store do.
    ///
    /// This is atomic among CPUs. It is not atomic with a peer's atomics, which the card carries out
    /// as a read and a write.
    ///
    /// # Errors
    ///
    /// What it is, if that is not `current`.
    #[inline(always)]
    pub fn compare_exchange(&self, current: T, new: T) -> Result<T, T> {
        barrier::to_device();
        let found = T::swap_if(self, current, new);
        barrier::from_device();
        if found == current { Ok(found) } else { Err(found) }
    }
}

impl<T: WordValue> fmt::Debug for Word<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.load().fmt(f)
    }
}

/// For x86-64: the load that clears the rest of its register, that register, the size in memory, and the
/// register of that size. For aarch64: the instructions' suffix, and the register.
macro_rules! word_value {
    ($type:ty, $load:literal $wide:literal $size:literal $exact:literal, $suffix:literal $arm:literal) => {
        impl WordValue for $type {}

        impl sealed::Access for $type {
            #[inline(always)]
            fn load(word: &Word<Self>) -> Self {
                let value: u64;
                // SAFETY: it reads only the word, which is aligned.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    asm!(
                        concat!($load, " {value:", $wide, "}, ", $size, " ptr [{at}]"),
                        value = lateout(reg) value, at = in(reg) word.0.get(), options(nostack, preserves_flags),
                    );
                    #[cfg(target_arch = "aarch64")]
                    asm!(
                        concat!("ldar", $suffix, " {value:", $arm, "}, [{at}]"),
                        value = lateout(reg) value, at = in(reg) word.0.get(), options(nostack, preserves_flags),
                    );
                }
                value as Self
            }

            #[inline(always)]
            fn store(word: &Word<Self>, value: Self) {
                let (at, value) = (word.0.get(), u64::from(value));
                // SAFETY: it writes only the word, which is aligned and in a cell.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    asm!(
                        concat!("mov ", $size, " ptr [{at}], {value:", $exact, "}"),
                        value = in(reg) value, at = in(reg) at, options(nostack, preserves_flags),
                    );
                    #[cfg(target_arch = "aarch64")]
                    asm!(
                        concat!("stlr", $suffix, " {value:", $arm, "}, [{at}]"),
                        value = in(reg) value, at = in(reg) at, options(nostack, preserves_flags),
                    );
                }
            }

            #[inline(always)]
            fn swap_if(word: &Word<Self>, current: Self, new: Self) -> Self {
                let (at, current, new) = (word.0.get(), u64::from(current), u64::from(new));
                let found: u64;
                // SAFETY: it touches only the word, which is aligned and in a cell.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    asm!(
                        concat!("lock cmpxchg ", $size, " ptr [{at}], {new:", $exact, "}"),
                        new = in(reg) new, at = in(reg) at, inout("rax") current => found, options(nostack),
                    );
                    #[cfg(target_arch = "aarch64")]
                    asm!(
                        concat!("2: ldaxr", $suffix, " {found:", $arm, "}, [{at}]"),
                        "cmp {found}, {current}",
                        "b.ne 3f",
                        concat!("stlxr", $suffix, " {lost:w}, {new:", $arm, "}, [{at}]"),
                        "cbnz {lost:w}, 2b",
                        "3:",
                        found = out(reg) found, lost = out(reg) _, current = in(reg) current,
                        new = in(reg) new, at = in(reg) at, options(nostack),
                    );
                }
                found as Self
            }
        }
    };
}

word_value!(u8, "movzx" "e" "byte" "l", "b" "w");
word_value!(u16, "movzx" "e" "word" "x", "h" "w");
word_value!(u32, "mov" "e" "dword" "e", "" "w");
word_value!(u64, "mov" "r" "qword" "r", "" "x");
