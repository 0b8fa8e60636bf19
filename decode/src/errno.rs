//! Linux's error numbers that a failed command can give, whatever system reads the log.

pub(crate) const TIMED_OUT: u64 = 110;
/// The kernel's way to say that the firmware refused a DEVX command.
pub(crate) const REMOTE_IO: u64 = 121;

/// The number, the constant, and the words of `strerror`.
pub(crate) const ERRNOS: &[(u64, &str, &str)] = &[
    (1, "EPERM", "operation not permitted"),
    (2, "ENOENT", "no such file or directory"),
    (4, "EINTR", "interrupted system call"),
    (5, "EIO", "input/output error"),
    (6, "ENXIO", "no such device or address"),
    (7, "E2BIG", "argument list too long"),
    (9, "EBADF", "bad file descriptor"),
    (11, "EAGAIN", "resource temporarily unavailable"),
    (12, "ENOMEM", "cannot allocate memory"),
    (13, "EACCES", "permission denied"),
    (14, "EFAULT", "bad address"),
    (16, "EBUSY", "device or resource busy"),
    (17, "EEXIST", "file exists"),
    (19, "ENODEV", "no such device"),
    (22, "EINVAL", "invalid argument"),
    (24, "EMFILE", "too many open files"),
    (28, "ENOSPC", "no space left on device"),
    (38, "ENOSYS", "function not implemented"),
    (67, "ENOLINK", "link has been severed"),
    (75, "EOVERFLOW", "value too large for defined data type"),
    (93, "EPROTONOSUPPORT", "protocol not supported"),
    (95, "EOPNOTSUPP", "operation not supported"),
    (TIMED_OUT, "ETIMEDOUT", "connection timed out"),
    (REMOTE_IO, "EREMOTEIO", "remote i/o error"),
    (125, "ECANCELED", "operation canceled"),
];

pub(crate) fn constant(errno: u64) -> Option<&'static str> {
    ERRNOS.iter().find(|(number, ..)| *number == errno).map(|(_, constant, _)| *constant)
}
