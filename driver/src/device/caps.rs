//! Capability pages.

use mlx5_prm::zerocopy::{FromZeros, IntoBytes};
use mlx5_prm::{
    AdvRdmaCap, AtomicCaps, CapType, CmdHcaCap, CmdHcaCap2, HcaCapUnion, QueryHcaCapIn, RoceCap,
};

use super::{Device, typed};
use crate::backend::Backend;
use crate::{Error, Result};

/// Which of a page's two sets of values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CapabilitySet {
    /// Those in force.
    Current,
    /// The most that the driver which starts the function could ask for.
    Maximum,
}

/// The current values of the pages that the driver consults.
///
/// A page that the device lacks reads as zeros, which denies all that it could grant.
///
/// ```
/// let device = mlx5::Device::open("sim:cx8")?;
/// let deepest_queue = device.caps().general().log_max_qp_sz().count();
/// assert!(deepest_queue >= 1024);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Capabilities {
    general: CmdHcaCap,
    general_2: CmdHcaCap2,
    atomic: AtomicCaps,
    roce: RoceCap,
    adv_rdma: AdvRdmaCap,
}

impl Capabilities {
    pub(super) fn query(backend: &dyn Backend) -> Result<Self> {
        let general = *page(backend, CapType::GENERAL, CapabilitySet::Current)?.cmd_hca_cap();
        let optional = |present: bool, which| {
            match present.then(|| page(backend, which, CapabilitySet::Current)) {
                // Firmware may announce a page and yet keep it from a user context.
                None | Some(Err(Error::Command { .. })) => Ok(HcaCapUnion::new_zeroed()),
                Some(result) => result,
            }
        };
        Ok(Self {
            general,
            general_2: *optional(general.hca_cap_2(), CapType::GENERAL_2)?.cmd_hca_cap_2(),
            atomic: *optional(general.atomic(), CapType::ATOMIC)?.atomic_caps(),
            roce: *optional(general.roce(), CapType::ROCE)?.roce_cap(),
            adv_rdma: *optional(general.adv_rdma(), CapType::ADV_RDMA)?.adv_rdma_cap(),
        })
    }

    /// The general page.
    pub fn general(&self) -> &CmdHcaCap {
        &self.general
    }

    /// The second general page.
    pub fn general_2(&self) -> &CmdHcaCap2 {
        &self.general_2
    }

    /// Atomic operations.
    pub fn atomic(&self) -> &AtomicCaps {
        &self.atomic
    }

    /// Whether this device leaves the results of its atomics in the host's byte order. If not, they
    /// are big-endian. The word that an atomic works on is in its own host's order either way.
    pub fn atomics_in_host_order(&self) -> bool {
        self.atomic.atomic_req_8b_endianness_mode().value() == 1
    }

    /// RoCE.
    pub fn roce(&self) -> &RoceCap {
        &self.roce
    }

    /// Advanced RDMA, which has message-based receive.
    pub fn adv_rdma(&self) -> &AdvRdmaCap {
        &self.adv_rdma
    }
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
