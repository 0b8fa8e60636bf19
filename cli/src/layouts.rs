//! Layouts at run time: the built-in ones, or those of a file.

use std::io;
use std::path::Path;

use anyhow::Result;
use mlx5_codegen::{Schema, Source};

/// The name that stands for the built-in layouts where a file is expected.
pub(crate) const BUILTIN: &str = "builtin";

pub(crate) fn builtin() -> Result<Schema> {
    let sources: Vec<_> =
        mlx5_prm::SOURCES.iter().map(|(name, text)| Source::new(*name, text)).collect();
    Ok(Schema::parse(&sources)?)
}

/// What `source` itself declares. It is `builtin`, a file, or `-` for standard input.
pub(crate) fn load(source: &Path) -> Result<Schema> {
    if source == BUILTIN {
        return builtin();
    }
    Ok(builtin()?.parse_dependent(&[read(source)?])?)
}

fn read(path: &Path) -> Result<Source> {
    Ok(if path == "-" { Source::read("standard input", io::stdin())? } else { Source::open(path)? })
}
