//! Starting and stopping the function, and the objects that have nothing but a number.

use mlx5_prm::{
    AllocPdIn, AllocPdOut, AllocUarIn, AllocUarOut, AtomicCaps, CapType, CmdHcaCap, CmdHcaCap2,
    CommandStatus, CreateUctxIn, CreateUctxOut, DeallocPdIn, DeallocPdOut, DeallocUarIn,
    DeallocUarOut, DestroyUctxIn, DestroyUctxOut, DisableHcaIn, DisableHcaOut, EnableHcaIn,
    EnableHcaOut, Eqe, EventType, Field, Issi, ManagePagesIn, ManagePagesOp, ManagePagesOut,
    QueryAdapterIn, QueryAdapterOut, QueryHcaCapIn, QueryHcaCapOut, QueryIssiIn, QueryIssiOut,
    QueryPagesIn, QueryPagesOp, QueryPagesOut, RoceCap, SetHcaCapIn, SetHcaCapOut, SetIssiIn,
    SetIssiOut, TeardownHcaIn, TeardownHcaOut, TeardownProfile, u2, u24,
};
use zerocopy::IntoBytes;

use super::Firmware;
use super::call::{Call, LIST_TOO_SHORT};
use super::objects::{Kind, Uid, Uses};
use super::pages::{self, BOOT_PAGES, INIT_PAGES};
use crate::engine::{Engine, Settings};
use crate::refusal::{Refusal, Result, require, require_or};

/// The step of the command set that the layouts describe.
const ISSI: u16 = 1;
const IEEE_VENDOR: u24 = u24::new(0x0002c9);
const BOARD: &[u8] = b"MLX5_SIM";
const ONE_FUNCTION: &str = "the function manages no other";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Disabled,
    /// After `ENABLE_HCA`.
    Enabled,
    /// After `INIT_HCA`.
    Running,
}

/// The capabilities that a driver may set, each up to its maximum. The rest of a page is ignored:
/// Linux sends the atomic page with all else zero.
fn settable(page: CapType) -> Option<&'static [Field]> {
    Some(match page {
        CapType::GENERAL => &[
            CmdHcaCap::LOG_MAX_QP,
            CmdHcaCap::PKEY_TABLE_SIZE,
            CmdHcaCap::CMDIF_CHECKSUM,
            CmdHcaCap::UAR_4K,
            CmdHcaCap::LOG_UAR_PAGE_SZ,
            CmdHcaCap::CACHE_LINE_128BYTE,
            CmdHcaCap::DCT,
            CmdHcaCap::NUM_VHCA_PORTS,
            CmdHcaCap::LOG_MAX_CURRENT_UC_LIST,
        ],
        CapType::GENERAL_2 => &[CmdHcaCap2::SW_VHCA_ID_VALID],
        CapType::ATOMIC => &[AtomicCaps::ATOMIC_REQ_8B_ENDIANNESS_MODE],
        CapType::ROCE => &[RoceCap::SW_R_ROCE_SRC_UDP_PORT],
        _ => return None,
    })
}

/// Whether software takes it that a card with these general capabilities has a page. If the profile
/// lacks such a page, it offers nothing. The conditions are those of Linux's `mlx5_query_hca_caps`.
fn is_expected(general: &CmdHcaCap, page: CapType) -> bool {
    match page {
        // rdma-core's tests read these from any card, on either link layer.
        CapType::FLOW_TABLE | CapType::DEV_MEM => true,
        CapType::GENERAL_2 => general.hca_cap_2(),
        CapType::PORT_SELECTION => general.port_selection_cap(),
        CapType::ETHERNET_OFFLOADS => general.eth_net_offloads(),
        CapType::IPOIB_ENHANCED_OFFLOADS => general.ipoib_enhanced_offloads(),
        CapType::ODP => general.pg(),
        CapType::ATOMIC => general.atomic(),
        CapType::ROCE => general.roce(),
        CapType::ESWITCH | CapType::ESWITCH_FLOW_TABLE => general.eswitch_manager(),
        CapType::QOS => general.qos(),
        CapType::DEBUG => general.debug(),
        CapType::DEV_EVENT => general.event_cap(),
        CapType::TLS => general.tls_tx() || general.tls_rx(),
        CapType::IPSEC => general.ipsec_offload(),
        CapType::CRYPTO => general.crypto(),
        CapType::ADV_VIRTUALIZATION => general.adv_virtualization(),
        CapType::ADV_RDMA => general.adv_rdma(),
        _ => false,
    }
}

impl Firmware {
    pub(super) fn enable_hca(&mut self, call: Call<'_, EnableHcaIn>) -> Result<EnableHcaOut> {
        require(call.function_id() == 0, ONE_FUNCTION)?;
        self.stage = Stage::Enabled;
        Ok(EnableHcaOut::new())
    }

    pub(super) fn disable_hca(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DisableHcaIn>,
    ) -> Result<DisableHcaOut> {
        require(call.function_id() == 0, ONE_FUNCTION)?;
        if let count @ 1.. = std::mem::take(&mut self.borrowed).len() {
            engine.log().violation(format_args!("DISABLE_HCA with {count} pages still lent"));
        }
        (self.stage, self.issi) = (Stage::Disabled, 0);
        self.caps = self.profile.power_on().clone();
        self.apply_caps(engine);
        Ok(DisableHcaOut::new())
    }

