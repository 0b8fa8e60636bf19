//! The driver polls a CQ into which a faulty device writes anything.
//!
//! The model writes true CQEs for real traffic. Before the driver sees them, the input changes
//! their fields, or repeats old ones.

#![no_main]

use std::collections::HashSet;
use std::time::Duration;

use arbitrary::Arbitrary;
use mlx5::prm::{CqDoorbellRecord, Cqe64};
use mlx5::raw::CqMemory;
use mlx5::replay::Tracking;
use mlx5::{
    Bytes, Completion, CompletionError, Cq, CqBuilder, EntrySize, Inbox, Message, PlacementPolicy,
    PostError, Qp, QpBuilder, Rc, RecvQueue, RemoteSlice, Request, Srq, SrqBuilder, Strides,
    Striding, Topology,
};
use mlx5_fuzz::{Changes, Length, Steps, pick};
use mlx5_testkit::rig::{End, connect, ends};

const DEPTH: u32 = 8;
const LONGEST: u32 = 1500;
const INBOX_COOKIE: u64 = u64::MAX;
const STRIDING: Striding = Striding::new(Bytes::new(256), Strides::new(8));
const TOPOLOGIES: [Topology; 5] = [
    Topology::List,
    Topology::Cyclic,
    Topology::EmulatedCyclic,
    Topology::MessageBased(STRIDING),
    Topology::PerPacket(STRIDING),
];

#[derive(Debug, Arbitrary)]
struct Input {
    is_wide: bool,
    is_compressed: bool,
    is_unordered: bool,
    is_inbox: bool,
    replays: bool,
    topology: u8,
    steps: Steps<Step>,
}

#[derive(Debug, Arbitrary)]
enum Step {
    /// From the QP that has a receive queue of its own, or from the one on the shared queue.
    Post {
        from_shared: bool,
        operation: Operation,
        len: Length,
        signalled: bool,
        times: u8,
    },
    Receive {
        count: u8,
    },
    /// Changes the entry that lies `ahead` of the next to be polled.
    Damage {
        ahead: u8,
        changes: Changes,
    },
    /// Writes an old entry there, as if it were new.
    Repeat {
        ahead: u8,
        back: u8,
        changes: Changes,
    },
    Poll {
        most: u8,
    },
    PollAll,
    GiveBack {
        which: u8,
        releases: bool,
    },
    Control(Control),
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Operation {
    Send,
    ShortSend,
    WriteImmediate,
    Read,
    FetchAdd,
    List,
    Refused,
}

#[derive(Debug, Arbitrary)]
enum Control {
    Drain,
    KeepAlive,
    Fail,
    Replace,
    Wait,
}

enum Shared {
    Inbox(Inbox),
    Srq(Srq),
}

thread_local! {
    static END: End = ends().1;
}

struct Run<'a, R> {
    end: &'a End,
    cq: Cq,
    shared: Shared,
    builder: QpBuilder<Rc, R>,
    qps: [Qp<Rc, R>; 2],
    receives: RecvQueue,
    cookie: u64,
    pending: HashSet<u64>,
    held: Vec<Message>,
    is_damaged: bool,
}

fn pair<R: Tracking>(
    builder: &QpBuilder<Rc, R>,
    shared: &Shared,
) -> mlx5::Result<([Qp<Rc, R>; 2], RecvQueue)> {
    let (own, receives) = builder.create()?;
    let other = match shared {
        Shared::Inbox(inbox) => builder.create_on(inbox)?,
        Shared::Srq(srq) => builder.create_on(srq)?,
    };
    Ok((connect(own, other).into(), receives))
}

