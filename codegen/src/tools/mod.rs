//! What can be done with layouts besides compiling them.

mod diff;
mod gaps;
mod import;
mod lint;

use std::fmt;

pub use diff::{Change, ChangeKind};
pub use import::Import;

use crate::{Field, Location};

/// Something wrong with a layout or one of its fields.
///
/// ```
/// use mlx5_codegen::{Header, Source};
///
/// let text = "struct mlx5_ifc_a_bits { u8 x[0x8]; u8 reserved_at_7[0x18]; };";
/// let findings = Header::parse(&Source::new("mlx5_ifc.h", text), None)?.lint();
/// assert!(findings[0].to_string().starts_with("mlx5_ifc.h:1: `a.reserved_at_7` is at 0x8"));
/// # Ok::<(), mlx5_codegen::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The layout.
    pub layout: String,
    /// The field, unless it concerns the whole layout.
    pub field: Option<String>,
    /// Where it is declared.
    pub location: Location,
    /// What is wrong, in one line that names the layout and field.
    pub message: String,
    /// The line of an earlier finding, if this one only follows from it.
    pub follows: Option<usize>,
}

impl Finding {
    pub(crate) fn new(
        layout: &str,
        field: Option<&str>,
        location: &Location,
        problem: impl fmt::Display,
    ) -> Self {
        Self {
            layout: layout.to_owned(),
            field: field.map(str::to_owned),
            location: location.clone(),
            message: format!(
                "`{layout}{}{}` {problem}",
                field.map_or("", |_| "."),
                field.unwrap_or("")
            ),
            follows: None,
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.location, self.message)
    }
}

/// Whether a header's member only looks like a field: it has no bits, or is a misspelt `reserved_at_`.
fn is_filler(field: &Field) -> bool {
    let is_hex = |digits: &str| digits.chars().all(|c| c.is_ascii_hexdigit());
    let is_padding = field.name.split_once("_at_").is_some_and(|(word, offset)| {
        word.starts_with("res") && word.ends_with('d') && word.contains('v') && is_hex(offset)
    });
    is_padding || (field.width == 0 && field.kind == crate::Kind::Uint)
}
