//! Reads the layouts of an `mlx5_ifc.h`, in which each `u8` stands for one bit.

mod constants;
mod expression;
mod file;
mod integer;
mod macros;
mod members;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::{Error, Field, Finding, Schema, Source, check};

/// The layouts of a C header in the style of Linux's `mlx5_ifc.h`.
///
/// They are taken as they are, mistakes included: see [`lint`](Self::lint).
///
/// ```
/// use mlx5_codegen::{Header, Source};
///
/// let text = "struct mlx5_ifc_pkey_bits { u8 reserved_at_0[0x10]; u8 pkey[0x10]; };";
/// let header = Header::parse(&Source::new("mlx5_ifc.h", text), None)?;
/// assert_eq!(header.schema().layout("pkey").unwrap().field("pkey").unwrap().offset, 0x10);
/// # Ok::<(), mlx5_codegen::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Header {
    pub(crate) name: String,
    schema: Schema,
    unread: Vec<Finding>,
    /// The layouts that are defined in place, as the type of one member.
    pub(crate) inline: HashSet<String>,
    /// The members that are pointers, each after its layout.
    pointers: HashSet<(String, String)>,
}

impl Header {
    /// Reads `source`, and the files that it includes by a quoted name if they lie in `directory`.
    ///
    /// # Errors
    ///
    /// If the text is not C or declares no layout, an included file cannot be read, a layout
    /// contains itself, or the header is beyond one of the [`limits`](crate::limits). A layout that
    /// is wrong in another way is no error: [`Header::lint`] reports it.
    pub fn parse(source: &Source, directory: Option<&Path>) -> Result<Self, Error> {
        let header = Self { name: source.name().to_owned(), ..Self::default() };
        let mut reader = Reader {
            header,
            directory,
            included: Path::new(source.name()).canonicalize().into_iter().collect(),
            bytes_read: 0,
            macros: macros::Macros::new(),
            enumerators: HashMap::new(),
            tags: HashMap::new(),
        };
        reader.file(source, 0)?;
        reader.add_commands();
        if reader.macros.is_exhausted() {
            return Err(Error::in_file(
                source.name(),
                "its macros expand past the limit of 4 million tokens",
            ));
        }
        let header = reader.header;
        if header.schema.layouts().is_empty() && header.unread.is_empty() {
            return Err(Error::in_file(
                source.name(),
                "declares no layout, such as `struct mlx5_ifc_NAME_bits`",
            ));
        }
        Error::unless_empty(check::nesting::check(&header.schema).into_iter().collect())?;
        Ok(header)
    }

    /// The layouts, and the commands that a `NAME_in`, a `NAME_out` and an opcode constant imply.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// The layouts and union arms that could not be read, such as for a missing type, with the reasons.
    pub fn unread(&self) -> &[Finding] {
        &self.unread
    }

    pub(crate) fn is_pointer(&self, layout: &str, field: &Field) -> bool {
        !self.pointers.is_empty() && self.pointers.contains(&(layout.into(), field.name.clone()))
    }
}

/// What is known so far, across a header and those it includes.
struct Reader<'a> {
    header: Header,
    directory: Option<&'a Path>,
    included: HashSet<PathBuf>,
    bytes_read: usize,
    macros: macros::Macros,
    /// Those whose values could be worked out.
    enumerators: HashMap<String, i64>,
    /// The layout that each C tag became.
    tags: HashMap<String, String>,
}
