//! More attempts on the safety argument from safe code: callbacks, stale requests, and liars.

use std::cell::Cell;
use std::io;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex};

use mlx5::prm::zerocopy::FromBytes;
use mlx5::prm::{CommandOpcode, CqeSyndrome, CreateMkeyIn, CreateMkeyOut, Mkey};
use mlx5::replay::{KeyMap, Receipt};
use mlx5::sim::Record;
use mlx5::{
    Access, Bytes, Cq, CqHandle, Inbox, IndirectRegion, Inline, Lane, LocalSlice, Message, Qp,
    QpBuilder, Region, RemoteSlice, Request, SrqBuilder, Transfer, Window,
};

use crate::rig::*;

fn inbox(end: &End) -> Inbox {
    SrqBuilder::new(&end.pd, &end.cq, 1).create_inbox(Bytes::new(4096)).unwrap()
}

/// Too long to come in its CQE.
const FIRST: [u8; 100] = [b'f'; 100];

/// A message in the inbox's one buffer, and the connection that brought it.
fn fill(inbox: &Inbox, a: &End, b: &mut End) -> (Message, [Qp; 2]) {
    let options = |end: &End| end.rc().send_depth(4).max_inline(100).rnr_retries(1);
    let qp = options(a).create_send_only().unwrap();
    let (mut qp, peer) = connect(qp, options(b).create_on(inbox).unwrap());
    qp.post(Request::send(Inline(&FIRST))).unwrap();
    (b.completions().remove(0).into_message().unwrap(), [qp, peer])
}

/// Unwinding through the driver would free memory that the model still has mapped.
#[test]
fn a_panic_in_a_callback_of_the_model_goes_no_further() {
    struct Panicking;

    impl io::Write for Panicking {
        fn write(&mut self, _: &[u8]) -> io::Result<usize> {
            resume_unwind(Box::new(()))
        }

        fn flush(&mut self) -> io::Result<()> {
            resume_unwind(Box::new(()))
        }
    }

    /// As a panic's payload, it panics again when the panic is caught.
    struct Payload;

    impl Drop for Payload {
        fn drop(&mut self) {
            resume_unwind(Box::new(()))
        }
    }

    let (fabric, a, mut b) = ends();
    let (function, before) = (b.watch.0.clone(), b.watch.0.objects());
    function.set_trace(|_| resume_unwind(Box::new(Payload)));
    function.set_interrupt(0, || resume_unwind(Box::new(())));
    fabric.start_capture(Panicking).unwrap();
    assert!(b.cq.arm(mlx5::Wake::Any).unwrap());

    let inbox = inbox(&b);
    let (message, connection) = fill(&inbox, &a, &mut b);
    assert_eq!(inbox.bytes(&message), FIRST);
    drop((inbox, connection));
    assert!(b.outcomes().is_empty());
    assert_eq!(function.objects(), before);
    assert_refused(fabric.finish_capture(), "panicked");
    function.set_trace(|_| {});
    let violations = function.take_violations();
    assert!(!violations.is_empty());
    assert!(violations.iter().all(|violation| violation.to_string() == "the tracer panicked"));
}

/// Gives the start of the last key that was created, as the model's trace shows it.
fn spy_on_keys(end: &End) -> impl Fn() -> RemoteSlice + use<> {
    let last = Arc::new(Mutex::new(None));
    let noted = last.clone();
    end.watch.0.set_trace(move |record| {
        if let Record::Command { input, output, .. } = record
            && let Ok((command, _)) = CreateMkeyIn::read_from_prefix(input)
            && command.opcode() == CommandOpcode::CREATE_MKEY
        {
            let index = CreateMkeyOut::read_from_prefix(output).unwrap().0.mkey_index();
            let context = command.memory_key_mkey_entry();
            let key = Mkey::new().with_index(index).with_tag(context.mkey_7_0()).key();
            *noted.lock().unwrap() = Some(RemoteSlice::new(context.start_addr(), 8, key));
        }
    });
    move || last.lock().unwrap().unwrap()
}

#[test]
fn an_inbox_is_closed_to_a_peer_that_knows_its_key_and_address() {
    let (_fabric, mut a, mut b) = ends();
    let last_key = spy_on_keys(&b);
    let open = Region::new(&b.pd, 8, Access::REMOTE).unwrap();
    assert_eq!(last_key(), open.remote());
    let mut inbox = inbox(&b);
    let (message, [mut sender, _peer]) = fill(&inbox, &a, &mut b);
    let (held, buffer) = (inbox.bytes(&message), last_key());

    let attempts: [&dyn Fn(&mut Qp, LocalSlice) -> _; 3] = [
        &|qp, local| qp.post(Request::write(local, buffer)),
        &|qp, local| qp.post(Request::fetch_add(local, buffer, 1)),
        &|qp, _| qp.post(Request::send_invalidate((), buffer)),
    ];
    for attempt in attempts {
        let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp);
        receives.post((), 0).unwrap();
        attempt(&mut qp, a.slice(0, 8)).unwrap();
        assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
        b.outcomes();
    }
    assert_eq!(held, FIRST);
    inbox.release(message);
    sender.post(Request::send(a.slice(0, 100))).unwrap();
    assert_eq!(b.completions()[0].byte_len(), 100);
}

