//! Turning CQEs into completions.
//!
//! [`Poller::next`] is inlined, and has a short path for everything that succeeds in the ordinary
//! way. Each either takes the CQE or changes nothing, and leaves it to [`Poller::next_in_general`].

#![allow(unsafe_code)]

use std::hint::{cold_path, unreachable_unchecked};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode, WqeOpcode};
use zerocopy::{FromBytes, IntoBytes};

use super::completion::Completion;
use super::lending::Lender;
use super::mark::{Flags, Mark};
use super::message::Ticket;
use super::outcome::Outcome;
use super::receives::{Receiver, RecvTarget, kind};
use super::roster::Roster;
use super::routes::CqId;
use super::shelf::Shelf;
use super::tags::routes_of;
use super::tracker::Tracker;
use crate::device::Register;
use crate::ring::{CqRing, CqView, Cursor, Glance, Pass, opaque, prefetch};
use crate::values::CompletionError;

/// From this many queues on, their state is unlikely to stay in the cache between completions.
const CROWD: usize = 2048;

/// All of a completion but its CQE.
#[derive(Debug, Clone, Copy, Default)]
struct Found {
    cookie: u64,
    context: u64,
    pass: Option<Pass<Shelf>>,
    ticket: Ticket,
}

impl Found {
    #[inline(always)]
    fn plain(cookie: u64, context: u64) -> Self {
        Self { cookie, context, ..Self::default() }
    }

    #[inline(always)]
    fn lent(lender: &Lender, ticket: Ticket, context: u64) -> Self {
        Self { cookie: lender.cookie, context, pass: Some(lender.pass), ticket }
    }
}

#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct Poller {
    pub(crate) ring: CqRing,
    id: CqId,
    /// What the general path found last. Returned by value, it would share its place in memory
    /// with what the other paths find, and keep that out of registers.
    staged: (Found, Cqe64),
    roster: Arc<Roster>,
    _register: Register,
}

impl Poller {
    /// For the ring of CQ `number`, which is armed through `register`.
    pub(crate) fn new(view: CqView, number: u32, register: Register) -> Self {
        let memory = view.memory(number, register.page());
        // SAFETY: the poller keeps the register and, through the roster, the view. Nothing else
        // can have made a ring of a view that is given up here.
        let ring = unsafe { CqRing::new(memory) };
        let capacity = memory.entries - CqRing::SPARE;
        let roster = Roster::new(capacity, ring.consumed(), move |index| view.span(index));
        Self { ring, id: roster.id, staged: Default::default(), roster, _register: register }
    }

    pub(crate) fn roster(&self) -> Arc<Roster> {
        self.roster.clone()
    }

    /// # Safety
    ///
    /// `cursor` must be the ring's present one. It is so again afterwards.
    #[inline(always)]
    pub(crate) unsafe fn next(
        &mut self,
        cursor: &mut Cursor,
    ) -> Option<Result<Completion, CompletionError>> {
        if self.ring.is_window_done(*cursor) {
            cold_path();
            let is_open = self.next_window();
            *cursor = self.ring.cursor();
            if !is_open {
                return None;
            }
        }
        // SAFETY: the cursor is within its window, and the CQE is read only if it is written.
        let (found, cqe) = unsafe {
            let (at, glance) = (*cursor, self.ring.glance(*cursor));
            let found = if glance.is_sent(CqeFormat::PLAIN) {
                self.sent(self.ring.cqe(at)).map(|(_, found)| found)
            } else if glance.is_received(CqeFormat::PLAIN) {
                self.received(at, glance)
            } else if glance.is_unwritten() {
                return None;
            } else {
                self.with_data(at, glance)
            };
            if let Some(found) = found {
                self.ring.step(cursor);
                (found, self.ring.cqe(at))
            } else {
                cold_path();
                let outcome = self.next_in_general();
                *cursor = self.ring.cursor();
                if let Err(error) = outcome? {
                    return Some(Err(error));
                }
                (self.staged.0, &self.staged.1)
            }
        };
        Some(Ok(Completion::new(cqe, found.cookie, found.context, found.pass, found.ticket)))
    }

    /// # Safety
    ///
    /// `cqe` must be the ring's present one.
    #[inline(always)]
    unsafe fn sent(&self, cqe: &Cqe64) -> Option<(Mark, Found)> {
        let (route, _) = routes_of(cqe);
        if route.route.kind(self.id) != 0 {
            return None;
        }
        // SAFETY: the route leads from this CQ, whose CQE is not yet consumed.
        let target = unsafe { route.route.target() };
        let (mark, cookie) = target.complete(&route.freed, cqe)?;
        Some((mark, Found::plain(cookie, target.context)))
    }

