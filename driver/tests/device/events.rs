//! Sleeping for completions, and asynchronous events.

use std::os::fd::AsFd;
use std::pin::pin;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use mlx5::sim::Fabric;
use mlx5::{
    Access, Cq, CqBuilder, Event, Inline, PortState, QpBuilder, Region, Request, SrqBuilder, Wake,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{LONG, Loop, NOW};

pub(crate) fn is_readable(fd: impl AsFd, timeout: Option<Duration>) -> bool {
    let timeout = Timespec::try_from(timeout.unwrap()).unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// Whether the CQ has signalled, once the device has done all that it will.
fn has_signalled(rig: &mut Loop) -> bool {
    rig.run();
    rig.device().health().unwrap();
    is_readable(rig.cq.descriptor().unwrap(), NOW)
}

#[test]
fn each_arming_gives_one_signal_past_the_wrap_of_its_sequence() {
    let mut rig = Loop::stepped();
    for round in 0..10 {
        // Arming again while armed is harmless.
        (0..=round % 3).for_each(|_| assert!(rig.cq.arm(Wake::Any).unwrap()));
        assert!(!has_signalled(&mut rig));
        rig.ping(round);
        assert!(has_signalled(&mut rig));
        assert!(!rig.cq.arm(Wake::Any).unwrap(), "a completion is waiting");
        assert_eq!(rig.completions()[0].cookie(), round);
    }
}

#[test]
fn a_solicited_arming_sleeps_through_other_completions() {
    let mut rig = Loop::stepped();
    (0..2).for_each(|cookie| rig.receives.post(rig.memory.local(), cookie).unwrap());
    assert!(rig.cq.arm(Wake::Solicited).unwrap());
    rig.qp.post(Request::send(Inline(b"later")).signalled()).unwrap();
    assert!(!has_signalled(&mut rig));
    rig.qp.post(Request::send(Inline(b"now")).solicited()).unwrap();
    assert!(has_signalled(&mut rig));
}

#[test]
fn queues_that_share_a_doorbell_page_are_woken_apart() {
    let mut rig = Loop::stepped();
    let mut other = Cq::new(rig.device(), 256).unwrap();
    assert!(rig.cq.arm(Wake::Any).unwrap() && other.arm(Wake::Any).unwrap());
    rig.ping(0);
    assert!(has_signalled(&mut rig));
    assert!(!is_readable(other.descriptor().unwrap(), NOW));
    assert!(!other.wait(NOW).unwrap());
}

#[test]
fn no_wake_up_is_lost_to_a_race() {
    const ROUNDS: u64 = 2000;
    for compressed in [false, true] {
        let Loop { pd, memory, function, .. } = Loop::on(&Fabric::threaded());
        let mut cq = CqBuilder::new(pd.device(), 256).compressed(compressed).create().unwrap();
        let qp = QpBuilder::rc(&pd, &cq).create_send_only().unwrap();
        let itself = qp.endpoint();
        let mut qp = qp.connect(&itself).unwrap();
        for round in 0..ROUNDS {
            qp.post(Request::write((), memory.remote()).cookie(round).signalled()).unwrap();
            (0..round % 7).for_each(|_| thread::yield_now());
            assert!(cq.wait(LONG).unwrap());
            assert_eq!(cq.poll().next().unwrap().unwrap().cookie(), round);
        }
        assert_eq!(function.take_violations(), []);
    }
}

#[test]
fn a_waiting_thread_sleeps() {
    let switches = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        line.unwrap().trim().parse::<u64>().unwrap()
    };
    let mut rig = Loop::stepped();
    assert!(!rig.cq.wait(NOW).unwrap());
    let before = switches();
    assert!(!rig.cq.wait(Some(Duration::from_millis(200))).unwrap());
    assert!((1..10).contains(&(switches() - before)), "it neither spins nor keeps waking");
}

#[test]
fn port_events_come_in_order_on_a_descriptor() {
    let rig = Loop::stepped();
    let events = rig.device().events();
    assert_eq!(events.wait(NOW).unwrap(), None);
    rig.function.set_port_up(false);
    assert!(is_readable(&events, LONG));
    assert_eq!(rig.device().port().unwrap().state, PortState::Down);
    rig.function.set_port_up(true);
    let taken = [(); 3].map(|()| events.try_next().unwrap());
    assert_eq!(taken, [Some(Event::PortDown), Some(Event::PortActive), None]);
    assert!(!is_readable(&events, NOW));
}

#[test]
fn the_event_queue_wraps() {
    let rig = Loop::stepped();
    let events = rig.device().events();
    for round in 0..9000 {
        let up = round % 2 == 1;
        rig.function.set_port_up(up);
        assert_eq!(
            events.try_next().unwrap(),
            Some(if up { Event::PortActive } else { Event::PortDown })
        );
    }
    assert_eq!(rig.function.take_violations(), []);
}

#[test]
fn queue_events_name_their_queue() {
    let rig = Loop::stepped();
    let mut srq = SrqBuilder::new(&rig.pd, &rig.cq, 16).create().unwrap();
    let builder = QpBuilder::rc(&rig.pd, &rig.cq);
    let (a, b) = (builder.create_send_only().unwrap(), builder.create_on(&srq).unwrap());
    let (to_a, to_b) = (a.endpoint(), b.endpoint());
    let (mut a, b) = (a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap());
    let events = rig.device().events();
    let taken = || {
        rig.run();
        Vec::from_iter(std::iter::from_fn(|| events.try_next().unwrap()))
    };

    (0..4).for_each(|cookie| srq.post(rig.memory.local(), cookie).unwrap());
    srq.handle().arm_low_water(4).unwrap();
    a.post(Request::send(Inline(b"one"))).unwrap();
    assert_eq!(taken(), [Event::SrqLowWater(srq.handle().number())]);

    let closed = Region::new(&rig.pd, 8, Access::empty()).unwrap();
    a.post(Request::write(Inline(b"no"), closed.remote())).unwrap();
    assert_eq!(taken(), [Event::QpAccessViolation(b.number()), Event::QpLastReceive(b.number())]);
}

#[tokio::test]
async fn cancelled_and_forgotten_futures_lose_nothing() {
    let mut rig = Loop::stepped();
    let (events, mut idle) = (rig.device().events(), Context::from_waker(Waker::noop()));
    for round in 0..8 {
        let function = rig.function.clone();
        rig.ping(round);
        let (mut completion, mut event) = (Box::pin(rig.cq.ready()), Box::pin(events.next()));
        assert!(completion.as_mut().poll(&mut idle).is_pending());
        assert!(event.as_mut().poll(&mut idle).is_pending());
        // Both become ready, and are never asked again.
        function.fabric().run_until_idle();
        [false, true].into_iter().for_each(|up| function.set_port_up(up));
        match round % 2 {
            0 => drop((completion, event)),
            _ => std::mem::forget((completion, event)),
        }

        rig.cq.ready().await.unwrap();
        assert_eq!(rig.completions()[0].cookie(), round);
        assert_eq!(events.next().await.unwrap(), Event::PortDown);
        assert_eq!(events.next().await.unwrap(), Event::PortActive);
    }
}

#[tokio::test]
async fn a_task_is_woken_by_its_completion() {
    let Loop { mut qp, mut cq, memory, .. } = Loop::on(&Fabric::threaded());
    let mut waiter = pin!(tokio::spawn(async move {
        cq.ready().await.unwrap();
        cq.poll().next().unwrap().unwrap().cookie()
    }));
    assert!(tokio::time::timeout(Duration::from_millis(20), &mut waiter).await.is_err());
    qp.post(Request::write((), memory.remote()).cookie(7).signalled()).unwrap();
    assert_eq!(waiter.await.unwrap(), 7);
}
