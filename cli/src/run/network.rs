//! The options that make a model's network hostile, and those that watch it.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::{self, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use clap::value_parser;

use super::{say, set};

#[derive(Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Options for models")]
pub(super) struct Options {
    /// Lose one packet in N
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    drop: Option<u32>,
    /// Deliver one packet in N twice
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    duplicate: Option<u32>,
    /// Hold one packet in N back for 2 ms, so that others overtake it
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    delay: Option<u32>,
    /// Change a byte in one packet in N, which no checksum notices
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    corrupt: Option<u32>,
    /// Lose every packet after the first N
    #[arg(long, value_name = "N")]
    cut_after: Option<u64>,
    /// Place the data of reads and writes out of order, as adaptive routing does
    #[arg(long)]
    reorder: bool,
    /// Decide the faults and the reordering by this number [default: a new one, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Write the packets to FILE, for Wireshark. Further processes write FILE.PID
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Print every firmware command, WQE and CQE, decoded
    #[arg(long)]
    trace: bool,
}

impl Options {
    pub(super) fn apply(&self, command: &mut Command, has_model: bool) -> anyhow::Result<()> {
        ensure!(
            has_model || *self == Self::default(),
            "faults, captures and traces need a model, and no --device is one"
        );
        let odds = [
            ("DROP", self.drop),
            ("DUPLICATE", self.duplicate),
            ("DELAY", self.delay),
            ("CORRUPT", self.corrupt),
        ];
        let is_random = self.reorder || odds.iter().any(|(_, odds)| odds.is_some());
        let seed = self.seed.or_else(|| is_random.then(new_seed));
        let numbers = odds.into_iter().map(|(name, odds)| (name, odds.map(u64::from))).chain([
            ("CUT_AFTER", self.cut_after),
            ("SEED", seed),
            ("REORDER", self.reorder.then_some(1)),
            ("TRACE", self.trace.then_some(1)),
        ]);
        for (name, number) in numbers {
            number.into_iter().for_each(|number| set(command, name, number.to_string()));
        }
        if let Some(file) = &self.pcap {
            File::create(file).with_context(|| format!("cannot write {}", file.display()))?;
            // The program may change its folder.
            set(command, "PCAP", path::absolute(file)?);
        }
        Ok(())
    }
}

fn new_seed() -> u64 {
    let seed = RandomState::new().hash_one(()) % 1_000_000;
    say(format_args!("using --seed {seed}"));
    seed
}