    /// # Safety
    ///
    /// `at` must be the ring's present entry, and written.
    #[inline(always)]
    unsafe fn received(&self, at: Cursor, glance: Glance) -> Option<Found> {
        // SAFETY: the CQE is not yet consumed. A target is read only if the route has a kind for
        // this CQ, and is then of that kind.
        unsafe {
            let cqe = self.ring.cqe(at);
            let (_, route) = routes_of(cqe);
            let kind = route.kind(self.id);
            if kind == kind::LIST {
                let cookie = tracker(route.target()).complete_on_list(cqe.wqe_counter())?;
                return Some(Found::plain(cookie, route.target().context));
            }
            // Hides that these are comparisons of one value, of which the compiler would make a
            // jump table that costs each more than the comparisons do.
            let kind = opaque(kind);
            if kind == kind::CYCLIC {
                let cookie = tracker(route.target()).complete_oldest(cqe.wqe_counter())?;
                return Some(Found::plain(cookie, route.target().context));
            }
            let ticket = if matches!(kind, kind::INBOX_LIST | kind::INBOX_CYCLIC) {
                let may_stall = kind == kind::INBOX_CYCLIC;
                lender(route.target()).lend_whole(cqe, glance.is_write(), may_stall).ok()?
            } else if kind == kind::INBOX_BY_MESSAGE {
                let lender = lender(route.target());
                let (ticket, sent) = lender.lend_strides(cqe, glance.is_write(), false).ok()?;
                self.ring.set_len(at, sent);
                ticket
            } else {
                return None;
            };
            Some(Found::lent(lender(route.target()), ticket, route.target().context))
        }
    }

    /// Takes a reply or a message of up to 32 bytes that came in the CQE.
    ///
    /// # Safety
    ///
    /// As for [`Poller::received`].
    #[inline(always)]
    unsafe fn with_data(&self, at: Cursor, glance: Glance) -> Option<Found> {
        // SAFETY: as in `received`; and the ticket is new when the data is delivered.
        unsafe {
            let cqe = self.ring.cqe(at);
            let (data, len) = (cqe.scatter_32_ref(), cqe.byte_cnt().get());
            if glance.is_received(CqeFormat::SCATTER_32) {
                let (_, route) = routes_of(cqe);
                let kind = route.kind(self.id);
                if !matches!(kind, kind::INBOX_LIST | kind::INBOX_CYCLIC) || len > data.len() as u32
                {
                    return None;
                }
                let (lender, may_stall) = (lender(route.target()), kind == kind::INBOX_CYCLIC);
                let ticket = lender.lend_whole(cqe, glance.is_write(), may_stall).ok()?;
                lender.deliver(&ticket, data);
                return Some(Found::lent(lender, ticket, route.target().context));
            }
            let is_read = cqe.wqe_opcode() == WqeOpcode::RDMA_READ;
            if !glance.is_sent(CqeFormat::SCATTER_32) || (is_read && len > data.len() as u32) {
                return None;
            }
            let (mark, found) = self.sent(cqe)?;
            if !is_read {
                self.ring.set_len(at, atomic_len(mark));
            }
            Some(found)
        }
    }

    /// Starts the ring's next window, and says whether there is one.
    #[inline(never)]
    fn next_window(&mut self) -> bool {
        let is_open = self.ring.next_window().is_some();
        if self.roster.seats.load(Relaxed) >= CROWD {
            self.prefetch_window();
        }
        is_open
    }

    /// Asks for all the routes of a window at once and then for their entries, so that the cache
    /// misses overlap.
    #[inline(never)]
    fn prefetch_window(&self) {
        for cqe in self.ring.ahead() {
            match (cqe.opcode(), routes_of(cqe)) {
                (CqeOpcode::REQ, (send, _)) => prefetch(send),
                (_, (_, receive)) => prefetch(receive),
            }
        }
        for cqe in self.ring.ahead().filter(|cqe| cqe.opcode() == CqeOpcode::REQ) {
            // SAFETY: this is the CQ's poller, and the CQE is not yet consumed.
            if let Some(target) = unsafe { routes_of(cqe).0.route.follow(self.id) } {
                prefetch(target.entry(cqe));
            }
        }
    }

    /// Takes any CQE: errors, fillers, the driver's own requests, long data and packets too. A
    /// completion is left in `staged`.
    #[inline(never)]
    fn next_in_general(&mut self) -> Option<Result<(), CompletionError>> {
        loop {
            if self.ring.is_window_done(self.ring.cursor()) && !self.next_window() {
                return None;
            }
            let mut cursor = self.ring.cursor();
            // SAFETY: the cursor is the present one and within its window, and the entry is read
            // only if it is written.
            let outcome = unsafe {
                if self.ring.glance(cursor).is_unwritten() {
                    return None;
                }
                let outcome = self.take(self.ring.cqe(cursor), self.ring.data(cursor));
                if !matches!(outcome, Outcome::Later) {
                    self.ring.step(&mut cursor);
                }
                outcome
            };
            match outcome {
                Outcome::Done(()) => return Some(Ok(())),
                Outcome::Failed(error) => return Some(Err(error)),
                Outcome::Later => return None,
                Outcome::Silent => {}
            }
        }
    }

