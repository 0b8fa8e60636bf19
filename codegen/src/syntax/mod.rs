//! The syntax tree of a `.prm` file. Nothing in it has been checked.

mod lexer;
mod parser;

pub(crate) use parser::parse;

use crate::{Count, Enum, Location, Role, Unit};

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
    Uint(u32, Option<Unit>),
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

/// The digits of a word such as `u24`.
pub(crate) fn width_digits(word: &str) -> Option<&str> {
    let digits = word.strip_prefix('u')?;
    (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())).then_some(digits)
}
