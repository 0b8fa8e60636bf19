//! Turns a `struct` or `union` into a layout.

use super::Reader;
use super::file::Syntax;
use crate::{Count, Diagnostic, Error, Field, Finding, Kind, Layout, Role, limits};

/// The size and the alignment of a pointer, in C's bytes.
const POINTER: u32 = 8;

/// Why a layout was not read.
enum Failure {
    /// Something about this layout; the others are still of use.
    Unreadable(Box<Finding>),
    /// A limit, which ends all reading.
    Limit(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Limit(error)
    }
}

/// The members of a `struct` or `union`, with offsets from its own start.
#[derive(Default)]
struct Members {
    bits: u32,
    fields: Vec<Field>,
}

/// The layout that a C tag stands for, if it follows the convention.
fn layout_name(tag: &str) -> Option<&str> {
    let name = tag
        .strip_prefix("mlx5_ifc_")
        .or(tag.strip_prefix("uct_ib_mlx5_").filter(|_| tag.ends_with("_bits")))
        .unwrap_or(tag);
    Some(name.strip_suffix("_bits").unwrap_or(name))
        .filter(|name| name.len() < tag.len() && !name.is_empty())
}

/// `reserved`, `reserved_3` and `reserved_at_40` are padding; `reserved_qpn` is a field.
fn is_reserved(name: &str) -> bool {
    name.strip_prefix("reserved").is_some_and(|rest| {
        let rest = rest.trim_start_matches('_');
        rest.starts_with("at_")
            || rest == "bits"
            || rest.chars().all(|c| c.is_ascii_hexdigit() || c == '_')
    })
}

fn unreadable(layout: &str, field: Option<&str>, at: Syntax<'_>, problem: String) -> Failure {
    Failure::Unreadable(Box::new(Finding::new(layout, field, &at.location(), problem)))
}

fn bounded(bits: Option<i64>, at: Syntax<'_>) -> Result<u32, Error> {
    bits.and_then(|bits| u32::try_from(bits).ok())
        .filter(|&bits| bits <= limits::LAYOUT_BITS)
        .ok_or_else(|| {
            let message = format!(
                "this is past the limit of {} Mbit for a layout",
                limits::LAYOUT_BITS >> 20
            );
            Diagnostic::new(&at.location(), message).into()
        })
}

