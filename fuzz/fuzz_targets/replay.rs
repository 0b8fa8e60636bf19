//! Any requests, on a link that is cut at any packet, are finished on a spare connection, which may
//! be cut in its turn.
//!
//! If the ring or the receipt is damaged as well, the failover may be refused but must not panic.

#![no_main]

use std::collections::BTreeSet;

use arbitrary::Arbitrary;
use mlx5::prm::wqe::Operation;
use mlx5::replay::{Fate, KeyMap, Plan, Receipt, Replay};
use mlx5::sim::LinkFault;
use mlx5::{
    Access, CompletionKind, Cq, IndirectRegion, Inline, LocalSlice, Masked, Mtu, PlacementPolicy,
    PostError, Qp, QpBuilder, Rc, RecvQueue, Region, RemoteSlice, Request, Transfer,
};
use mlx5_fuzz::{Length, Steps, pick};
use mlx5_testkit::rig::{End, connect, ends, pattern};

/// The bytes of the target that writes reach. The atomics' words follow, and then bytes that
/// nobody checks.
const WRITTEN: u64 = 1024;
const CHECKED: u64 = WRITTEN + 32;
const MOST_REQUESTS: usize = 32;
const LONGEST_LIST: u8 = 3;

#[derive(Debug, Arbitrary)]
struct Input {
    first: Leg,
    /// The second connection is cut too, and a third takes over.
    second: Option<Leg>,
    last: Leg,
    lie: Option<Option<Lie>>,
    /// Each with whether it is signalled.
    requests: Steps<(Action, bool)>,
}

/// One connection.
#[derive(Debug, Clone, Copy, Arbitrary)]
struct Leg {
    depth: u8,
    /// How far before its wrap the PSN starts.
    psn: u8,
    /// Requests that come first, to move the ring on.
    warm_up: u8,
    cut_after: u8,
    only_responses: bool,
    is_unordered: bool,
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Lie {
    Receipt(i8),
    Ring { at: u16, byte: u8 },
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Action {
    Write {
        to: u8,
        len: Length,
        inline: u8,
        immediate: bool,
    },
    Send {
        len: Length,
        inline: u8,
    },
    Read {
        len: Length,
    },
    Put {
        count: u8,
        len: u8,
    },
    Get {
        count: u8,
        len: u8,
    },
    Atomic {
        atomic: Atomic,
        word: u8,
    },
    /// From memory that the next connection lacks, or to memory with relaxed ordering.
    Stray {
        is_unmapped: bool,
    },
    Map,
    Fence,
    KeepAlive,
}

/// Each but a swap adds 1.
#[derive(Debug, Clone, Copy, Arbitrary)]
enum Atomic {
    Add,
    MaskedAdd32,
    MaskedAdd64,
    Swap,
    MaskedSwap32,
    MaskedSwap64,
}

/// What lasts from input to input. The end's memory is the source, and takes results.
struct Rig {
    end: End,
    source: Vec<u8>,
    target: Region,
    unmapped: Region,
    relaxed: Region,
}

thread_local! {
    static RIG: Rig = {
        let (end, source) = (ends().1, pattern(0, WRITTEN as usize));
        end.memory.write(0, &source).unwrap();
        let [target, unmapped, relaxed] = [Access::REMOTE, Access::empty(), Access::all()].map(|access| Region::new(&end.pd, 4096, access).unwrap());
        Rig { end, source, target, unmapped, relaxed }
    };
}

struct Connection {
    qp: Qp<Rc, Replay>,
    peer: Qp<Rc, Replay>,
    _receives: RecvQueue,
}

struct Run<'a> {
    rig: &'a Rig,
    cq: Cq,
    key: Option<IndirectRegion>,
    /// What the target should come to hold.
    expected: Vec<u8>,
    /// The cookies of the signalled requests, and of the messages.
    signalled: BTreeSet<u64>,
    sent: Vec<u32>,
    done: Vec<u64>,
    received: Vec<u32>,
}

impl Run<'_> {
    fn results(&self, len: u64) -> LocalSlice {
        self.rig.end.slice(WRITTEN, len)
    }

    fn target(&self, offset: u64, len: u64) -> RemoteSlice {
        self.rig.target.remote().slice(offset, len).unwrap()
    }

    fn connect(&mut self, leg: Leg) -> mlx5::Result<Connection> {
        let depth = *pick(&[4, 8, 32], leg.depth).unwrap();
        let mut builder =
            QpBuilder::rc(&self.rig.end.pd, &self.cq).replay().mtu(Mtu::Bytes256).retries(0);
        builder = builder
            .send_depth(depth)
            .recv_depth(MOST_REQUESTS as u32)
            .psn(0xff_ffff - u32::from(leg.psn));
        builder = builder.max_inline(100).max_key_parts(1).masked_atomics(true);
        if leg.is_unordered {
            builder = builder.placement(PlacementPolicy::new());
        }
        let (peer, mut receives) = builder.create()?;
        let (mut qp, peer) = connect(builder.create_send_only()?, peer);
        (0..MOST_REQUESTS).try_for_each(|_| receives.post(self.results(WRITTEN), 0))?;
        for _ in 0..leg.warm_up % 32 {
            while qp.put([], 0).is_err() {
                self.settle();
            }
        }
        self.settle();
        Ok(Connection { qp, peer, _receives: receives })
    }

