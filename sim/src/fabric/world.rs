//! Everything behind a fabric's lock, and the step that moves it.

use std::collections::BTreeMap;
use std::convert::identity;
use std::net::Ipv6Addr;
use std::ops::BitOr;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::administrator::{self, Administrator};
use crate::engine::Engine;
use crate::firmware::Firmware;
use crate::profile::Profile;
use crate::wire::fault::{Fate, Link};
use crate::wire::packet::{Address, Global, Packet};
use crate::wire::pcap::Capture;
use crate::wire::udp::{SOCKET_LIDS, Socket};

/// While there is work, real time counts for no more than this in a step. So a thread that is
/// kept from running does not time out on packets that it has yet to handle.
const LONGEST_STEP: Duration = Duration::from_micros(200);
/// About 136 years, which stands for "for ever". The clock skips no further at once, so that there
/// is always time left for timers.
pub(super) const LONGEST_SPAN: Duration = Duration::from_secs(1 << 32);
/// The datagrams that a function takes from its socket in a step.
const DATAGRAMS_PER_STEP: usize = 256;

/// Both halves of a function.
pub(crate) struct Device {
    pub(crate) firmware: Firmware,
    pub(crate) engine: Engine,
}

/// A function, and how it is attached.
pub(crate) struct Station {
    pub(crate) device: Device,
    pub(crate) link: Link,
    pub(crate) socket: Option<Socket>,
}

pub(crate) struct World {
    stations: Vec<Option<Station>>,
    /// The slots that have a station, in order.
    occupied: Vec<usize>,
    slots: BTreeMap<Address, usize>,
    last_lid: u16,
    pub(super) now: Duration,
    /// In real time, when the clock was last read.
    read_at: Option<Instant>,
    /// The last step had work.
    busy: bool,
    /// Late packets, by when they arrive and then by when they left, with their sender's slot.
    late: BTreeMap<(Duration, u64), (Option<usize>, Packet)>,
    delayed: u64,
    /// Functions that have been given packets and have not answered yet.
    addressed: Vec<usize>,
    /// Changes places with the outbox that is being emptied.
    spare: Vec<Packet>,
    administrator: Administrator,
    rng: Rng,
    pub(super) capture: Option<Capture>,
}

impl World {
    pub(super) fn new(seed: u64, real_time: bool) -> Self {
        Self {
            stations: Vec::new(),
            occupied: Vec::new(),
            slots: BTreeMap::new(),
            last_lid: 0,
            now: Duration::ZERO,
            read_at: real_time.then(Instant::now),
            busy: false,
            late: BTreeMap::new(),
            delayed: 0,
            addressed: Vec::new(),
            spare: Vec::new(),
            administrator: Administrator::default(),
            rng: Rng::with_seed(seed),
            capture: None,
        }
    }

    /// Returns the new function's slot, unless there is no address for it.
    pub(crate) fn add(&mut self, profile: Profile, socket: Option<Socket>) -> Option<usize> {
        // Addresses come round as late as they can, as packets may still be bound for an old one.
        let mut lids =
            (self.last_lid + 1..SOCKET_LIDS.start).chain(1..=self.last_lid).map(Address::loopback);
        let address = match &socket {
            Some(socket) => {
                Some(socket.address()).filter(|address| !self.slots.contains_key(address))?
            }
            None => lids
                .find(|address| !self.slots.contains_key(address))
                .inspect(|address| self.last_lid = address.lid())?,
        };
        let mut engine = Engine::new(address, self.rng.u64(..));
        engine.conditions_mut().has_socket = socket.is_some();
        engine.set_group_socket(socket.as_ref().map(Socket::group_socket));
        let firmware = Firmware::new(profile, &mut engine);
        let slot = (0..).zip(&self.occupied).take_while(|&(at, &slot)| at == slot).count();
        self.occupied.insert(slot, slot);
        self.stations.resize_with(self.stations.len().max(slot + 1), || None);
        self.stations[slot] =
            Some(Station { device: Device { firmware, engine }, link: Link::default(), socket });
        self.slots.insert(address, slot);
        Some(slot)
    }

    pub(crate) fn remove(&mut self, slot: usize) -> Option<Station> {
        self.empty_outbox(slot);
        self.exchange();
        // The process may be about to end, before the fabric is next idle.
        self.capture.iter_mut().for_each(Capture::flush);
        self.slots.retain(|_, &mut other| other != slot);
        self.occupied.retain(|&other| other != slot);
        self.late.retain(|_, (sender, _)| *sender != Some(slot));
        self.stations[slot].take()
    }

