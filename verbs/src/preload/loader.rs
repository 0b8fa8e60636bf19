//! `dlopen` and `dlvsym`, for programs that load rdma-core by hand, and for the driver, which does too.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::{AtomicI64, Ordering};

use super::Next;

/// Exports a function that asks `$choose` what to do, given its first two arguments and its caller's
/// address. It then jumps there, because the loader finds search paths and scopes by that address.
macro_rules! trampoline {
    ($name:ident => $choose:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "push rdi", "push rsi", "push rdx",
                "mov rdx, [rsp + 24]",
                "call {}",
                "pop rdx", "pop rsi", "pop rdi",
                "jmp rax",
                sym $choose,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x0, x1, [sp, #-32]!", "stp x2, x30, [sp, #16]",
                "mov x2, x30",
                "bl {}",
                "mov x16, x0",
                "ldp x2, x30, [sp, #16]", "ldp x0, x1, [sp], #32",
                "br x16",
                sym $choose,
            );
        }
    };
}

trampoline!(dlopen => choose_dlopen);
trampoline!(dlvsym => choose_dlvsym);

static DLOPEN: Next = Next::new("dlopen\0");
static DLVSYM: Next = Next::new("dlvsym\0");

/// The loaded object that holds `address`.
fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: the call takes any address, and fills `found` in if it succeeds.
    unsafe { (libc::dladdr(address, found.as_mut_ptr()) != 0).then(|| found.assume_init()) }
}

fn this_library() -> Option<libc::Dl_info> {
    object_at(this_library as *const c_void)
}

fn is_ours(address: *const c_void) -> bool {
    object_at(address).zip(this_library()).is_some_and(|(it, us)| it.dli_fbase == us.dli_fbase)
}

unsafe extern "C" fn choose_dlopen(
    path: *const c_char,
    _: usize,
    caller: *const c_void,
) -> *const c_void {
    // SAFETY: `dlopen` takes null or a C string.
    let path = if path.is_null() { c"" } else { unsafe { CStr::from_ptr(path) } };
    let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if is_ours(caller) {
        open_apart as _
    } else if file.starts_with(b"libibverbs.so") || file.starts_with(b"librdmacm.so") {
        open_ours as _
    } else {
        DLOPEN.get()
    }
}

unsafe extern "C" fn open_ours(_: *const c_char, _: c_int) -> *mut c_void {
    let Some(library) = this_library() else { return ptr::null_mut() };
    // SAFETY: that is the type of `dlopen`, and the loader keeps the name of a loaded object.
    unsafe {
        let open: unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void =
            mem::transmute(DLOPEN.get());
        open(library.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }
}

/// The real libraries call each other's exports and their own, and would reach ours. So the driver
/// gets copies of them in a namespace of their own, where nothing is preloaded.
unsafe extern "C" fn open_apart(path: *const c_char, flags: c_int) -> *mut c_void {
    /// Only opening a device loads the first library, and that takes a lock.
    static NAMESPACE: AtomicI64 = AtomicI64::new(libc::LM_ID_NEWLM);

    let mut namespace = NAMESPACE.load(Ordering::Relaxed);
    // SAFETY: the arguments are those of `dlopen`, and the request writes one `Lmid_t`.
    unsafe {
        let handle = libc::dlmopen(namespace, path, flags);
        if !handle.is_null() {
            libc::dlinfo(handle, libc::RTLD_DI_LMID, (&raw mut namespace).cast());
            NAMESPACE.store(namespace, Ordering::Relaxed);
        }
        handle
    }
}

/// Our exports have no versions, so they answer to all.
unsafe extern "C" fn choose_dlvsym(
    handle: *mut c_void,
    name: *const c_char,
    _: *const c_void,
) -> *const c_void {
    // SAFETY: `dlvsym` takes a C string, and a handle that `dlsym` takes too.
    unsafe {
        let prefixes = [&b"ibv_"[..], b"_ibv_", b"rdma_"];
        let is_rdma = prefixes.iter().any(|it| CStr::from_ptr(name).to_bytes().starts_with(it));
        if is_rdma && is_ours(libc::dlsym(handle, name)) { libc::dlsym as _ } else { DLVSYM.get() }
    }
}
