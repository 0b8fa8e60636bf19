//! `mlx5 probe`: finds out what a card does where the driver and the model only infer it.

mod private;
mod report;
mod session;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use mlx5::OpenOptions;
use mlx5_selftest::probe::{Experiment, Finding, Probe, Verdict as Found};
use serde_json::{Value, json};

use crate::device::DeviceArg;
use crate::output::printable;
use crate::{Output, Verdict};
use report::Report;
use session::Session;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    device: DeviceArg,
    /// A second device of this machine, on the same network, for what takes two ports
    #[arg(long, value_name = "DEVICE")]
    peer: Option<String>,
    /// Also run the self-test, and write the card's whole report, which names no address
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Give up an experiment after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    time_limit: u32,
    /// Run only these experiments
    #[arg(value_name = "EXPERIMENT")]
    only: Vec<String>,
}

pub(crate) fn run(args: &Args, out: &mut Output) -> Result<Verdict> {
    if let Some(name) = args.only.iter().find(|name| Experiment::named(name).is_none()) {
        let known = Vec::from_iter(Experiment::all().map(Experiment::name)).join(", ");
        bail!("no experiment is called `{name}`; there are {known}");
    }
    let (name, limit) = (args.device.name(out)?, Duration::from_secs(args.time_limit.into()));
    // A command that hangs then fails within its experiment, which lets go of the device.
    let options = OpenOptions::new().command_timeout(limit / 2);
    let peer = args.peer.as_deref().map(|peer| options.open(peer)).transpose()?;
    let mut session = Session::new(|| options.open(&name));
    let mut report = match &args.save {
        Some(path) => Some(Report::start(path, &session.device()?)?),
        None => None,
    };
    report.iter_mut().zip(&peer).for_each(|(report, peer)| report.hide(peer));
    let name = session.device()?.name().to_owned();

    let probe = Probe::new().time_limit(limit);
    let chosen = |name| args.only.is_empty() || args.only.iter().any(|only| only == name);
    let mut results = Vec::new();
    for experiment in Experiment::all().filter(|experiment| chosen(experiment.name())) {
        let finding = session.device().map(|device| probe.run(experiment, &device, peer.as_ref()));
        let entry = entry(experiment, &finding);
        if let Some(report) = &mut report {
            report.add_experiment(&entry, finding.as_ref().ok())?;
        }
        if !out.wants_json() {
            let [name, result, assumed, detail] = ["name", "result", "assumed", "detail"]
                .map(|key| printable(entry[key].as_str().unwrap_or_default()));
            writeln!(out, "{name:<22} {result}\n  Assumed: {assumed}\n  Found:   {detail}")?;
            out.flush()?;
        }
        results.push(entry);
    }

    let count = |verdict: Found| {
        results.iter().filter(|entry| entry["result"] == verdict.to_string()).count()
    };
    let [held, differed, skipped] = [Found::Held, Found::Differed, Found::Skipped].map(count);
    let failed = report
        .as_mut()
        .map_or(Ok(0), |report| report.add_self_test(&mut session, peer.as_ref()))?;
    if out.wants_json() {
        out.json(&json!({ "device": name, "experiments": results }))?;
    } else {
        writeln!(out, "{}: {held} held, {differed} differed, {skipped} skipped", printable(&name))?;
        if let Some(path) = &args.save {
            let path = printable(&path.display().to_string());
            writeln!(
                out,
                "The report is in {path}, with the self-test, of which {failed} checks failed."
            )?;
        }
    }
    Ok(Verdict::fine_if(differed + failed == 0))
}

/// A device that an earlier experiment has put beyond use is no reason for a status of 0.
fn entry(experiment: Experiment, finding: &mlx5::Result<Finding>) -> Value {
    let (verdict, detail) = match finding {
        Ok(finding) => (finding.verdict, finding.detail.clone()),
        Err(error) => (Found::Differed, format!("the device cannot be opened again: {error}")),
    };
    json!({
        "name": experiment.name(),
        "result": verdict.to_string(),
        "assumed": experiment.assumption(),
        "detail": detail,
    })
}
