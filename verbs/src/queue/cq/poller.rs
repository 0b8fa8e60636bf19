//! Taking completions from a CQ, all at once or one by one.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use mlx5::raw::{self, CqRing};
use mlx5_prm::{Cqe64, CqeOpcode};

use super::completion::Outcome;
use crate::abi::ibv_wc;
use crate::queue::route::Route;

pub(crate) struct Poller {
    pub(super) queue: mlx5::Cq,
    /// CQEs that have left the ring, so that those of a dead QP could be picked out. They come first.
    backlog: VecDeque<Cqe64>,
    /// The completion that `ibv_wc_read_*` read. Its CQE is in the ring, or is `held`.
    pub(crate) current: Outcome,
    cqe: *const Cqe64,
    held: Box<Cqe64>,
    /// How many more empty polls there are before the thread yields; 0 is never.
    patience: u8,
    /// The [position](Poller::position) at the last event, if a completion waited then.
    at_event: Option<u64>,
}

// SAFETY: the pointer is into memory that the poller owns.
unsafe impl Send for Poller {}

/// A model runs on a thread of the program's, which a polling loop must not starve of the CPU.
const PATIENCE_ON_A_MODEL: u8 = 8;

impl Poller {
    pub(super) fn new(queue: mlx5::Cq, is_model: bool) -> Self {
        let (held, patience) =
            (Box::new(Cqe64::new()), if is_model { PATIENCE_ON_A_MODEL } else { 0 });
        Self {
            queue,
            backlog: VecDeque::new(),
            current: Outcome::default(),
            cqe: &*held,
            held,
            patience,
            at_event: None,
        }
    }

    #[inline(always)]
    pub(super) fn ring(&mut self) -> &mut CqRing {
        // SAFETY: only this polls and arms the CQ, and only this library's queues complete on it.
        unsafe { raw::cq_ring(&mut self.queue) }
    }

    /// Fills the start of `out`, and says how much of it.
    #[inline(always)]
    pub(crate) fn poll(&mut self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        if !self.backlog.is_empty() {
            return self.poll_backlog(out);
        }
        let (ring, room) = (self.ring(), out.len());
        let mut rest = out.iter_mut();
        while rest.len() > 0
            && let Some((cqe, _)) = ring.poll()
            && let Some(wc) = rest.next()
        {
            // SAFETY: the CQE was just polled, and an `ibv_wc` is only numbers, which are only written.
            unsafe { Outcome::take_into(cqe, &mut *wc.as_mut_ptr()) };
        }
        ring.publish();
        room - rest.len()
    }

    #[cold]
    #[inline(never)]
    fn poll_backlog(&mut self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        self.drain(out.len());
        let count = out.len().min(self.backlog.len());
        for (cqe, wc) in self.backlog.drain(..count).zip(out) {
            // SAFETY: the CQE has not been taken before.
            unsafe { Outcome::take_into(&cqe, wc.write(ibv_wc::default())) };
        }
        count
    }

    /// Makes the next completion the current one, and says whether there was one.
    #[inline(always)]
    pub(crate) fn advance(&mut self) -> bool {
        let cqe: *const Cqe64 = if self.backlog.is_empty() {
            let Some((cqe, _)) = self.ring().poll() else { return false };
            cqe
        } else {
            self.hold_oldest()
        };
        self.cqe = cqe;
        // SAFETY: the CQE was just polled, and stays until the ring is next polled or published.
        unsafe { self.current.take(&*cqe) };
        true
    }

    #[cold]
    #[inline(never)]
    fn hold_oldest(&mut self) -> &Cqe64 {
        *self.held = self.backlog.pop_front().unwrap_or_default();
        &self.held
    }

    /// The CQE of the current completion.
    ///
    /// # Safety
    ///
    /// The ring must not have been published since [`Poller::advance`].
    #[inline(always)]
    pub(crate) unsafe fn cqe(&self) -> &Cqe64 {
        // SAFETY: the device leaves the entry alone until then.
        unsafe { &*self.cqe }
    }

    #[inline(always)]
    pub(crate) fn publish(&mut self) {
        self.ring().publish();
    }

    /// Notes an empty poll, and says whether to yield the CPU once the lock is free.
    #[inline(always)]
    pub(crate) fn should_yield(&mut self) -> bool {
        let is_due = self.patience == 1;
        self.patience = if is_due { PATIENCE_ON_A_MODEL } else { self.patience.saturating_sub(1) };
        is_due
    }

    /// Moves CQEs from the ring to the backlog, until that has `most`.
    fn drain(&mut self, most: usize) {
        while self.backlog.len() < most
            && let Some((&cqe, _)) = self.ring().poll()
        {
            self.backlog.push_back(cqe);
        }
        self.publish();
    }

    /// Moves all that the ring has now to the backlog, and says how many completions wait.
    pub(super) fn drain_all(&mut self) -> usize {
        self.drain(self.backlog.len() + self.queue.memory().entries as usize);
        self.backlog.len()
    }

    /// A number that changes whenever the program takes a completion.
    fn position(&mut self) -> u64 {
        self.ring().polled().wrapping_sub(self.backlog.len() as u64)
    }

    /// Notes that the program has taken an event, which stands for the oldest completion.
    pub(super) fn heard(&mut self) {
        let is_waiting = !self.backlog.is_empty() || self.ring().has_entry();
        self.at_event = is_waiting.then(|| self.position());
    }

    /// Moves the oldest completions to the backlog, so that arming gives an event if any is unpolled.
    /// A card gives none for those that it had at its last event. But a model's come in bursts, of which
    /// a program that polls once for each event, as perftest did until 2023, would leave some for ever.
    pub(super) fn set_oldest_aside(&mut self) {
        self.drain(2);
    }

    /// Whether the backlog calls for an event. A program that arms before it polls must not hear twice
    /// of the completion that woke it, so that one is passed over.
    pub(super) fn has_news(&mut self, solicited_only: bool) -> bool {
        let is_first_known = Some(self.position()) == self.at_event;
        self.backlog.iter().skip(is_first_known.into()).any(|cqe| {
            let has_failed = matches!(cqe.opcode(), CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR);
            !solicited_only || has_failed || cqe.se()
        })
    }

    /// Takes out the CQEs of a queue that makes no more, and gives their WQEs back to its SRQ.
    pub(super) fn purge(&mut self, route: &Route) {
        self.drain_all();
        self.backlog.retain(|cqe| {
            let is_its = cqe.user_index() == route.user_index();
            if is_its && !matches!(cqe.opcode(), CqeOpcode::REQ | CqeOpcode::REQ_ERR) {
                // SAFETY: it is a receive's CQE of the route, which nothing else will take.
                unsafe { route.take_receive(cqe) };
            }
            !is_its
        });
    }
}
