//! `mlx5 prm`: tools for layouts.

mod diff;
mod import;
mod lint;
mod picture;
mod show;

use anyhow::Result;
use clap::Subcommand;

use crate::Verdict;
use crate::output::Output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Print layouts with their fields
    Show(show::Args),
    /// Write the layouts of a C header as .prm
    Import(import::Args),
    /// Find slipped offsets, odd sizes and fields that cross a dword
    Lint(lint::Args),
    /// List the fields that were added, removed, renamed, moved or resized
    Diff(diff::Args),
}

pub(crate) fn run(args: Args, out: &mut Output) -> Result<Verdict> {
    match args.command {
        Command::Show(args) => show::run(&args, out),
        Command::Import(args) => import::run(&args, out),
        Command::Lint(args) => lint::run(&args, out),
        Command::Diff(args) => diff::run(&args, out),
    }
}