    pub(super) fn query_issi(&self, _: Call<'_, QueryIssiIn>) -> Result<QueryIssiOut> {
        Ok(QueryIssiOut::new()
            .with_current_issi(self.issi)
            .with_supported_issi([Issi::from_raw(ISSI)].into()))
    }

    pub(super) fn set_issi(&mut self, call: Call<'_, SetIssiIn>) -> Result<SetIssiOut> {
        require(call.current_issi() == ISSI, "only ISSI 1 is supported")?;
        self.issi = ISSI;
        Ok(SetIssiOut::new())
    }

    pub(super) fn query_pages(&self, call: Call<'_, QueryPagesIn>) -> Result<QueryPagesOut> {
        require(call.function_id() == 0, ONE_FUNCTION)?;
        let wanted = match call.op_mod() {
            QueryPagesOp::BOOT_PAGES => BOOT_PAGES,
            QueryPagesOp::INIT_PAGES => INIT_PAGES,
            QueryPagesOp::REGULAR_PAGES => pages::wanted(self.objects.total()),
            _ => return Err(Refusal::unsupported("QUERY_PAGES has no such `op_mod`")),
        };
        Ok(QueryPagesOut::new()
            .with_pages_wanted(wanted.saturating_sub(self.borrowed.len()) as i32))
    }

    pub(super) fn manage_pages(
        &mut self,
        engine: &Engine,
        call: Call<'_, ManagePagesIn>,
    ) -> Result<ManagePagesOut> {
        require(call.function_id() == 0, ONE_FUNCTION)?;
        let count = call.input_num_entries();
        let mut returned = 0;
        match call.op_mod() {
            ManagePagesOp::CANNOT_GIVE => {}
            ManagePagesOp::GIVE => {
                let pages = call.pas(call.tail).ok_or(LIST_TOO_SHORT)?;
                self.borrowed.give(engine.dma(), pages.iter().map(|page| page.get()))?
            }
            ManagePagesOp::TAKE => {
                let whole = ManagePagesOut::new().with_output_num_entries(count);
                let room = whole.pas_mut(call.output_tail).ok_or(Refusal::new(
                    CommandStatus::BAD_OUTPUT_LENGTH,
                    "the output has no room for the pages",
                ))?;
                let running = self.stage == Stage::Running;
                let keep = if running { pages::wanted(self.objects.total()) } else { 0 };
                for (page, entry) in self.borrowed.take(count as usize, keep).zip(room) {
                    entry.set(page);
                    returned += 1;
                }
            }
            _ => return Err(Refusal::unsupported("MANAGE_PAGES has no such `op_mod`")),
        }
        Ok(ManagePagesOut::new().with_output_num_entries(returned))
    }

    /// Raises an event if the objects have outgrown the pages. No command waits for the answer.
    pub(super) fn ask_for_pages(&mut self, engine: &mut Engine) {
        if self.stage == Stage::Running
            && let count @ 1.. = self.borrowed.ask(pages::wanted(self.objects.total()))
        {
            let mut event = Eqe::new().with_event_type(EventType::PAGE_REQUEST);
            event.event_data_mut().page_request_mut().set_pages_wanted(count as i32);
            engine.raise(event);
        }
    }

    pub(super) fn query_hca_cap(&self, call: Call<'_, QueryHcaCapIn>) -> Result<QueryHcaCapOut> {
        require(!call.other_function(), ONE_FUNCTION)?;
        let pages = if call.current() { &self.caps } else { self.profile.maximum() };
        match pages.page(call.cap_type()) {
            Some(page) => Ok(QueryHcaCapOut::new().with_capability(*page)),
            None if is_expected(pages.general(), call.cap_type()) => Ok(QueryHcaCapOut::new()),
            None => Err(Refusal::bad("there is no such capability page")),
        }
    }

    pub(super) fn set_hca_cap(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, SetHcaCapIn>,
    ) -> Result<SetHcaCapOut> {
        require(!call.other_function(), ONE_FUNCTION)?;
        self.check_pages(BOOT_PAGES)?;
        let which = call.cap_type();
        let known = settable(which).zip(self.caps.page(which)).zip(self.profile.page(which));
        let Some(((fields, &(mut page)), (power_on, maximum))) = known else {
            return Err(Refusal::bad("the capability page cannot be set"));
        };
        let mut maximum = *maximum;
        if which == CapType::ATOMIC {
            let atomic = maximum.atomic_caps_mut();
            let supported = atomic.supported_atomic_req_8b_endianness_mode_1();
            atomic.set_atomic_req_8b_endianness_mode(u2::new(supported.into()));
        }
        for field in fields {
            let [value, usual, most] =
                [call.capability(), power_on, &maximum].map(|page| field.read(page.as_bytes()));
            require(value <= usual.max(most), "a capability is set above its maximum")?;
            value
                .and_then(|value| field.write(page.as_mut_bytes(), value))
                .expect("a number in the page");
        }
        let large_uars = which == CapType::GENERAL && page.cmd_hca_cap().log_uar_page_sz() != 0;
        require(!large_uars, "only UAR pages of 4 KiB are supported")?;
        *self.caps.page_mut(which) = page;
        self.apply_caps(engine);
        Ok(SetHcaCapOut::new())
    }

