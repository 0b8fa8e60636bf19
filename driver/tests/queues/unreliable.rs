//! UC.

use mlx5::prm::CqeSyndrome;
use mlx5::sim::{LinkFault, LinkLayer, Profile};
use mlx5::{
    Access, Bytes, ConnectOptions, Endpoint, Inline, Mtu, Qp, QpBuilder, QpState, RecvQueue,
    Region, Request, SrqBuilder, Strides, Striding, Topology, Uc, Unpaired,
};

use crate::rig::*;

const MTU: u64 = 1024;

fn builder(end: &End) -> QpBuilder<Uc> {
    QpBuilder::uc(&end.pd, &end.cq).mtu(Mtu::Bytes1024).send_depth(8)
}

fn towards(a: &End, peer: Unpaired<Qp<Uc>>) -> (Qp<Uc>, Qp<Uc>) {
    let qp = builder(a).create_send_only().unwrap();
    let (to_qp, to_peer) =
        (qp.endpoint(), Endpoint::from_bytes(&peer.endpoint().to_bytes()).unwrap());
    (qp.connect(&to_peer).unwrap(), peer.connect(&to_qp).unwrap())
}

fn pair(a: &End, b: &End) -> (Qp<Uc>, Qp<Uc>, RecvQueue) {
    let (peer, receives) = builder(b).create().unwrap();
    let (qp, peer) = towards(a, peer);
    (qp, peer, receives)
}

#[test]
fn a_message_that_loses_any_packet_leaves_its_buffer_to_the_next() {
    for (lost, link_layer) in
        (0..3).zip([LinkLayer::InfiniBand, LinkLayer::Ethernet].into_iter().cycle())
    {
        let (_fabric, mut a, mut b) = ends_of(&Profile::cx5().with_link_layer(link_layer), 0);
        let (mut qp, _peer, mut receives) = pair(&a, &b);
        let bytes = pattern(lost, 6 * MTU as usize);
        a.memory.write(0, &bytes).unwrap();
        (0..2).for_each(|n| receives.post(b.slice(n * 4 * MTU, 4 * MTU), n).unwrap());
        a.watch.0.add_link_fault(LinkFault::drop().after(lost));
        for n in 0..2 {
            qp.post(Request::send(a.slice(n * 3 * MTU, 3 * MTU - n)).cookie(n).signalled())
                .unwrap();
        }
        assert_eq!(a.cookies(), [0, 1]);
        let [received] = b.completions().try_into().unwrap();
        assert_eq!((received.cookie(), u64::from(received.byte_len())), (0, 3 * MTU - 1));
        assert_eq!(b.bytes(0, 3 * MTU as usize - 1), bytes[3 * MTU as usize..bytes.len() - 1]);
    }
}

#[test]
fn the_buffer_of_a_dropped_message_is_flushed_in_its_turn() {
    let (_fabric, a, mut b) = ends();
    let (mut qp, peer, mut receives) = pair(&a, &b);
    (0..3).for_each(|n| receives.post(b.slice(0, 4 * MTU), n).unwrap());
    a.watch.0.add_link_fault(LinkFault::drop().after(1));
    qp.post(Request::send(a.slice(0, 3 * MTU))).unwrap();
    assert!(b.outcomes().is_empty());
    peer.fail().unwrap();
    let flushed: Vec<_> =
        b.errors().iter().map(|error| (error.is_flush(), error.cookie())).collect();
    assert_eq!(flushed, [0, 1, 2].map(|n| (true, Some(n))));
}

#[test]
fn on_a_lossy_link_an_inbox_gets_only_whole_messages_and_keeps_every_buffer() {
    for seed in 0..8 {
        let (_fabric, mut a, mut b) = ends_of(&Profile::cx8(), seed);
        let inbox = SrqBuilder::new(&b.pd, &b.cq, 4).create_inbox(Bytes::new(4096)).unwrap();
        let (mut qp, peer) = towards(&a, builder(&b).create_on(&inbox).unwrap());
        a.watch.0.add_link_fault(LinkFault::drop().one_in(4));
        let message = |n: u32| pattern(n.into(), n as usize * 997 % 4096);
        let mut arrived = 0;
        for n in 0..60 {
            a.memory.write(0, &message(n)).unwrap();
            let send = Request::send(a.slice(0, message(n).len() as u64));
            qp.post(send.immediate(n).signalled()).unwrap();
            assert_eq!(a.cookies(), [0]);
            for received in b.completions() {
                assert_eq!(received.immediate(), Some(n));
                assert_eq!(inbox.bytes(&received.into_message().unwrap()), message(n));
                arrived += 1;
            }
        }
        assert!((10..50).contains(&arrived), "{arrived}");

        a.watch.0.clear_link_faults();
        drop((qp, peer));
        assert!(b.errors().len() <= 1);
        let (mut qp, _peer) = towards(&a, builder(&b).create_on(&inbox).unwrap());
        (0..5).for_each(|_| qp.post(Request::send(Inline(b"x"))).unwrap());
        assert_eq!(b.completions().len(), 4);
    }
}

