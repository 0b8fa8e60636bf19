//! The keys of a region, whoever owns its memory.

use mlx5_prm::Mkc;

use super::key::{FIRST_FRESH, base_context, fresh_address};
use crate::backend::{Memory, check_len};
use crate::device::{Pd, RegionKeys};
use crate::values::{Access, Error, LocalSlice, RemoteSlice, Result};

/// By which address peers know a region.
#[derive(Debug, Clone, Copy)]
pub(super) enum PeerAddress {
    /// That of its local slices.
    Fresh,
    Virtual,
    Chosen(u64),
}

impl PeerAddress {
    /// The address, unless it is to be fresh.
    ///
    /// No local slice may ever match a key at such an address, as that key can come back at the same
    /// one. So all of the range must lie below the fresh addresses.
    fn of(self, memory: Memory<'_>) -> Result<Option<u64>> {
        let address = match (self, memory) {
            (Self::Fresh, _) => return Ok(None),
            (Self::Chosen(address), _) => address,
            (Self::Virtual, Memory::Host(_)) => memory.position(),
            (Self::Virtual, Memory::DmaBuf { .. }) => {
                return Err(Error::invalid("a dma-buf has no virtual address; choose an address"));
            }
        };
        let len = memory.len() as u64;
        if address.saturating_add(len) > FIRST_FRESH {
            return Err(Error::invalid(format!(
                "{len} bytes at address {address:#x} do not lie below {FIRST_FRESH:#x}, where the \
                 driver's own addresses start"
            )));
        }
        check_placement(memory, address)?;
        Ok(Some(address))
    }
}

/// Refuses an address that lies elsewhere in its page than the memory does.
pub(crate) fn check_placement(memory: Memory<'_>, address: u64) -> Result<()> {
    let page = rustix::param::page_size() as u64;
    let (ours, theirs) = (memory.position() % page, address % page);
    if ours != theirs {
        return Err(Error::invalid(format!(
            "address {address:#x} is {theirs} bytes into a page of {page}, but the memory starts \
                 {ours} bytes into one"
        )));
    }
    Ok(())
}

/// Memory that the device reaches at addresses of its own. Dropping this ends all access.
#[derive(Debug)]
pub(super) struct Registered {
    pub(super) whole: LocalSlice,
    pub(super) remote: RemoteSlice,
    _keys: RegionKeys,
}

impl Registered {
    pub(super) fn new(
        pd: &Pd,
        memory: Memory<'_>,
        access: Access,
        address: PeerAddress,
    ) -> Result<Self> {
        let (access, len) = (access.completed(), memory.len() as u64);
        access.check(pd.device().caps())?;
        check_len(memory.len())?;
        let known = address.of(memory)?;
        let fresh = fresh_address(memory.page(), known.unwrap_or(memory.position()), len)?;
        let context = |rights: Access, address| {
            rights.grant(base_context(pd, Mkc::new())).with_start_addr(address).with_len(len)
        };
        let relaxed = access.contains(Access::RELAXED_ORDERING);
        // Only peers need a strict key, and a region without remote rights needs none for peers.
        let apart = known.filter(|_| access.intersects(Access::REMOTE));

        // The strict key of peers is the first, and that of local slices the last.
        let for_peers = || context(access, apart.unwrap_or(fresh));
        let mut contexts = vec![for_peers()];
        if relaxed && !contexts[0].relaxed_ordering_write() {
            contexts.push(for_peers().with_relaxed_ordering_write(true));
        }
        let usual = contexts.len() - 1;
        if apart.is_some() {
            let ordering = contexts[usual].relaxed_ordering_write();
            let local = context(access - Access::REMOTE, fresh);
            contexts.push(local.with_relaxed_ordering_write(ordering));
        }
        let (values, keys) = pd.register(memory, &contexts)?;
        let address = known.unwrap_or(fresh);
        Ok(Self {
            whole: LocalSlice { address: fresh, len, key: values[values.len() - 1] },
            remote: RemoteSlice { address, len, key: values[usual], strict_key: values[0] },
            _keys: keys,
        })
    }

    /// The address for another registration of the same memory.
    pub(super) fn peer_address(&self) -> PeerAddress {
        match self.remote.address {
            address @ ..FIRST_FRESH => PeerAddress::Chosen(address),
            FIRST_FRESH.. => PeerAddress::Fresh,
        }
    }
}
