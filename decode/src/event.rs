//! Asynchronous events: what a card reports of a queue, a port or itself outside any completion.

use std::fmt::{self, Display, Formatter};

use mlx5_prm::explain::{CompletionFailure, Machine};
use mlx5_prm::{CqErrorSyndrome, CqeSyndrome, Enum};

use crate::failure::{Explanation, Failure};
use crate::fields::{Fields, known};

/// One kind of event.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Kind {
    /// Its value in `enum ibv_event_type`, which is the same as the kernel's `enum ib_event_type`.
    pub(crate) number: Option<u64>,
    /// The constant's name after `IBV_EVENT_`.
    pub(crate) constant: &'static str,
    /// The words of libibverbs, Linux or UCX that nothing but RDMA is likely to print.
    pub(crate) names: &'static [&'static str],
    /// Their other words, which count only in a sentence that speaks of an event.
    pub(crate) vague_names: &'static [&'static str],
    /// `None` if it is no error.
    explanation: Option<Explanation>,
}

const fn news(number: u64, constant: &'static str, vague_names: &'static [&'static str]) -> Kind {
    Kind { number: Some(number), constant, names: &[], vague_names, explanation: None }
}

const fn error(kind: Kind, names: &'static [&'static str], explanation: Explanation) -> Kind {
    Kind { names, explanation: Some(explanation), ..kind }
}

const MTU: &str = "the two ends' MTUs may differ, which several reports confirm";
const FULL_CQ: &str = "the CQ may be too small for the queues that share it, or polled too seldom";
const STALE_KEY: &str = "the peer's `rkey` may be stale, the range may lie outside its region, or the region may lack the right";
const KERNEL_LOG: &str = "the kernel's log may have the syndrome, in a line with `QP n error`";

const OVERRUN: Explanation =
    Explanation::local("The CQ overran: a completion came while it was full.", &[FULL_CQ]);
const CQ_ACCESS: Explanation = Explanation::local(
    "The card could not write to the CQ's memory.",
    &["the CQ's memory may have been freed or unmapped; look for IOMMU faults"],
);
const QUEUE_FATAL: Explanation = Explanation::local(
    "A queue failed in a way that no completion could report.",
    &["its CQ may have overrun, or its ring may be damaged or unmapped", KERNEL_LOG],
);
const PEER_REFUSED: Explanation = Explanation {
    meaning: "This machine refused the peer access to its memory.",
    machine: Machine::Both,
    hints: &[STALE_KEY, MTU, KERNEL_LOG],
};

pub(crate) const CQ_ERROR: &Kind = &KINDS[0];

pub(crate) const KINDS: &[Kind] = &[
    error(
        news(0, "cq err", &["cq error"]),
        &[],
        Explanation::local("A CQ overran, or the card could not write to it.", &[FULL_CQ]),
    ),
    error(
        news(1, "qp fatal", &[]),
        &["local work queue catastrophic error", "qp fatal error"],
        QUEUE_FATAL,
    ),
    error(
        news(2, "qp req err", &["dct requester error"]),
        &["invalid request local work queue error", "qp request error"],
        Explanation {
            meaning: "The peer sent a request that this QP could not accept.",
            machine: Machine::Both,
            hints: &[
                "the QP may not allow the operation, or more reads may be outstanding than it serves",
                MTU,
            ],
        },
    ),
    error(
        news(3, "qp access err", &["dct access error"]),
        &["local access violation work queue error", "qp access error"],
        PEER_REFUSED,
    ),
    news(4, "comm est", &["communication established"]),
    news(5, "sq drained", &["send queue drained"]),
    news(6, "path mig", &["path migrated", "path migration successful"]),
    error(
        news(7, "path mig err", &["path migration request error", "path migration error"]),
        &[],
        Explanation {
            meaning: "A QP could not move to its alternate path.",
            machine: Machine::Both,
            hints: &["the two ends' alternate paths may not match"],
        },
    ),
    error(
        news(8, "device fatal", &["device fatal error"]),
        &["local catastrophic error"],
        Explanation::local(
            "The card failed or was reset, and all its queues are lost.",
            &["look for a health report or a PCI error in the kernel's log"],
        ),
    ),
    news(9, "port active", &["port active"]),
    error(
        news(10, "port err", &["port error"]),
        &[],
        Explanation::local(
            "The port's link went down.",
            &[
                "check the cable and the switch's port; a link that flaps also reports `port active`",
            ],
        ),
    ),
    news(11, "lid change", &["lid change"]),
    news(12, "pkey change", &["p key change"]),
    news(13, "sm change", &["sm change"]),
    error(news(14, "srq err", &["srq error"]), &["srq catastrophic error"], QUEUE_FATAL),
    news(15, "srq limit reached", &["srq limit reached"]),
    news(16, "qp last wqe reached", &["last wqe reached", "srq attached"]),
    news(17, "client reregister", &["client reregistration", "client reregister"]),
    news(18, "gid change", &["gid table change", "gid changed"]),
    error(news(19, "wq fatal", &["wq fatal"]), &[], QUEUE_FATAL),
    news(20, "device speed change", &["device link speed change"]),
    error(
        Kind { number: None, ..news(0, "dct key violation", &[]) },
        &["dct key violation"],
        Explanation {
            meaning: "A request came to a DC target with the wrong access key.",
            machine: Machine::Both,
            hints: &["the peer may hold the address of an earlier target that had this number"],
        },
    ),
];

