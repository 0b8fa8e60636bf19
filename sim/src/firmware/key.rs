//! Memory keys.

use mlx5_prm::{
    AccessMode, CreateMkeyIn, CreateMkeyOut, DestroyMkeyIn, DestroyMkeyOut, Klm, Mkc, Mtt,
    QueryMkeyIn, QueryMkeyOut, QuerySpecialContextsIn, QuerySpecialContextsOut, u24,
};
use zerocopy::IntoBytes;

use super::call::{Call, LIST_TOO_SHORT};
use super::objects::{Kind, Uses};
use super::ring::Shape;
use super::{Firmware, PAGE};
use crate::engine::{Engine, Translation};
use crate::memory::pages::LOG_PAGE;
use crate::memory::strided::Strided;
use crate::profile::Quirk;
use crate::refusal::{Refusal, Result, require};

/// The largest `log_page_size`, as Linux has it without `umr_log_entity_size_5`.
const LOG_LARGEST_PAGE: u8 = 31;
/// The most that a process has, with five levels of page tables.
const CPU_ADDRESSES: u64 = 1 << 57;

impl Firmware {
    pub(super) fn create_mkey(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, CreateMkeyIn>,
    ) -> Result<CreateMkeyOut> {
        let mkc = call.memory_key_mkey_entry();
        self.check_key_features(mkc)?;
        require(call.input_mkey_index().value() == 0, "`input_mkey_index` is not supported")?;
        require(!call.data_direct(), "`data_direct` is not supported")?;
        require(
            mkc.start_addr().checked_add(mkc.len().saturating_sub(1)).is_some(),
            "the key's range wraps",
        )?;
        require(
            mkc.start_addr() < CPU_ADDRESSES || !self.profile.has(Quirk::LowKeysOnly),
            "`start_addr` is no address of a CPU",
        )?;
        let physical = mkc.access_mode() == AccessMode::PA;
        require(physical || !mkc.length64(), "`length64` is for physical keys")?;

        let mut uses = Uses::new(call.uid);
        if mkc.umr_en() {
            // A UMR may move the key to another PD, and the first may then go.
            self.objects.visible(call.uid, Kind::Pd, mkc.pd())?;
        } else {
            uses.add(&self.objects, Kind::Pd, mkc.pd())?;
        }
        let translation = if call.mkey_umem_valid() {
            self.over_umem(&mut uses, &call)?
        } else if physical {
            require(!call.uid.is_user(), "physical keys are for the driver alone")?;
            Translation::Entries(Vec::new())
        } else if mkc.access_mode() == AccessMode::MEMIC {
            require(!call.uid.is_user(), "keys to device memory are for the driver alone")?;
            self.over_device_memory(&mut uses, mkc)?;
            Translation::Entries(Vec::new())
        } else {
            Translation::Entries(self.entries(&call)?.to_vec())
        };

        let index = self.create(Kind::Mkey, uses)?;
        let mut context = *mkc;
        if let (Translation::Entries(entries), AccessMode::MTT) = (&translation, mkc.access_mode())
            && self.profile.has(Quirk::SmallKeyPages)
        {
            context.set_len(mkc.len().min((entries.len() / Mtt::BYTES) as u64 * PAGE));
        }
        engine.create_key(index, &context, translation);
        Ok(CreateMkeyOut::new().with_mkey_index(u24::new(index)))
    }

    fn check_key_features(&self, mkc: &Mkc) -> Result {
        let caps = self.caps.general();
        require(
            !mkc.bsf_en() && mkc.crypto_en().value() == 0,
            "signatures and encryption are not supported",
        )?;
        require(mkc.ma_translation_mode().value() == 0, "`ma_translation_mode` is not supported")?;
        require(!mkc.a() || caps.atomic(), "a key for atomics needs `atomic`")?;
        require(
            !mkc.relaxed_ordering_write() || caps.relaxed_ordering_write(),
            "`relaxed_ordering_write` needs the capability of that name",
        )?;
        require(
            mkc.relaxed_ordering_write() || !caps.mkc_order_write_after_write_ro_only(),
            "with `mkc_order_write_after_write_ro_only`, every key needs `relaxed_ordering_write`",
        )?;
        let (reads, needed) =
            (mkc.order_read_after_write().value(), self.profile.has(Quirk::NeedsRelaxedReads));
        require(
            reads == 0 || reads == 1 && caps.mkc_order_read_after_write(),
            "`order_read_after_write` is not 1, or needs `mkc_order_read_after_write`",
        )?;
        require(
            reads != 0 || !(needed && mkc.relaxed_ordering_write()),
            "a relaxed key needs `order_read_after_write`",
        )?;
        require(
            !mkc.relaxed_ordering_read()
                || caps.relaxed_ordering_read()
                || caps.relaxed_ordering_read_pci_enabled(),
            "`relaxed_ordering_read` needs the capability of that name",
        )?;
        require(mkc.len() <= caps.log_max_mrw_sz().count(), "`len` exceeds `log_max_mrw_sz`")
    }

