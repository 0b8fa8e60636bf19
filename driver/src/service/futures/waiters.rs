//! Who waits for what on one CQ. Nothing here allocates once the tables have grown to the load.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::task::{Poll, Waker};

use crate::tracking::{Completion, SendProgress, Serial};
use crate::values::{CompletionError, Error, Result};

type Outcome = Result<Completion, CompletionError>;

/// Set in the cookie of every future's request, above a count of its slot's uses and the slot's index.
const OURS: u64 = 1 << 63;
const USE: u64 = 1 << u32::BITS;

#[derive(Debug)]
struct Slot {
    /// Of the ticket that has it, or that will have it next.
    cookie: u64,
    outcome: Option<Outcome>,
    waker: Option<Waker>,
}

/// The completions of one context that belong to no future.
#[derive(Debug, Default)]
pub(super) struct Stream {
    outcomes: VecDeque<Outcome>,
    backlog: usize,
    /// Whether one has found the backlog full. No later one is kept, so the reader meets no gap.
    has_overflowed: bool,
    waker: Option<Waker>,
}

/// A ticket whose send queue was full when it had got as far as `seen`.
#[derive(Debug)]
pub(super) struct Blocked {
    pub(super) cookie: u64,
    pub(super) progress: SendProgress,
    pub(super) seen: Serial,
}

/// Wakers and completions leave it before they are woken or dropped, since that may run code which
/// needs its lock.
#[derive(Debug, Default)]
pub(super) struct Waiters {
    slots: Vec<Slot>,
    free: Vec<u32>,
    blocked: Vec<Blocked>,
    streams: HashMap<u64, Stream>,
    /// Why nothing more will complete.
    stop: Option<Error>,
}

/// What to do once the lock is released.
#[derive(Debug, Default)]
pub(super) struct Chores {
    wake: Vec<Waker>,
    unwanted: Vec<Outcome>,
}

impl Chores {
    pub(super) fn run(&mut self) {
        self.unwanted.clear();
        self.wake.drain(..).for_each(Waker::wake);
    }
}

/// A waker that was replaced, for the caller to drop.
type Replaced = Option<Waker>;

fn remember(place: &mut Option<Waker>, waker: &Waker) -> Replaced {
    if place.as_ref().is_some_and(|known| known.will_wake(waker)) {
        return None;
    }
    place.replace(waker.clone())
}

#[cold]
fn again(error: &Error) -> Error {
    match error {
        Error::Fatal(fault) => Error::Fatal(*fault),
        Error::Forked => Error::Forked,
        Error::CqOverrun { cq } => Error::CqOverrun { cq: *cq },
        Error::CqFatal { cq } => Error::CqFatal { cq: *cq },
        other => Error::io("wait for completions")(io::Error::other(other.to_string())),
    }
}

