//! What can go wrong on the control path.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use mlx5_prm::explain::CommandFailure;
use mlx5_prm::{CmRejectReason, CommandOpcode, CommandStatus, DeliveryStatus, HealthSyndrome};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::values::{CompletionError, OutOfBounds, PostError};

/// The result of a control-path operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device could not be opened, or an object not be created, changed or queried.
///
/// [`Error::kind`] sorts errors by what a program can do about them. The `# Errors` sections of this
/// crate name a variant, as in [`Error::Forked`], or else a kind, as in
/// [`CqTooSmall`](crate::ErrorKind::CqTooSmall).
///
/// # Device errors
///
/// Any call that asks something of firmware or the kernel can fail in these ways, which the
/// `# Errors` sections call a *device error*:
///
/// | Variant | Cause |
/// |---|---|
/// | [`Command`](Error::Command) | Firmware refused, for example because it has no more objects of that kind. |
/// | [`Undelivered`](Error::Undelivered), [`NotPermitted`](Error::NotPermitted) | The command did not reach firmware. |
/// | [`MemlockLimit`](Error::MemlockLimit) | The call needed memory that the process may not pin. |
/// | [`Io`](Error::Io) | The operating system refused something else. |
/// | [`Timeout`](Error::Timeout), [`Fatal`](Error::Fatal) | The device did not answer, or has failed. |
/// | [`Forked`](Error::Forked) | The device belongs to the parent of this process. |
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Firmware refused a command.
    #[error("{}", CommandFailure::new(*opcode, *op_mod, *status, *syndrome))]
    #[non_exhaustive]
    Command {
        /// The command.
        opcode: CommandOpcode,
        /// Its opcode modifier.
        op_mod: u16,
        /// The class of failure.
        status: CommandStatus,
        /// Firmware's own code for the check that failed.
        syndrome: u32,
    },

    /// The device rejected a command before firmware saw it.
    #[error("command {opcode} was not delivered: {status}")]
    #[non_exhaustive]
    Undelivered {
        /// The command.
        opcode: CommandOpcode,
        /// What was wrong with its mailboxes.
        status: DeliveryStatus,
    },

    /// The kernel does not pass a command on to firmware.
    #[error(
        "the kernel refuses {opcode}: DEVX allows it only as another kind of command, only on \
         another object, or not at all"
    )]
    #[non_exhaustive]
    NotPermitted {
        /// The command.
        opcode: CommandOpcode,
    },

    /// The device, or a peer, did not answer in time.
    #[error("{operation} did not finish within {after:?}")]
    #[non_exhaustive]
    Timeout {
        /// What was waited for.
        operation: String,
        /// For how long.
        after: Duration,
    },

    /// The device has failed for good. Drop everything made from it, then open it again.
    #[error("the device has failed: {0}")]
    Fatal(Fault),

    /// A child of `fork` used a handle of its parent's.
    #[error("the device was opened before `fork`, and is the parent's; open it again")]
    Forked,

    /// The device lacks a capability.
    #[error("the device does not support {feature} (capability `{capability}`)")]
    Unsupported {
        /// What was asked for.
        feature: &'static str,
        /// The capability field that denies it.
        capability: &'static str,
    },

    /// An argument was out of range or contradicted another. [`Error::kind`] and [`Error::detail`]
    /// tell more.
    #[error("{0}")]
    InvalidArgument(String),

    /// No device goes by this name.
    #[error("no device `{name}`: {advice}")]
    #[non_exhaustive]
    NoDevice {
        /// The name asked for.
        name: String,
        /// What there is instead, or what to do.
        advice: String,
    },

    /// A library of rdma-core could not be loaded, or is too old.
    #[error(
        "cannot use {library}: {reason}; install rdma-core 44 or later (Debian and Ubuntu: \
         libibverbs1, ibverbs-providers and librdmacm1; RHEL and Fedora: libibverbs and librdmacm)"
    )]
    #[non_exhaustive]
    MissingLibrary {
        /// Its file name.
        library: &'static str,
        /// What the dynamic loader said.
        reason: String,
    },

    /// The process may not open a device file.
    #[error(
        "no permission to open {path}; give this user read and write access to it (in a \
         container, pass the device in)"
    )]
    #[non_exhaustive]
    PermissionDenied {
        /// The file.
        path: String,
    },

    /// The kernel has the device, but refuses DEVX on it.
    #[error(
        "{name} does not offer DEVX; it needs Linux 5.3 or later and firmware with user contexts \
         (capability `log_max_uctx`; turn them on with `mlxconfig set UCTX_EN=1` and reboot), and \
         an adopted context must have been opened with MLX5DV_CONTEXT_FLAGS_DEVX"
    )]
    #[non_exhaustive]
    DevxDisabled {
        /// The kernel's name for the device.
        name: String,
    },

    /// Memory could not be pinned.
    #[error(
        "cannot pin {requested} more bytes: the process may lock {limit} bytes in all; raise the \
         limit (`ulimit -l unlimited`, LimitMEMLOCK=infinity in a systemd unit, --ulimit \
         memlock=-1 for a container)"
    )]
    #[non_exhaustive]
    MemlockLimit {
        /// The size of the registration that failed.
        requested: u64,
        /// `RLIMIT_MEMLOCK`.
        limit: u64,
    },

    /// A PCI function cannot be taken over through VFIO.
    #[error("cannot take over {address}: {advice}")]
    #[non_exhaustive]
    NotAssignable {
        /// Its PCI address.
        address: String,
        /// What stands in the way, and what to do.
        advice: String,
    },

    /// The port has no usable address, or no way to reach a peer's.
    #[error("{0}")]
    Address(String),

    /// A peer refused a [`Connector`](crate::cm::Connector)'s request.
    #[error("{peer} refused the request: {}", why_rejected(*reason))]
    #[non_exhaustive]
    Rejected {
        /// Whom it was sent to.
        peer: SocketAddr,
        /// `CONSUMER` if the peer's program refused, and `INVALID_SERVICE_ID` if nothing listens.
        reason: CmRejectReason,
        /// What the peer's program sent with its refusal, padded with zeros.
        private_data: Vec<u8>,
    },

    /// A request was refused. Only `?` turns a [`PostError`] into this.
    #[error(transparent)]
    Post(#[from] PostError),

    /// A request or receive failed. Only `?` turns a [`CompletionError`] into this.
    #[error(transparent)]
    Completion(#[from] CompletionError),

    /// A CQ had no room for a completion. It completes nothing more, and its queues fail.
    #[error("CQ {cq:#x} has overrun; drop it and its queues, and make it larger or poll it sooner")]
    #[non_exhaustive]
    CqOverrun {
        /// Its number.
        cq: u32,
    },

    /// A CQ has stopped for another reason, with the same consequences.
    #[error("CQ {cq:#x} has stopped, because the device could not write to it")]
    #[non_exhaustive]
    CqFatal {
        /// Its number.
        cq: u32,
    },

    /// The operating system refused.
    #[error("cannot {operation}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was tried.
        operation: String,
        /// What the system said.
        cause: io::Error,
    },
}

