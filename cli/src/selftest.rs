//! `mlx5 selftest`: moves data through every kind of queue, and checks every byte.

use std::io::Write;

use anyhow::bail;
use mlx5::Device;
use mlx5_selftest::{Check, Outcome, SelfTest};
use serde_json::json;

use crate::device::DeviceArg;
use crate::output::printable;
use crate::{Output, Verdict};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    device: DeviceArg,
    /// A second device of this machine, on the same network, for the other end of all traffic
    /// [default: the device talks to itself]
    #[arg(long, value_name = "DEVICE")]
    peer: Option<String>,
    /// Run only these checks
    #[arg(value_name = "CHECK")]
    only: Vec<String>,
}

pub(crate) fn run(args: Args, out: &mut Output) -> anyhow::Result<Verdict> {
    if let Some(name) = args.only.iter().find(|name| Check::named(name).is_none()) {
        let known: Vec<_> = Check::all().map(Check::name).collect();
        bail!("no check is called `{name}`; there are {}", known.join(", "));
    }
    let device = args.device.open(out)?;
    let peer = args.peer.as_deref().map_or_else(|| Ok(device.clone()), Device::open)?;
    let test = SelfTest::between(&device, &peer)?;

    let mut checks = Vec::new();
    let chosen = |name: &str| args.only.is_empty() || args.only.iter().any(|only| only == name);
    for check in Check::all().filter(|check| chosen(check.name())) {
        let name = check.name();
        let (result, detail) = words(test.run(check));
        if !out.wants_json() {
            writeln!(out, "{name:<18} {result:<8} {}", printable(&detail))?;
            out.flush()?;
        }
        checks.push(json!({ "name": name, "result": result, "detail": detail }));
    }

    let count = |result| checks.iter().filter(|check| check["result"] == result).count();
    let (passed, failed, skipped) = (count("passed"), count("failed"), count("skipped"));
    if out.wants_json() {
        out.json(&json!({ "device": device.name(), "peer": peer.name(), "checks": checks }))?;
    } else {
        let name = printable(device.name());
        writeln!(out, "{name}: {passed} passed, {failed} failed, {skipped} skipped")?;
    }
    Ok(Verdict::fine_if(failed == 0))
}

/// The `result` and the `detail` of a check.
pub(crate) fn words(outcome: Outcome) -> (&'static str, String) {
    match outcome {
        Outcome::Passed(detail) => ("passed", detail),
        Outcome::Skipped(detail) => ("skipped", detail),
        Outcome::Failed(detail) => ("failed", detail),
    }
}
