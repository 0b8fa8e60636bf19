//! Layouts, enums and commands with every type resolved to a width.

use std::collections::{HashMap, HashSet};

use crate::{Error, Kind, Location, Source, check, syntax};

/// A namespace of layouts, enums and commands.
///
/// ```
/// use mlx5_codegen::{Schema, Source};
///
/// let text = "layout doorbell: 0x20 { 0x00 _: u16; 0x10 counter: u16; }";
/// let schema = Schema::parse(&[Source::new("doorbell.prm", text)])?;
/// let counter = schema.layout("doorbell").unwrap().field("counter").unwrap();
/// assert_eq!((counter.offset, counter.width), (0x10, 16));
/// assert_eq!(counter.location.to_string(), "doorbell.prm:1");
/// # Ok::<(), mlx5_codegen::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Schema {
    layouts: Vec<Layout>,
    enums: Vec<Enum>,
    commands: Vec<Command>,
    layout_index: HashMap<String, usize>,
    enum_index: HashMap<String, usize>,
}

impl Schema {
    /// Parses and checks `.prm` sources, which share one namespace.
    ///
    /// # Errors
    ///
    /// The first syntax error, or else the mistakes that the checks find, such as a field that
    /// contradicts the next offset. Each has its file and line. Input beyond one of the
    /// [`limits`](crate::limits) is refused too.
    pub fn parse(sources: &[Source]) -> Result<Self, Error> {
        Self::default().parse_dependent(sources)
    }

    /// Parses and checks sources that may also use the types of `self`.
    ///
    /// The result holds only what `sources` declare. Their names hide those of `self`.
    ///
    /// # Errors
    ///
    /// As for [`Schema::parse`].
    pub fn parse_dependent(&self, sources: &[Source]) -> Result<Self, Error> {
        let mut items = Vec::new();
        for source in sources {
            items.append(&mut syntax::parse(source)?);
        }
        check::check(self, &items)
    }

    /// The layouts and unions, in order of declaration.
    pub fn layouts(&self) -> &[Layout] {
        &self.layouts
    }

    /// The enums, in order of declaration.
    pub fn enums(&self) -> &[Enum] {
        &self.enums
    }

    /// The commands, in order of declaration.
    pub fn commands(&self) -> &[Command] {
        &self.commands
    }

    /// The layout or union of this name.
    pub fn layout(&self, name: &str) -> Option<&Layout> {
        self.layout_index.get(name).map(|&index| &self.layouts[index])
    }

    /// The enum of this name.
    pub fn enumeration(&self, name: &str) -> Option<&Enum> {
        self.enum_index.get(name).map(|&index| &self.enums[index])
    }

    /// Adds what `other` declares, in place of anything of the same name.
    ///
    /// A replaced layout keeps the fields that lie in what its successor leaves reserved. A plain
    /// number that keeps its name and place also keeps its enum or unit, which C cannot state.
    pub fn extend(&mut self, other: Self) {
        for mut layout in other.layouts {
            if let Some(old) = self.layout(&layout.name) {
                layout.inherit(old);
            }
            self.add_layout(layout);
        }
        other.enums.into_iter().for_each(|item| self.add_enum(item));
        let inputs: HashSet<_> = other.commands.iter().map(|command| &command.input).collect();
        self.commands.retain(|command| !inputs.contains(&command.input));
        self.commands.extend(other.commands);
    }

    /// Adds a layout, in place of any of the same name.
    pub(crate) fn add_layout(&mut self, layout: Layout) {
        insert(&mut self.layouts, &mut self.layout_index, layout.name.clone(), layout);
    }

    /// Adds an enum, in place of any of the same name.
    pub(crate) fn add_enum(&mut self, item: Enum) {
        insert(&mut self.enums, &mut self.enum_index, item.name.clone(), item);
    }

    pub(crate) fn add_command(&mut self, command: Command) {
        self.commands.push(command);
    }
}

fn insert<T>(items: &mut Vec<T>, index: &mut HashMap<String, usize>, name: String, item: T) {
    let at = *index.entry(name).or_insert(items.len());
    match items.get_mut(at) {
        Some(slot) => *slot = item,
        None => items.push(item),
    }
}

