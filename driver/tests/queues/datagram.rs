//! UD and DC.

use mlx5::prm::{CqeSyndrome, WqeCtrlSeg, WqeOpcode};
use mlx5::sim::{LinkLayer, Profile};
use mlx5::{
    Access, Bytes, Grh, Inline, PostError, QpBuilder, QpState, Region, Request, SrqBuilder,
    TransportKind,
};

use crate::rig::*;

#[test]
fn a_datagram_needs_the_right_key_and_carries_its_sender() {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let (_fabric, a, mut b) = ends_of(&Profile::cx6().with_link_layer(link_layer), 0);
        let srq = SrqBuilder::new(&b.pd, &b.cq, 4).transport(TransportKind::Ud);
        let inbox = srq.create_inbox(Bytes::new(100)).unwrap();
        let peer = QpBuilder::ud(&b.pd, &b.cq).qkey(7).create_on(&inbox).unwrap();
        let (mut qp, _receives) = QpBuilder::ud(&a.pd, &a.cq).create().unwrap();
        let mut wrong = peer.endpoint();
        wrong.key = 8;
        let [wrong, right] = [wrong, peer.endpoint()].map(|to| qp.destination(&to).unwrap());
        let too_long = a.slice(0, u64::from(peer.endpoint().mtu.bytes()) + 1);
        assert_eq!(qp.post_to(&right, Request::send(too_long)), Err(PostError::TooLong));
        let mut batch = qp.batch();
        batch.push_to(&wrong, Request::send(Inline(b"lost"))).unwrap();
        batch.push_to(&right, Request::send(Inline(b"kept")).immediate(3)).unwrap();
        drop(batch);

        let [received] = b.completions().try_into().unwrap();
        let (sender, from) = (received.sender(), qp.endpoint());
        assert_eq!((sender.number, received.immediate()), (from.number, Some(3)));
        let message = received.into_message().unwrap();
        let (header, payload) = Grh::split(inbox.bytes(&message)).unwrap();
        assert_eq!(payload, b"kept");
        match link_layer {
            LinkLayer::InfiniBand => assert_eq!((sender.has_grh, sender.lid), (false, from.lid)),
            _ => assert_eq!(
                (sender.has_grh, header.source, header.destination),
                (true, from.gid, peer.endpoint().gid)
            ),
        }
    }
}

#[test]
fn a_datagram_queue_recovers_from_a_bad_send_and_is_not_wedged_by_unsignalled_ones() {
    let (_fabric, mut a, mut b) = ends();
    let (peer, mut receives) = QpBuilder::ud(&b.pd, &b.cq).create().unwrap();
    let (mut qp, _receives) = QpBuilder::ud(&a.pd, &a.cq).send_depth(4).create().unwrap();
    let to = qp.destination(&peer.endpoint()).unwrap();
    let stale = Region::new(&a.pd, 8, Access::empty()).unwrap().local();
    qp.post_to(&to, Request::send(stale)).unwrap();
    assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::LOCAL_PROT_ERR));
    assert_eq!(qp.query().unwrap().state, QpState::SendError);
    qp.recover().unwrap();
    for n in 0..20 {
        receives.post(b.slice(0, 100), n).unwrap();
        if qp.post_to(&to, Request::send(())).is_err() {
            assert_eq!(a.cookies(), [0; 0]);
            qp.post_to(&to, Request::send(())).unwrap();
        }
    }
    assert!(b.cookies().into_iter().eq(0..20));
}

#[test]
fn an_initiator_goes_on_after_one_target_is_gone() {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let (fabric, mut a, b) = ends_of(&Profile::cx8().with_link_layer(link_layer), 0);
        let srq = SrqBuilder::new(&b.pd, &b.cq, 4).transport(TransportKind::Dc).create().unwrap();
        let [alive, gone] =
            [0; 2].map(|_| QpBuilder::dc(&b.pd, &b.cq).create_target(&srq).unwrap());
        let mut qp = QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap();
        let [to_alive, to_gone] =
            [&alive, &gone].map(|target| qp.destination(&target.endpoint()).unwrap());
        drop(gone);

        let add = Request::fetch_add(a.slice(0, 8), b.remote(0, 8), 1).signalled();
        for (cookie, to) in (1..).zip([&to_alive, &to_gone, &to_alive]) {
            qp.post_to(to, add.cookie(cookie)).unwrap();
        }
        assert_refused(qp.recover(), "outstanding");
        run_out(&fabric);
        let seen: Vec<_> = a
            .outcomes()
            .iter()
            .map(|outcome| outcome.as_ref().map(|_| ()).map_err(|e| e.is_flush()))
            .collect();
        assert_eq!(seen, [Ok(()), Err(false), Err(true)]);
        qp.recover().unwrap();
        qp.post_to(&to_alive, add.cookie(3)).unwrap();
        assert_eq!((a.cookies(), b.bytes(0, 8)), (vec![3], 2u64.to_ne_bytes().to_vec()));

        let mut wrong = alive.endpoint();
        wrong.key += 1;
        qp.post_to(&qp.destination(&wrong).unwrap(), add).unwrap();
        run_out(&fabric);
        assert_eq!((a.errors().len(), alive.key_violations().unwrap()), (1, 1));
    }
}

#[test]
fn an_initiators_hidden_nop_has_the_address_of_the_request_before_it() {
    let (_fabric, mut a, b) = ends();
    let srq = SrqBuilder::new(&b.pd, &b.cq, 4).transport(TransportKind::Dc).create().unwrap();
    let targets = [0; 2].map(|_| QpBuilder::dc(&b.pd, &b.cq).create_target(&srq).unwrap());
    let mut qp = QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap();
    for target in &targets {
        let to = qp.destination(&target.endpoint()).unwrap();
        qp.post_to(&to, Request::write(a.slice(0, 8), b.remote(0, 8))).unwrap();
    }
    assert!(!qp.drain());

    // SAFETY: the QP keeps its ring, and the device only reads it. Each write has two blocks.
    let [first, _, last, _, nop] = unsafe { qp.memory().ring.cast::<[[u8; 64]; 5]>().read() };
    let control = WqeCtrlSeg::from_array(*nop.first_chunk().unwrap());
    assert_eq!((control.opcode(), control.wqe_bytes()), (WqeOpcode::NOP, 64));
    assert!(nop[16..] == last[16..] && nop[16..] != first[16..]);
    assert!(a.outcomes().is_empty() && qp.drain());
}
