//! What a device and its port say of themselves, as Linux's `mlx5_ib` works it out.

use std::ffi::c_int;

use mlx5::{Capabilities, Feature, LinkLayer, Port, PortState, raw};
use mlx5_prm::wqe::SEGMENT_BYTES;
use mlx5_prm::{QueryHcaVportContextIn, u4, u12};

use super::{Context, c_text};
use crate::abi::*;
use crate::boundary::{Result, require};

/// A function has one port.
pub(crate) const PORT: u8 = 1;
/// The IEEE's identifier of Mellanox.
const VENDOR: u32 = 0x02c9;

pub(crate) fn check_port(number: impl Into<u32>) -> Result {
    let number = number.into();
    require(
        number == u32::from(PORT),
        format_args!("there is no port {number}; the only one is {PORT}"),
    )
}

/// The largest queues that can be asked for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    /// Receives of a QP, and blocks of its send ring.
    pub(crate) qp_wr: u32,
    pub(crate) sge: u32,
    pub(crate) send_wqe_bytes: u32,
    pub(crate) srq_wr: u32,
    pub(crate) srq_sge: u32,
    pub(crate) cqe: u32,
    pub(crate) reads_issued: u8,
    pub(crate) reads_served: u8,
}

impl Limits {
    pub(super) fn of(caps: &Capabilities) -> Self {
        let caps = caps.general();
        let send_wqe_bytes = u32::from(caps.max_wqe_sz_sq().get());
        let receive_segments = u32::from(caps.max_wqe_sz_rq().get()) / SEGMENT_BYTES as u32;
        // A read has at most 512 bytes of WQE, with a control and a remote address segment.
        let send_segments = (send_wqe_bytes.min(512) / SEGMENT_BYTES as u32).saturating_sub(2);
        Self {
            qp_wr: caps.log_max_qp_sz().count().min(1 << 15) as u32,
            sge: send_segments.min(receive_segments),
            send_wqe_bytes,
            srq_wr: caps.log_max_srq_sz().count().min(1 << 15) as u32 - 1,
            srq_sge: receive_segments.saturating_sub(1),
            cqe: (caps.log_max_cq_sz().count().min(1 << 23) as u32)
                .saturating_sub(raw::CqRing::SPARE + 1),
            reads_issued: caps.log_max_ra_req_qp().count().min(128) as u8,
            reads_served: caps.log_max_ra_res_qp().count().min(128) as u8,
        }
    }
}

fn int(count: impl TryInto<c_int>) -> c_int {
    count.try_into().unwrap_or(c_int::MAX)
}

fn flags(wanted: impl IntoIterator<Item = (bool, u32)>) -> u32 {
    wanted.into_iter().filter(|&(has, _)| has).fold(0, |all, (_, flag)| all | flag)
}

pub(crate) fn gid_table_len(caps: &Capabilities, port: &Port) -> u32 {
    let len = match port.link_layer {
        LinkLayer::InfiniBand => caps.general().gid_table_len().get() as u32,
        LinkLayer::Ethernet => caps.roce().roce_address_table_size().into(),
    };
    // A path has eight bits for the index.
    len.clamp(port.gids.last().map_or(1, |entry| u32::from(entry.index) + 1), 1 << u8::BITS)
}

/// The codes of a link's width and of its lanes' speed.
fn width_and_speed(megabits: Option<u32>) -> (u8, u8) {
    const WIDTHS: [(u32, u8); 5] = [(4, 2), (1, 1), (2, 16), (8, 4), (12, 8)];
    const SPEEDS: [(u32, u8); 7] = [
        (2_500, 1),
        (5_000, 2),
        (10_000, 4),
        (14_000, 16),
        (25_000, 32),
        (50_000, 64),
        (100_000, 128),
    ];
    let links = WIDTHS
        .into_iter()
        .flat_map(|(lanes, width)| SPEEDS.map(|(rate, speed)| (lanes * rate, (width, speed))));
    // Linux too calls a link of unknown speed four lanes of QDR.
    let wanted = megabits.unwrap_or(40_000);
    links.min_by_key(|(rate, _)| rate.abs_diff(wanted)).map_or((0, 0), |(_, codes)| codes)
}