    pub(super) fn apply_caps(&self, engine: &mut Engine) {
        let atomic: &AtomicCaps = self.caps.get(CapType::ATOMIC);
        *engine.settings_mut() = Settings {
            host_order_atomics: atomic.atomic_req_8b_endianness_mode().value() != 0,
            clock_khz: self.caps.general().device_frequency_khz(),
            longest_copy: Settings::longest_copy(self.caps.general()),
            every_qp_copies: self.caps.general().dma_mmo_sq(),
        };
    }

    fn check_pages(&self, needed: usize) -> Result {
        let short = "the firmware lacks the pages that QUERY_PAGES asks for";
        require_or(self.borrowed.len() >= needed, CommandStatus::NO_RESOURCES, short)
    }

    pub(super) fn init_hca(&mut self) -> Result {
        require_or(self.issi == ISSI, CommandStatus::BAD_SYS_STATE, "SET_ISSI has not been sent")?;
        self.check_pages(INIT_PAGES)?;
        (self.stage, self.cut_off) = (Stage::Running, false);
        Ok(())
    }

    pub(super) fn teardown_hca(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, TeardownHcaIn>,
    ) -> Result<TeardownHcaOut> {
        let caps = self.caps.general();
        match call.profile() {
            TeardownProfile::GRACEFUL_CLOSE => {
                for (kind, count) in self.objects.census() {
                    engine
                        .log()
                        .violation(format_args!("TEARDOWN_HCA with objects left: {count} {kind}"));
                }
            }
            TeardownProfile::FORCE_CLOSE => {
                require(caps.force_teardown(), "it needs `force_teardown`")?;
                self.cut_off = true;
            }
            // Linux waits for this command's event, so its EQ must live on. The function stops
            // when the driver then disables the interface.
            TeardownProfile::PREPARE_FAST_TEARDOWN => {
                require(caps.fast_teardown(), "it needs `fast_teardown`")?;
                return Ok(TeardownHcaOut::new());
            }
            _ => return Err(Refusal::bad("the teardown `profile` is unknown")),
        }
        engine.reset();
        self.allocations = Default::default();
        (
            self.objects,
            self.umems,
            self.cq_umems,
            self.qp_extensions,
            self.command_eqs,
            self.stock,
        ) = Default::default();
        self.stage = Stage::Enabled;
        Ok(TeardownHcaOut::new())
    }

    pub(super) fn query_adapter(&self, _: Call<'_, QueryAdapterIn>) -> Result<QueryAdapterOut> {
        let mut answer = QueryAdapterOut::new();
        let adapter = answer.query_adapter_struct_mut();
        adapter.set_ieee_vendor_id(IEEE_VENDOR);
        adapter.vsd_contd_psid_mut()[..BOARD.len()].copy_from_slice(BOARD);
        Ok(answer)
    }

    pub(super) fn create_uctx(&mut self, call: Call<'_, CreateUctxIn>) -> Result<CreateUctxOut> {
        let caps = self.caps.general();
        require(caps.log_max_uctx().count() > 1, "user contexts need `log_max_uctx`")?;
        require(
            call.uctx().cap() & !caps.uctx_cap() == 0,
            "the context's `cap` exceeds `uctx_cap`",
        )?;
        Ok(CreateUctxOut::new().with_uid(self.create(Kind::Uctx, Uses::new(Uid::DRIVER))? as u16))
    }

    pub(super) fn destroy_uctx(&mut self, call: Call<'_, DestroyUctxIn>) -> Result<DestroyUctxOut> {
        self.objects.destroy(Uid::DRIVER, Kind::Uctx, call.uid())?;
        Ok(DestroyUctxOut::new())
    }

    pub(super) fn alloc_pd(&mut self, call: Call<'_, AllocPdIn>) -> Result<AllocPdOut> {
        Ok(AllocPdOut::new().with_pd(u24::new(self.create(Kind::Pd, Uses::new(call.uid))?)))
    }

    pub(super) fn dealloc_pd(&mut self, call: Call<'_, DeallocPdIn>) -> Result<DeallocPdOut> {
        self.objects.destroy(call.uid, Kind::Pd, call.pd())?;
        Ok(DeallocPdOut::new())
    }

    pub(super) fn alloc_uar(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, AllocUarIn>,
    ) -> Result<AllocUarOut> {
        let uar = self.create(Kind::Uar, Uses::new(call.uid))?;
        engine.alloc_uar(uar);
        Ok(AllocUarOut::new().with_uar(u24::new(uar)))
    }

    pub(super) fn dealloc_uar(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DeallocUarIn>,
    ) -> Result<DeallocUarOut> {
        engine.dealloc_uar(self.objects.destroy(call.uid, Kind::Uar, call.uar())?);
        Ok(DeallocUarOut::new())
    }
}
