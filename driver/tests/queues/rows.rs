//! Strided keys.

use mlx5::{Access, IndirectRegion, PostError, Request, Rows};

use crate::rig::*;

#[test]
fn any_rows_are_gathered_in_turn() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _) = link(&a, &b, |qp| qp.max_key_parts(8));
    let (mut key, bytes) = (IndirectRegion::with_capacity(&a.pd, 8).unwrap(), pattern(0, MEMORY));
    a.memory.write(0, &bytes).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let count = random.usize(1..40);
        let shapes = Vec::from_iter((0..random.usize(1..8)).map(|_| {
            let len = random.usize(1..300);
            (random.usize(..1000), len, len + random.usize(..3) * 700)
        }));
        let parts = Vec::from_iter(shapes.iter().map(|&(offset, len, pitch)| {
            let within = a.slice(offset as u64, ((count - 1) * pitch + len) as u64);
            Rows::new(within, len as u64, pitch as u64).unwrap()
        }));
        let mut want = Vec::<u8>::new();
        for row in 0..count {
            shapes
                .iter()
                .for_each(|&(at, len, pitch)| want.extend(&bytes[at + row * pitch..][..len]));
        }
        qp.post(key.map_rows(&parts, count as u32, Access::empty()).unwrap()).unwrap();
        assert_eq!(key.local().len(), want.len() as u64);
        let skip = random.usize(..want.len());
        let rest = key.slice(skip as u64, (want.len() - skip) as u64).unwrap();
        qp.post(Request::write(rest, b.memory.remote()).signalled()).unwrap();
        assert_eq!(a.cookies(), [0]);
        assert_eq!(b.bytes(0, want.len() - skip), want[skip..]);
    }
    // The same key takes a plain list again.
    qp.post(key.map(&[a.slice(5, 9)], Access::empty()).unwrap()).unwrap();
    qp.post(Request::write(key.local(), b.memory.remote()).signalled()).unwrap();
    assert_eq!((a.cookies(), &b.bytes(0, 9)[..]), (vec![0], &bytes[5..14]));
}

#[test]
fn rows_that_do_not_fit_are_refused() {
    let (_fabric, a, b) = ends();
    let within = a.slice(0, 24);
    assert_refused(Rows::new(within, 0, 10), "length of a row");
    assert_refused(Rows::new(within, 11, 10), "length of a row");
    assert_refused(Rows::new(within, 4, 1 << 16), "pitch");
    let (rows, none) = ([Rows::new(within, 4, 10).unwrap(); 5], Access::empty());
    let mut key = IndirectRegion::with_capacity(&a.pd, 5).unwrap();
    assert_refused(key.map_rows(&rows, 3, none), "one more");
    assert_refused(key.map_rows(&[], 3, none), "0 parts");
    assert_refused(key.map_rows(&rows[..1], 0, none), "at least 1");
    assert_refused(key.map_rows(&rows[..1], 4, none), "do not fit");
    let (mut qp, _peer, _) = link(&a, &b, |qp| qp.max_key_parts(4));
    assert_eq!(qp.post(key.map_rows(&rows[..4], 3, none).unwrap()), Err(PostError::TooLarge));
}