impl Waiters {
    /// Why nothing more will complete, once for each who asks.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.stop.as_ref().map_or(Ok(()), |why| Err(again(why)))
    }

    pub(super) fn stop(&mut self, why: Error, chores: &mut Chores) {
        self.stop.get_or_insert(why);
        chores.wake.extend(self.slots.iter_mut().filter_map(|slot| slot.waker.take()));
        chores.wake.extend(self.streams.values_mut().filter_map(|stream| stream.waker.take()));
    }

    /// Takes a slot, in which `waker` [sleeps](Waiters::sleep), and gives the cookie that leads to it.
    #[inline]
    pub(super) fn issue(&mut self, waker: &Waker) -> Result<u64> {
        self.check()?;
        let index = self.free.pop().map_or(self.slots.len(), |index| index as usize);
        if index == self.slots.len() {
            self.slots.push(Slot { cookie: OURS | index as u64, outcome: None, waker: None });
        }
        let slot = &mut self.slots[index];
        slot.waker = Some(waker.clone());
        Ok(slot.cookie)
    }

    #[inline]
    fn slot(&mut self, cookie: u64) -> Option<&mut Slot> {
        self.slots.get_mut(cookie as u32 as usize).filter(|slot| slot.cookie == cookie)
    }

    /// Frees a ticket's slot. A completion that comes for it later finds another cookie there.
    #[inline]
    pub(super) fn retire(&mut self, cookie: u64) -> (Option<Outcome>, Replaced) {
        self.free.push(cookie as u32);
        let slot = self.slot(cookie).expect("a ticket is retired once");
        slot.cookie = cookie.wrapping_add(USE) | OURS;
        (slot.outcome.take(), slot.waker.take())
    }

    #[inline]
    pub(super) fn is_complete(&mut self, cookie: u64) -> bool {
        self.slot(cookie).is_some_and(|slot| slot.outcome.is_some())
    }

    /// Has `waker` woken at the ticket's completion, when its queue has room, or at a stop.
    pub(super) fn sleep(&mut self, cookie: u64, waker: &Waker) -> Result<Replaced> {
        self.check()?;
        Ok(remember(&mut self.slot(cookie).expect("the ticket is live").waker, waker))
    }

    pub(super) fn block(&mut self, blocked: Blocked) {
        // Those whose futures were dropped would else pile up while nothing completes.
        if self.blocked.len() == self.blocked.capacity() {
            let slots = &self.slots;
            self.blocked.retain(|it| slots[it.cookie as u32 as usize].cookie == it.cookie);
        }
        self.blocked.push(blocked);
    }

    /// Wakes those whose queues have moved on. That can happen with no completion to see, since
    /// the driver has requests of its own.
    pub(super) fn unblock(&mut self, chores: &mut Chores) {
        let Self { slots, blocked, .. } = self;
        blocked.retain(|Blocked { cookie, progress, seen }| {
            let slot = &mut slots[*cookie as u32 as usize];
            let (is_live, is_full) = (slot.cookie == *cookie, progress.completed() == *seen);
            if is_live && !is_full {
                chores.wake.extend(slot.waker.take());
            }
            is_live && is_full
        });
    }

    /// Says whether the context was free.
    pub(super) fn subscribe(&mut self, context: u64, backlog: usize) -> bool {
        let Entry::Vacant(entry) = self.streams.entry(context) else { return false };
        entry.insert(Stream { backlog, ..Stream::default() });
        true
    }

    pub(super) fn unsubscribe(&mut self, context: u64) -> Option<Stream> {
        self.streams.remove(&context)
    }

    pub(super) fn next(
        &mut self,
        context: u64,
        waker: &Waker,
    ) -> (Poll<Result<Completion>>, Replaced) {
        let stream = self.streams.get_mut(&context).expect("the context is subscribed to");
        if let Some(outcome) = stream.outcomes.pop_front() {
            return (Poll::Ready(outcome.map_err(Error::from)), None);
        }
        if stream.has_overflowed {
            let most = stream.backlog as u64;
            let error = Error::over_limit("the number of unread completions", most + 1, most, None);
            return (Poll::Ready(Err(error)), None);
        }
        let replaced = remember(&mut stream.waker, waker);
        (self.check().err().map_or(Poll::Pending, |error| Poll::Ready(Err(error))), replaced)
    }

    #[inline]
    pub(super) fn deliver(&mut self, outcome: Outcome, chores: &mut Chores) {
        let (cookie, context) = match &outcome {
            Ok(done) => (done.is_request().then(|| done.cookie()), done.context()),
            Err(error) => match error.context() {
                Some(context) => (error.cookie().filter(|_| !error.is_receive()), context),
                // Some request may now never complete, and there is no telling which.
                None => return self.stop(error.clone().into(), chores),
            },
        };
        let waker = match cookie.filter(|cookie| cookie & OURS != 0) {
            Some(cookie) => match self.slot(cookie).filter(|slot| slot.outcome.is_none()) {
                Some(slot) => {
                    slot.outcome = Some(outcome);
                    slot.waker.take()
                }
                None => return chores.unwanted.push(outcome),
            },
            None => match self.streams.get_mut(&context) {
                Some(stream) => {
                    stream.has_overflowed |= stream.outcomes.len() == stream.backlog;
                    match stream.has_overflowed {
                        false => stream.outcomes.push_back(outcome),
                        true => chores.unwanted.push(outcome),
                    }
                    stream.waker.take()
                }
                None => return chores.unwanted.push(outcome),
            },
        };
        chores.wake.extend(waker);
    }
}
