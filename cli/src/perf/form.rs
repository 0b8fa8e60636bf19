//! The options that say how an end gives its figures.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::plan::Plan;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
}

impl Figure {
    /// Its place among `Row::columns`.
    pub(super) fn column(self) -> usize {
        match self {
            Self::Bandwidth => 1,
            Self::MessageRate => 2,
            Self::Latency => 3,
        }
    }
}

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "This end's output")]
pub(super) struct Form {
    /// Give bandwidth in Gb/sec, not MiB/sec
    #[arg(long, alias = "report_gbits")]
    pub(super) report_gbits: bool,
    /// Print only this average, one number for each size
    #[arg(long, value_name = "FIGURE")]
    pub(super) output: Option<Figure>,
    /// With --bidirectional, also print each direction by itself
    #[arg(long)]
    pub(super) report_both: bool,
    /// Add a column for how busy this machine's CPUs were
    #[arg(long, alias = "cpu_util")]
    pub(super) cpu_util: bool,
    /// Also save the latest figures in a file, with the keys of perftest's
    #[arg(long, alias = "out_json")]
    out_json: bool,
    /// The name of that file [default: perftest_out.json]
    #[arg(long, alias = "out_json_file", value_name = "FILE")]
    out_json_file: Option<PathBuf>,
    /// End with status 1 if the average bandwidth is below this, in the unit that is printed
    #[arg(short = 'w', long, alias = "limit_bw", value_name = "LEAST")]
    pub(super) limit_bw: Option<f64>,
    /// End with status 1 if fewer million messages go in a second
    #[arg(short = 'y', long, alias = "limit_msgrate", value_name = "LEAST")]
    pub(super) limit_msgrate: Option<f64>,
}

impl Form {
    pub(super) fn check(&self, plan: &Plan, is_json: bool) -> Result<()> {
        let (test, is_latency) = (plan.test.name(), plan.test.is_latency());
        ensure!(
            self.output.is_none_or(|figure| (figure == Figure::Latency) == is_latency),
            "--output names a figure that {test} does not measure"
        );
        ensure!(
            !is_latency || self.limit_bw.or(self.limit_msgrate).is_none(),
            "--limit_bw and --limit_msgrate are for bandwidth tests"
        );
        ensure!(!is_json || self.output.is_none(), "give either --json or --output");
        ensure!(
            !is_json || !plan.run_infinitely,
            "--json prints when the run ends, which --run_infinitely never does; use --out_json"
        );
        Ok(())
    }

    pub(super) fn file(&self) -> Option<PathBuf> {
        self.out_json_file.clone().or_else(|| self.out_json.then(|| "perftest_out.json".into()))
    }
}
