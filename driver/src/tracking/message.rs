//! A received message that an inbox lends out.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::shelf::{Loan, Shelf};
use crate::ring::{Pass, Scaled};

/// Which bytes of an inbox a message is.
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Ticket {
    pub(super) offset: usize,
    pub(super) wqe: Scaled,
    pub(super) len: usize,
    pub(super) strides: u32,
    /// Which ends of the sender's message it lacks.
    pub(super) lacks: u32,
}

impl Ticket {
    pub(super) const START: u32 = 1;
    pub(super) const END: u32 = 2;
}

/// The right to read one received message, through [`Inbox::bytes`](crate::Inbox::bytes).
///
/// Dropping it gives its room back to the device, on any thread, and does nothing once the inbox is
/// gone. [`Inbox::release`](crate::Inbox::release) does the same in a few instructions fewer.
#[derive(Debug)]
#[must_use = "dropping a message gives it back unread"]
pub struct Message {
    /// Only the inbox's poller makes a message, one for each loan.
    pub(super) pass: Pass<Shelf>,
    pub(super) ticket: Ticket,
}

impl Message {
    /// Whether it starts a message of the sender's. Only a queue with a completion
    /// [per packet](crate::Topology::PerPacket) delivers one in pieces.
    #[inline]
    pub fn is_first(&self) -> bool {
        self.ticket.lacks & Ticket::START == 0
    }

    /// Whether it ends a message of the sender's.
    #[inline]
    pub fn is_last(&self) -> bool {
        self.ticket.lacks & Ticket::END == 0
    }

    #[inline(always)]
    pub(crate) fn is_of(&self, shelf: Pass<Shelf>) -> bool {
        self.pass == shelf
    }

    /// Its offset and length, which the poller has checked to lie within its inbox's memory.
    #[inline(always)]
    pub(crate) fn extent(&self) -> (usize, usize) {
        (self.ticket.offset, self.ticket.len)
    }

    /// As dropping it, but inlined.
    #[inline(always)]
    pub(crate) fn release(self) {
        let Self { pass, ticket: Ticket { wqe, offset, strides, .. } } = *ManuallyDrop::new(self);
        // SAFETY: the message is used up, and was the loan's only holder.
        unsafe { give_back(pass, Loan { wqe, offset, strides }) };
    }
}

impl Drop for Message {
    #[inline(always)]
    fn drop(&mut self) {
        /// Takes the fields one by one, so that the caller can keep them in registers.
        #[inline(never)]
        unsafe fn outlined(pass: Pass<Shelf>, wqe: Scaled, offset: usize, strides: u32) {
            // SAFETY: as for the one call of this function.
            unsafe { give_back(pass, Loan { wqe, offset, strides }) };
        }
        let Ticket { wqe, offset, strides, .. } = self.ticket;
        // SAFETY: as in `release`.
        unsafe { outlined(self.pass, wqe, offset, strides) };
    }
}

/// # Safety
///
/// As for [`Shelf::take_back`], on the shelf that `pass` is for.
#[inline(always)]
unsafe fn give_back(pass: Pass<Shelf>, loan: Loan) {
    if let Some(mut shelf) = pass.enter() {
        // SAFETY: the pass leads to the shelf whose poller made the loan.
        unsafe { shelf.get().take_back(loan) };
    }
}
