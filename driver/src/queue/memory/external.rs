//! Memory that something else owns: the caller, a GPU, or another verbs program.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::AsFd;
use std::ptr::NonNull;

use super::Region;
use super::registered::{PeerAddress, Registered};
use crate::backend::{Memory, Span, devx};
use crate::device::Pd;
use crate::values::{Access, Error, LocalSlice, OutOfBounds, RemoteSlice, Result};

/// Registered memory that this crate did not allocate, and never reads or writes itself.
///
/// Requests and peers use it as they use a [`Region`], and dropping it ends their access likewise.
///
/// ```
/// use std::ptr::NonNull;
/// use mlx5::{Access, Device, ExternalRegion, Pd};
///
/// let pd = Pd::new(&Device::open("sim")?)?;
/// let mut weights = vec![0.5f32; 1 << 16];
/// let start = NonNull::new(weights.as_mut_ptr()).unwrap().cast();
/// let len = size_of_val(&*weights);
/// // SAFETY: the region owns the vector from here on, and the device only reads it.
/// let region = unsafe { ExternalRegion::from_raw_parts(&pd, start, len, Access::REMOTE_READ, weights) }?;
/// let for_a_peer = region.remote().to_bytes();
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
pub struct ExternalRegion {
    local: LocalSlice,
    remote: RemoteSlice,
    /// `None` if the registration is not ours either.
    registration: Option<Registered>,
    /// Memory of this process, and all that the device may do with it.
    host: Option<(Span, Access)>,
}

impl ExternalRegion {
    /// Registers `len` bytes at `start`, at any alignment.
    ///
    /// `owner` is dropped once the device can no longer reach the memory: normally with the
    /// last region that [shares](Self::share) it, and never if the device refuses to let go. Pass whatever frees the memory.
    ///
    /// # Errors
    ///
    /// As for [`Region::new`].
    ///
    /// # Safety
    ///
    /// - Until `owner` is dropped, the bytes must stay mapped, and writable if `access` lets the
    ///   device write.
    /// - While a request or a peer may be writing some of them, no reference may cover those; while
    ///   one may be reading them, no `&mut` may.
    pub unsafe fn from_raw_parts(
        pd: &Pd,
        start: NonNull<u8>,
        len: usize,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the program keeps the bytes mapped, and as writable as `access` needs, for as
        // long as `owner` lives.
        let memory = unsafe { Span::borrowed(start, len, owner) }?;
        Self::register(pd, Memory::Host(&memory), access, PeerAddress::Fresh)
    }

    /// Registers `len` bytes at `offset` in a dma-buf, such as GPU memory that CUDA or ROCm has
    /// exported. The descriptor may be closed afterwards.
    ///
    /// Through the kernel this needs Linux 5.12, and on-demand paging in both kernel and card.
    /// The model takes any descriptor that can be mapped, a memfd too. So does VFIO, except that
    /// Linux refuses it a dma-buf in system memory, such as udmabuf's. If such a file is
    /// shortened, requests for the part that it has lost may fail.
    ///
    /// ```
    /// use std::os::fd::OwnedFd;
    /// use mlx5::{Access, ExternalRegion, Pd};
    ///
    /// fn register_cache(pd: &Pd, exported: OwnedFd) -> mlx5::Result<ExternalRegion> {
    ///     ExternalRegion::from_dma_buf(pd, exported, 0, 8 << 30, Access::REMOTE_WRITE)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Region::new`]. A descriptor that cannot be registered, or a range that does not lie
    /// within it, gives [`Error::InvalidArgument`] or [`Error::Io`].
    pub fn from_dma_buf(
        pd: &Pd,
        fd: impl AsFd,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        Self::register(
            pd,
            Memory::DmaBuf { fd: fd.as_fd(), offset, len },
            access,
            PeerAddress::Fresh,
        )
    }

