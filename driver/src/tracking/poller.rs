//! Turning CQEs into completions.
//!
//! [`Poller::next`] is inlined, and has a short path for everything that succeeds in the ordinary
//! way. Each either takes the CQE or changes nothing, and leaves it to [`Poller::next_in_general`].

#![allow(unsafe_code)]

use std::hint::{cold_path, unreachable_unchecked};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode, WqeOpcode};
use zerocopy::{FromBytes, IntoBytes};

use super::completion::{Completion, Found, Len};
use super::lending::Lender;
use super::loan::Loan;
use super::mark::{Flags, Mark};
use super::outcome::Outcome;
use super::receives::{Receiver, RecvTarget, kind};
use super::roster::Roster;
use super::routes::{CqId, Route};
use super::tags::Directory;
use super::tracker::Tracker;
use crate::device::{DmaBuffer, Record, Register};
use crate::ring::{CqRing, CqView, Cursor, Lead, opaque, prefetch, scaled_counter};
use crate::values::{CompletionError, Error};

/// From this many queues on, their state is unlikely to stay in the cache between completions.
const CROWD: usize = 2048;
/// With fewer, the poller counts them again after this many of the ring's windows.
const QUIET_WINDOWS: usize = 64;

/// Calls `function` by way of a copy of this in the caller's crate. A direct call to another crate
/// takes an address from a table, which the compiler would keep in a register all through the loop.
#[cold]
#[inline(never)]
fn outlined<R>(poller: &mut Poller, function: impl FnOnce(&mut Poller) -> R) -> R {
    function(poller)
}

#[inline(always)]
fn lent(lender: &Lender, loan: Loan, context: u64, len: u32) -> Found {
    Found {
        cookie: lender.cookie,
        context,
        len: Len::new(len),
        pass: Some(lender.pass),
        loan,
        lead: Lead::anything(),
    }
}

#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Poller {
    pub(crate) ring: CqRing,
    id: CqId,
    /// What the general path found last. Returned by value, it would share its place in memory
    /// with what the other paths find, and keep that out of registers.
    staged: (Found, Cqe64),
    roster: Arc<Roster>,
    _register: Register,
    directory: Directory,
}

impl Poller {
    /// For the ring of CQ `number`, which is armed through `register`.
    pub(crate) fn new(mut view: CqView, number: u32, register: Register) -> Self {
        // SAFETY: the poller keeps the register and, through the roster, the view.
        let ring = unsafe { view.start(number, register.page()) };
        let roster = Roster::new(ring.memory().entries - CqRing::SPARE, view);
        Self {
            ring,
            id: roster.id,
            staged: (Found::plain(0, 0, 0), Cqe64::new()),
            roster,
            _register: register,
            directory: Directory::new(),
        }
    }

    pub(crate) fn roster(&self) -> Arc<Roster> {
        self.roster.clone()
    }

