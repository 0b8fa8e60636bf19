//! Reading capability pages.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::{CapType, HcaCapUnion, QueryHcaCapIn};

use super::Device;
use crate::backend::{Backend, typed};
use crate::values::{Capabilities, CapabilitySet, Error, Result};

pub(super) fn query(backend: &dyn Backend) -> Result<Capabilities> {
    let mut failure = None;
    let caps =
        Capabilities::from_pages(|which| match page(backend, which, CapabilitySet::Current) {
            Ok(page) => Some(page),
            // Firmware may announce a page and yet keep it from a user context.
            Err(Error::Command { .. }) if which != CapType::GENERAL => None,
            Err(error) => {
                failure.get_or_insert(error);
                None
            }
        });
    failure.map_or(Ok(caps), Err)
}

fn page(backend: &dyn Backend, which: CapType, set: CapabilitySet) -> Result<HcaCapUnion> {
    let query =
        QueryHcaCapIn::new().with_cap_type(which).with_current(set == CapabilitySet::Current);
    Ok(*typed(&query, &[], |input, output| backend.general(input, output))?.1.capability())
}

impl Device {
    /// Reads the 4 KiB of any capability page, whether or not a layout describes it.
    ///
    /// # Errors
    ///
    /// [`Error::Command`] if firmware has no such page.
    pub fn capability_page(&self, which: CapType, set: CapabilitySet) -> Result<Vec<u8>> {
        Ok(page(self.backend()?, which, set)?.as_bytes().to_vec())
    }
}
