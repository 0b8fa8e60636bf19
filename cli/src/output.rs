//! Standard output, for people or for programs.

use std::io::{self, BufWriter, Stdout, Write};

use comfy_table::{Table, presets};
use serde_json::Value;

/// Buffered standard output. Use `writeln!`, and `flush` before anything slow.
#[derive(Debug)]
pub(crate) struct Output {
    stdout: BufWriter<Stdout>,
    json: bool,
    closed: bool,
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        Self { stdout: BufWriter::new(io::stdout()), json, closed: false }
    }

    /// Whether `--json` was given, so that the whole output must be one document.
    pub(crate) fn wants_json(&self) -> bool {
        self.json
    }

    /// Whether the reader has gone away.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    pub(crate) fn json(&mut self, document: &Value) -> io::Result<()> {
        // JSON lets a string hold these control characters as they are.
        let text = format!("{document:#}");
        for piece in text.split_inclusive(|c| ('\x7f'..='\u{9f}').contains(&c)) {
            match piece.char_indices().next_back().filter(|(_, last)| last.is_control()) {
                Some((at, last)) => write!(self, "{}\\u{:04x}", &piece[..at], u32::from(last))?,
                None => write!(self, "{piece}")?,
            }
        }
        writeln!(self)
    }

    /// Aligned columns, each line after `indent`.
    pub(crate) fn table<const N: usize>(
        &mut self,
        indent: &str,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        let mut table = Table::new();
        table
            .load_style(presets::NOTHING)
            .add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        table.lines().try_for_each(|line| writeln!(self, "{indent}{}", line.trim_end()))
    }

    fn watch<T>(&mut self, result: io::Result<T>) -> io::Result<T> {
        result.inspect_err(|error| self.closed |= error.kind() == io::ErrorKind::BrokenPipe)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let result = self.stdout.write(bytes);
        self.watch(result)
    }

    fn flush(&mut self) -> io::Result<()> {
        let result = self.stdout.flush();
        self.watch(result)
    }
}

/// `text` without the control characters that could command a terminal. Line breaks stay.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// A range of bits as manuals give it: the dword's byte offset, and the bits within it counted from
/// the least significant.
pub(crate) fn manual_place(offset: usize, bits: usize) -> String {
    let (byte, high) = (offset / 32 * 4, 31 - offset % 32);
    match bits {
        1 => format!("{byte:#04x}[{high}]"),
        _ if (2..=high + 1).contains(&bits) => format!("{byte:#04x}[{high}:{}]", high + 1 - bits),
        _ => format!("{:#04x}", offset / 8),
    }
}
