//! Giving a model the faults, the capture and the observer that the options ask for.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::process;
use std::str::FromStr;
use std::time::Duration;

use mlx5::Device;
use mlx5::sim::{Fabric, Function, LinkFault, Record};

use super::exit::at_exit;
use super::{report, setting};

/// How late `--delay` makes a packet. It is several round trips, and less than a usual timeout.
const LATENESS: Duration = Duration::from_millis(2);

fn number<T: FromStr>(name: &str) -> Option<T> {
    setting(name)?.to_str()?.parse().ok()
}

/// Has the models do the work that waits, as far as a card would have in the time of a command. Programs
/// count on that: some post their last sends and at once destroy the QP, or exit.
fn catch_up(fabric: &Fabric) {
    _ = (0..64).all(|_| fabric.step());
}

/// The same for a device, if it is a model.
pub(crate) fn hasten(device: &Device) {
    device.model().iter().for_each(|model| catch_up(model.fabric()));
}

/// Sets up what all models of a process share. Call it once.
pub(super) fn prepare_fabric(fabric: &Fabric) {
    if let Some(path) = setting("PCAP") {
        let started = claim_capture(path).and_then(|file| fabric.start_capture(file));
        if let Err(error) = started {
            report::note(format_args!("cannot capture packets: {error}"));
        }
    }
    // A program need not close its devices, and the end of a capture may still be in a buffer.
    let fabric = fabric.clone();
    at_exit(move || {
        catch_up(&fabric);
        if let Err(error) = fabric.finish_capture() {
            report::note(format_args!("cannot write the capture: {error}"));
        }
    });
}

/// The first process gets the file, which `mlx5 run` has emptied. Others add their ids to its name.
fn claim_capture(mut path: OsString) -> io::Result<File> {
    let file = File::options().write(true).open(&path)?;
    if file.try_lock().is_ok() && file.metadata()?.len() == 0 {
        return Ok(file);
    }
    path.push(format!(".{}", process::id()));
    File::create(path)
}

pub(super) fn prepare(name: String, model: &Function) {
    if let Some(seed) = number("SEED") {
        model.fabric().reseed(seed);
    }
    let faults = [
        ("DROP", LinkFault::drop()),
        ("DUPLICATE", LinkFault::duplicate()),
        ("DELAY", LinkFault::delay(LATENESS)),
        ("CORRUPT", LinkFault::corrupt()),
    ];
    for (option, fault) in faults {
        number(option).into_iter().for_each(|odds| model.add_link_fault(fault.one_in(odds)));
    }
    if let Some(packets) = number("CUT_AFTER") {
        model.add_link_fault(LinkFault::drop().after(packets).repeated());
    }
    if setting("REORDER").is_some() {
        model.set_adaptive_routing(true);
        model.set_scrambled_messages(true);
    }
    let is_traced = setting("TRACE").is_some();
    model.set_trace(move |record| match record {
        Record::Violation(rule) => report::finding(format_args!("violation on {name}: {rule}")),
        _ if is_traced => report::say(format_args!("{name}: {record}")),
        _ => {}
    });
}
