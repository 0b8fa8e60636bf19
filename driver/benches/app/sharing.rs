//! How many cache lines the poster changes, how many the poller does, and how many both do.
//!
//! All of the process's writable memory but its stack is compared before and after each step, so a
//! store of the value that was there already is not seen.

#![allow(unsafe_code)]

use std::ops::Range;

use anyhow::Result;
use mlx5::sim::Fabric;
use mlx5::{Access, Bytes, Cq, QpBuilder, Region, Request, SrqBuilder, Topology};

use super::rig::{domain, looped};

type Line = [u64; 8];

const NOBODY: u8 = 0;
const POSTER: u8 = 1;
const POLLER: u8 = 2;
const DEPTH: u32 = 64;

struct Watch {
    mappings: Vec<Range<usize>>,
    /// For each line: its last contents, and who has changed it. It is mapped after the others.
    lines: Vec<(Line, u8)>,
}

impl Watch {
    fn new() -> Result<Self> {
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        let range = |line: &str| {
            let (start, rest) = line.split_once('-')?;
            let (end, rest) = rest.split_once(' ')?;
            let [start, end] = [start, end].map(|digits| usize::from_str_radix(digits, 16).ok());
            (rest.starts_with("rw") && !rest.ends_with("[stack]")).then_some(start?..end?)
        };
        let mappings = Vec::from_iter(maps.lines().filter_map(range));
        let count = mappings.iter().map(|range| range.len() / size_of::<Line>()).sum::<usize>();
        // The C library always gives so large a block a mapping of its own.
        let mut lines = Vec::with_capacity(count.max(1 << 20));
        lines.resize(count, (Line::default(), NOBODY));
        let mut watch = Self { mappings, lines };
        watch.blame(NOBODY);
        Ok(watch)
    }

    /// Charges what has changed since the last call.
    fn blame(&mut self, writer: u8) {
        let addresses =
            self.mappings.iter().flat_map(|range| range.clone().step_by(size_of::<Line>()));
        for (address, (last, writers)) in addresses.zip(&mut self.lines) {
            // SAFETY: the line was mapped at the start, and nothing has been unmapped since.
            let now = unsafe { std::ptr::with_exposed_provenance::<Line>(address).read_volatile() };
            if std::mem::replace(last, now) != now {
                *writers |= writer;
            }
        }
    }

    fn print(&self, name: &str) {
        let count = |who| self.lines.iter().filter(|(_, writers)| writers & who == who).count();
        println!("{name}\t{}\t{}\t{}", count(POSTER), count(POLLER), count(POSTER | POLLER));
    }
}

/// Sends in a loop, to receives of every kind. Giving a message back counts as posting.
fn measure(topology: Topology) -> Result<()> {
    let fabric = Fabric::stepped(0);
    let pd = domain(&fabric)?;
    let mut cq = Box::new(Cq::new(pd.device(), 8 * DEPTH)?);
    let region = Region::new(&pd, 64, Access::REMOTE)?;
    let shared = SrqBuilder::new(&pd, &*cq, DEPTH).prefer(&[topology]);
    let (mut srq, mut inbox) = (shared.create()?, shared.create_inbox(Bytes::new(64))?);
    let builder = QpBuilder::rc(&pd, &*cq).send_depth(DEPTH).recv_depth(DEPTH);
    let (own, mut receives) = builder.create()?;
    let qps = [own, builder.create_on(&srq)?, builder.create_on(&inbox)?];
    let mut qps = qps.into_iter().map(looped).collect::<mlx5::Result<Vec<_>>>()?;
    let (mut held, mut watch) = ([const { None }; 24], Watch::new()?);

    for round in 0..8 {
        held.iter_mut().filter_map(Option::take).for_each(|message| inbox.release(message));
        for cookie in (0..held.len() as u64).map(|at| 100 * round + at) {
            receives.post(region.local(), cookie)?;
            srq.post(region.local(), cookie)?;
            let send = Request::send(region.local()).cookie(cookie).signalled();
            qps.iter_mut().try_for_each(|qp| qp.post(send))?;
        }
        watch.blame(POSTER);
        fabric.run_until_idle();
        watch.blame(NOBODY);
        let mut places = held.iter_mut();
        for message in cq.poll().filter_map(|done| done.unwrap().into_message()) {
            *places.next().unwrap() = Some(message);
        }
        assert!(places.next().is_none());
        watch.blame(POLLER);
    }
    watch.print(&topology.to_string());
    Ok(())
}

pub(super) fn run() -> Result<()> {
    // SAFETY: it only keeps the heap from shrinking under a `Watch`.
    assert_eq!(unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX) }, 1);
    println!("shared queues\tposter's lines\tpoller's lines\tboth");
    [Topology::List, Topology::Cyclic].into_iter().try_for_each(measure)
}
