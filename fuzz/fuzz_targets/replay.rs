//! Any requests, on a link that is cut at any packet, are finished on a spare connection.
//!
//! If the ring or the receipt is damaged as well, the failover may be refused but must not panic.

#![no_main]

use mlx5::replay::{Fate, KeyMap, Receipt, Replay};
use mlx5::sim::{Fabric, Function, LinkFault, Profile};
use mlx5::{Access, Cq, Device, Inline, Mtu, Pd, PostError, Qp, QpBuilder, Rc, Region, Request};

const MEMORY: usize = 2048;
const MOST_REQUESTS: usize = 24;

#[derive(Clone, Copy, Debug, arbitrary::Arbitrary)]
enum Action {
    Write { from: u8, to: u8, len: u16 },
    WriteInline { byte: u8, to: u8, len: u8 },
    Read { len: u16 },
    FetchAdd { word: u8, add: u8 },
    Fence,
    KeepAlive,
}

#[derive(Debug, arbitrary::Arbitrary)]
struct Input {
    /// Requests that come first, to move the ring on.
    warm_up: u8,
    cut_after: u8,
    only_responses: bool,
    wrong_receipt: Option<u32>,
    ring_damage: Option<(u16, u8)>,
    actions: Vec<Action>,
}

struct Rig {
    function: Function,
    pd: Pd,
}

thread_local! {
    static RIG: Rig = {
        let function = Fabric::stepped(1).add(Profile::cx8());
        Rig { pd: Pd::new(&Device::on_sim(&function).unwrap()).unwrap(), function }
    };
}

impl Rig {
    fn connect(&self, cq: &Cq) -> mlx5::Result<[Qp<Rc, Replay>; 2]> {
        let builder = QpBuilder::rc(&self.pd, cq).replay().mtu(Mtu::Bytes256).retries(0);
        let builder = builder.send_depth(32).max_inline(255);
        let (a, b) = (builder.create_send_only()?, builder.create_send_only()?);
        let (to_a, to_b) = (a.endpoint(), b.endpoint());
        Ok([a.connect(&to_b)?, b.connect(&to_a)?])
    }

    /// Runs the fabric, and adds the cookies that complete to `done`.
    fn settle(&self, cq: &mut Cq, done: &mut Vec<u64>) {
        self.function.fabric().run_until_idle();
        done.extend(cq.poll().flatten().map(|completion| completion.cookie()));
    }
}

/// The two ends' memory, and what the far end should come to hold.
struct Memory {
    source: Region,
    results: Region,
    target: Region,
    expected: Vec<u8>,
}

impl Memory {
    /// Returns whether the action is a request.
    fn post(&mut self, qp: &mut Qp<Rc, Replay>, action: Action, cookie: u64) -> mlx5::Result<bool> {
        let remote = |at: usize, len: usize| self.target.remote().slice(at as u64, len as u64);
        match action {
            Action::Write { from, to, len } => {
                let (to, len) = (usize::from(to), usize::from(len) % 1024);
                let local = self.source.slice(from.into(), len as u64)?;
                qp.post(Request::write(local, remote(to, len)?).cookie(cookie).signalled())?;
                self.source.read(from.into(), &mut self.expected[to..][..len])?;
            }
            Action::WriteInline { byte, to, len } => {
                let (to, bytes) = (usize::from(to), vec![byte; len.into()]);
                let request = Request::write(Inline(&bytes), remote(to, bytes.len())?);
                qp.post(request.cookie(cookie).signalled())?;
                self.expected[to..][..bytes.len()].copy_from_slice(&bytes);
            }
            Action::Read { len } => {
                let len = usize::from(len) % 1024;
                let request = Request::read(self.results.slice(0, len as u64)?, remote(0, len)?);
                qp.post(request.cookie(cookie).signalled())?;
            }
            // Past the writes, so that the sums do not depend on the order.
            Action::FetchAdd { word, add } => {
                let at = MEMORY - 8 * (1 + usize::from(word % 4));
                let request =
                    Request::fetch_add(self.results.slice(0, 8)?, remote(at, 8)?, add.into());
                qp.post(request.cookie(cookie).signalled())?;
                let word = self.expected[at..].first_chunk_mut().unwrap();
                *word = (u64::from_ne_bytes(*word) + u64::from(add)).to_ne_bytes();
            }
            Action::Fence => qp.fence(),
            Action::KeepAlive => qp.keep_alive()?,
        }
        Ok(!matches!(action, Action::Fence | Action::KeepAlive))
    }
}

fn run(rig: &Rig, input: &Input) -> mlx5::Result<()> {
    let mut cq = Cq::new(rig.pd.device(), 256)?;
    let ([mut qp, peer], [mut spare, _spare_peer]) = (rig.connect(&cq)?, rig.connect(&cq)?);
    let rights = Access::all().difference(Access::RELAXED_ORDERING);
    let [source, results, target] = [(); 3].map(|()| Region::new(&rig.pd, MEMORY, rights).unwrap());
    source.write(0, &Vec::from_iter((0..MEMORY).map(|at| (at % 251) as u8)))?;
    let mut memory = Memory { source, results, target, expected: vec![0; MEMORY] };

    for _ in 0..input.warm_up / 16 {
        for _ in 0..16 {
            memory.post(&mut qp, Action::Read { len: 0 }, 0)?;
        }
        rig.settle(&mut cq, &mut Vec::new());
    }
    let cut = LinkFault::drop().after(input.cut_after.into()).repeated();
    rig.function.add_link_fault(if input.only_responses { cut.only_responses() } else { cut });
    let (mut posted, mut done) = (Vec::new(), Vec::new());
    for (cookie, &action) in (1..).zip(input.actions.iter().take(MOST_REQUESTS)) {
        posted.extend(memory.post(&mut qp, action, cookie)?.then_some(cookie));
    }
    rig.settle(&mut cq, &mut done);
    qp.fail()?;
    let receipt = peer.receipt()?;
    rig.function.clear_link_faults();
    rig.settle(&mut cq, &mut done);
    assert!(qp.drain());

    if let Some((at, byte)) = input.ring_damage {
        let ring = qp.memory();
        // SAFETY: within the ring of a queue that the device is done with.
        unsafe { ring.ring.add(usize::from(at) % (64 * ring.blocks as usize)).write(byte) };
    }
    let is_honest = input.ring_damage.is_none() && input.wrong_receipt.is_none();
    let receipt = input.wrong_receipt.map_or(receipt, |off| Receipt(receipt.0.wrapping_add(off)));
    let Memory { source, results, target, expected } = &memory;
    let mut keys = KeyMap::new();
    keys.local(source.local(), source).local(results.local(), results);
    keys.remote(target.remote(), target.remote());
    let mut plan = match qp.take_outstanding().and_then(|left| left.plan(receipt, &keys)) {
        Err(_) if !is_honest => return Ok(()),
        plan => plan?,
    };
    for (request, fate) in plan.settled() {
        assert!(!is_honest || matches!(fate, Fate::Delivered | Fate::Unknowable), "{fate:?}");
        done.push(request.cookie());
    }
    let reissued: Result<(), PostError> = plan.reissue(&mut spare);
    rig.settle(&mut cq, &mut done);
    let violations = rig.function.take_violations();
    if is_honest {
        done.sort_unstable();
        assert_eq!((reissued, done), (Ok(()), posted));
        assert!(target.to_vec(0, MEMORY)? == *expected);
        assert!(violations.is_empty(), "{violations:?}");
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: Input| RIG.with(|rig| run(rig, &input)).unwrap());
