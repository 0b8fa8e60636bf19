//! Holds our driver's commands against those of Linux, libmlx5 and UCX, which real firmware accepts.
//!
//! `tests/guest/run` records all four in guests, and then gives this the directory of its logs.

mod listed;
mod recording;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fmt::Write;
use std::path::PathBuf;

use listed::{CHOSEN, LISTED, REQUIRED};
use recording::Command;

const SCENARIOS: [&str; 4] = ["devx", "ucx", "verbs", "vfio"];

/// How our commands for one purpose differ from everyone else's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    for path in paths {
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

fn main() {
    let logs = PathBuf::from(env::args_os().nth(1).expect("the logs of tests/guest/run"));
    let mut unused: BTreeSet<_> = LISTED.iter().flat_map(|entry| entry.claims()).collect();
    let mut report = String::new();
    for link in ["ib", "roce"] {
        let commands: Vec<_> =
            SCENARIOS.iter().flat_map(|name| recording::read(&logs, name, link)).collect();
        let mut purposes = BTreeMap::<_, [Vec<_>; 2]>::new();
        for command in &commands {
            let is_theirs = !["devx", "vfio"].contains(&&*command.sender);
            purposes.entry(&*command.purpose).or_default()[usize::from(is_theirs)].push(command);
        }
        for (purpose, senders) in REQUIRED {
            for sender in *senders {
                if !commands
                    .iter()
                    .any(|command| (&*command.purpose, &*command.sender) == (purpose, sender))
                {
                    writeln!(report, "{link}: {purpose} from {sender} was not recorded").unwrap();
                }
            }
        }

        purposes.retain(|_, [ours, _]| !ours.is_empty());
        println!("{link}: compared {:?}", purposes.keys());
        for (purpose, [ours, theirs]) in &purposes {
            for (path, difference, evidence) in differences(ours, theirs) {
                let mut claims = LISTED.iter().flat_map(|entry| entry.claims());
                match claims.find(|claim| claim.covers(purpose, &path, difference)) {
                    Some(claim) => _ = unused.remove(&claim),
                    None => {
                        writeln!(report, "{link}: {purpose}: {path}: {difference:x?}: {evidence}")
                            .unwrap()
                    }
                }
            }
        }
    }
    unused.iter().for_each(|claim| writeln!(report, "listed, but not seen: {claim:x?}").unwrap());
    assert!(report.is_empty(), "fix each of these, or give its reason in listed.rs:\n{report}");
}
