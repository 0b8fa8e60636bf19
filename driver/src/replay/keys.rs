//! What a failed connection's keys and addresses become on another.

use std::collections::HashMap;

use crate::{LocalSlice, RemoteSlice};

/// For each region that requests may name, the same memory as the other connection reaches it.
///
/// When both connections are on one device, map each region to itself. A request that names
/// anything else is not reissued; see [`Fate::Unmapped`](super::Fate::Unmapped).
///
/// ```
/// use mlx5::replay::KeyMap;
/// use mlx5::{Access, Device, Pd, Region};
///
/// let (first, second) = (Pd::new(&Device::open("sim")?)?, Pd::new(&Device::open("sim")?)?);
/// let region = Region::new(&first, 4096, Access::LOCAL_WRITE)?;
/// let twin = region.share(&second, Access::LOCAL_WRITE)?;
/// let mut keys = KeyMap::new();
/// keys.local(region.local(), &twin);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct KeyMap {
    /// By old key. Keys come back, so one may have had several regions.
    local: HashMap<u32, Vec<(LocalSlice, LocalSlice)>>,
    remote: HashMap<u32, Vec<(RemoteSlice, RemoteSlice)>>,
}

impl KeyMap {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes of `old` are now those from the start of `new`, a region that is still alive.
    pub fn local(&mut self, old: LocalSlice, new: &impl AsRef<LocalSlice>) -> &mut Self {
        self.local.entry(old.key).or_default().push((old, *new.as_ref()));
        self
    }

    /// The peer's bytes of `old` are now those from the start of `new`.
    pub fn remote(&mut self, old: RemoteSlice, new: RemoteSlice) -> &mut Self {
        self.remote.entry(old.key).or_default().push((old, new));
        if old.strict_key != old.key {
            self.remote.entry(old.strict_key).or_default().push((old, new.strict()));
        }
        self
    }

    pub(super) fn find_local(&self, key: u32, address: u64, len: u64) -> Option<LocalSlice> {
        self.local.get(&key)?.iter().find_map(|(old, new)| {
            let offset = address.checked_sub(old.address)?;
            old.slice(offset, len).and(new.slice(offset, len)).ok()
        })
    }

    pub(super) fn find_remote(&self, key: u32, address: u64, len: u64) -> Option<RemoteSlice> {
        self.remote.get(&key)?.iter().find_map(|(old, new)| {
            let offset = address.checked_sub(old.address)?;
            old.slice(offset, len).and(new.slice(offset, len)).ok()
        })
    }
}
