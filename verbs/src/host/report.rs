//! What the library says on standard error.

use std::collections::HashSet;
use std::fmt::{Arguments, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::Mutex;

use mlx5::prm::cqe::Cqe;
use mlx5::prm::explain::CompletionFailure;
use mlx5::prm::wqe::{SendWqe, Transport};
use mlx5::prm::{CqeOpcode, CqeSyndrome};

use super::process::{PerProcess, lock, shielded};
use super::setting;

/// How many different things a process is told. A program that fails in a loop would bury the first.
const MOST: usize = 100;

static SAID: PerProcess<Mutex<HashSet<String>>> = PerProcess::new();

/// Writes at once and in one piece, so that the lines of several processes do not mix. It takes no
/// lock, which a child of `fork` might find held.
pub(super) fn say(text: Arguments<'_>) {
    // SAFETY: the descriptor is only written to, and is not closed.
    let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
    let line = format!("mlx5 run: {text}\n");
    _ = shielded(|| stderr.write_all(line.as_bytes()));
}

/// Tells the user something, unless this process has done so already.
pub(crate) fn note(text: Arguments<'_>) {
    let mut said = lock(SAID.get());
    if said.len() < MOST && said.insert(text.to_string()) {
        say(text);
        if said.len() == MOST {
            say(format_args!(
                "that makes {MOST} messages from this process, and the rest are left out"
            ));
        }
    }
}

/// Tells the user of a violation or a leak, which `--strict` also counts.
pub(super) fn finding(text: Arguments<'_>) {
    note(text);
    if let Some(path) = setting("FINDINGS") {
        let record = |mut file: File| file.write_all(format!("{text}\n").as_bytes());
        match File::options().append(true).open(path).and_then(record) {
            // The run is over, and this process has outlived it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => note(format_args!("cannot record that for --strict: {error}")),
            Ok(()) => {}
        }
    }
}

/// Explains an error completion, with the WQE if it is that of a send queue. Flushes only follow
/// from an earlier failure or from disconnecting, so they are passed over.
#[cold]
pub(crate) fn failed_completion(wr_id: u64, cqe: &[u8], wqe: Option<(&[u8], Transport)>) {
    let Ok(Cqe::Failure(entry)) = Cqe::parse(cqe) else { return };
    if entry.syndrome() == CqeSyndrome::WR_FLUSH_ERR {
        return;
    }
    let work = if entry.opcode() == CqeOpcode::REQ_ERR { "request" } else { "receive" };
    let (qp, failure) = (entry.qpn().value(), CompletionFailure::new(entry));
    let mut text = format!("the {work} with wr_id {wr_id:#x} on QP {qp:#x} failed: {failure:#}");
    if let Some((bytes, transport)) = wqe {
        _ = match SendWqe::parse(bytes, transport) {
            Ok(wqe) => write!(text, "\nIts WQE: {wqe}"),
            Err(error) => write!(text, "\nIts WQE cannot be read: {error}"),
        };
    }
    note(format_args!("{}", text.replace('\n', "\n    ")));
}
