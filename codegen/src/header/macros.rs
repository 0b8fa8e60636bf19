//! C's tokens, and the expansion of macros among them.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::limits;

pub(super) type Token = Rc<str>;

/// The most tokens that the expansions of one header may handle. Macros that double multiply.
const WORK: usize = 1 << 22;

/// What headers take from `limits.h`, `stdint.h` and their projects: name, parameters and body.
const STANDARD: &[(&str, Option<&str>, &str)] = &[
    ("CHAR_BIT", None, "8"),
    ("__CHAR_BIT__", None, "8"),
    ("BITS_PER_BYTE", None, "8"),
    ("UCHAR_MAX", None, "255"),
    ("UINT8_MAX", None, "255"),
    ("UINT16_MAX", None, "65535"),
    ("BIT", Some("n"), "(1ul << (n))"),
    ("BIT_ULL", Some("n"), "(1ul << (n))"),
    ("UCS_BIT", Some("n"), "(1ul << (n))"),
    ("RTE_BIT32", Some("n"), "(1u << (n))"),
    ("RTE_BIT64", Some("n"), "(1ul << (n))"),
];

/// The tokens of an expression, without its comments.
pub(super) fn tokens(mut text: &str) -> Vec<Token> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut all = Vec::new();
    while let Some(first) = text.chars().next() {
        let end = |mark: &str| text[2..].find(mark).map_or(text.len(), |at| 2 + at + mark.len());
        let (len, counts) = match text.get(..2) {
            Some("/*") => (end("*/"), false),
            Some("//") => (end("\n"), false),
            Some("<<" | ">>" | "<=" | ">=" | "==" | "!=" | "&&" | "||") => (2, true),
            Some(_) if first == '\'' => (end("'"), true),
            _ if is_word(first) => (text.find(|c| !is_word(c)).unwrap_or(text.len()), true),
            _ => (first.len_utf8(), !first.is_whitespace() && first != '\\'),
        };
        all.extend(counts.then(|| text[..len].into()));
        text = &text[len..];
    }
    all
}

struct Macro {
    parameters: Option<Vec<Token>>,
    body: Vec<Token>,
}

impl Macro {
    fn new(parameters: Option<&str>, body: &str) -> Self {
        let names = |list| tokens(list).into_iter().filter(|it| !"(,)".contains(&**it)).collect();
        Self { parameters: parameters.map(names), body: tokens(body) }
    }
}

pub(super) struct Macros {
    own: HashMap<String, Macro>,
    /// They serve where the header has none of the name, and `defined` does not see them.
    standard: HashMap<&'static str, Macro>,
    work: Cell<usize>,
}

impl Macros {
    pub(super) fn new() -> Self {
        let standard = STANDARD.iter().map(|&(name, list, body)| (name, Macro::new(list, body)));
        Self { own: HashMap::new(), standard: standard.collect(), work: Cell::new(0) }
    }

    pub(super) fn define(&mut self, name: &str, parameters: Option<&str>, body: &str) {
        self.own.insert(name.to_owned(), Macro::new(parameters, body));
    }

    pub(super) fn undefine(&mut self, name: &str) {
        self.own.remove(name);
    }

    pub(super) fn is_defined(&self, name: &str) -> bool {
        self.own.contains_key(name)
    }

    /// Whether some expansion was given up for the work that all of them took.
    pub(super) fn is_exhausted(&self) -> bool {
        self.work.get() > WORK
    }

    /// `None` if a call is malformed, or at a limit.
    pub(super) fn expand(&self, text: &str) -> Option<Vec<Token>> {
        self.replace(&tokens(text), &mut Vec::new(), 0)
    }

    /// `open` has the macros whose bodies are being expanded, which C does not expand again.
    fn replace(
        &self,
        mut rest: &[Token],
        open: &mut Vec<Token>,
        depth: usize,
    ) -> Option<Vec<Token>> {
        self.spend(rest.len(), depth)?;
        let mut out: Vec<Token> = Vec::new();
        while let Some(name) = rest.split_off_first() {
            let mut before = out.iter().rev().take(2).skip_while(|token| &***token == "(");
            let is_tested = before.next().is_some_and(|token| &**token == "defined");
            let found = self.own.get(&**name).or(self.standard.get(&**name));
            let body = match found.filter(|_| !is_tested && !open.contains(name)) {
                Some(Macro { parameters: None, body }) => body.clone(),
                Some(Macro { parameters: Some(names), body })
                    if rest.first().is_some_and(|it| &**it == "(") =>
                {
                    let given = arguments(&mut rest)?.into_iter();
                    let given = given.map(|argument| self.replace(argument, open, depth + 1));
                    let given: HashMap<_, _> =
                        names.iter().zip(given.collect::<Option<Vec<_>>>()?).collect();
                    let mut filled = Vec::new();
                    for token in body {
                        let part = given.get(token).map_or(std::slice::from_ref(token), |it| it);
                        self.spend(part.len(), depth)?;
                        filled.extend_from_slice(part);
                    }
                    filled
                }
                _ => {
                    out.push(name.clone());
                    continue;
                }
            };
            open.push(name.clone());
            out.append(&mut self.replace(&body, open, depth + 1)?);
            open.pop();
        }
        Some(out)
    }

    /// A size that is one token, as nearly all are, is free.
    fn spend(&self, tokens: usize, depth: usize) -> Option<()> {
        self.work.set(self.work.get() + if depth == 0 && tokens < 2 { 0 } else { tokens + 1 });
        (depth < limits::NESTING && !self.is_exhausted()).then_some(())
    }
}

/// Takes a list in parentheses from the front of `rest`.
fn arguments<'a>(rest: &mut &'a [Token]) -> Option<Vec<&'a [Token]>> {
    let (mut all, mut start, mut depth) = (Vec::new(), 1, 0);
    for (at, token) in rest.iter().enumerate() {
        depth += i32::from(&**token == "(") - i32::from(&**token == ")");
        if depth == 0 || (depth == 1 && &**token == ",") {
            all.push(&rest[start..at]);
            start = at + 1;
        }
        if depth == 0 {
            *rest = &rest[start..];
            return Some(all);
        }
    }
    None
}
