//! XRC.

use mlx5::prm::wqe::{self, Address, Operation};
use mlx5::prm::{CqeSyndrome, FenceMode};
use mlx5::sim::{LinkFault, Profile};
use mlx5::{
    Access, Bytes, Cq, Event, Inline, Masked, Mtu, Pd, PlacementPolicy, Qp, QpBuilder, QpState,
    Region, Request, SrqBuilder, SrqHandle, Topology, TransportKind, Xrc, XrcDomain, XrcReceiver,
    XrcSrqNumber,
};

use crate::rig::*;

fn builder(end: &End) -> QpBuilder<Xrc> {
    let builder = QpBuilder::xrc(&end.pd, &end.cq).mtu(Mtu::Bytes1024).masked_atomics(true);
    builder.placement(PlacementPolicy::new()).send_depth(8)
}

fn pair(a: &End, b: &End, domain: &XrcDomain) -> (Qp<Xrc>, XrcReceiver) {
    let (qp, receiver) =
        (builder(a).create_sender().unwrap(), builder(b).create_receiver(domain).unwrap());
    let (to_qp, to_receiver) = (qp.endpoint(), receiver.endpoint());
    (qp.connect(&to_receiver).unwrap(), receiver.connect(&to_qp).unwrap())
}

fn domain(end: &End) -> XrcDomain {
    XrcDomain::new(end.pd.device()).unwrap()
}

fn queues(end: &End, domain: &XrcDomain) -> SrqBuilder {
    SrqBuilder::new(&end.pd, &end.cq, 4).xrc_domain(domain)
}

fn named(srq: &impl AsRef<SrqHandle>) -> XrcSrqNumber {
    XrcSrqNumber::new(srq.as_ref().number()).unwrap()
}

#[test]
fn a_receive_completes_on_its_queues_cq_with_its_queues_context() {
    let (fabric, mut a, mut b) = ends();
    let (domain, mut cq) = (domain(&b), Cq::new(b.pd.device(), 64).unwrap());
    let (mut qp, receiver) = pair(&a, &b, &domain);
    let inbox = queues(&b, &domain).context(1).create_inbox(Bytes::new(64)).unwrap();
    let other = SrqBuilder::new(&b.pd, &cq, 4).xrc_domain(&domain).context(2);
    let mut srq = other.prefer(&[Topology::Cyclic, Topology::EmulatedCyclic]).create().unwrap();
    // Several laps of every ring.
    for n in 0..200 {
        srq.post(b.slice(0, 8), n).unwrap();
        qp.post_to(named(&srq), Request::send(Inline(&n.to_ne_bytes()))).unwrap();
        qp.post_to(named(&inbox), Request::send(Inline(b"inbox")).signalled()).unwrap();
        fabric.run_until_idle();
        let (there, [here]) =
            (cq.poll().next().unwrap().unwrap(), b.completions().try_into().unwrap());
        assert_eq!(
            (there.context(), there.cookie(), b.bytes(0, 8)),
            (2, n, n.to_ne_bytes().to_vec())
        );
        assert_eq!((here.context(), here.queue()), (1, receiver.endpoint().number));
        assert_eq!(inbox.bytes(&here.into_message().unwrap()), b"inbox");
        assert_eq!(a.cookies(), [0]);
    }
}

#[test]
fn requests_for_two_protection_domains_survive_a_lossy_link() {
    for seed in 0..8 {
        let (fabric, mut a, b) = ends_of(&Profile::cx8(), seed);
        let (domain, pd) = (domain(&b), Pd::new(b.pd.device()).unwrap());
        let (mut qp, _receiver) = pair(&a, &b, &domain);
        let other = Region::new(&pd, 8192, Access::REMOTE).unwrap();
        let first = queues(&b, &domain).create().unwrap();
        let second = SrqBuilder::new(&pd, &b.cq, 1).xrc_domain(&domain).create().unwrap();
        let bytes = pattern(seed, 8000);
        b.memory.write(0, &bytes[..4000]).unwrap();
        other.write(0, &bytes[4000..]).unwrap();
        let word = other.remote().slice(4096, 8).unwrap();

        a.watch.0.add_link_fault(LinkFault::drop().one_in(8));
        let mut batch = qp.batch();
        batch.push_to(named(&first), Request::read(a.slice(0, 4000), b.remote(0, 4000))).unwrap();
        batch.push_to(named(&second), Request::read(a.slice(4000, 4000), other.remote())).unwrap();
        batch.push_to(named(&second), Request::fetch_add(a.slice(8000, 8), word, 5)).unwrap();
        let (any, top) = (Masked { value: 0, mask: 0 }, Masked { value: 0x100u64, mask: 0xf00 });
        let swap = Request::masked_compare_swap(a.slice(8000, 8), word, any, top);
        batch.push_to(named(&second), swap.cookie(1).signalled()).unwrap();
        drop(batch);
        run_out(&fabric);
        assert_eq!((a.cookies(), a.bytes(0, 8000)), (vec![1], bytes));
        assert_eq!(other.to_vec(4096, 8).unwrap(), 0x105u64.to_ne_bytes());

        a.watch.0.clear_link_faults();
        qp.post_to(named(&first), Request::write(Inline(b"x"), word)).unwrap();
        assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
    }
}

