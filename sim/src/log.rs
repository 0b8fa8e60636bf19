//! What a function tells its observer: broken rules, and a trace of its work.

use std::fmt::{self, Display, Formatter};
use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_prm::cqe::Cqe;
use mlx5_prm::reflect::{self, LayoutInfo};
use mlx5_prm::wqe::{SendWqe, Transport};
use mlx5_prm::{CommandIn, CommandOut, Layout, rt};
use zerocopy::FromBytes;

use crate::refusal::Refusal;

/// Later violations are not kept.
const MAX_VIOLATIONS: usize = 1024;

/// A rule of the hardware interface that the driver broke, where a card might give no sign.
///
/// ```
/// use mlx5_sim::{Fabric, Profile};
///
/// let function = Fabric::stepped(1).add(Profile::cx8());
/// function.config_write(4, &[0b110]); // Memory space and bus mastering.
/// // SAFETY: no memory is mapped.
/// unsafe { function.bar_write(0x10_800, &[1; 8]) };
/// let violations = function.take_violations();
/// assert_eq!(violations[0].to_string(), "a write to UAR 0x10, which is not allocated");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(String);

/// One line of a function's trace. `Display` decodes it.
///
/// ```
/// use mlx5_sim::{Fabric, Profile, Record};
///
/// let function = Fabric::threaded().add(Profile::cx8());
/// function.set_trace(|record| {
///     if !matches!(record, Record::Command { refusal: None, .. }) {
///         eprintln!("{record}");
///     }
/// });
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Record<'a> {
    /// A command was carried out or refused.
    #[non_exhaustive]
    Command {
        /// What the driver sent.
        input: &'a [u8],
        /// What the firmware answered.
        output: &'a [u8],
        /// Why, if it refused.
        refusal: Option<Refusal>,
    },
    /// A send WQE was taken from its ring.
    #[non_exhaustive]
    Wqe {
        /// The kind of its queue.
        transport: Transport,
        /// The WQE.
        bytes: &'a [u8],
    },
    /// An entry was written to a CQ.
    #[non_exhaustive]
    Cqe {
        /// The CQ's number.
        cqn: u32,
        /// The entry.
        bytes: &'a [u8],
    },
    /// The driver broke a rule.
    Violation(&'a Violation),
}

impl Display for Record<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Command { input, output, refusal } => {
                let opcode = header::<CommandIn>(input).opcode();
                let layouts = reflect::command(opcode).map(|known| (known.input(), known.output()));
                let (asked, answered) = layouts.unwrap_or((CommandIn::INFO, CommandOut::INFO));
                write!(f, "command {opcode} {}", fields(asked, input))?;
                match refusal {
                    Some(refusal) => write!(f, " refused: {refusal}"),
                    None => write!(f, " -> {}", fields(answered, output)),
                }
            }
            Self::Wqe { transport, bytes } => match SendWqe::parse(bytes, transport) {
                Ok(wqe) => write!(f, "wqe {wqe}"),
                Err(error) => write!(f, "wqe {bytes:02x?}: {error}"),
            },
            Self::Cqe { cqn, bytes } => match Cqe::parse(bytes) {
                Ok(cqe) => write!(f, "cqe on {cqn:#x}: {cqe}"),
                Err(error) => write!(f, "cqe on {cqn:#x}: {error}"),
            },
            Self::Violation(violation) => write!(f, "violation: {violation}"),
        }
    }
}

/// The fields of a layout that are set in `bytes`, which may end before it does.
fn fields(layout: &'static LayoutInfo, bytes: &[u8]) -> impl Display {
    let mut padded = bytes.to_vec();
    padded.resize(layout.bits() / 8, 0);
    fmt::from_fn(move |f| rt::fmt_layout(layout, &padded, f))
}

/// The start of `bytes`, which may end before the header does.
pub(crate) fn header<T: Layout>(bytes: &[u8]) -> T {
    let mut padded = bytes[..bytes.len().min(size_of::<T>())].to_vec();
    padded.resize(size_of::<T>(), 0);
    <T as FromBytes>::read_from_bytes(&padded).unwrap_or_default()
}

/// Calls the user's code, and gives `None` if it panics. Unwinding would leave the model halfway
/// through a step, and would have a driver free memory that is still mapped.
pub(crate) fn contain<T>(callback: impl FnOnce() -> T) -> Option<T> {
    // Dropping the payload could panic again.
    catch_unwind(AssertUnwindSafe(callback)).map_err(std::mem::forget).ok()
}

pub(crate) type Tracer = Box<dyn FnMut(Record<'_>) + Send>;

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) tracer: Option<Tracer>,
    pub(crate) violations: Vec<Violation>,
}

impl Log {
    pub(crate) fn trace(&mut self, record: Record<'_>) {
        if let Some(tracer) = &mut self.tracer
            && contain(|| tracer(record)).is_none()
        {
            self.keep(Violation("the tracer panicked".into()));
        }
    }

    #[cold]
    pub(crate) fn violation(&mut self, what: impl Display) {
        let violation = Violation(what.to_string());
        self.trace(Record::Violation(&violation));
        self.keep(violation);
    }

    fn keep(&mut self, violation: Violation) {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(violation);
        }
    }
}
