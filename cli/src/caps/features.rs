//! Which of the driver's features a card's current capabilities allow.

use std::fmt;

use mlx5::sim::Profile;
use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::{AdvRdmaCap, AtomicCaps, CapType, CmdHcaCap, CmdHcaCap2, Field};

/// What a feature asks of one field.
#[derive(Clone, Copy)]
struct Need {
    page: CapType,
    field: Field,
    allows: fn(u64) -> bool,
}

impl Need {
    const fn such_that(self, allows: fn(u64) -> bool) -> Self {
        Self { allows, ..self }
    }
}

/// The field must not be zero.
const fn on(page: CapType, field: Field) -> Need {
    Need { page, field, allows: |value| value != 0 }
}

const fn general(field: Field) -> Need {
    on(CapType::GENERAL, field)
}

const ATOMIC: Need = general(CmdHcaCap::ATOMIC);
const DC: Need = general(CmdHcaCap::DCT);
const SRQ: Need = general(CmdHcaCap::LOG_MAX_RMP);
const ADV_RDMA: Need = general(CmdHcaCap::ADV_RDMA);

/// A field that announces a page comes before the fields of that page.
#[rustfmt::skip]
const FEATURES: &[(&str, &[Need])] = &[
    ("use beside the kernel (DEVX)", &[general(CmdHcaCap::LOG_MAX_UCTX), general(CmdHcaCap::LOG_MAX_UMEM)]),
    ("completion queues", &[general(CmdHcaCap::CQE_VERSION)]),
    ("messages of 1 GiB", &[general(CmdHcaCap::LOG_MAX_MSG).such_that(|log| log >= 30)]),
    ("RC", &[general(CmdHcaCap::RC)]),
    ("UD", &[general(CmdHcaCap::UD)]),
    ("DC", &[DC]),
    ("RoCE", &[general(CmdHcaCap::ROCE)]),
    ("BlueFlame", &[general(CmdHcaCap::BF)]),
    ("atomics", &[
        ATOMIC,
        on(CapType::ATOMIC, AtomicCaps::COMPARE_SWAP),
        on(CapType::ATOMIC, AtomicCaps::FETCH_ADD),
    ]),
    ("masked atomics", &[
        ATOMIC,
        on(CapType::ATOMIC, AtomicCaps::MASKED_COMPARE_SWAP),
        on(CapType::ATOMIC, AtomicCaps::MASKED_FETCH_ADD),
        on(CapType::ATOMIC, AtomicCaps::ATOMIC_SIZE_QP).such_that(|sizes| sizes & (4 | 8) == 4 | 8),
    ]),
    ("list and cyclic SRQs", &[SRQ]),
    ("striding SRQs", &[SRQ, general(CmdHcaCap::IB_STRIDING_WQ)]),
    ("buffers of fewer than 512 strides", &[SRQ, general(CmdHcaCap::EXT_STRIDE_NUM_RANGE)]),
    ("message-based SRQs for RC", &[
        SRQ,
        ADV_RDMA,
        on(CapType::ADV_RDMA, AdvRdmaCap::MESSAGE_BASED_RC),
        general(CmdHcaCap::QPC_EXTENSION),
    ]),
    ("message-based SRQs for DC", &[SRQ, DC, ADV_RDMA, on(CapType::ADV_RDMA, AdvRdmaCap::MESSAGE_BASED_DC)]),
    ("scatter to CQE", &[general(CmdHcaCap::SCTR_DATA_CQE)]),
    ("CQE compression", &[general(CmdHcaCap::ENHANCED_CQE_COMPRESSION), general(CmdHcaCap::CQE_COMPRESSION)]),
    ("adaptive routing for RC", &[general(CmdHcaCap::DP_ORDERING_OOO_RW_RC)]),
    ("adaptive routing for DC", &[DC, general(CmdHcaCap::DP_ORDERING_OOO_RW_DC)]),
    ("direct data placement for RC", &[general(CmdHcaCap::DP_ORDERING_OOO_ALL_RC)]),
    ("direct data placement for DC", &[DC, general(CmdHcaCap::DP_ORDERING_OOO_ALL_DC)]),
    ("forcing the placement order", &[
        general(CmdHcaCap::HCA_CAP_2),
        on(CapType::GENERAL_2, CmdHcaCap2::DP_ORDERING_FORCE),
    ]),
    ("PCI relaxed ordering", &[general(CmdHcaCap::RELAXED_ORDERING_WRITE)]),
    ("indirect keys", &[general(CmdHcaCap::LOG_MAX_KLM_LIST_SIZE)]),
    ("changing an indirect key", &[general(CmdHcaCap::UMR_INDIRECT_MKEY_DISABLED).such_that(|it| it == 0)]),
];

/// The first field that stands in a feature's way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Denial {
    pub(super) field: &'static str,
    value: u64,
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` is {}", self.field, self.value)
    }
}

/// Each feature's name, and why the card lacks it if it does.
pub(super) fn summary(card: &Profile) -> impl Iterator<Item = (&'static str, Option<Denial>)> {
    let denial = |need: &Need| {
        let value =
            card.page(need.page).and_then(|(current, _)| need.field.read(current.as_bytes()));
        let value = value.unwrap_or(0);
        (!(need.allows)(value)).then_some(Denial { field: need.field.name(), value })
    };
    FEATURES.iter().map(move |(name, needs)| (*name, needs.iter().find_map(denial)))
}
