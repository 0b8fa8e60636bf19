//! A region's words, read and written in place.

use std::thread;

use mlx5::sim::Fabric;
use mlx5::{Access, Inline, RegionBuilder, Request};

use crate::{Loop, assert_refused};

#[test]
fn a_word_of_each_size_touches_just_its_bytes() {
    let rig = Loop::stepped();
    macro_rules! check {
        ($($type:ty),*) => {$(
            let (old, new) = (<$type>::MAX, 0x8877_6655_4433_2281_u64 as $type);
            let around = |bytes: &[u8]| [&[0xff; 8], bytes, &[0xff; 8]].concat();
            let seen = || rig.memory.to_vec(0, 16 + size_of::<$type>()).unwrap();
            rig.memory.write(0, &[0xff; 24]).unwrap();
            let word = rig.memory.word::<$type>(8).unwrap();
            assert_eq!((word.load(), word.compare_exchange(new, 0)), (old, Err(old)));
            assert_eq!(word.compare_exchange(old, new), Ok(old));
            assert_eq!((word.load(), seen()), (new, around(&new.to_ne_bytes())));
            word.store(!new);
            assert_eq!(seen(), around(&(!new).to_ne_bytes()));
        )*};
    }
    check!(u8, u16, u32, u64);
}

#[test]
fn a_view_is_within_its_region_and_aligned_by_its_pointer() {
    let rig = Loop::stepped();
    let region = RegionBuilder::new(&rig.pd, Access::REMOTE).address(3).allocate(21).unwrap();
    assert_eq!(region.words::<u64>(5, 2).unwrap().len(), 2);
    assert!(region.words::<u64>(21, 0).unwrap().is_empty());
    assert_refused(region.word::<u16>(0), "not aligned");
    for (offset, count) in [(5, 3), (21, 1), (u64::MAX, 0), (5, usize::MAX), (5, 1 << 61)] {
        assert_refused(region.words::<u64>(offset, count), "do not fit");
    }
}

#[test]
fn threads_that_count_lose_nothing_to_each_other_or_to_copies_beside_them() {
    let rig = Loop::stepped();
    let (region, counter) = (&rig.memory, rig.memory.word::<u32>(0).unwrap());
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                for round in 0..20_000_u32 {
                    let mut seen = counter.load();
                    while let Err(found) = counter.compare_exchange(seen, seen + 1) {
                        seen = found;
                    }
                    region.write(4, &round.to_ne_bytes()).unwrap();
                }
            });
        }
    });
    assert_eq!(counter.load(), 40_000);
}

#[test]
fn a_request_is_whole_once_its_flag_is_seen() {
    let Loop { mut qp, mut cq, memory, .. } = Loop::on(&Fabric::threaded());
    let (flag, body) = (memory.word::<u64>(0).unwrap(), memory.words::<u64>(64, 3).unwrap());
    for round in 1..=20_u64 {
        let bytes = [round.to_ne_bytes(); 3].concat();
        qp.post(Request::write(Inline(&bytes), memory.remote().slice(64, 24).unwrap())).unwrap();
        qp.fence();
        qp.post(Request::write(Inline(&bytes[..8]), memory.remote())).unwrap();
        while flag.load() != round {
            assert!(cq.poll().next().is_none());
            thread::yield_now();
        }
        assert!(body.iter().all(|word| word.load() == round));
    }
}
