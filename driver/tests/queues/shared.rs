//! Shared receive queues, in every topology.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use mlx5::prm::zerocopy::IntoBytes;
use mlx5::prm::{AdvRdmaCap, CapType, CqeFormat};
use mlx5::sim::Profile;
use mlx5::{
    Bytes, Completion, CompletionKind, Cq, CqBuilder, EntrySize, Event, Inbox, Message,
    PlacementPolicy, Qp, QpBuilder, Request, SrqBuilder, Strides, Striding, Topology,
    TransportKind,
};

use crate::rig::*;

const fn striding(stride: u32, count: u32) -> Striding {
    Striding::new(Bytes::new(stride), Strides::new(count))
}

fn srq(end: &End, depth: u32, topology: Topology) -> SrqBuilder {
    SrqBuilder::new(&end.pd, &end.cq, depth).prefer(&[topology])
}

fn sender(a: &End, b: &End, inbox: &Inbox) -> (Qp, Qp) {
    connect(a.rc().create_send_only().unwrap(), b.rc().send_depth(2).create_on(inbox).unwrap())
}

/// Many QPs send mixed sizes, while the receiver holds pieces and releases them at random.
fn exchange(
    seed: u64,
    topology: Topology,
    cq: impl Fn(CqBuilder) -> CqBuilder,
    policy: Option<PlacementPolicy>,
) {
    const QUEUES: usize = 6;
    const MESSAGES: usize = 150;
    const LONGEST: usize = 9000;
    let (fabric, mut a, mut b) = ends_of(&Profile::cx8(), seed);
    let (mut random, source) = (fastrand::Rng::with_seed(seed), pattern(seed, 2 * LONGEST));
    a.memory.write(0, &source).unwrap();
    b.cq = cq(CqBuilder::new(b.pd.device(), 4000)).create().unwrap();
    let mut inbox =
        srq(&b, 8, topology).cookie(77).create_inbox(Bytes::new(LONGEST as u32)).unwrap();
    let placed =
        |qp: QpBuilder| policy.into_iter().fold(qp, |qp, to| qp.placement(to)).send_depth(64);
    let pair = |_| {
        connect(
            placed(a.rc()).create_send_only().unwrap(),
            placed(b.rc()).create_on(&inbox).unwrap(),
        )
    };
    let mut pairs: Vec<_> = (0..QUEUES).map(pair).collect();

    // What each receiving QP has yet to be given.
    let mut expected = HashMap::<u32, VecDeque<&[u8]>>::new();
    let mut held = Vec::<(Message, &[u8])>::new();
    let (mut sent, mut received) = (0, 0);
    for turn in 0.. {
        assert!(turn < 100_000, "{topology} is stuck on seed {seed}");
        if sent < MESSAGES && random.bool() {
            let most = random.choice([0, 40, 300, 4200, LONGEST]).unwrap();
            let (start, len) = (random.usize(..LONGEST), random.usize(..=most));
            let (qp, peer) = &mut pairs[random.usize(..QUEUES)];
            if qp.post(Request::send(a.slice(start as u64, len as u64)).signalled()).is_ok() {
                expected.entry(peer.number()).or_default().push_back(&source[start..start + len]);
                sent += 1;
            }
        }
        if random.u8(..3) == 0 && !fabric.step() {
            fabric.advance(Duration::from_millis(1));
        }
        a.cq.poll().for_each(|done| _ = done.unwrap());
        for completion in b.cq.poll().map(Result::unwrap) {
            let queue = expected.get_mut(&completion.queue()).unwrap();
            assert_eq!(completion.cookie(), 77);
            let (len, message) =
                (completion.byte_len() as usize, completion.into_message().unwrap());
            let (piece, rest) = queue.pop_front().unwrap().split_at(len);
            assert_eq!(message.is_last(), rest.is_empty(), "{topology}, seed {seed}");
            if message.is_last() {
                received += 1
            } else {
                queue.push_front(rest)
            }
            held.push((message, piece));
        }
        while !held.is_empty() && (random.u8(..4) == 0 || received == MESSAGES) {
            let (message, piece) = held.swap_remove(random.usize(..held.len()));
            assert!(inbox.bytes(&message) == piece, "{topology}, seed {seed}");
            inbox.release(message);
        }
        if received == MESSAGES {
            break;
        }
    }
    assert!(b.outcomes().is_empty() && expected.values().all(VecDeque::is_empty));
}