    /// Goes on in the ring that fills `buffer`, which is new, once `command` has given it to the
    /// device. `record` is the CQ's.
    pub(crate) fn resize(
        &mut self,
        (buffer, record): (DmaBuffer, Record),
        command: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        /// Linux does not wait at all for the entry that ends the old ring.
        const PATIENCE: Duration = Duration::from_secs(1);

        let Self { ring, roster, .. } = self;
        ring.publish();
        let entries = (buffer.len() / ring.memory().entry_bytes) as u32;
        // SAFETY: only `command` tells the device of the buffer.
        let view = unsafe { CqView::after(ring, buffer, record) };
        roster.resize(entries - CqRing::SPARE, || {
            command()?;
            let start = Instant::now();
            // SAFETY: the roster keeps other threads away, and then keeps the view for the poller.
            while !unsafe { view.take_over(ring) } {
                if start.elapsed() > PATIENCE {
                    return Err(Error::Timeout {
                        operation: "resizing a CQ".into(),
                        after: PATIENCE,
                    });
                }
                thread::sleep(Duration::from_millis(1));
            }
            Ok(view)
        })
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
            let is_open = outlined(self, Self::next_window);
            *cursor = self.ring.cursor();
            if !is_open {
                return None;
            }
        }
        let at = *cursor;
        // Each path ends by itself, so that in a caller's loop the compiler can lead those that
        // have no message past the test for one.
        macro_rules! attempt {
            ($found:expr) => {
                if let Some(found) = $found {
                    self.ring.step(cursor);
                    break (found, self.ring.cqe(at));
                }
            };
        }
        // SAFETY: the cursor is within its window, and the CQE is read only if it is written. A
        // target is read only if its route has a kind for this CQ, and is then of that kind.
        #[expect(clippy::never_loop, reason = "a macro cannot name a label outside it")]
        let (found, cqe) = unsafe {
            loop {
                let glance = self.ring.glance(at);
                if glance.is_sent(CqeFormat::PLAIN) {
                    attempt!(self.sent(self.ring.cqe(at)).map(|(_, found)| found));
                } else if glance.is_received(CqeFormat::PLAIN) {
                    let cqe = self.ring.cqe(at);
                    let route = self.directory.recv_route(cqe);
                    let posted =
                        |cookie| Found::plain(cookie, route.target().context, cqe.byte_cnt().get());
                    // Opaque, or the compiler would make a jump table, which costs each kind more.
                    let kind = route.kind(self.id);
                    if kind == kind::LIST {
                        attempt!(
                            tracker(route.target())
                                .complete_on_list(scaled_counter(cqe))
                                .map(posted)
                        );
                    } else if opaque(kind) == kind::CYCLIC {
                        attempt!(
                            tracker(route.target())
                                .complete_oldest(scaled_counter(cqe))
                                .map(posted)
                        );
                    } else {
                        attempt!(self.message(at, route, kind));
                    }
                } else if glance.is_unwritten() {
                    return None;
                } else if glance.is_received(CqeFormat::SCATTER_32) {
                    attempt!(self.short_message(self.ring.cqe(at)));
                } else if glance.is_sent(CqeFormat::SCATTER_32) {
                    attempt!(self.short_reply(self.ring.cqe(at)));
                }
                cold_path();
                // The cursor is still the present one, and within its window.
                let outcome = outlined(self, |poller| match poller.stage_receive() {
                    Some(()) => Some(Ok(())),
                    None => poller.next_lent_or_in_general(),
                });
                *cursor = self.ring.cursor();
                if let Err(error) = outcome? {
                    return Some(Err(error));
                }
                break (self.staged.0, &self.staged.1);
            }
        };
        Some(Ok(Completion::new(found, cqe)))
    }

    /// # Safety
    ///
    /// `cqe` must be the ring's present one.
    #[inline(always)]
    unsafe fn sent(&self, cqe: &Cqe64) -> Option<(Mark, Found)> {
        let route = self.directory.send_route(cqe);
        if !route.route.is_plain(self.id) {
            return None;
        }
        // SAFETY: the route leads from this CQ, whose CQE is not yet consumed.
        let target = unsafe { route.route.target() };
        let (mark, cookie) = target.complete(&route.freed, cqe)?;
        Some((mark, Found::plain(cookie, target.context, cqe.byte_cnt().get())))
    }

    /// Takes a message that lies in an inbox's buffer.
    ///
    /// # Safety
    ///
    /// `at` must be the ring's present entry, and written; `kind` must be that of its `route`.
    #[inline(always)]
    unsafe fn message(&self, at: Cursor, route: &Route<RecvTarget>, kind: u64) -> Option<Found> {
        // SAFETY: the CQE is not yet consumed. The target is read only if the route has an inbox's
        // kind for this CQ.
        unsafe {
            let cqe = self.ring.cqe(at);
            if kind == kind::INBOX {
                let (lender, len) = (lender(route.target()), cqe.byte_cnt().get());
                let loan = lender.fits(cqe).then(|| lender.lend_whole(cqe, true))?.ok()?;
                return Some(lent(lender, loan, route.target().context, len));
            }
            if opaque(kind) != kind::INBOX_BY_MESSAGE || cqe.opcode() == CqeOpcode::RESP_WR_IMM {
                return None;
            }
            let lender = lender(route.target());
            let (loan, len) = lender.lend_some_strides(cqe)?;
            self.ring.set_len(at, len);
            Some(lent(lender, loan, route.target().context, len))
        }
    }

    /// Takes a message of up to 32 bytes that came in the CQE.
    ///
    /// # Safety
    ///
    /// `cqe` must be the ring's present one.
    #[inline(always)]
    unsafe fn short_message(&self, cqe: &Cqe64) -> Option<Found> {
        let (route, len) = (self.directory.recv_route(cqe), cqe.byte_cnt().get());
        if route.kind(self.id) != kind::INBOX {
            return None;
        }
        // SAFETY: as in `message`; and the loan is new, of a buffer that holds all of the data.
        unsafe {
            let lender = lender(route.target());
            let loan = (len < lender.small).then(|| lender.lend_whole(cqe, true))?.ok()?;
            lender.deliver(loan, cqe.scatter_32_ref());
            Some(lent(lender, loan, route.target().context, len))
        }
    }

    /// Takes a read or atomic whose reply of up to 32 bytes came in the CQE.
    ///
    /// # Safety
    ///
    /// `cqe` must be the ring's present one.
    #[inline(always)]
    unsafe fn short_reply(&self, cqe: &Cqe64) -> Option<Found> {
        let is_read = cqe.wqe_opcode() == WqeOpcode::RDMA_READ;
        if is_read && cqe.byte_cnt().get() > Cqe64::SCATTER_32.count() as u32 {
            return None;
        }
        // SAFETY: `cqe` is the present one.
        let (mark, found) = unsafe { self.sent(cqe) }?;
        Some(if is_read { found } else { Found { len: Len::new(atomic_len(mark)), ..found } })
    }

    /// Starts the ring's next window, and says whether there is one.
    #[inline(always)]
    fn next_window(&mut self) -> bool {
        self.ring.next_window_unless_paused() || self.next_window_in_general()
    }

    #[inline(never)]
    fn next_window_in_general(&mut self) -> bool {
        let is_crowded = self.roster.seats.load(Relaxed) >= CROWD;
        let is_open = self.ring.next_window(if is_crowded { 1 } else { QUIET_WINDOWS }).is_some();
        if is_crowded {
            self.prefetch_window();
        }
        is_open
    }

    /// Asks for all the routes of a window at once and then for their entries, so that the cache
    /// misses overlap.
    #[inline(never)]
    fn prefetch_window(&self) {
        let (mut sends, mut count) = ([None; CqRing::WINDOW], 0);
        for cqe in self.ring.ahead() {
            if cqe.opcode() == CqeOpcode::REQ {
                let route = &self.directory.send_route(cqe).route;
                prefetch(route);
                sends[count] = Some((route, cqe));
                count += 1;
            } else {
                prefetch(self.directory.recv_route(cqe));
            }
        }
        for (route, cqe) in sends.into_iter().map_while(|send| send) {
            if route.is_plain(self.id) {
                // SAFETY: the route leads from this CQ, whose CQE is not yet consumed.
                prefetch(unsafe { route.target() }.entry(cqe));
            }
        }
    }

    /// Takes a packet, a message that ends its buffer, or a receive of a cyclic ring that is out of
    /// order, and leaves it in `staged`. These need too many registers to be inlined into a caller's
    /// loop, but are the rule on some queues.
    ///
    /// # Safety
    ///
    /// The ring's cursor must be within its window.
    #[inline(always)]
    unsafe fn stage_receive(&mut self) -> Option<()> {
        let mut cursor = self.ring.cursor();
        // SAFETY: the CQE is read only if it is written, and the target only if the route has a kind
        // for this CQ, and is then of that kind.
        unsafe {
            let is_received = self.ring.glance(cursor).is_received(CqeFormat::PLAIN);
            let cqe = is_received.then(|| self.ring.cqe(cursor))?;
            let route = self.directory.recv_route(cqe);
            let strides = |by_packet| {
                let (target, lender) = (route.target(), lender(route.target()));
                let (loan, len) = lender.lend_strides(cqe, by_packet).ok()?;
                Some((lent(lender, loan, target.context, len), len))
            };
            let (found, len) = match route.kind(self.id) {
                kind::INBOX_BY_PACKET => strides(true)?,
                kind::INBOX_BY_MESSAGE => strides(false)?,
                kind::CYCLIC => {
                    let (target, len) = (route.target(), cqe.byte_cnt().get());
                    let cookie = tracker(target).complete(scaled_counter(cqe))?;
                    (Found::plain(cookie, target.context, len), len)
                }
                _ => return None,
            };
            self.staged = (found, *cqe);
            self.staged.1.set_byte_cnt(mlx5_prm::Bytes::new(len));
            self.ring.step(&mut cursor);
        }
        Some(())
    }

    /// # Safety
    ///
    /// The ring's cursor must be within its window.
    #[inline(never)]
    unsafe fn next_lent_or_in_general(&mut self) -> Option<Result<(), CompletionError>> {
        // SAFETY: the condition is the same.
        unsafe { self.stage_lent() }.map(Ok).or_else(|| self.next_in_general())
    }

    /// Takes the plain success of a request that holds a buffer, and leaves it in `staged`.
    ///
    /// # Safety
    ///
    /// The ring's cursor must be within its window.
    #[inline(always)]
    unsafe fn stage_lent(&mut self) -> Option<()> {
        let mut cursor = self.ring.cursor();
        // SAFETY: the CQE is read only if it is written, and the target only if the route leads from
        // this CQ, whose CQE is not yet consumed.
        unsafe {
            let is_sent = self.ring.glance(cursor).is_sent(CqeFormat::PLAIN);
            let cqe = is_sent.then(|| self.ring.cqe(cursor))?;
            let route = self.directory.send_route(cqe);
            let target = route.route.is_plain(self.id).then(|| route.route.target())?;
            let (cookie, buffer) = target.complete_lent(&route.freed, cqe).ok()??;
            self.staged.1 = *cqe;
            let found = Found::plain(cookie, target.context, cqe.byte_cnt().get());
            self.staged.0 = buffer.map_or(found, |it| found.with_buffer(it, &mut self.staged.1));
            self.ring.step(&mut cursor);
        }
        Some(())
    }

    /// Takes any CQE: errors, fillers, the driver's own requests and long data too. A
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
        self.directory.learn(cqe);
        let (sends, receives, (found, staged)) =
            (self.directory.send_route(cqe), self.directory.recv_route(cqe), &mut self.staged);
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
                let mut lead = Lead::anything();
                if let Ok((start, rest)) = Lead::read_from_prefix(data)
                    && !rest.is_empty()
                {
                    lead = start;
                    staged.as_mut_bytes()[..rest.len()].copy_from_slice(rest);
                }
                target.succeed(&sends.freed, cqe).map(|(cookie, buffer)| {
                    let found = Found { lead, ..Found::plain(cookie, target.context, len) };
                    let Some(mut buffer) = buffer else { return found };
                    // A reply that came in the CQE belongs in the buffer all the same.
                    if holds_data && let Some(room) = buffer.get_mut(..len as usize) {
                        room.copy_from_slice(&data[..len as usize]);
                    }
                    found.with_buffer(buffer, staged)
                })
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
                Receiver::Lent(lender) => lender.succeed(cqe, data).map(|(loan, sent)| {
                    set_len(sent);
                    lent(lender, loan, *context, sent)
                }),
                Receiver::Posted(_) if holds_data => {
                    Outcome::corrupt(cqe, "it holds data, which its queue did not ask for")
                }
                Receiver::Posted(tracker) => {
                    *staged = *cqe;
                    complete(tracker, cqe)
                        .map(|cookie| Found::plain(cookie, *context, cqe.byte_cnt().get()))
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
    tracker.complete(scaled_counter(cqe)).map_or_else(|| Outcome::stray(cqe), Outcome::Done)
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
