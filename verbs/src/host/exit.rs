//! Work that is done when the process exits, after the program's own.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::{mem, panic, ptr};

use super::process::{PerProcess, is_inside, lock, shielded};

type Work = Box<dyn FnOnce() + Send>;

static WORK: PerProcess<Mutex<Vec<Work>>> = PerProcess::new();

/// Has `work` run at this process's `exit`, before whatever was registered earlier.
pub(crate) fn at_exit(work: impl FnOnce() + Send + 'static) {
    lock(WORK.get()).push(Box::new(work));
}

#[used]
#[unsafe(link_section = ".fini_array")]
static FINALIZER: extern "C" fn() = finalize;

/// Other libraries' destructors may come after this one, and may still destroy objects. A handler
/// that is registered now runs after them all.
extern "C" fn finalize() {
    unsafe extern "C" {
        fn __cxa_atexit(run: extern "C" fn(*mut c_void), _: *mut c_void, _: *mut c_void) -> c_int;
    }
    // The work takes locks, which a handler that calls `exit` may have interrupted the holder of.
    if WORK.peek().is_some() && !is_inside() {
        // SAFETY: a preloaded library is never unloaded, so the handler stays.
        unsafe { __cxa_atexit(run, ptr::null_mut(), ptr::null_mut()) };
    }
}

extern "C" fn run(_: *mut c_void) {
    let all = mem::take(&mut *lock(WORK.get()));
    for work in all.into_iter().rev() {
        // A panic has been reported, and must not change the program's status.
        _ = shielded(|| panic::catch_unwind(panic::AssertUnwindSafe(work)));
    }
}
