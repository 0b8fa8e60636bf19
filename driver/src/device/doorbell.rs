//! Doorbell records and doorbell registers, cut from pages that many queues share.

use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_prm::u24;

use super::pool::{Pool, Share};
use super::{Dependency, Device, DmaBuffer, Holding, Uar};
use crate::backend::Writers;
use crate::values::{Capabilities, Feature, Result, log};

/// Each record has a cache line to itself, as its queue may have a core to itself.
const RECORD_BYTES: usize = 64;
const RECORDS_PER_PAGE: usize = 64;
const QUEUES_PER_SHARED_PAGE: usize = 256;

/// A device's pools of records and registers.
pub(super) struct Doorbells {
    records: Pool<DmaBuffer>,
    exclusive: Pool<Uar>,
    shared: Pool<Uar>,
    most_exclusive: usize,
}

impl Doorbells {
    /// Gives up to `most_exclusive` queues at a time a register of their own.
    pub(super) fn new(most_exclusive: usize) -> Self {
        let (records, exclusive, shared) = Default::default();
        Self { records, exclusive, shared, most_exclusive }
    }
}

/// A queue's doorbell record. It starts as zeros, also in the words for which the queue has no ring.
#[derive(Debug, Clone)]
pub(crate) struct Record(Arc<Share<DmaBuffer>>);

impl Record {
    #[allow(unsafe_code)]
    pub(crate) fn new(device: &Device) -> Result<Self> {
        // A child of `fork` has none of the pages.
        device.backend()?;
        let page = || DmaBuffer::new(device, RECORD_BYTES * RECORDS_PER_PAGE, false);
        let share = device.0.doorbells.records.take(|| Ok((page()?, RECORDS_PER_PAGE)))?;
        if share.reused {
            // SAFETY: the pool gives a share to one user at a time. The last one's came back only
            // when its queue was destroyed and no handle to its record was left.
            unsafe { share.resource.part(share.index * RECORD_BYTES, RECORD_BYTES).clear() };
        }
        Ok(Self(share.into()))
    }

    pub(crate) fn page(&self) -> &DmaBuffer {
        &self.0.resource
    }

    /// Where it is in [`Record::page`].
    pub(crate) fn offset(&self) -> usize {
        self.0.index * RECORD_BYTES
    }
}

/// By a context's `dbr_umem_id` and `dbr_addr`.
impl Dependency for Record {
    type Name = (u32, u64);

    fn name(&self, holding: &Holding) -> (u32, u64) {
        (self.page().name(holding), self.offset() as u64)
    }
}

/// A queue's use of a UAR page.
#[derive(Debug, Clone)]
pub(crate) struct Register {
    share: Arc<Share<Uar>>,
    exclusive: bool,
}

impl Register {
    /// A register that no other queue writes, up to the device's limit; after that a shared one.
    pub(crate) fn exclusive(device: &Device) -> Result<Self> {
        let Doorbells { exclusive: pool, most_exclusive: most, .. } = &device.0.doorbells;
        if pool.taken() >= *most {
            log!(
                info,
                "{most} QPs of {device:?} have BlueFlame already, so this one goes without; see `OpenOptions::blueflame_qps`"
            );
            return Self::shared(device);
        }
        let share = pool.take(|| {
            let uar = device.alloc_uar(Writers::One)?;
            let registers = uar.registers().len();
            Ok((uar, registers))
        });
        Ok(Self { share: share?.into(), exclusive: true })
    }

    pub(crate) fn shared(device: &Device) -> Result<Self> {
        let page = || Ok((device.alloc_uar(Writers::Many)?, QUEUES_PER_SHARED_PAGE));
        Ok(Self { share: device.0.doorbells.shared.take(page)?.into(), exclusive: false })
    }

    fn uar(&self) -> &Uar {
        &self.share.resource
    }

    pub(crate) fn page(&self) -> NonNull<u8> {
        self.uar().as_ptr()
    }

    /// Where the send doorbell register is in [`Register::page`].
    pub(crate) fn offset(&self) -> usize {
        let registers = self.uar().registers();
        registers[self.share.index % registers.len()]
    }

    /// The most bytes of a WQE that may be written to it; 0 without BlueFlame.
    pub(crate) fn blueflame_bytes(&self, caps: &Capabilities) -> usize {
        match self.exclusive && self.uar().is_write_combining() && caps.supports(Feature::BlueFlame)
        {
            true => caps.general().log_bf_reg_size().count().min(512) as usize / 2,
            false => 0,
        }
    }

    /// For [`raw`](crate::raw), whose caller keeps the register for its own objects.
    pub(crate) fn page_id(&self) -> u32 {
        self.uar().page_id()
    }
}

/// By a context's `uar_page`.
impl Dependency for Register {
    type Name = u24;

    fn name(&self, _: &Holding) -> u24 {
        u24::new(self.uar().page_id())
    }
}
