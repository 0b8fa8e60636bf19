//! Where events wait for the user, each charged to the queue that raised it.
//!
//! The device names a queue only by its number, which the next queue may get at once. So a back
//! end collects all pending events after it has created or destroyed a queue, and only then calls
//! [`EventHub::enter`] or [`EventHub::leave`]. A new queue raises nothing before it has entered.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use super::signal::Signal;
use crate::values::{Error, Event, Fault, Notice, Result, Subject, lock};

/// How many unread events are kept.
const CAPACITY: usize = 1 << 14;

#[derive(Debug)]
pub(crate) struct EventHub {
    /// Raised exactly while `take` has something to say. Changed only under the lock.
    readable: Signal,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Each with the `life` and the context of its queue's [`Holder`] when it came.
    events: VecDeque<(Event, Option<(u64, u64)>)>,
    holders: HashMap<Subject, Holder>,
    /// By CQ number.
    subscribers: HashMap<u32, Arc<Signal>>,
    /// The latest `life` given out.
    lives: u64,
    /// Queues up to this `life` may have lost an event before it got here.
    lossy_until: u64,
    /// How often that has happened.
    losses: u64,
    /// A last-receive event failed to come, and none has come since.
    withholds_last_receives: bool,
    port_changes: u64,
    fault: Option<Fault>,
}

/// The latest queue to have a number. It is kept while the queue lives or the number has events.
#[derive(Debug)]
struct Holder {
    /// Its [`Ticket`]'s; `None` once it has been destroyed.
    serial: Option<u64>,
    /// Changes when the queue is reset, too.
    life: u64,
    context: u64,
    unread: u32,
    took_last_receive: bool,
    reports_establishment: bool,
    /// The event with which a CQ stopped.
    stop: Option<Event>,
}

/// Tells a queue from the others that have had, or will have, its number.
#[derive(Debug, Clone, Copy)]
pub(super) struct Ticket {
    pub(super) subject: Subject,
    serial: u64,
}

/// What is known of a QP's [`Event::QpLastReceive`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastReceive {
    Came,
    Expected,
    /// It may have been lost, or firmware may not give us any.
    Doubtful,
}

impl EventHub {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { readable: Signal::new()?, state: Mutex::default() })
    }

    /// From now on, events with this number are about a new queue.
    pub(super) fn enter(&self, subject: Subject) -> Ticket {
        let mut state = lock(&self.state);
        let life = state.next_life();
        let unread = state.forget(subject).map_or(0, |earlier| earlier.unread);
        let holder = Holder {
            serial: Some(life),
            life,
            context: 0,
            unread,
            took_last_receive: false,
            reports_establishment: false,
            stop: None,
        };
        state.holders.insert(subject, holder);
        Ticket { subject, serial: life }
    }

    /// The queue has been destroyed. Another thread may have entered its heir already.
    pub(super) fn leave(&self, Ticket { subject, serial }: Ticket) {
        let mut state = lock(&self.state);
        if state.holders.get(&subject).is_some_and(|holder| holder.serial == Some(serial))
            && let Some(holder) = state.forget(subject).filter(|holder| holder.unread > 0)
        {
            state.holders.insert(subject, Holder { serial: None, ..holder });
        }
    }

    pub(crate) fn set_context(&self, subject: Subject, context: u64) {
        lock(&self.state).holders.entry(subject).and_modify(|holder| holder.context = context);
    }

    pub(crate) fn report_establishment(&self, qpn: u32) {
        let mut state = lock(&self.state);
        state.holders.entry(Subject::Qp(qpn)).and_modify(|it| it.reports_establishment = true);
    }

    /// The queue has been reset, so the events that have come are of its earlier life.
    pub(crate) fn renew(&self, subject: Subject) {
        let mut state = lock(&self.state);
        let life = state.next_life();
        if let Some(holder) = state.holders.get_mut(&subject) {
            (holder.life, holder.took_last_receive) = (life, false);
        }
    }

    /// `Event::Lost` stands for events that were dropped before they got here.
    pub(super) fn push(&self, event: Event) {
        let state = &mut *lock(&self.state);
        let mut holder = event.subject().and_then(|subject| state.holders.get_mut(&subject));
        match event {
            Event::QpEstablished(_)
                if !holder.as_ref().is_some_and(|it| it.reports_establishment) =>
            {
                return;
            }
            Event::QpLastReceive(_) => {
                holder.iter_mut().for_each(|holder| holder.took_last_receive = true);
                state.withholds_last_receives = false;
            }
            Event::CqOverrun(cqn) | Event::CqFatal(cqn) => {
                holder.iter_mut().for_each(|holder| holder.stop = Some(event));
                state.subscribers.get(&cqn).inspect(|signal| signal.raise());
            }
            Event::Lost => {
                state.lossy_until = state.lives;
                state.losses += 1;
                state.port_changes += 1;
                // A sleeper must find out whether its CQ has stopped.
                state.subscribers.values().for_each(|signal| signal.raise());
            }
            Event::PortActive | Event::PortDown | Event::PortChanged => state.port_changes += 1,
            _ => {}
        }
        let lost = event == Event::Lost || state.events.len() >= CAPACITY;
        if state.fault.is_some() || lost && state.events.back() == Some(&(Event::Lost, None)) {
            return;
        }
        state.events.push_back(match holder {
            _ if lost => (Event::Lost, None),
            Some(holder) => {
                holder.unread += 1;
                (event, Some((holder.life, holder.context)))
            }
            None => (event, None),
        });
        if state.events.len() == 1 {
            self.readable.raise();
        }
    }

    pub(crate) fn take(&self) -> Result<Option<Notice>> {
        let mut state = lock(&self.state);
        let notice = state.pop();
        match state.fault {
            Some(fault) if notice.is_none() => return Err(Error::Fatal(fault)),
            None if state.events.is_empty() => _ = self.readable.clear(),
            _ => {}
        }
        Ok(notice)
    }

    pub(crate) fn last_receive(&self, qpn: u32) -> LastReceive {
        let state = lock(&self.state);
        match state.holders.get(&Subject::Qp(qpn)) {
            Some(holder) if holder.took_last_receive => LastReceive::Came,
            Some(holder) if holder.life > state.lossy_until && !state.withholds_last_receives => {
                LastReceive::Expected
            }
            _ => LastReceive::Doubtful,
        }
    }

    /// An expected last-receive event has not come.
    pub(crate) fn doubt_last_receives(&self) {
        lock(&self.state).withholds_last_receives = true;
    }

    /// A number that changes whenever the port may have.
    pub(crate) fn port_changes(&self) -> u64 {
        lock(&self.state).port_changes
    }

    /// Fails once the hub has been closed.
    pub(crate) fn check(&self) -> Result<()> {
        lock(&self.state).fault.map_or(Ok(()), |fault| Err(Error::Fatal(fault)))
    }

    /// Fails too once an event has said that this CQ has stopped. Otherwise it gives a number that
    /// grows whenever such an event may have been lost.
    pub(crate) fn check_cq(&self, cq: u32) -> Result<u64> {
        let state = lock(&self.state);
        match (state.fault, state.holders.get(&Subject::Cq(cq)).and_then(|holder| holder.stop)) {
            (Some(fault), _) => Err(Error::Fatal(fault)),
            (None, Some(Event::CqOverrun(_))) => Err(Error::CqOverrun { cq }),
            (None, Some(_)) => Err(Error::CqFatal { cq }),
            (None, None) => Ok(state.losses),
        }
    }

    /// Delivers the last event, and wakes everyone who waits for a completion.
    pub(super) fn close(&self, fault: Fault) {
        let mut state = lock(&self.state);
        if state.fault.is_none() {
            state.fault = Some(fault);
            state.events.push_back((Event::Fatal(fault), None));
            self.readable.raise();
            state.subscribers.values().for_each(|signal| signal.raise());
        }
    }

    /// Lasts until the CQ leaves.
    pub(super) fn subscribe(&self, cq: Ticket, signal: &Arc<Signal>) {
        if let Subject::Cq(cqn) = cq.subject {
            lock(&self.state).subscribers.insert(cqn, signal.clone());
        }
    }

    pub(super) fn completed(&self, cqn: u32) {
        if let Some(signal) = lock(&self.state).subscribers.get(&cqn) {
            signal.raise();
        }
    }

    /// Some completion events may have been lost, so every CQ must be looked at.
    pub(super) fn wake_all(&self) {
        lock(&self.state).subscribers.values().for_each(|signal| signal.raise());
    }
}

