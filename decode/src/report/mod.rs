//! Prints records as they come, and ends by saying which error to start from.

mod json;
mod text;

use std::io::Write;

use mlx5_codegen::Schema;
use mlx5_prm::explain::Machine;

use crate::error::{Error, Result};
use crate::failure::Failure;
use crate::fields::Notes;
use crate::found::{Body, Found};
use crate::origin::Origin;

pub(crate) struct Report<'a> {
    schema: &'a Schema,
    out: &'a mut dyn Write,
    /// `None` for JSON.
    text: Option<text::Printer>,
    tally: Tally,
}

/// What may be why nothing was found.
#[derive(Clone, Copy)]
pub(crate) enum Unread {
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
    fn count(&mut self, record: &Found) {
        let index = self.records;
        self.records += 1;
        self.incomplete += u64::from(matches!(record.body, Body::Incomplete(_)));
        let machine = match (record.body.failure(), &record.body) {
            (Some(failure @ (Failure::Completion(_) | Failure::Other(_))), _) => {
                Some(failure.machine())
            }
            (Some(_), _) | (None, Body::Refusal(_)) => None,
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
    pub(crate) fn new(schema: &'a Schema, json: bool, out: &'a mut dyn Write) -> Self {
        Self { schema, out, text: (!json).then(text::Printer::default), tally: Tally::default() }
    }

    pub(crate) fn record(&mut self, record: &Found) -> Result<()> {
        let mut notes = Notes::new();
        let values = record.body.values(self.schema, &mut notes)?;
        let notes: Vec<&str> = record.notes.iter().chain(&notes).map(|note| &**note).collect();
        match &mut self.text {
            Some(printer) => printer.record(self.out, record, &values, &notes)?,
            None => json::record(self.out, self.tally.records == 0, record, &values, &notes)?,
        }
        self.tally.count(record);
        Ok(())
    }

    /// True if anything was found.
    pub(crate) fn finish(self, unread: Option<Unread>, fault: Option<&Error>) -> Result<bool> {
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
