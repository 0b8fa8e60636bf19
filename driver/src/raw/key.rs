//! Memory keys at addresses of the caller's, and windows.

use std::os::fd::AsFd;
use std::ptr::NonNull;

use mlx5_prm::{Mkc, Mkey};

use super::Object;
use crate::backend::{Memory, Span, check_len};
use crate::device::{Pd, RegionKeys};
use crate::queue::memory::{base_context, check_placement, window_key};
use crate::values::{Access, Result};

/// One key for both local requests and peers, at an address that the caller chooses, as a verbs
/// region has. Dropping it ends all access.
///
/// ```
/// use std::ptr::NonNull;
/// use mlx5::{Access, Device, Pd, raw};
///
/// let pd = Pd::new(&Device::open("sim")?)?;
/// let start = NonNull::from(b"hello").cast::<u8>();
/// let address = start.addr().get() as u64;
/// // SAFETY: the device only reads the bytes, and the domain has no other key.
/// let key = unsafe { raw::Key::new(&pd, start, 5, address, Access::REMOTE_READ) }?;
/// println!("peers read them at {address:#x} with the key {:#x}", key.value());
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
pub struct Key {
    value: u32,
    /// What it was made from, unless that is a dma-buf.
    origin: Option<(Pd, Span, Mkc)>,
    _keys: RegionKeys,
}

impl Key {
    /// Registers `len` bytes at `start`, which requests then know as `address`.
    ///
    /// The bytes need not stay mapped. A card keeps the pages that were there, and on the model an
    /// access to a page that has gone fails.
    ///
    /// # Errors
    ///
    /// If `address` and `start` lie differently in their pages, if the device lacks a right, or if
    /// the bytes are not mapped for it, which is an [`Error::Io`](crate::Error::Io) with `EFAULT`.
    ///
    /// # Safety
    ///
    /// No access through the key may race with a Rust reference to what is mapped at `start` at the
    /// time. Unless the range lies below 2^60, the domain must have none of this crate's regions.
    pub unsafe fn new(
        pd: &Pd,
        start: NonNull<u8>,
        len: usize,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: the span goes only to the back end, and the caller answers for races.
        let span = unsafe { Span::unowned(start, len) }?;
        Self::register(pd, Memory::Host(&span), address, access)
    }

    /// As [`Key::new`], for part of a [dma-buf](crate::ExternalRegion::from_dma_buf).
    ///
    /// # Errors
    ///
    /// As for [`Key::new`], with `offset` in place of `start`.
    ///
    /// # Safety
    ///
    /// As for [`Key::new`].
    pub unsafe fn of_dma_buf(
        pd: &Pd,
        fd: impl AsFd,
        offset: u64,
        len: usize,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        Self::register(pd, Memory::DmaBuf { fd: fd.as_fd(), offset, len }, address, access)
    }

    fn register(pd: &Pd, memory: Memory<'_>, address: u64, access: Access) -> Result<Self> {
        access.check(pd.device().caps())?;
        check_len(memory.len())?;
        check_placement(memory, address)?;
        let context = access.completed().grant(base_context(pd, Mkc::new()));
        let relaxed = context.relaxed_ordering_write() || access.contains(Access::RELAXED_ORDERING);
        let context = (context.with_relaxed_ordering_write(relaxed))
            .with_start_addr(address)
            .with_len(memory.len() as u64);
        Self::create(pd, memory, context)
    }

    fn create(pd: &Pd, memory: Memory<'_>, context: Mkc) -> Result<Self> {
        let (values, keys) = pd.register(memory, &[context])?;
        let origin = match memory {
            Memory::Host(span) => Some((pd.clone(), span.clone(), context)),
            Memory::DmaBuf { .. } => None,
        };
        Ok(Self { value: values[0], origin, _keys: keys })
    }

    /// Ends `old`, and takes its value if it can, so that peers need not learn a new one. It can if
    /// firmware gives out next the number that it got back last, as the model does, and no kernel
    /// chooses the tag. Otherwise this keeps its own value.
    pub fn succeed(&mut self, old: Self) {
        let wanted = Mkey::new().with_key(old.value);
        drop(old);
        if let Some((pd, span, context)) = &self.origin
            && let Ok(heir) =
                Self::create(pd, Memory::Host(span), context.with_mkey_7_0(wanted.tag()))
            && heir.value == wanted.key()
        {
            *self = heir;
        }
    }

    /// What requests name it by.
    pub fn value(&self) -> u32 {
        self.value
    }
}

/// Creates a closed window for [`bind`](super::bind) or [`map`](super::map), and gives its key. With
/// `peer_may_close`, a send with invalidate can close it, as is usual for type 2.
///
/// # Errors
///
/// If the device lacks [`Feature::KeyRequests`](crate::Feature::KeyRequests), or refuses.
pub fn window(pd: &Pd, peer_may_close: bool) -> Result<(Object, u32)> {
    window_key(pd, peer_may_close).map(|(key, object)| (Object(object), key))
}
