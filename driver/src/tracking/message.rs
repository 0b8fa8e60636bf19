//! A received message that an inbox lends out.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use super::loan::{Loan, Return};
use super::shelf::{Geometry, Shelf};
use crate::ring::{Gated, Pass, afar};

/// The right to read one received message, through [`Inbox::bytes`](crate::Inbox::bytes).
/// [`Inbox::buffer`](crate::Inbox::buffer) makes it a buffer, to change it or to send it on.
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

    /// The bytes from its offset on that are its own: its whole buffer, or its strides.
    #[inline]
    pub(crate) fn room(&self, geometry: &Geometry) -> usize {
        match self.loan.way_back() {
            Return::List(_) | Return::Cyclic => geometry.buffer_len as usize,
            Return::Strides(_, strides) => strides as usize * geometry.stride as usize,
        }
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

/// Gives a loan back. It takes the fields one by one, so that the caller can keep them in registers.
/// It cannot unwind, so the caller needs no way to clean up after it.
#[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
pub(super) type GiveBack = unsafe extern "C" fn(Pass<Shelf>, Loan);

impl Drop for Message {
    #[inline(always)]
    fn drop(&mut self) {
        #[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
        unsafe extern "C" fn give_back(pass: Pass<Shelf>, loan: Loan) {
            if let Some(mut shelf) = pass.enter() {
                // SAFETY: the pass leads to the shelf whose poller made the loan.
                unsafe { shelf.get().take_back(loan) };
            }
        }
        // SAFETY: the message was the loan's only holder.
        unsafe { afar(&(give_back as GiveBack))(self.pass, self.loan) };
    }
}
