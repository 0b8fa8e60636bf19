//! What kind of error an [`Error`] is, and the figures behind a refused argument.
//!
//! Programs match `Error::InvalidArgument(text)` on these refusals, so the text is all that the
//! error can hold. Each detail therefore has one [`Form`], by which it is both written and read
//! back. That needs no table on the side, and so lasts as long as the error does.

use std::fmt::{Display, Write};

use mlx5_prm::CommandStatus;

use super::error::Error;

/// The class of an [`Error`], by what a program can do about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, in a way that has no kind of its own.
    InvalidArgument,
    /// A value is above what the device or the protocol allows; see [`Detail::LimitExceeded`].
    LimitExceeded,
    /// The CQ has too few free entries; see [`Detail::CqTooSmall`].
    CqTooSmall,
    /// A CQ has overrun or otherwise stopped, and completes nothing more.
    CqStopped,
    /// The queue still has work, and the call can succeed later; see [`Detail::Outstanding`].
    Busy,
    /// Bytes are not the form of what they were read as.
    InvalidData,
    /// The device, the kernel or the libraries cannot do this.
    Unsupported,
    /// Firmware has no more objects of this kind, or the process may pin no more memory.
    OutOfResources,
    /// Firmware or the kernel refused a command for another reason.
    CommandRefused,
    /// There is no such device.
    NotFound,
    /// The device is there, but this process may not have it.
    PermissionDenied,
    /// The port has no usable address, or no way to the peer.
    Unreachable,
    /// A peer refused to connect.
    Rejected,
    /// The device, or a peer, did not answer in time.
    TimedOut,
    /// The device has failed, or belongs to the parent process. Open it again.
    DeviceLost,
    /// A request was not posted.
    Post,
    /// A request or receive completed with an error.
    Completion,
    /// The operating system refused.
    Io,
}

/// The particulars of an [`Error`]; see [`Error::detail`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Detail<'a> {
    /// A queue could not reserve its entries in a CQ.
    #[non_exhaustive]
    CqTooSmall {
        /// The entries that the queue needs.
        needed: u64,
        /// The entries that no other queue has reserved.
        free: u64,
        /// All the entries of the CQ.
        capacity: u64,
        /// Whether emptying the CQ will free enough, because dropped queues hold them.
        polling_helps: bool,
    },
    /// A value is too large.
    #[non_exhaustive]
    LimitExceeded {
        /// What has the value: the name of an option, or a few words.
        what: &'a str,
        /// What was asked for.
        value: u64,
        /// The most that can be had.
        limit: u64,
        /// The capability field that sets the limit, unless it is the same on every card.
        capability: Option<&'a str>,
    },
    /// A value is too small.
    #[non_exhaustive]
    BelowMinimum {
        /// What has the value.
        what: &'a str,
        /// The least that it may be.
        minimum: u64,
    },
    /// The device lacks a capability. Of several that would each have done, this is the first.
    #[non_exhaustive]
    MissingCapability {
        /// The capability field. A `*` in it stands for the transport.
        capability: &'a str,
    },
    /// A queue pair must first be rid of some work.
    Outstanding(Work),
}

/// What keeps a queue pair from being reset or recovered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Work {
    /// Requests: poll the CQ until [`Qp::drain`](crate::Qp::drain) is true.
    Requests,
    /// Receives: [fail](crate::Qp::fail) the queue pair, and poll the CQ.
    Receives,
    /// Failed requests that are kept for [`replay`](crate::replay): take them.
    FailedRequests,
}

impl Work {
    const ALL: [Self; 3] = [Self::Requests, Self::Receives, Self::FailedRequests];

    /// What a message that is about this work ends with.
    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::Requests => "requests are outstanding; poll the CQ until `drain` is true",
            Self::Receives => "receives are outstanding; fail the QP and poll the CQ until none is",
            Self::FailedRequests => "it holds failed requests; take them with `take_outstanding`",
        }
    }
}

/// A message with `N` blanks, each written `{}`.
struct Form<const N: usize>(&'static str);

const CQ_TOO_SMALL: Form<4> =
    Form("the queue needs {} entries of its CQ, which has {} of {} free; {}");
const POLL_IT: &str = "poll it until it is empty, to free those of dropped queues";
const DEVICE_LIMIT: Form<4> = Form("{} is {}, and can be at most {} (capability `{}`)");
const FIXED_LIMIT: Form<3> = Form("{} is {}, and can be at most {}");
const KEY_PARTS: Form<4> = Form("{} takes 1 to {} parts (capability `{}`), and not {}");
const FROM_ONE: Form<3> = Form("{} is 1 to {}, not {}");
const TOO_LONG: Form<4> = Form("{} is {} bytes, but {} only {}");
const MINIMUM: Form<2> = Form("{} is at least {}");
const LACKS: Form<3> = Form("{}the device lacks capability `{}`{}");
const MALFORMED: Form<2> = Form("not a valid {}: {}");

impl<const N: usize> Form<N> {
    fn fill(&self, values: [&dyn Display; N]) -> String {
        let mut pieces = self.0.split("{}");
        let mut text = String::from(pieces.next().unwrap_or_default());
        for (value, piece) in values.into_iter().zip(pieces) {
            write!(text, "{value}{piece}").expect("a string takes any text");
        }
        text
    }

    /// What is in the blanks, if `text` has this form.
    fn read<'a>(&self, text: &'a str) -> Option<[&'a str; N]> {
        let mut pieces = self.0.split("{}");
        let mut rest = text.strip_prefix(pieces.next()?)?;
        let mut values = [""; N];
        for (value, piece) in values.iter_mut().zip(pieces) {
            (*value, rest) = if piece.is_empty() { (rest, "") } else { rest.split_once(piece)? };
        }
        rest.is_empty().then_some(values)
    }
}

