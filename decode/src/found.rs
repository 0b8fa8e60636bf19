//! What the decoder finds.

use std::fmt::{self, Display, Formatter};

use mlx5_codegen::{Schema, Value};
use mlx5_prm::{CommandOpcode, Enum};

use crate::command::{Mailbox, Refusal};
use crate::completion::Completion;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::failure::{Failure, NO_ANSWER};
use crate::fields::{Fields, Notes};
use crate::health::Health;
use crate::origin::Origin;
use crate::wqe::Wqe;

#[derive(Debug)]
pub(crate) struct Found {
    /// Where it starts in a log.
    pub(crate) line: Option<u64>,
    pub(crate) origin: Origin,
    pub(crate) body: Body,
    pub(crate) notes: Notes,
}

#[derive(Debug)]
pub(crate) enum Body {
    Cqe(Completion),
    Wqe(Wqe),
    Mailbox(Mailbox),
    Refusal(Refusal),
    /// A command that the firmware did not answer.
    Timeout(CommandOpcode),
    Event(Event),
    Health(Health),
    /// Bytes to be read through the layout of this name.
    Layout(String, Vec<u8>),
    /// The header of this kind of dump, with too few rows to read.
    Incomplete(&'static str),
}

impl Body {
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Cqe(_) => "cqe",
            Self::Wqe(_) => "wqe",
            Self::Mailbox(_) => "command",
            Self::Refusal(_) => "command_failure",
            Self::Timeout(_) => "command_timeout",
            Self::Event(_) => "event",
            Self::Health(_) => "health",
            Self::Layout(..) => "layout",
            Self::Incomplete(_) => "incomplete",
        }
    }

    pub(crate) fn fields(&self) -> Fields {
        match self {
            Self::Cqe(completion) => completion.fields(),
            Self::Wqe(wqe) => wqe.fields.clone(),
            Self::Mailbox(mailbox) => mailbox.fields(),
            Self::Refusal(refusal) => refusal.fields(),
            Self::Timeout(opcode) => vec![("opcode", opcode.to_u64())],
            Self::Event(event) => event.fields(),
            Self::Health(health) => health.fields.clone(),
            Self::Layout(..) | Self::Incomplete(_) => Fields::new(),
        }
    }

    /// The fields of a record that has a layout. Of a command's, only those that are set.
    pub(crate) fn values<'a>(
        &'a self,
        schema: &'a Schema,
        notes: &mut Notes,
    ) -> Result<Vec<Value<'a>>> {
        match self {
            Self::Mailbox(mailbox) => {
                let Some(layout) = mailbox.layout(schema) else {
                    notes.push(
                        "this command has no layout here; --layouts takes an mlx5_ifc.h".into(),
                    );
                    return Ok(Vec::new());
                };
                let mut values =
                    schema.values_and_splits(layout, &mailbox.bytes).unwrap_or_else(|error| {
                        notes.push(error.to_string().into());
                        Vec::new()
                    });
                let shown = self.fields();
                values.retain(|value| {
                    !value.is_alias
                        && !value.is_zero()
                        && !shown.iter().any(|(name, _)| *name == value.path)
                });
                Ok(values)
            }
            Self::Layout(name, bytes) => {
                let layout =
                    schema.layout(name).ok_or_else(|| Error::UnknownLayout(name.clone()))?;
                let values = schema.values_and_splits(layout, bytes)?;
                let size = layout.bits.div_ceil(8) as usize;
                let end =
                    values.iter().map(|value| value.bits.end.div_ceil(8)).fold(size, usize::max);
                if bytes.len() < size {
                    notes.push(
                        format!(
                            "the layout has {size} bytes; the fields past the input are left out"
                        )
                        .into(),
                    );
                } else if bytes.len() > end {
                    notes.push(
                        format!("the {} bytes past the layout were not read", bytes.len() - end)
                            .into(),
                    );
                }
                // The bytes of a field that the input cuts short are no mystery.
                let whole = values
                    .iter()
                    .map(|value| value.bits.end / 8)
                    .max()
                    .filter(|_| bytes.len() < size);
                let unnamed =
                    schema.unnamed_bits(layout, &bytes[..whole.unwrap_or(end).min(bytes.len())])?;
                if !unnamed.is_empty() {
                    let shown: Vec<_> =
                        unnamed.iter().take(32).map(|bit| format!("{bit:#x}")).collect();
                    let more = if unnamed.len() > shown.len() { " and more" } else { "" };
                    notes.push(
                        format!("bits are set that no field names: {}{more}", shown.join(" "))
                            .into(),
                    );
                }
                Ok(values)
            }
            _ => Ok(Vec::new()),
        }
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        match self {
            Self::Cqe(completion) => completion.failure.map(Failure::Completion),
            Self::Mailbox(mailbox) => mailbox.refusal()?.failure(),
            Self::Refusal(refusal) => refusal.failure(),
            Self::Timeout(_) => Some(Failure::Other(NO_ANSWER)),
            Self::Event(event) => event.failure(),
            Self::Health(health) => Some(health.failure()),
            _ => None,
        }
    }
}

/// The facts, on one line.
impl Display for Body {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cqe(completion) => completion.fmt(f),
            Self::Wqe(wqe) => write!(f, "WQE {}", wqe.summary),
            Self::Mailbox(mailbox) => mailbox.fmt(f),
            Self::Refusal(refusal) => refusal.fmt(f),
            Self::Timeout(opcode) => write!(f, "command {opcode} got no answer in time"),
            Self::Event(event) => event.fmt(f),
            Self::Health(health) => health.fmt(f),
            Self::Layout(name, bytes) => write!(f, "{name}, {} bytes", bytes.len()),
            Self::Incomplete(what) => write!(f, "{what} whose rows are missing or damaged"),
        }
    }
}
