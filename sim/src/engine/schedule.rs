//! Whose turn it is. Only queues with work or a timer cost any time.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use mlx5_prm::EventType;

use super::dct::Dct;
use super::qp::Qp;
use super::ticket::Scheduled;
use super::{Core, Engine, MANAGEMENT_QP};
use crate::table::Table;
use crate::wire::packet::{Packet, Service};

/// How many receive queues in error are looked at in a step that has other work.
const FLUSHES_PER_STEP: usize = 8;

#[derive(Default)]
pub(super) struct Schedule {
    /// QPs and DC targets with work. A number may outlast its queue.
    turns: VecDeque<u32>,
    /// Those that have just received requests.
    asked: Vec<u32>,
    /// An entry stays when its queue's alarm is put off or cleared, which is the usual case.
    timers: BTreeSet<(Duration, u32)>,
    /// The receive queue in error that was looked at last.
    flushed: u32,
}

impl Schedule {
    /// To be called after anything that may have changed a queue's needs.
    pub(super) fn update(
        &mut self,
        number: u32,
        queue: &mut (impl Scheduled + ?Sized),
        wants_turn: bool,
    ) {
        let (alarm, ticket) = (queue.alarm(), queue.ticket());
        if wants_turn && !std::mem::replace(&mut ticket.queued, true) {
            self.turns.push_back(number);
        }
        if let Some(alarm) = alarm.filter(|&alarm| ticket.timer.is_none_or(|timer| alarm < timer)) {
            self.cancel_timer(number, queue);
            self.timers.insert((alarm, number));
            queue.ticket().timer = Some(alarm);
        }
    }

    /// Notes that a queue has received a request.
    pub(super) fn ask(&mut self, number: u32) {
        if self.asked.last() != Some(&number) {
            self.asked.push(number);
        }
    }

    pub(super) fn cancel_timer(&mut self, number: u32, queue: &mut (impl Scheduled + ?Sized)) {
        if let Some(timer) = queue.ticket().timer.take() {
            self.timers.remove(&(timer, number));
        }
    }
}

fn either<'a>(
    qps: &'a mut Table<Qp>,
    dcts: &'a mut Table<Dct>,
    number: u32,
) -> Option<&'a mut dyn Scheduled> {
    match qps.get_mut(number) {
        Some(qp) => Some(qp),
        None => Some(dcts.get_mut(number)?),
    }
}

/// What the fabric calls.
impl Engine {
    pub(crate) fn set_clock(&mut self, now: Duration) {
        if now != self.core.now {
            self.core.now = now;
            self.core.ticks =
                (now.as_nanos() * u128::from(self.core.settings.clock_khz) / 1_000_000) as u64;
        }
    }

    pub(crate) fn reseed(&mut self, seed: u64) {
        self.core.rng.seed(seed);
        self.core.memory.reseed(self.core.rng.u64(..));
    }

    /// Says that the fabric is about to skip to this time.
    pub(crate) fn set_horizon(&mut self, horizon: Duration) {
        self.core.horizon = horizon;
    }

    /// Whether the driver can make work by storing to memory alone.
    pub(crate) fn needs_polling(&self) -> bool {
        self.uars.needs_polling() || !self.core.flushing.is_empty()
    }

    pub(crate) fn has_work(&self) -> bool {
        self.turns() > 0
            || !self.core.outbox.is_empty()
            || !self.core.doomed.is_empty()
            || !self.halted && !self.core.lingering.is_empty()
    }

    /// Looks for work in a few places, or in `all`. Returns whether there was any.
    pub(crate) fn poll(&mut self, all: bool) -> bool {
        !self.halted
            && self.poll_uars(all)
                | self.age_flushes()
                | self.poll_flushes(all)
                | self.poll_timers()
                | self.core.raise_held_events()
    }

    /// A receive queue has no doorbell, so one in error has to be watched for WQEs to flush.
    fn poll_flushes(&mut self, all: bool) -> bool {
        let (count, mut flushed) = (self.core.flushing.len(), false);
        for _ in 0..if all { count } else { count.min(FLUSHES_PER_STEP) } {
            let watched = &self.core.flushing;
            let Some(&qpn) = watched.range(self.schedule.flushed + 1..).next().or(watched.first())
            else {
                break;
            };
            self.schedule.flushed = qpn;
            flushed |= self.qps.get_mut(qpn).is_some_and(|qp| qp.flush_receives(&mut self.core));
        }
        flushed
    }

    /// Brings the flushes that outlast their command a step nearer. A command counts as a step, so
    /// that a driver which waits for one gets there on a stepped fabric too.
    pub(crate) fn age_flushes(&mut self) -> bool {
        let any = !self.core.lingering.is_empty();
        let due = self.core.lingering.extract_if(.., |_, steps| {
            *steps -= 1;
            *steps == 0
        });
        for (qpn, _) in Vec::from_iter(due) {
            self.qps.get_mut(qpn).into_iter().for_each(|qp| qp.leave_srq(&mut self.core));
        }
        any
    }