    /// # Safety
    ///
    /// `cqe` must be the ring's present one, and `data` its entry's.
    #[inline(always)]
    unsafe fn take(&mut self, cqe: &Cqe64, data: &[u8]) -> Outcome<()> {
        let ((sends, receives), (found, staged)) = (routes_of(cqe), &mut self.staged);
        // SAFETY: this is the CQ's poller, and the CQE is not yet consumed.
        let (send, receive) = unsafe { (sends.route.follow(self.id), receives.follow(self.id)) };
        let mut set_len = |len| *staged = cqe.with_byte_cnt(mlx5_prm::Bytes::new(len));
        let holds_data = cqe.format() != CqeFormat::PLAIN;
        let outcome = match (cqe.opcode(), send, receive) {
            _ if cqe.format() == CqeFormat::COMPRESSED => {
                Outcome::corrupt(cqe, "it is compressed, and no block that this CQ can have")
            }
            (_, None, None) => Outcome::corrupt(cqe, "it names no queue of this CQ"),
            (CqeOpcode::REQ, Some(target), _) => {
                let len = match cqe.wqe_opcode() {
                    _ if !holds_data => cqe.byte_cnt().get(),
                    WqeOpcode::RDMA_READ => cqe.byte_cnt().get(),
                    _ => atomic_len(target.entry(cqe).mark()),
                };
                if holds_data && (data.is_empty() || len as usize > data.len()) {
                    return Outcome::corrupt(cqe, "it claims more data than it holds");
                }
                set_len(len);
                let mut ticket = Ticket::default();
                // A long reply takes the ticket's place, and runs on into the CQE after it.
                if let Ok((start, rest)) = Ticket::read_from_prefix(data)
                    && !rest.is_empty()
                {
                    ticket = start;
                    staged.as_mut_bytes()[..rest.len()].copy_from_slice(rest);
                }
                let done = |cookie| Found { ticket, ..Found::plain(cookie, target.context) };
                target.succeed(&sends.freed, cqe).map(done)
            }
            (CqeOpcode::REQ_ERR, Some(target), _) => {
                target.fail(&sends.freed, cqe).in_context(target.context)
            }
            (CqeOpcode::RESP_ERR, _, Some(RecvTarget { queue, context })) => {
                let cookie = match queue {
                    Receiver::Lent(lender) => lender.waste(cqe).map(|()| lender.cookie),
                    Receiver::Posted(tracker) => complete(tracker, cqe),
                };
                let error = |cookie| CompletionError::of_receive(cqe).with_cookie(cookie);
                cookie.and_then(|cookie| Outcome::Failed(error(cookie))).in_context(*context)
            }
            (opcode, _, Some(RecvTarget { queue, context })) if is_receive(opcode) => match queue {
                Receiver::Lent(lender) => lender.succeed(cqe, data).map(|(ticket, sent)| {
                    set_len(sent);
                    Found::lent(lender, ticket, *context)
                }),
                Receiver::Posted(_) if holds_data => {
                    Outcome::corrupt(cqe, "it holds data, which its queue did not ask for")
                }
                Receiver::Posted(tracker) => {
                    *staged = *cqe;
                    complete(tracker, cqe).map(|cookie| Found::plain(cookie, *context))
                }
            },
            (CqeOpcode::REQ | CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR, ..) => Outcome::stray(cqe),
            (opcode, ..) if is_receive(opcode) => Outcome::stray(cqe),
            _ => Outcome::corrupt(cqe, "its opcode is none that was asked for"),
        };
        outcome.map(|done| *found = done)
    }
}

#[inline(always)]
fn complete(tracker: &Tracker, cqe: &Cqe64) -> Outcome<u64> {
    tracker.complete(cqe.wqe_counter()).map_or_else(|| Outcome::stray(cqe), Outcome::Done)
}

#[inline(always)]
fn is_receive(opcode: CqeOpcode) -> bool {
    use CqeOpcode as Op;
    matches!(opcode, Op::RESP_SEND | Op::RESP_SEND_IMM | Op::RESP_SEND_INV | Op::RESP_WR_IMM)
}

/// The bytes of an atomic's reply.
#[inline(always)]
fn atomic_len(mark: Mark) -> u32 {
    if mark.has(Flags::NARROW) { 4 } else { 8 }
}

/// # Safety
///
/// The target's kind must be one that takes the user's buffers.
#[inline(always)]
unsafe fn tracker(target: &RecvTarget) -> &Tracker {
    // SAFETY: `Receiver::kind` gives those kinds only for this variant.
    let Receiver::Posted(tracker) = &target.queue else { unsafe { unreachable_unchecked() } };
    tracker
}

/// # Safety
///
/// The target's kind must be an inbox's.
#[inline(always)]
unsafe fn lender(target: &RecvTarget) -> &Lender {
    // SAFETY: `Receiver::kind` gives those kinds only for this variant.
    let Receiver::Lent(lender) = &target.queue else { unsafe { unreachable_unchecked() } };
    lender
}
