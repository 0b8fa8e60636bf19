//! Where events wait for the user.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use crate::backend::Signal;
use crate::values::{Error, Event, Fault, Result, lock};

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
    events: VecDeque<Event>,
    /// By CQ number.
    subscribers: HashMap<u32, Arc<Signal>>,
    fault: Option<Fault>,
}

impl EventHub {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { readable: Signal::new()?, state: Mutex::default() })
    }

    pub(super) fn push(&self, event: Event) {
        let mut state = lock(&self.state);
        let full = state.events.len() >= CAPACITY;
        if state.fault.is_none() && !(full && state.events.back() == Some(&Event::Lost)) {
            state.events.push_back(if full { Event::Lost } else { event });
            self.readable.raise();
        }
    }

    pub(crate) fn take(&self) -> Result<Option<Event>> {
        let mut state = lock(&self.state);
        let event = state.events.pop_front();
        match state.fault {
            Some(fault) if event.is_none() => return Err(Error::Fatal(fault)),
            None if state.events.is_empty() => _ = self.readable.clear(),
            _ => {}
        }
        Ok(event)
    }

    /// Fails once the hub has been closed.
    pub(crate) fn check(&self) -> Result<()> {
        lock(&self.state).fault.map_or(Ok(()), |fault| Err(Error::Fatal(fault)))
    }

    /// Delivers the last event, and wakes everyone who waits for a completion.
    pub(super) fn close(&self, fault: Fault) {
        let mut state = lock(&self.state);
        if state.fault.is_none() {
            state.fault = Some(fault);
            state.events.push_back(Event::Fatal(fault));
            self.readable.raise();
            state.subscribers.values().for_each(|signal| signal.raise());
        }
    }

    pub(super) fn subscribe(&self, cqn: u32, signal: &Arc<Signal>) {
        lock(&self.state).subscribers.insert(cqn, signal.clone());
    }

    pub(super) fn unsubscribe(&self, cqn: u32) {
        lock(&self.state).subscribers.remove(&cqn);
    }

    pub(super) fn completed(&self, cqn: u32) {
        if let Some(signal) = lock(&self.state).subscribers.get(&cqn) {
            signal.raise();
        }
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
    use crate::backend::wait_readable;

    #[test]
    fn a_flood_keeps_the_oldest_events_and_says_that_some_were_lost() {
        let hub = EventHub::new().unwrap();
        let readable = || wait_readable(hub.as_fd(), Some(Instant::now())).unwrap();
        (0..2 * CAPACITY as u32).for_each(|qpn| hub.push(Event::QpFatal(qpn)));
        assert!(readable());

        let expected = (0..CAPACITY as u32).map(Event::QpFatal).chain([Event::Lost]);
        assert!(iter::from_fn(|| hub.take().unwrap()).eq(expected));
        assert!(!readable());
    }
}
