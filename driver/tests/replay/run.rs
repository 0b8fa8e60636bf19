//! Running a workload to its end, over as many connections as it takes.

use std::collections::HashMap;
use std::sync::LazyLock;

use fastrand::Rng;
use mlx5::replay::{Fate, Plan};
use mlx5::sim::{Fabric, LinkFault};
use mlx5::{CompletionKind, PostError};

use crate::hosts::{BOUNCE_BUFFERS, Card, Connection, Rail, Settings};
use crate::rig::pattern;
use crate::workload::{Kind, MAX_LEN, MEMORY, Op};

/// What both hosts' memory holds at first. The atomics' words are 0.
static CONTENTS: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    [pattern(1, MEMORY as usize), [vec![0; 24], pattern(2, MEMORY as usize - 24)].concat()]
});

/// A failure that is no packet's.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Blow {
    FailSender,
    FailReceiver,
    PortDown,
}

/// One connection, and what happens to it.
#[derive(Debug, Clone)]
pub(crate) struct Leg {
    pub(crate) settings: Settings,
    pub(crate) faults: Vec<LinkFault>,
    /// Falls after the fabric has been given that many turns.
    pub(crate) blow: Option<(u32, Blow)>,
}

#[derive(Debug, Clone)]
pub(crate) struct Script {
    pub(crate) seed: u64,
    /// Whether the workload relies on the first connection's order. Others then need fences, which
    /// for what is reissued are the driver's to add.
    pub(crate) in_order: bool,
    /// Whether the memory has relaxed ordering, on each rail.
    pub(crate) relaxed: [bool; 2],
    /// They take the rails in turn. The last must not fail.
    pub(crate) legs: Vec<Leg>,
}

/// How often each thing that the sweeps are meant to cover has happened.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) failovers: usize,
    pub(crate) delivered: usize,
    pub(crate) lost_reads: usize,
    pub(crate) lost_atomics: usize,
    pub(crate) reissued: usize,
    pub(crate) interrupted_reissues: usize,
    pub(crate) across_ring_end: usize,
    pub(crate) across_psn_wrap: usize,
}

pub(crate) struct Outcome {
    near: Vec<u8>,
    far: Vec<u8>,
    /// Each with the number of its operation, in the order of arrival.
    messages: Vec<(u64, Vec<u8>)>,
    unknowable: Vec<u64>,
    /// Those that crossed the first rail.
    pub(crate) packets: u64,
}

impl Outcome {
    /// Holds it against a run without faults.
    pub(crate) fn assert_as(mut self, clean: &Self, ops: &[Op]) {
        for span in self.unknowable.iter().flat_map(|&cookie| &ops[cookie as usize].spans) {
            let result = span.local as usize..(span.local + span.len) as usize;
            self.near[result.clone()].copy_from_slice(&clean.near[result]);
        }
        for (name, got, want) in
            [("sender", &self.near, &clean.near), ("receiver", &self.far, &clean.far)]
        {
            let first = || got.iter().zip(want).position(|(got, want)| got != want);
            assert!(got == want, "the {name}'s memory differs at {:?}", first());
        }
        assert!(self.messages == clean.messages, "the messages differ");
    }
}

struct Run<'a> {
    ops: &'a [Op],
    script: &'a Script,
    fabric: &'a Fabric,
    rails: &'a [Rail; 2],
    tally: &'a mut Tally,
    rng: Rng,
    connection: Connection<'a>,
    /// They stay, so that their numbers and late packets go to no later connection.
    failed: Vec<Connection<'a>>,
    turns: u32,
    has_failed: bool,
    plan: Option<Plan>,
    /// The bounce buffers, by the cookie that is to free each.
    lent: HashMap<u64, u64>,
    completed: Vec<u64>,
    unknowable: Vec<u64>,
    messages: Vec<(u64, Vec<u8>)>,
}