#[test]
fn nothing_is_lost_duplicated_or_overwritten_in_any_topology() {
    let message_based = [striding(64, 256), striding(512, 32)].map(Topology::MessageBased);
    let others = [
        Topology::List,
        Topology::Cyclic,
        Topology::EmulatedCyclic,
        Topology::PerPacket(striding(4096, 8)),
    ];
    for topology in others.into_iter().chain(message_based) {
        (0..4).for_each(|seed| exchange(seed, topology, |cq| cq, None));
    }
}

#[test]
fn nor_with_other_cqes_or_direct_placement() {
    for seed in 0..3 {
        for topology in [Topology::List, Topology::Cyclic] {
            exchange(seed, topology, |cq| cq.entry_size(EntrySize::Bytes128), None);
            exchange(seed, topology, |cq| cq.compressed(true), None);
            exchange(
                seed,
                topology,
                |cq| cq.compressed(true).entry_size(EntrySize::Bytes128),
                None,
            );
        }
        exchange(seed, Topology::List, |cq| cq, Some(PlacementPolicy::new()));
        exchange(
            seed,
            Topology::MessageBased(striding(64, 256)),
            |cq| cq,
            Some(PlacementPolicy::new()),
        );
    }
}

fn release_all(inbox: &mut Inbox, completions: Vec<Completion>) -> Vec<Vec<u8>> {
    let read = |completion: Completion| {
        let message = completion.into_message().unwrap();
        let bytes = inbox.bytes(&message).to_vec();
        inbox.release(message);
        bytes
    };
    completions.into_iter().map(read).collect()
}

/// The length field holds 0 for both ends of the range, and each large message follows a filler.
#[test]
fn empty_and_64_kib_messages_have_one_cqe_each_on_rc_and_dc() {
    let (_fabric, mut a, mut b) = ends();
    let topology = Topology::MessageBased(striding(256, 256));
    let mut inbox = srq(&b, 2, topology).create_inbox(Bytes::new(65536)).unwrap();
    let (mut rc, _peer) = sender(&a, &b, &inbox);
    let target = QpBuilder::dc(&b.pd, &b.cq).create_target(&inbox).unwrap();
    let mut dc = QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap();
    let to = dc.destination(&target.endpoint()).unwrap();
    for (n, len) in [0, 1, 65536, 65535, 0, 300, 65536].into_iter().cycle().take(28).enumerate() {
        let bytes = pattern(n as u64, len);
        a.memory.write(0, &bytes).unwrap();
        let send = Request::send(a.slice(0, len as u64)).signalled();
        if n % 2 == 0 { rc.post(send) } else { dc.post_to(&to, send) }.unwrap();
        assert_eq!(a.cookies(), [0], "message {n}");
        let completions = b.completions();
        assert_eq!(completions[0].byte_len() as usize, len);
        assert!(release_all(&mut inbox, completions) == [bytes], "message {n}");
    }
}

#[test]
fn a_buffer_of_many_strides_goes_back_only_with_its_last_message() {
    let (fabric, mut a, mut b) = ends();
    let mut inbox =
        srq(&b, 2, Topology::MessageBased(striding(64, 512))).create_inbox(Bytes::new(64)).unwrap();
    let (mut qp, _peer) = sender(&a, &b, &inbox);
    let mut held = Vec::new();
    for _ in 0..1025 {
        qp.post(Request::send(a.slice(0, 64)).signalled()).unwrap();
        a.cookies();
        held.extend(b.completions().into_iter().filter_map(Completion::into_message));
    }
    assert_eq!(held.len(), 1024);
    let last = held.remove(100);
    held.drain(..511).for_each(|message| inbox.release(message));
    fabric.advance(Duration::from_millis(10));
    assert_eq!(b.cookies(), [0; 0]);
    inbox.release(last);
    run_out(&fabric);
    assert_eq!(b.cookies().len(), 1);
}

