//! Copying between local regions, by the card's DMA engine.

use mlx5_prm::MmoOpaque;

use super::Region;
use crate::device::Pd;
use crate::ring::Request;
use crate::ring::op::DmaCopy;
use crate::values::{Access, Error, Feature, LocalSlice, MAX_MESSAGE, Result, at_most};

/// Makes requests that have the card copy between regions of one protection domain.
///
/// It owns the few bytes in which the card's engine keeps its notes, so a copy that is in flight
/// when it is dropped may fail.
///
/// ```
/// use mlx5::{Copier, Qp, Region};
///
/// // The QP was made with `QpBuilder::copies`.
/// fn back_up(qp: &mut Qp, copier: &Copier, from: &Region, to: &Region) -> mlx5::Result<()> {
///     Ok(qp.post(copier.copy(from.local(), to.local())?.cookie(1).signalled())?)
/// }
/// ```
#[derive(Debug)]
pub struct Copier {
    opaque: Region,
    max_len: u64,
}

impl Copier {
    /// For the queues and regions of `pd`.
    ///
    /// # Errors
    ///
    /// If the device lacks [`Feature::DmaCopy`], or as for [`Region::new`].
    pub fn new(pd: &Pd) -> Result<Self> {
        let caps = pd.device().caps();
        caps.require(Feature::DmaCopy)?;
        // As libmlx5 reads it, an exponent of 0 sets no limit.
        let max_len = match caps.general().log_dma_mmo_max_size().count() {
            1 => MAX_MESSAGE,
            most => most.min(MAX_MESSAGE),
        };
        Ok(Self { opaque: Region::new(pd, MmoOpaque::BYTES, Access::LOCAL_WRITE)?, max_len })
    }

    /// The most bytes that one request copies.
    pub fn max_len(&self) -> u64 {
        self.max_len
    }

    /// The request that copies `from` to the start of `to`, which must not overlap it. Post it to a
    /// queue that [allows copies](crate::QpBuilder::copies); on any other it fails.
    ///
    /// Later requests may pass it, so [fence](crate::Qp::fence) one that needs the bytes.
    ///
    /// # Errors
    ///
    /// If `from` is empty, or longer than `to` or than [`Copier::max_len`].
    pub fn copy(&self, from: LocalSlice, to: LocalSlice) -> Result<Request<DmaCopy, ()>> {
        const WHAT: &str = "the length of a copy";

        if from.is_empty() {
            return Err(Error::at_least(WHAT, 1));
        }
        at_most(WHAT, from.len(), self.max_len, "log_dma_mmo_max_size")?;
        let (to, opaque) = (to.slice(0, from.len())?, self.opaque.local());
        Ok(Request::new(DmaCopy { opaque, from, to }, ()))
    }
}
