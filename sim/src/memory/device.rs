//! The memory on the card itself, by offset into BAR0.

use std::collections::BTreeMap;

use super::Denied;

/// Linux does not clear an allocation, so a driver that needs zeros must write them.
const LEFT_OVER: u8 = 0xa5;

/// The allocations, which never overlap.
#[derive(Default)]
pub(crate) struct DeviceMemory(BTreeMap<u64, Box<[u8]>>);

impl DeviceMemory {
    pub(crate) fn allocate(&mut self, start: u64, len: usize) {
        self.0.insert(start, vec![LEFT_OVER; len].into());
    }

    pub(crate) fn free(&mut self, start: u64) {
        self.0.remove(&start);
    }

    /// These bytes, if one allocation has them all.
    pub(crate) fn bytes(&mut self, address: u64, len: usize) -> Result<&mut [u8], Denied> {
        let found = self.0.range_mut(..=address).next_back();
        found
            .and_then(|(start, bytes)| bytes.get_mut((address - start) as usize..)?.get_mut(..len))
            .ok_or(Denied::Unmapped)
    }
}
