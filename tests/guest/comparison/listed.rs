//! What the comparison must cover, and the differences that it may find.

use crate::Difference::{self, Ours, Theirs, Unmatched};

/// Purposes, and who must be seen to send them on both link layers.
#[rustfmt::skip]
pub(crate) const REQUIRED: &[(&[&str], &[&str])] = &[
    (
        &[
            "CREATE_CQ", "CREATE_DCT", "CREATE_RMP LINKED_LIST", "CREATE_MKEY indirect",
            "CREATE_QP RC", "RST2INIT_QP RC", "INIT2RTR_QP RC", "RTR2RTS_QP RC",
            "CREATE_QP UD", "RST2INIT_QP UD", "INIT2RTR_QP UD", "RTR2RTS_QP UD",
            "CREATE_QP DCI", "RST2INIT_QP DCI", "INIT2RTR_QP DCI", "RTR2RTS_QP DCI",
        ],
        &["devx", "libmlx5", "ucx"],
    ),
    (&["CREATE_CQ compressed", "CREATE_RMP CYCLIC"], &["devx", "ucx"]),
    (
        &["CREATE_QP UC", "RST2INIT_QP UC", "INIT2RTR_QP UC", "RTR2RTS_QP UC", "ATTACH_TO_MCG", "RTS2RTS_QP DCI"],
        &["devx", "vfio", "libmlx5"],
    ),
    // Linux makes XRC's objects in its own name, as processes may share them.
    (
        &["ALLOC_XRCD", "CREATE_XRC_SRQ", "CREATE_QP XRC", "RST2INIT_QP XRC", "INIT2RTR_QP XRC", "RTR2RTS_QP XRC"],
        &["devx", "vfio", "kernel"],
    ),
    (&["MODIFY_CQ", "MODIFY_CQ moderation", "INIT2INIT_QP RC"], &["devx", "vfio", "libmlx5"]),
    (&["ALLOC_Q_COUNTER", "QUERY_Q_COUNTER", "QUERY_VPORT_COUNTER"], &["devx", "vfio", "kernel"]),
    // Through DEVX we call verbs for these, so the kernel sends them.
    (&["ALLOC_MEMIC", "DEALLOC_MEMIC", "CREATE_MKEY MEMIC"], &["vfio", "kernel"]),
    (
        &["CREATE_QP QP1", "RST2INIT_QP QP1", "INIT2RTR_QP QP1", "RTR2RTS_QP QP1"],
        &["vfio", "kernel"],
    ),
    (&["CREATE_UMEM"], &["vfio", "ucx"]),
    (
        &["ENABLE_HCA", "SET_ISSI", "INIT_HCA", "CREATE_EQ", "CREATE_MKEY MTT", "TEARDOWN_HCA"],
        &["vfio", "kernel"],
    ),
];

/// Numbers, addresses and sizes, which are the sender's choice. Only whether they are set is compared.
#[rustfmt::skip]
pub(crate) const CHOSEN: &[&str] = &[
    "pd", "qpn", "cqn", "cqn_snd", "cqn_rcv", "uar_page", "uar", "dbr_umem_id", "wq_umem_id",
    "cq_umem_id", "mkey_umem_id", "umem_id", "mkey_index", "start_addr", "len", "remote_qpn",
    "srqn_rmpn_xrqn", "srqn_xrqn", "rmpn", "dctn", "eq_number", "c_eqn_or_apu_element",
    "dc_access_key", "q_key", "rgid_rip", "rlid", "rmac_47_32", "rmac_31_0", "udp_sport",
    "hop_limit", "min_rnr_nak", "log_sq_size", "log_rq_size", "log_cq_size", "log_wq_sz",
    "log_eq_size", "log_max_qp", "num_of_mtt", "input_num_entries", "translations_octword_size",
    "translations_octword_actual_size", "counter_set_id", "xrcd", "xrc_srqn", "xrc_srq_umem_id",
    "log_xrc_srq_size", "multicast_gid", "cq_period", "cq_max_count", "memic_size",
    "memic_start_addr", "range_size", "range_start_addr",
];

