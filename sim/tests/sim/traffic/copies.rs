//! The DMA engine.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;

use super::*;
use crate::end::{RC, Setup};

const LEN: u32 = 5000;
const TO: u64 = 8192;

/// Connects `end` anew, with `mmo`.
fn allow(end: &mut End, peer: &End) {
    end.reset_qp();
    end.run(&end.to_init(end.qpn)).unwrap();
    let command = (Init2initQpIn::new().with_qpn(end.qpn).with_qpc_ext(true))
        .with_optional_ext(QpExtOptParams::new().with_mmo(true));
    end.run_with(&command, QpcExt::new().with_mmo(true).as_bytes()).unwrap();
    end.run(&end.to_rtr(end.qpn, peer, peer.qpn)).unwrap();
    end.run(&end.to_rts(end.qpn)).unwrap();
}

fn copy(end: &End, opaque: u64, from: WqeDataSeg, to: WqeDataSeg) -> Wqe {
    let metadata =
        MmoMetadataSeg::new().with_local_key(end.key).with_local_address(end.address(opaque));
    let wqe = Wqe::new(WqeOpcode::MMO).edit(|control| control.with_opmod(MmoEngine::DMA.raw()));
    wqe.with(metadata).with(from).with(to)
}

fn good(end: &End) -> Wqe {
    copy(end, 2 * TO, end.local(0, LEN), end.local(TO, LEN))
}

#[test]
fn a_qp_copies_from_when_it_is_allowed_to_until_it_is_reset() {
    let (_, mut a, b) = RC.pair();
    allow(&mut a, &b);
    let bytes = a.fill(0, LEN);
    a.post(good(&a));
    assert_eq!((a.outcomes(), a.bytes(TO, LEN)), (vec![(0, OK)], bytes));
    a.restart(&b);
    a.post(good(&a));
    assert_eq!(a.outcomes(), [(0, MALFORMED)]);
    violated(&a, "`mmo`");
}

#[test]
fn a_copy_checks_its_three_buffers() {
    type Make = fn(&End) -> Wqe;
    let cases: [(Make, Outcome); 5] = [
        (|a| copy(a, 2 * TO, a.local(0, 8), a.local(TO, 9)), LENGTH),
        (|a| copy(a, 2 * TO, a.local(0, 4 << 20), a.local(TO, 4 << 20)), LENGTH),
        (|a| copy(a, 2 * TO + 8, a.local(0, 8), a.local(TO, 8)), MALFORMED),
        (|a| copy(a, 1 << 30, a.local(0, 8), a.local(TO, 8)), PROTECTION),
        (
            |a| {
                let read_only = a.create_key(|mkc| mkc.with_lw(false));
                copy(a, 2 * TO, a.local(0, 8), a.local(TO, 8).with_lkey(read_only))
            },
            PROTECTION,
        ),
    ];
    for (request, outcome) in cases {
        let (_, mut a, b) = RC.pair();
        allow(&mut a, &b);
        a.fill(0, 8);
        a.post(request(&a));
        assert_eq!((a.outcomes(), a.bytes(TO, 8)), (vec![(0, outcome)], vec![0; 8]));
    }
}

#[test]
fn only_a_fenced_request_is_sure_to_see_a_copy() {
    let arrives = |seed, fence| {
        let (_, mut a, b) = Setup { seed, ..RC }.pair();
        allow(&mut a, &b);
        let bytes = a.fill(0, LEN);
        a.place(good(&a));
        a.post(a.put(&b, TO, LEN).edit(|control| control.with_fm(fence)));
        assert_eq!(a.outcomes(), [(0, OK), (1, OK)]);
        b.bytes(TO, LEN) == bytes
    };
    assert!((0..8).all(|seed| arrives(seed, FenceMode::FENCE)));
    assert!(!(0..8).all(|seed| arrives(seed, FenceMode::NONE)));
}
