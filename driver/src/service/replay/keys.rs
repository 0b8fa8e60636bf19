//! What a failed connection's keys and addresses become on another.

use std::collections::HashMap;
use std::marker::PhantomData;

use crate::values::{LocalSlice, RemoteSlice};

/// For each region that requests may name, the same memory as the other connection reaches it.
///
/// When both connections are on one device, map each region to itself. A request that names
/// anything else is not reissued; see [`Fate::Unmapped`](super::Fate::Unmapped). The map borrows
/// the new regions, so that no request is planned for one that is gone.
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
///
/// ```compile_fail,E0505
/// fn outlive(region: mlx5::Region, twin: mlx5::Region) {
///     let mut keys = mlx5::replay::KeyMap::new();
///     keys.local(region.local(), &twin);
///     drop(twin);
///     println!("{keys:?}");
/// }
/// ```
#[derive(Debug, Clone, Default)]
pub struct KeyMap<'a> {
    /// By old key. Keys come back, so one may have had several regions.
    local: HashMap<u32, Vec<(LocalSlice, LocalSlice)>>,
    remote: HashMap<u32, Vec<(RemoteSlice, RemoteSlice)>>,
    regions: PhantomData<&'a LocalSlice>,
}

impl<'a> KeyMap<'a> {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes of `old` are now those from the start of `new`, a region of any kind.
    pub fn local(&mut self, old: LocalSlice, new: &'a impl AsRef<LocalSlice>) -> &mut Self {
        self.local.entry(old.key).or_default().push((old, *new.as_ref()));
        self
    }

    /// The peer's bytes of `old` are now those from the start of `new`.
    pub fn remote(&mut self, old: RemoteSlice, new: RemoteSlice) -> &mut Self {
        // What was strictly ordered stays so, even if only the new region has relaxed ordering.
        self.remote.entry(old.strict_key).or_default().push((old, new.strict()));
        if old.key != old.strict_key {
            self.remote.entry(old.key).or_default().push((old, new));
        }
        self
    }

    pub(super) fn find_local(&self, slice: LocalSlice) -> Option<LocalSlice> {
        self.local.get(&slice.key)?.iter().find_map(|(old, new)| {
            let offset = slice.address.checked_sub(old.address)?;
            old.slice(offset, slice.len).and(new.slice(offset, slice.len)).ok()
        })
    }

    pub(super) fn find_remote(&self, slice: RemoteSlice) -> Option<RemoteSlice> {
        // The peer checks no key for an empty transfer.
        if slice.is_empty() {
            return Some(slice);
        }
        self.remote.get(&slice.key)?.iter().find_map(|(old, new)| {
            let offset = slice.address.checked_sub(old.address)?;
            old.slice(offset, slice.len).and(new.slice(offset, slice.len)).ok()
        })
    }
}
