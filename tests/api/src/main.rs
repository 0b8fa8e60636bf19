//! usage: mlx5-api DIRECTORY RUSTDOC_JSON...
//!
//! Writes the public API of each crate to a file in the directory, one item a line.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use public_api::{Builder, PublicItem};
use serde_json::Value;

fn main() -> Result<()> {
    let mut arguments = env::args_os().skip(1).map(PathBuf::from);
    let directory = arguments.next().context("usage: mlx5-api DIRECTORY RUSTDOC_JSON...")?;
    for json in arguments {
        list(&json, &directory).with_context(|| format!("cannot list {}", json.display()))?;
    }
    Ok(())
}

fn list(json: &Path, directory: &Path) -> Result<()> {
    let name = json.file_stem().context("no file name")?.to_string_lossy().replace('_', "-");
    let api = Builder::from_rustdoc_json(json)
        .omit_blanket_impls(true)
        .build()
        .context("this needs the rustdoc of Rust 1.95")?;
    let document: Value = serde_json::from_slice(&fs::read(json)?)?;
    let (mut lines, mut generated) = (String::new(), Generated::default());
    for item in api.items().filter(|item| !is_noise(&document, item)) {
        if name == "mlx5-prm" && is_generated(&document, item) {
            generated.add(&item.to_string());
        } else {
            lines += &format!("{item}\n");
        }
    }
    if !generated.0.is_empty() {
        fs::write(directory.join(format!("{name}-layouts.txt")), generated.0)?;
    }
    Ok(fs::write(directory.join(format!("{name}.txt")), lines)?)
}

fn entry(document: &Value, id: u32) -> &Value {
    &document["index"][id.to_string()]
}

/// The members of a trait's implementation follow from the trait, but for its types. Unstable auto
/// traits cannot be named.
fn is_noise(document: &Value, item: &PublicItem) -> bool {
    let trait_of = |id: u32| entry(document, id)["inner"]["impl"]["trait"]["path"].as_str();
    let is_member = item.parent_id().is_some_and(|parent| trait_of(parent.0).is_some());
    let is_type = !entry(document, item.id().0)["inner"]["assoc_type"].is_null();
    let is_unstable = ["Freeze", "UnsafeUnpin", "StructuralPartialEq"]
        .contains(&trait_of(item.id().0).unwrap_or_default());
    is_unstable || (is_member && !is_type)
}

/// Whether the item, or the type that it implements a trait for, comes from a `.prm` file.
fn is_generated(document: &Value, item: &PublicItem) -> bool {
    let item = entry(document, item.id().0);
    let subject = item["inner"]["impl"]["for"]["resolved_path"]["id"].as_u64();
    let subject = subject.map_or(item, |id| entry(document, id as u32));
    subject["span"]["filename"].as_str().is_some_and(|file| file.ends_with("/out/layouts.rs"))
}

/// The types, getters and named values of the built-in layouts. All else follows from these, by
/// rules that the listing of `mlx5-own-layouts` shows.
#[derive(Default)]
struct Generated(String);

impl Generated {
    fn add(&mut self, line: &str) {
        let line = line.replace("mlx5_prm::", "").replace("arbitrary_int::aliases::", "");
        let line = line.trim_start_matches("pub ").trim_start_matches("const ");
        let is_getter =
            line.starts_with("fn ") && line.contains("(&self") && !line.contains("_ref(");
        if is_getter || line.starts_with("struct ") || line.ends_with(": Self") {
            self.0 += &format!("{line}\n");
        }
    }
}
