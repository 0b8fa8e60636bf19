//! The accessors of a flexible tail. Its bytes lie outside the layout, so each takes or gives them.

use super::accessors::word_bits;
use super::{Emitter, PRM, doc, names};
use crate::{Field, Kind, Layout, TailCount};

const OPTION: &str = "::core::option::Option";

impl Emitter<'_> {
    pub(super) fn tail(&mut self, layout: &Layout, field: &Field) {
        let element = match (&field.kind, field.width) {
            (Kind::Layout(name), _) => self.path(name),
            (_, 8) => "u8".to_owned(),
            (_, width @ (16 | 32 | 64)) => format!("{PRM}::zerocopy::big_endian::U{width}"),
            (_, width) => format!("[u8; {}]", width / 8),
        };
        let counter = match &field.tail_count {
            Some(TailCount::Field(name)) => layout.field(name),
            _ => None,
        };
        let name = &field.name;
        let [get, set, _] = names::accessors(name);
        let summary = doc(&field.doc, &format!("Reads `{name}`."));
        let changer = format!("/// Borrows `{name}` to change it in place.");

        for (docs, method, helper, mutable) in
            [(summary, get, "tail", ""), (changer, names::lender(name, "mut"), "tail_mut", "mut ")]
        {
            let (slice, all) =
                (format!("&'a {mutable}[{element}]"), format!("{PRM}::rt::{helper}(rest)"));
            emit!(self, "    {docs}\n    ///\n    /// `rest` is what follows the layout.");
            let (result, body) = match counter {
                None => (slice, all),
                Some(Field { name, offset, width, .. }) => {
                    emit!(self, "    /// `None` if it has fewer elements than `{name}` says.");
                    let word = word_bits(layout, *width);
                    let count = format!("{PRM}::rt::get{word}(&self.0, {offset:#x}, {width})");
                    let first = helper.replace("tail", "first");
                    (
                        format!("{OPTION}<{slice}>"),
                        format!("{PRM}::rt::{first}({all}, {count} as u64)"),
                    )
                }
            };
            emit!(
                self,
                "    #[inline]\n    pub fn {method}<'a>(&self, rest: &'a {mutable}[u8]) -> {result} {{ {body} }}"
            );
        }

        emit!(self, "    /// The bytes that must follow the layout for `{name}` to be `elements`.");
        let bytes = format!("{PRM}::zerocopy::IntoBytes::as_bytes(elements)");
        let (result, body) = match counter {
            None => ("&'a [u8]".to_owned(), bytes),
            Some(Field { name, offset, width, .. }) => {
                emit!(
                    self,
                    "    ///\n    /// Sets `{name}`, or gives `None` if that cannot count so many."
                );
                let word = word_bits(layout, *width);
                let count = format!("{PRM}::rt::count(elements, {width})? as u{word}");
                let store =
                    format!("{PRM}::rt::set{word}(&mut self.0, {offset:#x}, {width}, {count})");
                (format!("{OPTION}<&'a [u8]>"), format!("{store}; {OPTION}::Some({bytes})"))
            }
        };
        emit!(
            self,
            "    #[inline]\n    #[must_use]\n    pub fn {set}<'a>(&mut self, elements: &'a [{element}]) -> {result} {{ {body} }}"
        );
    }
}
