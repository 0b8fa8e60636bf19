//! usage: mlx5-api RELEASED DIRECTORY RUSTDOC_JSON...
//!
//! Writes the public API of each crate to a file in the directory, one item a line. Fails if it
//! breaks programs that were written against the listings in the directory `RELEASED`.

mod released;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use public_api::{Builder, PublicItem};
use released::{Demand, Listings};
use serde_json::Value;

fn main() -> Result<()> {
    let mut arguments = env::args_os().skip(1).map(PathBuf::from);
    let (released, directory) = (arguments.next().zip(arguments.next()))
        .context("usage: mlx5-api RELEASED DIRECTORY RUSTDOC_JSON...")?;
    let mut demands = Vec::new();
    for json in arguments {
        let listed = list(&json, &directory);
        demands.extend(listed.with_context(|| format!("cannot list {}", json.display()))?);
    }
    let breaks = released::breaks(&read(&released)?, &read(&directory)?, &demands);
    ensure!(breaks.is_empty(), "this breaks released programs:\n{}", breaks.join("\n"));
    Ok(())
}

fn read(directory: &Path) -> Result<Listings> {
    let files = fs::read_dir(directory).with_context(|| directory.display().to_string())?;
    files
        .map(|file| {
            let file = file?;
            Ok((file.file_name().to_string_lossy().into_owned(), fs::read_to_string(file.path())?))
        })
        .collect()
}

fn list(json: &Path, directory: &Path) -> Result<Vec<Demand>> {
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
            if can_be_built(&document, item) {
                lines += &format!("has no private field: {item}\n");
            }
        }
    }
    if !generated.0.is_empty() {
        fs::write(directory.join(format!("{name}-layouts.txt")), generated.0)?;
    }
    let listing = format!("{name}.txt");
    fs::write(directory.join(&listing), lines)?;

    let by_id: HashMap<_, _> = api.items().map(|item| (item.id(), item)).collect();
    let demands = api.items().filter_map(|item| {
        let parent = by_id.get(&item.parent_id()?)?;
        is_demanded(&document, parent, item).then(|| Demand {
            listing: listing.clone(),
            parent: parent.to_string(),
            member: item.to_string(),
        })
    });
    Ok(demands.collect())
}

/// Whether `item` is a variant or field of something exhaustive, or a member without a default in a
/// trait that others can implement.
fn is_demanded(document: &Value, parent: &PublicItem, item: &PublicItem) -> bool {
    let [outer, inner] = [parent, item].map(|item| &entry(document, item.id().0)["inner"]);
    if let Some(bounds) = outer["trait"].get("bounds") {
        let lacks =
            |kind: &str, default: &str| inner.get(kind).is_some_and(|it| it[default].is_null());
        let is_required = inner["function"]["has_body"] == false
            || lacks("assoc_type", "type")
            || lacks("assoc_const", "value");
        return is_required && !seal(document, bounds);
    }
    let is_open = parent.to_string().contains("#[non_exhaustive]")
        || outer["struct"]["kind"]["plain"]["has_stripped_fields"] == true;
    !is_open && ["variant", "struct_field"].iter().any(|kind| inner.get(kind).is_some())
}

/// Whether `item` is a struct that a program can write as a literal. Its own line does not tell,
/// unless it is a tuple.
fn can_be_built(document: &Value, item: &PublicItem) -> bool {
    let kind = &entry(document, item.id().0)["inner"]["struct"]["kind"];
    (kind == "unit" || kind["plain"]["has_stripped_fields"] == false)
        && !item.to_string().contains("#[non_exhaustive]")
}

/// Whether one of a trait's bounds is, or has among its own, a private trait of this crate.
fn seal(document: &Value, bounds: &Value) -> bool {
    let bounds = bounds.as_array().into_iter().flatten();
    bounds.filter_map(|bound| bound["trait_bound"]["trait"]["id"].as_u64()).any(|id| {
        let is_foreign = document["paths"][id.to_string()]["crate_id"].as_u64() > Some(0);
        let found = entry(document, id as u32);
        !is_foreign && (found.is_null() || seal(document, &found["inner"]["trait"]["bounds"]))
    })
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

/// The types, sizes, getters and named values of the built-in layouts. All else follows from these,
/// by rules that the listing of `mlx5-own-layouts` shows.
#[derive(Default)]
struct Generated(String);

impl Generated {
    fn add(&mut self, line: &str) {
        let line = line.replace("mlx5_prm::", "").replace("arbitrary_int::aliases::", "");
        let line = line.trim_start_matches("pub ").trim_start_matches("const ");
        let is_getter =
            line.starts_with("fn ") && line.contains("(&self") && !line.contains("_ref(");
        let is_size = line.contains("::to_array(");
        if is_getter || is_size || line.starts_with("struct ") || line.ends_with(": Self") {
            self.0 += &format!("{line}\n");
        }
    }
}