impl State {
    fn next_life(&mut self) -> u64 {
        self.lives += 1;
        self.lives
    }

    fn forget(&mut self, subject: Subject) -> Option<Holder> {
        if let Subject::Cq(cqn) = subject {
            self.subscribers.remove(&cqn);
        }
        self.holders.remove(&subject)
    }

    fn pop(&mut self) -> Option<Notice> {
        let (event, charge) = self.events.pop_front()?;
        let Some((subject, (life, context))) = event.subject().zip(charge) else {
            return Some(Notice { event, context: 0, outdated: false });
        };
        let holder = self.holders.get_mut(&subject).expect("unread events keep their holder");
        let outdated = holder.life != life;
        holder.unread -= 1;
        if holder.unread == 0 && holder.serial.is_none() {
            self.holders.remove(&subject);
        }
        Some(Notice { event, context, outdated })
    }
}

impl AsFd for EventHub {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readable.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::iter;
    use std::time::Instant;

    use super::*;
    use crate::backend::signal::wait_readable;

    fn taken(hub: &EventHub) -> impl Iterator<Item = Notice> {
        iter::from_fn(|| hub.take().unwrap())
    }

    #[test]
    fn a_flood_keeps_the_oldest_events_and_says_that_some_were_lost() {
        let hub = EventHub::new().unwrap();
        let readable = || wait_readable(hub.as_fd(), Some(Instant::now())).unwrap();
        (0..2 * CAPACITY as u32).for_each(|qpn| hub.push(Event::QpFatal(qpn)));
        assert!(readable());

        let expected = (0..CAPACITY as u32).map(Event::QpFatal).chain([Event::Lost]);
        assert!(taken(&hub).map(|notice| notice.event).eq(expected));
        assert!(!readable());
    }

    #[test]
    fn a_queue_that_leaves_after_its_heir_has_entered_takes_nothing_from_it() {
        let (hub, signal) = (EventHub::new().unwrap(), Arc::new(Signal::new().unwrap()));
        let old = hub.enter(Subject::Cq(5));
        hub.set_context(old.subject, 1);
        hub.push(Event::CqFatal(5));
        let heir = hub.enter(Subject::Cq(5));
        hub.set_context(heir.subject, 2);
        hub.subscribe(heir, &signal);
        hub.leave(old);

        hub.completed(5);
        assert_eq!(signal.clear(), 1);
        hub.check_cq(5).unwrap();
        hub.push(Event::CqOverrun(5));
        hub.leave(heir);
        assert!(taken(&hub).map(|it| (it.context, it.outdated)).eq([(1, true), (2, false)]));
        let state = lock(&hub.state);
        assert!(state.holders.is_empty() && state.subscribers.is_empty());
    }
}