/// Such a request borrows nothing of its key, so it can be posted once that key is an inbox's.
#[test]
fn a_request_that_outlives_its_key_cannot_change_the_heir() {
    type Attempt<'a> = &'a dyn Fn(&mut Qp) -> Result<(), mlx5::PostError>;

    let (_fabric, a, mut b) = ends();
    let (last_key, parts, access) = (spy_on_keys(&b), [b.slice(0, 4096)], Access::REMOTE_WRITE);
    let mut window = Window::new(&b.pd).unwrap();
    let mut region = IndirectRegion::with_capacity(&b.pd, 1).unwrap();
    let keys = [window.remote().key(), region.local().key()];
    let (invalidate, bind) = (window.invalidate(), window.bind(parts[0], access).unwrap());
    let map = region.map(&parts, access).unwrap();
    let attempts: [(_, Box<dyn Send>, &[Attempt]); 2] = [
        (keys[0], Box::new(window), &[&|qp| qp.post(invalidate), &|qp| qp.post(bind)]),
        (keys[1], Box::new(region), &[&|qp| qp.post(map)]),
    ];
    let mut heirs = Vec::new();
    for (key, owner, attempts) in attempts {
        drop(owner);
        let mut candidates = std::iter::repeat_with(|| inbox(&b)).take(100_000);
        let heir = candidates.find(|_| last_key().key() == key).unwrap();
        for attempt in attempts {
            let (mut qp, _peer, _receives) = link(&b, &a, |qp| qp.max_key_parts(1));
            attempt(&mut qp).unwrap();
            assert_eq!(b.errors().len(), 1);
        }
        let (message, _) = fill(&heir, &a, &mut b);
        assert_eq!((heir.bytes(&message), b.bytes(0, 100)), (&FIRST[..], vec![0; 100]));
        heirs.push(heir);
    }
}

#[test]
fn a_message_that_outlives_its_inbox_opens_no_later_one() {
    let (_fabric, a, mut b) = ends();
    let old = inbox(&b);
    let (number, (message, _)) = (old.handle().number(), fill(&old, &a, &mut b));
    drop(old);
    let heir = inbox(&b);
    assert!(heir.handle().number() == number && !heir.owns(&message));
}

#[test]
fn an_inbox_may_go_before_its_connections_and_their_completions() {
    let (fabric, mut a, mut b) = ends();
    let inbox = SrqBuilder::new(&b.pd, &b.cq, 4).create_inbox(Bytes::new(4096)).unwrap();
    let (mut qp, _peer) =
        connect(a.rc().create_send_only().unwrap(), b.rc().create_on(&inbox).unwrap());
    // The poller copies this one from its CQE to a buffer, after the inbox has gone.
    qp.post(Request::send(Inline(b"short"))).unwrap();
    fabric.run_until_idle();
    drop(inbox);
    let heir = Region::new(&b.pd, 4 * 4096, Access::REMOTE).unwrap();
    qp.post(Request::send(a.slice(0, 4096))).unwrap();
    a.memory.write(0, &[1; 4096]).unwrap();

    let arrived: Vec<_> = b.outcomes().iter().map(Result::is_ok).collect();
    assert_eq!((arrived, a.errors().len()), (vec![true, false], 1));
    assert_eq!(heir.to_vec(0, 4 * 4096).unwrap(), [0; 4 * 4096]);
}

#[test]
fn a_held_message_stays_as_it_is_through_a_reset_of_the_function() {
    let (fabric, a, mut b) = ends();
    let inbox = inbox(&b);
    let (message, [mut qp, _peer]) = fill(&inbox, &a, &mut b);
    let held = inbox.bytes(&message);
    b.watch.0.reset();
    qp.post(Request::send(a.slice(0, 100))).unwrap();
    run_out(&fabric);
    assert!(b.pd.device().health().is_err() && Region::new(&b.pd, 1, Access::REMOTE).is_err());
    assert_eq!(held, FIRST);
}

#[test]
fn shared_memory_lasts_while_either_device_can_reach_it() {
    let (_fabric, mut a, b) = ends();
    let first = Region::new(&a.pd, 4096, Access::empty()).unwrap();
    let twin = first.share(&b.pd, Access::REMOTE).unwrap();
    drop(first);
    let heir = Region::new(&a.pd, 4096, Access::REMOTE).unwrap();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    qp.post(Request::write(Inline(b"shared"), twin.remote()).signalled()).unwrap();
    assert_eq!((a.cookies(), twin.to_vec(0, 6).unwrap()), (vec![0], b"shared".to_vec()));
    assert_eq!(heir.to_vec(0, 4096).unwrap(), [0; 4096]);
}

/// Says that it has two elements, and gives a thousand to whoever asks in another way.
struct Overriding(Transfer);

impl Iterator for Overriding {
    type Item = Transfer;

    fn next(&mut self) -> Option<Transfer> {
        Some(self.0)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (2, Some(2))
    }

