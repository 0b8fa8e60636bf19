//! The options of a region, and the kinds of memory that one can be made of.

use std::os::fd::AsFd;
use std::ptr::NonNull;

use super::registered::PeerAddress;
use super::{ExternalRegion, HugePage, Region};
use crate::backend::{Memory, Span, check_len};
use crate::device::Pd;
use crate::values::{Access, Refused, Result};

/// The options of a [`Region`] or an [`ExternalRegion`]. One builder can make any number of them.
///
/// Peers know an ordinary region by an address that no other region ever has. A peer on verbs may
/// expect the buffer's virtual address instead, and one address for all the cards that have it:
///
/// ```
/// use mlx5::{Access, Device, Pd, RegionBuilder};
///
/// let (first, second) = (Pd::new(&Device::open("sim")?)?, Pd::new(&Device::open("sim")?)?);
/// let region = RegionBuilder::new(&first, Access::REMOTE).virtual_address().allocate(4096)?;
/// let twin = region.share(&second, Access::REMOTE)?;
/// assert_eq!(region.remote().address(), region.as_ptr().addr().get() as u64);
/// assert_eq!(twin.remote().address(), region.remote().address());
/// # Ok::<(), mlx5::Error>(())
/// ```
///
/// Peers then get a key of their own, which is a second registration. Local slices keep an address
/// that is never used again. A peer's key and address can both come back after a drop, as in verbs, so
/// a peer that is still using them may reach a later region of this kind.
///
/// # Errors
///
/// Each way of making a region can fail as [`Region::new`] does. It also gives
/// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if the peers' addresses would reach
/// 2^60, or if their first byte has another offset within a page of the host than the memory's has.
#[derive(Debug, Clone)]
#[must_use]
pub struct RegionBuilder {
    pd: Pd,
    access: Access,
    address: PeerAddress,
}

impl RegionBuilder {
    /// For regions with these rights.
    pub fn new(pd: &Pd, access: Access) -> Self {
        Self { pd: pd.clone(), access, address: PeerAddress::Fresh }
    }

    /// Lets peers know each region by its virtual address, as `ibv_reg_mr` does.
    pub fn virtual_address(self) -> Self {
        Self { address: PeerAddress::Virtual, ..self }
    }

    /// Lets peers know each region's first byte by `address`, as `ibv_reg_mr_iova` does. With 0,
    /// their addresses are offsets.
    pub fn address(self, address: u64) -> Self {
        Self { address: PeerAddress::Chosen(address), ..self }
    }

    /// Allocates and registers `len` zeroed bytes. They start a page, unless a
    /// [chosen address](Self::address) does not.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors).
    pub fn allocate(&self, len: usize) -> Result<Region> {
        self.on_pages(len, Span::new)
    }

    /// As [`allocate`](Self::allocate), from the reserve that [`Region::on_huge_pages`] uses.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors).
    pub fn allocate_huge(&self, len: usize, page: HugePage) -> Result<Region> {
        self.on_pages(len, |len| Span::huge(len, page as u8))
    }

    fn on_pages(&self, len: usize, map: impl FnOnce(usize) -> Result<Span>) -> Result<Region> {
        check_len(len)?;
        let lead = match self.address {
            PeerAddress::Chosen(address) => address as usize % rustix::param::page_size(),
            PeerAddress::Fresh | PeerAddress::Virtual => 0,
        };
        Region::over(&self.pd, map(lead + len)?.part(lead, len), self.access, self.address)
    }

    /// Registers the bytes of a `Vec<u8>` or a `Box<[u8]>` where they are, without copying them. They
    /// are freed with the last region that has them.
    ///
    /// ```
    /// use mlx5::{Access, Device, Pd, RegionBuilder};
    ///
    /// let pd = Pd::new(&Device::open("sim")?)?;
    /// let region = RegionBuilder::new(&pd, Access::REMOTE_READ).adopt(vec![7; 1000])?;
    /// assert_eq!(region.to_vec(998, 2)?, [7, 7]);
    /// # Ok::<(), mlx5::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors). The bytes come back in the error.
    pub fn adopt(&self, bytes: impl Into<Vec<u8>>) -> Result<Region, Refused<Vec<u8>>> {
        Region::over_vec(&self.pd, bytes.into(), self.access, self.address)
    }

    /// Maps and registers `len` bytes at `offset` in a file, such as a memfd or one in `/dev/shm`. The
    /// descriptor may be closed afterwards. It must be open for writing if the device may write.
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors), and if the file is too short or cannot be mapped.
    pub fn map_file(&self, fd: impl AsFd, offset: u64, len: usize) -> Result<ExternalRegion> {
        let writable = self.access.completed().contains(Access::LOCAL_WRITE);
        self.external(Memory::Host(&Span::of_file(fd.as_fd(), offset, len, writable)?))
    }

    /// As [`ExternalRegion::from_dma_buf`].
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors). A dma-buf has no virtual address, so for peers that know GPU
    /// memory by its pointer, give that to [`address`](Self::address).
    pub fn dma_buf(&self, fd: impl AsFd, offset: u64, len: usize) -> Result<ExternalRegion> {
        self.external(Memory::DmaBuf { fd: fd.as_fd(), offset, len })
    }

    /// As [`ExternalRegion::from_raw_parts`].
    ///
    /// # Errors
    ///
    /// [The usual ones](Self#errors).
    ///
    /// # Safety
    ///
    /// As there. With a virtual or chosen address, a peer that was never told of this region may hold
    /// its key. So a peer may be using each of its remote rights until `owner` is dropped.
    #[allow(unsafe_code)]
    pub unsafe fn raw_parts(
        &self,
        start: NonNull<u8>,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<ExternalRegion> {
        // SAFETY: the program keeps the bytes mapped, and as writable as `access` needs, for as
        // long as `owner` lives.
        self.external(Memory::Host(&unsafe { Span::borrowed(start, len, owner) }?))
    }

    fn external(&self, memory: Memory<'_>) -> Result<ExternalRegion> {
        ExternalRegion::register(&self.pd, memory, self.access, self.address)
    }
}
