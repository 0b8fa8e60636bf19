//! What each feature of the driver needs of a card's capabilities.

use std::fmt;

use mlx5_prm::{
    AdvRdmaCap, AtomicCaps, AtomicSize, BitSet, CapType, CmdHcaCap, CmdHcaCap2, DeviceMemCap,
    Field, RoceCap,
};

use super::post_error::LOG_MAX_MESSAGE;

/// What a feature asks of one field.
#[derive(Debug, Clone, Copy)]
pub(super) struct Need {
    pub(super) page: CapType,
    pub(super) field: Field,
    pub(super) allows: fn(u64) -> bool,
    /// What errors call it: upstream's name for the field, or for the set that it is a bit of.
    pub(super) capability: &'static str,
}

impl Need {
    const fn such_that(self, allows: fn(u64) -> bool) -> Self {
        Self { allows, ..self }
    }

    const fn bit_of(self, capability: &'static str) -> Self {
        Self { capability, ..self }
    }
}

/// The field must not be zero.
const fn on(page: CapType, field: Field) -> Need {
    Need { page, field, allows: |value| value != 0, capability: field.name() }
}

const fn general(field: Field) -> Need {
    on(CapType::GENERAL, field)
}

const fn operation(field: Field) -> Need {
    on(CapType::ATOMIC, field).bit_of("atomic_operations")
}

const fn sizes_4_and_8(field: Field) -> Need {
    on(CapType::ATOMIC, field).such_that(|sizes| {
        let sizes = BitSet::from(sizes);
        sizes.contains(AtomicSize::BYTES_4) && sizes.contains(AtomicSize::BYTES_8)
    })
}

const fn message_based(field: Field) -> Need {
    on(CapType::ADV_RDMA, field).bit_of("message_based_qp_and_striding_wq")
}

/// Of the formats that a card may offer for timestamps, only the real-time clock alone will not do.
const fn free_running(formats: Need) -> Need {
    const REAL_TIME_ONLY: u64 = 1;
    formats.such_that(|formats| formats != REAL_TIME_ONLY)
}

const ATOMIC: Need = general(CmdHcaCap::ATOMIC);
const MASKED_SWAP: Need = operation(AtomicCaps::MASKED_COMPARE_SWAP);
const MASKED_ADD: Need = operation(AtomicCaps::MASKED_FETCH_ADD);
const DC: Need = general(CmdHcaCap::DCT);
const XRC: Need = general(CmdHcaCap::XRC);
const SRQ: Need = general(CmdHcaCap::LOG_MAX_RMP);
const ADV_RDMA: Need = general(CmdHcaCap::ADV_RDMA);
const SCATTER: Need = general(CmdHcaCap::SCTR_DATA_CQE);
const COMPRESSION: Need = general(CmdHcaCap::ENHANCED_CQE_COMPRESSION);

