//! Turning CQEs into completions.

#![allow(unsafe_code)]

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode, WqeOpcode};

use super::Cq;
use super::routes::{Route, tag_of, tag_word};
use crate::ring::{Counter, Cursor, Ready};
use crate::tracking::{Completion, Extra, Outcome, RecvRoute};
use crate::values::CompletionError;

/// The completions that are ready; see [`Cq::poll`]. Dropping it gives their entries back.
#[derive(Debug)]
#[must_use = "completions are taken only as the iterator is advanced"]
pub struct Poll<'a> {
    cq: &'a mut Cq,
    /// Always the ring's present one.
    cursor: Cursor,
}

impl<'a> Poll<'a> {
    #[inline(always)]
    pub(super) fn new(cq: &'a mut Cq) -> Self {
        if cq.handle.0.routes.has_changed() {
            cq.update_routes();
        }
        Self { cursor: cq.ring.cursor(), cq }
    }
}

impl Drop for Poll<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cq.ring.publish();
    }
}

impl Iterator for Poll<'_> {
    type Item = Result<Completion, CompletionError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let Self { cq, cursor } = self;
        // Each use does its own lookup, so that the compiler keeps the paths apart.
        macro_rules! attempt {
            ($cqe:ident, |$route:ident| $completion:expr) => {{
                let word = tag_word(&$cqe);
                let $route =
                    cq.routes.borrow().at_offset(word as usize / (256 / size_of::<Route>()));
                if $route.word == word
                    && let Some(completion) = $completion
                {
                    // SAFETY: nothing has moved the ring since the glance.
                    unsafe { cq.ring.step(cursor) };
                    return Some(Ok(completion));
                }
            }};
        }
        let plain = |cookie: Option<u64>, cqe| {
            cookie.map(|cookie| Completion { cookie, cqe, extra: Extra::None })
        };
        // SAFETY: the cursor is taken anew after all else that moves the ring.
        match unsafe { cq.ring.glance(cursor) } {
            (Ready::No, _) => return None,
            (Ready::Sent, cqe) => {
                attempt!(cqe, |route| plain(route.send.complete_in_order(Counter::of(&cqe)), cqe));
            }
            (Ready::Received, cqe) => {
                attempt!(cqe, |route| plain(
                    route.posted.complete_in_order(Counter::of(&cqe)),
                    cqe
                ));
            }
            (Ready::Unknown, _) => {}
        }
        std::hint::cold_path();
        // An inbox starts over from memory, so that it takes no registers from the paths above.
        *cursor = std::hint::black_box(cq.ring.cursor());
        // SAFETY: as for the first glance.
        if let (Ready::Received, cqe) = unsafe { cq.ring.glance(cursor) } {
            attempt!(cqe, |route| match &route.recv {
                RecvRoute::Lent(lender) => lender.lend(&cqe).ok(),
                _ => None,
            });
        }
        let next = cq.next_in_general();
        *cursor = cq.ring.cursor();
        // Taken apart and put together again, or the call's result would share its place in
        // memory with the fast path's, and keep that out of registers.
        match next? {
            Ok(Completion { cookie, cqe, extra }) => Some(Ok(Completion { cookie, cqe, extra })),
            Err(error) => Some(Err(error)),
        }
    }
}

impl Cq {
    #[cold]
    fn update_routes(&mut self) {
        self.handle.0.routes.update(&mut self.routes, self.ring.index());
    }

    /// Does all that the fast path does not: errors, fillers, data in the CQE, compression,
    /// receives out of order and the driver's own requests.
    #[inline(never)]
    fn next_in_general(&mut self) -> Option<Result<Completion, CompletionError>> {
        loop {
            let cqe = self.ring.current()?;
            let outcome = self.take(&cqe);
            self.ring.advance(&cqe);
            match outcome {
                Outcome::Done(completion) => return Some(Ok(completion)),
                Outcome::Failed(error) => return Some(Err(error)),
                Outcome::Silent => {}
            }
        }
    }

    #[inline(always)]
    fn take(&mut self, cqe: &Cqe64) -> Outcome<Completion> {
        let tag = tag_of(cqe);
        if !self.routes.at(tag).is_for(tag) {
            // The queue may have been created since this poll began.
            self.update_routes();
        }
        let route = self.routes.at(tag);
        if !route.is_for(tag) {
            return Outcome::corrupt(cqe, "it names no queue of this CQ");
        }
        let done = |cookie, extra| Completion { cookie, cqe: *cqe, extra };
        match cqe.opcode() {
            _ if cqe.format() == CqeFormat::COMPRESSED => {
                Outcome::corrupt(cqe, "it is compressed, and this CQ is not")
            }
            CqeOpcode::REQ if cqe.format() == CqeFormat::PLAIN => {
                route.send.succeed(cqe).map(|cookie| done(cookie, Extra::None))
            }
            CqeOpcode::REQ => {
                let len = match cqe.wqe_opcode() {
                    WqeOpcode::RDMA_READ => cqe.byte_cnt().get() as usize,
                    _ => route.send.payload_len(cqe.wqe_counter()),
                };
                let Some(bytes) = self.ring.scattered(cqe, len) else {
                    return Outcome::corrupt(cqe, "it claims more data than it holds");
                };
                let reply = Extra::Reply { bytes, len: len as u8 };
                route.send.succeed(cqe).map(|cookie| done(cookie, reply))
            }
            CqeOpcode::REQ_ERR => route.send.fail(cqe),
            CqeOpcode::RESP_SEND
            | CqeOpcode::RESP_SEND_IMM
            | CqeOpcode::RESP_SEND_INV
            | CqeOpcode::RESP_WR_IMM => route.recv.succeed(cqe, &self.ring),
            CqeOpcode::RESP_ERR => route.recv.fail(cqe),
            _ => Outcome::corrupt(cqe, "its opcode is none that was asked for"),
        }
    }
}