    pub(crate) fn station(&mut self, slot: usize) -> &mut Station {
        let station = self.stations[slot].as_mut().expect("a handle keeps its function");
        station.device.engine.set_clock(self.now);
        station
    }

    fn engine(&mut self, slot: usize) -> Option<&mut Engine> {
        self.stations[slot].as_mut().map(|station| &mut station.device.engine)
    }

    /// What `visit` gives for each function's engine.
    fn engines<T>(&mut self, mut visit: impl FnMut(&mut Engine) -> T) -> impl Iterator<Item = T> {
        let stations = &mut self.stations;
        (self.occupied.iter())
            .filter_map(move |&slot| Some(visit(&mut stations[slot].as_mut()?.device.engine)))
    }

    pub(super) fn reseed(&mut self, seed: u64) {
        let mut rng = Rng::with_seed(seed);
        self.engines(|engine| engine.reseed(rng.u64(..))).for_each(drop);
        self.rng = rng;
    }

    pub(super) fn set_horizon(&mut self, horizon: Duration) {
        self.engines(|engine| engine.set_horizon(horizon)).for_each(drop);
    }

    /// Catches up with real time, if the fabric runs in it.
    pub(super) fn read_clock(&mut self) {
        if let Some(before) = &mut self.read_at {
            let now = Instant::now();
            let elapsed = now - std::mem::replace(before, now);
            let counted = if self.busy { elapsed.min(LONGEST_STEP) } else { elapsed };
            self.now = self.now.saturating_add(counted);
        }
    }

    pub(super) fn has_work(&mut self) -> bool {
        self.engines(|engine| engine.has_work()).any(identity)
    }

    pub(super) fn needs_polling(&mut self) -> bool {
        self.engines(|engine| engine.needs_polling()).any(identity)
    }

    pub(super) fn next_timer(&mut self) -> Option<Duration> {
        let late = self.late.first_key_value().map(|(&(at, _), _)| at);
        self.engines(Engine::next_timer).flatten().chain(late).min()
    }

    /// Gives every queue with work one turn. Returns whether anything happened.
    pub(super) fn step(&mut self) -> bool {
        let now = self.now;
        self.engines(|engine| engine.set_clock(now)).for_each(drop);
        // What has arrived comes first, as it may be what a timer waits for.
        let mut worked = self.take_arrivals();
        // A step with work looks only in a few places for more, so many queues do not slow it.
        let all = !self.busy;
        worked |= self.poll(all) | self.has_work();
        worked = worked || !all && self.poll(true);
        for at in 0..self.occupied.len() {
            let slot = self.occupied[at];
            self.empty_outbox(slot);
            self.exchange();
            for _ in 0..self.engine(slot).map_or(0, |engine| engine.turns()) {
                self.engine(slot).map(Engine::turn);
                self.empty_outbox(slot);
                self.exchange();
            }
        }
        self.engines(Engine::finish).for_each(drop);
        if !worked && let Some(capture) = &mut self.capture {
            capture.flush();
        }
        self.busy = worked;
        worked
    }

    fn poll(&mut self, all: bool) -> bool {
        self.engines(|engine| engine.poll(all)).fold(false, BitOr::bitor)
    }

    /// Delivers late packets that are due, and what sockets have received.
    fn take_arrivals(&mut self) -> bool {
        let mut arrived = false;
        while let Some(entry) = self.late.first_entry().filter(|entry| entry.key().0 <= self.now) {
            let (sender, packet) = entry.remove();
            self.hand_over(sender, packet);
            arrived = true;
        }
        for at in 0..self.occupied.len() {
            let slot = self.occupied[at];
            for _ in 0..DATAGRAMS_PER_STEP {
                let Some(Station { socket: Some(socket), device, .. }) = &mut self.stations[slot]
                else {
                    break;
                };
                let Some(mut packet) = socket.receive() else { break };
                let (route, port) = (&mut packet.route, device.engine.port());
                let global = port.global_from(route.from);
                route.global = match route.global {
                    Some(sent) => {
                        Some(Global { destination: sent.destination, ..global.unwrap_or(sent) })
                    }
                    None => global,
                };
                // Each function that listens to groups gets a copy of its own from its socket.
                route.to = port.address;
                self.carry(None, packet);
                arrived = true;
            }
        }
        self.exchange();
        arrived
    }

    /// Lets functions answer what they were given, until no packet is left on the wire.
    fn exchange(&mut self) {
        while let Some(slot) = self.addressed.pop() {
            self.engine(slot).map(Engine::answer);
            self.empty_outbox(slot);
        }
    }