    fn fold<B, F: FnMut(B, Transfer) -> B>(self, first: B, step: F) -> B {
        std::iter::repeat_n(self.0, 1000).fold(first, step)
    }
}

impl ExactSizeIterator for Overriding {}

#[test]
fn a_list_may_override_its_loops_or_poll_and_drop_things_as_it_is_read() {
    let (fabric, mut a, b) = ends();
    let (mut qp, peer, receives) = link(&a, &b, |qp| qp.send_depth(4));
    let element = a.transfer(&b, 0, 8);
    qp.put(Overriding(element), 1).unwrap();
    assert_eq!(controls(&qp).len(), 2);

    let region = Region::new(&a.pd, 8, Access::empty()).unwrap();
    let doomed = Transfer { local: region.local(), ..element };
    let mut victims = Some((region, receives));
    let meddling = (0..2).map(|_| {
        fabric.run_until_idle();
        a.cq.poll().for_each(|done| assert_eq!(done.unwrap().cookie(), 1));
        victims = None;
        doomed
    });
    qp.put(meddling, 2).unwrap();
    let errors: Vec<_> =
        a.errors().iter().map(|error| (error.cookie(), error.syndrome())).collect();
    assert_eq!(errors, [(Some(2), Some(CqeSyndrome::LOCAL_PROT_ERR))]);
    drop(peer);
}

#[test]
fn the_steps_of_a_lane_may_come_in_any_order_and_number() {
    let (_fabric, mut a, mut b) = ends();
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp.send_depth(4));
    let (list, mut rng) = ([a.transfer(&b, 0, 8); 2], fastrand::Rng::with_seed(1));
    let (mut notices, mut completions) = (0, 0);
    for _ in 0..300 {
        let mut lane = qp.lane(&list[..rng.usize(..=2)], (), 1);
        match rng.u8(..5) {
            0 | 1 => _ = lane.put(),
            2 => {
                notices +=
                    usize::from(lane.notify(rng.bool()).is_ok() && receives.post((), 0).is_ok())
            }
            3 => _ = lane.check(),
            _ => completions += a.cookies().len(),
        }
    }
    while !qp.drain() {
        completions += a.cookies().len();
    }
    assert_eq!((completions, b.cookies().len()), (notices, notices));
}

/// Stands for the next of its values each time that it is asked.
struct Shifting<T>(Vec<T>, Cell<usize>);

impl<T> AsRef<T> for Shifting<T> {
    fn as_ref(&self) -> &T {
        &self.0[self.1.replace(self.1.get() + 1) % self.0.len()]
    }
}

#[test]
fn a_handle_that_changes_cannot_join_two_devices() {
    let (_fabric, mut a, b) = ends();
    let shifting = |first: &Cq, second: &Cq| -> Shifting<CqHandle> {
        Shifting(vec![first.handle(), second.handle()], Cell::new(0))
    };
    assert_refused(QpBuilder::rc(&a.pd, &shifting(&b.cq, &a.cq)).create(), "different devices");
    assert_refused(a.rc().recv_cq(&shifting(&b.cq, &a.cq)).create(), "different devices");
    assert_refused(
        SrqBuilder::new(&a.pd, &shifting(&b.cq, &a.cq), 1).create(),
        "different devices",
    );
    let inboxes = [inbox(&b), inbox(&a)];
    let handles =
        Shifting(inboxes.iter().map(|inbox| inbox.handle().clone()).collect(), Cell::new(0));
    assert_refused(a.rc().create_on(&handles), "different devices");

    let qp = QpBuilder::rc(&a.pd, &shifting(&a.cq, &b.cq)).create_send_only().unwrap();
    let (mut qp, _peer) = connect(qp, b.rc().create_send_only().unwrap());
    qp.put([], 1).unwrap();
    assert_eq!(a.cookies(), [1]);
}

#[test]
fn a_plan_reaches_no_memory_that_has_gone_or_is_another_devices() {
    let (_fabric, mut a, b) = ends();
    b.memory.write(0, &[1; 4096]).unwrap();
    for foreign in [false, true] {
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.replay());
        qp.post(Request::read(a.slice(0, 4096), b.memory.remote()).signalled()).unwrap();
        qp.fail().unwrap();
        assert_eq!(a.errors().len(), 1);
        let new = Region::new(if foreign { &b.pd } else { &a.pd }, 4096, Access::REMOTE).unwrap();
        let mut keys = KeyMap::new();
        keys.local(a.memory.local(), &new).remote(b.memory.remote(), b.memory.remote());
        let receipt = Receipt(qp.query().unwrap().next_send_psn);
        let mut plan = qp.take_outstanding().unwrap().plan(receipt, &keys).unwrap();
        let kept = foreign.then_some(new);
        let heir = Region::new(&a.pd, 4096, Access::REMOTE).unwrap();

        let (mut spare, _peer, _receives) = link(&a, &b, |qp| qp);
        plan.reissue(&mut spare).unwrap();
        assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::LOCAL_PROT_ERR));
        for region in kept.iter().chain([&heir, &a.memory]) {
            assert_eq!(region.to_vec(0, 4096).unwrap(), [0; 4096]);
        }
    }
}