/// Runs `ops`, and checks that each message and each cookie comes exactly once and in order.
pub(crate) fn run(ops: &[Op], script: &Script, tally: &mut Tally) -> Outcome {
    let fabric = Fabric::stepped(script.seed);
    let rail = |first: Option<&Rail>, relaxed| Rail {
        near: Card::new(&fabric, first.map(|rail| &rail.near), relaxed),
        far: Card::new(&fabric, first.map(|rail| &rail.far), relaxed),
    };
    let first = rail(None, script.relaxed[0]);
    let second = rail(Some(&first), script.relaxed[1]);
    let rails = [first, second];
    for card in rails.iter().flat_map(|rail| [&rail.near, &rail.far]) {
        card.watch.0.set_scrambled_messages(script.seed % 4 == 3);
    }
    let memories = [&rails[0].near.memory, &rails[0].far.memory];
    memories.iter().zip(&*CONTENTS).for_each(|(memory, bytes)| memory.write(0, bytes).unwrap());

    let mut run = Run {
        ops,
        script,
        fabric: &fabric,
        rails: &rails,
        tally,
        rng: Rng::with_seed(script.seed),
        connection: start(&rails[0], &script.legs[0]),
        failed: Vec::new(),
        turns: 0,
        has_failed: false,
        plan: None,
        lent: HashMap::new(),
        completed: Vec::new(),
        unknowable: Vec::new(),
        messages: Vec::new(),
    };
    run.finish();

    let numbers =
        |is: fn(&Op) -> bool| (0..).zip(ops).filter(move |(_, op)| is(op)).map(|(n, _)| n);
    let Run { completed, messages, unknowable, .. } = run;
    assert!(completed.is_sorted_by(|a, b| a < b), "cookies repeat or pass: {completed:?}");
    assert!(numbers(|op| op.signalled).all(|n| completed.contains(&n)), "some lack: {completed:?}");
    let arrived: Vec<_> = messages.iter().map(|message| message.0).collect();
    assert_eq!(arrived, numbers(Op::is_message).collect::<Vec<_>>());
    let [near, far] = memories.map(|memory| memory.to_vec(0, MEMORY as usize).unwrap());
    Outcome { near, far, messages, unknowable, packets: rails[0].near.watch.0.traffic().packets }
}

fn start<'a>(rail: &'a Rail, leg: &Leg) -> Connection<'a> {
    let link = &rail.near.watch.0;
    link.clear_link_faults();
    link.set_port_up(true);
    leg.faults.iter().for_each(|&fault| link.add_link_fault(fault));
    Connection::new(rail, leg.settings)
}

