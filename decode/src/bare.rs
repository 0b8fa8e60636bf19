//! Input for `--as`: one run of bytes, as binary or in hex.
//!
//! Nothing checks such bytes afterwards, so whatever could shift them is an error.

use std::io::Read;

use crate::cursor::ascii;
use crate::error::{Error, Result, malformed};
use crate::rows::ROW_BYTES;
use crate::scan::{Event, Scanner};
use crate::text::{Lines, transcode};

const INPUT_BYTES: usize = 16 << 20;

pub(crate) fn read(input: impl Read, scanner: &Scanner) -> Result<Vec<u8>> {
    let mut raw = Vec::new();
    input.take(INPUT_BYTES as u64 + 1).read_to_end(&mut raw)?;
    if raw.len() > INPUT_BYTES {
        return Err(Error::TooLong("the input of --as is longer than the limit of 16 MiB".into()));
    }
    if !is_text(&raw) {
        return Ok(raw);
    }
    // Rows with a log's prefixes are not plain hex.
    plain(&raw).or_else(|error| logged(&raw, scanner)?.ok_or(error))
}

fn is_text(raw: &[u8]) -> bool {
    let mut text = String::new();
    transcode(raw).read_to_string(&mut text).is_ok()
        && text.chars().all(|c| !c.is_control() || c.is_ascii_whitespace() || c == '\x1b')
}

/// Hex digits in groups of any size, as people type them and `xxd` and `hexdump -C` print them.
fn plain(raw: &[u8]) -> Result<Vec<u8>> {
    let (mut lines, mut line, mut number) = (Lines::new(raw), Vec::new(), 0);
    let mut hex = Plain::default();
    while lines.append_to(&mut line)? {
        number += 1;
        hex.line(ascii(&line).trim()).map_err(|error| error.at_line(number))?;
        line.clear();
    }
    Ok(hex.bytes)
}

#[derive(Default)]
struct Plain {
    bytes: Vec<u8>,
    /// The offset of the first byte, if lines have offsets.
    base: Option<usize>,
    /// `*` has said that the last row repeats up to the next offset.
    repeats: bool,
    /// `...` has said that bytes are left out.
    is_cut: bool,
}

impl Plain {
    fn line(&mut self, line: &str) -> Result<()> {
        // What follows a bar is the same bytes as characters.
        let line = line.split('|').next().unwrap_or_default();
        let (first, mut rest) = line.split_once(' ').unwrap_or((line, ""));
        let second = rest.split_whitespace().next().map(str::len);
        let is_offset = first.ends_with(':')
            || (6..=8).contains(&first.len())
                && second.map_or(self.base.is_some(), |len| len == 2)
                && first.starts_with('0')
                && !has_prefix(first)
                && (self.base.is_some() || self.bytes.is_empty());
        match first {
            "*" => self.repeats = true,
            _ if first.starts_with("```") => {}
            _ if is_offset => {
                self.seek(first)?;
                // So is what follows two spaces, unless they only halve a row of bytes.
                rest = rest.trim_start();
                let halves = if second == Some(2) && rest.find("  ") == Some("00 ".len() * 8 - 1) {
                    2
                } else {
                    1
                };
                rest.split("  ").take(halves).try_for_each(|half| self.words(half))?;
            }
            _ => self.words(line)?,
        }
        Ok(())
    }

    fn seek(&mut self, word: &str) -> Result<()> {
        let offset = usize::from_str_radix(digits(word.trim_end_matches(':')), 16).ok();
        let offset = offset.ok_or_else(|| malformed!("`{word:.40}` is not an offset"))?;
        let base = *self.base.get_or_insert(offset.saturating_sub(self.bytes.len()));
        // An address may stand in place of an offset.
        if (1..=0xffff).contains(&base) {
            return Err(malformed!("the rows start at offset {base:#x}, not at 0"));
        }
        let length = offset.saturating_sub(base);
        if std::mem::take(&mut self.repeats) && self.bytes.len() >= ROW_BYTES {
            if length > INPUT_BYTES {
                return Err(Error::TooLong(format!(
                    "offset {offset:#x} is past the limit of 16 MiB"
                )));
            }
            while self.bytes.len() < length {
                self.bytes.extend_from_within(self.bytes.len() - ROW_BYTES..);
            }
        }
        if length != self.bytes.len() {
            return Err(malformed!("offset {offset:#x} follows {:#x} bytes", self.bytes.len()));
        }
        Ok(())
    }

    fn words(&mut self, text: &str) -> Result<()> {
        for word in text.split([' ', ',']).filter(|word| !word.is_empty()) {
            if word.bytes().all(|byte| byte == b'.') {
                self.is_cut = true;
                continue;
            }
            let nibbles = digits(word).chars().map(|c| c.to_digit(16)).collect::<Option<Vec<_>>>();
            let mut nibbles = nibbles.ok_or_else(|| malformed!("`{word:.40}` is not hex"))?;
            if has_prefix(word) && nibbles.len() == 1 {
                nibbles.insert(0, 0);
            }
            let (pairs, odd) = nibbles.as_chunks();
            if !odd.is_empty() {
                return Err(malformed!("`{word:.40}` has an odd number of digits"));
            }
            if self.is_cut || self.repeats {
                return Err(malformed!("bytes are left out before `{word:.40}`"));
            }
            self.bytes.extend(pairs.iter().map(|[high, low]| (high << 4 | low) as u8));
        }
        Ok(())
    }
}

fn has_prefix(word: &str) -> bool {
    digits(word).len() < word.len()
}

fn digits(word: &str) -> &str {
    word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word)
}

/// The rows in a log, if they make one unbroken dump. `None` if there are none.
fn logged(raw: &[u8], scanner: &Scanner) -> Result<Option<Vec<u8>>> {
    let (mut bytes, mut damaged, mut previous) = (Vec::new(), None, None);
    scanner.scan(raw, |event, place| {
        let line = place.line;
        match event {
            Event::Row(row) => {
                let offset =
                    row.label.offset.or(row.label.number.filter(|_| row.label.slot.is_some()));
                match (offset, previous.replace(line)) {
                    (Some(offset), _) if offset != bytes.len() => {
                        return Err(malformed!(
                            "line {line}: offset {offset:#x} follows {:#x} bytes",
                            bytes.len()
                        ));
                    }
                    // Without offsets, only their being together shows that no row was lost.
                    (None, Some(previous)) if line > previous + 1 => {
                        return Err(malformed!(
                            "line {} is not a row of 16 bytes in hex",
                            previous + 1
                        ));
                    }
                    _ => bytes.extend(row.bytes),
                }
            }
            Event::Fragment => damaged = damaged.or(Some(line)),
            Event::Message(..) => {}
        }
        Ok(())
    })?;
    match damaged {
        _ if bytes.is_empty() => Ok(None),
        Some(line) => Err(malformed!("line {line} is not a row of 16 bytes in hex")),
        None => Ok(Some(bytes)),
    }
}
