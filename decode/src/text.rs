//! Turns a log as pasted into lines of printable ASCII.
//!
//! Everything else in the decoder sees only these lines, so no control character of a log can reach
//! the output.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use crate::error::{Error, Result};

/// The longest line, without its line break.
const LINE_BYTES: usize = 1 << 20;

const ESCAPE: u8 = 0x1b;

/// How the source of a web page spells quoting and spaces.
const ENTITIES: [(&str, u8); 3] = [("gt;", b'>'), ("lt;", b'<'), ("nbsp;", b' ')];

/// `input` without its byte-order mark, and as UTF-8 if the mark names another encoding.
pub(crate) fn transcode<R: Read>(input: R) -> DecodeReaderBytes<R, Vec<u8>> {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

pub(crate) struct Lines<R> {
    input: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    raw: Vec<u8>,
    /// The line feeds so far.
    count: u64,
    starts_as_binary: Option<bool>,
}

impl<R: Read> Lines<R> {
    pub(crate) fn new(input: R) -> Self {
        let input = BufReader::with_capacity(64 << 10, transcode(input));
        Self { input, raw: Vec::new(), count: 0, starts_as_binary: None }
    }

    /// Whether the first line is no text.
    pub(crate) fn starts_as_binary(&self) -> bool {
        self.starts_as_binary == Some(true)
    }

    /// Fills `raw` up to the next line feed or carriage return. Gives what stands for that in the
    /// text, or `None` at the end of the input.
    fn read(&mut self) -> Result<Option<u8>> {
        self.raw.clear();
        loop {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                return Ok((!self.raw.is_empty()).then_some(b'\n'));
            }
            let length = memchr::memchr2(b'\n', b'\r', buffer).unwrap_or(buffer.len());
            let end = buffer.get(length).copied();
            self.raw.extend_from_slice(&buffer[..length]);
            self.input.consume(length + usize::from(end.is_some()));
            let line = self.count + 1;
            if self.raw.len() > LINE_BYTES {
                return Err(Error::TooLong(format!(
                    "line {line} is longer than the limit of 1 MiB"
                )));
            }
            match end {
                None => continue,
                Some(b'\r') => match self.input.fill_buf()?.first() {
                    Some(b'\n') => self.input.consume(1),
                    // Progress bars print many of these, and editors count no line for them.
                    Some(_) => return Ok(Some(b' ')),
                    None => {}
                },
                Some(_) => {}
            }
            self.count = line;
            return Ok(Some(b'\n'));
        }
    }

    /// Appends the next line and its end to `text`. False at the end of the input.
    pub(crate) fn append_to(&mut self, text: &mut Vec<u8>) -> Result<bool> {
        let Some(end) = self.read()? else { return Ok(false) };
        self.starts_as_binary
            .get_or_insert_with(|| self.raw.contains(&0) || str::from_utf8(&self.raw).is_err());
        // Mail that is saved as quoted-printable marks the line breaks that it added.
        let line = self.raw.strip_suffix(b"=").unwrap_or(&self.raw);

        let start = text.len();
        // `fold` has no early exit, so it is vectorized.
        match line.iter().fold(true, |plain, &byte| plain & is_plain(byte)) {
            true => text.extend_from_slice(line),
            false => append_cleaned(line, text),
        }
        if has_link(&text[start..]) {
            unlink(text, start);
        }
        let margin = margin(&text[start..]);
        if margin > 0 {
            text.drain(start..start + margin);
        }
        text.push(end);
        Ok(true)
    }
}

#[inline]
fn is_plain(byte: u8) -> bool {
    (b' '..=b'~').contains(&byte) & (byte != b'\\') & (byte != b'#') & (byte != b'&')
}

fn append_cleaned(mut line: &[u8], text: &mut Vec<u8>) {
    loop {
        let (plain, rest) = line.split_at(line.iter().take_while(|&&byte| is_plain(byte)).count());
        text.extend_from_slice(plain);
        let (replacement, rest) = match rest {
            [] => return,
            [ESCAPE, b'[', rest @ ..] => {
                let parameters = rest.iter().take_while(|byte| (b' '..b'@').contains(byte)).count();
                (None, rest.get(parameters + 1..).unwrap_or_default())
            }
            // Line breaks as JSON logs and rsyslog escape them.
            [b'\\', b'n' | b'r' | b't', rest @ ..] | [b'#', b'0', b'1', b'2', rest @ ..] => {
                (Some(b' '), rest)
            }
            // Markdown's escapes, and a quote within JSON.
            [b'\\', byte @ (b'_' | b'[' | b']' | b'<' | b'>' | b'*' | b'"'), rest @ ..] => {
                (Some(*byte), rest)
            }
            [b'&', rest @ ..] => ENTITIES
                .iter()
                .find_map(|(name, byte)| Some((Some(*byte), rest.strip_prefix(name.as_bytes())?)))
                .unwrap_or((Some(b'&'), rest)),
            // Word processors and forums turn the `x` between two digits into a multiplication sign.
            [0xc3, 0x97, rest @ ..] => (Some(b'x'), rest),
            // Every other byte of UTF-16 that has no byte-order mark.
            [0, rest @ ..] => (None, rest),
            [byte @ (b'\\' | b'#'), rest @ ..] => (Some(*byte), rest),
            [_, rest @ ..] => (Some(b' '), rest),
        };
        text.extend(replacement);
        line = rest;
    }
}

fn has_link(line: &[u8]) -> bool {
    memchr::memchr_iter(b'(', line).any(|at| line[..at].ends_with(b"]"))
}

/// Mail and chat programs turn whatever looks like a host into `[host](http://host/)`. This undoes
/// that in the line that starts at `start`.
fn unlink(text: &mut Vec<u8>, start: usize) {
    let line = text.split_off(start);
    let mut rest = &line[..];
    while let Some(middle) = memchr::memmem::find(rest, b"](http")
        && let Some(open) = memchr::memrchr(b'[', &rest[..middle])
        && let Some(close) = memchr::memchr(b')', &rest[middle..])
    {
        text.extend_from_slice(&rest[..open]);
        text.extend_from_slice(&rest[open + 1..middle]);
        rest = &rest[middle + close + 1..];
    }
    text.extend_from_slice(rest);
}

/// The length of the mail quoting or comment marks that start a line, up to the last mark and one
/// space. An indent stays, as it shows that a line break did not fall inside a word.
fn margin(line: &[u8]) -> usize {
    let mut end = 0;
    loop {
        let mark = end + line[end..].iter().take_while(|&&byte| byte == b' ').count();
        end = match line[mark..] {
            [b'>' | b'|' | b'#' | b'*' | b'+', b' ', ..] => mark + 2,
            [b'>' | b'+', ..] => mark + 1,
            [b'/', b'/', ..] => mark + 2,
            _ => return end,
        };
    }
}