    /// Describes an `ibv_mr` of the domain that [`Device::from_verbs`](crate::Device::from_verbs)
    /// was given. Dropping the result does nothing to it.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the `ibv_mr` is not in an `ibv_pd` that this device adopted,
    /// and [`Error::Forked`] in a child of `fork`.
    ///
    /// # Safety
    ///
    /// - `region` must point to an `ibv_mr` whose device address is its `addr`, as `ibv_reg_mr`
    ///   makes them.
    /// - No request may use its slices once it is deregistered: keys and addresses are reused.
    /// - The rule on references of [`ExternalRegion::from_raw_parts`] holds.
    pub unsafe fn from_verbs(pd: &Pd, region: NonNull<c_void>) -> Result<Self> {
        let domain = pd.device().backend()?.adopted_domain();
        // SAFETY: the program that made the `ibv_mr` keeps it alive.
        let slices = domain.and_then(|domain| unsafe { devx::verbs_region(region, domain) });
        let Some((local, remote)) = slices else {
            return Err(Error::invalid("the ibv_mr is not in an ibv_pd that this device adopted"));
        };
        Ok(Self { local, remote, registration: None, host: None })
    }

    /// Registers the same memory again, on another device or with fewer rights. If peers know this
    /// region by a virtual or chosen address, they know the new one by the same.
    ///
    /// # Errors
    ///
    /// As for [`Region::new`], and [`Error::InvalidArgument`] if `access` has a right that this
    /// region lacks. A dma-buf or an `ibv_mr` gives that error too, because the region keeps no
    /// descriptor or pointer: register it again.
    pub fn share(&self, pd: &Pd, access: Access) -> Result<Self> {
        let (Some((memory, most)), Some(keys)) = (&self.host, &self.registration) else {
            let why =
                "a dma-buf or an ibv_mr cannot be shared; register it again on the other device";
            return Err(Error::invalid(why));
        };
        // Whoever made the region answered for these rights, and for no others.
        let further = access.completed() - *most - Access::RELAXED_ORDERING;
        if !further.is_empty() {
            let why = format!("a share cannot have a right that its region lacks: {further:?}");
            return Err(Error::invalid(why));
        }
        Self::register(pd, Memory::Host(memory), access, keys.peer_address())
    }

    pub(super) fn register(
        pd: &Pd,
        memory: Memory<'_>,
        access: Access,
        address: PeerAddress,
    ) -> Result<Self> {
        let keys = Registered::new(pd, memory, access, address)?;
        let host = match memory {
            Memory::Host(span) => Some((span.clone(), access.completed())),
            Memory::DmaBuf { .. } => None,
        };
        Ok(Self { local: keys.whole, remote: keys.remote, registration: Some(keys), host })
    }

    /// The length in bytes.
    #[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> u64 {
        self.local.len
    }

    /// All of it, for requests.
    #[inline(always)]
    pub fn local(&self) -> LocalSlice {
        self.local
    }

    /// `len` bytes from `offset` on, for requests.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`] if the range does not lie within the region.
    #[inline(always)]
    pub fn slice(&self, offset: u64, len: u64) -> Result<LocalSlice, OutOfBounds> {
        self.local.slice(offset, len)
    }

    /// All of it, for a peer's requests.
    pub fn remote(&self) -> RemoteSlice {
        self.remote
    }
}

impl AsRef<LocalSlice> for ExternalRegion {
    fn as_ref(&self) -> &LocalSlice {
        &self.local
    }
}

/// A size of huge page; see [`Region::on_huge_pages`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HugePage {
    /// 2 MiB.
    Mib2 = 21,
    /// 512 MiB, which aarch64 has when its ordinary pages are 64 KiB.
    Mib512 = 29,
    /// 1 GiB.
    Gib1 = 30,
}

impl Region {
    /// As [`Region::new`], from the system's reserve of huge pages, which the device translates
    /// with fewer entries. It never falls back to ordinary pages.
    ///
    /// # Errors
    ///
    /// As for [`Region::new`], and [`Error::Io`] if the reserve has too few pages of that size.
    pub fn on_huge_pages(pd: &Pd, len: usize, page: HugePage, access: Access) -> Result<Self> {
        Self::over(pd, Span::huge(len, page as u8)?, access, PeerAddress::Fresh)
    }
}
