//! The integers that a header names, which array sizes, conditionals and opcodes refer to.

use std::collections::HashMap;

use super::file::{Syntax, parse_c};
use crate::{Command, Layout, Schema, Source, limits};

/// Every macro and enumerator so far, with its value if that is an integer we could work out.
#[derive(Default)]
pub(super) struct Constants(HashMap<String, Option<i64>>);

impl Constants {
    /// Takes note of a `#define` or an `enum`.
    pub(super) fn define(&mut self, item: Syntax<'_>) {
        if item.kind() != "enum_specifier" {
            let body = item.child("value").filter(|_| item.kind() == "preproc_def");
            let value = body.and_then(|body| self.macro_value(body.text()));
            self.0.extend(item.child("name").map(|name| (name.text().to_owned(), value)));
            return;
        }
        let mut next = Some(0);
        for enumerator in item.child("body").map(Syntax::children).unwrap_or_default() {
            let value = enumerator.child("value").map_or(next, |value| self.value(value));
            self.0.extend(enumerator.child("name").map(|name| (name.text().to_owned(), value)));
            next = value.and_then(|value| value.checked_add(1));
        }
    }

    /// The grammar leaves a macro's body as text, so it is parsed again as a statement.
    fn macro_value(&self, body: &str) -> Option<i64> {
        if let Some(value) = literal(body.trim()) {
            return Some(value);
        }
        let source = Source::new("", &format!("{body}\n;"));
        let tree = parse_c(source.text()).filter(|tree| !tree.root_node().has_error())?;
        self.value(*Syntax::root(&tree, &source).children().first()?)
    }

    pub(super) fn value(&self, expression: Syntax<'_>) -> Option<i64> {
        self.evaluate(expression, None, 0)
    }

    /// The items of whichever branch of an `#if` or `#ifdef` the preprocessor would keep.
    pub(super) fn active_branch<'a>(&self, conditional: Syntax<'a>) -> Vec<Syntax<'a>> {
        let mut branch = Some(conditional);
        while let Some(this) = branch {
            let test = this.child("condition").or(this.child("name"));
            let taken = match test {
                None => true,
                Some(name) if this.kind().contains("ifdef") => {
                    let negated =
                        this.node.child(0).is_some_and(|word| word.kind().ends_with("ndef"));
                    self.0.contains_key(name.text()) != negated
                }
                Some(condition) => {
                    self.evaluate(condition, Some(0), 0).is_some_and(|value| value != 0)
                }
            };
            branch = this.child("alternative");
            if taken {
                let is_item = |item: &Syntax<'_>| {
                    ![test, branch].iter().flatten().any(|other| other.node == item.node)
                };
                return this.children().into_iter().filter(is_item).collect();
            }
        }
        Vec::new()
    }

    /// `undefined` is the value of a name that was never defined.
    fn evaluate(
        &self,
        expression: Syntax<'_>,
        undefined: Option<i64>,
        depth: usize,
    ) -> Option<i64> {
        if depth >= limits::NESTING {
            return None;
        }
        let operand = |operand| self.evaluate(operand, undefined, depth + 1);
        let operator = || expression.child("operator").map(Syntax::text);
        match expression.kind() {
            "number_literal" => literal(expression.text()),
            "identifier" => self.0.get(expression.text()).copied().unwrap_or(undefined),
            "preproc_defined" => {
                Some(self.0.contains_key(expression.children().first()?.text()).into())
            }
            "parenthesized_expression" | "expression_statement" => {
                operand(*expression.children().first()?)
            }
            "unary_expression" => {
                let value = operand(expression.child("argument")?)?;
                match operator()? {
                    "!" => Some((value == 0).into()),
                    "-" => value.checked_neg(),
                    _ => None,
                }
            }
            "binary_expression" => binary(
                operand(expression.child("left")?)?,
                operator()?,
                operand(expression.child("right")?)?,
            ),
            _ => None,
        }
    }

    pub(super) fn add_commands(&self, schema: &mut Schema) {
        let command = |input: &Layout| {
            let name = input.name.strip_suffix("_in")?;
            let output = schema.layout(&format!("{name}_out"))?;
            let constant =
                |prefix| *self.0.get(&format!("{prefix}_CMD_OP_{}", name.to_ascii_uppercase()))?;
            let opcode = constant("MLX5").or_else(|| constant("UCT_IB_MLX5"))?.try_into().ok()?;
            (input.starts_with("opcode", 16) && output.starts_with("status", 8)).then(|| Command {
                name: name.to_owned(),
                opcode,
                input: input.name.clone(),
                output: output.name.clone(),
                location: input.location.clone(),
            })
        };
        let commands: Vec<_> = schema.layouts().iter().filter_map(command).collect();
        commands.into_iter().for_each(|command| schema.add_command(command));
    }
}

fn binary(left: i64, operator: &str, right: i64) -> Option<i64> {
    match operator {
        "+" => left.checked_add(right),
        "-" => left.checked_sub(right),
        "*" => left.checked_mul(right),
        "/" => left.checked_div(right),
        "<<" => left.checked_mul(2_i64.checked_pow(right.try_into().ok()?)?),
        ">>" => left.checked_shr(right.try_into().ok()?),
        "|" => Some(left | right),
        "&" => Some(left & right),
        "&&" => Some((left != 0 && right != 0).into()),
        "||" => Some((left != 0 || right != 0).into()),
        "==" => Some((left == right).into()),
        "!=" => Some((left != right).into()),
        "<" => Some((left < right).into()),
        "<=" => Some((left <= right).into()),
        ">" => Some((left > right).into()),
        ">=" => Some((left >= right).into()),
        _ => None,
    }
}

fn literal(text: &str) -> Option<i64> {
    let text = text.to_ascii_lowercase();
    let digits = text.trim_end_matches(['u', 'l']);
    let (digits, radix) = match digits.strip_prefix("0x") {
        Some(hex) => (hex, 16),
        None if digits.starts_with('0') => (digits, 8),
        None => (digits, 10),
    };
    i64::from_str_radix(digits, radix).ok()
}