/// A structure or union of big-endian bit fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layout {
    /// The name, as upstream spells it.
    pub name: String,
    /// The doc comment.
    pub doc: String,
    /// The size, without any flexible tail.
    pub bits: u32,
    /// Whether all fields start at offset 0.
    pub is_union: bool,
    /// Fields, reserved ranges and aliases, in order of declaration. [`Schema::extend`] sorts them by
    /// offset, and leaves a reserved range whole though it puts fields in it.
    pub fields: Vec<Field>,
    /// Values that are spread over several fields.
    pub splits: Vec<Split>,
    /// Where it is declared.
    pub location: Location,
}

impl Layout {
    /// The fields and aliases, without reserved ranges.
    pub fn named_fields(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(|field| field.role != Role::Reserved)
    }

    /// The field or alias of this name.
    pub fn field(&self, name: &str) -> Option<&Field> {
        self.named_fields().find(|field| field.name == name)
    }

    pub(crate) fn starts_with(&self, name: &str, width: u32) -> bool {
        self.field(name).is_some_and(|field| field.offset == 0 && field.bits() == width)
    }
}

/// A range of bits in a layout.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Field {
    /// The name; `_` for a reserved range of a `.prm` file.
    pub name: String,
    /// The doc comment.
    pub doc: String,
    /// Bits from the start of the layout, most significant first.
    pub offset: u32,
    /// Bits in one element.
    pub width: u32,
    /// How many elements there are.
    pub count: Count,
    /// What an element holds.
    pub kind: Kind,
    /// For a flexible tail that has accessors, what gives the number of its elements.
    pub tail_count: Option<TailCount>,
    /// Whether the bits are named, and whether another field owns them.
    pub role: Role,
    /// Where it is declared.
    pub location: Location,
}

impl Field {
    /// The bits that all elements take together; none for a flexible tail.
    pub fn bits(&self) -> u32 {
        match self.count {
            Count::One => self.width,
            Count::Array(count) => self.width * count,
            Count::Flexible => 0,
        }
    }

    /// The offset of the first bit after the field.
    pub fn end(&self) -> u32 {
        self.offset + self.bits()
    }

    /// The type as a `.prm` file spells it.
    pub fn type_text(&self) -> String {
        let element = self.kind.text(self.width);
        match self.count {
            Count::One => element,
            Count::Array(count) => format!("[{element}; {count}]"),
            Count::Flexible => format!("[{element}]"),
        }
    }
}

/// How many elements a field has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    /// A scalar.
    One,
    /// A fixed array.
    Array(u32),
    /// A tail whose length the layout does not give.
    Flexible,
}

/// What follows `count` in the declaration of a flexible tail.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TailCount {
    /// `_`: the elements run to the end of the bytes.
    Rest,
    /// The field of this name, in the same layout, holds the number of elements.
    Field(String),
}

/// How a field relates to its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It owns and names them.
    Named,
    /// It owns them but gives them no meaning.
    Reserved,
    /// It is a second view of bits that other fields own.
    Alias,
}

/// One value whose bits lie in several fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The value's name.
    pub name: String,
    /// The doc comment.
    pub doc: String,
    /// Bits in all parts together.
    pub width: u32,
    /// What the value is.
    pub kind: Kind,
    /// The fields that hold it, most significant first.
    pub parts: Vec<String>,
    /// Where it is declared.
    pub location: Location,
    /// The value as an alias with no place, which is what a [`Value`](crate::Value) refers to.
    pub(crate) whole: Field,
}

impl Split {
    /// The type as a `.prm` file spells it.
    pub fn type_text(&self) -> String {
        self.kind.text(self.width)
    }
}

/// Names for some of a field's values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Enum {
    /// The name.
    pub name: String,
    /// The doc comment.
    pub doc: String,
    /// Bits in a field of this type.
    pub width: u32,
    /// The named values.
    pub variants: Vec<Variant>,
    /// Where it is declared.
    pub location: Location,
}

impl Enum {
    /// The variant with this value.
    pub fn variant(&self, value: u64) -> Option<&Variant> {
        self.variants.iter().find(|variant| variant.value == value)
    }
}

/// A named value of an enum.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Variant {
    /// The name.
    pub name: String,
    /// The doc comment.
    pub doc: String,
    /// The value.
    pub value: u64,
    /// Where it is declared.
    pub location: Location,
}

/// A firmware command.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Command {
    /// The name.
    pub name: String,
    /// The opcode.
    pub opcode: u16,
    /// The layout of its input.
    pub input: String,
    /// The layout of its output.
    pub output: String,
    /// Where it is declared.
    pub location: Location,
}
