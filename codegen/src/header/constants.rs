//! The macros and enumerators of a header, which array sizes, conditionals and opcodes refer to.

use super::Reader;
use super::file::Syntax;
use super::macros::tokens;
use crate::{Command, Layout};

impl Reader<'_> {
    /// Takes note of a `#define`, an `#undef` or an `enum`.
    pub(super) fn define(&mut self, item: Syntax<'_>) {
        let text = |part| item.child(part).map(Syntax::text);
        match (item.kind(), text("name")) {
            ("enum_specifier", _) => self.enumeration(item),
            (_, Some(name)) => {
                self.macros.define(name, text("parameters"), text("value").unwrap_or(""))
            }
            _ if text("directive").is_some_and(|word| word.ends_with("undef")) => {
                let words = tokens(text("argument").unwrap_or(""));
                words.first().into_iter().for_each(|name| self.macros.undefine(name));
            }
            _ => {}
        }
    }

    fn enumeration(&mut self, item: Syntax<'_>) {
        let mut next = Some(0);
        for enumerator in item.child("body").map(Syntax::children).unwrap_or_default() {
            let value = enumerator.child("value").map_or(next, |value| self.value(value.text()));
            let name = enumerator.child("name").map(|name| name.text().to_owned());
            self.enumerators.extend(name.zip(value));
            next = value.and_then(|value| value.checked_add(1));
        }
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
                    self.macros.is_defined(name.text()) != negated
                }
                Some(condition) => self.holds(condition.text()),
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

    pub(super) fn add_commands(&mut self) {
        let schema = &self.header.schema;
        let command = |input: &Layout| {
            let name = input.name.strip_suffix("_in")?;
            let output = schema.layout(&format!("{name}_out"))?;
            let constant =
                |prefix| self.value(&format!("{prefix}_CMD_OP_{}", name.to_ascii_uppercase()));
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
        commands.into_iter().for_each(|command| self.header.schema.add_command(command));
    }
}
