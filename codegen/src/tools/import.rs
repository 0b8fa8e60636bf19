//! Writes a header's layouts as `.prm`.

use std::borrow::Cow;
use std::collections::HashSet;

use super::{Finding, is_filler};
use crate::check::bits::{DWORD, is_proper_size, misplacement};
use crate::emit::names;
use crate::syntax::is_name;
use crate::{Count, Error, Field, Header, Kind, Layout, Role};

/// The result of [`Header::import`].
///
/// ```
/// use mlx5_codegen::{Header, Source};
///
/// let text = "struct mlx5_ifc_pkey_bits { u8 reserved_at_0[0x10]; u8 pkey[0x10]; };";
/// let import = Header::parse(&Source::new("mlx5_ifc.h", text), None)?.import(&["pkey"])?;
/// assert!(import.text.contains("0x10 pkey: u16;") && import.omissions.is_empty());
/// # Ok::<(), mlx5_codegen::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Import {
    /// A `.prm` file that compiles. None of the header's comments are in it.
    pub text: String,
    /// What the DSL cannot express, and what was written in its place.
    pub omissions: Vec<Finding>,
}

impl Header {
    /// Writes the named layouts and those they contain, or all layouts if `names` is empty.
    ///
    /// # Errors
    ///
    /// If the header has no layout with one of the names.
    pub fn import(&self, names: &[&str]) -> Result<Import, Error> {
        let schema = self.schema();
        let mut pending = names.to_vec();
        let mut wanted = HashSet::new();
        while let Some(name) = pending.pop() {
            let layout = schema.layout(name).ok_or_else(|| {
                Error::in_file(&self.name, format_args!("no layout is named `{name}`"))
            })?;
            if wanted.insert(name) {
                pending.extend(layout.fields.iter().filter_map(|field| match &field.kind {
                    Kind::Layout(inner) => Some(&**inner),
                    _ => None,
                }));
            }
        }

        let mut writer = Writer::default();
        // C defines a type before its use, so a layout's parts are written before it.
        for layout in schema
            .layouts()
            .iter()
            .filter(|layout| names.is_empty() || wanted.contains(&*layout.name))
        {
            writer.layout(layout, self);
        }
        for command in schema.commands() {
            let crate::Command { name, opcode, input, output, .. } = command;
            if is_name(name) && writer.has(input, "opcode") && writer.has(output, "status") {
                writer.import.text +=
                    &format!("command {name} = {opcode:#x}: {input} -> {output};\n");
            }
        }
        Ok(writer.import)
    }
}

#[derive(Default)]
struct Writer<'a> {
    import: Import,
    type_names: HashSet<String>,
    /// The layouts written with their own size, which others can therefore contain.
    intact: HashSet<&'a str>,
    /// Those written with padding at their ends, which fit only where there is room for it.
    padded: HashSet<&'a str>,
    /// The fields that were not written, each after its layout.
    reserved: HashSet<(&'a str, &'a str)>,
}

impl<'a> Writer<'a> {
    fn has(&self, layout: &str, field: &str) -> bool {
        self.intact.contains(layout) && !self.reserved.contains(&(layout, field))
    }

    fn omit(&mut self, layout: &Layout, field: Option<&Field>, problem: impl std::fmt::Display) {
        let location = field.map_or(&layout.location, |field| &field.location);
        self.import.omissions.push(Finding::new(
            &layout.name,
            field.map(|field| &*field.name),
            location,
            problem,
        ));
    }

