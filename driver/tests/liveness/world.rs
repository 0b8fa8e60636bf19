//! The devices of one run, and all that has been made on them.
//!
//! A thing keeps its place in its list after its handle has been dropped, as completions may still
//! name it. A queue's place is its context.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use mlx5::prm::CommandStatus;
use mlx5::replay::Replay;
use mlx5::sim::{CommandFault, Fabric, Function, LinkLayer, Profile, Quirk};
use mlx5::{
    Access, Cq, CqHandle, Dc, DcTarget, Device, Endpoint, ErrorKind, Inbox, IndirectRegion,
    LocalSlice, Message, OpenOptions, Pd, Qp, Rc, RecvQueue, Region, RemoteSlice, Request, Srq,
    TransportKind, Ud, Unconnected, Window, op,
};

use crate::ledger::Ledger;

/// The longest message. A node's memory is [`SOURCE`], and then as much again to be written to.
pub(crate) const LONGEST: u64 = 4096;
/// Every message is a start of this.
pub(crate) static SOURCE: [u8; LONGEST as usize] = {
    let (mut bytes, mut at) = ([0; LONGEST as usize], 0);
    while at < bytes.len() {
        (bytes[at], at) = ((at % PERIOD) as u8, at + 1);
    }
    bytes
};
pub(crate) const PERIOD: usize = 251;

/// Those that bear on the data path.
const QUIRKS: [Quirk; 4] =
    [Quirk::RelaxedOnly, Quirk::NoUmrAtomic, Quirk::NoSrqEvents, Quirk::InstantFlush];

pub(crate) struct Node {
    pub(crate) function: Function,
    pub(crate) pd: Pd,
    pub(crate) memory: Region,
    /// The firmware's objects when the device had just been opened.
    pub(crate) objects: Vec<(&'static str, usize)>,
    /// Of its other memory and its keys, whether or not they still lead anywhere.
    pub(crate) locals: Vec<LocalSlice>,
    pub(crate) remotes: Vec<RemoteSlice>,
    /// A bind is `Copy`, so it may be posted again at any time.
    pub(crate) binds: Vec<Request<op::Bind, ()>>,
    pub(crate) is_dead: bool,
    /// Whether firmware has refused to destroy something, which the driver must then leak.
    pub(crate) leaks: bool,
}

impl Node {
    pub(crate) fn device(&self) -> &Device {
        self.pd.device()
    }
}

pub(crate) struct CqSlot {
    pub(crate) node: usize,
    pub(crate) cq: Option<Cq>,
    pub(crate) form: String,
    pub(crate) is_armed: bool,
}

/// The handle of whatever takes part in traffic.
pub(crate) enum Handle {
    Unconnected(Unconnected),
    UnconnectedReplay(Unconnected<Replay>),
    Rc(Qp),
    Replay(Qp<Rc, Replay>),
    Ud(Qp<Ud>),
    Dc(Qp<Dc>),
    Target(#[expect(dead_code, reason = "it is only kept and dropped")] DcTarget),
    Dropped,
}

/// `Some` of an expression that suits every handle that can post.
macro_rules! with_qp {
    ($handle:expr, |$qp:ident| $body:expr) => {
        match $handle {
            $crate::world::Handle::Rc($qp) => Some($body),
            $crate::world::Handle::Replay($qp) => Some($body),
            $crate::world::Handle::Ud($qp) => Some($body),
            $crate::world::Handle::Dc($qp) => Some($body),
            _ => None,
        }
    };
}
pub(crate) use with_qp;

pub(crate) struct Queue {
    pub(crate) node: usize,
    pub(crate) handle: Handle,
    pub(crate) transport: TransportKind,
    /// Of its requests.
    pub(crate) cq: usize,
    pub(crate) ledger: Ledger,
    pub(crate) receiver: Option<usize>,
    /// UD and DC targets: where to send.
    pub(crate) address: Option<Endpoint>,
    /// RC: the queue that it was connected to, and the number of that connection.
    pub(crate) peer: Option<(usize, u64)>,
    /// The receivers that it has sent to, and would wait for for ever.
    pub(crate) awaits: Option<BTreeSet<usize>>,
    /// Whether a restart has been left half done, so that it may take no request.
    pub(crate) may_refuse: bool,
}

impl Queue {
    pub(crate) fn new(
        node: usize,
        handle: Handle,
        transport: TransportKind,
        cq: usize,
        receiver: Option<usize>,
    ) -> Self {
        let (ledger, address, peer, awaits, may_refuse) = Default::default();
        Self { node, handle, transport, cq, ledger, receiver, address, peer, awaits, may_refuse }
    }