#[test]
fn a_queue_outside_the_domain_fails_both_ends() {
    let (_fabric, mut a, mut b) = ends();
    let (ours, theirs) = (domain(&b), domain(&b));
    let foreign = queues(&b, &theirs).create_inbox(Bytes::new(8)).unwrap();
    let plain = SrqBuilder::new(&b.pd, &b.cq, 4).create_inbox(Bytes::new(8)).unwrap();
    for srq in [named(&foreign), named(&plain), XrcSrqNumber::new(0xff_ffff).unwrap()] {
        let (mut qp, receiver) = pair(&a, &b, &ours);
        qp.post_to(srq, Request::send(Inline(b"x"))).unwrap();
        let [error] = a.errors().try_into().unwrap();
        assert_eq!(error.syndrome(), Some(CqeSyndrome::REMOTE_INVAL_REQ_ERR));
        assert!(matches!(error.wqe().unwrap().address(), Some(Address::Xrc(_))), "{error}");
        assert_eq!((receiver.query().unwrap().state, b.outcomes().len()), (QpState::Error, 0));
    }
}

#[test]
fn either_the_receiver_or_the_queue_may_go_in_the_middle_of_a_message() {
    for drops_queue in [false, true] {
        let (fabric, mut a, mut b) = ends();
        let domain = domain(&b);
        let (mut qp, receiver) = pair(&a, &b, &domain);
        let inbox = || queues(&b, &domain).create_inbox(Bytes::new(4096)).unwrap();
        let mut queue = inbox();
        let number = named(&queue);
        a.watch.0.add_link_fault(LinkFault::drop().after(1).repeated());
        qp.post_to(number, Request::send(a.slice(0, 3000))).unwrap();
        fabric.run_until_idle();
        a.watch.0.clear_link_faults();
        if drops_queue {
            drop(queue);
            queue = inbox();
            assert_eq!(named(&queue), number, "the heir must not get the rest of the message");
        } else {
            drop(receiver);
        }
        run_out(&fabric);
        assert_eq!((a.errors().len(), b.errors().len()), (1, usize::from(!drops_queue)));

        let (mut qp, _receiver) = pair(&a, &b, &domain);
        (0..4).for_each(|_| qp.post_to(named(&queue), Request::send(Inline(b"x"))).unwrap());
        assert_eq!(b.completions().len(), 4);
    }
}

#[test]
fn a_fenced_write_takes_the_strict_key_and_keeps_its_queue() {
    let (_fabric, mut a, b) = ends();
    let domain = domain(&b);
    let (qp, _receiver) = pair(&a, &b, &domain);
    let (mut qp, srq) = (qp.stay_on_thread(), queues(&b, &domain).create().unwrap());
    let relaxed = Region::new(&b.pd, 8, Access::REMOTE_WRITE | Access::RELAXED_ORDERING).unwrap();
    let (remote, write) = (relaxed.remote(), Request::write(a.slice(0, 8), relaxed.remote()));
    qp.post_to(named(&srq), write).unwrap();
    qp.fence();
    qp.post_to(named(&srq), write).unwrap();
    qp.post_to(named(&srq), write.signalled()).unwrap();
    assert_eq!(a.cookies(), [0]);

    // SAFETY: the QP keeps its ring, which has 16 blocks, and the device only reads it.
    let ring = unsafe { std::slice::from_raw_parts(qp.memory().ring.as_ptr(), 16 * 64) };
    let ring = wqe::SendRing::new(ring, wqe::Transport::Xrc).unwrap();
    let seen = ring.walk(0, 3).map(|wqe| wqe.unwrap().1).map(|wqe| {
        match (wqe.address(), wqe.operation()) {
            (Some(Address::Xrc(to)), Operation::Write { remote, .. }) => {
                assert_eq!(to.xrc_srqn().value(), srq.handle().number());
                (remote.rkey(), wqe.control().fm())
            }
            other => panic!("{other:?}"),
        }
    });
    let plain = (remote.key(), FenceMode::NONE);
    assert_ne!(remote.key(), remote.strict_key());
    assert_eq!(
        Vec::from_iter(seen),
        [plain, (remote.strict_key(), FenceMode::STRONG_ORDERING), plain]
    );
}

#[test]
fn its_queue_raises_the_low_water_event_and_nothing_is_left_at_the_end() {
    let (fabric, a, b) = ends();
    let count = |name| b.watch.0.objects().into_iter().filter(|row| row.0.contains(name)).count();
    let domain = domain(&b);
    let (mut qp, receiver) = pair(&a, &b, &domain);
    let inbox = queues(&b, &domain).create_inbox(Bytes::new(8)).unwrap();
    inbox.handle().arm_low_water(4).unwrap();
    qp.post_to(named(&inbox), Request::send(())).unwrap();
    fabric.run_until_idle();
    let event = b.pd.device().events().try_next().unwrap();
    assert_eq!((event, count("XRC")), (Some(Event::SrqLowWater(inbox.handle().number())), 2));
    drop((domain, inbox, receiver));
    assert_eq!((count("XRC"), count("QP")), (0, 0));
}

#[test]
fn mistakes_are_refused_by_name() {
    let (_fabric, a, b) = ends();
    let domain = domain(&b);
    assert_refused(queues(&a, &domain).create(), "another device");
    assert_refused(builder(&a).create_receiver(&domain), "another device");
    assert_refused(queues(&b, &domain).prefer(&[Topology::Cyclic]).create(), "only lists");
    assert_refused(queues(&b, &domain).transport(TransportKind::Rc).create(), "xrc_domain");
    assert_refused(
        SrqBuilder::new(&b.pd, &b.cq, 1).transport(TransportKind::Xrc).create(),
        "xrc_domain",
    );
    let srq = queues(&b, &domain).create().unwrap();
    assert_refused(b.rc().create_on(&srq), "RC cannot use a queue of an XRC domain");
    assert_refused(QpBuilder::dc(&b.pd, &b.cq).create_target(&srq), "XRC domain");
    assert_refused(XrcSrqNumber::new(1 << 24), "an SRQ's number");
}
