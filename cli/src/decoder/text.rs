//! Turns a log as pasted into lines of printable ASCII.
//!
//! Everything else in the decoder sees only these lines, so no control character of a log can reach
//! the output.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, ensure};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

/// The longest line, without its line break.
const LINE_BYTES: usize = 1 << 20;

const ESCAPE: u8 = 0x1b;

/// `input` without its byte-order mark, and as UTF-8 if the mark names another encoding.
pub(super) fn transcode<R: Read>(input: R) -> DecodeReaderBytes<R, Vec<u8>> {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

pub(super) struct Lines<R> {
    input: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    raw: Vec<u8>,
    count: u64,
}

impl<R: Read> Lines<R> {
    pub(super) fn new(input: R) -> Self {
        let input = BufReader::with_capacity(64 << 10, transcode(input));
        Self { input, raw: Vec::new(), count: 0 }
    }

    /// Appends the next line and a line feed to `text`. False at the end of the input.
    pub(super) fn append_to(&mut self, text: &mut Vec<u8>) -> Result<bool> {
        self.raw.clear();
        let most = (LINE_BYTES + "\r\n".len()) as u64;
        if self.input.by_ref().take(most).read_until(b'\n', &mut self.raw)? == 0 {
            return Ok(false);
        }
        self.count += 1;
        let line = self.raw.strip_suffix(b"\n").unwrap_or(&self.raw);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        ensure!(line.len() <= LINE_BYTES, "line {} is longer than the limit of 1 MiB", self.count);

        let start = text.len();
        // `fold` has no early exit, so it is vectorized.
        match line.iter().fold(true, |plain, &byte| plain & is_plain(byte)) {
            true => text.extend_from_slice(line),
            false => append_cleaned(line, text),
        }
        let margin = margin(&text[start..]);
        if margin > 0 {
            text.drain(start..start + margin);
        }
        text.push(b'\n');
        Ok(true)
    }
}

fn is_plain(byte: u8) -> bool {
    (b' '..=b'~').contains(&byte) & (byte != b'\\') & (byte != b'#')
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
            [byte @ (b'\\' | b'#'), rest @ ..] => (Some(*byte), rest),
            [_, rest @ ..] => (Some(b' '), rest),
        };
        text.extend(replacement);
        line = rest;
    }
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
