//! `mlx5 caps`: what a device says it can do.
//!
//! A device's pages are read into a [`Profile`], which is also what `--save` writes.

mod card;
mod diff;
mod features;
mod page;
mod report;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mlx5::sim::Profile;

use crate::device::DeviceArg;
use crate::output::Output;
use crate::{Verdict, layouts};
pub(crate) use card::{firmware, query};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Show only the pages of this name, and the fields whose names contain it
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    #[command(flatten)]
    device: DeviceArg,
    /// Read a file of --save or of `mlx5 probe --save`, or `-` for standard input, in place of a device
    #[arg(long, value_name = "FILE", conflicts_with = "device")]
    load: Option<PathBuf>,
    /// Also write the raw pages to a file
    #[arg(long, value_name = "FILE", conflicts_with = "diff")]
    save: Option<PathBuf>,
    /// Compare with another device or saved file; given two, compare those
    #[arg(long, value_name = "DEVICE|FILE", num_args = 1..=2)]
    diff: Vec<String>,
    /// Also list the fields that are zero
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    layouts: layouts::Args,
}

impl Args {
    fn card(&self, out: &mut Output) -> Result<Profile> {
        match &self.load {
            Some(path) => card::load(path),
            None => card::query(&self.device.open(out)?, |_, _| ()),
        }
    }
}

pub(crate) fn run(args: &Args, out: &mut Output) -> Result<Verdict> {
    for word in &args.filters {
        ensure!(
            !word.contains('/') && !word.ends_with(".json"),
            "`{word}` is no field's name; to read a saved file, use --load"
        );
    }
    let (schema, filter) = (args.layouts.schema()?, page::Filter::new(&args.filters));
    let (old, new) = match &args.diff[..] {
        [] => {
            let card = args.card(out)?;
            if let Some(path) = &args.save {
                save(&card, path).with_context(|| format!("cannot write {}", path.display()))?;
            }
            return report::print(&card, &schema, &filter, args.all, out);
        }
        [new] => (args.card(out)?, new),
        [old, new] => {
            ensure!(
                args.load.is_none() && !args.device.is_given(),
                "--diff compares two cards, and was given three"
            );
            (card::find(old)?, new)
        }
        _ => anyhow::bail!("--diff compares two cards, and was given {}", args.diff.len()),
    };
    diff::print(&old, &card::find(new)?, &schema, &filter, out)
}

fn save(card: &Profile, path: &Path) -> Result<()> {
    ensure!(path != "-", "the report goes to standard output; name a file");
    let mut file = File::create(path)?;
    card.write(&mut file)?;
    Ok(file.flush()?)
}
