//! The decoder, and how it is told what its input is.

use std::io::{Read, Write};

use mlx5_codegen::{Schema, Source};
use mlx5_prm::wqe::{BLOCK_BYTES, Transport};
use mlx5_prm::{Cqe64, Cqe128, CqeFormat, WqeCtrlSeg};

use crate::assemble::Assembler;
use crate::bare;
use crate::completion::{self, Completion};
use crate::error::{Result, malformed};
use crate::fields::Notes;
use crate::found::{Body, Found};
use crate::origin::Origin;
use crate::record::Record;
use crate::report::{Report, Unread};
use crate::rows::ROW_BYTES;
use crate::scan::{Event, Scanner};
use crate::wqe::{self, Queue, Wqe};

/// What the input is. All but a log are bare bytes, as binary or in hex.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// Text, in which anything may stand between the records.
    #[default]
    Log,
    /// CQEs, or the last 16 bytes of one.
    Cqe,
    /// Send WQEs, up to the first empty block.
    Wqe,
    /// The layout of this name.
    Layout(String),
}

/// How to read. By default the input is a log.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    input: Input,
    transport: Option<Transport>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says what the input is.
    pub fn input(self, input: Input) -> Self {
        Self { input, ..self }
    }

    /// The QP type of WQEs whose log does not give it. Without it they are read as RC, with a note.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }
}

/// Reads logs. Making one takes far longer than reading a short log, so keep it.
#[derive(Debug)]
pub struct Decoder {
    schema: Schema,
    scanner: Scanner,
}

impl Default for Decoder {
    fn default() -> Self {
        Self::new()
    }
}

impl Decoder {
    /// A decoder that knows the built-in layouts.
    pub fn new() -> Self {
        let sources: Vec<_> =
            mlx5_prm::SOURCES.iter().map(|(name, text)| Source::new(*name, text)).collect();
        Self::with_layouts(Schema::parse(&sources).expect("`mlx5-prm` was built from these files"))
    }

    /// A decoder that reads commands and [`Input::Layout`] by these layouts instead.
    pub fn with_layouts(schema: Schema) -> Self {
        Self { schema, scanner: Scanner::new() }
    }

    /// Gives each record to `take`, in the order of the input.
    ///
    /// # Errors
    ///
    /// Reading fails, a limit is passed, or bare bytes are not what `options` says they are.
    pub fn read(
        &self,
        input: impl Read,
        options: &Options,
        mut take: impl FnMut(Record),
    ) -> Result<()> {
        self.find(input, options, |found| Record::new(found, &self.schema).map(&mut take)).map(drop)
    }

    /// Writes what `mlx5 decode` prints, and says whether anything was decoded.
    ///
    /// # Errors
    ///
    /// As for [`Decoder::read`], or writing fails. What came before a fault in a log is still
    /// written in full.
    pub fn write_text(
        &self,
        input: impl Read,
        options: &Options,
        mut out: impl Write,
    ) -> Result<bool> {
        self.write(input, options, Report::new(&self.schema, false, &mut out))
    }

    /// Writes what `mlx5 decode --json` prints, and says whether anything was decoded.
    ///
    /// # Errors
    ///
    /// As for [`Decoder::write_text`]. After a fault in a log the document is whole, and names it.
    pub fn write_json(
        &self,
        input: impl Read,
        options: &Options,
        mut out: impl Write,
    ) -> Result<bool> {
        self.write(input, options, Report::new(&self.schema, true, &mut out))
    }

    fn write(&self, input: impl Read, options: &Options, mut report: Report<'_>) -> Result<bool> {
        match self.find(input, options, |found| report.record(&found)) {
            Ok(unread) => report.finish(unread, None),
            Err(fault) if options.input == Input::Log => {
                report.finish(None, Some(&fault)).and(Err(fault))
            }
            Err(fault) => Err(fault),
        }
    }

    /// Also gives what may be why nothing was found.
    fn find(
        &self,
        input: impl Read,
        options: &Options,
        mut take: impl FnMut(Found) -> Result<()>,
    ) -> Result<Option<Unread>> {
        if options.input == Input::Log {
            let mut assembler = Assembler::new(options.transport);
            let is_binary = self.scanner.scan(input, |event, place| {
                assembler.release(place.position, &mut take)?;
                match event {
                    Event::Row(row) => assembler.row(&row, place),
                    Event::Fragment => assembler.fragment(place.line),
                    Event::Message(message, origin, notes) => {
                        assembler.message(message, place, origin, notes)
                    }
                }
                Ok(())
            });
            assembler.release(u64::MAX, &mut take)?;
            return Ok(if is_binary? {
                Some(Unread::Binary)
            } else {
                assembler.unread().map(Unread::Hex)
            });
        }

        let bytes = bare::read(input, &self.scanner)?;
        let mut take =
            |body, notes| take(Found { line: None, origin: Origin::default(), body, notes });
        match &options.input {
            _ if bytes.is_empty() => {}
            Input::Layout(name) => take(Body::Layout(name.clone(), bytes), Notes::new())?,
            Input::Wqe => wqes(&bytes, options.transport, take)?,
            Input::Cqe | Input::Log => cqes(&bytes, take)?,
        }
        Ok(None)
    }
}

fn cqes(bytes: &[u8], mut take: impl FnMut(Body, Notes) -> Result<()>) -> Result<()> {
    if let Ok(row) = <&[u8; ROW_BYTES]>::try_from(bytes) {
        let mut notes = vec!["16 bytes were read as the last row of a CQE".into()];
        let cqe = completion::ending_in(row);
        return take(Body::Cqe(Completion::parse(&cqe, cqe, &mut notes)), notes);
    }
    let (halves, []) = bytes.as_chunks::<{ Cqe64::BYTES }>() else {
        return Err(malformed!("a CQE is 64 or 128 bytes long, but there are {}", bytes.len()));
    };
    // The first half of a 128-byte entry is unused or holds data.
    let are_long = halves.len().is_multiple_of(2)
        && halves.as_chunks().0.iter().all(|[first, second]| {
            *first == [0; Cqe64::BYTES]
                || Cqe64::from_array(*second).format() == CqeFormat::SCATTER_64
        });
    for entry in bytes.chunks(if are_long { Cqe128::BYTES } else { Cqe64::BYTES }) {
        let mut notes = Notes::new();
        let cqe =
            *entry.last_chunk().ok_or_else(|| malformed!("an entry is shorter than a CQE"))?;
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
            return Err(malformed!(
                "a WQE is at least {} bytes long, but there are {}",
                WqeCtrlSeg::BYTES,
                bytes.len()
            ));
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
