//! Nothing is lost and nothing stalls, whatever a program does and whatever goes wrong.
//!
//! Each seed makes a `world`, and mixes the public operations in it at random: those of `create`,
//! `post`, `poll` and `disturb`. The `ledger` holds every completion against what was posted. Then
//! `finish` mends the network, and checks that every request ends and that all that was lent comes
//! back. A failure prints its seed and its steps.

mod create;
mod disturb;
mod finish;
mod ledger;
mod poll;
mod post;
mod world;

use std::collections::BTreeSet;

use world::World;

const STEPS: usize = 400;
/// By default the seeds go on past the fewest until they have reached all that is `wanted`.
const FEWEST_SEEDS: u64 = 32;
const MOST_SEEDS: u64 = 200;

/// Each operation, with how often it is chosen.
type Step = (u32, fn(&mut World));
const OPERATIONS: &[Step] = &[
    (1, World::create_cq),
    (2, World::create_shared),
    (4, World::create_connection),
    (2, World::create_datagram_qp),
    (2, World::create_initiator),
    (2, World::create_target),
    (2, World::create_memory),
    (2, World::connect_any),
    (40, World::post),
    (6, World::post_list),
    (5, World::post_key_request),
    (3, World::post_nothing),
    (12, World::post_receives),
    (16, World::poll_some),
    (3, World::arm),
    (8, World::give_back_messages),
    (16, World::run),
    (4, World::drop_any),
    (1, World::fail_any),
    (4, World::restart_any),
    (2, World::disturb_link),
    (1, World::disturb_device),
];

/// Returns what the run has shown to work.
fn run(seed: u64) -> BTreeSet<String> {
    let mut world = World::new(seed);
    let total: u32 = OPERATIONS.iter().map(|(weight, _)| weight).sum();
    // The first operations only create, so that the others have something to work on.
    for &(_, create) in [1, 1, 1, 2, 2, 2, 3, 4, 5, 6].map(|index| &OPERATIONS[index]) {
        create(&mut world);
    }
    for _ in 0..STEPS {
        let mut ticket = world.rng.u32(..total);
        let drawn =
            |(weight, _): &&Step| ticket.checked_sub(*weight).map(|rest| ticket = rest).is_none();
        OPERATIONS.iter().find(drawn).unwrap().1(&mut world);
    }
    world.finish()
}

/// What the default seeds must reach, or the mixture has gone stale.
fn wanted() -> Vec<String> {
    let plain = ["own", "posted list", "posted cyclic", "posted emulated cyclic"];
    let lent = ["lent list", "lent cyclic", "lent emulated cyclic"];
    let striding = ["lent message-based", "lent per-packet striding"];
    let mut wanted = Vec::new();
    for (transport, queues) in [
        ("Rc", [&plain[..], &lent, &striding].concat()),
        ("Dc", [&plain[1..], &lent, &striding].concat()),
        ("Ud", [&plain[..], &lent].concat()),
    ] {
        wanted.extend(queues.iter().map(|queue| format!("{transport} received on {queue}")));
    }
    for form in ["Bytes64 plain", "Bytes128 plain", "Bytes64 compressed", "Bytes128 compressed"] {
        wanted.push(format!("polled {form}"));
    }
    let requests = ["send", "write", "read", "atomic", "put", "get", "notify"];
    for request in requests.into_iter().chain(["bind", "invalidate", "send-invalidate", "map"]) {
        wanted.extend(["succeeded", "failed"].map(|end| format!("{request} {end}")));
    }
    for change in ["connect", "reset", "recover Ud", "recover Dc"] {
        wanted.extend([change.into(), format!("{change} refused")]);
    }
    let others = ["full", "woken", "replay taken", "device died", "destroy refused"];
    wanted.extend(others.map(String::from));
    wanted
}

/// `LIVENESS_SEEDS=0..10000` runs more.
#[test]
fn every_request_completes_once_and_everything_comes_back() {
    let Ok(range) = std::env::var("LIVENESS_SEEDS") else {
        let mut missed = wanted();
        for seed in 0..MOST_SEEDS {
            let reached = run(seed);
            missed.retain(|it| !reached.contains(it));
            if missed.is_empty() && seed + 1 >= FEWEST_SEEDS {
                return println!("{} seeds have reached everything", seed + 1);
            }
        }
        panic!("no seed reached {missed:?}");
    };
    let bounds =
        range.split_once("..").and_then(|(from, to)| from.parse().ok().zip(to.parse().ok()));
    let (from, to): (u64, u64) = bounds.expect("LIVENESS_SEEDS is a range, such as 0..10000");
    let fails = |&seed: &u64| std::panic::catch_unwind(|| run(seed)).is_err();
    let failed: Vec<_> = (from..to).filter(fails).take(20).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
}