impl<'a> Detail<'a> {
    fn read(text: &'a str) -> Option<Self> {
        let limit = |what, value: &str, limit: &str, capability| {
            Some(match (value.parse().ok()?, limit.parse().ok()?) {
                (0, _) => Self::BelowMinimum { what, minimum: 1 },
                (value, limit) => Self::LimitExceeded { what, value, limit, capability },
            })
        };
        if let Some([needed, free, capacity, advice]) = CQ_TOO_SMALL.read(text) {
            Some(Self::CqTooSmall {
                needed: needed.parse().ok()?,
                free: free.parse().ok()?,
                capacity: capacity.parse().ok()?,
                polling_helps: advice == POLL_IT,
            })
        } else if let Some([what, value, most, capability]) = DEVICE_LIMIT.read(text) {
            limit(what, value, most, Some(capability))
        } else if let Some([what, value, most]) = FIXED_LIMIT.read(text) {
            limit(what, value, most, None)
        } else if let Some([what, most, capability, value]) = KEY_PARTS.read(text) {
            limit(what, value, most, Some(capability))
        } else if let Some([what, most, value]) = FROM_ONE.read(text) {
            limit(what, value, most, None)
        } else if let Some([what, value, _, most]) = TOO_LONG.read(text) {
            limit(what, value, most, None)
        } else if let Some([_, capability, _]) = LACKS.read(text) {
            Some(Self::MissingCapability { capability })
        } else if let Some([what, minimum]) = MINIMUM.read(text) {
            Some(Self::BelowMinimum { what, minimum: minimum.parse().ok()? })
        } else {
            Work::ALL.into_iter().find(|work| text.ends_with(work.advice())).map(Self::Outstanding)
        }
    }
}

