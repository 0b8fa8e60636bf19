//! The keys of a region, whoever owns its memory.

use mlx5_prm::Mkc;

use super::key::{base_context, fresh_address};
use crate::backend::{Memory, check_len};
use crate::device::{Pd, RegionKeys};
use crate::values::{Access, LocalSlice, RemoteSlice, Result};

/// Memory that the device reaches at addresses of its own. Dropping this ends all access.
#[derive(Debug)]
pub(super) struct Registered {
    pub(super) whole: LocalSlice,
    /// The key without relaxed ordering, if there can be one; else that of `whole`.
    strict_key: u32,
    _keys: RegionKeys,
}

impl Registered {
    pub(super) fn new(pd: &Pd, memory: Memory<'_>, access: Access) -> Result<Self> {
        let (access, len) = (access.completed(), memory.len() as u64);
        access.check(pd.device().caps())?;
        check_len(memory.len())?;
        let address = fresh_address(memory.page(), memory.position(), len)?;
        let context =
            || access.grant(base_context(pd, Mkc::new())).with_start_addr(address).with_len(len);

        let mut contexts = vec![context()];
        if access.contains(Access::RELAXED_ORDERING) && !contexts[0].relaxed_ordering_write() {
            contexts.push(context().with_relaxed_ordering_write(true));
        }
        let (values, keys) = pd.register(memory, &contexts)?;
        let whole = LocalSlice { address, len, key: values[values.len() - 1] };
        Ok(Self { whole, strict_key: values[0], _keys: keys })
    }

    pub(super) fn remote(&self) -> RemoteSlice {
        let LocalSlice { address, len, key } = self.whole;
        RemoteSlice { address, len, key, strict_key: self.strict_key }
    }
}
