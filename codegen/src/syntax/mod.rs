//! The syntax tree of a `.prm` file. Nothing in it has been checked.

mod lexer;
mod parser;

#[cfg(feature = "headers")]
pub(crate) use lexer::is_name;
pub(crate) use parser::parse;

use crate::{Count, Enum, Kind, Location, Role, Source, TailCount};
use lexer::{Lexer, Token};

pub(crate) enum Item {
    Enum(Enum),
    Layout(LayoutDecl),
    Command(CommandDecl),
}

pub(crate) struct LayoutDecl {
    pub(crate) name: String,
    pub(crate) doc: String,
    pub(crate) bits: u32,
    pub(crate) is_union: bool,
    pub(crate) fields: Vec<FieldDecl>,
    pub(crate) splits: Vec<SplitDecl>,
    pub(crate) location: Location,
}

pub(crate) struct FieldDecl {
    pub(crate) name: String,
    pub(crate) doc: String,
    pub(crate) offset: u32,
    pub(crate) element: Type,
    pub(crate) count: Count,
    pub(crate) tail_count: Option<TailCount>,
    pub(crate) role: Role,
    pub(crate) location: Location,
}

pub(crate) struct SplitDecl {
    pub(crate) name: String,
    pub(crate) doc: String,
    pub(crate) value: Type,
    pub(crate) parts: Vec<String>,
    pub(crate) location: Location,
}

pub(crate) enum Type {
    Number(u32, Kind),
    /// An enum or a layout. If nothing has this name, it may be a signed width such as `i32`.
    Named(String),
}

pub(crate) struct CommandDecl {
    pub(crate) name: String,
    /// Absent when the name is a variant of `command_opcode`.
    pub(crate) opcode: Option<u64>,
    pub(crate) input: String,
    pub(crate) output: String,
    pub(crate) location: Location,
}

/// Whether `source` opens as a `.prm` file does, with two words and a `:` or `=`. No C does.
pub(crate) fn opens_as_prm(source: &Source) -> bool {
    let mut lexer = Lexer::new(source);
    let mut tokens = std::iter::from_fn(|| lexer.next().ok())
        .map(|(token, _)| token)
        .filter(|token| !matches!(token, Token::Doc(_)));
    matches!(
        [(); 3].map(|()| tokens.next()),
        [Some(Token::End), ..]
            | [Some(Token::Word(_)), Some(Token::Word(_)), Some(Token::Symbol(":" | "="))]
    )
}

/// The digits of a word such as `u24`.
pub(crate) fn width_digits(word: &str) -> Option<&str> {
    digits_after('u', word)
}

/// The width of a word such as `i32`. One that is too long to count comes out as `u32::MAX`.
pub(crate) fn signed_width(word: &str) -> Option<u32> {
    digits_after('i', word).map(|digits| digits.parse().unwrap_or(u32::MAX))
}

fn digits_after(letter: char, word: &str) -> Option<&str> {
    let digits = word.strip_prefix(letter)?;
    (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())).then_some(digits)
}