/// Choices of which zero is as good as any other, or that depend on where memory happens to lie.
#[rustfmt::skip]
pub(crate) const ARBITRARY: &[&str] = &[
    "uid", "user_index", "mkey_7_0", "next_rcv_psn", "next_send_psn", "flow_label",
    "gid_index", "src_addr_index", "my_addr_index", "roce_address_index", "intr", "log_rq_stride",
    "dbr_addr", "page_offset", "log_page_size", "log_wq_pg_sz", "db_record_addr_h",
    "db_record_addr_l",
];

/// Differences that share a reason.
pub(crate) struct Listed {
    /// Each stands for every purpose that starts with it.
    purposes: &'static [&'static str],
    /// Each stands for every path that ends with it.
    fields: &'static [(&'static str, Difference)],
}

impl Listed {
    pub(crate) fn covers(&self, purpose: &str, path: &str, difference: Difference) -> bool {
        let ends = |field| path == field || path.ends_with(&format!(".{field}"));
        self.purposes.iter().any(|start| purpose.starts_with(start))
            && self.fields.iter().any(|&(field, listed)| listed == difference && ends(field))
    }
}

pub(crate) const LISTED: &[Listed] = &[
    // Linux repeats these in every transition. UCX and rdma-core's `dr_devx.c` leave them out, as
    // we do. Neither makes a UD QP through DEVX, so for UD we follow Linux.
    Listed {
        purposes: &[
            "RST2INIT_QP RC",
            "INIT2RTR_QP RC",
            "RTR2RTS_QP RC",
            "RST2INIT_QP DCI",
            "INIT2RTR_QP DCI",
            "RTR2RTS_QP DCI",
        ],
        fields: &[("st", Theirs), ("pd", Theirs), ("cqn_snd", Theirs), ("cqn_rcv", Theirs)],
    },
    // The same for fields that we set in just the one transition that takes them.
    Listed {
        purposes: &[
            "RST2INIT_QP",
            "INIT2RTR_QP",
            "RTR2RTS_QP UC",
            "RTR2RTS_QP UD",
            "RTR2RTS_QP QP1",
        ],
        fields: &[("log_ack_req_freq", Theirs)],
    },
    Listed { purposes: &["INIT2RTR_QP RC", "RTR2RTS_QP RC"], fields: &[("pm_state", Theirs)] },
    // Verbs passes on a whole path, though a DCI's is in each WQE. UCX sends what we do.
    Listed {
        purposes: &["INIT2RTR_QP DCI"],
        fields: &[
            ("rlid", Theirs),
            ("rgid_rip", Theirs),
            ("hop_limit", Theirs),
            ("vhca_port_num", Theirs),
        ],
    },
    // Linux names a spare XRC domain, and a spare SRQ in a QP that has none. UCX's DEVX QPs and
    // `dr_devx.c` do neither. Only they, and we, place queues in umems, and neither has UC, UD,
    // XRC or QP 1.
    Listed { purposes: &["CREATE_QP"], fields: &[("xrcd", Theirs)] },
    Listed { purposes: &["CREATE_QP RC"], fields: &[("srqn_rmpn_xrqn", Ours(0))] },
    Listed {
        purposes: &["CREATE_QP UC", "CREATE_QP UD", "CREATE_QP XRC", "CREATE_QP QP1"],
        fields: &[
            ("srqn_rmpn_xrqn", Theirs),
            ("dbr_umem_id", Ours(1)),
            ("dbr_umem_valid", Ours(1)),
            ("wq_umem_id", Ours(1)),
            ("wq_umem_valid", Ours(1)),
        ],
    },
    // DEVX allows only umems here too. Where this command names them is inferred.
    Listed {
        purposes: &["CREATE_XRC_SRQ"],
        fields: &[
            ("dbr_umem_id", Ours(1)),
            ("dbr_umem_valid", Ours(1)),
            ("xrc_srq_umem_id", Ours(1)),
            ("xrc_srq_umem_valid", Ours(1)),
        ],
    },
    // Linux counts an XRC receiver among its own QPs, which may use the reserved key.
    Listed { purposes: &["RST2INIT_QP XRC"], fields: &[("rlky", Theirs)] },
    // Only the kernel makes a QP 1, and it lets all its own QPs register memory and use the reserved
    // key, which reaches physical addresses. Ours does neither.
    Listed {
        purposes: &["CREATE_QP QP1", "RST2INIT_QP QP1"],
        fields: &[("fre", Theirs), ("rlky", Theirs)],
    },
    // UCX always asks for the default clock. We choose by capability, as Linux does.
    Listed { purposes: &["CREATE_QP"], fields: &[("ts_format", Theirs)] },
    // Scatter to CQE and the size of a CQE are options, whose defaults differ. UCX sends 0x11 when
    // its CQEs have 64 bytes, and libmlx5 sends 0 with MLX5_SCATTER_TO_CQE=0.
    Listed {
        purposes: &["CREATE_QP", "CREATE_DCT"],
        fields: &[
            ("cs_req", Theirs),
            ("cs_req", Ours(0x11)),
            ("cs_res", Theirs),
            ("cs_res", Ours(0)),
        ],
    },
    Listed { purposes: &["CREATE_CQ compressed"], fields: &[("cqe_sz", Theirs)] },
    // Linux resizes a CQ to a list of pages, and DEVX allows only a umem.
    Listed {
        purposes: &["MODIFY_CQ"],
        fields: &[("cq_umem_id", Ours(1)), ("cq_umem_valid", Ours(1))],
    },
    // The self-test asks for neither right on its indirect keys.
    Listed { purposes: &["CREATE_MKEY indirect"], fields: &[("rr", Theirs), ("a", Theirs)] },
    // Linux makes an empty key and fills it with a UMR. Through VFIO ours carry their pages and are
    // complete at once, with the fields of `mlx5_vfio_reg_mr` in rdma-core.
    Listed {
        purposes: &["CREATE_MKEY MTT"],
        fields: &[
            ("free", Theirs),
            ("umr_en", Theirs),
            ("pg_access", Ours(1)),
            ("translations_octword_actual_size", Ours(1)),
            ("start_addr", Ours(1)),
            ("len", Ours(1)),
            ("lw", Ours(1)),
            ("rr", Ours(1)),
            ("rw", Ours(1)),
            ("a", Ours(1)),
            ("relaxed_ordering_write", Ours(1)),
        ],
    },
    // On RoCE v2, Linux writes a traffic class to both `dscp` and `tclass`, as we do. UCX, whose
    // default class is ours, writes only the first, and the verbs programs here use class 0.
    Listed { purposes: &["INIT2RTR_QP RC"], fields: &[("tclass", Ours(106))] },
    // The probe's peer gives up quickly on a port that is meant not to answer.
    Listed {
        purposes: &["RTR2RTS_QP RC"],
        fields: &[("ack_timeout", Ours(15)), ("retry_count", Ours(1))],
    },
    // Without masked atomics we ask for the standard's. So do Linux and UCX on a card that lacks them.
    Listed { purposes: &["INIT2RTR_QP", "CREATE_DCT"], fields: &[("atomic_mode", Ours(1))] },
    // UCX reorders by default, and forces a level only when told to; we keep order by default. Given
    // the same settings both choose the same bits, as `driver/tests/vectors/dp_ordering.tsv` shows.
    Listed {
        purposes: &["INIT2RTR_QP", "CREATE_DCT"],
        fields: &[
            ("dp_ordering_0", Theirs),
            ("dp_ordering_1", Theirs),
            ("dp_ordering_force", Ours(1)),
        ],
    },
    // The message-based SRQ and its capability page, which no released driver uses.
    Listed { purposes: &["CREATE_RMP LINKED_LIST_STRIDING"], fields: &[("", Unmatched)] },
    Listed { purposes: &["CREATE_QP RC"], fields: &[("qpc_ext", Ours(1))] },
    Listed { purposes: &["QUERY_HCA_CAP"], fields: &[("op_mod", Ours(0x51))] },
    // Our EQ for asynchronous events takes just those that we report. Linux asks for each of them.
    Listed { purposes: &["CREATE_EQ"], fields: &[("event_bitmask", Ours(0x1f_0234 << 64))] },
    // Linux's Ethernet driver sets these. On VFIO the frame size stays, and nothing is multicast.
    Listed {
        purposes: &["MODIFY_NIC_VPORT_CONTEXT"],
        fields: &[("allowed_list_type", Theirs), ("mtu", Theirs), ("promisc", Theirs)],
    },
];
