//! Finds and explains the CQEs, WQEs and firmware commands in a log.
//!
//! `text` cleans lines; `scan` finds `rows` and `messages` in them; `assemble` joins these into
//! records; `report` prints those. The fuzz target compiles this module too, so it uses nothing
//! else of the program.

mod assemble;
mod bare;
mod command;
mod completion;
mod cursor;
mod dump;
mod messages;
mod origin;
mod record;
mod report;
mod rows;
mod scan;
mod text;
mod ucx;
mod wqe;

use std::io::{Read, Write};

use anyhow::{Context, Result, bail};
use mlx5_codegen::Schema;
use mlx5_prm::wqe::{BLOCK_BYTES, Transport};
use mlx5_prm::{Cqe64, Cqe128, CqeFormat, WqeCtrlSeg};

use assemble::Assembler;
use completion::Completion;
use origin::Origin;
use record::{Body, Notes, Record};
use report::{Report, Unread};
use rows::ROW_BYTES;
use scan::{Event, Scanner};
pub(crate) use text::transcode;
pub(crate) use wqe::QP_TYPES;
use wqe::{Queue, Wqe};

/// What the input is.
#[derive(Clone, Debug)]
pub(crate) enum Input {
    Log,
    /// The bytes of CQEs.
    Cqe,
    /// The bytes of send WQEs.
    Wqe,
    /// The bytes of the layout of this name.
    Layout(String),
}

/// How to read and print.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) input: Input,
    /// For WQEs whose log does not say.
    pub(crate) transport: Option<Transport>,
    pub(crate) json: bool,
}

#[derive(Debug)]
pub(crate) struct Decoder {
    schema: Schema,
    scanner: Scanner,
}

impl Decoder {
    pub(crate) fn new(schema: Schema) -> Result<Self> {
        Ok(Self { schema, scanner: Scanner::new()? })
    }

    /// Prints what is in `input`, and says whether that was anything. If a log turns out to be bad,
    /// what came before the fault is still printed in full.
    pub(crate) fn decode(
        &self,
        input: impl Read,
        options: &Options,
        out: &mut dyn Write,
    ) -> Result<bool> {
        let mut report = Report::new(&self.schema, options.json, out);
        if let Input::Log = options.input {
            let mut assembler = Assembler::new(options.transport);
            let outcome = self.scanner.scan(input, |event, place| {
                assembler.release(place.position, &mut report)?;
                match event {
                    Event::Row(row) => assembler.row(&row, place),
                    Event::Fragment => assembler.fragment(place.line),
                    Event::Message(message, origin, notes) => {
                        assembler.message(message, place, origin, notes)
                    }
                }
                Ok(())
            });
            assembler.release(u64::MAX, &mut report)?;
            let unread = match outcome {
                Ok(true) => Some(Unread::Binary),
                _ => assembler.unread().map(Unread::Hex),
            };
            let found = report.finish(unread, outcome.as_ref().err())?;
            return outcome.map(|_| found);
        }

        let bytes = bare::read(input, &self.scanner)?;
        let mut take = |body, notes| {
            report.record(&Record { line: None, origin: Origin::default(), body, notes })
        };
        match &options.input {
            _ if bytes.is_empty() => {}
            Input::Layout(name) => take(Body::Layout(name.clone(), bytes), Notes::new())?,
            Input::Wqe => wqes(&bytes, options.transport, take)?,
            Input::Cqe | Input::Log => cqes(&bytes, take)?,
        }
        report.finish(None, None)
    }
}

fn cqes(bytes: &[u8], mut take: impl FnMut(Body, Notes) -> Result<()>) -> Result<()> {
    if let Ok(row) = <&[u8; ROW_BYTES]>::try_from(bytes) {
        let mut notes = vec!["16 bytes were read as the last row of a CQE".into()];
        let cqe = completion::ending_in(row);
        return take(Body::Cqe(Completion::parse(&cqe, cqe, &mut notes)), notes);
    }
    let (halves, []) = bytes.as_chunks::<{ Cqe64::BYTES }>() else {
        bail!("a CQE is 64 or 128 bytes long, but there are {}", bytes.len());
    };
    // The first half of a 128-byte entry is unused or holds data.
    let are_long = halves.len().is_multiple_of(2)
        && halves.as_chunks().0.iter().all(|[first, second]| {
            *first == [0; Cqe64::BYTES]
                || Cqe64::from_array(*second).format() == CqeFormat::SCATTER_64
        });
    for entry in bytes.chunks(if are_long { Cqe128::BYTES } else { Cqe64::BYTES }) {
        let mut notes = Notes::new();
        let cqe = *entry.last_chunk().context("an entry is shorter than a CQE")?;
        take(Body::Cqe(Completion::parse(entry, cqe, &mut notes)), notes)?;
    }
    Ok(())
}

/// WQEs follow one another as in a ring, up to the first empty block.
fn wqes(
    mut bytes: &[u8],
    transport: Option<Transport>,
    mut take: impl FnMut(Body, Notes) -> Result<()>,
) -> Result<()> {
    loop {
        let mut notes = Notes::new();
        let Some(wqe) = Wqe::parse(bytes, transport.map(Queue::Plain), &mut notes) else {
            bail!(
                "a WQE is at least {} bytes long, but there are {}",
                WqeCtrlSeg::BYTES,
                bytes.len()
            );
        };
        let blocks = wqe::control(bytes).map_or(0, |control| control.wqe_blocks()).max(1);
        bytes = bytes.get(usize::from(blocks) * BLOCK_BYTES..).unwrap_or_default();
        let is_last = wqe::control(bytes).is_none_or(|next| next.wqe_bytes() == 0);
        if is_last && bytes.iter().any(|&byte| byte != 0) {
            notes
                .push(format!("the {} bytes after it do not start with a WQE", bytes.len()).into());
        }
        take(Body::Wqe(wqe), notes)?;
        if is_last {
            return Ok(());
        }
    }
}
