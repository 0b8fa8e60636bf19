//! Cuts `.prm` text into tokens.

use std::ops::Range;

use crate::{Diagnostic, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Word(&'a str),
    Number(u64),
    /// One line of a `///` comment.
    Doc(&'a str),
    Symbol(&'a str),
    End,
}

pub(super) struct Lexer<'a> {
    source: &'a Source,
    position: usize,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(source: &'a Source) -> Self {
        Self { source, position: 0 }
    }

    pub(super) fn next(&mut self) -> Result<(Token<'a>, Range<usize>), Diagnostic> {
        loop {
            self.take_while(char::is_whitespace);
            let start = self.position;
            let rest = &self.source.text()[start..];
            let token = match rest.chars().next() {
                None => Token::End,
                Some('/') if rest.starts_with("//") => {
                    let comment = self.take_while(|c| c != '\n');
                    match comment.strip_prefix("///") {
                        Some(doc) if !doc.starts_with('/') => Token::Doc(doc.trim()),
                        _ => continue,
                    }
                }
                Some('0'..='9') => {
                    let digits = self.take_while(is_word_char);
                    let problem = "this is not a decimal or hexadecimal number of at most 64 bits";
                    match number(digits) {
                        Some(number) => Token::Number(number),
                        None if is_name(digits) => Token::Word(digits),
                        None => return Err(self.error(start, problem)),
                    }
                }
                Some(c) if is_word_char(c) => Token::Word(self.take_while(is_word_char)),
                Some('-') if rest.starts_with("->") => Token::Symbol(self.take(2)),
                Some(c) if "{}[]():;,=-/".contains(c) => Token::Symbol(self.take(1)),
                Some(other) => {
                    self.take(other.len_utf8());
                    return Err(self.error(start, format!("unexpected character {other:?}")));
                }
            };
            return Ok((token, start..self.position));
        }
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        self.position += bytes;
        &self.source.text()[self.position - bytes..self.position]
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = &self.source.text()[self.position..];
        self.take(rest.find(|c| !wanted(c)).unwrap_or(rest.len()))
    }

    fn error(&self, start: usize, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(&self.source.locate(start..self.position), message)
    }
}

/// Names are limited to these characters, which is what lets them be pasted into Rust.
fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Whether `text` can be written as a name. It may start with a digit, as `2rst_qp_in` does.
pub(crate) fn is_name(text: &str) -> bool {
    let plain = text.replace('_', "").to_ascii_lowercase();
    let is_numeric = plain.starts_with("0x") || plain.bytes().all(|byte| byte.is_ascii_digit());
    let starts_well = text.starts_with(|c: char| !c.is_ascii_digit()) || !is_numeric;
    text != "_" && starts_well && text.chars().all(is_word_char)
}

fn number(digits: &str) -> Option<u64> {
    let digits = digits.replace('_', "").to_ascii_lowercase();
    match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => digits.parse().ok(),
    }
}
