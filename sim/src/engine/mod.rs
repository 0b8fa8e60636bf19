//! The data path of a function: doorbells, WQEs, packets and completions.
//!
//! The firmware makes and changes queues through `control`, and the fabric runs them through
//! `schedule`. Each QP has a `requester` and a `responder`, which share the function's [`Core`].

mod control;
mod copy;
mod counters;
mod cq;
mod dct;
mod eq;
mod failure;
mod multicast;
mod port;
mod qp;
mod receive;
mod requester;
mod responder;
mod schedule;
mod ticket;
mod uar;
mod umr;
mod xrc;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use mlx5_prm::{BitSet, CmdHcaCap, DpOrdering, Mtu, ServiceLevel, u4};

pub(crate) use port::Port;

use crate::log::Log;
pub(crate) use crate::memory::keys::Translation;
use crate::memory::pages::Pages;
use crate::memory::{Memory, Order, Stream};
use crate::profile::{Quirk, Quirks};
use crate::table::Table;
use crate::wire::packet::{Address, Disorder, Packet, Part, Route};

/// The packets that a queue may send in one turn.
const BURST: u32 = 32;
/// The longest message: the `log_max_msg` of every card.
const MAX_MESSAGE: u32 = 1 << 30;
/// The number by which peers know the general services QP.
const MANAGEMENT_QP: u32 = 1;
/// Payload buffers that are kept for reuse.
const MAX_SPARE_PAYLOADS: usize = 4 * BURST as usize;

/// What the current capabilities say about the data path.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    /// `atomic_req_8B_endianness_mode`: replies to 8-byte atomics reach memory in host order.
    pub(crate) host_order_atomics: bool,
    /// `device_frequency_khz`, the rate of CQE timestamps.
    pub(crate) clock_khz: u32,
    /// The most bytes that the DMA engine copies for one WQE.
    pub(crate) longest_copy: u32,
    /// `dma_mmo_sq`: a QP need not be allowed to use that engine first.
    pub(crate) every_qp_copies: bool,
}

impl Settings {
    /// As libmlx5 reads `log_dma_mmo_max_size`, where 0 stands for the most that a WQE can say.
    pub(crate) fn longest_copy(caps: &CmdHcaCap) -> u32 {
        match caps.log_dma_mmo_max_size().count() {
            1 => 1 << 31,
            bytes => bytes as u32,
        }
    }
}

/// What is true of the function whatever its driver does, and so outlasts a reset.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Conditions {
    pub(crate) adaptive_routing: bool,
    pub(crate) scrambled_messages: bool,
    pub(crate) has_socket: bool,
    pub(crate) quirks: Quirks,
    pub(crate) umr_limits: umr::UmrLimits,
}

/// A queue's memory.
#[derive(Clone)]
pub(crate) struct Ring {
    /// Starts at the queue's first byte.
    pub(crate) pages: Pages,
    /// The address of the doorbell record, with any umem resolved.
    pub(crate) record: u64,
}

/// The pages end before the queue that the context describes does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TooSmall;

/// What a context says about the order of placement.
#[derive(Clone, Copy)]
struct Ordering {
    level: Disorder,
    forced: bool,
    data_in_order: bool,
}

impl Ordering {
    fn new(level: DpOrdering, forced: bool, data_in_order: bool) -> Self {
        let level = match level {
            DpOrdering::IBTA => Disorder::None,
            DpOrdering::OOO_RW => Disorder::ReadsAndWrites,
            _ => Disorder::All,
        };
        Self { level, forced, data_in_order }
    }
}

fn mtu_bytes(mtu: Mtu) -> u32 {
    match mtu {
        Mtu::BYTES_256 => 256,
        Mtu::BYTES_512 => 512,
        Mtu::BYTES_1024 => 1024,
        Mtu::BYTES_2048 => 2048,
        _ => 4096,
    }
}

