//! Text for people. Flushes are held back and counted, so real errors come ahead of them.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::io::{Result, Write};

use mlx5_codegen::Value;

use super::{Tally, Unread, look_at};
use crate::completion::Completion;
use crate::failure::Failure;
use crate::found::{Body, Found};

/// The most QPs in error that are remembered.
const REMEMBERED: usize = 4096;

/// The most QPs whose flushes are listed apart.
const FLUSHED_QPS: usize = 16;

/// Host, device and QP number, as far as they are known.
type Qp = (Option<String>, Option<String>, Option<u64>);

#[derive(Default)]
pub(crate) struct Printer {
    has_printed: bool,
    /// The line at which each kind of failure was explained.
    explained: HashMap<(&'static str, Option<&'static str>, usize), u64>,
    /// The line of each QP's first real error.
    failed: HashMap<Qp, u64>,
    flushes: Vec<Flushes>,
    other_flushes: u64,
}

/// The flushes of one QP.
struct Flushes {
    qp: Qp,
    count: u64,
    /// The first, as it would have been printed.
    text: String,
    failure: Failure,
}

/// The line, host and device.
pub(crate) fn place(record: &Found) -> String {
    let mut place = record.line.map(|line| format!("line {line}")).unwrap_or_default();
    for name in [&record.origin.host, &record.origin.device].into_iter().flatten() {
        place += ", ";
        place += name;
    }
    place
}

fn headline(record: &Found, notes: &[&str]) -> String {
    let mut text = place(record);
    let separator = if text.is_empty() { "" } else { ": " };
    // Writing to a string cannot fail.
    let _ = writeln!(text, "{separator}{}", record.body);
    text.extend(notes.iter().flat_map(|note| ["  note: ", note, "\n"]));
    text
}

fn qp(record: &Found, completion: &Completion) -> Qp {
    (record.origin.host.clone(), record.origin.device.clone(), completion.qpn)
}

impl Printer {
    pub(crate) fn record(
        &mut self,
        out: &mut dyn Write,
        record: &Found,
        values: &[Value<'_>],
        notes: &[&str],
    ) -> Result<()> {
        let failure = record.body.failure();
        if let (Body::Cqe(completion), Some(failure)) = (&record.body, failure) {
            if completion.is_flush() {
                self.flush(qp(record, completion), failure, || headline(record, notes));
                return Ok(());
            }
            if let (Some(line), Some(_), true) =
                (record.line, completion.qpn, self.failed.len() < REMEMBERED)
            {
                self.failed.entry(qp(record, completion)).or_insert(line);
            }
        }
        self.paragraph(out)?;
        out.write_all(headline(record, notes).as_bytes())?;
        let width = values.iter().map(|value| value.path.len()).max().unwrap_or(0).min(48);
        for value in values {
            // A header may put anything in a name.
            writeln!(out, "  {:width$}  {value}", value.path.replace(char::is_control, "?"))?;
        }
        failure.map_or(Ok(()), |failure| self.explain(out, record, failure))
    }

    fn paragraph(&mut self, out: &mut dyn Write) -> Result<()> {
        if std::mem::replace(&mut self.has_printed, true) { out.write_all(b"\n") } else { Ok(()) }
    }

    /// The hints are given once for each kind of failure.
    fn explain(&mut self, out: &mut dyn Write, record: &Found, failure: Failure) -> Result<()> {
        write!(out, "  {}", failure.meaning())?;
        if let Failure::Completion(_) | Failure::Other(_) = failure {
            write!(out, " Look at {}.", look_at(failure.machine(), &record.origin))?;
        }
        writeln!(out)?;
        let hints = failure.hints();
        let kind = (failure.meaning(), hints.first().copied(), hints.len());
        match self.explained.get(&kind) {
            Some(line) if !hints.is_empty() => return writeln!(out, "  hints: as for line {line}"),
            _ => self.explained.extend(record.line.map(|line| (kind, line))),
        }
        hints.iter().try_for_each(|hint| writeln!(out, "  hint: {hint}"))
    }

    fn flush(&mut self, qp: Qp, failure: Failure, text: impl FnOnce() -> String) {
        match self.flushes.iter().position(|flushes| flushes.qp == qp) {
            Some(index) => self.flushes[index].count += 1,
            None if self.flushes.len() < FLUSHED_QPS => {
                self.flushes.push(Flushes { qp, count: 1, text: text(), failure })
            }
            None => self.other_flushes += 1,
        }
    }

    pub(crate) fn finish(mut self, out: &mut dyn Write, tally: &Tally) -> Result<()> {
        let flushes = std::mem::take(&mut self.flushes);
        for Flushes { qp, count, text, .. } in &flushes {
            self.paragraph(out)?;
            out.write_all(text.as_bytes())?;
            if *count > 1 {
                writeln!(out, "  It is the first of {count} such flushes.")?;
            }
            if let Some(line) = self.failed.get(qp) {
                writeln!(out, "  The error at line {line} put this QP in the error state.")?;
            }
        }
        if self.other_flushes > 0 {
            writeln!(out, "\nFlushes on other QPs: {}", self.other_flushes)?;
        }
        match (&tally.first_error, flushes.first()) {
            (None, Some(Flushes { failure, .. })) => {
                writeln!(out, "\nThe only errors here are flushes. {}", failure.meaning())?;
                failure.hints().iter().try_for_each(|hint| writeln!(out, "  hint: {hint}"))
            }
            // One error alone needs no summing up, and bare bytes have no lines to point to.
            (Some(first), flush)
                if (tally.errors > 1 || flush.is_some()) && !first.place.is_empty() =>
            {
                writeln!(
                    out,
                    "\nStart with the first real error, at {}: {}",
                    first.place, first.summary
                )?;
                if let Some(machine) = &first.look_at {
                    writeln!(out, "  Look at {machine}.")?;
                }
                tally.first_local_error.as_ref().map_or(Ok(()), |local| {
                    let hint = "logs of different machines are seldom in order, and the cause may be the local error";
                    writeln!(out, "  hint: {hint} at {}: {}", local.place, local.summary)
                })
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn nothing(out: &mut dyn Write, unread: Option<Unread>) -> Result<()> {
    writeln!(out, "Nothing to decode: found no completion, WQE, event or firmware command.")?;
    match unread {
        None => return Ok(()),
        Some(Unread::Binary) => write!(out, "The input is not text; decompress it, or")?,
        Some(Unread::Hex(line)) => {
            write!(out, "Line {line} has hex that could not be identified;")?
        }
    }
    writeln!(out, " name it with --as cqe, --as wqe or --as LAYOUT.")
}