    fn poll_timers(&mut self) -> bool {
        let mut expired = false;
        while let Some(&(at, number)) =
            self.schedule.timers.first().filter(|timer| timer.0 <= self.core.now)
        {
            self.schedule.timers.remove(&(at, number));
            let Some(queue) = either(&mut self.qps, &mut self.dcts, number) else { continue };
            queue.ticket().timer = None;
            let due = queue.alarm().is_some_and(|alarm| alarm <= self.core.now);
            queue.expire(&mut self.core);
            self.schedule.update(number, queue, due);
            expired |= due;
        }
        expired
    }

    /// When the first timer expires.
    pub(crate) fn next_timer(&mut self) -> Option<Duration> {
        let event = self.core.held_events.first().filter(|_| !self.halted).map(|&(at, _)| at);
        self.next_alarm().into_iter().chain(event).min()
    }

    fn next_alarm(&mut self) -> Option<Duration> {
        loop {
            let &(at, number) = self.schedule.timers.first().filter(|_| !self.halted)?;
            let queue = either(&mut self.qps, &mut self.dcts, number)?;
            if queue.alarm() == Some(at) {
                return Some(at);
            }
            self.schedule.cancel_timer(number, queue);
            self.schedule.update(number, queue, false);
        }
    }

    /// How many queues wait for a turn.
    pub(crate) fn turns(&self) -> usize {
        if self.halted { 0 } else { self.schedule.turns.len() }
    }

    /// Lets the first queue in line send a burst.
    pub(crate) fn turn(&mut self) {
        let Some(number) = self.schedule.turns.pop_front() else { return };
        if let Some(qp) = self.qps.get_mut(number) {
            qp.ticket().queued = false;
            let again = qp.request(&mut self.core);
            self.schedule.update(number, qp, again);
        } else if let Some(dct) = self.dcts.get_mut(number) {
            dct.ticket().queued = false;
        }
        self.respond(number);
    }

    fn respond(&mut self, number: u32) {
        if let Some(qp) = self.qps.get_mut(number) {
            let again = qp.respond(&mut self.core);
            self.schedule.update(number, qp, again);
        } else if let Some(dct) = self.dcts.get_mut(number) {
            let again = dct.respond(&mut self.core);
            self.schedule.update(number, dct, again);
        }
    }

    /// Takes a packet from the wire. The response waits for `answer`, so that a burst gets one ACK.
    pub(crate) fn deliver(&mut self, mut packet: Packet) {
        if let Some(group) = packet.route.group() {
            return self.deliver_to_group(group, packet);
        }
        let number = match (packet.service, packet.destination_qp, self.management_qp) {
            (Service::Datagram { .. }, MANAGEMENT_QP, Some(qpn)) => qpn,
            (_, number, _) => number,
        };
        let core = &mut self.core;
        let pkey_index = match self.qps.get(number) {
            Some(qp) => qp.context.primary_address_path().pkey_index(),
            None => self.dcts.get(number).map_or(0, |dct| dct.context.pkey_index()),
        };
        if self.halted
            || !core.port.accepts(&packet.route)
            || !core.port.shares_partition(pkey_index, &packet.route)
        {
            if core.port.up {
                core.port_counts.refused.add(&packet);
            }
            return;
        }
        core.port_counts.received.add(&packet);
        if packet.body.is_response() {
            if let Some(qp) = self.qps.get_mut(number) {
                qp.receive_response(core, &packet);
                self.schedule.update(number, qp, qp.wants_turn());
            }
        } else {
            match (packet.service, self.qps.get_mut(number), self.dcts.get_mut(number)) {
                (Service::Dynamic(session), _, Some(dct)) => dct.receive(core, session, &packet),
                (_, Some(qp), _) => qp.receive_request(core, &mut packet),
                _ => {}
            }
            self.schedule.ask(number);
        }
        core.recycle(packet.payload);
    }

    /// Responds to the requests delivered since the last call.
    pub(crate) fn answer(&mut self) {
        let mut asked = std::mem::take(&mut self.schedule.asked);
        asked.drain(..).for_each(|number| self.respond(number));
        self.schedule.asked = asked;
    }

    /// Ends a step: stops the QPs whose CQ has failed, and lets no completion wait for a later one.
    pub(crate) fn finish(&mut self) {
        while let Some(qpn) = self.core.doomed.pop() {
            if let Some(qp) = self.qps.get_mut(qpn) {
                qp.fail(&mut self.core, Some(EventType::WQ_CATAS_ERROR));
            }
        }
        self.core.close_blocks();
    }

    /// Counts the packets that the fabric is about to take.
    pub(crate) fn count_departures(&mut self) {
        let Core { port, port_counts, outbox, .. } = &mut self.core;
        for packet in outbox {
            match packet.route.group() {
                _ if !port.up => port_counts.unsent.add(packet),
                Some(_) => port_counts.sent_to_groups.add(packet),
                None => port_counts.sent.add(packet),
            }
        }
    }

    /// The packets to be sent, for the fabric to take.
    pub(crate) fn outbox(&mut self) -> &mut Vec<Packet> {
        &mut self.core.outbox
    }
}