    fn layout(&mut self, layout: &'a Layout, header: &Header) {
        let name = &layout.name;
        if !is_name(name)
            || crate::syntax::width_digits(name).is_some()
            || !self.type_names.insert(names::type_name(name))
        {
            return self.omit(
                layout,
                None,
                "has a name that Rust cannot use or already has, so it is left out",
            );
        }
        let size = if is_proper_size(layout.bits) {
            self.intact.insert(name);
            layout.bits
        } else {
            self.omit(
                layout,
                None,
                format_args!("is {:#x} bits long, so it is padded to a whole dword", layout.bits),
            );
            self.padded.insert(name);
            layout.bits.next_multiple_of(DWORD)
        };

        let mut rust_names = HashSet::new();
        let mut fields = Vec::new();
        for field in layout.named_fields().filter(|field| field.width > 0 || !is_filler(field)) {
            let grown = self.grown(layout, size, field);
            let obstacle = match header.is_pointer(name, field) {
                true => Some("is a pointer".to_owned()),
                false => {
                    self.obstacle(grown.as_ref().unwrap_or(field), grown.is_some(), &mut rust_names)
                }
            };
            match obstacle {
                Some(problem) => {
                    self.reserved.insert((name, &field.name));
                    self.omit(
                        layout,
                        Some(field),
                        format_args!("{problem}, so its bits are reserved"),
                    );
                }
                None => {
                    if grown.is_some() {
                        self.omit(layout, Some(field), "grows by the padding of its type");
                    }
                    fields.push(grown.map_or(Cow::Borrowed(field), Cow::Owned));
                }
            }
        }
        let (keyword, body) = match layout.is_union && fields.iter().all(|arm| arm.offset == 0) {
            true => (
                "union",
                fields
                    .iter()
                    .map(|arm| format!("    {}: {};\n", arm.name, arm.type_text()))
                    .collect(),
            ),
            false => ("layout", body(layout, size, &fields)),
        };
        self.import.text += &format!("{keyword} {name}: {size:#x} {{\n{body}}}\n\n");
    }

    /// `field` with the padding that its type was given, if that takes no other field's bits.
    fn grown(&self, layout: &Layout, size: u32, field: &Field) -> Option<Field> {
        let Kind::Layout(inner) = &field.kind else { return None };
        (self.padded.contains(&**inner) && field.count == Count::One).then_some(())?;
        let grown = Field { width: field.width.next_multiple_of(DWORD), ..field.clone() };
        let is_taken = |other: &Field| (field.end()..grown.end()).contains(&other.offset);
        (grown.end() <= size && !layout.named_fields().any(is_taken)).then_some(grown)
    }

    fn obstacle(
        &self,
        field: &Field,
        is_grown: bool,
        rust_names: &mut HashSet<String>,
    ) -> Option<String> {
        if is_filler(field) {
            return Some("is misspelt padding".to_owned());
        }
        if let Kind::Layout(inner) = &field.kind
            && !self.intact.contains(&**inner)
            && !is_grown
        {
            return Some(format!("is a `{inner}`, which cannot be written as it is"));
        }
        misplacement(field).or_else(|| {
            let names = names::of_field(field);
            if !is_name(&field.name) || names.iter().any(|name| rust_names.contains(name)) {
                return Some("has a name that Rust cannot use or already has".to_owned());
            }
            rust_names.extend(names);
            None
        })
    }
}

/// Fields that may share bits become aliases of a reserved range, and so does a tail that is not last.
fn body(layout: &Layout, size: u32, fields: &[Cow<'_, Field>]) -> String {
    let digits = format!("{:x}", size.saturating_sub(1)).len();
    let line = |prefix, offset: u32, name: &str, ty: String| {
        format!("    {prefix}0x{offset:0digits$x} {name}: {ty};\n")
    };
    let (mut owners, mut aliases, mut end) = (String::new(), String::new(), 0);
    for (index, field) in fields.iter().enumerate() {
        let is_inner_tail =
            field.count == Count::Flexible && (field.offset < size || index + 1 < fields.len());
        if layout.is_union || field.role == Role::Alias || is_inner_tail {
            aliases += &line("alias ", field.offset, &field.name, field.type_text());
            continue;
        }
        if field.offset > end {
            owners += &line("", end, "_", format!("u{}", field.offset - end));
        }
        owners += &line("", field.offset, &field.name, field.type_text());
        end = field.end();
    }
    if size > end {
        owners += &line("", end, "_", format!("u{}", size - end));
    }
    owners + &aliases
}