    fn over_umem(&self, uses: &mut Uses, command: &CreateMkeyIn) -> Result<Translation> {
        let mkc = command.memory_key_mkey_entry();
        require(!self.profile.has(Quirk::NoUmemKeys), "this firmware makes no key over a umem")?;
        require(mkc.access_mode() == AccessMode::MTT, "a key over a umem must be of mode MTT")?;
        require(mkc.len() > 0, "a key over a umem is empty")?;
        let shape =
            Shape { len: mkc.len(), align: 1, device_writes: mkc.lw() || mkc.rw() || mkc.a() };
        let pages =
            self.umem_part(uses, command.mkey_umem_id(), command.mkey_umem_offset(), shape)?;
        // A table of pages cannot move an address within its page.
        require(
            pages.address(0) % PAGE == mkc.start_addr() % PAGE,
            "`start_addr` and the umem's memory lie differently in their pages",
        )?;
        Ok(Translation::Umem(pages))
    }

    /// The translations that come with the command.
    fn entries<'a>(&self, call: &Call<'a, CreateMkeyIn>) -> Result<&'a [u8]> {
        let (mkc, given) = (call.memory_key_mkey_entry(), call.translations_octword_actual_size());
        let room = mkc.translations_octword_size();
        require(
            given <= room,
            "`translations_octword_actual_size` exceeds `translations_octword_size`",
        )?;
        // A KLM is one octword, so these are the bytes of pages too.
        let entries = call.klms(call.tail).ok_or(LIST_TOO_SHORT)?.as_bytes();

        let entry_size = match mkc.access_mode() {
            AccessMode::MTT => Mtt::BYTES,
            AccessMode::KLM | AccessMode::KSM => {
                let most = self.caps.general().log_max_klm_list_size().count();
                require(u64::from(room) <= most, "the list exceeds `log_max_klm_list_size`")?;
                Klm::BYTES
            }
            _ => return Err(Refusal::bad("the `access_mode` is not supported")),
        };
        require(
            mkc.access_mode() != AccessMode::KLM || Strided::read(entries).is_ok(),
            "the header of a strided key does not agree with its entries",
        )?;
        // What a UMR may yet fill in is checked when it is used.
        if mkc.free() || mkc.access_mode() == AccessMode::KLM {
            return Ok(entries);
        }
        let log_page = mkc.log_page_size();
        let supported = (LOG_PAGE..=LOG_LARGEST_PAGE).contains(&log_page.exponent().value());
        require(supported, "`log_page_size` is not from 12 to 31")?;
        let span = (mkc.start_addr() % log_page.count()).saturating_add(mkc.len());
        let covered = (entries.len() / entry_size) as u64 >= span.div_ceil(log_page.count());
        require(covered || mkc.umr_en() && given == 0, "the translations do not cover `len`")?;
        Ok(entries)
    }

    pub(super) fn query_mkey(
        &self,
        engine: &Engine,
        call: Call<'_, QueryMkeyIn>,
    ) -> Result<QueryMkeyOut> {
        self.objects.visible(call.uid, Kind::Mkey, call.mkey_index())?;
        let mkc = engine.query_key(call.mkey_index().value()).unwrap_or_default();
        Ok(QueryMkeyOut::new().with_memory_key_mkey_entry(mkc))
    }

    pub(super) fn destroy_mkey(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DestroyMkeyIn>,
    ) -> Result<DestroyMkeyOut> {
        engine.destroy_key(self.objects.destroy(call.uid, Kind::Mkey, call.mkey_index())?);
        Ok(DestroyMkeyOut::new())
    }

    /// The model has none of the special keys.
    pub(super) fn query_special_contexts(
        &self,
        _: Call<'_, QuerySpecialContextsIn>,
    ) -> Result<QuerySpecialContextsOut> {
        Ok(QuerySpecialContextsOut::new())
    }
}