#[test]
fn what_the_peer_cannot_take_is_dropped_and_neither_end_notices() {
    let (_fabric, mut a, mut b) = ends();
    let (mut qp, peer, mut receives) = pair(&a, &b);
    qp.post(Request::send(Inline(b"no buffer"))).unwrap();
    assert!(b.outcomes().is_empty());
    receives.post((), 7).unwrap();
    let closed = Region::new(&b.pd, 8, Access::LOCAL_WRITE).unwrap();
    let mut batch = qp.batch();
    batch.push(Request::write(Inline(b"no right"), closed.remote()).immediate(1)).unwrap();
    batch
        .push(Request::write(Inline(b"kept"), b.remote(0, 4)).immediate(2).cookie(3).signalled())
        .unwrap();
    drop(batch);
    assert_eq!(a.cookies(), [3]);
    let [received] = b.completions().try_into().unwrap();
    assert_eq!((received.cookie(), received.immediate()), (7, Some(2)));
    assert_eq!((b.bytes(0, 4), closed.to_vec(0, 8).unwrap()), (b"kept".to_vec(), vec![0; 8]));
    assert_eq!(peer.query().unwrap().state, QpState::Ready);
}

#[test]
fn a_peer_that_grants_no_writes_takes_only_sends() {
    let (_fabric, a, mut b) = ends();
    let (qp, (peer, mut receives)) =
        (builder(&a).create_send_only().unwrap(), builder(&b).create().unwrap());
    let options = ConnectOptions::new().peer_access(Access::empty()).psn(5);
    let (to_qp, to_peer) = (qp.endpoint(), peer.endpoint_with(&options).unwrap());
    let _peer = peer.connect_with(&to_qp, &options).unwrap();
    let mut qp = qp.connect(&to_peer).unwrap().stay_on_thread();
    receives.post(b.slice(1, 1), 0).unwrap();
    qp.post(Request::write(Inline(b"w"), b.remote(0, 1))).unwrap();
    qp.post(Request::send(Inline(b"s"))).unwrap();
    assert_eq!((b.cookies(), b.bytes(0, 2), to_peer.psn), (vec![0], b"\0s".to_vec(), 5));
}

#[test]
fn a_failed_request_stops_only_sending_until_it_recovers() {
    let (_fabric, mut a, mut b) = ends();
    let (mut qp, _peer, mut receives) = pair(&a, &b);
    let gone = Region::new(&a.pd, 8, Access::empty()).unwrap().local();
    qp.post(Request::send(gone)).unwrap();
    qp.post(Request::send(Inline(b"flushed"))).unwrap();
    let syndromes: Vec<_> = a.errors().iter().map(|error| error.syndrome()).collect();
    assert_eq!(syndromes, [CqeSyndrome::LOCAL_PROT_ERR, CqeSyndrome::WR_FLUSH_ERR].map(Some));
    assert_eq!(qp.query().unwrap().state, QpState::SendError);
    qp.recover().unwrap();
    receives.post(b.slice(0, 4 * MTU), 1).unwrap();
    qp.post(Request::send(a.slice(0, 2 * MTU))).unwrap();
    assert_eq!(b.cookies(), [1]);
}

#[test]
fn it_refuses_another_transports_peer_and_a_striding_queue() {
    let (_fabric, a, b) = ends();
    let rc = b.rc().create_send_only().unwrap();
    assert_refused(
        builder(&a).create_send_only().unwrap().connect(&rc.endpoint()),
        "UC cannot reach",
    );
    let striding = Topology::PerPacket(Striding::new(Bytes::new(64), Strides::new(64)));
    let inbox = SrqBuilder::new(&a.pd, &a.cq, 2).prefer(&[striding]).create_inbox(Bytes::new(64));
    assert_refused(builder(&a).create_on(&inbox.unwrap()), "striding is for RC and DC");
}
