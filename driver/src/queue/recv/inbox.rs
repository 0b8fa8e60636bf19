//! A shared receive queue that owns its buffers, and lends out messages to be read in place.

#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;

use super::{Srq, SrqHandle};
use crate::queue::memory::Region;
use crate::ring::address_in;
use crate::tracking::{Geometry, Lender, Message};
use crate::values::LocalSlice;

/// A shared receive queue that owns its buffers and keeps them posted. It gives the same messages
/// whatever its [`Topology`](crate::Topology). [`SrqBuilder`](crate::SrqBuilder) makes one.
///
/// ```
/// use mlx5::{Cq, Inbox};
///
/// fn print_arrivals(cq: &mut Cq, inbox: &mut Inbox) -> mlx5::Result<()> {
///     for completion in cq.poll() {
///         if let Some(message) = completion?.into_message() {
///             println!("{:?}", inbox.bytes(&message));
///             inbox.release(message);
///         }
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct Inbox {
    srq: Srq,
    /// It has no remote rights, and no slice of it leaves this type.
    region: Region,
    /// The first buffer.
    first: LocalSlice,
    geometry: Geometry,
    lender: Arc<Lender>,
    /// For each buffer, the strides that have come back since it was posted.
    released: Box<[u32]>,
    /// Buffers that are whole again and wait for a WQE.
    idle: Vec<u32>,
    returns_seen: usize,
}

impl Inbox {
    pub(super) fn new(srq: Srq, region: Region, lender: Arc<Lender>, buffers: u32) -> Self {
        let (released, idle) = (vec![0; buffers as usize].into(), (0..buffers).rev().collect());
        let geometry = lender.geometry;
        let first = LocalSlice { len: geometry.buffer_len.into(), ..region.local() };
        let mut inbox =
            Self { srq, region, first, geometry, lender, released, idle, returns_seen: 0 };
        inbox.refill();
        inbox
    }

    /// The message's bytes, where the device put them.
    ///
    /// # Panics
    ///
    /// If the message is another inbox's.
    #[inline]
    pub fn bytes<'a>(&'a self, message: &'a Message) -> &'a [u8] {
        assert!(self.owns(message), "the message is another inbox's");
        let len = message.len as usize;
        let start = address_in(self.region.memory(), message.offset, len);
        // SAFETY: the device is done with these bytes, and is not given them again until the
        // message, which cannot be cloned, has been released.
        unsafe { slice::from_raw_parts(start.as_ptr(), len) }
    }

    /// Gives a message's room back. Messages may be released in any order; a buffer returns to the
    /// device with the last of its messages.
    ///
    /// # Panics
    ///
    /// If the message is another inbox's.
    #[inline]
    pub fn release(&mut self, message: Message) {
        assert!(self.owns(&message), "the message is another inbox's");
        self.take_back(message.buffer, message.strides);
        if !self.idle.is_empty() || self.lender.returned(self.returns_seen).is_some() {
            self.refill();
        }
    }

    /// Posts the buffers that came back without a message. [`Inbox::release`] does so too, so this
    /// is needed only after a receive has completed with an error.
    pub fn refill(&mut self) {
        while let Some((buffer, strides)) = self.lender.returned(self.returns_seen) {
            self.returns_seen = self.returns_seen.wrapping_add(1);
            self.take_back(buffer, strides);
        }
        while let Some(&buffer) = self.idle.last()
            && self.post(buffer)
        {
            self.idle.pop();
        }
    }

    /// Whether the message came from this inbox.
    #[inline(always)]
    pub fn owns(&self, message: &Message) -> bool {
        message.inbox == self.first.address
    }

    /// The bytes of all its buffers.
    pub fn buffer_bytes(&self) -> u64 {
        u64::from(self.geometry.buffer_len) * self.released.len() as u64
    }

    /// The queue's properties and controls. Clone it to create queue pairs on another thread.
    pub fn handle(&self) -> &SrqHandle {
        self.srq.handle()
    }

    #[inline(always)]
    fn take_back(&mut self, buffer: u32, strides: u32) {
        if strides != self.geometry.strides {
            let released = &mut self.released[buffer as usize];
            *released += strides;
            if *released != self.geometry.strides {
                return;
            }
            *released = 0;
        }
        if !self.post(buffer) {
            self.idle.push(buffer);
        }
    }

    /// Fails on a cyclic ring that is full behind a stalled message, whose release tries again.
    #[inline(always)]
    fn post(&mut self, buffer: u32) -> bool {
        let address = self.first.address + u64::from(buffer) * self.geometry.spacing as u64;
        self.srq.post(LocalSlice { address, ..self.first }, buffer.into()).is_ok()
    }
}

impl AsRef<SrqHandle> for Inbox {
    fn as_ref(&self) -> &SrqHandle {
        self.handle()
    }
}
