//! The built-in cards.
//!
//! Values under "reported" are what real cards showed in public logs: most of them one ConnectX-6
//! Dx, as no limits of later cards are known. Those under "assumed" are our choice. A capability
//! that the model does not have stays clear, even where the real card has it.

use mlx5_prm::{
    AdvRdmaCap, AtomicCaps, AtomicSize, Bytes, CapType, CmdHcaCap, CmdHcaCap2, DeviceMemCap,
    FlowTableNicCap, Log2, MemicOperation, PerProtocolNetworkingOffloadCaps, PortSelectionCap,
    PortType, RoceCap, RoceVersion, Strides, u2, u4, u5, u6, u7, u10,
};
use zerocopy::IntoBytes;

use super::{CapPages, LinkLayer, Profile, Quirk};

#[derive(Clone, Copy)]
pub(super) struct Card {
    pub(super) name: &'static str,
    generation: u8,
    pub(super) device_id: u16,
    pub(super) firmware: [u16; 3],
}

pub(super) const CX5: Card =
    Card { name: "cx5", generation: 5, device_id: 0x1017, firmware: [16, 27, 1016] };
pub(super) const CX6: Card =
    Card { name: "cx6", generation: 6, device_id: 0x101b, firmware: [20, 29, 1016] };
pub(super) const CX7: Card =
    Card { name: "cx7", generation: 7, device_id: 0x1021, firmware: [28, 45, 4028] };
/// The firmware version is assumed.
pub(super) const CX8: Card =
    Card { name: "cx8", generation: 8, device_id: 0x1023, firmware: [40, 45, 1000] };
pub(super) const ALL: [Card; 4] = [CX5, CX6, CX7, CX8];

/// Where in BAR0 the UARs end, and the addresses of device memory begin. Assumed.
pub(crate) const DEVICE_MEMORY_START: u64 = 30 << 20;

const fn log(exponent: u8) -> Log2<u5> {
    Log2::new(u5::new(exponent))
}

const fn log6(exponent: u8) -> Log2<u6> {
    Log2::new(u6::new(exponent))
}

impl Card {
    pub(super) fn profile(self) -> Profile {
        let mut maximum = CapPages::default();
        maximum.set(CapType::GENERAL, self.assumed(self.reported()).as_bytes());
        let general_2 = CmdHcaCap2::new().with_dp_ordering_force(self.generation >= 7);
        maximum.set(CapType::GENERAL_2, general_2.as_bytes());
        maximum.set(CapType::ATOMIC, atomic().as_bytes());
        maximum.set(CapType::DEV_MEM, device_memory().as_bytes());
        if self.generation >= 8 {
            maximum.set(CapType::ADV_RDMA, advanced_rdma().as_bytes());
        }
        // Linux registers a dma-buf only on a card with on-demand paging. The model has no page
        // faults, so the page offers paging for no operation of any transport.
        maximum.page_mut(CapType::GENERAL).cmd_hca_cap_mut().set_pg(true);
        maximum.set(CapType::ODP, &[]);
        set_link_layer(&mut maximum, LinkLayer::InfiniBand);

        // Assumed, from what Linux takes the trouble to set: a driver must ask for these.
        let mut current = maximum.clone();
        let general = current.page_mut(CapType::GENERAL).cmd_hca_cap_mut();
        general.set_dct(false);
        general.set_log_max_qp(log(17));
        let Self { name, device_id, firmware, .. } = self;
        Profile {
            name: name.into(),
            device_id,
            firmware,
            current,
            maximum,
            quirks: Default::default(),
        }
    }

    fn reported(self) -> CmdHcaCap {
        CmdHcaCap::new()
            .with_log_max_qp(log(18))
            .with_log_max_cq(log(24))
            .with_log_max_eq(Log2::new(u4::new(7)))
            .with_log_max_srq(log(23))
            .with_log_max_rmp(log(23))
            .with_log_max_mkey(log6(24))
            .with_log_max_pd(log(if self.generation <= 6 { 24 } else { 23 }))
            .with_log_max_xrcd(log(24))
            .with_log_max_sq(log(23))
            .with_log_max_qp_sz(Log2::new(15))
            .with_log_max_cq_sz(Log2::new(22))
            .with_log_max_eq_sz(Log2::new(22))
            .with_log_max_srq_sz(Log2::new(15))
            .with_max_wqe_sz_sq(Bytes::new(1024))
            .with_max_wqe_sz_rq(Bytes::new(512))
            .with_max_wqe_sz_sq_dc(Bytes::new(256))
            .with_rc(true)
            .with_ud(true)
            .with_dct(true)
            .with_atomic(true)
            .with_xrc(true)
            .with_uc(true)
            .with_log_max_mcg(Log2::new(21))
            .with_max_qp_mcg(mlx5_prm::u25::new(240))
            .with_log_max_msg(log(30))
            .with_log_max_ra_req_qp(log6(4))
            .with_log_max_ra_res_qp(log6(4))
            .with_log_max_ra_req_dc(log6(4))
            .with_log_max_ra_res_dc(log6(4))
            .with_local_ca_ack_delay(u5::new(16))
            .with_log_max_mrw_sz(Log2::new(u7::new(64)))
            .with_log_max_klm_list_size(log6(16))
            .with_max_indirection(4)
            .with_umr_fence(u2::new(1))
            .with_umr_extended_translation_offset(true)
            .with_uar_sz(u6::new(5))
            .with_log_pg_sz(Log2::new(12))
            .with_bf(true)
            .with_log_bf_reg_size(log(9))
            .with_cqe_version(u4::new(1))
            .with_cqe_compression(true)
            .with_cqe_compression_max_num(64)
            .with_cq_oi(true)
            .with_cq_moderation(true)
            .with_cq_resize(true)
            .with_device_memory(true)
            .with_sctr_data_cqe(true)
            .with_num_ports(1)
            .with_hca_cap_2(true)
            .with_fast_teardown(true)
            .with_force_teardown(true)
            .with_umem_uid_0(true)
            .with_imaicl(true)
            .with_compact_address_vector(true)
            .with_dc_req_scat_data_cqe(true)
            .with_cqe_compression_128(true)
            .with_rts2rts_qp_counters_set_id(true)
    }

