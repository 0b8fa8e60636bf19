//! `mlx5 selftest`: moves data through every kind of queue, and checks every byte.

mod datagram;
mod memory;
mod ordering;
mod rc;
mod receive;
mod rig;

use std::io::Write;

use anyhow::bail;
use mlx5::{Device, Error};
use serde_json::json;

use self::rig::Rig;
use crate::device::DeviceArg;
use crate::output::printable;
use crate::{Output, Verdict};

/// Says what it verified.
type Check = fn(&Rig) -> anyhow::Result<String>;

macro_rules! checks {
    ($($module:ident::$name:ident),* $(,)?) => { &[$((stringify!($name), $module::$name)),*] };
}

const CHECKS: &[(&str, Check)] = checks![
    rc::rc_send,
    rc::rc_write,
    rc::rc_read,
    rc::rc_atomic,
    rc::masked_atomic,
    rc::inline,
    rc::ring_wrap,
    rc::error_completion,
    receive::srq_list,
    receive::srq_cyclic,
    receive::srq_message_based,
    receive::scatter_to_cqe,
    receive::cqe_compression,
    datagram::ud_send,
    datagram::dc_write,
    datagram::dc_send,
    ordering::ordering_fence,
    ordering::put_notify,
    ordering::put_sgl,
    ordering::replay,
    memory::indirect_key,
    memory::memory_window,
    receive::cq_event,
];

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

/// The result's name, and the detail.
fn judge(check: Check, rig: &Rig) -> (&'static str, String) {
    match check(rig) {
        Ok(detail) => ("passed", detail),
        Err(error) if matches!(error.downcast_ref(), Some(Error::Unsupported { .. })) => {
            ("skipped", error.to_string())
        }
        Err(error) => ("failed", format!("{error:#}")),
    }
}

pub(crate) fn run(args: Args, out: &mut Output) -> anyhow::Result<Verdict> {
    if let Some(name) = args.only.iter().find(|name| CHECKS.iter().all(|(known, _)| known != name))
    {
        let known: Vec<_> = CHECKS.iter().map(|(name, _)| *name).collect();
        bail!("no check is called `{name}`; there are {}", known.join(", "));
    }
    let device = args.device.open(out)?;
    let peer = args.peer.as_deref().map_or_else(|| Ok(device.clone()), Device::open)?;
    let rig = Rig::new(&device, &peer)?;

    let mut checks = Vec::new();
    let chosen = |name: &str| args.only.is_empty() || args.only.iter().any(|only| only == name);
    for &(name, check) in CHECKS.iter().filter(|(name, _)| chosen(name)) {
        let (result, detail) = judge(check, &rig);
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

#[cfg(test)]
mod tests {
    use mlx5::sim::{Fabric, LinkFault, Profile};

    use super::*;

    #[test]
    fn a_check_that_moves_data_fails_when_the_link_corrupts_one_byte() {
        // These carry their values in headers, or have none.
        let without_payload = ["rc_atomic", "masked_atomic", "error_completion", "cq_event"];
        for &(name, check) in CHECKS.iter().filter(|(name, _)| !without_payload.contains(name)) {
            let fabric = Fabric::threaded();
            let functions = [0; 2].map(|_| fabric.add(Profile::cx8()));
            let [near, far] =
                functions.each_ref().map(|function| Device::on_sim(function).unwrap());
            let rig = Rig::new(&near, &far).unwrap();
            // The five packets of that check's first write are meant to be overwritten.
            let spared = if name == "ordering_fence" { 5 } else { 0 };
            functions[0].add_link_fault(LinkFault::corrupt().after(spared));
            let (result, detail) = judge(check, &rig);
            assert_eq!(result, "failed", "{name}: {detail}");
        }
    }
}