    fn cut(&self, leg: Leg) {
        let cut = LinkFault::drop().after((leg.cut_after % 64).into()).repeated();
        self.rig.end.watch.0.add_link_fault(if leg.only_responses {
            cut.only_responses()
        } else {
            cut
        });
    }

    /// Runs the fabric, and notes what has completed.
    fn settle(&mut self) {
        self.rig.end.watch.0.fabric().run_until_idle();
        for completion in self.cq.poll().flatten() {
            match completion.kind() {
                CompletionKind::Receive | CompletionKind::ReceiveWrite => {
                    self.received.extend(completion.immediate())
                }
                _ => self.done.push(completion.cookie()),
            }
        }
    }

    fn post(
        &mut self,
        qp: &mut Qp<Rc, Replay>,
        action: Action,
        cookie: u64,
        mut signalled: bool,
    ) -> Result<(), PostError> {
        let Rig { end, source, unmapped, relaxed, .. } = self.rig;
        macro_rules! post {
            ($request:expr) => {
                qp.post($request.cookie(cookie).signalled_if(signalled))?
            };
        }
        let split = |len: Length, inline: u8| {
            let len = u64::from(len.get()) % 768;
            let head = len.min((inline % 64).into());
            (len, Inline(&source[..head as usize]), [end.slice(head, len - head)])
        };
        let list = |count: u8, len: u8, from| {
            let element = |at: u64| Transfer {
                local: end.slice(from + at * 256, len.into()),
                remote: self.target(at * 256, len.into()),
            };
            Vec::from_iter((0..u64::from(count % (LONGEST_LIST + 1))).map(element))
        };
        match action {
            Action::Write { to, len, inline, immediate } => {
                let (len, head, rest) = split(len, inline);
                let write = Request::write((head, &rest), self.target(to.into(), len));
                post!(if immediate { write.immediate(cookie as u32) } else { write });
                self.sent.extend(immediate.then_some(cookie as u32));
                self.expected[to.into()..][..len as usize].copy_from_slice(&source[..len as usize]);
            }
            Action::Send { len, inline } => {
                let (_, head, rest) = split(len, inline);
                post!(Request::send((head, &rest)).immediate(cookie as u32).solicited());
                self.sent.push(cookie as u32);
            }
            Action::Read { len } => {
                let len = u64::from(len.get()) % WRITTEN;
                post!(Request::read(self.results(len), self.target(0, len)));
            }
            Action::Put { count, len } => {
                qp.put(list(count, len, 0), cookie)?;
                for at in (0..usize::from(count % (LONGEST_LIST + 1))).map(|at| at * 256) {
                    self.expected[at..][..len.into()].copy_from_slice(&source[at..][..len.into()]);
                }
                signalled = true;
            }
            Action::Get { count, len } => {
                qp.get(list(count, len, WRITTEN), cookie)?;
                signalled = true;
            }
            Action::Atomic { atomic, word } => {
                let adds =
                    matches!(atomic, Atomic::Add | Atomic::MaskedAdd32 | Atomic::MaskedAdd64);
                let at = if adds { WRITTEN + 8 * u64::from(word % 4) } else { CHECKED };
                let [narrow, wide] = [4, 8].map(|len| (self.results(len), self.target(at, len)));
                let (short, long) =
                    (Masked { value: 1_u32, mask: 3 }, Masked { value: 1_u64, mask: 3 });
                post!(match atomic {
                    Atomic::Add => Request::fetch_add(wide.0, wide.1, 1),
                    Atomic::MaskedAdd32 => Request::masked_fetch_add(narrow.0, narrow.1, 1_u32, 0),
                    Atomic::MaskedAdd64 => Request::masked_fetch_add(wide.0, wide.1, 1_u64, 0),
                    Atomic::Swap => Request::compare_swap(wide.0, wide.1, 0, 1),
                    Atomic::MaskedSwap32 =>
                        Request::masked_compare_swap(narrow.0, narrow.1, short, short),
                    Atomic::MaskedSwap64 =>
                        Request::masked_compare_swap(wide.0, wide.1, long, long),
                });
                // The host is little-endian, and there are too few requests for a carry.
                self.expected.get_mut(at as usize).into_iter().for_each(|low| *low += 1);
            }
            Action::Stray { is_unmapped } => {
                let local = if is_unmapped { unmapped.slice(0, 8)? } else { end.slice(0, 8) };
                post!(Request::write(local, relaxed.remote()));
            }
            Action::Map => {
                let key = self
                    .key
                    .get_or_insert_with(|| IndirectRegion::with_capacity(&end.pd, 1).unwrap());
                post!(key.map(&[end.slice(0, 8)], Access::empty()).unwrap());
            }
            Action::Fence => {
                qp.fence();
                return Ok(());
            }
            Action::KeepAlive => return qp.keep_alive(),
        }
        self.signalled.extend(signalled.then_some(cookie));
        Ok(())
    }