    fn assumed(self, reported: CmdHcaCap) -> CmdHcaCap {
        let since = |generation| self.generation >= generation;
        reported
            .with_log_max_uctx(log(16))
            .with_log_max_umem(log(24))
            // Counter sets. With none, Linux gives a port no `hw_counters`.
            .with_max_qp_cnt(u10::new(255))
            .with_out_of_seq_cnt(true)
            .with_retransmission_q_counters(true)
            .with_enhanced_error_q_counters(true)
            .with_vport_counters(true)
            .with_cqe_128_always(true)
            .with_dma_mmo_qp(since(7))
            .with_log_dma_mmo_max_size(log(if since(7) { 21 } else { 0 }))
            .with_device_frequency_mhz(1000)
            .with_device_frequency_khz(1_000_000)
            .with_log_max_wq_sz(log(15))
            .with_fixed_buffer_size(true)
            .with_mini_cqe_resp_stride_index(true)
            .with_ib_striding_wq(true)
            .with_ib_striding_wq_cq_first_indication(true)
            .with_ext_stride_num_range(true)
            .with_log_min_stride_sz_rq(log(6))
            .with_log_max_stride_sz_rq(log(13))
            .with_log_max_atomic_size_qp(Log2::new(3))
            .with_log_max_atomic_size_dc(Log2::new(3))
            .with_dp_ordering_ooo_rw_rc(true)
            .with_dp_ordering_ooo_rw_dc(true)
            .with_dp_ordering_ooo_rw_xrc(true)
            .with_block_lb_mc(true)
            .with_log_max_dci_stream_channels(log(if since(7) { 4 } else { 0 }))
            .with_log_max_dci_errored_streams(log(if since(7) { 4 } else { 0 }))
            .with_qpc_extension(since(6))
            .with_enhanced_cqe_compression(since(6))
            .with_relaxed_ordering_write(since(6))
            .with_relaxed_ordering_read(since(6))
            .with_relaxed_ordering_write_umr(since(7))
            .with_relaxed_ordering_read_umr(since(7))
            .with_dp_ordering_ooo_all_rc(since(8))
            .with_dp_ordering_ooo_all_dc(since(8))
            .with_adv_rdma(since(8))
    }
}

/// Assumed.
fn atomic() -> AtomicCaps {
    let sizes = [AtomicSize::BYTES_4, AtomicSize::BYTES_8].into();
    AtomicCaps::new()
        .with_supported_atomic_req_8b_endianness_mode_1(true)
        .with_compare_swap(true)
        .with_fetch_add(true)
        .with_masked_compare_swap(true)
        .with_masked_fetch_add(true)
        .with_qp_sizes(sizes)
        .with_dc_sizes(sizes)
}

/// Its size is reported, and the rest is assumed.
fn device_memory() -> DeviceMemCap {
    DeviceMemCap::new()
        .with_memic(true)
        .with_max_memic_size(128 << 10)
        .with_memic_bar_start_addr(DEVICE_MEMORY_START)
        .with_memic_bar_size(512 << 10)
        .with_log_min_memic_alloc_size(log(6))
        .with_log_max_memic_addr_alignment(Log2::new(6))
        .with_operations([MemicOperation::INCREMENT, MemicOperation::TEST_AND_SET].into())
        .with_memic_increment_sizes(1)
        .with_memic_test_and_set_sizes(1)
}

/// Assumed. The byte ceiling is the longest message that a CQE can report.
fn advanced_rdma() -> AdvRdmaCap {
    AdvRdmaCap::new()
        .with_message_based_rc(true)
        .with_message_based_dc(true)
        .with_max_receive_send_message_size_stride(Strides::new(512))
        .with_max_receive_send_message_size_byte(Bytes::new(65536))
}

