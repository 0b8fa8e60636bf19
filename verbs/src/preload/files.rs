//! The files of devices that the kernel does not drive. `mlx5 run` has written stand-ins for them,
//! and the calls that name a path are sent there.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;
use std::{mem, ptr};

use super::Next;
use crate::host::{self, Card};

type NameOf = fn(&Card) -> &str;

/// Each folder, and the name that a device has in it.
const FOLDERS: [(&str, NameOf); 3] = [
    ("/sys/class/infiniband", |card| &card.name),
    ("/sys/class/infiniband_verbs", |card| &card.dev_name),
    ("/dev/infiniband", |card| &card.dev_name),
];

fn has_stand_in(path: &[u8]) -> bool {
    FOLDERS.iter().any(|(folder, name_of)| {
        let Some(rest @ ([] | [b'/', ..])) = path.strip_prefix(folder.as_bytes()) else {
            return false;
        };
        let mut cards = host::cards().iter();
        match rest.split(|&byte| byte == b'/').find(|part| !matches!(part, [] | [b'.'])) {
            Some(name) => cards.any(|card| !card.is_kernels() && name_of(card).as_bytes() == name),
            // With a device of the kernel's, the folder itself must be the real one.
            None => !cards.any(Card::is_kernels),
        }
    })
}

/// # Safety
///
/// `path` is null or a C string.
unsafe fn stand_in(path: *const c_char) -> Option<CString> {
    // SAFETY: as the caller promises.
    let path = unsafe { CStr::from_ptr(path.as_ref()?) }.to_bytes();
    let root = has_stand_in(path).then(|| host::setting("ROOT"))??;
    CString::new([&root.into_vec(), path].concat()).ok()
}

/// A word of an argument or a result. These calls have at most five arguments, all in registers,
/// and passing on a register that the caller did not set does no harm.
type Word = *const c_char;
/// Several of these calls are points at which a thread can be cancelled, which unwinds it.
type Call = unsafe extern "C-unwind" fn(Word, Word, Word, Word, Word) -> Word;

/// # Safety
///
/// The arguments suit `next`, and the one at `at` is its path.
unsafe fn pass_on(next: &Next, at: usize, mut arguments: [Word; 5]) -> Word {
    // SAFETY: as the caller promises.
    let replaced = unsafe { stand_in(arguments[at]) };
    if let Some(path) = &replaced {
        arguments[at] = path.as_ptr();
    }
    let [a, b, c, d, e] = arguments;
    // SAFETY: the address is null or the function that the program meant to call.
    unsafe {
        let Some(call) = mem::transmute::<*mut c_void, Option<Call>>(next.get()) else {
            // Only a program that probes for a call can get here, and those calls return an `int`.
            *libc::__errno_location() = libc::ENOSYS;
            return ptr::without_provenance(usize::MAX);
        };
        call(a, b, c, d, e)
    }
}

macro_rules! redirect {
    ($($at:literal: $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(a: Word, b: Word, c: Word, d: Word, e: Word) -> Word {
            static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
            // SAFETY: the program calls it as it would the C library's.
            unsafe { pass_on(&NEXT, $at, [a, b, c, d, e]) }
        }
    )*)*};
}

// By the place of the path among their arguments.
redirect! {
    0: open open64 __open_2 __open64_2 fopen fopen64 opendir scandir scandir64;
    0: stat stat64 lstat lstat64 access eaccess euidaccess getxattr lgetxattr;
    0: readlink __readlink_chk realpath __realpath_chk canonicalize_file_name;
    1: openat openat64 __openat_2 __openat64_2 fstatat fstatat64 statx faccessat readlinkat;
    1: __xstat __xstat64 __lxstat __lxstat64;
}
