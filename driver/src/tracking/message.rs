//! A received message that an inbox lends out.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use super::loan::Loan;
use super::shelf::Shelf;
use crate::ring::{Gated, Pass};

/// The right to read one received message, through [`Inbox::bytes`](crate::Inbox::bytes).
///
/// Dropping it gives its room back to the device, on any thread, and does nothing once the inbox is
/// gone. [`Inbox::release`](crate::Inbox::release) does the same in a few instructions fewer.
#[derive(Debug)]
#[must_use = "dropping a message gives it back unread"]
pub struct Message {
    /// Only the inbox's poller makes a message, one for each loan.
    pub(super) pass: Pass<Shelf>,
    pub(super) loan: Loan,
    pub(super) len: u32,
}

impl Message {
    /// Whether it starts a message of the sender's. Only a queue with a completion
    /// [per packet](crate::Topology::PerPacket) delivers one in pieces.
    #[inline]
    pub fn is_first(&self) -> bool {
        !self.loan.lacks(Loan::LACKS_START)
    }

    /// Whether it ends a message of the sender's.
    #[inline]
    pub fn is_last(&self) -> bool {
        !self.loan.lacks(Loan::LACKS_END)
    }

    #[inline(always)]
    pub(crate) fn is_of(&self, shelf: &Gated<Shelf>) -> bool {
        self.pass == shelf.pass()
    }

    /// Its offset and length, which the poller has checked to lie within its inbox's memory.
    #[inline(always)]
    pub(crate) fn extent(&self) -> (usize, usize) {
        (self.loan.offset(), self.len as usize)
    }

    /// As dropping it, but inlined.
    ///
    /// # Panics
    ///
    /// If it is not of `shelf`.
    #[inline(always)]
    pub(crate) fn release(self, shelf: &Gated<Shelf>) {
        assert!(self.is_of(shelf), "the message is another inbox's");
        let Self { pass, loan, .. } = *ManuallyDrop::new(self);
        if let Some(mut shelf) = shelf.enter(pass) {
            // SAFETY: the message is used up, and was the only holder of a loan from this shelf.
            unsafe { shelf.get().take_back(loan) };
        }
    }
}

impl Drop for Message {
    #[inline(always)]
    fn drop(&mut self) {
        /// Takes the fields one by one, so that the caller can keep them in registers. It cannot
        /// unwind, so the caller needs no way to clean up after it. As it is generic, the caller's
        /// crate has its own copy, whose address then needs no register.
        #[inline(never)]
        #[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
        unsafe extern "C" fn give_back<const LOCAL: bool>(pass: Pass<Shelf>, loan: Loan) {
            if let Some(mut shelf) = pass.enter() {
                // SAFETY: the pass leads to the shelf whose poller made the loan.
                unsafe { shelf.get().take_back(loan) };
            }
        }
        // SAFETY: the message was the loan's only holder.
        unsafe { give_back::<true>(self.pass, self.loan) };
    }
}
