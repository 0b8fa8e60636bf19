//! Holds our driver's commands against those of Linux, libmlx5 and UCX, which real firmware accepts.
//!
//! `tests/guest/run` records all four in guests, and then gives this the directory of its logs.

mod listed;
mod recording;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use listed::{ARBITRARY, CHOSEN, LISTED, REQUIRED};
use recording::Command;

const SCENARIOS: [&str; 4] = ["devx", "ucx", "verbs", "vfio"];

/// How our commands for one purpose differ from everyone else's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Difference {
    /// Only we send such a command.
    Unmatched,
    /// We give a field this value, and they never do.
    Ours(u128),
    /// One of them sets a field that we never set.
    Theirs,
}

fn last_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap()
}

/// The values that `commands` give a field, with their senders. Of a chosen one, only 0 or 1.
fn values<'a>(commands: &[&'a Command], path: &str) -> BTreeMap<u128, BTreeSet<&'a str>> {
    let most = if CHOSEN.contains(&last_name(path)) { 1 } else { u128::MAX };
    let mut values = BTreeMap::<_, BTreeSet<_>>::new();
    for command in commands {
        let value = command.fields.get(path).map_or(0, |&value| value.min(most));
        values.entry(value).or_default().insert(&*command.sender);
    }
    values
}

/// Each difference with its field, and what everyone sent.
fn differences(ours: &[&Command], theirs: &[&Command]) -> Vec<(String, Difference, String)> {
    if theirs.is_empty() {
        return vec![(String::new(), Difference::Unmatched, String::new())];
    }
    let paths: BTreeSet<_> =
        ours.iter().chain(theirs).flat_map(|command| command.fields.keys()).collect();
    let mut found = Vec::new();
    for path in paths.into_iter().filter(|path| !ARBITRARY.contains(&last_name(path))) {
        let (ours, theirs) = (values(ours, path), values(theirs, path));
        let mut note = |difference| {
            found.push((path.clone(), difference, format!("{ours:x?} against {theirs:x?}")))
        };
        if ours.keys().eq([&0]) {
            note(Difference::Theirs);
        } else {
            ours.keys()
                .filter(|value| !theirs.contains_key(value))
                .for_each(|&value| note(Difference::Ours(value)));
        }
    }
    found
}

/// Compares the recordings of one link layer, and says what is wrong.
fn compare(logs: &Path, link: &str) -> Vec<String> {
    let commands: Vec<_> =
        SCENARIOS.iter().flat_map(|scenario| recording::read(logs, scenario, link)).collect();
    let mut purposes = BTreeMap::<_, [Vec<_>; 2]>::new();
    for command in &commands {
        let is_theirs = !["devx", "vfio"].contains(&&*command.sender);
        purposes.entry(&*command.purpose).or_default()[usize::from(is_theirs)].push(command);
    }

    let mut findings = Vec::new();
    for (required, senders) in REQUIRED {
        for (purpose, sender) in required.iter().flat_map(|p| senders.iter().map(move |s| (p, s))) {
            let mut recorded = purposes.get(purpose).into_iter().flatten().flatten();
            if !recorded.any(|command| command.sender == *sender) {
                findings.push(format!("{purpose} from {sender} was not recorded"));
            }
        }
    }
    purposes.retain(|_, [ours, _]| !ours.is_empty());
    let mut listed = 0;
    for (purpose, [ours, theirs]) in &purposes {
        for (path, difference, evidence) in differences(ours, theirs) {
            if LISTED.iter().any(|entry| entry.covers(purpose, &path, difference)) {
                listed += 1;
            } else {
                findings.push(format!("{purpose}: {path}: {difference:x?}: {evidence}"));
            }
        }
    }
    println!("{link}: {} kinds of command compared, {listed} listed differences", purposes.len());
    findings
}

fn main() -> ExitCode {
    let logs = PathBuf::from(env::args_os().nth(1).expect("the logs of tests/guest/run"));
    let mut status = ExitCode::SUCCESS;
    for link in ["ib", "roce"] {
        for finding in compare(&logs, link) {
            println!("{link}: fix this, or give its reason in listed.rs: {finding}");
            status = ExitCode::FAILURE;
        }
    }
    status
}