    fn empty_outbox(&mut self, slot: usize) {
        let Some(Station { device: Device { engine, .. }, .. }) = &mut self.stations[slot] else {
            return;
        };
        if engine.outbox().is_empty() {
            return;
        }
        engine.count_departures();
        let (up, mut packets) =
            (engine.port().up, std::mem::replace(engine.outbox(), std::mem::take(&mut self.spare)));
        packets.drain(..).filter(|_| up).for_each(|packet| self.carry(Some(slot), packet));
        self.spare = packets;
    }

    /// Takes a packet over its sender's link and its receiver's, as far as they are in this fabric.
    fn carry(&mut self, sender: Option<usize>, mut packet: Packet) {
        // One that has come back through a socket was captured as it left.
        if let Some(capture) = &mut self.capture
            && (sender.is_some() || !self.slots.contains_key(&packet.route.from))
        {
            capture.record(self.now, &packet);
        }
        let mut fate = Fate::default();
        self.cross_link(sender, &mut packet, &mut fate);
        if packet.route.to == Address::GROUPS {
            for copy in self.copies(sender, &packet) {
                self.arrive(sender, copy, fate);
            }
        }
        self.arrive(sender, packet, fate);
    }

    fn cross_link(&mut self, slot: Option<usize>, packet: &mut Packet, fate: &mut Fate) {
        if let Some(station) = slot.and_then(|slot| self.stations[slot].as_mut()) {
            station.link.carry(packet, fate, &mut self.rng);
        }
    }

    /// A multicast packet once for each member of its group that it reaches without a socket.
    fn copies(&self, sender: Option<usize>, packet: &Packet) -> Vec<Packet> {
        let engines = self.stations.iter().flatten().map(|station| &station.device.engine);
        let members =
            engines.filter(|engine| packet.route.group().is_some_and(|gid| engine.is_member(gid)));
        let copies = members.map(|engine| {
            let mut copy = packet.clone();
            copy.route.to = engine.port().address;
            copy
        });
        copies.filter(|copy| self.receiver(sender, copy).is_some()).collect()
    }

    /// The rest of a packet's way, after its sender's link.
    fn arrive(&mut self, sender: Option<usize>, mut packet: Packet, mut fate: Fate) {
        let receiver = self.receiver(sender, &packet).filter(|&slot| Some(slot) != sender);
        self.cross_link(receiver, &mut packet, &mut fate);
        if fate.lost {
            return;
        }
        if fate.duplicated {
            self.hand_over(sender, packet.clone());
        }
        if fate.delay.is_zero() {
            self.hand_over(sender, packet);
        } else if fate.delay < LONGEST_SPAN {
            self.delayed += 1;
            self.late.insert((self.now.saturating_add(fate.delay), self.delayed), (sender, packet));
        }
    }

    /// The function that has the RoCE address `gid`, as the one in `slot` would find it.
    pub(crate) fn find_neighbour(&self, slot: usize, gid: Ipv6Addr) -> Option<Address> {
        let ports = self.stations.iter().flatten().map(|station| station.device.engine.port());
        let mut near = ports.filter(|port| port.ethernet && port.has_gid(gid));
        near.next().map(|port| port.address).or_else(|| {
            let far = gid.to_ipv4_mapped()?;
            self.socket(Some(slot))?.may_send_to(far).then_some(Address(far))
        })
    }

    fn socket(&self, slot: Option<usize>) -> Option<&Socket> {
        self.stations[slot?].as_ref()?.socket.as_ref()
    }

    /// The function of this fabric that is handed a packet. Two with sockets talk through those.
    fn receiver(&self, sender: Option<usize>, packet: &Packet) -> Option<usize> {
        let slot = self.slots.get(&packet.route.to).copied();
        slot.filter(|_| slot == sender || self.socket(sender).and(self.socket(slot)).is_none())
    }

    /// Puts the subnet administrator's answer to a packet, if it has one, on the wire.
    #[cold]
    fn administer(&mut self, packet: &Packet) {
        let ports = self.stations.iter().flatten().map(|station| station.device.engine.port());
        if let Some(answer) = self.administrator.answer(ports, packet) {
            self.carry(None, answer);
        }
    }

    fn hand_over(&mut self, sender: Option<usize>, packet: Packet) {
        if administrator::is_addressed(&packet) {
            return self.administer(&packet);
        }
        if let Some(slot) = self.receiver(sender, &packet) {
            if let Some(engine) = self.engine(slot) {
                engine.deliver(packet);
            }
            if !self.addressed.contains(&slot) {
                self.addressed.push(slot);
            }
        } else if let Some(socket) = self.socket(sender) {
            socket.send(&packet);
        }
    }
}
