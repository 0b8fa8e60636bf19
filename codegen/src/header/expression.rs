//! Works out a constant expression whose macros have been expanded.

use super::Reader;
use super::integer::{Integer, Type};
use crate::{Layout, limits};

/// The binary operators, from those that bind least.
const OPERATORS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", "<=", ">", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

impl Reader<'_> {
    /// The value of `text`, as an array's size or an enumerator has it.
    pub(super) fn value(&self, text: &str) -> Option<i64> {
        self.evaluate(text, false)?.number?.try_into().ok()
    }

    /// Whether `#if` takes `text` for true.
    pub(super) fn holds(&self, text: &str) -> bool {
        self.evaluate(text, true).and_then(Integer::truth) == Some(true)
    }

    fn evaluate(&self, text: &str, is_condition: bool) -> Option<Integer> {
        let tokens = self.macros.expand(text)?;
        let tokens: Vec<&str> = tokens.iter().map(|token| &**token).collect();
        let mut expression = Expression { reader: self, rest: &tokens, is_condition };
        expression.conditional(0).filter(|_| expression.rest.is_empty())
    }
}

/// Each method gives `None` for what is not a constant expression, or nests past the limit.
struct Expression<'a> {
    reader: &'a Reader<'a>,
    rest: &'a [&'a str],
    /// In an `#if`, every number has 64 bits and an unknown name is 0.
    is_condition: bool,
}

impl<'a> Expression<'a> {
    fn eat(&mut self, token: &'a str) -> Option<()> {
        self.rest = self.rest.strip_prefix(&[token])?;
        Some(())
    }

    fn word(&mut self) -> Option<&'a str> {
        self.rest.split_off_first().copied()
    }

    fn conditional(&mut self, depth: usize) -> Option<Integer> {
        let test = self.binary(0, depth)?;
        if self.eat("?").is_none() {
            return Some(test);
        }
        let yes = if self.rest.first() == Some(&":") { test } else { self.conditional(depth + 1)? };
        self.eat(":")?;
        let no = self.conditional(depth + 1)?;
        Some(yes.common(no).of(test.truth().and_then(|truth| if truth { yes } else { no }.number)))
    }

    /// An operand, and the operators from `level` up that follow it.
    fn binary(&mut self, level: usize, depth: usize) -> Option<Integer> {
        let mut left = self.unary(depth)?;
        let level_of = |operator| OPERATORS.iter().position(|all| all.contains(operator));
        while let Some(found) = self.rest.first().and_then(level_of).filter(|&it| it >= level) {
            left = left.binary(self.word()?, self.binary(found + 1, depth)?);
        }
        Some(left)
    }

    fn unary(&mut self, depth: usize) -> Option<Integer> {
        let depth = Some(depth + 1).filter(|&depth| depth <= limits::NESTING)?;
        let size = |bytes: u32| Type::SIZE.of(Some(bytes.into()));
        match self.word()? {
            operator @ ("+" | "-" | "~" | "!") => Some(self.unary(depth)?.unary(operator)),
            "(" => match self.type_name() {
                Some(ty) => Some(ty.of(self.unary(depth)?.number)),
                None => self.conditional(depth).filter(|_| self.eat(")").is_some()),
            },
            "defined" if self.is_condition => {
                let has_parentheses = self.eat("(").is_some();
                let is_defined = self.reader.macros.is_defined(self.word()?);
                let value = Type::LONG.of(Some(is_defined.into()));
                (!has_parentheses || self.eat(")").is_some()).then_some(value)
            }
            "sizeof" => self.size_of(depth).map(size),
            "offsetof" | "__builtin_offsetof" => {
                let layout = self.eat("(").and_then(|()| self.layout())?;
                let name = self.eat(",").and_then(|()| self.word())?;
                self.eat(")")?;
                layout.fields.iter().find(|field| field.name == name).map(|it| size(it.offset))
            }
            word if !word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') => {
                Integer::literal(word, if self.is_condition { 64 } else { 32 })
            }
            _ if self.is_condition => Some(Type::LONG.of(Some(0))),
            name => Integer::fitted((*self.reader.enumerators.get(name)?).into(), Type::INT, true),
        }
    }

    /// A layout's size in C's bytes is its size in bits.
    fn size_of(&mut self, depth: usize) -> Option<u32> {
        let start = self.rest;
        if self.eat("(").is_some() {
            if let Some(ty) = self.type_name() {
                return Some(ty.bits / 8);
            } else if let Some(layout) = self.layout() {
                return self.eat(")").map(|()| layout.bits);
            }
        }
        self.rest = start;
        Some(self.unary(depth)?.ty.bits / 8)
    }

    /// Takes the name of an integer type and the `)` after it, or nothing.
    fn type_name(&mut self) -> Option<Type> {
        let end = self.rest.iter().take(5).position(|&token| token == ")")?;
        let ty = Type::named(&self.rest[..end])?;
        self.rest = &self.rest[end + 1..];
        Some(ty)
    }

    fn layout(&mut self) -> Option<&'a Layout> {
        self.eat("struct").or_else(|| self.eat("union"))?;
        self.reader.header.schema.layout(self.reader.tags.get(self.word()?)?)
    }
}