    pub(crate) fn can_post(&self) -> bool {
        with_qp!(&self.handle, |_qp| ()).is_some()
    }

    pub(crate) fn is_connection(&self) -> bool {
        matches!(self.handle, Handle::Rc(_) | Handle::Replay(_))
    }

    pub(crate) fn is_unconnected(&self) -> bool {
        matches!(self.handle, Handle::Unconnected(_) | Handle::UnconnectedReplay(_))
    }
}

pub(crate) enum Buffers {
    Own(RecvQueue),
    Posted(Srq),
    Lent(Inbox),
    Dropped,
}

pub(crate) struct Receiver {
    pub(crate) node: usize,
    pub(crate) buffers: Buffers,
    pub(crate) cq: usize,
    pub(crate) form: String,
    /// The cookies of the receives that have not completed.
    pub(crate) pending: BTreeSet<u64>,
    /// The longest message that it is meant for.
    pub(crate) longest: u64,
    pub(crate) shape: Option<Shape>,
}

/// How much an inbox holds.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) buffers: u32,
    /// A buffer takes `messages` messages of `len` bytes.
    pub(crate) messages: u32,
    pub(crate) len: u64,
    pub(crate) is_striding: bool,
}

pub(crate) enum Memory {
    Region(Region),
    Indirect(IndirectRegion),
    Window(Window),
}

/// A message that the program holds, and the bytes that it had when it came.
pub(crate) struct Held {
    pub(crate) receiver: usize,
    pub(crate) message: Message,
    pub(crate) bytes: Option<Vec<u8>>,
}

/// What a cookie was given to.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Owner {
    Queue(usize),
    Receiver(usize),
}

/// Prints the steps of a run that fails, or of every run if `LIVENESS_STEPS` is set.
pub(crate) struct Diary {
    seed: u64,
    pub(crate) steps: Vec<String>,
}

impl Drop for Diary {
    fn drop(&mut self) {
        if std::thread::panicking() || std::env::var_os("LIVENESS_STEPS").is_some() {
            let seed = self.seed;
            println!("{}\nLIVENESS_SEEDS={seed}..{} repeats this", self.steps.join("\n"), seed + 1);
        }
    }
}

macro_rules! note {
    ($world:expr, $($text:tt)*) => { $world.diary.steps.push(format!($($text)*)) };
}
pub(crate) use note;

