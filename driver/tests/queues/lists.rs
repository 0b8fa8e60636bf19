//! Scatter lists.

use mlx5::prm::wqe::Operation;
use mlx5::prm::{CompletionMode, CqeSyndrome, FenceMode};
use mlx5::{
    Access, Cq, MAX_MESSAGE, PlacementPolicy, PostError, Region, RemoteSlice, Request, Transfer,
};

use crate::rig::*;

#[test]
fn a_list_is_one_wqe_an_element_with_one_fence_and_one_signal() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.placement(PlacementPolicy::new()));
    let relaxed = Region::new(&b.pd, 4096, Access::REMOTE | Access::RELAXED_ORDERING).unwrap();
    a.memory.write(0, &pattern(1, 300)).unwrap();
    let to = |offset, len| Transfer {
        local: a.slice(offset, len),
        remote: relaxed.remote().slice(offset, len).unwrap(),
    };
    let list = [to(0, 0), to(0, 100), a.transfer(&b, 100, 100), to(200, 100), to(0, 0)];
    qp.fence();
    qp.put(list, 1).unwrap();
    qp.put([list[1]], 2).unwrap();

    let seen = rung(&qp, |wqe| {
        let Operation::Write { remote, .. } = wqe.operation() else { panic!("{wqe}") };
        let control = wqe.control();
        (
            control.ds().value(),
            control.fm(),
            control.ce() == CompletionMode::ALWAYS,
            remote.rkey() == relaxed.remote().key(),
        )
    });
    let (strong, none) = (FenceMode::STRONG_ORDERING, FenceMode::NONE);
    // An empty element has no data segment, whose length of 0 would mean 2 GiB.
    let want = [
        (2, strong, false, false),
        (3, none, false, false),
        (3, none, false, false),
        (3, none, false, false),
        (2, none, true, false),
        (3, none, true, true),
    ];
    assert_eq!(seen, want);
    assert_eq!((a.cookies(), b.bytes(100, 100)), (vec![1, 2], a.bytes(100, 100)));
    assert_eq!(relaxed.to_vec(200, 100).unwrap(), a.bytes(200, 100));
}

#[test]
fn a_refused_list_posts_nothing_and_leaves_the_fence() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) =
        link(&a, &b, |qp| qp.send_depth(8).placement(PlacementPolicy::new()));
    let good = a.transfer(&b, 0, 8);
    // SAFETY: the list is refused.
    let local = unsafe { mlx5::raw::local_slice(0, MAX_MESSAGE + 1, 0) };
    let too_long = Transfer { local, remote: RemoteSlice::new(0, u64::MAX, 0) };
    let too_short = Transfer { remote: b.remote(0, 7), ..good };
    for posted in [0, 4] {
        qp.fence();
        assert_eq!(qp.put([good; 9], 0), Err(PostError::TooLarge));
        assert_eq!(qp.put([good, good, good, good, too_long], 0), Err(PostError::TooLong));
        assert_eq!(qp.get([good, good, good, good, too_short], 0), Err(PostError::OutOfBounds));
        if posted > 0 {
            assert_eq!(qp.put([good; 5], 0), Err(PostError::Full));
        }
        assert_eq!(controls(&qp).len(), posted);
        qp.put([good; 4], 1).unwrap();
        assert_eq!(controls(&qp)[posted].fm(), FenceMode::STRONG_ORDERING);
    }
    assert_eq!(a.cookies(), [1, 1]);
}

#[test]
fn an_empty_list_completes_and_leaves_the_fence() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.placement(PlacementPolicy::new()));
    qp.fence();
    qp.put([], 1).unwrap();
    qp.put([a.transfer(&b, 0, 1)], 2).unwrap();
    assert_eq!((a.cookies(), controls(&qp)[1].fm()), (vec![1, 2], FenceMode::STRONG_ORDERING));
}

#[test]
fn one_poll_makes_room_for_any_legal_list_whatever_came_before() {
    const DEPTH: usize = 6;
    let (_fabric, mut a, b) = ends();
    a.cq = Cq::new(a.pd.device(), 1).unwrap();
    let element = a.transfer(&b, 0, 8);
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(DEPTH as u32));
    // Takes the rest of the CQ, and keeps it full.
    let rest = a.cq.capacity() - DEPTH as u32;
    let (mut neighbour, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(rest));
    for (before, signals, count) in
        (0..=DEPTH).flat_map(|n| (0..1 << n).flat_map(move |s| (0..=DEPTH).map(move |c| (n, s, c))))
    {
        let write = Request::write(element.local, element.remote);
        while neighbour.post(write.signalled()).is_ok() {}
        (0..before).for_each(|n| _ = qp.post(write.signalled_if(signals >> n & 1 == 1)));
        let mut polls = 0;
        while qp.put(vec![element; count], 1) == Err(PostError::Full) {
            polls += 1;
            // A second is needed only if the queue was too full even for the NOP.
            assert!(
                polls <= 2,
                "{count} elements after {before} requests with signals {signals:b}"
            );
            a.cookies();
        }
        assert_eq!(a.cookies().iter().sum::<u64>(), 1);
    }
}

#[test]
fn a_failed_list_completes_once_with_its_first_error() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    let good = a.transfer(&b, 0, 8);
    qp.put([good, Transfer { remote: RemoteSlice::new(0, 8, 0xbad00), ..good }, good, good], 1)
        .unwrap();
    qp.get([good; 3], 2).unwrap();
    let seen: Vec<_> = a
        .errors()
        .iter()
        .map(|error| (error.cookie().unwrap(), error.syndrome().unwrap()))
        .collect();
    assert_eq!(seen, [(1, CqeSyndrome::REMOTE_ACCESS_ERR), (2, CqeSyndrome::WR_FLUSH_ERR)]);
}

#[test]
fn a_long_transfer_is_split_at_the_message_limit() {
    let len = 4 * MAX_MESSAGE + 5;
    // SAFETY: nothing is posted.
    let local = unsafe { mlx5::raw::local_slice(0x100, len, 1) };
    let pieces: Vec<_> =
        Transfer { local, remote: RemoteSlice::new(0x200, len, 2) }.split().collect();
    let lens: Vec<_> = pieces.iter().map(|piece| piece.local.len()).collect();
    assert_eq!(lens, [MAX_MESSAGE, MAX_MESSAGE, MAX_MESSAGE, MAX_MESSAGE, 5]);
    assert_eq!(
        (pieces[4].local.address(), pieces[4].remote),
        (0x1_0000_0100, RemoteSlice::new(0x1_0000_0200, 5, 2))
    );
}