    /// `None` if a lie was noticed.
    fn fail_over(
        &mut self,
        mut old: Connection,
        interrupted: Option<Plan>,
        lie: Option<Lie>,
    ) -> Option<Plan> {
        let Rig { end, target, relaxed, .. } = self.rig;
        self.settle();
        old.qp.fail().unwrap();
        let mut receipt = old.peer.receipt().unwrap();
        end.watch.0.clear_link_faults();
        while !old.qp.drain() {
            self.settle();
        }
        match lie {
            Some(Lie::Receipt(off)) => receipt = Receipt(receipt.0.wrapping_add_signed(off.into())),
            Some(Lie::Ring { at, byte }) => {
                let ring = old.qp.memory();
                // SAFETY: within the ring of a queue that the device is done with.
                unsafe { ring.ring.add(usize::from(at) % (64 * ring.blocks as usize)).write(byte) };
            }
            None => {}
        }
        let mut keys = KeyMap::new();
        keys.local(end.memory.local(), &end.memory)
            .remote(target.remote(), target.remote())
            .remote(relaxed.remote(), relaxed.remote());
        let mut plan = match old.qp.take_outstanding().and_then(|left| left.plan(receipt, &keys)) {
            Err(_) if lie.is_some() => return None,
            plan => plan.unwrap(),
        };
        interrupted.into_iter().for_each(|interrupted| plan.append(interrupted, &keys));
        for (request, fate) in plan.settled() {
            let fetches = request.wqes().any(|wqe| {
                matches!(wqe.operation(), Operation::Read { .. } | Operation::Atomic { .. })
            });
            assert!(
                lie.is_some() || fate != Fate::Unknowable || fetches,
                "{request:?} is {fate:?}"
            );
            self.done.push(request.cookie());
        }
        Some(plan)
    }

    /// Reissues until the plan is done, or the connection has stopped. Says whether it is done.
    fn reissue(&mut self, plan: &mut Plan, qp: &mut Qp<Rc, Replay>) -> bool {
        let mut idle = 0;
        while idle < 2 && plan.reissue(qp) == Err(PostError::Full) {
            let left = plan.pending().len();
            self.settle();
            idle = if plan.reissue(qp).is_err() && plan.pending().len() == left {
                idle + 1
            } else {
                0
            };
        }
        plan.pending().len() == 0
    }
}

fn run(rig: &Rig, input: &Input) -> mlx5::Result<()> {
    let (cq, expected) = (Cq::new(rig.end.pd.device(), 511)?, vec![0; CHECKED as usize]);
    rig.target.write(0, &expected)?;
    let (key, signalled, sent, done, received) = Default::default();
    let mut run = Run { rig, cq, key, expected, signalled, sent, done, received };
    let lie = input.lie.flatten();

    let mut connection = run.connect(input.first)?;
    run.cut(input.first);
    for (cookie, &(action, signalled)) in (1..).zip(input.requests.0.iter().take(MOST_REQUESTS)) {
        // Writes that overlap need a fence between them, unless the connection keeps their order.
        if input.first.is_unordered {
            connection.qp.fence();
        }
        if run.post(&mut connection.qp, action, cookie, signalled).is_err() {
            run.settle();
            _ = run.post(&mut connection.qp, action, cookie, signalled);
        }
    }
    let Some(mut plan) = run.fail_over(connection, None, lie) else { return Ok(()) };
    if let (Some(leg), None) = (input.second, lie) {
        let mut connection = run.connect(leg)?;
        run.cut(leg);
        run.reissue(&mut plan, &mut connection.qp);
        plan = run.fail_over(connection, Some(plan), None).unwrap();
    }
    let mut connection = run.connect(input.last)?;
    let is_reissued = run.reissue(&mut plan, &mut connection.qp);
    run.settle();

    let violations = rig.end.watch.0.take_violations();
    if lie.is_none() {
        assert!(is_reissued && violations.is_empty(), "{violations:?}");
        run.done.retain(|&cookie| cookie != 0);
        let once = BTreeSet::from_iter(run.done.iter().copied());
        assert!(once.len() == run.done.len() && once.is_superset(&run.signalled), "{:?}", run.done);
        assert_eq!(run.received, run.sent);
        assert!(rig.target.to_vec(0, CHECKED as usize)? == run.expected);
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: Input| RIG.with(|rig| run(rig, &input)).unwrap());
