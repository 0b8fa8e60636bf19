//! User memory, and the two ways to say where a queue lies: in a umem, or by a list of pages.

use std::sync::Arc;

use mlx5_prm::wqe::BLOCK_BYTES;
use mlx5_prm::{Bytes, CreateUmemIn, CreateUmemOut, DestroyUmemIn, DestroyUmemOut, Mtt, Pow2, u24};
use zerocopy::big_endian::U64;

use super::Firmware;
use super::call::{Call, LIST_TOO_SHORT};
use super::objects::{Kind, Uses};
use crate::memory::pages::Pages;
use crate::refusal::{Refusal, Result, require};

/// A context's `page_offset` counts in this fraction of a page.
const OFFSET_STEPS: u64 = 64;
/// The unit of a send queue, to which every work queue is aligned.
pub(crate) const BASIC_BLOCK: u64 = BLOCK_BYTES as u64;
/// Why the data path cannot find a queue's memory too small.
pub(crate) const SIZED: &str = "the memory was cut to the queue's size";

#[derive(Debug)]
pub(super) struct Umem {
    pub(super) pages: Pages,
    pub(super) writable: bool,
}

/// Where a command says that a queue is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place<'a> {
    Umem { id: u32, offset: u64 },
    Pages { list: &'a [U64], page_size: Pow2<Bytes<u64>, 12, 43>, page_offset: u8 },
}

/// What a queue needs of its memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) len: u64,
    pub(crate) align: usize,
    pub(crate) device_writes: bool,
}

impl Shape {
    /// A ring of entries that the device writes.
    pub(crate) fn written(entries: u64, entry_size: usize) -> Self {
        Self { len: entries * entry_size as u64, align: entry_size, device_writes: true }
    }

    /// A ring of WQEs.
    pub(crate) fn work_queue(len: u64) -> Self {
        Self { len, align: BLOCK_BYTES, device_writes: false }
    }
}

impl Firmware {
    pub(super) fn create_umem(&mut self, call: Call<'_, CreateUmemIn>) -> Result<CreateUmemOut> {
        let (umem, caps) = (call.umem(), self.caps.general());
        require(call.uid.is_user() || caps.umem_uid_0(), "a umem of uid 0 needs `umem_uid_0`")?;
        require(!umem.ats(), "`ats` is not supported")?;
        let offset = u64::from(umem.page_offset());
        require(offset < umem.page_size().get().get(), "`page_offset` is beyond the first page")?;

        let entries = umem.mtt(call.tail).ok_or(LIST_TOO_SHORT)?;
        require(entries.iter().all(Mtt::rd_en), "a page of the umem lacks `rd_en`")?;
        let bare = entries.iter().map(|entry| entry.with_rd_en(false).with_wr_en(false).ptag());
        let pages = aligned_pages(bare, umem.page_size().exponent() as u8, offset)?;
        let writable = entries.iter().all(Mtt::wr_en);

        let id = self.create(Kind::Umem, Uses::new(call.uid))?;
        self.umems.insert(id, Umem { pages, writable });
        Ok(CreateUmemOut::new().with_umem_id(u24::new(id)))
    }

    pub(super) fn destroy_umem(&mut self, call: Call<'_, DestroyUmemIn>) -> Result<DestroyUmemOut> {
        self.umems.remove(&self.objects.destroy(call.uid, Kind::Umem, call.umem_id())?);
        Ok(DestroyUmemOut::new())
    }

    /// A part of a umem, which the new object then uses.
    pub(super) fn umem_part(
        &self,
        uses: &mut Uses,
        id: u32,
        offset: u64,
        shape: Shape,
    ) -> Result<Pages> {
        uses.add(&self.objects, Kind::Umem, id)?;
        let umem = &self.umems[&id];
        require(umem.writable || !shape.device_writes, "the umem is not writable")?;
        umem.pages.slice(offset, shape.len).ok_or(Refusal::bad("the range ends beyond its umem"))
    }

    /// The memory of a queue.
    pub(crate) fn ring(&self, uses: &mut Uses, place: Place<'_>, shape: Shape) -> Result<Pages> {
        let pages = match place {
            Place::Umem { id, offset } => self.umem_part(uses, id, offset, shape)?,
            Place::Pages { list, page_size, page_offset } => {
                let (size, log_size) = (page_size.get().get(), page_size.exponent() as u8);
                let start = size / OFFSET_STEPS * u64::from(page_offset);
                let count = (start + shape.len).div_ceil(size) as usize;
                let pages = list.get(..count).ok_or(LIST_TOO_SHORT)?.iter().map(|page| page.get());
                let part = aligned_pages(pages, log_size, start)?.slice(0, shape.len);
                part.expect("that many pages were taken")
            }
        };
        require(pages.address(0).is_multiple_of(shape.align as u64), "the queue is not aligned")?;
        Ok(pages)
    }

    /// The I/O address of a doorbell record `R`, which is at `address` in `umem` if there is one.
    pub(crate) fn doorbell_record<R>(
        &self,
        uses: &mut Uses,
        umem: Option<u32>,
        address: u64,
    ) -> Result<u64> {
        let shape =
            Shape { len: size_of::<R>() as u64, align: size_of::<R>(), device_writes: false };
        let address = match umem {
            Some(id) => self.umem_part(uses, id, address, shape)?.address(0),
            None => address,
        };
        require(address.is_multiple_of(shape.align as u64), "`dbr_addr` is not aligned")?;
        Ok(address)
    }
}

fn aligned_pages(addresses: impl Iterator<Item = u64>, log_size: u8, start: u64) -> Result<Pages> {
    let addresses: Arc<[u64]> = addresses.collect();
    let aligned = addresses.iter().all(|address| address.trailing_zeros() >= log_size.into());
    require(aligned, "a page's address is not a multiple of the page size")?;
    Pages::new(addresses, log_size, start).ok_or(Refusal::bad("the page list is empty or too long"))
}
