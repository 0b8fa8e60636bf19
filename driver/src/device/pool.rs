//! Doorbell records and doorbell registers, cut from pages that many queues share.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use mlx5_prm::u24;

use crate::device::{Dependency, Device, DmaBuffer, Holding, Uar};
use crate::values::{Result, lock};

/// Each record has a cache line to itself, as its queue may have a core to itself.
const RECORD_BYTES: usize = 64;
const RECORDS_PER_PAGE: usize = 64;
/// A card has a few thousand UAR pages for all processes, so one device handle takes few.
const MOST_EXCLUSIVE_PAGES: usize = 16;
const QUEUES_PER_SHARED_PAGE: usize = 256;

/// A device's pools. They hold their pages weakly, so a page goes with its last user.
#[derive(Debug, Default)]
pub(crate) struct Pools {
    records: Pool<DmaBuffer>,
    exclusive: Pool<Uar>,
    shared: Pool<Uar>,
}

#[derive(Debug)]
struct Pool<T>(Mutex<Vec<Weak<Page<T>>>>);

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

#[derive(Debug)]
struct Page<T> {
    resource: T,
    free: Mutex<Vec<usize>>,
}

/// One numbered share of a page.
#[derive(Debug)]
struct Share<T> {
    page: Arc<Page<T>>,
    index: usize,
}

impl<T> Drop for Share<T> {
    fn drop(&mut self) {
        lock(&self.page.free).push(self.index);
    }
}

impl<T> Pool<T> {
    /// A free share of a page that exists, the newest first; or else the number of pages.
    fn find(&self) -> Result<Share<T>, usize> {
        let mut pages = lock(&self.0);
        let found = pages.iter().rev().filter_map(Weak::upgrade).find_map(|page| {
            let index = lock(&page.free).pop()?;
            Some(Share { page, index })
        });
        found.ok_or_else(|| {
            pages.retain(|page| page.strong_count() > 0);
            pages.len()
        })
    }

    /// Adds a page of `shares` shares, and takes the first.
    fn add(&self, resource: T, shares: usize) -> Share<T> {
        let page = Arc::new(Page { resource, free: Mutex::new((1..shares).rev().collect()) });
        lock(&self.0).push(Arc::downgrade(&page));
        Share { page, index: 0 }
    }
}

/// A queue's doorbell record. It holds what its last user left: the ring that takes it resets it.
#[derive(Debug, Clone)]
pub(crate) struct Record(Arc<Share<DmaBuffer>>);

impl Record {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let pool = &device.pools().records;
        let share = pool.find().or_else(|_| {
            let page = DmaBuffer::new(device, RECORD_BYTES * RECORDS_PER_PAGE, false)?;
            Ok::<_, crate::values::Error>(pool.add(page, RECORDS_PER_PAGE))
        });
        Ok(Self(share?.into()))
    }

    pub(crate) fn page(&self) -> &DmaBuffer {
        &self.0.page.resource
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
    /// A register that no other queue writes, while there are any; after that a shared one.
    pub(crate) fn exclusive(device: &Device) -> Result<Self> {
        let pool = &device.pools().exclusive;
        let share = match pool.find() {
            Ok(share) => share,
            Err(pages) if pages >= MOST_EXCLUSIVE_PAGES => return Self::shared(device),
            Err(_) => {
                let uar = device.alloc_uar()?;
                let registers = uar.registers().len();
                pool.add(uar, registers)
            }
        };
        Ok(Self { share: share.into(), exclusive: true })
    }

    pub(crate) fn shared(device: &Device) -> Result<Self> {
        let pool = &device.pools().shared;
        let share = match pool.find() {
            Ok(share) => share,
            Err(_) => pool.add(device.alloc_uar()?, QUEUES_PER_SHARED_PAGE),
        };
        Ok(Self { share: share.into(), exclusive: false })
    }

    fn uar(&self) -> &Uar {
        &self.share.page.resource
    }

    pub(crate) fn page(&self) -> NonNull<u8> {
        self.uar().as_ptr()
    }

    /// Where the send doorbell register is in [`Register::page`].
    pub(crate) fn offset(&self) -> usize {
        let registers = self.uar().registers();
        registers[self.share.index % registers.len()]
    }

    pub(crate) fn allows_blueflame(&self) -> bool {
        self.exclusive && self.uar().is_write_combining()
    }
}

/// By a context's `uar_page`.
impl Dependency for Register {
    type Name = u24;

    fn name(&self, _: &Holding) -> u24 {
        u24::new(self.uar().page_id())
    }
}
