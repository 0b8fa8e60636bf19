//! Capability pages.

use mlx5_prm::{AdvRdmaCap, AtomicCaps, CmdHcaCap, CmdHcaCap2, RoceCap};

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
    pub(crate) general: CmdHcaCap,
    pub(crate) general_2: CmdHcaCap2,
    pub(crate) atomic: AtomicCaps,
    pub(crate) roce: RoceCap,
    pub(crate) adv_rdma: AdvRdmaCap,
}

impl Capabilities {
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