pub(crate) struct World {
    pub(crate) diary: Diary,
    pub(crate) rng: Rng,
    pub(crate) fabric: Fabric,
    pub(crate) nodes: Vec<Node>,
    pub(crate) cqs: Vec<CqSlot>,
    pub(crate) queues: Vec<Queue>,
    pub(crate) receivers: Vec<Receiver>,
    pub(crate) memories: Vec<(usize, Memory)>,
    pub(crate) held: Vec<Held>,
    pub(crate) owners: HashMap<u64, Owner>,
    pub(crate) reached: BTreeSet<String>,
    numbers: Range<u64>,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let (mut rng, fabric) = (Rng::with_seed(seed), Fabric::stepped(seed));
        let card = rng.choice(["cx8", "cx8", "cx8", "cx8", "cx7", "cx5"]).unwrap();
        let link = rng.choice([LinkLayer::InfiniBand, LinkLayer::Ethernet]).unwrap();
        let quirks: Vec<_> = QUIRKS.into_iter().filter(|_| rng.u8(..6) == 0).collect();
        let profile = card.parse::<Profile>().unwrap().with_link_layer(link);
        let profile = quirks.iter().copied().fold(profile, Profile::with_quirk);
        let node = |_| {
            let function = fabric.add(profile.clone());
            // A command on a stepped fabric completes at once or never.
            let options = OpenOptions::new().command_timeout(Duration::from_millis(10));
            let device = options.on_sim(&function).unwrap();
            let (objects, pd) = (function.objects(), Pd::new(&device).unwrap());
            let memory = Region::new(&pd, 2 * LONGEST as usize, Access::REMOTE).unwrap();
            memory.write(0, &SOURCE).unwrap();
            let (locals, remotes, binds, is_dead, leaks) = Default::default();
            Node { function, pd, memory, objects, locals, remotes, binds, is_dead, leaks }
        };
        let nodes: Vec<_> = (0..rng.choice([1, 2, 2, 3]).unwrap()).map(node).collect();
        let steps = vec![format!("{} of {card} on {link:?}, with {quirks:?}", nodes.len())];
        let (cqs, queues, receivers, memories, held, owners, reached) = Default::default();
        let (diary, numbers) = (Diary { seed, steps }, 1..u64::MAX);
        Self {
            diary,
            rng,
            fabric,
            nodes,
            cqs,
            queues,
            receivers,
            memories,
            held,
            owners,
            reached,
            numbers,
        }
    }

    pub(crate) fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    pub(crate) fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// The place of one of the things in a list that suit.
    pub(crate) fn pick<T>(
        &mut self,
        list: fn(&Self) -> &Vec<T>,
        suits: impl Fn(&T) -> bool,
    ) -> Option<usize> {
        let places: Vec<_> = (0..list(self).len()).filter(|&at| suits(&list(self)[at])).collect();
        self.rng.choice(places)
    }

    pub(crate) fn pick_queue(&mut self, suits: impl Fn(&Queue) -> bool) -> Option<usize> {
        self.pick(|world| &world.queues, suits)
    }

    pub(crate) fn pick_node(&mut self) -> usize {
        self.rng.usize(..self.nodes.len())
    }

    pub(crate) fn cq_handle(&self, cq: usize) -> CqHandle {
        self.cqs[cq].cq.as_ref().unwrap().handle()
    }

    /// A number that has not been used before.
    pub(crate) fn number(&mut self) -> u64 {
        self.numbers.next().unwrap()
    }

    pub(crate) fn cookie(&mut self, owner: Owner) -> u64 {
        let cookie = self.number();
        self.owners.insert(cookie, owner);
        cookie
    }

    pub(crate) fn reach(&mut self, what: impl Into<String>) {
        self.reached.insert(what.into());
    }

    /// Runs `operation`, and has firmware refuse one of its commands one time in `odds`. Says
    /// whether it did.
    pub(crate) fn refusing<T>(
        &mut self,
        node: usize,
        odds: u32,
        operation: impl FnOnce(&mut Self) -> T,
    ) -> (T, bool) {
        let (planned, spared) = (self.one_in(odds), self.choose(&[0, 0, 1, 1, 2, 3, 4, 6]));
        if planned {
            note!(self, "  node {node} is to refuse a command after {spared}");
            let fault = CommandFault::refuse(CommandStatus::NO_RESOURCES).after(spared);
            self.nodes[node].function.add_command_fault(fault);
        }
        let outcome = operation(self);
        (outcome, self.nodes[node].function.clear_command_faults() == 0 && planned)
    }

    /// Runs a constructor, which may fail only for a reason.
    pub(crate) fn build<T>(
        &mut self,
        node: usize,
        create: impl FnOnce(&Node) -> mlx5::Result<T>,
    ) -> Option<T> {
        let (built, struck) = self.refusing(node, 12, |world| create(&world.nodes[node]));
        let is_misfit = built.as_ref().is_err_and(|error| {
            let is_topology = ["no topology", "cannot use this"]
                .iter()
                .any(|words| error.to_string().contains(words));
            is_topology || matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::CqTooSmall)
        });
        // If the refusal is not what the constructor reports, it has struck a destructor.
        self.nodes[node].leaks |= struck && (is_misfit || built.is_ok());
        if let Err(error) = &built {
            note!(self, "  refused: {error}");
            assert!(struck || is_misfit || self.nodes[node].is_dead, "{error}");
        }
        built.ok()
    }
}
