//! Layouts at run time: the built-in ones, or those of a `.prm` file or C header.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use mlx5_codegen::{Finding, Header, Layout, Schema, Source};

use crate::input;
use crate::output::printable;

/// The name that stands for the built-in layouts where a file is expected.
pub(crate) const BUILTIN: &str = "builtin";

/// The option that extends the built-in layouts.
#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// Add the layouts of a .prm file or C header; their fields win over built-in ones
    #[arg(long, value_name = "FILE")]
    layouts: Vec<PathBuf>,
}

impl Args {
    pub(crate) fn schema(&self) -> Result<Schema> {
        let mut schema = builtin()?;
        for path in &self.layouts {
            schema.extend(load_over(&schema, path)?);
        }
        Ok(schema)
    }
}

pub(crate) fn builtin() -> Result<Schema> {
    let sources: Vec<_> =
        mlx5_prm::SOURCES.iter().map(|(name, text)| Source::new(*name, text)).collect();
    Ok(Schema::parse(&sources)?)
}

/// What `source` itself declares. It is `builtin`, a file, or `-` for standard input.
pub(crate) fn load(source: &Path) -> Result<Schema> {
    load_over(&builtin()?, source)
}

fn load_over(base: &Schema, path: &Path) -> Result<Schema> {
    if path == BUILTIN {
        return builtin();
    }
    let source = read(path)?;
    if source.is_prm() {
        return Ok(base.parse_dependent(&[source])?);
    }
    let header = header(&source, path)?;
    warn(header.unread());
    Ok(header.schema().clone())
}

pub(crate) fn read(path: &Path) -> Result<Source> {
    let (name, file) = input::open(path)?;
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let source = Source::read(name, text)?;
    ensure!(!source.text().trim().is_empty(), "{} is empty", source.name());
    Ok(source)
}

/// Parses `source`, which was read from `path`, as C.
pub(crate) fn header(source: &Source, path: &Path) -> Result<Header> {
    Ok(Header::parse(source, path.parent().filter(|_| path != "-"))?)
}

pub(crate) fn warn(findings: &[Finding]) {
    for finding in findings {
        // A warning that cannot be written is no reason to stop.
        let _ = writeln!(io::stderr(), "warning: {}", printable(&finding.to_string()));
    }
}

/// The layout of this name, which may also be spelt as in C. The error suggests similar names.
pub(crate) fn find<'a>(schema: &'a Schema, name: &str) -> Result<&'a Layout> {
    let lower = name.to_ascii_lowercase();
    let short = lower
        .trim_start_matches("mlx5_ifc_")
        .trim_start_matches("uct_ib_mlx5_")
        .trim_end_matches("_bits");
    schema.layout(name).or(schema.layout(short)).ok_or_else(|| {
        let names = schema.layouts().iter().map(|layout| &*layout.name);
        let similar: Vec<_> = names
            .filter(|other| other.contains(short) || short.starts_with(other))
            .take(8)
            .collect();
        match similar[..] {
            [] => anyhow!("no layout is named `{name}`"),
            _ => anyhow!("no layout is named `{name}`; similar names: {}", similar.join(", ")),
        }
    })
}
