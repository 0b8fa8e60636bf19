//! How a call's outcome crosses into C: as `errno` and one of three kinds of result, never as a panic.

use std::ffi::c_int;
use std::io::ErrorKind::ConnectionAborted;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, ptr};

use mlx5::{Error, ErrorKind};
pub(crate) use rustix::io::Errno;

use crate::host;
pub(crate) use crate::host::lock;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

/// Why a call failed, as C is told it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Failure(pub(crate) Errno);

impl Failure {
    /// Sets `errno`, and gives its value.
    pub(crate) fn raise(self) -> c_int {
        // SAFETY: the location is this thread's own.
        unsafe { libc::__errno_location().write(self.0.raw_os_error()) };
        self.0.raw_os_error()
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self(errno)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self(Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

/// The driver's words go to standard error, as C has no room for them.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let errno = match (&error, error.kind()) {
            // The peer has withdrawn its request for a connection.
            (Error::Io { cause, .. }, _) if cause.kind() == ConnectionAborted => Errno::INVAL,
            (Error::Io { cause, .. }, _) => Errno::from_io_error(cause).unwrap_or(Errno::IO),
            (_, ErrorKind::Unsupported) => Errno::OPNOTSUPP,
            (_, ErrorKind::OutOfResources) => Errno::NOMEM,
            (_, ErrorKind::Busy) => Errno::BUSY,
            (_, ErrorKind::NotFound) => Errno::NODEV,
            (_, ErrorKind::PermissionDenied) => Errno::ACCESS,
            (_, ErrorKind::Unreachable) => Errno::NETUNREACH,
            (_, ErrorKind::Rejected) => Errno::CONNREFUSED,
            (_, ErrorKind::TimedOut) => Errno::TIMEDOUT,
            (_, ErrorKind::DeviceLost | ErrorKind::CqStopped) => Errno::IO,
            _ => Errno::INVAL,
        };
        refuse(errno, error)
    }
}

/// A failure whose reason is worth a line on standard error.
#[cold]
pub(crate) fn refuse(errno: Errno, why: impl fmt::Display) -> Failure {
    host::note(format_args!("{why}"));
    Failure(errno)
}

/// Fails with `EINVAL`, and says `why`, unless the condition holds.
pub(crate) fn require(holds: bool, why: impl fmt::Display) -> Result {
    if holds { Ok(()) } else { Err(refuse(Errno::INVAL, why)) }
}

/// The failure for something that the library lacks.
#[cold]
pub(crate) fn lacks(what: impl fmt::Display) -> Failure {
    refuse(Errno::OPNOTSUPP, format_args!("there is no support for {what}"))
}

/// An argument that must not be null.
pub(crate) fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or(Failure(Errno::INVAL))
}

/// Runs a step of the data path, which has no point at which a thread can be cancelled. The panic hook
/// has reported a panic by the time that it becomes `EIO`.
pub(crate) fn caught<T>(step: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or(Err(Failure(Errno::IO)))
}

/// The same for any other call.
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    host::shielded(|| caught(call))
}

/// For a call that gives 0 or a value of `errno`.
pub(crate) fn code(call: impl FnOnce() -> Result) -> c_int {
    guarded(call).map_or_else(Failure::raise, |()| 0)
}

/// For a call that gives null when it fails.
pub(crate) fn pointer<T>(call: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guarded(call).map_err(Failure::raise).unwrap_or(ptr::null_mut())
}

/// For a call that gives -1 when it fails.
pub(crate) fn negative(call: impl FnOnce() -> Result<c_int>) -> c_int {
    guarded(call).map_err(Failure::raise).unwrap_or(-1)
}