impl Reader<'_> {
    /// Reads a `struct` or `union` at the top level, if it is a layout.
    pub(super) fn definition(&mut self, item: Syntax<'_>) -> Result<(), Error> {
        let name = item.child("name").and_then(|tag| layout_name(tag.text()));
        let (Some(name), Some(_)) = (name, item.child("body")) else { return Ok(()) };
        match self.layout(name, item, 0) {
            Ok(_) => {}
            Err(Failure::Unreadable(finding)) => self.left_out(*finding, &format!("`{name}`")),
            Err(Failure::Limit(error)) => return Err(error),
        }
        Ok(())
    }

    /// Reports the layouts whose definitions begin in text that is not C.
    pub(super) fn damaged(&mut self, error: Syntax<'_>) {
        for tag in error.children().into_iter().filter(|child| child.kind().ends_with("identifier"))
        {
            if let Some(name) = layout_name(tag.text())
                && tag.node.next_sibling().is_some_and(|next| next.kind() == "{")
            {
                let finding = Finding::new(
                    name,
                    None,
                    &tag.location(),
                    "has a syntax error or no closing brace",
                );
                self.left_out(finding, &format!("`{name}`"));
            }
        }
    }

    fn left_out(&mut self, mut finding: Finding, what: &str) {
        finding.message += &format!(", so {what} is left out");
        self.header.unread.push(finding);
    }

    /// Adds a layout to the schema and returns its size.
    fn layout(&mut self, name: &str, item: Syntax<'_>, depth: usize) -> Result<u32, Failure> {
        let tag = item.child("name");
        let Members { bits, fields } = self.members(name, item, depth)?;
        let is_padded = |field: &&Field| {
            self.header.is_pointer(name, field) && !(field.offset | bits).is_multiple_of(POINTER)
        };
        if let Some(field) = fields.iter().find(is_padded) {
            let problem = "is a pointer, around which C adds padding".to_owned();
            return Err(unreadable(name, Some(&field.name), item, problem));
        }
        if let Some(first) = self.header.schema.layout(name) {
            return Err(unreadable(
                name,
                None,
                item,
                format!("is already defined at {}", first.location),
            ));
        }
        self.tags.extend(tag.map(|tag| (tag.text().to_owned(), name.to_owned())));
        self.header.schema.add_layout(Layout {
            name: name.to_owned(),
            doc: String::new(),
            bits,
            is_union: item.kind() == "union_specifier",
            fields,
            splits: Vec::new(),
            location: tag.unwrap_or(item).location(),
        });
        Ok(bits)
    }

    fn members(
        &mut self,
        layout: &str,
        item: Syntax<'_>,
        depth: usize,
    ) -> Result<Members, Failure> {
        let mut members = Members::default();
        if let Some(body) = item.child("body") {
            let is_union = item.kind() == "union_specifier";
            self.add_members(
                layout,
                body.children(),
                is_union,
                &mut members,
                item.descend(depth)?,
            )?;
            if body.node.has_error() {
                return Err(unreadable(
                    layout,
                    None,
                    body,
                    "has a syntax error or no closing brace".to_owned(),
                ));
            }
        }
        Ok(members)
    }

    fn add_members(
        &mut self,
        layout: &str,
        items: Vec<Syntax<'_>>,
        is_union: bool,
        all: &mut Members,
        depth: usize,
    ) -> Result<(), Failure> {
        for item in items {
            if item.kind().starts_with("preproc_if") {
                let branch = self.active_branch(item);
                self.add_members(layout, branch, is_union, all, item.descend(depth)?)?;
                continue;
            }
            if item.kind().starts_with("preproc") {
                self.define(item);
                continue;
            }
            let members = match self.declaration(layout, item, depth) {
                // A union's other arms do not depend on this one.
                Err(Failure::Unreadable(finding)) if is_union => {
                    self.left_out(*finding, "this arm");
                    continue;
                }
                members => members?,
            };
            for Members { bits, fields } in members {
                let start = if is_union { 0 } else { all.bits };
                all.bits = all.bits.max(bounded(Some(i64::from(start + bits)), item)?);
                all.fields.extend(
                    fields.into_iter().map(|field| Field { offset: start + field.offset, ..field }),
                );
            }
        }
        Ok(())
    }

    /// What each declarator of one line declares, or the members of a nameless `struct` or `union`.
    fn declaration(
        &mut self,
        layout: &str,
        item: Syntax<'_>,
        depth: usize,
    ) -> Result<Vec<Members>, Failure> {
        let invalid =
            || unreadable(layout, None, item, "has a member that is not understood".to_owned());
        let element = item
            .child("type")
            .filter(|_| item.kind() == "field_declaration")
            .ok_or_else(invalid)?;
        let declarators: Vec<_> = item
            .children()
            .into_iter()
            .filter(|child| {
                child.node.start_byte() >= element.node.end_byte()
                    && child.kind() != "attribute_specifier"
            })
            .collect();
        if declarators.is_empty() && element.child("body").is_some() {
            let mut members = self.members(layout, element, depth)?;
            if element.kind() == "union_specifier" {
                let named = members.fields.iter_mut().filter(|field| field.role == Role::Named);
                named.for_each(|field| field.role = Role::Alias);
            }
            return Ok(vec![members]);
        }
        if declarators.is_empty() || (item.node.has_error() && element.child("body").is_none()) {
            return Err(invalid());
        }
        let field = |declarator| self.field(layout, element, declarator, depth);
        declarators
            .into_iter()
            .map(field)
            .map(|field| field.map(|field| Members { bits: field.bits(), fields: vec![field] }))
            .collect()
    }

    fn field(
        &mut self,
        layout: &str,
        element: Syntax<'_>,
        declarator: Syntax<'_>,
        depth: usize,
    ) -> Result<Field, Failure> {
        let pointee = declarator.child("declarator").filter(|it| it.kind() == "field_identifier");
        let pointee = pointee.filter(|_| declarator.kind() == "pointer_declarator");
        // The outermost declarator has the last size, which for `u8` is the width.
        let (mut name, mut sizes) = (pointee.unwrap_or(declarator), Vec::new());
        while let (Some(inner), "array_declarator") = (name.child("declarator"), name.kind()) {
            sizes.push(name.child("size"));
            name = inner;
        }
        if name.kind() != "field_identifier" {
            return Err(unreadable(
                layout,
                None,
                declarator,
                "has a C bit field, a function or an array of pointers".to_owned(),
            ));
        }
        let name = name.text();
        let mut lengths = Vec::new();
        for size in sizes {
            let Some(length) =
                size.map_or(Some(0), |size| self.value(size.text())).filter(|&length| length >= 0)
            else {
                return Err(unreadable(
                    layout,
                    Some(name),
                    declarator,
                    "has a size that is not a known constant".to_owned(),
                ));
            };
            lengths.push(length);
        }

        let (mut width, kind) = match pointee {
            Some(_) => {
                self.header.pointers.insert((layout.to_owned(), name.to_owned()));
                (POINTER, Kind::Uint)
            }
            None => self.element(layout, name, element, depth)?,
        };
        if kind == Kind::Uint && width == 1 && lengths.first().is_some_and(|&length| length > 0) {
            width = bounded(Some(lengths.remove(0)), declarator)?;
        }
        let count = match bounded(
            lengths.iter().try_fold(1_i64, |all, &length| all.checked_mul(length)),
            declarator,
        )? {
            _ if lengths.is_empty() => Count::One,
            0 => Count::Flexible,
            count => bounded(Some(i64::from(count) * i64::from(width)), declarator)
                .map(|_| Count::Array(count))?,
        };
        let role =
            if kind == Kind::Uint && is_reserved(name) { Role::Reserved } else { Role::Named };
        Ok(Field {
            tail_count: None,
            name: name.to_owned(),
            doc: String::new(),
            offset: 0,
            width,
            count,
            kind,
            role,
            location: declarator.location(),
        })
    }

    fn element(
        &mut self,
        layout: &str,
        field: &str,
        element: Syntax<'_>,
        depth: usize,
    ) -> Result<(u32, Kind), Failure> {
        let tag = element.child("name").map(Syntax::text);
        match element.child("body") {
            Some(body) if body.children().is_empty() => Ok((0, Kind::Uint)),
            Some(_) => {
                let name = tag
                    .and_then(layout_name)
                    .map_or_else(|| format!("{layout}_{field}"), str::to_owned);
                self.header.inline.insert(name.clone());
                Ok((self.layout(&name, element, depth)?, Kind::Layout(name)))
            }
            None if matches!(element.text(), "u8" | "__u8" | "uint8_t" | "unsigned char") => {
                Ok((1, Kind::Uint))
            }
            None => match tag.and_then(|tag| self.header.schema.layout(self.tags.get(tag)?)) {
                Some(inner) => Ok((inner.bits, Kind::Layout(inner.name.clone()))),
                None => {
                    let problem =
                        format!("has the missing type `{:.200}`", tag.unwrap_or(element.text()));
                    Err(unreadable(layout, Some(field), element, problem))
                }
            },
        }
    }
}
