//! Counting instructions by single-stepping, which is exact and needs no performance counters.

#![allow(unsafe_code)]

/// What a piece of code executed.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Counts {
    pub(crate) instructions: u64,
    pub(crate) sfence: u64,
    pub(crate) lfence: u64,
    /// `mfence`, and instructions with a lock prefix.
    pub(crate) locked: u64,
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, next| Self {
            instructions: sum.instructions + next.instructions,
            sfence: sum.sfence + next.sfence,
            lfence: sum.lfence + next.lfence,
            locked: sum.locked + next.locked,
        })
    }
}

/// The cost of an empty call is left out.
///
/// # Panics
///
/// If `code` makes a system call.
pub(crate) fn count(code: &mut dyn FnMut()) -> Counts {
    let (counts, system_calls) = trace(code);
    assert_eq!(system_calls, 0, "the data path has made a system call");
    counts
}

/// Those of this thread.
pub(crate) fn count_system_calls(code: &mut dyn FnMut()) -> u64 {
    trace(code).1
}

#[cfg(not(target_arch = "x86_64"))]
fn trace(_: &mut dyn FnMut()) -> (Counts, u64) {
    panic!("counting instructions needs x86-64")
}

/// Runs `code` with the trap flag set, and also gives its system calls.
#[cfg(target_arch = "x86_64")]
fn trace(code: &mut dyn FnMut()) -> (Counts, u64) {
    use std::arch::asm;
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    static SEEN: [AtomicU64; 5] = [const { AtomicU64::new(0) }; 5];

    extern "C" fn on_step(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
        // SAFETY: the kernel passes the interrupted context. Each byte is read only if those before
        // it show that the instruction is that long.
        let (first, second, fence) = unsafe {
            let next = (*context).uc_mcontext.gregs[libc::REG_RIP as usize] as *const u8;
            let second = if *next == 0x0f { *next.add(1) } else { 0 };
            (*next, second, if second == 0xae { *next.add(2) } else { 0 })
        };
        let is_locked = fence == 0xf0 || first == 0xf0;
        let kinds = [true, fence == 0xf8, fence == 0xe8, is_locked, second == 0x05];
        SEEN.iter().zip(kinds).for_each(|(seen, is)| _ = seen.fetch_add(is.into(), Relaxed));
    }

    #[inline(never)]
    fn stepped(code: &mut dyn FnMut()) -> [u64; 5] {
        // SAFETY: the handler is installed, and the stack is left as it was.
        unsafe { asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq") };
        code();
        // SAFETY: as above.
        unsafe { asm!("pushfq", "and qword ptr [rsp], -0x101", "popfq") };
        SEEN.each_ref().map(|seen| seen.swap(0, Relaxed))
    }

    // SAFETY: a zeroed action is valid, and the handler touches only atomics.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_step as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        assert_eq!(libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut()), 0);
    }
    let [all, sfence, lfence, locked, system_calls] = stepped(code);
    let [empty, ..] = stepped(std::hint::black_box(&mut || {}));
    (Counts { instructions: all - empty, sfence, lfence, locked }, system_calls)
}
