//! Two devices on a fabric that moves only when told to.

use mlx5::prm::WqeCtrlSeg;
use mlx5::prm::wqe::{self, SendWqe};
use mlx5::replay::Tracking;
use mlx5::sim::{Fabric, Function, Profile, Quirk};
use mlx5::{
    Access, Completion, CompletionError, Cq, Device, Pd, Qp, QpBuilder, Rc, RecvQueue, Region,
    Transfer, Unconnected,
};

/// The bytes of an end's memory.
pub const MEMORY: usize = 256 << 10;

/// Fails the test, when it is dropped, if the driver has broken one of the model's rules.
#[derive(Debug)]
pub struct Watch(pub Function);

impl Drop for Watch {
    fn drop(&mut self) {
        let violations = self.0.take_violations();
        assert!(violations.is_empty() || std::thread::panicking(), "{violations:?}");
    }
}

/// A device of the model, with what its queues need.
#[derive(Debug)]
#[non_exhaustive]
pub struct End {
    /// The protection domain.
    pub pd: Pd,
    /// A CQ with room for 1,900 completions.
    pub cq: Cq,
    /// [`MEMORY`] bytes, with every remote right.
    pub memory: Region,
    /// The device's function, for faults and reports.
    pub watch: Watch,
}

impl End {
    /// Adds a function to `fabric`, with [`Quirk::NoUmemKeys`] too, and opens it.
    pub fn new(fabric: &Fabric, profile: Profile) -> Self {
        let function = fabric.add(profile.with_quirk(Quirk::NoUmemKeys));
        let pd = Pd::new(&Device::on_sim(&function).unwrap()).unwrap();
        let (cq, memory) = (
            Cq::new(pd.device(), 1900).unwrap(),
            Region::new(&pd, MEMORY, Access::REMOTE).unwrap(),
        );
        Self { pd, cq, memory, watch: Watch(function) }
    }

    /// A builder of RC QPs on the end's CQ.
    pub fn rc(&self) -> QpBuilder {
        QpBuilder::rc(&self.pd, &self.cq)
    }

    /// Lets the fabric run, and takes all that has completed.
    pub fn outcomes(&mut self) -> Vec<Result<Completion, CompletionError>> {
        self.watch.0.fabric().run_until_idle();
        self.cq.poll().collect()
    }

    /// As [`End::outcomes`], which must all be successes.
    pub fn completions(&mut self) -> Vec<Completion> {
        self.outcomes().into_iter().map(Result::unwrap).collect()
    }

    /// The cookies of [`End::completions`].
    pub fn cookies(&mut self) -> Vec<u64> {
        self.completions().iter().map(Completion::cookie).collect()
    }

    /// As [`End::outcomes`], which must all be failures.
    pub fn errors(&mut self) -> Vec<CompletionError> {
        self.outcomes().into_iter().map(Result::unwrap_err).collect()
    }

    /// A copy of part of the memory.
    pub fn bytes(&self, offset: u64, len: usize) -> Vec<u8> {
        self.memory.to_vec(offset, len).unwrap()
    }

    /// Part of the memory, for the end's own requests.
    pub fn slice(&self, offset: u64, len: u64) -> mlx5::LocalSlice {
        self.memory.slice(offset, len).unwrap()
    }

    /// Part of the memory, for a peer's requests.
    pub fn remote(&self, offset: u64, len: u64) -> mlx5::RemoteSlice {
        self.memory.remote().slice(offset, len).unwrap()
    }

    /// From these bytes to the same of `other`.
    pub fn transfer(&self, other: &Self, offset: u64, len: u64) -> Transfer {
        Transfer { local: self.slice(offset, len), remote: other.remote(offset, len) }
    }
}

/// Two cards of one kind, on a stepped fabric with this seed.
pub fn ends_of(profile: &Profile, seed: u64) -> (Fabric, End, End) {
    let fabric = Fabric::stepped(seed);
    let (a, b) = (End::new(&fabric, profile.clone()), End::new(&fabric, profile.clone()));
    (fabric, a, b)
}

/// Two ConnectX-8 cards on a stepped fabric.
pub fn ends() -> (Fabric, End, End) {
    ends_of(&Profile::cx8(), 0)
}

/// Connects two QPs to each other.
pub fn connect<R: Tracking>(a: Unconnected<R>, b: Unconnected<R>) -> (Qp<Rc, R>, Qp<Rc, R>) {
    let (to_a, to_b) = (a.endpoint(), b.endpoint());
    (a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap())
}

/// A QP on `a`, its peer on `b`, and the peer's receive queue.
pub fn link<R: Tracking>(
    a: &End,
    b: &End,
    options: impl Fn(QpBuilder) -> QpBuilder<Rc, R>,
) -> (Qp<Rc, R>, Qp<Rc, R>, RecvQueue) {
    let (peer, receives) = options(b.rc()).create().unwrap();
    let (qp, peer) = connect(options(a.rc()).create_send_only().unwrap(), peer);
    (qp, peer, receives)
}

/// Runs through every timer, of a fabric on which nothing retries for ever.
pub fn run_out(fabric: &Fabric) {
    fabric.run_until_idle();
    while fabric.skip_to_timer() {}
}

/// Bytes that differ from seed to seed, and from place to place.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// What `look` sees in each WQE that the doorbell record announces, for a ring still in its first lap.
#[allow(unsafe_code)]
pub fn rung<R: Tracking, T>(qp: &Qp<Rc, R>, look: impl Fn(SendWqe<'_>) -> T) -> Vec<T> {
    let memory = qp.memory();
    // SAFETY: the QP keeps its ring and record, and the device only reads them.
    let (ring, end) = unsafe {
        let ring = std::slice::from_raw_parts(memory.ring.as_ptr(), memory.blocks as usize * 64);
        (ring, memory.record.cast::<mlx5::prm::DoorbellCounter>().read().counter())
    };
    let ring = wqe::SendRing::new(ring, wqe::Transport::Rc).unwrap();
    ring.walk(0, end).map(|wqe| look(wqe.unwrap().1)).collect()
}

/// The control segment of each WQE that [`rung`] sees.
pub fn controls<R: Tracking>(qp: &Qp<Rc, R>) -> Vec<WqeCtrlSeg> {
    rung(qp, |wqe| *wqe.control())
}

/// Fails the test unless `result` is an error whose message has these words.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl ToString>, words: &str) {
    let text = result.err().unwrap_or_else(|| panic!("no error about {words}")).to_string();
    assert!(text.contains(words), "`{words}` is not in: {text}");
}
