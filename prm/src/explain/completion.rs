//! WQEs that completed in error.

use core::fmt;

use crate::{CqeSyndrome as Syndrome, Enum, ErrCqe};

/// Where the cause of a failed WQE is most likely to be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Machine {
    /// The machine that got the completion.
    Local,
    /// The other end.
    Peer,
    /// Both ends, which disagree about a key, a length or a right.
    Both,
    /// The other end or the network.
    PeerOrNetwork,
    /// Not this completion, which only follows from an earlier event.
    Earlier,
    /// The syndrome does not say.
    Unknown,
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "this machine",
            Self::Peer => "the peer",
            Self::Both => "both this machine and the peer",
            Self::PeerOrNetwork => "the peer or the network",
            Self::Earlier => "the QP's first error",
            Self::Unknown => "either machine",
        })
    }
}

/// Causes that public reports from real cards found behind particular codes: syndrome, vendor
/// syndrome, hardware syndrome if it told reports apart, and the cause. They are not definitions.
const REPORTED: &[(Syndrome, u8, Option<u8>, &str)] = &[
    (
        Syndrome::LOCAL_LENGTH_ERR,
        0x68,
        Some(0x60),
        "these codes have been seen when an Ethernet send lacked the inline L2 header that the card needs",
    ),
    (
        Syndrome::LOCAL_QP_OP_ERR,
        0x68,
        Some(0x86),
        "these codes have been seen when a UMR's translations were not padded to 64 bytes",
    ),
    (
        Syndrome::LOCAL_PROT_ERR,
        0x51,
        None,
        "these codes have been seen with IOMMU faults and with GPU memory; check the kernel's log",
    ),
    (
        Syndrome::LOCAL_PROT_ERR,
        0x52,
        Some(0x93),
        "these codes have been seen when the key was already freed or invalidated",
    ),
    (
        Syndrome::LOCAL_PROT_ERR,
        0x56,
        None,
        "these codes have been seen with an IOMMU page fault; check the kernel's log",
    ),
    (
        Syndrome::MW_BIND_ERR,
        0x78,
        Some(0x08),
        "these codes have been seen for a UMR on a freed key, and in fast registration",
    ),
    (
        Syndrome::MW_BIND_ERR,
        0x78,
        Some(0x0f),
        "these codes have been seen when a UMR had more entries than its key holds",
    ),
    (
        Syndrome::REMOTE_OP_ERR,
        0x89,
        None,
        "these codes have been seen when the peer failed first; its own error completion has the cause",
    ),
];

const MTUS_DIFFER: &str = "the two ends' MTUs may differ, which several reports confirm";

/// The codes of an error completion, as far as they are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompletionFailure {
    /// The class of the fault.
    pub syndrome: Syndrome,
    /// The vendor's finer code.
    pub vendor_syndrome: Option<u8>,
    /// The hardware's still finer code.
    pub hardware_syndrome: Option<u8>,
}

impl CompletionFailure {
    /// The codes of a CQE.
    pub const fn new(cqe: &ErrCqe) -> Self {
        Self::from_syndrome(cqe.syndrome())
            .with_vendor_syndrome(cqe.vendor_err_synd())
            .with_hardware_syndrome(cqe.hw_err_synd())
    }

    /// For a report that has no whole CQE.
    pub const fn from_syndrome(syndrome: Syndrome) -> Self {
        Self { syndrome, vendor_syndrome: None, hardware_syndrome: None }
    }

    /// Adds the vendor syndrome.
    #[must_use]
    pub const fn with_vendor_syndrome(self, code: u8) -> Self {
        Self { vendor_syndrome: Some(code), ..self }
    }

    /// Adds the hardware syndrome.
    #[must_use]
    pub const fn with_hardware_syndrome(self, code: u8) -> Self {
        Self { hardware_syndrome: Some(code), ..self }
    }