#[test]
fn a_filler_after_the_last_release_does_not_strand_the_buffer() {
    let (fabric, mut a, mut b) = ends();
    let mut inbox =
        srq(&b, 2, Topology::MessageBased(striding(64, 16))).create_inbox(Bytes::new(640)).unwrap();
    assert_refused(
        srq(&b, 1, inbox.handle().topology()).create_inbox(Bytes::new(640)),
        "at least 2 buffers",
    );
    let (mut qp, _peer) = sender(&a, &b, &inbox);
    for n in 0..10 {
        qp.post(Request::send(a.slice(0, 600)).signalled()).unwrap();
        let mut arrived = 0;
        for _ in 0..4 {
            fabric.advance(Duration::from_millis(2));
            arrived +=
                b.cq.poll()
                    .take(1)
                    .map(|done| release_all(&mut inbox, vec![done.unwrap()]))
                    .count();
        }
        assert_eq!((arrived, a.cookies().len()), (1, 1), "message {n}");
    }
}

#[test]
fn the_first_usable_topology_wins_or_each_refusal_is_explained() {
    let message_based = Topology::MessageBased(striding(256, 64));
    let chosen = |builder: SrqBuilder| {
        builder.create_inbox(Bytes::new(256)).map(|inbox| inbox.handle().topology())
    };
    let (_fabric, mut new, _b) = ends();
    let (_fabric, old, _b) = ends_of(&Profile::cx5(), 0);
    let all = |end: &End| {
        srq(end, 4, Topology::List).prefer(&[message_based, Topology::Cyclic, Topology::List])
    };
    assert_eq!(chosen(SrqBuilder::new(&new.pd, &new.cq, 4)).unwrap(), Topology::List);
    assert_eq!(chosen(all(&new)).unwrap(), message_based);
    assert_eq!(chosen(all(&old)).unwrap(), Topology::Cyclic);
    assert_eq!(chosen(all(&new).transport(TransportKind::Ud)).unwrap(), Topology::Cyclic);
    assert_eq!(
        all(&new).placement(PlacementPolicy::new()).create().unwrap().handle().topology(),
        Topology::List
    );
    assert_refused(chosen(srq(&old, 4, message_based)), "`message_based_qp_and_striding_wq`");

    let cyclic = srq(&new, 4, Topology::Cyclic).create().unwrap();
    assert_refused(new.rc().placement(PlacementPolicy::new()).create_on(&cyclic), "out of order");
    new.cq = CqBuilder::new(new.pd.device(), 500).compressed(true).create().unwrap();
    let neither = srq(&new, 4, message_based)
        .prefer(&[message_based, Topology::Cyclic])
        .placement(PlacementPolicy::new());
    assert_refused(
        chosen(neither),
        "message-based: a compressed CQE has no stride index; cyclic: direct placement",
    );
}

fn cx8_with(change: impl Fn(AdvRdmaCap) -> AdvRdmaCap) -> End {
    let page = change(*ends().1.pd.device().caps().adv_rdma());
    ends_of(&Profile::cx8().with_page(CapType::ADV_RDMA, page.as_bytes(), page.as_bytes()), 0).1
}

#[test]
fn each_transport_needs_its_own_capability_bit() {
    let topology = Topology::MessageBased(striding(256, 64));
    let only = |bits| cx8_with(move |page| page.with_message_based_qp_and_striding_wq(bits));
    let works = |end: &End, transport| {
        srq(end, 4, topology).transport(transport).create_inbox(Bytes::new(256)).is_ok()
    };
    for (bits, want) in [(0x20, [false, false]), (0x01, [true, false]), (0x04, [false, true])] {
        let end = only(bits);
        assert_eq!(
            [TransportKind::Rc, TransportKind::Dc].map(|transport| works(&end, transport)),
            want
        );
    }
}

#[test]
fn sizes_beyond_a_ceiling_or_a_buffer_are_refused() {
    let mut end = cx8_with(|page| {
        page.with_max_receive_send_message_size_stride(Strides::new(100))
            .with_max_receive_send_message_size_byte(Bytes::new(20_000))
    });
    for (stride, count, message, words) in [
        (64, 256, 6401, "max_receive_send_message_size_stride"),
        (1024, 64, 19_500, "max_receive_send_message_size_byte"),
        (256, 32, 8256, "a buffer holds only 8192"),
        (100, 32, 100, "a stride is a power of two"),
        (64, 33, 64, "power of two from 8 to 65536 strides"),
        (64, 65536, 64, "create a larger one"),
    ] {
        let builder = srq(&end, 2, Topology::MessageBased(striding(stride, count)));
        assert_refused(builder.create_inbox(Bytes::new(message)), words);
    }
    end.cq = Cq::new(end.pd.device(), 8).unwrap();
    assert_refused(srq(&end, 0, Topology::List).create(), "at least 1");
    assert_refused(srq(&end, 1 << 20, Topology::List).create(), "log_max_srq_sz");
}

