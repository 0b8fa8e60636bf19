//! Floods of events, events that outlive their queues, and futures that share a runtime.

use std::iter;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mlx5::prm::zerocopy::IntoBytes;
use mlx5::prm::{CapType, Log2};
use mlx5::sim::{Fabric, Function, Profile};
use mlx5::*;
use mlx5_testkit::loopback::Loop;
use mlx5_testkit::rig::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A device with event queues of 128 entries, whose interrupts are lost: its thread takes nothing
/// from them, unless a second passes, so they overflow as under a thread that gets no CPU.
fn cramped() -> (Function, Pd) {
    let page = Profile::cx8().general().with_log_max_eq_sz(Log2::new(7));
    let profile = Profile::cx8().with_page(CapType::GENERAL, page.as_bytes(), page.as_bytes());
    let function = Fabric::stepped(1).add(profile);
    let pd = Pd::new(&Device::on_sim(&function).unwrap()).unwrap();
    function.clear_interrupt(0);
    (function, pd)
}

fn looped(qp: Result<Unconnected>) -> Qp {
    let qp = qp.unwrap();
    let itself = qp.endpoint();
    qp.connect(&itself).unwrap()
}

fn has_signalled(cq: &mut Cq) -> bool {
    let fd = cq.descriptor().unwrap();
    poll(&mut [PollFd::new(&fd.as_fd(), PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

fn taken(device: &Device) -> Vec<Event> {
    iter::from_fn(|| device.events().try_next().unwrap()).collect()
}

fn notices(device: &Device) -> Vec<(Event, u64, bool)> {
    let notices = iter::from_fn(|| device.events().try_next_notice().unwrap());
    notices.map(|notice| (notice.event, notice.context, notice.outdated)).collect()
}

fn has_overflowed(function: &Function) -> bool {
    function.take_violations().iter().any(|violation| violation.to_string().contains("overflowed"))
}

#[test]
fn failing_qps_cost_no_wake_up_and_their_lost_events_are_reported() {
    let (function, pd) = cramped();
    let (shared, mut cq) = (Cq::new(pd.device(), 1024).unwrap(), Cq::new(pd.device(), 8).unwrap());
    let srq = SrqBuilder::new(&pd, &shared, 4).create().unwrap();
    let builder = QpBuilder::rc(&pd, &shared).send_depth(2);
    let mut healthy = looped(QpBuilder::rc(&pd, &cq).send_depth(2).create_send_only());
    let mut overflows = 0;
    for count in [100, 127, 128, 129, 300, 300, 300] {
        let qps = Vec::from_iter((0..count).map(|_| looped(builder.create_on(&srq))));
        taken(pd.device());
        assert!(cq.arm(Wake::Any).unwrap());
        qps.iter().for_each(|qp| qp.fail().unwrap());
        healthy.put([], 0).unwrap();
        function.fabric().run_until_idle();

        let (events, overflowed) = (taken(pd.device()), has_overflowed(&function));
        assert!(has_signalled(&mut cq) && cq.poll().count() == 1);
        let came = events.iter().filter(|event| matches!(event, Event::QpLastReceive(_))).count();
        assert_eq!(came < count, overflowed);
        assert!(!overflowed || events.contains(&Event::Lost), "{came} of {count}");
        assert!(count > 100 || !events.contains(&Event::Lost));
        overflows += u32::from(overflowed);
    }
    assert!(overflows > 0);
}

#[test]
fn a_sleeper_learns_of_an_overrun_whose_event_was_lost() {
    let (function, pd) = cramped();
    let overcommitted = CqBuilder::new(pd.device(), 8).overcommit(true);
    let (mut cq, mut healthy) = (overcommitted.create().unwrap(), overcommitted.create().unwrap());
    let srq = SrqBuilder::new(&pd, &healthy, 4).create().unwrap();
    let builder = QpBuilder::rc(&pd, &healthy).send_depth(2);
    let crowd = Vec::from_iter((0..300).map(|_| looped(builder.create_on(&srq))));
    let mut qp = looped(QpBuilder::rc(&pd, &cq).send_depth(256).create_send_only());
    assert!(cq.arm(Wake::Solicited).unwrap());
    crowd.iter().for_each(|qp| qp.fail().unwrap());
    (0..200).for_each(|_| qp.put([], 0).unwrap());
    function.fabric().run_until_idle();

    let events = taken(pd.device());
    assert!(has_overflowed(&function) && !events.contains(&Event::CqOverrun(cq.number())));
    assert!(has_signalled(&mut cq) && cq.poll().count() == 128);
    assert!(matches!(cq.arm(Wake::Any), Err(Error::CqOverrun { .. })));
    assert!(healthy.arm(Wake::Any).unwrap());
}

#[test]
fn more_armed_cqs_than_their_eq_holds_are_all_woken_every_time() {
    let (function, pd) = cramped();
    let mut cqs = Vec::from_iter((0..150).map(|_| Cq::new(pd.device(), 4).unwrap()));
    let create = |cq| looped(QpBuilder::rc(&pd, cq).send_depth(2).create_send_only());
    let mut qps = Vec::from_iter(cqs.iter().map(create));
    // The first CQ is woken for nothing in each of these rounds, which must not spoil its arming.
    for rounds in 1..=4 {
        assert!(cqs[0].arm(Wake::Any).unwrap());
        qps[0].put([], 0).unwrap();
        function.fabric().run_until_idle();
        pd.device().health().unwrap();
        assert!(has_signalled(&mut cqs[0]) && cqs[0].poll().count() == 1);
        for _ in 0..rounds {
            cqs[1..].iter_mut().for_each(|cq| assert!(cq.arm(Wake::Any).unwrap()));
            qps[1..].iter_mut().for_each(|qp| qp.put([], 0).unwrap());
            function.fabric().run_until_idle();
            pd.device().health().unwrap();
            assert!(cqs[1..].iter_mut().all(|cq| has_signalled(cq) && cq.poll().count() == 1));
        }
    }
    assert!(has_overflowed(&function));
    assert_eq!(taken(pd.device()), [], "no event of the user's was lost");
}

#[test]
fn an_event_is_never_charged_to_the_heir_of_its_number() {
    // Without interrupts, the old event is still in the EQ when the heir is made.
    let (_function, pd) = cramped();
    let (device, cq) = (pd.device(), Cq::new(pd.device(), 1024).unwrap());
    let srq = SrqBuilder::new(&pd, &cq, 4).create().unwrap();
    let create = |context| looped(QpBuilder::rc(&pd, &cq).context(context).create_on(&srq));
    let number = create(1).number();
    let last = Event::QpLastReceive(number);
    assert_eq!(taken(device), [last], "until there is an heir, the number is unambiguous");

    drop(create(2));
    let heir = create(3);
    assert_eq!((heir.number(), taken(device)), (number, vec![]));
    drop(heir);
    let heir = create(4);
    heir.fail().unwrap();
    assert_eq!(notices(device), [(last, 3, true), (last, 4, false)]);

    // Nor is one of a QP's earlier connection.
    let heir = looped(heir.reset(None).map_err(Error::from));
    heir.fail().unwrap();
    let heir = looped(heir.reset(None).map_err(Error::from));
    assert_eq!(notices(device), [(last, 4, true)]);
    let _unconnected = heir.reset(None).unwrap();
    assert_eq!(taken(device), []);
}

#[test]
fn an_srq_has_a_context_of_its_own() {
    let (fabric, a, b) = ends();
    let create = |context| SrqBuilder::new(&b.pd, &b.cq, 4).context(context).create().unwrap();
    let mut srq = create(7);
    let number = srq.handle().number();
    let (mut qp, peer) =
        connect(a.rc().create_send_only().unwrap(), b.rc().context(8).create_on(&srq).unwrap());
    srq.post((), 0).unwrap();
    srq.handle().arm_low_water(1).unwrap();
    qp.post(Request::send(())).unwrap();
    fabric.run_until_idle();
    let last = Event::QpLastReceive(peer.number());
    drop((peer, srq));
    let heir = create(9);
    assert_eq!(heir.handle().number(), number);
    assert_eq!(notices(b.pd.device()), [(Event::SrqLowWater(number), 7, true), (last, 8, false)]);
}

#[test]
fn a_cq_has_a_context_of_its_own() {
    let (fabric, mut a, b) = ends();
    let cq = CqBuilder::new(b.pd.device(), 16).context(5).create().unwrap();
    // Empty messages take no room in such an inbox, and so can overrun its CQ.
    let topology = Topology::MessageBased(Striding::new(Bytes::new(64), Strides::new(8)));
    let inbox = SrqBuilder::new(&b.pd, &cq, 2).prefer(&[topology]).create_inbox(Bytes::new(64));
    let inbox = inbox.unwrap();
    let peer = b.rc().create_on(&inbox).unwrap();
    let (mut qp, _peer) = connect(a.rc().create_send_only().unwrap(), peer);
    for _ in 0..4 * cq.capacity() {
        qp.post(Request::send(()).signalled()).unwrap();
        run_out(&fabric);
        a.outcomes();
    }
    b.watch.0.take_violations();
    let notices = notices(b.pd.device());
    assert!(notices.contains(&(Event::CqOverrun(cq.number()), 5, false)), "{notices:?}");
}

#[test]
fn a_dropped_cq_does_not_wake_its_heir() {
    let (function, pd) = cramped();
    let mut old = Cq::new(pd.device(), 8).unwrap();
    let mut qp = looped(QpBuilder::rc(&pd, &old).send_depth(2).create_send_only());
    assert!(old.arm(Wake::Any).unwrap());
    qp.put([], 0).unwrap();
    function.fabric().run_until_idle();
    let number = old.number();
    drop((qp, old));

    let mut heir = Cq::new(pd.device(), 8).unwrap();
    assert!(heir.number() == number && heir.arm(Wake::Any).unwrap());
    pd.device().health().unwrap();
    assert!(!has_signalled(&mut heir));
}

/// A flag that is set once the runtime has let another task run.
fn other_task() -> Arc<AtomicBool> {
    let flag = Arc::new(AtomicBool::new(false));
    let theirs = flag.clone();
    tokio::spawn(async move { theirs.store(true, Ordering::Relaxed) });
    flag
}

#[tokio::test]
async fn a_future_that_is_always_ready_lets_other_tasks_run() {
    let mut rig = Loop::stepped();
    rig.ping(0);
    rig.run();
    let has_run = other_task();
    for _ in 0..300 {
        rig.cq.ready().await.unwrap();
    }
    assert!(has_run.load(Ordering::Relaxed));

    let (events, has_run) = (rig.device().events(), other_task());
    for _ in 0..150 {
        [false, true].into_iter().for_each(|up| rig.function.set_port_up(up));
        assert_eq!(events.next().await.unwrap(), Event::PortDown);
        assert_eq!(events.next_notice().await.unwrap().event, Event::PortActive);
    }
    assert!(has_run.load(Ordering::Relaxed));
}
