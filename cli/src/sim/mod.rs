//! `mlx5 sim`: the model, outside any driver's process.

mod serve;

use crate::Verdict;
use crate::output::Output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Offer functions to virtual machines over vfio-user sockets
    ///
    /// Each socket is one function, and all share a fabric. The program ends when every socket has
    /// had a client and lost it. The status is 1 if a client broke a rule of the hardware or left
    /// objects behind.
    Serve(serve::Args),
}

pub(crate) fn run(args: Args, out: &mut Output) -> anyhow::Result<Verdict> {
    match args.command {
        Command::Serve(args) => serve::run(&args, out),
    }
}