/// An event, as far as a message gives it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Event {
    pub(crate) kind: Option<&'static Kind>,
    /// The number of an event of no known kind.
    pub(crate) number: Option<u64>,
    pub(crate) qpn: Option<u64>,
    pub(crate) cqn: Option<u64>,
    pub(crate) port: Option<u64>,
    pub(crate) cq_syndrome: Option<CqErrorSyndrome>,
    /// The syndrome that a failed QP holds, which is a CQE's.
    pub(crate) qp_syndrome: Option<CompletionFailure>,
    /// That QP's finer codes.
    pub(crate) codes: Fields,
}

impl Event {
    pub(crate) fn failure(&self) -> Option<Failure> {
        let explanation = match (self.qp_syndrome, self.cq_syndrome) {
            // Public reports show these two at a responder whose peer had a remote access error.
            (
                Some(CompletionFailure {
                    syndrome: CqeSyndrome::LOCAL_PROT_ERR,
                    vendor_syndrome: Some(0x3a | 0x3b),
                    ..
                }),
                _,
            ) => Explanation { hints: &[STALE_KEY], ..PEER_REFUSED },
            (Some(failure), _) if failure.syndrome.variant().is_some() => {
                return Some(Failure::Completion(failure));
            }
            (_, Some(CqErrorSyndrome::OVERRUN)) => OVERRUN,
            (_, Some(CqErrorSyndrome::ACCESS_VIOLATION)) => CQ_ACCESS,
            _ if !self.codes.is_empty() => Explanation {
                meaning: "The QP went into the error state, for a reason that the kernel could not name.",
                machine: Machine::Unknown,
                hints: &["look for a CQ error just before it, and for the peer's error completion"],
            },
            _ => self.kind?.explanation?,
        };
        Some(Failure::Other(explanation))
    }

    pub(crate) fn fields(&self) -> Fields {
        let qp_syndrome = self.qp_syndrome.map(|failure| failure.syndrome.to_u64());
        let mut fields = known([
            ("event", self.kind.map_or(self.number, |kind| kind.number)),
            ("qpn", self.qpn),
            ("cqn", self.cqn),
            ("port", self.port),
            ("syndrome", self.cq_syndrome.map(Enum::to_u64).or(qp_syndrome)),
        ]);
        fields.extend(&self.codes);
        fields
    }
}

impl Display for Event {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (self.kind, self.number) {
            (Some(kind), _) => {
                write!(f, "event {}", kind.constant.replace(' ', "_").to_ascii_uppercase())?;
            }
            (None, Some(number)) => write!(f, "event {number}")?,
            (None, None) => f.write_str("an error event")?,
        }
        match (self.qpn, self.cqn, self.port) {
            (Some(qpn), ..) => write!(f, " on QP {qpn:#x}")?,
            (_, Some(cqn), _) => write!(f, " on CQ {cqn:#x}")?,
            (.., Some(port)) => write!(f, " at port {port}")?,
            _ => {}
        }
        if let Some(syndrome) = self.cq_syndrome {
            write!(f, ", syndrome {syndrome}")?;
        }
        if let Some(failure) = self.qp_syndrome {
            write!(f, ", syndrome {}", failure.syndrome)?;
        }
        self.codes.iter().try_for_each(|(name, code)| write!(f, ", {name} {code:#x}"))
    }
}