/// Changes the CQE that lies `ahead` of the consumer index, given its lap. Returns the old one.
fn rewrite(memory: CqMemory, ahead: i32, change: impl FnOnce(Cqe64, u32) -> Cqe64) -> Cqe64 {
    // SAFETY: the CQ is alive, and neither the stepped model nor a poll runs meanwhile.
    let record = unsafe { memory.record.cast::<CqDoorbellRecord>().read() };
    let index = record.consumer().consumer_index().value().wrapping_add_signed(ahead);
    let end = (index % memory.entries + 1) as usize * memory.entry_bytes;
    // SAFETY: as above; the CQE is the end of an entry of the ring.
    unsafe {
        let cqe = memory.ring.add(end - Cqe64::BYTES).cast::<Cqe64>();
        cqe.replace(change(cqe.read(), index / memory.entries))
    }
}

impl<R: Tracking> Run<'_, R> {
    fn post(&mut self, side: usize, operation: Operation, len: u64, signalled: bool) {
        let (end, qp) = (self.end, &mut self.qps[side]);
        self.cookie += 1;
        macro_rules! post {
            ($request:expr) => {
                qp.post($request.cookie(self.cookie).signalled_if(signalled))
            };
        }
        let outcome = match operation {
            Operation::Send => post!(Request::send(end.slice(0, len))),
            Operation::ShortSend => post!(Request::send(end.slice(0, len % 70)).immediate(1)),
            Operation::WriteImmediate => {
                post!(Request::write(end.slice(0, len), end.remote(0, len)).immediate(1))
            }
            Operation::Read => {
                post!(Request::read(end.slice(0, len % 70), end.remote(0, len % 70)))
            }
            Operation::FetchAdd => post!(Request::fetch_add(end.slice(0, 8), end.remote(8, 8), 1)),
            Operation::List => {
                qp.put(vec![end.transfer(end, 0, len); len as usize % 4], self.cookie)
            }
            Operation::Refused => post!(Request::write(end.slice(0, 8), RemoteSlice::new(0, 8, 0))),
        };
        assert!(matches!(outcome, Ok(()) | Err(PostError::Full | PostError::Failed)));
        self.pending.extend(outcome.map(|()| self.cookie));
    }

    fn receive(&mut self) {
        let (buffer, cookie) = (self.end.slice(0, LONGEST.into()), self.cookie + 1);
        self.cookie += 2;
        self.pending.extend(self.receives.post(buffer, cookie).map(|()| cookie));
        if let Shared::Srq(srq) = &mut self.shared {
            self.pending.extend(srq.post(buffer, cookie + 1).map(|()| cookie + 1));
            assert!(srq.outstanding() <= DEPTH);
        }
    }

    fn take(&mut self, outcome: Result<Completion, CompletionError>) {
        let cookie = match outcome {
            Ok(completion) => {
                assert!(completion.reply().is_none_or(|reply| reply.len() <= 64));
                // Whatever the CQE holds, these can be asked of it.
                std::hint::black_box((
                    completion.kind(),
                    completion.byte_len(),
                    completion.immediate(),
                    completion.invalidated_key(),
                ));
                std::hint::black_box((
                    completion.sender(),
                    completion.queue(),
                    completion.is_solicited(),
                ));
                let cookie = completion.cookie();
                self.held.extend(completion.into_message());
                Some(cookie)
            }
            Err(error) => {
                assert!(!format!("{error:#}").is_empty());
                assert!(self.is_damaged || error.syndrome().is_some(), "{error}");
                error.cookie()
            }
        };
        let is_due =
            cookie.is_none_or(|cookie| cookie == INBOX_COOKIE || self.pending.remove(&cookie));
        assert!(is_due, "{cookie:?} completed twice, or was never posted");
    }

    fn poll(&mut self, most: usize) {
        let outcomes: Vec<_> = self.cq.poll().take(most).collect();
        outcomes.into_iter().for_each(|outcome| self.take(outcome));
    }

    fn act(&mut self, step: &Step) {
        let (fabric, memory) = (self.end.watch.0.fabric(), self.cq.memory());
        match step {
            Step::Post { from_shared, operation, len, signalled, times } => {
                let len = len.get() % (LONGEST + 50);
                (0..=times % 6).for_each(|_| {
                    self.post((*from_shared).into(), *operation, len.into(), *signalled)
                });
                fabric.run_until_idle();
            }
            Step::Receive { count } => (0..=count % 8).for_each(|_| self.receive()),
            Step::Damage { ahead, changes } => {
                self.is_damaged = true;
                rewrite(memory, (ahead % 4).into(), |cqe, _| changes.apply(cqe, &[0, 1, 2, 3]));
            }
            Step::Repeat { ahead, back, changes } => {
                self.is_damaged = true;
                let old = rewrite(memory, 3 - i32::from(back % 12), |cqe, _| cqe);
                rewrite(memory, (ahead % 4).into(), |_, lap| {
                    changes
                        .apply(old, &[0, 1, 2, 3])
                        .with_owner(lap % 2 == 1)
                        .with_validity_iteration_count(lap as u8)
                });
            }
            Step::Poll { most } => self.poll((most % 4).into()),
            Step::PollAll => self.poll(usize::MAX),
            Step::GiveBack { which, releases } => {
                if let (Shared::Inbox(inbox), Some(at)) =
                    (&mut self.shared, usize::from(*which).checked_rem(self.held.len()))
                {
                    let message = self.held.remove(at);
                    assert!(inbox.bytes(&message).to_vec().len() <= 2048);
                    if *releases {
                        inbox.release(message);
                    }
                }
            }
            Step::Control(Control::Drain) => self.qps.iter_mut().for_each(|qp| _ = qp.drain()),
            Step::Control(Control::KeepAlive) => _ = self.qps[0].keep_alive(),
            Step::Control(Control::Fail) => self.qps.iter().for_each(|qp| qp.fail().unwrap()),
            // The CQ may have no room for the new ones yet, or have overrun.
            Step::Control(Control::Replace) => {
                _ = pair(&self.builder, &self.shared).map(|new| (self.qps, self.receives) = new)
            }
            Step::Control(Control::Wait) => fabric.advance(Duration::from_millis(30)),
        }
    }
}

