//! Device memory that requests and peers can name.

use mlx5_prm::Mkc;

use super::IndirectRegion;
use super::key::base_context;
use crate::device::{DeviceMemory, Pd, RegionKeys};
use crate::values::{Access, Error, LocalSlice, OutOfBounds, RemoteSlice, Result, check_range};

/// A registered part of some [`DeviceMemory`], which it keeps alive.
///
/// Its slices serve wherever those of a [`Region`](crate::Region) do. Dropping it ends all access
/// through them.
#[derive(Debug)]
pub struct DeviceRegion {
    /// The card gives such a key the address 0, which comes back with its number. So local slices
    /// go through this second key, at a fresh address.
    local: IndirectRegion,
    remote: RemoteSlice,
    _key: RegionKeys,
}

impl DeviceMemory {
    /// Lets the queues of `pd`, and with remote rights their peers, reach `len` bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// If there are no such bytes, if `pd` is of another device, if `access` has relaxed ordering or
    /// a right that the device lacks, or if the device refuses.
    pub fn register(&self, pd: &Pd, offset: u64, len: u64, access: Access) -> Result<DeviceRegion> {
        check_range(offset, len, self.len())?;
        if len == 0 {
            return Err(Error::at_least("the length of a region", 1));
        }
        if access.contains(Access::RELAXED_ORDERING) {
            return Err(Error::invalid("device memory has no relaxed ordering"));
        }
        if access.contains(Access::REMOTE_ATOMIC) && !offset.is_multiple_of(size_of::<u64>() as u64)
        {
            let why =
                format!("a region for atomics starts at a multiple of 8, and not at {offset}");
            return Err(Error::invalid(why));
        }
        let access = access.completed();
        access.check(pd.device().caps())?;
        let context = access.grant(base_context(pd, Mkc::new())).with_len(len);
        let (key, held) = pd.register_on_card(self, offset, &context)?;
        let whole = LocalSlice { address: 0, len, key };
        let local = IndirectRegion::new(pd, &[whole], access - Access::REMOTE)?;
        Ok(DeviceRegion { local, remote: RemoteSlice::new(0, len, key), _key: held })
    }
}

impl DeviceRegion {
    /// All of it, for requests.
    pub fn local(&self) -> LocalSlice {
        self.local.local()
    }

    /// `len` bytes from `offset` on, for requests.
    ///
    /// # Errors
    ///
    /// If they do not all lie in the region.
    pub fn slice(&self, offset: u64, len: u64) -> Result<LocalSlice, OutOfBounds> {
        self.local.slice(offset, len)
    }

    /// All of it, for a peer's requests. Its address is 0, as in verbs.
    pub fn remote(&self) -> RemoteSlice {
        self.remote
    }
}

impl AsRef<LocalSlice> for DeviceRegion {
    fn as_ref(&self) -> &LocalSlice {
        self.local.as_ref()
    }
}
