//! An open device as one `ibv_context` sees it, and its asynchronous events.

mod attributes;
mod events;
mod waiting;

use std::env;
use std::ffi::{c_char, c_int};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use mlx5::Device;

pub(crate) use self::attributes::{Limits, PORT, check_port, gid_table_len};
pub(crate) use self::events::{Listener, Router, Subject};
use self::waiting::Mailbox;
pub(crate) use self::waiting::{Unacknowledged, wait_readable};
use crate::abi::{ibv_context, ibv_device, verbs_context};
use crate::boundary::{Result, require};
use crate::host::Card;
use crate::registry::{Object, Public};

pub(crate) struct Context {
    public: Public<verbs_context>,
    pub(crate) device: Device,
    pub(crate) card: &'static Card,
    pub(crate) limits: Limits,
    /// Whether the program has promised, as it would to libmlx5, to use one thread.
    pub(crate) single_threaded: bool,
    pub(crate) events: Arc<Mailbox>,
    router: Arc<Router>,
    /// The file of its `cmd_fd`, which it shares with the contexts that were imported from it.
    pub(crate) identity: FileIdentity,
    _command_file: OwnedFd,
}

impl Context {
    /// `table` has the library's functions.
    pub(crate) fn new(
        (listed, card): (*mut ibv_device, &'static Card),
        command_file: OwnedFd,
        mut table: verbs_context,
    ) -> Result<Self> {
        let (device, events) = (card.open()?, Arc::new(Mailbox::new()?));
        let router = Router::of(&device)?;
        router.join(&events);
        table.sz = size_of::<verbs_context>();
        table.context = ibv_context {
            device: listed,
            cmd_fd: command_file.as_raw_fd(),
            async_fd: events.descriptor(),
            num_comp_vectors: device.completion_vectors() as c_int,
            abi_compat: usize::MAX,
            ..table.context
        };
        let single_threaded = env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1");
        let (public, limits) = (Public::new(table), Limits::of(device.caps()));
        Ok(Self {
            public,
            device,
            card,
            limits,
            single_threaded,
            events,
            router,
            identity: identity_of(command_file.as_fd())?,
            _command_file: command_file,
        })
    }

    /// Has the events of a queue delivered here, under the address that the program knows it by.
    pub(crate) fn listen<C>(
        &self,
        subject: Subject,
        element: *mut C,
        unacknowledged: &Arc<Unacknowledged>,
    ) {
        let (mailbox, unacknowledged) = (self.events.clone(), unacknowledged.clone());
        let element = element.expose_provenance();
        self.router.listen(subject, Listener { mailbox, element, unacknowledged });
    }

    /// Undoes [`Context::listen`], and drops the queue's events that the program has not taken.
    pub(crate) fn ignore(&self, subject: Subject) {
        self.router.ignore(subject);
    }

    /// Refuses an object of another context.
    pub(crate) fn check_owns(&self, other: &Self, kind: &str) -> Result {
        require(std::ptr::eq(self, other), format_args!("the {kind} belongs to another context"))
    }
}

impl Object for Context {
    type C = ibv_context;
    const KIND: &'static str = "context";

    fn public(&self) -> *mut ibv_context {
        self.public.get().wrapping_byte_add(std::mem::offset_of!(verbs_context, context)).cast()
    }

    /// The device is the parent's, so the child opens it for itself.
    fn heir(&self) -> Result<Arc<Self>> {
        // SAFETY: nothing writes the table once the context is open.
        let table = unsafe { *self.public.get() };
        Self::new((table.context.device, self.card), command_file()?, table).map(Arc::new)
    }

    fn retire(&self, _: bool) {
        self.router.leave(&self.events);
    }
}

/// As much of `text` as fits, with a zero after it.
pub(crate) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut out = [0; N];
    out[..N - 1].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
    out
}

/// A file for a new context's `cmd_fd`. It takes no commands.
pub(crate) fn command_file() -> Result<OwnedFd> {
    Ok(rustix::fs::memfd_create("mlx5-verbs", rustix::fs::MemfdFlags::CLOEXEC)?)
}

/// A file's device and inode.
pub(crate) type FileIdentity = (u64, u64);

pub(crate) fn identity_of(file: BorrowedFd<'_>) -> Result<FileIdentity> {
    Ok(rustix::fs::fstat(file).map(|status| (status.st_dev, status.st_ino))?)
}