fn run<R: Tracking>(
    end: &End,
    input: &Input,
    tracked: fn(QpBuilder) -> QpBuilder<Rc, R>,
) -> mlx5::Result<()> {
    let size = if input.is_wide { EntrySize::Bytes128 } else { EntrySize::Bytes64 };
    let cq = CqBuilder::new(end.pd.device(), 127)
        .entry_size(size)
        .compressed(input.is_compressed)
        .create()?;
    // The list serves where the other options rule the first choice out.
    let mut shared = SrqBuilder::new(&end.pd, &cq, 4)
        .cookie(INBOX_COOKIE)
        .prefer(&[*pick(&TOPOLOGIES, input.topology).unwrap(), Topology::List]);
    let mut builder = QpBuilder::rc(&end.pd, &cq).send_depth(DEPTH).recv_depth(DEPTH).psn(0);
    builder = builder
        .mtu(mlx5::Mtu::Bytes512)
        .rnr_delay(Duration::from_millis(10))
        .replies_in_completions(true);
    if input.is_unordered {
        (shared, builder) =
            (shared.placement(PlacementPolicy::new()), builder.placement(PlacementPolicy::new()));
    }
    let shared = match input.is_inbox {
        true => Shared::Inbox(shared.create_inbox(Bytes::new(LONGEST))?),
        false => Shared::Srq(shared.create()?),
    };
    let builder = tracked(builder);
    let (qps, receives) = pair(&builder, &shared)?;
    let (cookie, pending, held, is_damaged) = Default::default();
    let mut run =
        Run { end, cq, shared, builder, qps, receives, cookie, pending, held, is_damaged };
    (0..4).for_each(|_| run.receive());
    input.steps.0.iter().for_each(|step| run.act(step));
    run.poll(usize::MAX);
    drop(run);
    // A driver that was lied to may break the model's rules.
    end.watch.0.take_violations();
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: Input| END.with(|end| match input.replays {
    true => run(end, &input, QpBuilder::replay).unwrap(),
    false => run(end, &input, |builder| builder).unwrap(),
}));
