//! The functions of the C library that the library takes over, so that a program finds us where it
//! looks for rdma-core. Each passes on whatever is not about RDMA.
//!
//! They run in every process under `mlx5 run`, also in signal handlers and before `main`. So for a
//! call that they pass on they take no lock and allocate nothing.

mod files;
mod loader;

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// The definition of a function that ours hides.
struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends in a zero byte.
    const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!() };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Null if the C library lacks it.
    fn get(&self) -> *mut c_void {
        let mut address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            // SAFETY: the name is a C string.
            address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
            self.address.store(address, Ordering::Relaxed);
        }
        address
    }
}
