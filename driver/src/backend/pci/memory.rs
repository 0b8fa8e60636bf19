//! Users' memory: an IOMMU mapping, and the keys or umems that describe it to firmware.
//!
//! The I/O addresses of a mapping are contiguous, so firmware's pages can be larger than the host's.

use std::sync::Arc;

use mlx5_prm::{
    AccessMode, Bytes, CreateMkeyIn, CreateUmemIn, Klm, Log2, Mkc, Mkey, Mtt, Pow2, u24,
};

use super::card_memory::PciMemory;
use super::firmware::Firmware;
use super::function::Mapping;
use super::object::PciObject;
use crate::backend::memory::Registration;
use crate::backend::{
    ADAPTER_PAGE, Attached, CardMemory, Domain, Keys, LARGEST_PAGE, Memory, Resource, Span,
};
use crate::values::Result;

/// A key's list of pages is counted in entries of an indirect key's size.
const PAGES_PER_OCTWORD: usize = Klm::BYTES / Mtt::BYTES;

/// The pages of `page` bytes that cover `len` bytes from `start` on.
fn page_list(start: u64, len: usize, page: usize, writable: bool) -> Vec<Mtt> {
    (start - start % page as u64..start + len as u64)
        .step_by(page)
        .map(|address| Mtt::new().with_ptag(address).with_rd_en(true).with_wr_en(writable))
        .collect()
}

#[derive(Debug)]
pub(super) struct PciDomain(pub(super) PciObject);

impl Resource for PciDomain {
    fn release(self: Box<Self>) -> Result<()> {
        self.0.destroy()
    }
}

/// As rdma-core's `mlx5_vfio_reg_mr`, with the list of pages in the command.
impl Domain for PciDomain {
    fn register(&self, memory: Memory<'_>, contexts: &[Mkc]) -> Result<Keys> {
        let (firmware, page, len) = (self.0.firmware(), memory.page(), memory.len());
        let writable = contexts.iter().any(Mkc::lw);
        let span = match memory {
            Memory::Host(span) => span.clone(),
            // Without a kernel driver to attach to a dma-buf, the way to its pages is to map it.
            Memory::DmaBuf { fd, offset, len } => Span::of_file(fd, offset, len, writable)?,
        };
        let address = contexts.first().map_or(memory.position(), Mkc::start_addr);
        let mapping = firmware.queue.function().map(span, page, address, writable)?;
        let mut pages = page_list(mapping.iova(), len, page, true);
        pages.resize(pages.len().next_multiple_of(PAGES_PER_OCTWORD), Mtt::new());
        let octwords = (pages.len() / PAGES_PER_OCTWORD) as u32;

        Registration::of_keys(mapping, contexts, |context| {
            // As Linux's `set_mkc_access_pd_addr_fields`.
            let reads = context.relaxed_ordering_write() && firmware.caps.relaxed_ordering_read();
            let context = context
                .with_relaxed_ordering_read(reads)
                .with_pd(u24::new(self.0.number()))
                .with_access_mode(AccessMode::MTT)
                .with_log_page_size(Log2::from_count(page as u64).expect("a power of two"))
                .with_translations_octword_size(octwords);
            let mut command = CreateMkeyIn::new()
                .with_pg_access(true)
                .with_memory_key_mkey_entry(context)
                .with_translations_octword_actual_size(octwords);
            let pages = command.set_mtts(&pages);
            let key = PciObject::own(firmware, &command, pages)?;
            let value = Mkey::new().with_index(u24::new(key.number())).with_tag(context.mkey_7_0());
            Ok((value.key(), key))
        })
    }

    /// As Linux's `mlx5_ib_reg_dm_mr`.
    fn register_on_card(
        &self,
        memory: &dyn CardMemory,
        offset: u64,
        context: &Mkc,
    ) -> Result<Keys> {
        let context = context
            .with_pd(u24::new(self.0.number()))
            .with_access_mode(AccessMode::MEMIC)
            .with_start_addr(memory.of_own::<PciMemory>().start + offset);
        let command = CreateMkeyIn::new().with_memory_key_mkey_entry(context);
        let key = PciObject::own(self.0.firmware(), &command, &[])?;
        let value = Mkey::new().with_index(u24::new(key.number())).with_tag(context.mkey_7_0());
        Ok((vec![value.key()], Box::new(key)))
    }
}

/// One mapping, for any number of umems. Each says for itself whether the device may write it.
#[derive(Debug)]
pub(super) struct PciAttached {
    mapping: Mapping,
    firmware: Arc<Firmware>,
}

impl PciAttached {
    pub(super) fn new(firmware: &Arc<Firmware>, memory: Span) -> Result<Self> {
        let page = if memory.len() >= LARGEST_PAGE { LARGEST_PAGE } else { ADAPTER_PAGE };
        let mapping = firmware.queue.function().map(memory, page, 0, true)?;
        Ok(Self { mapping, firmware: firmware.clone() })
    }
}

impl Resource for PciAttached {
    fn release(self: Box<Self>) -> Result<()> {
        // The mapping frees the memory only once it is undone.
        Ok(())
    }
}

impl Attached for PciAttached {
    fn umem(
        &self,
        offset: usize,
        len: usize,
        device_writes: bool,
    ) -> Result<(u32, Box<dyn Resource>)> {
        let start = self.mapping.iova() + offset as u64;
        let large = len >= LARGEST_PAGE && start % (LARGEST_PAGE as u64) < ADAPTER_PAGE as u64;
        let page = if large { LARGEST_PAGE } else { ADAPTER_PAGE };
        let pages = page_list(start, len, page, device_writes);
        let mut command = CreateUmemIn::new();
        let umem = command.umem_mut();
        umem.set_page_size(
            Pow2::new(Bytes::new(page as u64)).expect("both sizes are powers of two"),
        );
        umem.set_page_offset((start % page as u64) as u32);
        let pages = umem.set_mtt(&pages).expect("the count has 64 bits");
        let umem = PciObject::own(&self.firmware, &command, pages)?;
        Ok((umem.number(), Box::new(umem)))
    }
}