impl Run<'_> {
    fn finish(&mut self) {
        for (cookie, op) in (0..).zip(self.ops) {
            self.persist(Self::reissue);
            if op.fenced {
                self.connection.qp.fence();
            }
            let is_free = |buffer: &u64| !self.lent.values().any(|lent| lent == buffer);
            let bounce = (0..BOUNCE_BUFFERS).find(is_free).unwrap();
            self.persist(|run| run.reissue() && run.post(op, cookie, bounce));
            if op.signalled {
                self.lent.insert(cookie, bounce);
            }
            if self.rng.u8(..6) == 0 {
                self.turn();
            }
        }
        self.persist(|run| run.reissue() && run.connection.qp.drain() && !run.has_failed);
        self.receive();
    }

    /// Moves the fabric, and fails over, until `attempt` succeeds.
    fn persist(&mut self, mut attempt: impl FnMut(&mut Self) -> bool) {
        while !attempt(self) {
            // A program may well post to a failed queue before it attends to the failure.
            if self.has_failed {
                self.fail_over();
            } else {
                self.turn();
            }
        }
    }

    fn post(&mut self, op: &Op, cookie: u64, bounce: u64) -> bool {
        if self.script.in_order && !self.failed.is_empty() {
            self.connection.qp.fence();
        }
        accepted(self.connection.post(op, cookie, bounce))
    }

    /// Whether nothing is left to reissue.
    fn reissue(&mut self) -> bool {
        self.plan.take_if(|plan| accepted(plan.reissue(&mut self.connection.qp)));
        self.plan.is_none()
    }

    fn turn(&mut self) {
        let Connection { rail, qp, peer, .. } = &self.connection;
        match self.script.legs[self.failed.len()].blow.filter(|blow| blow.0 == self.turns) {
            Some((_, Blow::FailSender)) => qp.fail().unwrap(),
            Some((_, Blow::FailReceiver)) => peer.fail().unwrap(),
            Some((_, Blow::PortDown)) => rail.near.watch.0.set_port_up(false),
            None => {}
        }
        self.turns += 1;
        assert!(self.turns < 10_000, "the connection has stalled");
        if !self.fabric.step() {
            self.fabric.skip_to_timer();
        }
        self.receive();
        for outcome in self.connection.cq.poll().collect::<Vec<_>>() {
            match outcome {
                Ok(done) => {
                    assert!(self.ops[done.cookie() as usize].signalled);
                    self.complete(done.cookie());
                }
                Err(error) => {
                    assert!(error.cookie().is_none() && !self.has_failed, "{error}");
                    self.has_failed = true;
                }
            }
        }
    }

    fn complete(&mut self, cookie: u64) {
        self.completed.push(cookie);
        if let Some(buffer) = self.lent.remove(&cookie) {
            self.rails[0].near.buffers.write(buffer * MAX_LEN, &[0xbb; MAX_LEN as usize]).unwrap();
        }
    }

    fn receive(&mut self) {
        let far = &self.connection.rail.far;
        for done in self.connection.peer_cq.poll().flatten().collect::<Vec<_>>() {
            let len = if done.kind() == CompletionKind::Receive { done.byte_len() } else { 0 };
            let bytes = far.buffers.to_vec(done.cookie() * MAX_LEN, len as usize).unwrap();
            let number = done
                .immediate()
                .map_or_else(|| u64::from_le_bytes(bytes[..].try_into().unwrap()), u64::from);
            let op = &self.ops[number as usize];
            assert_eq!(done.is_solicited(), matches!(op.kind, Kind::Send(_)));
            for span in op.spans.iter().filter(|_| matches!(op.kind, Kind::PutNotify)) {
                let sent = &CONTENTS[0][span.local as usize..][..span.len as usize];
                let placed = far.memory.to_vec(span.remote, sent.len()).unwrap();
                assert!(placed == sent, "notice {number} came before its writes");
            }
            self.messages.push((number, bytes));
            self.connection.offer(done.cookie());
        }
    }

    fn fail_over(&mut self) {
        // The peer answers when it does, and late packets reach it until then.
        (0..self.rng.u8(..3)).for_each(|_| self.turn());
        let receipt = self.connection.peer.receipt().unwrap();
        self.receive();
        while !self.connection.qp.drain() {
            self.turn();
        }
        let leg = self.failed.len();
        let next = start(&self.rails[(leg + 1) % 2], &self.script.legs[leg + 1]);
        let keys = self.connection.rail.keys_to(next.rail);
        let mut old = std::mem::replace(&mut self.connection, next);
        let outstanding = old.qp.take_outstanding().unwrap();
        let mut plan = outstanding.plan(receipt, &keys).unwrap();
        if let Some(interrupted) = self.plan.take() {
            plan.append(interrupted, &keys);
            self.tally.interrupted_reissues += 1;
        }

        for (request, fate) in plan.settled() {
            let op = &self.ops[request.cookie() as usize];
            assert_eq!(request.is_signalled(), op.signalled);
            *match (fate, op.kind) {
                (Fate::Delivered, _) if !op.fetches() || op.spans.is_empty() => {
                    &mut self.tally.delivered
                }
                (Fate::Unknowable, Kind::Read | Kind::Get) => &mut self.tally.lost_reads,
                (Fate::Unknowable, Kind::Atomic(_)) => &mut self.tally.lost_atomics,
                _ => panic!("{op:?} is {fate:?}"),
            } += 1;
            self.unknowable.extend((fate == Fate::Unknowable).then_some(request.cookie()));
            self.complete(request.cookie());
        }
        let blocks = old.qp.memory().blocks as u16;
        let mut wqes = outstanding.requests().iter().flat_map(|request| request.wqes());
        let straddles = wqes.any(|wqe| wqe.control().wqe_index() % blocks + wqe.blocks() > blocks);
        let wrapped = old.qp.query().unwrap().next_send_psn < receipt.0;
        self.tally.failovers += 1;
        self.tally.reissued += plan.pending().len();
        self.tally.across_ring_end += usize::from(straddles);
        self.tally.across_psn_wrap += usize::from(wrapped);

        self.failed.push(old);
        (self.plan, self.has_failed, self.turns) = (Some(plan), false, 0);
    }
}

fn accepted(outcome: Result<(), PostError>) -> bool {
    assert!(matches!(outcome, Ok(()) | Err(PostError::Full | PostError::Failed)), "{outcome:?}");
    outcome.is_ok()
}
