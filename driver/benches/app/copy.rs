//! The time of `Region::read` and `Region::write`, as a multiple of `memcpy`'s on the same bytes.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use mlx5::sim::Fabric;
use mlx5::{Access, Region};

use super::rig::domain;

const PAGE: usize = 4096;
const LONGEST: usize = 1 << 20;
/// Where in a page the region's bytes and the caller's start. A large `Vec` starts at 16.
const OFFSETS: [(usize, usize); 5] = [(0, 0), (0, 16), (0, 2048), (3, 0), (61, 4095)];

#[inline(never)]
fn time(buffer: &mut [u8], copy: impl Fn(&mut [u8])) -> Duration {
    let (times, start) = (((1 << 18) / buffer.len()).clamp(1, 1000), Instant::now());
    (0..times).for_each(|_| copy(black_box(&mut *buffer)));
    start.elapsed()
}

pub(super) fn run() -> Result<()> {
    let region = Region::new(&domain(&Fabric::stepped(0))?, LONGEST + PAGE, Access::empty())?;
    let mut user = vec![1; LONGEST + 2 * PAGE];
    let page = user.as_ptr().align_offset(PAGE);
    region.write(0, &user[..LONGEST + PAGE])?;
    println!("bytes\tread\twrite\t(the worst of {} alignments)", OFFSETS.len());
    for len in [8, 64, 512, 4096, 1 << 16, LONGEST] {
        let mut worst = [0f64; 2];
        for (inside, outside) in OFFSETS {
            let buffer = &mut user[page + outside..][..len];
            let (offset, at) = (inside as u64, region.as_ptr().as_ptr().wrapping_add(inside));
            let mut best = [Duration::MAX; 4];
            // Interleaved, so that each has its share of the quiet moments.
            for _ in 0..200 {
                let times = [
                    time(buffer, |bytes| region.read(offset, bytes).unwrap()),
                    // SAFETY: the bytes lie within the region, which the device does not use.
                    time(buffer, |bytes| unsafe {
                        at.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len());
                    }),
                    time(buffer, |bytes| region.write(offset, bytes).unwrap()),
                    // SAFETY: as above.
                    time(buffer, |bytes| unsafe {
                        at.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    }),
                ];
                best = std::array::from_fn(|which| best[which].min(times[which]));
            }
            let ratios = [0, 2].map(|ours| best[ours].div_duration_f64(best[ours + 1]));
            worst = std::array::from_fn(|which| worst[which].max(ratios[which]));
        }
        println!("{len}\t{:.2}\t{:.2}", worst[0], worst[1]);
    }
    Ok(())
}