impl Context {
    pub(crate) fn attributes(&self) -> Result<ibv_device_attr_ex> {
        let (device, limits) = (&self.device, self.limits);
        let (has, caps) = (|feature| device.caps().supports(feature), device.caps().general());
        let [major, minor, subminor] = device.firmware_version();
        let guid = raw::node_guid(device)?.to_be();
        let windows = has(Feature::IndirectKeys) && has(Feature::KeyRequests);
        let device_cap_flags = flags([
            (true, IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID),
            (true, IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_CURR_QP_STATE_MOD),
            (windows, IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B),
            (windows, IBV_DEVICE_MEM_MGT_EXTENSIONS),
            (has(Feature::Xrc), IBV_DEVICE_XRC),
        ]);
        let (qps, keys) = (caps.log_max_qp().count(), int(caps.log_max_mkey().count()));
        let granted = |feature, value: u64| if has(feature) { value } else { 0 };
        let groups = granted(Feature::Multicast, caps.log_max_mcg().count());
        let members = granted(Feature::Multicast, caps.max_qp_mcg().into());
        let orig_attr = ibv_device_attr {
            fw_ver: c_text(&format!("{major}.{minor}.{subminor:04}")),
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: caps.log_max_mrw_sz().count(),
            page_size_cap: !(caps.log_pg_sz().count().max(4096) - 1),
            vendor_id: VENDOR,
            vendor_part_id: device.pci_device_id().into(),
            max_qp: int(qps),
            max_qp_wr: int(limits.qp_wr),
            device_cap_flags,
            max_sge: int(limits.sge),
            max_sge_rd: int(limits.sge),
            max_cq: int(caps.log_max_cq().count()),
            max_cqe: int(limits.cqe),
            max_mr: keys,
            max_pd: int(caps.log_max_pd().count()),
            max_qp_rd_atom: limits.reads_served.into(),
            max_res_rd_atom: int(qps * u64::from(limits.reads_served)),
            max_qp_init_rd_atom: limits.reads_issued.into(),
            atomic_cap: if has(Feature::Atomics) { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
            max_mw: if windows { keys } else { 0 },
            max_mcast_grp: int(groups),
            max_mcast_qp_attach: int(members),
            max_total_mcast_qp_attach: int(groups.saturating_mul(members)),
            max_ah: c_int::MAX,
            max_srq: if has(Feature::SharedReceiveQueues) {
                int(caps.log_max_rmp().count())
            } else {
                0
            },
            max_srq_wr: int(limits.srq_wr),
            max_srq_sge: int(limits.srq_sge),
            max_pkeys: self.pkey_table_len(&device.port()?),
            local_ca_ack_delay: caps.local_ca_ack_delay().value(),
            phys_port_cnt: 1,
            ..Default::default()
        };
        Ok(ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex: device_cap_flags.into(),
            completion_timestamp_mask: granted(Feature::Timestamps, i64::MAX as u64),
            hca_core_clock: granted(Feature::Timestamps, caps.device_frequency_khz().into()),
            max_cq_count: granted(Feature::CqModeration, u16::MAX.into()) as u16,
            max_cq_period: granted(Feature::CqModeration, u12::MASK.into()) as u16,
            max_dm_size: granted(
                Feature::DeviceMemory,
                device.caps().device_memory().max_memic_size().into(),
            ),
            phys_port_cnt_ex: 1,
            ..Default::default()
        })
    }

    pub(crate) fn pkey_table_len(&self, port: &Port) -> u16 {
        match port.link_layer {
            LinkLayer::InfiniBand => {
                self.device.caps().general().pkey_table_len().get().min(4096) as u16
            }
            LinkLayer::Ethernet => 1,
        }
    }

    pub(crate) fn port_attributes(&self) -> Result<ibv_port_attr> {
        const DISABLED: u8 = 3;
        const LINK_UP: u8 = 5;

        let (device, port) = (&self.device, self.device.port()?);
        let (active_width, active_speed) = width_and_speed(device.link_speed()?);
        let common = ibv_port_attr {
            state: match port.state {
                PortState::Active => IBV_PORT_ACTIVE,
                PortState::Armed => IBV_PORT_ARMED,
                PortState::Init => IBV_PORT_INIT,
                _ => IBV_PORT_DOWN,
            },
            max_mtu: IBV_MTU_4096,
            active_mtu: port.active_mtu as u32,
            gid_tbl_len: int(gid_table_len(device.caps(), &port)),
            max_msg_sz: mlx5::MAX_MESSAGE as u32,
            pkey_tbl_len: self.pkey_table_len(&port),
            lid: port.lid,
            active_width,
            active_speed,
            phys_state: if port.state == PortState::Down { DISABLED } else { LINK_UP },
            flags: if port.grh_required { IBV_QPF_GRH_REQUIRED } else { 0 },
            ..Default::default()
        };
        if port.link_layer == LinkLayer::Ethernet {
            let port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS;
            return Ok(ibv_port_attr {
                link_layer: IBV_LINK_LAYER_ETHERNET,
                port_cap_flags,
                ..common
            });
        }
        let query = QueryHcaVportContextIn::new().with_port_num(u4::new(port.number));
        // SAFETY: a query changes nothing.
        let vport = *unsafe { raw::execute(device, &query) }?.hca_vport_context();
        Ok(ibv_port_attr {
            link_layer: IBV_LINK_LAYER_INFINIBAND,
            port_cap_flags: vport.cap_mask1(),
            bad_pkey_cntr: vport.pkey_violation_counter().into(),
            qkey_viol_cntr: vport.qkey_violation_counter().into(),
            sm_lid: vport.sm_lid(),
            lmc: vport.lmc().value(),
            // One data lane, which every port has.
            max_vl_num: 1,
            sm_sl: vport.sm_sl().value(),
            subnet_timeout: vport.subnet_timeout().value(),
            init_type_reply: vport.init_type_reply().value(),
            ..common
        })
    }
}