/// What the function's QPs and DC targets share.
struct Core {
    memory: Memory,
    cqs: Table<cq::Cq>,
    rmps: Table<receive::Rmp>,
    events: eq::Events,
    port: Port,
    settings: Settings,
    conditions: Conditions,
    log: Log,
    now: Duration,
    /// The end of the span that the fabric is skipping, during which its driver does nothing.
    horizon: Duration,
    /// `now`, as a CQE's timestamp.
    ticks: u64,
    rng: Rng,
    outbox: Vec<Packet>,
    spare_payloads: Vec<Vec<u8>>,
    /// The number of the latest DC connection.
    sessions: u64,
    /// CQs that may have a compressed block to write.
    open_blocks: Vec<u32>,
    /// QPs that have lost a completion to a broken CQ.
    doomed: Vec<u32>,
    /// QPs in error that have a receive queue.
    flushing: BTreeSet<u32>,
    /// QPs in error that have yet to give their SRQ a buffer back, with the steps until they do.
    lingering: BTreeMap<u32, u8>,
    /// The CQs whose event is held back, by when it is due.
    held_events: BTreeSet<(Duration, u32)>,
    counters: counters::CounterSets,
    port_counts: counters::PortCounts,
}

impl Core {
    fn has(&self, quirk: Quirk) -> bool {
        self.conditions.quirks.has(quirk)
    }

    /// When a timer that starts now expires. One that would outlast the clock never does.
    fn after(&self, span: Duration) -> Option<Duration> {
        self.now.checked_add(span)
    }

    /// An empty buffer.
    fn payload(&mut self) -> Vec<u8> {
        self.spare_payloads.pop().unwrap_or_default()
    }

    fn recycle(&mut self, mut payload: Vec<u8>) {
        if payload.capacity() > 0 && self.spare_payloads.len() < MAX_SPARE_PAYLOADS {
            payload.clear();
            self.spare_payloads.push(payload);
        }
    }

    /// Whether the route may pass through a socket.
    fn is_far(&self, route: &Route) -> bool {
        self.conditions.has_socket && route.to != route.from
    }

    /// The level in effect: unless it is forced, the adapter's own setting can raise it. Where the
    /// subnet routes by service level, that of the route decides instead.
    fn disorder(&self, ordering: Ordering, route: &Route) -> Disorder {
        let level = ServiceLevel::from_raw(u4::extract_u8(route.service_level, 0));
        let raised = match self.port.adaptive_levels.filter(|_| !self.port.ethernet) {
            None => self.conditions.adaptive_routing && !ordering.forced,
            Some(levels) if !BitSet::from(levels).contains(level) => return Disorder::None,
            Some(_) => !(ordering.forced && self.has(Quirk::ForcingKeepsOrder)),
        };
        if raised { ordering.level.max(Disorder::ReadsAndWrites) } else { ordering.level }
    }

    /// How one packet of a message is placed, given whether it may `pass` earlier messages.
    fn order(&mut self, stream: Stream, ordering: Ordering, pass: bool, part: Part) -> Order {
        let scrambled = self.conditions.scrambled_messages && !ordering.data_in_order;
        if scrambled && !pass && part.first {
            self.memory.settle(stream);
        }
        if pass || scrambled { Order::Any } else { Order::ByKey }
    }
}

pub(crate) struct Engine {
    core: Core,
    qps: Table<qp::Qp>,
    dcts: Table<dct::Dct>,
    groups: multicast::Groups,
    uars: uar::Uars,
    schedule: schedule::Schedule,
    /// The real number of the QP that peers call 1.
    management_qp: Option<u32>,
    halted: bool,
}

impl Engine {
    pub(crate) fn new(address: Address, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let core = Core {
            memory: Memory::new(rng.u64(..)),
            cqs: Table::default(),
            rmps: Table::default(),
            events: eq::Events::default(),
            port: Port::new(address),
            settings: Settings::default(),
            conditions: Conditions::default(),
            log: Log::default(),
            now: Duration::ZERO,
            horizon: Duration::ZERO,
            ticks: 0,
            sessions: rng.u64(..),
            rng,
            outbox: Vec::new(),
            spare_payloads: Vec::new(),
            open_blocks: Vec::new(),
            doomed: Vec::new(),
            flushing: BTreeSet::new(),
            lingering: BTreeMap::new(),
            held_events: BTreeSet::new(),
            counters: Default::default(),
            port_counts: Default::default(),
        };
        let (qps, dcts, groups, uars, schedule) = Default::default();
        Self { core, qps, dcts, groups, uars, schedule, management_qp: None, halted: false }
    }
}