macro_rules! features {
    ($($(#[$doc:meta])* $variant:ident = $name:literal $(or $in_errors:literal)?
        [$($need:expr),* $(,)?],)*) => {
        /// Something that the driver can do only on a card with certain capabilities.
        ///
        /// The driver asks this same table before it refuses anything as
        /// [`Unsupported`](crate::Error::Unsupported), so a program can ask first:
        ///
        /// ```
        /// use mlx5::{Device, Feature};
        ///
        /// let device = Device::open("sim:cx5")?;
        /// assert!(device.caps().supports(Feature::Dc));
        /// let denial = device.caps().denial(Feature::RelaxedOrdering).unwrap();
        /// assert_eq!(denial.to_string(), "`relaxed_ordering_write` is 0");
        /// # Ok::<(), mlx5::Error>(())
        /// ```
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Feature {
            $($(#[$doc])* $variant,)*
        }

        impl Feature {
            /// Every feature, in the order in which `mlx5 caps` lists them.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A few words for it, such as `masked atomics`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The `feature` of an `Error::Unsupported`, which programs may compare.
            pub(super) fn name_in_errors(self) -> &'static str {
                match self {
                    $(Self::$variant => [$($in_errors,)? $name][0],)*
                }
            }

            /// A field that announces a page comes before the fields of that page.
            pub(super) fn needs(self) -> &'static [Need] {
                match self {
                    $(Self::$variant => const { &[$($need),*] },)*
                }
            }
        }
    };
}

features! {
    /// Opening a device that the kernel drives.
    Devx = "use beside the kernel (DEVX)"
        [general(CmdHcaCap::LOG_MAX_UCTX), general(CmdHcaCap::LOG_MAX_UMEM)],
    /// Any [`Cq`](crate::Cq).
    CompletionQueues = "completion queues" or "user indices in CQEs"
        [general(CmdHcaCap::CQE_VERSION)],
    /// [`Cq::resize`](crate::Cq::resize).
    CqResize = "resizing of CQs" [general(CmdHcaCap::CQ_RESIZE)],
    /// Messages of [`MAX_MESSAGE`](crate::MAX_MESSAGE) bytes, which every queue pair allows.
    LongMessages = "messages of 1 GiB"
        [general(CmdHcaCap::LOG_MAX_MSG).such_that(|log| log >= LOG_MAX_MESSAGE as u64)],
    /// The [`Rc`](crate::Rc) transport.
    Rc = "RC" [general(CmdHcaCap::RC)],
    /// The [`Ud`](crate::Ud) transport.
    Ud = "UD" [general(CmdHcaCap::UD)],
    /// The [`Dc`](crate::Dc) transport.
    Dc = "DC" [DC],
    /// The [`Uc`](crate::Uc) transport.
    Uc = "UC" [general(CmdHcaCap::UC)],
    /// The [`Xrc`](crate::Xrc) transport, and any [`XrcDomain`](crate::XrcDomain).
    Xrc = "XRC" [XRC, general(CmdHcaCap::LOG_MAX_XRCD)],
    /// [Joining](crate::Qp::join) a multicast group.
    Multicast = "UD multicast"
        [general(CmdHcaCap::UD), general(CmdHcaCap::LOG_MAX_MCG), general(CmdHcaCap::MAX_QP_MCG)],
    /// A DC initiator with [streams](crate::QpBuilder::streams).
    DcStreams = "DC streams"
        [DC, general(CmdHcaCap::LOG_MAX_DCI_STREAM_CHANNELS), general(CmdHcaCap::QPC_EXTENSION)],
    /// DC on a port that is a bond.
    DcOnBonds = "DC on a bond" [DC, general(CmdHcaCap::LAG_DCT)],
    /// RDMA on an Ethernet port.
    Roce = "RoCE" or "RDMA over Ethernet" [general(CmdHcaCap::ROCE)],
    /// Writing a request to the doorbell register; see [`blueflame`](crate::QpBuilder::blueflame).
    BlueFlame = "BlueFlame" [general(CmdHcaCap::BF)],
    /// Compare-and-swap and fetch-and-add.
    Atomics = "atomics"
        [ATOMIC, operation(AtomicCaps::COMPARE_SWAP), operation(AtomicCaps::FETCH_ADD)],
    /// [Masked](crate::Masked) atomics on RC and XRC.
    MaskedAtomicsRc = "masked atomics"
        [ATOMIC, MASKED_SWAP, MASKED_ADD, sizes_4_and_8(AtomicCaps::ATOMIC_SIZE_QP)],
    /// [Masked](crate::Masked) atomics on DC.
    MaskedAtomicsDc = "masked atomics for DC" or "masked atomics"
        [DC, ATOMIC, MASKED_SWAP, MASKED_ADD, sizes_4_and_8(AtomicCaps::ATOMIC_SIZE_DC)],
    /// Any [`Srq`](crate::Srq) or [`Inbox`](crate::Inbox).
    SharedReceiveQueues = "list and cyclic SRQs" or "shared receive queues" [SRQ],
    /// [`Topology::PerPacket`](crate::Topology::PerPacket).
    Striding = "striding SRQs" [SRQ, general(CmdHcaCap::IB_STRIDING_WQ)],
    /// A [`Striding`](crate::Striding) of fewer than 512 strides.
    FewStrides = "buffers of fewer than 512 strides"
        [SRQ, general(CmdHcaCap::EXT_STRIDE_NUM_RANGE)],
    /// [`Topology::MessageBased`](crate::Topology::MessageBased) for RC.
    MessageBasedRc = "message-based SRQs for RC" or "message-based receive" [
        SRQ,
        ADV_RDMA.bit_of("message_based_qp_and_striding_wq"),
        message_based(AdvRdmaCap::MESSAGE_BASED_RC),
        general(CmdHcaCap::QPC_EXTENSION),
    ],
    /// [`Topology::MessageBased`](crate::Topology::MessageBased) for DC.
    MessageBasedDc = "message-based SRQs for DC" [
        SRQ,
        DC,
        ADV_RDMA.bit_of("message_based_qp_and_striding_wq"),
        message_based(AdvRdmaCap::MESSAGE_BASED_DC),
    ],
    /// Short messages and [replies](crate::QpBuilder::replies_in_completions) inside a CQE.
    ScatterToCqe = "scatter to CQE" or "data in completions" [SCATTER],
    /// A DC initiator's replies inside a CQE of 64 bytes.
    ScatterToSmallCqeDc = "DC replies in 64-byte completions"
        [DC, SCATTER, general(CmdHcaCap::DC_REQ_SCAT_DATA_CQE)],
    /// A [compressed](crate::CqBuilder::compressed) CQ with entries of 64 bytes.
    Compression = "CQE compression" [COMPRESSION, general(CmdHcaCap::CQE_COMPRESSION)],
    /// A [compressed](crate::CqBuilder::compressed) CQ with entries of 128 bytes.
    Compression128 = "CQE compression with 128-byte entries" or "CQE compression"
        [COMPRESSION, general(CmdHcaCap::CQE_COMPRESSION_128)],
    /// [`Placement::ReadsAndWrites`](crate::Placement::ReadsAndWrites) on RC.
    AdaptiveRoutingRc = "adaptive routing for RC" [general(CmdHcaCap::DP_ORDERING_OOO_RW_RC)],
    /// [`Placement::ReadsAndWrites`](crate::Placement::ReadsAndWrites) on DC.
    AdaptiveRoutingDc = "adaptive routing for DC" [DC, general(CmdHcaCap::DP_ORDERING_OOO_RW_DC)],
    /// [`Placement::ReadsAndWrites`](crate::Placement::ReadsAndWrites) on XRC.
    AdaptiveRoutingXrc = "adaptive routing for XRC"
        [XRC, general(CmdHcaCap::DP_ORDERING_OOO_RW_XRC)],
    /// [`Placement::All`](crate::Placement::All) on RC.
    DirectPlacementRc = "direct data placement for RC"
        [general(CmdHcaCap::DP_ORDERING_OOO_ALL_RC)],
    /// [`Placement::All`](crate::Placement::All) on DC.
    DirectPlacementDc = "direct data placement for DC"
        [DC, general(CmdHcaCap::DP_ORDERING_OOO_ALL_DC)],
    /// Overriding the adapter's own setting for placement.
    ForcedPlacement = "forcing the placement order"
        [general(CmdHcaCap::HCA_CAP_2), on(CapType::GENERAL_2, CmdHcaCap2::DP_ORDERING_FORCE)],
    /// Learning which of InfiniBand's service levels have adaptive routing.
    AdaptiveLevels = "choosing a service level by its routing" [general(CmdHcaCap::OOO_SL_MASK)],
    /// [`Access::RELAXED_ORDERING`](crate::Access::RELAXED_ORDERING).
    RelaxedOrdering = "PCI relaxed ordering" [general(CmdHcaCap::RELAXED_ORDERING_WRITE)],
    /// Any [`IndirectRegion`](crate::IndirectRegion).
    IndirectKeys = "indirect keys" [general(CmdHcaCap::LOG_MAX_KLM_LIST_SIZE)],
    /// Mapping an indirect region, or binding a [`Window`](crate::Window), by a request.
    KeyRequests = "changing an indirect key"
        [general(CmdHcaCap::UMR_INDIRECT_MKEY_DISABLED).such_that(|disabled| disabled == 0)],
    /// [`Access::REMOTE_ATOMIC`](crate::Access::REMOTE_ATOMIC) in a bind or a map.
    AtomicKeyRequests = "granting atomics by a bind or map"
        [ATOMIC, general(CmdHcaCap::UMR_MODIFY_ATOMIC_DISABLED).such_that(|disabled| disabled == 0)],
    /// [`DeviceMemory`](crate::DeviceMemory).
    DeviceMemory = "device memory"
        [general(CmdHcaCap::DEVICE_MEMORY), on(CapType::DEV_MEM, DeviceMemCap::MEMIC)],
    /// A [`Copier`](crate::Copier).
    DmaCopy = "copying by the DMA engine" [general(CmdHcaCap::DMA_MMO_QP)],
    /// [`Device::clock`](crate::Device::clock), and [timestamps](crate::CqBuilder::timestamps).
    Timestamps = "the clock and timestamps" [
        general(CmdHcaCap::DEVICE_FREQUENCY_KHZ),
        free_running(general(CmdHcaCap::SQ_TS_FORMAT)),
        free_running(on(CapType::ROCE, RoceCap::QP_TS_FORMAT)),
    ],
    /// [`Cq::moderate`](crate::Cq::moderate).
    CqModeration = "CQ moderation" [general(CmdHcaCap::CQ_MODERATION)],
    /// A [padded](crate::CqBuilder::padded) CQ.
    PaddedEntries = "padded 128-byte CQEs" [general(CmdHcaCap::CQE_128_ALWAYS)],
    /// A [`CounterSet`](crate::CounterSet), and [`Device::counters`](crate::Device::counters).
    Counters = "counters" [
        general(CmdHcaCap::MAX_QP_CNT),
        general(CmdHcaCap::VPORT_COUNTERS),
        general(CmdHcaCap::OUT_OF_SEQ_CNT),
        general(CmdHcaCap::RETRANSMISSION_Q_COUNTERS),
        general(CmdHcaCap::ENHANCED_ERROR_Q_COUNTERS),
    ],
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The first field of a card's capabilities that stands in a [`Feature`]'s way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Denial {
    /// The field's name in its layout.
    pub field: &'static str,
    /// What the card has in it.
    pub value: u64,
    pub(super) capability: &'static str,
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` is {}", self.field, self.value)
    }
}
