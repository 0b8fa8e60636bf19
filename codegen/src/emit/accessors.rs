//! Getters, setters and builders.

use super::{Emitter, PRM, Shape, doc, names};
use crate::{Count, Field, Layout, Split};

/// The source fragments that make up the three accessors of one value.
struct Access {
    ty: String,
    read: String,
    write: String,
    /// Whether the getter returns a reference, which cannot be done in a `const fn`.
    lends: bool,
}

/// The size of the big-endian word through which `width` bits of `layout` are accessed.
pub(super) fn word_bits(layout: &Layout, width: u32) -> u32 {
    if width <= 32 { layout.bits.min(32) } else { 64 }
}

impl Emitter<'_> {
    pub(super) fn accessors(&mut self, layout: &Layout, field: &Field) {
        let shape = Shape::of(field);
        let is_byte_string = matches!(shape, Shape::Bytes) && field.width == 8;
        let is_one_value = is_byte_string || matches!(shape, Shape::Set(_));
        let (index, offset, width) = match field.count {
            Count::Array(count) if !is_one_value => {
                let offset = format!(
                    "{PRM}::rt::element({:#x}, {}, {count}, index)",
                    field.offset, field.width
                );
                (", index: usize", offset, field.width)
            }
            _ => ("", format!("{:#x}", field.offset), field.bits()),
        };
        let access = match shape {
            Shape::Opaque => return,
            Shape::Tail => return self.tail(layout, field),
            Shape::Set(members) => self.wide_set(layout, field, members),
            Shape::Number => {
                let word = word_bits(layout, width);
                let bits = format!("{PRM}::rt::get{word}(&self.0, {offset}, {width})");
                let (ty, read, value) = self.number(&field.kind, width, &bits);
                let write = format!(
                    "{PRM}::rt::set{word}(&mut self.0, {offset}, {width}, {value} as u{word});"
                );
                Access { ty, read, write, lends: false }
            }
            Shape::Bytes => {
                let ty = format!("[u8; {}]", width / 8);
                let (shared, unique) = (
                    format!("{PRM}::rt::bytes(&self.0, {offset})"),
                    format!("{PRM}::rt::bytes_mut(&mut self.0, {offset})"),
                );
                emit!(self, "    /// Borrows `{}`.", field.name);
                emit!(
                    self,
                    "    #[inline(always)]\n    pub const fn {}(&self{index}) -> &{ty} {{ {shared} }}",
                    names::lender(&field.name, "ref")
                );
                emit!(self, "    /// Borrows `{}` to change it in place.", field.name);
                emit!(
                    self,
                    "    #[inline(always)]\n    pub const fn {}(&mut self{index}) -> &mut {ty} {{ {unique} }}",
                    names::lender(&field.name, "mut")
                );
                Access {
                    ty,
                    read: format!("*{shared}"),
                    write: format!("*{unique} = value;"),
                    lends: false,
                }
            }
            Shape::Nested(name) => {
                let ty = self.path(name);
                emit!(self, "    /// Borrows `{}` to change it in place.", field.name);
                emit!(
                    self,
                    "    #[inline(always)]\n    pub fn {}(&mut self{index}) -> &mut {ty} {{ {PRM}::rt::nested_mut(&mut self.0, {offset}) }}",
                    names::lender(&field.name, "mut")
                );
                let read = format!("{PRM}::rt::nested(&self.0, {offset})");
                let write =
                    format!("*{PRM}::rt::bytes_mut(&mut self.0, {offset}) = value.to_array();");
                Access { ty, read, write, lends: true }
            }
        };
        self.methods(&field.name, &field.doc, index, &access);
    }

    pub(super) fn split(&mut self, layout: &Layout, split: &Split) {
        let (mut reads, mut writes, mut shift) = (Vec::new(), String::new(), split.width);
        for part in split.parts.iter().filter_map(|name| layout.field(name)) {
            let Field { offset, width, .. } = *part;
            let word = word_bits(layout, width);
            let mask = u64::MAX >> (64 - width);
            shift -= width;
            reads.push(format!(
                "({PRM}::rt::get{word}(&self.0, {offset:#x}, {width}) as u64) << {shift}"
            ));
            writes += &format!(
                " {PRM}::rt::set{word}(&mut self.0, {offset:#x}, {width}, (bits >> {shift} & {mask:#x}) as u{word});"
            );
        }
        let (ty, read, value) = self.number(&split.kind, split.width, "bits");
        let read = format!("let bits = {}; {read}", reads.join(" | "));
        let write = format!("let bits = {value} as u64;{writes}");
        self.methods(&split.name, &split.doc, "", &Access { ty, read, write, lends: false });
    }

    /// All the elements of `field` as one set of the enum `members`.
    fn wide_set(&self, layout: &Layout, field: &Field, members: &str) -> Access {
        let (width, word) = (field.width, word_bits(layout, field.width));
        let (mut read, mut write) = (format!("{PRM}::BitSet::new()"), String::new());
        for first in (0..field.bits()).step_by(width as usize) {
            let place = format!("self.0, {:#x}, {width}", field.offset + first);
            read = format!(
                "{PRM}::rt::add_members({read}, {first}, {PRM}::rt::get{word}(&{place}) as u64)"
            );
            write += &format!(
                "{PRM}::rt::set{word}(&mut {place}, {PRM}::rt::members(&value, {first}, {width}) as u{word}); "
            );
        }
        Access { ty: self.set_type(members, field.bits()), read, write, lends: false }
    }

    fn methods(&mut self, name: &str, text: &str, index: &str, access: &Access) {
        let [get, set, with] = names::accessors(name);
        let Access { ty, read, write, .. } = access;
        let (constness, reference) = if access.lends { ("", "&") } else { ("const ", "") };
        let (argument, panics) = match index {
            "" => ("", ""),
            _ => (
                "index, ",
                "\n    ///\n    /// # Panics\n    /// If `index` is past the end of the array.",
            ),
        };
        emit!(self, "    {}{panics}", doc(text, &format!("Reads `{name}`.")));
        emit!(
            self,
            "    #[inline(always)]\n    pub {constness}fn {get}(&self{index}) -> {reference}{ty} {{\n        {read}\n    }}"
        );
        emit!(self, "    /// Writes `{name}`.{panics}");
        emit!(
            self,
            "    #[inline(always)]\n    pub const fn {set}(&mut self{index}, value: {ty}) {{\n        {write}\n    }}"
        );
        emit!(self, "    /// A copy with `{name}` replaced.{panics}");
        emit!(
            self,
            "    #[inline(always)]\n    #[must_use]\n    pub const fn {with}(mut self{index}, value: {ty}) -> Self {{\n        self.{set}({argument}value);\n        self\n    }}"
        );
    }
}
