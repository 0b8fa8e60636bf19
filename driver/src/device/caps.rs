//! Reading capability pages.

use mlx5_prm::zerocopy::{FromZeros, IntoBytes};
use mlx5_prm::{CapType, HcaCapUnion, QueryHcaCapIn};

use super::Device;
use crate::backend::{Backend, typed};
use crate::values::{Capabilities, CapabilitySet, Error, Result};

pub(super) fn query(backend: &dyn Backend) -> Result<Capabilities> {
    let general = *page(backend, CapType::GENERAL, CapabilitySet::Current)?.cmd_hca_cap();
    let optional = |present: bool, which| {
        match present.then(|| page(backend, which, CapabilitySet::Current)) {
            // Firmware may announce a page and yet keep it from a user context.
            None | Some(Err(Error::Command { .. })) => Ok(HcaCapUnion::new_zeroed()),
            Some(result) => result,
        }
    };
    Ok(Capabilities {
        general,
        general_2: *optional(general.hca_cap_2(), CapType::GENERAL_2)?.cmd_hca_cap_2(),
        atomic: *optional(general.atomic(), CapType::ATOMIC)?.atomic_caps(),
        roce: *optional(general.roce(), CapType::ROCE)?.roce_cap(),
        adv_rdma: *optional(general.adv_rdma(), CapType::ADV_RDMA)?.adv_rdma_cap(),
    })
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
