//! Failures at every point of one workload, and at seeded points of many.

use std::time::Duration;

use fastrand::Rng;
use mlx5::sim::{Fabric, LinkFault, Profile};
use mlx5::{Access, Device, Mtu, Pd, PlacementPolicy, Preference, Region};

use crate::hosts::Settings;
use crate::run::{Blow, Leg, Script, Tally, run};
use crate::workload::{MAX_LIST, MEMORY, workload};

const LAST_PSN: u32 = 0xff_ffff;
const IN_ORDER: PlacementPolicy = PlacementPolicy::new().adaptive_routing(Preference::No);
const PLACEMENTS: [PlacementPolicy; 3] =
    [IN_ORDER, PlacementPolicy::new().direct_placement(Preference::No), PlacementPolicy::new()];

fn calm(settings: Settings) -> Leg {
    Leg { settings, faults: Vec::new(), blow: None }
}

/// Says which run it was, if that run panics.
struct Naming(String);

impl Drop for Naming {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the run that failed: {}", self.0);
        }
    }
}

#[test]
fn a_cut_at_every_packet_changes_nothing() {
    let ops = workload(5, 40, false);
    let mut tally = Tally::default();
    for placement in [IN_ORDER, PlacementPolicy::new()] {
        let settings = Settings {
            depth: 16,
            psn: LAST_PSN - 40,
            blocks_left: 30,
            mtus: [Mtu::Bytes1024; 2],
            placement,
        };
        let mut script =
            Script { seed: 0, in_order: false, relaxed: [false; 2], legs: vec![calm(settings); 2] };
        let clean = run(&ops, &script, &mut tally);
        for packet in 0..clean.packets {
            let _naming = Naming(format!("a cut at packet {packet}, with {placement:?}"));
            script.legs[0].faults = vec![LinkFault::drop().after(packet).repeated()];
            let before = tally.failovers;
            run(&ops, &script, &mut tally).assert_as(&clean, &ops);
            assert_eq!(tally.failovers, before + 1);
        }
    }
    println!("{tally:?}");
    assert!(tally.delivered > 0 && tally.lost_reads > 0 && tally.lost_atomics > 0, "{tally:?}");
}

/// Where a region is mapped decides where its key's pages end.
#[test]
fn a_seeded_run_does_not_depend_on_where_its_memory_lies() {
    let (ops, mut rng) = (workload(5, 40, false), Rng::with_seed(0));
    let settings = Settings { placement: PlacementPolicy::new(), ..settings(&mut rng) };
    let script =
        Script { seed: 0, in_order: false, relaxed: [true; 2], legs: vec![calm(settings)] };
    let pd = Pd::new(&Device::on_sim(&Fabric::stepped(0).add(Profile::cx8())).unwrap()).unwrap();
    let runs = Vec::from_iter((1..32).map(|_| {
        let len = MEMORY as usize + 4096 * rng.usize(..8);
        let in_the_way = Region::new(&pd, len, Access::empty()).unwrap();
        (run(&ops, &script, &mut Tally::default()).packets, in_the_way)
    }));
    assert!(runs.iter().all(|(packets, _)| *packets == runs[0].0));
}

fn settings(rng: &mut Rng) -> Settings {
    let mtus = [Mtu::Bytes256, Mtu::Bytes512, Mtu::Bytes1024, Mtu::Bytes4096];
    Settings {
        depth: rng.choice([MAX_LIST as u32 + 1, 8, 13, 32]).unwrap(),
        psn: if rng.bool() { LAST_PSN - rng.u32(..60) } else { rng.u32(..=LAST_PSN) },
        blocks_left: rng.u32(..40),
        mtus: [(); 2].map(|()| rng.choice(mtus).unwrap()),
        placement: rng.choice(PLACEMENTS).unwrap(),
    }
}

/// A connection with a noisy link, which ends within about `span` packets.
fn doomed(rng: &mut Rng, settings: Settings, span: u64) -> Leg {
    let delay = LinkFault::delay(Duration::from_micros(rng.u64(1..3000)));
    let noise = [LinkFault::drop(), LinkFault::duplicate(), delay];
    let mut faults = noise.map(|fault| fault.one_in(rng.choice([0, 0, 10, 40]).unwrap())).to_vec();
    let (packets, turns) = (rng.u64(..span), rng.u32(..span as u32 / 8));
    let mut blow = None;
    match rng.u8(..8) {
        0..3 => faults.push(LinkFault::drop().after(packets).repeated()),
        3 | 4 => faults.push(LinkFault::drop().only_responses().after(packets / 4).repeated()),
        5 => blow = Some((turns, Blow::FailSender)),
        6 => blow = Some((turns, Blow::FailReceiver)),
        _ => blow = Some((turns, Blow::PortDown)),
    }
    Leg { settings, faults, blow }
}

/// `REPLAY_SEEDS=0..10000` runs them all.
#[test]
fn seeded_failovers_change_nothing() {
    let range = std::env::var("REPLAY_SEEDS").unwrap_or("0..100".into());
    let bounds =
        range.split_once("..").and_then(|(from, to)| from.parse().ok().zip(to.parse().ok()));
    let (from, to): (u64, u64) = bounds.expect("REPLAY_SEEDS is a range, such as 0..10000");
    let mut tally = Tally::default();
    for seed in from..to {
        let _naming = Naming(format!("seed {seed}"));
        let mut rng = Rng::with_seed(!seed);
        let (first, relaxed) = (settings(&mut rng), [(); 2].map(|()| rng.u8(..3) == 0));
        let mut legs = vec![doomed(&mut rng, first, 80)];
        for _ in 0..rng.u8(..3) {
            let settings = settings(&mut rng);
            legs.push(doomed(&mut rng, settings, 24));
        }
        legs.push(calm(settings(&mut rng)));

        let in_order = !relaxed[0] && first.placement == IN_ORDER;
        let ops = workload(seed, 60, in_order);
        let clean = Script {
            seed,
            in_order,
            relaxed: [false; 2],
            legs: vec![calm(Settings { placement: IN_ORDER, ..first })],
        };
        let clean = run(&ops, &clean, &mut tally);
        run(&ops, &Script { seed, in_order, relaxed, legs }, &mut tally).assert_as(&clean, &ops);
    }
    println!("seeds {range}: {tally:?}");
    let Tally {
        delivered,
        lost_reads,
        lost_atomics,
        interrupted_reissues,
        across_ring_end,
        across_psn_wrap,
        ..
    } = tally;
    let rare = [
        delivered,
        lost_reads,
        lost_atomics,
        interrupted_reissues,
        across_ring_end,
        across_psn_wrap,
    ];
    let seeds = to.saturating_sub(from) as usize;
    assert!(seeds < 100 || (tally.failovers >= seeds && !rare.contains(&0)), "{tally:?}");
}