#[test]
fn receives_without_buffers_serve_immediates_and_warn_when_few_are_left() {
    let (fabric, a, mut b) = ends();
    let mut inbox = srq(&b, 4, Topology::List).create_inbox(Bytes::new(0)).unwrap();
    let (mut qp, _peer) = sender(&a, &b, &inbox);
    inbox.handle().arm_low_water(2).unwrap();
    let events = b.pd.device().events();
    let low_water = || {
        std::iter::from_fn(|| events.try_next().unwrap())
            .filter(|e| matches!(e, Event::SrqLowWater(_)))
            .count()
    };
    let mut arrived = Vec::new();
    for (n, warnings) in (0..).zip([0, 0, 1, 0, 0]) {
        qp.post(Request::write(a.slice(0, 500), b.remote(0, 500)).immediate(n)).unwrap();
        arrived.extend(b.completions());
        assert_eq!(low_water(), warnings, "after {n}");
    }
    let seen = |done: &Completion| (done.kind(), done.byte_len(), done.immediate().unwrap());
    assert!(arrived.iter().map(seen).eq((0..4).map(|n| (CompletionKind::ReceiveWrite, 500, n))));
    assert_eq!(release_all(&mut inbox, arrived), [[0; 0]; 4]);
    run_out(&fabric);
    assert_eq!(b.completions()[0].immediate(), Some(4));
}

#[test]
fn a_buffer_comes_back_from_a_queue_that_dies_halfway_through_a_message() {
    for topology in [Topology::List, Topology::Cyclic, Topology::MessageBased(striding(1024, 64))] {
        let (fabric, mut a, mut b) = ends();
        let mut inbox = srq(&b, 2, topology).create_inbox(Bytes::new(65536)).unwrap();
        let mut aborted = 0;
        for steps in 0..6 {
            let small = b.rc().mtu(mlx5::Mtu::Bytes256).create_on(&inbox).unwrap();
            let (mut qp, peer) = connect(a.rc().create_send_only().unwrap(), small);
            qp.post(Request::send(a.slice(0, 65536))).unwrap();
            (0..steps).for_each(|_| _ = fabric.step());
            drop((peer, qp));
            for outcome in b.outcomes() {
                aborted += outcome.map_or(1, |done| release_all(&mut inbox, vec![done]).len() - 1);
            }
            inbox.refill();
        }
        let (mut qp, _peer) = sender(&a, &b, &inbox);
        qp.post(Request::send(a.slice(0, 10)).signalled()).unwrap();
        assert!(aborted > 0 && a.cookies() == [0], "{topology}: {aborted}");
    }
}

/// libmlx5 checks such data against its buffer itself, so the device may not.
#[test]
fn data_comes_in_cqes_only_if_the_buffers_hold_all_that_a_cqe_can() {
    for (size, longest, format) in [
        (EntrySize::Bytes64, 31, CqeFormat::PLAIN),
        (EntrySize::Bytes64, 32, CqeFormat::SCATTER_32),
        (EntrySize::Bytes128, 63, CqeFormat::PLAIN),
        (EntrySize::Bytes128, 64, CqeFormat::SCATTER_32),
    ] {
        let (_fabric, a, mut b) = ends();
        b.cq = CqBuilder::new(b.pd.device(), 16).entry_size(size).create().unwrap();
        let inbox = srq(&b, 2, Topology::List).create_inbox(Bytes::new(longest)).unwrap();
        let (mut qp, _peer) = sender(&a, &b, &inbox);
        qp.post(Request::send(a.slice(0, 8))).unwrap();
        assert_eq!(b.completions()[0].cqe().format(), format, "{size:?}, {longest} bytes");
    }
}