fn why_rejected(reason: CmRejectReason) -> String {
    match reason {
        CmRejectReason::CONSUMER => "its program does not accept it".into(),
        CmRejectReason::INVALID_SERVICE_ID => "nothing listens on that port".into(),
        CmRejectReason::INVALID_MTU => "its MTU is smaller; create the QP with that one".into(),
        CmRejectReason::STALE_CONNECTION => {
            "an earlier connection still had the number of one of the QPs; try again".into()
        }
        other => other.to_string(),
    }
}

/// How a device failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// It no longer answers on the bus, or the kernel has taken it away.
    #[error("it was removed or reset")]
    Removed,
    /// Firmware reported an error in its health buffer.
    #[error("firmware reports {syndrome}, extended syndrome {extended:#x}")]
    #[non_exhaustive]
    Health {
        /// The class of error.
        syndrome: HealthSyndrome,
        /// Firmware's own code.
        extended: u16,
    },
    /// A command never completed, so the driver cut the device off from memory.
    #[error("command {opcode} never completed")]
    #[non_exhaustive]
    CommandTimeout {
        /// The command.
        opcode: CommandOpcode,
    },
    /// It broke the rules of the command interface.
    #[error("{0}")]
    Protocol(&'static str),
}

impl From<OutOfBounds> for Error {
    fn from(error: OutOfBounds) -> Self {
        Self::invalid(error.to_string())
    }
}

impl Error {
    /// For `map_err`: says what was being tried when the system refused.
    pub(crate) fn io<E: Into<io::Error>>(operation: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { operation: operation.into(), cause: cause.into() }
    }

    /// Why `len` bytes could not be pinned. Both ways of pinning say ENOMEM at the limit, and
    /// verbs says EPERM if the limit is zero.
    pub(crate) fn pinning(len: usize, cause: io::Error) -> Self {
        match (Errno::from_io_error(&cause), getrlimit(Resource::Memlock).current) {
            (Some(Errno::NOMEM | Errno::PERM), Some(limit)) => {
                Self::MemlockLimit { requested: len as u64, limit }
            }
            _ => Self::io(format!("register {len} bytes of memory"))(cause),
        }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::InvalidArgument(message.into())
    }
}
