//! Copies by the DMA engine.

use mlx5::prm::{CqeSyndrome, FenceMode};
use mlx5::sim::Profile;
use mlx5::{Access, Copier, Region, Request};

use crate::rig::*;

#[test]
fn a_fence_holds_a_request_behind_a_copy_and_a_copy_behind_a_request() {
    for seed in 0..8 {
        let (_fabric, mut a, b) = ends_of(&Profile::cx8(), seed);
        let (mut qp, _peer, _) = link(&a, &b, |qp| qp.copies(true));
        let (copier, bytes) = (Copier::new(&a.pd).unwrap(), pattern(seed, 40_000));
        a.memory.write(0, &bytes).unwrap();
        let [source, middle, zeros] = [0, 50_000, 100_000].map(|at| a.slice(at, 40_000));
        qp.post(copier.copy(source, middle).unwrap()).unwrap();
        qp.fence();
        qp.post(Request::write(middle, b.remote(0, 40_000))).unwrap();
        qp.fence();
        qp.post(copier.copy(zeros, middle).unwrap().cookie(1).signalled()).unwrap();
        let fences = Vec::from_iter(controls(&qp).iter().map(|control| control.fm()));
        assert_eq!(fences, [FenceMode::NONE, FenceMode::FENCE, FenceMode::STRONG_ORDERING]);
        assert_eq!(a.cookies(), [1]);
        assert_eq!((b.bytes(0, 40_000), a.bytes(50_000, 40_000)), (bytes, vec![0; 40_000]));
    }
}

#[test]
fn what_the_engine_cannot_copy_is_refused() {
    let (fabric, mut a, b) = ends();
    let copier = Copier::new(&a.pd).unwrap();
    let large = Region::new(&a.pd, copier.max_len() as usize + 1, Access::LOCAL_WRITE).unwrap();
    assert_refused(copier.copy(large.local(), large.local()), "log_dma_mmo_max_size");
    assert_refused(copier.copy(a.slice(0, 0), a.slice(8, 8)), "at least 1");
    assert_refused(copier.copy(a.slice(0, 9), a.slice(16, 8)), "do not fit");
    let old = End::new(&fabric, Profile::cx6());
    assert_refused(Copier::new(&old.pd), "dma_mmo_qp");
    assert_refused(old.rc().copies(true).create_send_only(), "dma_mmo_qp");

    let (mut qp, _peer, _) = link(&a, &b, |qp| qp);
    qp.post(copier.copy(a.slice(0, 8), a.slice(8, 8)).unwrap()).unwrap();
    assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::LOCAL_QP_OP_ERR));
    assert_eq!(a.watch.0.take_violations().len(), 1);
}

#[test]
fn a_queue_still_copies_after_a_reset() {
    let (_fabric, mut a, b) = ends();
    let (qp, _peer, _) = link(&a, &b, |qp| qp.copies(true));
    let (mut qp, _peer) = connect(qp.reset(None).unwrap(), b.rc().create_send_only().unwrap());
    let copier = Copier::new(&a.pd).unwrap();
    qp.post(copier.copy(a.slice(0, 8), a.slice(8, 8)).unwrap().cookie(3).signalled()).unwrap();
    assert_eq!(a.cookies(), [3]);
}