/// Sets the capabilities by which a card says that it has a quirk. Most quirks have none.
pub(super) fn announce(pages: &mut CapPages, quirk: Quirk) {
    announce_site(pages, quirk);
    let general = pages.page_mut(CapType::GENERAL).cmd_hca_cap_mut();
    match quirk {
        Quirk::RelaxedOnly => {
            general.set_mkc_order_write_after_write_ro_only(true);
            general.set_relaxed_ordering_write(true);
        }
        Quirk::NeedsRelaxedReads => general.set_mkc_order_read_after_write(true),
        Quirk::NoUmrAtomic => general.set_umr_modify_atomic_disabled(true),
        _ => {}
    }
}

/// The quirks that are about the port's surroundings.
fn announce_site(pages: &mut CapPages, quirk: Quirk) {
    let mut general = *pages.general();
    match quirk {
        Quirk::AdaptiveLevels => {
            return pages.set(CapType::GENERAL, general.with_ooo_sl_mask(true).as_bytes());
        }
        Quirk::L2Table => {
            general = general.with_eswitch_manager(true).with_log_max_l2_table(log(6))
        }
        Quirk::NoMac => {}
        Quirk::PortLeftDown => {
            general = general.with_eswitch_manager(true).with_uplink_follow(true)
        }
        Quirk::Bonded | Quirk::BondRefusesDct | Quirk::BondNeedsAffinity | Quirk::HashingBond => {
            let has_dc = general.lag_dct().value() != 0 || !general.lag_master();
            general = general
                .with_lag_dct(u2::new((has_dc && quirk != Quirk::BondRefusesDct).into()))
                .with_num_lag_ports(u4::new(2))
                .with_lag_master(true)
                .with_vport_group_manager(true)
                .with_lag_tx_port_affinity(true)
                .with_init2_lag_tx_port_affinity(true);
        }
        _ => return,
    }
    if quirk == Quirk::HashingBond {
        general.set_port_selection_cap(true);
        let page = PortSelectionCap::new().with_port_select_flow_table_bypass(true);
        pages.set(CapType::PORT_SELECTION, page.as_bytes());
    }
    pages.set(CapType::GENERAL, general.as_bytes());
    if general.port_type() != PortType::ETH {
        set_link_layer(pages, LinkLayer::Ethernet);
    }
}

pub(super) fn set_link_layer(pages: &mut CapPages, link_layer: LinkLayer) {
    let ethernet = link_layer == LinkLayer::Ethernet;
    let count = |exponent| log(if ethernet { exponent } else { 0 });
    let general = pages.page_mut(CapType::GENERAL).cmd_hca_cap_mut();
    *general = general
        .with_port_type(if ethernet { PortType::ETH } else { PortType::IB })
        .with_ib_virt(!ethernet)
        .with_roce(ethernet)
        .with_eth_net_offloads(ethernet)
        .with_nic_flow_table(ethernet)
        // Reported.
        .with_log_max_transport_domain(count(16))
        .with_log_max_rq(count(23))
        .with_log_max_tir(count(16))
        .with_log_max_tis(count(23))
        .with_log_max_rqt(count(20))
        // Assumed.
        .with_log_max_rqt_size(count(11))
        .with_log_max_vlan_list(count(7))
        .with_log_max_current_mc_list(count(7))
        .with_log_max_current_uc_list(count(7));

    let (roce, offloads, flow_tables) = (roce(), ethernet_offloads(), flow_tables());
    for (which, page) in [
        (CapType::ROCE, roce.as_bytes()),
        (CapType::ETHERNET_OFFLOADS, offloads.as_bytes()),
        (CapType::FLOW_TABLE, flow_tables.as_bytes()),
    ] {
        if ethernet { pages.set(which, page) } else { pages.remove(which) }
    }
}

/// Reported.
fn roce() -> RoceCap {
    RoceCap::new()
        .with_roce_versions([RoceVersion::V1, RoceVersion::V2].into())
        .with_l3_type(u4::new(7))
        .with_roce_address_table_size(255)
        .with_r_roce_dest_udp_port(4791)
        .with_r_roce_min_src_udp_port(49152)
        .with_r_roce_max_src_udp_port(65535)
        .with_sw_r_roce_src_udp_port(true)
}

/// Reported, and cut down to what Linux's Ethernet driver insists on.
fn ethernet_offloads() -> PerProtocolNetworkingOffloadCaps {
    PerProtocolNetworkingOffloadCaps::new()
        .with_csum_cap(true)
        .with_vlan_cap(true)
        .with_self_lb_en_modifiable(true)
        .with_max_lso_cap(u5::new(18))
        .with_rss_ind_tbl_cap(u4::new(11))
        .with_wqe_inline_mode(u2::new(2))
}

/// Assumed: what Linux's Ethernet driver insists on.
fn flow_tables() -> FlowTableNicCap {
    let mut page = FlowTableNicCap::new();
    let receive = page.flow_table_properties_nic_receive_mut();
    *receive = receive
        .with_ft_support(true)
        .with_modify_root(true)
        .with_flow_modify_en(true)
        .with_flow_table_modify(true)
        .with_identified_miss_table_mode(true)
        .with_max_ft_level(64)
        .with_log_max_ft_size(log6(24))
        .with_log_max_destination(Log2::new(8));
    page
}