    /// What the syndrome says, as a sentence.
    pub fn meaning(&self) -> &'static str {
        self.syndrome.variant().map_or("The syndrome is not a known one.", |variant| variant.doc())
    }

    /// Where to look for the cause.
    pub const fn machine(&self) -> Machine {
        match self.syndrome {
            Syndrome::LOCAL_LENGTH_ERR
            | Syndrome::LOCAL_QP_OP_ERR
            | Syndrome::LOCAL_PROT_ERR
            | Syndrome::MW_BIND_ERR => Machine::Local,
            Syndrome::LOCAL_ACCESS_ERR
            | Syndrome::REMOTE_INVAL_REQ_ERR
            | Syndrome::REMOTE_ACCESS_ERR => Machine::Both,
            Syndrome::REMOTE_OP_ERR
            | Syndrome::RNR_RETRY_EXC_ERR
            | Syndrome::REMOTE_ABORTED_ERR => Machine::Peer,
            Syndrome::BAD_RESP_ERR | Syndrome::TRANSPORT_RETRY_EXC_ERR => Machine::PeerOrNetwork,
            Syndrome::WR_FLUSH_ERR => Machine::Earlier,
            _ => Machine::Unknown,
        }
    }

    /// Likely causes, the most specific first.
    pub fn hints(&self) -> impl Iterator<Item = &'static str> + use<> {
        let this = *self;
        let reported = REPORTED.iter().filter(move |&&(syndrome, vendor, hardware, _)| {
            let contradicts =
                hardware.zip(this.hardware_syndrome).is_some_and(|(seen, ours)| seen != ours);
            syndrome == this.syndrome && Some(vendor) == this.vendor_syndrome && !contradicts
        });
        reported.map(|report| report.3).chain(self.usual_causes().iter().copied())
    }

    const fn usual_causes(&self) -> &'static [&'static str] {
        match self.syndrome {
            Syndrome::LOCAL_LENGTH_ERR => &[
                "on a receive, the message may be longer than the buffers posted",
                "on a send, it may exceed the port's longest message or, on UD, the MTU",
                MTUS_DIFFER,
            ],
            Syndrome::LOCAL_QP_OP_ERR => &[
                "the opcode may not suit the transport, or the WQE's index, QP number or `ds` may be wrong",
            ],
            Syndrome::LOCAL_PROT_ERR => &[
                "the buffer may lie outside its region, or the `lkey` may be stale or of another protection domain",
                "a receive, read or atomic needs a region with local write access",
            ],
            Syndrome::WR_FLUSH_ERR => &[
                "find the QP's first error completion; if there is none, software or a device event moved the QP to the error state",
            ],
            Syndrome::MW_BIND_ERR => &[
                "the key may be in the wrong state for the change, or the new range or rights may exceed what it allows",
            ],
            Syndrome::BAD_RESP_ERR => {
                &["the two ends may disagree on the MTU or on packet sequence numbers"]
            }
            Syndrome::LOCAL_ACCESS_ERR => &[
                "the peer may have written with an `rkey` or a range that this machine does not allow",
            ],
            Syndrome::REMOTE_INVAL_REQ_ERR => &[
                "the peer's receive buffer may be too short, or its QP may not allow this operation",
                "an atomic may be misaligned, or more reads may be outstanding than the peer allows",
                MTUS_DIFFER,
            ],
            Syndrome::REMOTE_ACCESS_ERR => &[
                "the `rkey` may be stale, the range may lie outside its region, or the region may lack the right",
            ],
            Syndrome::REMOTE_OP_ERR => &["the peer's receive WQE may name a bad buffer"],
            Syndrome::TRANSPORT_RETRY_EXC_ERR => &[
                "the peer's process may have ended, or its QP may be in error or not yet connected",
                "the address, GID index, MTU or starting sequence number may be wrong, or the link down or dropping packets",
            ],
            Syndrome::RNR_RETRY_EXC_ERR => {
                &["the peer may post receives too late; an RNR retry count of 7 waits without end"]
            }
            Syndrome::REMOTE_ABORTED_ERR => {
                &["the sender may have failed in the middle of a message"]
            }
            _ => &[],
        }
    }
}

impl fmt::Display for CompletionFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (syndrome {:#x}", self.syndrome, self.syndrome.raw())?;
        for (name, code) in [("vendor", self.vendor_syndrome), ("hardware", self.hardware_syndrome)]
        {
            if let Some(code) = code {
                write!(f, ", {name} {code:#x}")?;
            }
        }
        write!(f, "). {} Look at {}.", self.meaning(), self.machine())?;
        super::write_hints(f, self.hints())
    }
}

impl core::error::Error for CompletionFailure {}
