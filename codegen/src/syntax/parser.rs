//! A parser for the grammar in `docs/dsl.md`. It does not recurse, so no input can exhaust the stack.

use std::ops::Range;

use super::lexer::{Lexer, Token};
use super::{
    CommandDecl, FieldDecl, Item, LayoutDecl, SplitDecl, Type, signed_width, width_digits,
};
use crate::{
    Count, Diagnostic, Enum, Error, Kind, Location, Pow2, Role, Source, TailCount, Unit, Variant,
    limits,
};

type Parsed<T> = Result<T, Diagnostic>;

pub(crate) fn parse(source: &Source) -> Result<Vec<Item>, Error> {
    if source.text().len() > limits::SOURCE_BYTES {
        return Err(Error::too_long(source.name()));
    }
    let mut lexer = Lexer::new(source);
    let (token, span) = lexer.next()?;
    let mut parser = Parser { source, lexer, token, span, previous_end: 0 };
    let mut items = Vec::new();
    while parser.token != Token::End {
        items.push(parser.item()?);
    }
    Ok(items)
}

struct Parser<'a> {
    source: &'a Source,
    lexer: Lexer<'a>,
    token: Token<'a>,
    span: Range<usize>,
    previous_end: usize,
}

impl Parser<'_> {
    fn item(&mut self) -> Parsed<Item> {
        let doc = self.doc()?;
        let start = self.span.start;
        if self.eat(Token::Word("enum"))? {
            self.enumeration(doc, start).map(Item::Enum)
        } else if self.eat(Token::Word("layout"))? {
            self.layout(doc, start, false).map(Item::Layout)
        } else if self.eat(Token::Word("union"))? {
            self.layout(doc, start, true).map(Item::Layout)
        } else if self.eat(Token::Word("command"))? {
            self.command(start).map(Item::Command)
        } else {
            Err(self.expected("`layout`, `union`, `enum` or `command`"))
        }
    }

    fn enumeration(&mut self, doc: String, start: usize) -> Parsed<Enum> {
        let name = self.name()?;
        self.symbol(":")?;
        let width = self.width()?.ok_or_else(|| self.expected("a width such as `u8`"))?;
        let location = self.since(start);
        self.symbol("{")?;
        let mut variants = Vec::new();
        while !self.eat(Token::Symbol("}"))? {
            let doc = self.doc()?;
            let start = self.span.start;
            let name = self.name()?;
            self.symbol("=")?;
            let value = self.number("a value")?;
            variants.push(Variant { name, doc, value, location: self.since(start) });
            if self.token != Token::Symbol("}") {
                self.symbol(",")?;
            }
        }
        Ok(Enum { name, doc, width, variants, location })
    }

    fn layout(&mut self, doc: String, start: usize, is_union: bool) -> Parsed<LayoutDecl> {
        let name = self.name()?;
        self.symbol(":")?;
        let bits = self.bits("a size in bits")?;
        let location = self.since(start);
        self.symbol("{")?;
        let (mut fields, mut splits) = (Vec::new(), Vec::new());
        while !self.eat(Token::Symbol("}"))? {
            let doc = self.doc()?;
            if !is_union && self.token == Token::Word("split") {
                splits.push(self.split(doc)?);
            } else {
                fields.push(self.field(doc, is_union)?);
            }
            self.symbol(";")?;
        }
        Ok(LayoutDecl { name, doc, bits, is_union, fields, splits, location })
    }

    fn field(&mut self, doc: String, in_union: bool) -> Parsed<FieldDecl> {
        let start = self.span.start;
        let is_alias = !in_union && self.eat(Token::Word("alias"))?;
        let offset = if in_union { 0 } else { self.bits("the field's offset in bits")? };
        let (name, role) = if is_alias {
            (self.name()?, Role::Alias)
        } else if self.eat(Token::Word("_"))? {
            ("_".to_owned(), Role::Reserved)
        } else {
            (self.name()?, Role::Named)
        };
        self.symbol(":")?;
        let is_array = self.eat(Token::Symbol("["))?;
        let element = self.element()?;
        let mut count = Count::One;
        if is_array {
            count = match self.eat(Token::Symbol(";"))? {
                true => Count::Array(self.bits("the number of elements")?),
                false => Count::Flexible,
            };
            self.symbol("]")?;
        }
        let tail_count = self.tail_count()?;
        let location = self.since(start);
        Ok(FieldDecl { name, doc, offset, element, count, tail_count, role, location })
    }

    fn split(&mut self, doc: String) -> Parsed<SplitDecl> {
        let start = self.span.start;
        self.advance()?;
        let name = self.name()?;
        self.symbol(":")?;
        let value = self.element()?;
        self.symbol("=")?;
        let mut parts = vec![self.name()?];
        while self.eat(Token::Symbol(","))? {
            parts.push(self.name()?);
        }
        Ok(SplitDecl { name, doc, value, parts, location: self.since(start) })
    }

    fn command(&mut self, start: usize) -> Parsed<CommandDecl> {
        let name = self.name()?;
        let opcode = match self.eat(Token::Symbol("="))? {
            true => Some(self.number("an opcode")?),
            false => None,
        };
        self.symbol(":")?;
        let input = self.name()?;
        self.symbol("->")?;
        let output = self.name()?;
        let location = self.since(start);
        self.symbol(";")?;
        Ok(CommandDecl { name, opcode, input, output, location })
    }

    fn element(&mut self) -> Parsed<Type> {
        let Some(width) = self.width()? else {
            let name = self.word("a type")?;
            return match signed_width(&name) {
                Some(width) if self.eat(Token::Word("as"))? => {
                    self.keyword("log2")?;
                    Ok(Type::Number(width, self.power(true)?))
                }
                _ => Ok(Type::Named(name)),
            };
        };
        let kind = if self.eat(Token::Word("as"))? { self.meaning()? } else { Kind::Uint };
        Ok(Type::Number(width, kind))
    }

    /// What follows `as`.
    fn meaning(&mut self) -> Parsed<Kind> {
        if self.eat(Token::Word("log2"))? {
            return self.power(false);
        } else if self.eat(Token::Word("set"))? {
            self.symbol("(")?;
            let members = self.word("an enum")?;
            return self.symbol(")").map(|()| Kind::Set(members));
        }
        let unit =
            self.unit(&[Unit::Bytes, Unit::Strides], "`log2`, `bytes`, `strides` or `set`")?;
        Ok(match self.eat(Token::Symbol("/"))? {
            true => Kind::Multiple { unit, step: self.number("a divisor")? },
            false => Kind::Unit(unit),
        })
    }

    /// What follows `log2`.
    fn power(&mut self, is_signed: bool) -> Parsed<Kind> {
        let plain = Pow2 { unit: None, bias: 0, is_signed: false, zero_is_none: false };
        let mut power = Pow2 { is_signed, ..plain };
        if self.eat(Token::Symbol("("))? {
            let units = [Unit::Bytes, Unit::Strides, Unit::Nanoseconds];
            power.unit = Some(self.unit(&units, "`bytes`, `strides` or `ns`")?);
            self.symbol(")")?;
        }
        if self.eat(Token::Symbol("-"))? {
            power.bias = self.number("a bias")?.try_into().unwrap_or(u32::MAX);
        }
        if self.eat(Token::Word("or"))? {
            self.keyword("none")?;
            power.zero_is_none = true;
        }
        Ok(if power == plain { Kind::Unit(Unit::Log2) } else { Kind::Pow2(power) })
    }

    fn unit(&mut self, units: &[Unit], what: &str) -> Parsed<Unit> {
        let found = units.iter().find(|unit| self.token == Token::Word(unit.keyword()));
        let unit = *found.ok_or_else(|| self.expected(what))?;
        self.advance().map(|()| unit)
    }

    fn tail_count(&mut self) -> Parsed<Option<TailCount>> {
        if !self.eat(Token::Word("count"))? {
            return Ok(None);
        }
        Ok(Some(match self.eat(Token::Word("_"))? {
            true => TailCount::Rest,
            false => TailCount::Field(self.word("the name of a field, or `_`")?),
        }))
    }

    fn width(&mut self) -> Parsed<Option<u32>> {
        let Token::Word(word) = self.token else { return Ok(None) };
        let Some(digits) = width_digits(word) else { return Ok(None) };
        let width = self.within_limit(digits.parse().unwrap_or(u64::MAX))?;
        if width == 0 {
            return Err(self.expected("a width of at least one bit"));
        }
        self.advance()?;
        Ok(Some(width))
    }

    fn bits(&mut self, what: &str) -> Parsed<u32> {
        let Token::Number(value) = self.token else { return Err(self.expected(what)) };
        let bits = self.within_limit(value)?;
        self.advance()?;
        Ok(bits)
    }

    fn within_limit(&self, value: u64) -> Parsed<u32> {
        u32::try_from(value).ok().filter(|&bits| bits <= limits::LAYOUT_BITS).ok_or_else(|| {
            let limit = limits::LAYOUT_BITS >> 20;
            Diagnostic::new(
                &self.here(),
                format!("this is past the limit of {limit} Mbit for a layout"),
            )
        })
    }

    fn number(&mut self, what: &str) -> Parsed<u64> {
        let Token::Number(value) = self.token else { return Err(self.expected(what)) };
        self.advance()?;
        Ok(value)
    }

    fn name(&mut self) -> Parsed<String> {
        self.word("a name")
    }

    fn word(&mut self, what: &str) -> Parsed<String> {
        match self.token {
            Token::Word(word) if word != "_" => {
                self.advance()?;
                Ok(word.to_owned())
            }
            _ => Err(self.expected(what)),
        }
    }

    fn doc(&mut self) -> Parsed<String> {
        let mut lines = Vec::new();
        while let Token::Doc(line) = self.token {
            lines.push(line.replace(char::is_control, " "));
            self.advance()?;
        }
        Ok(lines.join("\n"))
    }

    fn symbol(&mut self, symbol: &str) -> Parsed<()> {
        match self.eat(Token::Symbol(symbol))? {
            true => Ok(()),
            false => Err(self.expected(&format!("`{symbol}`"))),
        }
    }

    fn keyword(&mut self, word: &str) -> Parsed<()> {
        match self.eat(Token::Word(word))? {
            true => Ok(()),
            false => Err(self.expected(&format!("`{word}`"))),
        }
    }

    fn eat(&mut self, token: Token<'_>) -> Parsed<bool> {
        let found = self.token == token;
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    fn advance(&mut self) -> Parsed<()> {
        self.previous_end = self.span.end;
        (self.token, self.span) = self.lexer.next()?;
        Ok(())
    }

    fn here(&self) -> Location {
        self.source.locate(self.span.clone())
    }

    fn since(&self, start: usize) -> Location {
        self.source.locate(start..self.previous_end)
    }

    fn expected(&self, what: &str) -> Diagnostic {
        let found = match self.token {
            Token::End => "the end of the file".to_owned(),
            Token::Doc(_) => "a doc comment".to_owned(),
            _ => format!("`{:.80}`", &self.source.text()[self.span.clone()]),
        };
        Diagnostic::new(&self.here(), format!("expected {what}, found {found}"))
    }
}