impl Error {
    /// Its class, for a program that decides what to do next.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::InvalidArgument(text) => match self.detail() {
                Some(Detail::CqTooSmall { .. }) => ErrorKind::CqTooSmall,
                Some(Detail::LimitExceeded { .. }) => ErrorKind::LimitExceeded,
                Some(Detail::MissingCapability { .. }) => ErrorKind::Unsupported,
                Some(Detail::Outstanding(_)) => ErrorKind::Busy,
                None if MALFORMED.read(text).is_some() => ErrorKind::InvalidData,
                Some(Detail::BelowMinimum { .. }) | None => ErrorKind::InvalidArgument,
            },
            Self::Command {
                status: CommandStatus::NO_RESOURCES | CommandStatus::EXCEED_LIMIT,
                ..
            }
            | Self::MemlockLimit { .. } => ErrorKind::OutOfResources,
            Self::Command { .. } | Self::Undelivered { .. } | Self::NotPermitted { .. } => {
                ErrorKind::CommandRefused
            }
            Self::Unsupported { .. } | Self::MissingLibrary { .. } | Self::DevxDisabled { .. } => {
                ErrorKind::Unsupported
            }
            Self::NoDevice { .. } => ErrorKind::NotFound,
            Self::PermissionDenied { .. } | Self::NotAssignable { .. } => {
                ErrorKind::PermissionDenied
            }
            Self::Address(_) => ErrorKind::Unreachable,
            Self::Rejected { .. } => ErrorKind::Rejected,
            Self::Timeout { .. } => ErrorKind::TimedOut,
            Self::Fatal(_) | Self::Forked => ErrorKind::DeviceLost,
            Self::CqOverrun { .. } | Self::CqFatal { .. } => ErrorKind::CqStopped,
            Self::Post(_) => ErrorKind::Post,
            Self::Completion(_) => ErrorKind::Completion,
            Self::Io { .. } => ErrorKind::Io,
        }
    }

    /// The figures behind an [`Error::InvalidArgument`] or [`Error::Unsupported`], if it has any.
    /// The other variants have theirs as fields.
    ///
    /// The details travel in the text of `InvalidArgument`, from which this reads them. The wording
    /// may change, so do not read it yourself.
    ///
    /// ```
    /// use mlx5::{Cq, Detail, Device, Pd, QpBuilder};
    ///
    /// let device = Device::open("sim")?;
    /// let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 16)?);
    /// let error = QpBuilder::rc(&pd, &cq).send_depth(500).create_send_only().unwrap_err();
    /// let Some(Detail::CqTooSmall { needed, .. }) = error.detail() else { return Err(error) };
    /// let cq = Cq::new(&device, needed as u32)?;
    /// QpBuilder::rc(&pd, &cq).send_depth(500).create_send_only()?;
    /// # Ok::<(), mlx5::Error>(())
    /// ```
    pub fn detail(&self) -> Option<Detail<'_>> {
        match self {
            Self::InvalidArgument(text) => Detail::read(text),
            Self::Unsupported { capability, .. } => Some(Detail::MissingCapability { capability }),
            _ => None,
        }
    }

    /// A CQ lacks `needed` entries. Dropped queues hold `leaving` more than are `free`.
    pub(crate) fn cq_too_small(needed: u64, free: u64, capacity: u64, leaving: u64) -> Self {
        let advice =
            if needed <= free + leaving { POLL_IT } else { "resize it, or create a larger one" };
        Self::invalid(CQ_TOO_SMALL.fill([&needed, &free, &capacity, &advice]))
    }

    pub(crate) fn over_limit(what: &str, value: u64, most: u64, capability: Option<&str>) -> Self {
        Self::invalid(match capability {
            Some(capability) => DEVICE_LIMIT.fill([&what, &value, &most, &capability]),
            None => FIXED_LIMIT.fill([&what, &value, &most]),
        })
    }

    pub(crate) fn at_least(what: &str, minimum: u64) -> Self {
        Self::invalid(MINIMUM.fill([&what, &minimum]))
    }

    pub(crate) fn outstanding(work: Work) -> Self {
        Self::invalid(work.advice())
    }

    pub(crate) fn key_parts(parts: usize, most: u64, capability: &str) -> Self {
        Self::invalid(KEY_PARTS.fill([&"an indirect key", &most, &capability, &parts]))
    }

    /// A `value` is not from 1 to `most`.
    pub(crate) fn not_from_one(what: &str, value: u64, most: u64) -> Self {
        Self::invalid(FROM_ONE.fill([&what, &most, &value]))
    }

    /// `what` has more bytes than the `most` that `holder`, which ends in a verb, does.
    pub(crate) fn too_long(what: &str, bytes: u64, holder: &str, most: u64) -> Self {
        Self::invalid(TOO_LONG.fill([&what, &bytes, &holder, &most]))
    }

    /// Bytes are not a `what`.
    pub(crate) fn malformed(what: &str, why: impl Display) -> Self {
        Self::invalid(MALFORMED.fill([&what, &why]))
    }
}

/// The clause that gives a longer message a [`Detail::MissingCapability`].
pub(super) fn lacks(capability: &str) -> String {
    LACKS.fill([&"", &capability, &""])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_detail_reads_back_as_it_was_written() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let [a, b, c] = [(); 3].map(|()| 1 + (rng.u64(..) >> rng.u32(2..64)));
            let what = ["psn", "send_depth, at this size of request,"][rng.usize(..2)];
            let capability = rng.bool().then_some("log_max_qp_sz");
            let work = Work::ALL[rng.usize(..3)];
            let limit = |what, value, capability| Detail::LimitExceeded {
                what,
                value,
                limit: b,
                capability,
            };
            for (error, detail) in [
                (
                    Error::cq_too_small(a, b, c, 7),
                    Detail::CqTooSmall {
                        needed: a,
                        free: b,
                        capacity: c,
                        polling_helps: a <= b + 7,
                    },
                ),
                (Error::over_limit(what, a, b, capability), limit(what, a, capability)),
                (Error::at_least(what, a), Detail::BelowMinimum { what, minimum: a }),
                (Error::key_parts(9, b, "x"), limit("an indirect key", 9, Some("x"))),
                (Error::not_from_one(what, a, b), limit(what, a, None)),
                (Error::not_from_one(what, 0, b), Detail::BelowMinimum { what, minimum: 1 }),
                (Error::too_long(what, a, "it holds", b), limit(what, a, None)),
                (
                    Error::invalid(format!("list: {}; more", lacks("bf"))),
                    Detail::MissingCapability { capability: "bf" },
                ),
                (Error::outstanding(work), Detail::Outstanding(work)),
            ] {
                assert_eq!(error.detail(), Some(detail), "{error}");
            }
        }
    }

    #[test]
    fn other_texts_have_no_detail() {
        for text in
            ["", "x is y, and can be at most z", "the queue needs 1 entries", "a is at least"]
        {
            let error = Error::invalid(text);
            assert_eq!((error.kind(), error.detail()), (ErrorKind::InvalidArgument, None));
        }
    }
}
