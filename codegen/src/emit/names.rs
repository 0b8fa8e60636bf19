//! The Rust names of declarations.

use super::Shape;
use crate::Field;

/// Words that are keywords even as `r#word`, or that every generated type already uses.
const TAKEN: &[&str] = &["bytes", "crate", "from_array", "new", "self", "super", "to_array"];

const KEYWORDS: &[&str] = &[
    "abstract", "as", "async", "await", "become", "box", "break", "const", "continue", "do", "dyn",
    "else", "enum", "extern", "false", "final", "fn", "for", "gen", "if", "impl", "in", "let",
    "loop", "macro", "match", "mod", "move", "mut", "override", "priv", "pub", "ref", "return",
    "static", "struct", "trait", "true", "try", "type", "typeof", "unsafe", "unsized", "use",
    "virtual", "where", "while", "yield",
];

/// `create_qp_in` becomes `CreateQpIn`.
pub(crate) fn type_name(name: &str) -> String {
    let mut camel = String::new();
    for word in name.split('_').filter(|word| !word.is_empty()) {
        camel += &word[..1].to_ascii_uppercase();
        camel += &word[1..];
    }
    let is_taken = ["Self", "LAYOUTS", "COMMANDS"].contains(&&*camel);
    if is_taken || !camel.starts_with(|c: char| c.is_ascii_alphabetic()) {
        camel.insert_str(0, "Prm");
    }
    camel
}

/// The constant for an enum's variant.
pub(crate) fn constant(name: &str) -> String {
    identifier(name).to_ascii_uppercase()
}

/// `name` in lower case, after a `_` if it starts with a digit.
fn identifier(name: &str) -> String {
    let prefix = if name.starts_with(|c: char| c.is_ascii_digit()) { "_" } else { "" };
    prefix.to_owned() + &name.to_ascii_lowercase()
}

/// The constant that gives a field's place. Without a letter, it would be the getter's name too.
pub(super) fn place(name: &str) -> String {
    let prefix = if name.contains(|c: char| c.is_ascii_alphabetic()) { "" } else { "FIELD" };
    prefix.to_owned() + &stem(name).to_ascii_uppercase()
}

fn stem(name: &str) -> String {
    let lower = identifier(name);
    if TAKEN.contains(&&*lower) { lower + "_" } else { lower }
}

/// The getter, the setter and the builder.
pub(crate) fn accessors(name: &str) -> [String; 3] {
    let (stem, lower) = (stem(name), name.to_ascii_lowercase());
    let getter = if KEYWORDS.contains(&&*stem) { format!("r#{stem}") } else { stem };
    [getter, format!("set_{lower}"), format!("with_{lower}")]
}

/// The method that lends a field's bytes, with `suffix` either `ref` or `mut`.
pub(super) fn lender(name: &str, suffix: &str) -> String {
    format!("{}_{suffix}", identifier(name))
}

/// Every name that a field adds to its layout.
pub(crate) fn of_field(field: &Field) -> Vec<String> {
    let mut names = accessors(&field.name).to_vec();
    names.push(place(&field.name));
    match Shape::of(field) {
        Shape::Bytes => names.extend([lender(&field.name, "ref"), lender(&field.name, "mut")]),
        Shape::Nested(_) | Shape::Tail => names.push(lender(&field.name, "mut")),
        Shape::Number | Shape::Set(_) | Shape::Opaque => {}
    }
    names
}
