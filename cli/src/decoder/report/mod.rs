//! Prints records as they come, and ends by saying which error to start from.

mod json;
mod text;

use std::io::Write;

use anyhow::Result;
use mlx5_codegen::{Schema, Value};
use mlx5_prm::explain::Machine;

use super::origin::Origin;
use super::record::{Body, Failure, Notes, Record};

pub(super) struct Report<'a> {
    schema: &'a Schema,
    out: &'a mut dyn Write,
    /// `None` for JSON.
    text: Option<text::Printer>,
    tally: Tally,
}

/// What may be why nothing was found.
#[derive(Clone, Copy)]
pub(super) enum Unread {
    Binary,
    /// The line of the first hex that was not understood.
    Hex(u64),
}

/// What the records so far add up to.
#[derive(Default)]
struct Tally {
    records: u64,
    incomplete: u64,
    /// Errors other than flushes.
    errors: u64,
    first_error: Option<Mark>,
    /// The first error that arose on its own machine, if the very first points to a peer.
    first_local_error: Option<Mark>,
}

/// An error that the ending refers to.
struct Mark {
    index: u64,
    place: String,
    summary: String,
    look_at: Option<String>,
    blames_peer: bool,
}

impl Tally {
    fn count(&mut self, record: &Record) {
        let index = self.records;
        self.records += 1;
        self.incomplete += u64::from(matches!(record.body, Body::Incomplete(_)));
        let machine = match (record.body.failure(), &record.body) {
            (Some(Failure::Completion(failure)), _) => Some(failure.machine()),
            (Some(Failure::Command(_)), _) | (None, Body::Refusal(_) | Body::Timeout(_)) => None,
            (None, Body::Cqe(completion)) if completion.wc_status.is_some() => None,
            (None, _) => return,
        };
        let mark = match (machine, &self.first_error) {
            (Some(Machine::Earlier), _) => return,
            (_, None) => Some(&mut self.first_error),
            (Some(Machine::Local), Some(first)) if first.blames_peer => {
                Some(&mut self.first_local_error)
            }
            _ => None,
        };
        self.errors += 1;
        if let Some(mark @ None) = mark {
            *mark = Some(Mark {
                index,
                place: text::place(record),
                summary: record.body.to_string(),
                look_at: machine.map(|machine| look_at(machine, &record.origin)),
                blames_peer: matches!(machine, Some(Machine::Peer | Machine::PeerOrNetwork)),
            });
        }
    }
}

impl<'a> Report<'a> {
    pub(super) fn new(schema: &'a Schema, json: bool, out: &'a mut dyn Write) -> Self {
        Self { schema, out, text: (!json).then(text::Printer::default), tally: Tally::default() }
    }

    pub(super) fn record(&mut self, record: &Record) -> Result<()> {
        let mut notes = Notes::new();
        let values = values(self.schema, &record.body, &mut notes)?;
        let notes: Vec<&str> = record.notes.iter().chain(&notes).map(|note| &**note).collect();
        match &mut self.text {
            Some(printer) => printer.record(self.out, record, &values, &notes)?,
            None => json::record(self.out, self.tally.records == 0, record, &values, &notes)?,
        }
        self.tally.count(record);
        Ok(())
    }

    /// True if anything was found.
    pub(super) fn finish(
        self,
        unread: Option<Unread>,
        fault: Option<&anyhow::Error>,
    ) -> Result<bool> {
        let found = self.tally.records > self.tally.incomplete;
        match self.text {
            Some(printer) if found => printer.finish(self.out, &self.tally)?,
            Some(_) if fault.is_some() => {}
            Some(_) => text::nothing(self.out, unread)?,
            None => json::finish(self.out, &self.tally, fault)?,
        }
        Ok(found)
    }
}

/// The fields of a record that has a layout. Of a command's, only those that are set.
fn values<'a>(schema: &'a Schema, body: &'a Body, notes: &mut Notes) -> Result<Vec<Value<'a>>> {
    match body {
        Body::Mailbox(mailbox) => {
            let Some(layout) = mailbox.layout(schema) else {
                notes.push("this command has no layout here; --layouts takes an mlx5_ifc.h".into());
                return Ok(Vec::new());
            };
            let mut values = schema.values(layout, &mailbox.bytes).unwrap_or_else(|error| {
                notes.push(error.to_string().into());
                Vec::new()
            });
            let shown = body.fields();
            values.retain(|value| {
                !value.is_alias
                    && !value.is_zero()
                    && !shown.iter().any(|(name, _)| *name == value.path)
            });
            Ok(values)
        }
        Body::Layout(name, bytes) => {
            let Some(layout) = schema.layout(name) else {
                anyhow::bail!("no layout is named `{name}`")
            };
            let values = schema.values(layout, bytes)?;
            let size = layout.bits.div_ceil(8) as usize;
            let end = values.iter().map(|value| value.bits.end.div_ceil(8)).fold(size, usize::max);
            if bytes.len() < size {
                notes.push(
                    format!("the layout has {size} bytes; the fields past the input are left out")
                        .into(),
                );
            } else if bytes.len() > end {
                notes.push(
                    format!("the {} bytes past the layout were not read", bytes.len() - end).into(),
                );
            }
            // The bytes of a field that the input cuts short are no mystery.
            let whole =
                values.iter().map(|value| value.bits.end / 8).max().filter(|_| bytes.len() < size);
            let unnamed =
                schema.unnamed_bits(layout, &bytes[..whole.unwrap_or(end).min(bytes.len())])?;
            if !unnamed.is_empty() {
                let shown: Vec<_> =
                    unnamed.iter().take(32).map(|bit| format!("{bit:#x}")).collect();
                let more = if unnamed.len() > shown.len() { " and more" } else { "" };
                notes.push(
                    format!("bits are set that no field names: {}{more}", shown.join(" ")).into(),
                );
            }
            Ok(values)
        }
        _ => Ok(Vec::new()),
    }
}

/// `machine`, with the names that the log gives.
fn look_at(machine: Machine, origin: &Origin) -> String {
    let here = origin.host.as_deref().unwrap_or("the machine that logged this");
    let peer = || match (&origin.peer, &origin.host) {
        (Some(peer), _) => format!("the peer, {peer}"),
        (None, Some(host)) => format!("the peer of {host}"),
        (None, None) => "the peer".into(),
    };
    match machine {
        Machine::Local => here.into(),
        Machine::Peer => peer(),
        Machine::Both => format!("both {here} and {}", peer()),
        Machine::PeerOrNetwork => format!("the network or {}", peer()),
        other => other.to_string(),
    }
}
