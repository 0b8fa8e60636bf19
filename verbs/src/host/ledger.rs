//! The count of the program's objects, for `--strict` to find leaks by.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

use super::exit::at_exit;
use super::process::{PerProcess, lock};
use super::{report, setting};

#[derive(Debug, Default)]
struct Ledger {
    alive: BTreeMap<&'static str, usize>,
    is_watched: bool,
}

static LEDGER: PerProcess<Mutex<Ledger>> = PerProcess::new();
static IS_STRICT: LazyLock<bool> = LazyLock::new(|| setting("FINDINGS").is_some());

/// Counts an object that the program must destroy, such as a `"QP"`.
pub(crate) fn made(kind: &'static str) {
    if *IS_STRICT {
        let mut ledger = lock(LEDGER.get());
        *ledger.alive.entry(kind).or_default() += 1;
        if !std::mem::replace(&mut ledger.is_watched, true) {
            at_exit(report_leaks);
        }
    }
}

/// Undoes [`made`].
pub(crate) fn gone(kind: &'static str) {
    if let Some(ledger) = LEDGER.peek() {
        lock(ledger).alive.entry(kind).and_modify(|count| *count = count.saturating_sub(1));
    }
}

fn report_leaks() {
    let ledger = lock(LEDGER.get());
    let leaked = ledger.alive.iter().filter(|(_, count)| **count > 0);
    let list = Vec::from_iter(leaked.map(|(kind, count)| format!("{count} {kind}"))).join(", ");
    if !list.is_empty() {
        let program = std::env::args_os().next().unwrap_or_default();
        report::finding(format_args!(
            "leak: {} exits without destroying {list}",
            program.display()
        ));
    }
}
