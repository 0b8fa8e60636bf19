//! UD.

use mlx5_prm::*;
use mlx5_sim::{LinkFault, LinkLayer, Profile};

use super::*;
use crate::end::{MTU, Setup, UD};
use crate::scene::ROCE_GID;

const GRH: u32 = 40;

pub(super) fn datagram(a: &End, vector: WqeAv, len: u32) -> Wqe {
    Wqe::new(WqeOpcode::SEND).with(vector).with(a.local(0, len))
}

#[test]
fn a_datagram_lands_behind_room_for_a_grh_and_names_its_sender() {
    let (_, mut a, mut b) = UD.pair();
    let (sent, room) = (a.fill(0, 8), b.fill(0, GRH));
    b.receive(b.local(0, GRH + 8));
    a.post(datagram(&a, b.vector().with_sl(u4::new(3)), 8));
    let cqe = b.poll()[0];
    assert_eq!((cqe.byte_cnt().get(), cqe.grh().value(), cqe.sl().value()), (GRH + 8, 0, 3));
    assert_eq!((cqe.rqpn(), cqe.slid()), (a.qpn, a.path().rlid()));
    assert_eq!(b.bytes(0, GRH + 8), [room, sent].concat());
}

#[test]
fn under_roce_over_ipv4_the_grh_ends_with_the_ip_header() {
    let profile = || Profile::cx8().with_link_layer(LinkLayer::Ethernet);
    let (_, mut a, mut b) = Setup { profile, ..UD }.pair();
    b.receive(b.local(0, GRH + 8));
    a.post(datagram(&a, b.vector(), 8));
    // Linux reads the kind of header where InfiniBand has the service level.
    let cqe = b.poll()[0];
    assert_eq!((cqe.grh().value(), cqe.sl().value()), (1, 2));
    let header = b.bytes(20, 20);
    assert_eq!((header[0], header[3], header[9]), (0x45, 60, 17));
    assert_eq!(header[12..], ROCE_GID[12..].repeat(2));
    let sum: u32 =
        header.as_chunks().0.iter().map(|&pair| u32::from(u16::from_be_bytes(pair))).sum();
    assert_eq!(sum % 0xffff, 0);
}

#[test]
fn an_undeliverable_datagram_vanishes_and_its_sender_is_content() {
    let (_, mut a, mut b) = UD.pair();
    let vector = b.vector();
    a.post(datagram(&a, vector, 8));
    assert_eq!(a.outcomes(), [(0, OK)]);
    b.receive(b.local(0, 64));
    a.function.add_link_fault(LinkFault::drop());
    let astray = [
        vector,
        vector.with_qkey(1),
        vector.with_dqp_dct(u24::new(0xabc)),
        vector.with_rlid(0xabc),
        vector.with_grh(true),
    ];
    astray.into_iter().for_each(|vector| a.post(datagram(&a, vector, 8)));
    assert_eq!(eventually(&mut a), [(2, OK), (4, OK), (6, OK), (8, OK), (10, OK)]);
    assert_eq!(b.outcomes(), []);
    // A Q_Key with its top bit set stands for the QP's own.
    a.post(datagram(&a, vector.with_qkey(1 << 31), 8));
    assert_eq!(b.outcomes(), [(0, OK)]);
}

#[test]
fn a_buffer_without_room_for_the_grh_is_too_short() {
    let (_, mut a, mut b) = UD.pair();
    b.receive(b.local(0, GRH + 7));
    a.post(datagram(&a, b.vector(), 8));
    assert_eq!((a.outcomes(), b.outcomes()), (vec![(0, OK)], vec![(0, LENGTH)]));
}

#[test]
fn a_failed_datagram_stops_only_the_send_queue_until_it_is_resumed() {
    let (_, mut a, mut b) = UD.pair();
    a.post(datagram(&a, b.vector(), MTU + 1));
    a.post(datagram(&a, b.vector(), 8));
    assert_eq!((a.outcomes(), a.state()), (vec![(0, LENGTH), (2, FLUSHED)], QpState::SQER));
    a.receive(a.local(0, 64));
    b.post(datagram(&b, a.vector(), 8));
    assert_eq!(a.outcomes(), [(0, OK)]);
    a.run(&Sqerr2rtsQpIn::new().with_qpn(a.qpn)).unwrap();
    a.post(datagram(&a, b.vector(), MTU));
    assert_eq!(a.outcomes(), [(4, OK)]);
}

#[test]
fn a_datagram_qp_has_no_rdma() {
    let (_, mut a, b) = UD.pair();
    a.post(Wqe::new(WqeOpcode::RDMA_WRITE).with(b.vector()).with(b.remote(0)));
    assert_eq!(a.outcomes(), [(0, MALFORMED)]);
    violated(&a, "does not suit the QP");
}

#[test]
fn a_qp_that_blocks_loopback_hears_all_of_its_group_but_itself() {
    let (_, mut a, mut b) = Setup { qp: |qpc| qpc.with_block_lb_mc(true), ..UD }.pair();
    let group = [0xff; 16];
    for end in [&mut a, &mut b] {
        end.run(&AttachToMcgIn::new().with_qpn(end.qpn).with_multicast_gid(group)).unwrap();
        end.receive(end.local(0, 64));
    }
    let to = b
        .vector()
        .with_grh(true)
        .with_rgid(group)
        .with_rlid(0xc000)
        .with_dqp_dct(u24::new(u24::MASK));
    for astray in [to.with_grh(false), to.with_rlid(0xbfff), to.with_dqp_dct(b.qpn)] {
        a.post(datagram(&a, astray, 8).unsignalled());
    }
    assert_eq!(b.outcomes(), []);
    a.post(datagram(&a, to, 8).unsignalled());
    assert_eq!((a.outcomes(), b.outcomes()), (vec![], vec![(0, OK)]));
}
