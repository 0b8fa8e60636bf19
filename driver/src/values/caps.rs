//! Capability pages.

use mlx5_prm::zerocopy::{FromZeros, IntoBytes};
use mlx5_prm::{
    AdvRdmaCap, AtomicCaps, CapType, CmdHcaCap, CmdHcaCap2, DeviceMemCap, HcaCapUnion, RoceCap,
};

use super::error::{Error, Result};
use super::feature::{Denial, Feature};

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
    device_memory: DeviceMemCap,
}

impl Capabilities {
    /// The capabilities of a card that is not at hand. `page` gives each page that the card has,
    /// and is asked only for those that the general page announces.
    pub fn from_pages(mut page: impl FnMut(CapType) -> Option<HcaCapUnion>) -> Self {
        let mut page = |announced: bool, which| {
            announced.then(|| page(which)).flatten().unwrap_or_else(HcaCapUnion::new_zeroed)
        };
        let general = *page(true, CapType::GENERAL).cmd_hca_cap();
        Self {
            general,
            general_2: *page(general.hca_cap_2(), CapType::GENERAL_2).cmd_hca_cap_2(),
            atomic: *page(general.atomic(), CapType::ATOMIC).atomic_caps(),
            roce: *page(general.roce(), CapType::ROCE).roce_cap(),
            adv_rdma: *page(general.adv_rdma(), CapType::ADV_RDMA).adv_rdma_cap(),
            device_memory: *page(general.device_memory(), CapType::DEV_MEM).device_mem_cap(),
        }
    }

    /// Whether the card has all that `feature` needs.
    pub fn supports(&self, feature: Feature) -> bool {
        self.denial(feature).is_none()
    }

    /// What keeps the card from having `feature`, if anything does.
    pub fn denial(&self, feature: Feature) -> Option<Denial> {
        feature.needs().iter().find_map(|need| {
            let value = need.field.read(self.page(need.page)).unwrap_or(0);
            let (field, capability) = (need.field.name(), need.capability);
            (!(need.allows)(value)).then_some(Denial { field, value, capability })
        })
    }

    /// Checks that the card has `feature`.
    ///
    /// # Errors
    ///
    /// The [`Error::Unsupported`] that using the feature would give.
    pub fn require(&self, feature: Feature) -> Result<()> {
        self.denial(feature).map_or(Ok(()), |Denial { capability, .. }| {
            Err(Error::Unsupported { feature: feature.name_in_errors(), capability })
        })
    }

    fn page(&self, which: CapType) -> &[u8] {
        match which {
            CapType::GENERAL => self.general.as_bytes(),
            CapType::GENERAL_2 => self.general_2.as_bytes(),
            CapType::ATOMIC => self.atomic.as_bytes(),
            CapType::ROCE => self.roce.as_bytes(),
            CapType::ADV_RDMA => self.adv_rdma.as_bytes(),
            CapType::DEV_MEM => self.device_memory.as_bytes(),
            _ => &[],
        }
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

    /// Whether this device leaves the results of its 8-byte atomics in the host's byte order. If
    /// not, they are big-endian, as those of 4-byte atomics always are. The word that an atomic
    /// works on is in its own host's order either way.
    pub fn atomics_in_host_order(&self) -> bool {
        self.atomic.atomic_req_8b_endianness_mode().value() == 1
    }

    /// Memory on the card; see [`DeviceMemory`](crate::DeviceMemory).
    pub fn device_memory(&self) -> &DeviceMemCap {
        &self.device_memory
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
