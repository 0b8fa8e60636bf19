//! `mlx5 prm`: tools for layouts.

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
}

pub(crate) fn run(args: Args, out: &mut Output) -> Result<Verdict> {
    match args.command {
        Command::Show(args) => show::run(&args, out),
    }
}
