//! The `mlx5` program: self-test and bring-up tools for ConnectX cards.
//!
//! Each subcommand is a module with an `Args` and a `run`.

mod caps;
mod decode;
mod device;
mod devices;
mod input;
mod layouts;
mod output;
mod perf;
mod prm;
mod probe;
mod product;
mod run;
mod selftest;
mod sim;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use output::Output;

/// Self-test and bring-up tools for ConnectX cards.
#[derive(Debug, Parser)]
#[command(name = "mlx5", version)]
#[command(
    after_help = "Exit status: 0 fine; 1 a failed check, a finding, a difference or nothing to decode; 2 bad usage or input."
)]
struct Cli {
    /// Print one JSON document instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List the cards, with their ports and addresses
    Devices(devices::Args),
    /// Run a program that was written for libibverbs and librdmacm on this driver
    Run(run::Args),
    /// Measure bandwidth and latency
    Perf(perf::Args),
    /// Move data through every kind of queue, and check every byte
    Selftest(selftest::Args),
    /// Find out what a card does where the driver only infers it, and save its whole report
    Probe(probe::Args),
    /// Show, save and compare what a device says it can do
    Caps(caps::Args),
    /// Show, import, lint and compare hardware layouts
    Prm(prm::Args),
    /// Find and explain the CQEs, WQEs and firmware commands in a log
    Decode(decode::Args),
    /// Run the software ConnectX for other programs
    Sim(sim::Args),
}

/// How a subcommand ended, if it could do its work. An `Err` is bad usage or input, with status 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    /// Status 0.
    Fine,
    /// Status 1: a failed check, a finding, a difference or nothing to decode.
    Negative,
}

impl Verdict {
    fn fine_if(condition: bool) -> Self {
        if condition { Self::Fine } else { Self::Negative }
    }
}

fn run(command: Command, out: &mut Output) -> anyhow::Result<Verdict> {
    match command {
        Command::Devices(args) => devices::run(args, out),
        Command::Run(args) => run::run(&args),
        Command::Selftest(args) => selftest::run(args, out),
        Command::Probe(args) => probe::run(&args, out),
        Command::Caps(args) => caps::run(&args, out),
        Command::Perf(args) => perf::run(args, out),
        Command::Prm(args) => prm::run(args, out),
        Command::Decode(args) => decode::run(args, out),
        Command::Sim(args) => sim::run(args, out),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let mut out = Output::new(cli.json);
    let verdict = run(cli.command, &mut out);
    let flushed = out.flush();
    match verdict.and_then(|verdict| Ok(flushed.map(|()| verdict)?)) {
        Ok(Verdict::Fine) => ExitCode::SUCCESS,
        Ok(Verdict::Negative) => ExitCode::from(1),
        // The reader has all it wants, as in `mlx5 prm show | head`.
        Err(_) if out.is_closed() => ExitCode::SUCCESS,
        Err(error) => {
            let report = format!("{error:#}");
            let prefix = if report.starts_with("error: ") { "" } else { "error: " };
            // With standard error gone too, the status is all that is left to say.
            let _ = writeln!(io::stderr(), "{prefix}{}", output::printable(&report));
            ExitCode::from(2)
        }
    }
}
