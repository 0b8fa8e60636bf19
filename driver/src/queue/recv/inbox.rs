//! A shared receive queue that owns its buffers, and lends out messages to be read in place.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::{iter, slice};

use super::shared::SrqHandle;
use crate::queue::memory::Region;
use crate::ring::Gated;
use crate::tracking::{Buffer, Geometry, Message, Shelf, Stock};
use crate::values::Result;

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
    /// Before the handle, so that nothing posts to the ring once that may be gone.
    shelf: Gated<Shelf>,
    handle: SrqHandle,
    /// It has no remote rights, and a slice of it leaves this type only inside a buffer.
    region: Region,
    geometry: Geometry,
    stock: Stock,
}

impl Inbox {
    /// The stock of an inbox that has `region`.
    pub(super) fn stock(region: &Region) -> Result<Stock> {
        // SAFETY: there are no places.
        unsafe { Stock::new(Arc::new(region.memory().clone()), iter::empty()) }
    }

    pub(super) fn new(
        shelf: Gated<Shelf>,
        handle: SrqHandle,
        (region, stock): (Region, Stock),
        geometry: Geometry,
    ) -> Self {
        Self { shelf, handle, region, geometry, stock }
    }

    /// The message's bytes, where the device put them.
    ///
    /// # Panics
    ///
    /// If the message is another inbox's.
    #[inline(always)]
    pub fn bytes<'a>(&'a self, message: &'a Message) -> &'a [u8] {
        assert!(self.owns(message), "the message is another inbox's");
        let (offset, len) = message.extent();
        // SAFETY: the poller checked that the message lies within a buffer. The device is done with
        // these bytes, and is not given them again until the message, which cannot be cloned, is gone.
        unsafe { slice::from_raw_parts(self.region.as_ptr().add(offset).as_ptr(), len) }
    }

    /// Makes a message a [`Buffer`] where it lies, to change it, [forward](crate::Qp::lend) it or
    /// answer from it. Its capacity is the longest message, or on a striding queue its own strides.
    ///
    /// Its room goes back to the device when the buffer is dropped. The buffer may outlive the inbox,
    /// but a request then fails to reach it, as does one of another protection domain.
    ///
    /// # Panics
    ///
    /// If the message is another inbox's.
    #[inline]
    pub fn buffer(&self, message: Message) -> Buffer {
        assert!(self.owns(&message), "the message is another inbox's");
        let (offset, len) = message.extent();
        let place = self.region.place(offset, len, message.room(&self.geometry));
        // SAFETY: the room is the message's own until that is dropped, and nothing takes from the stock.
        unsafe { self.stock.adopt(place, message) }
    }

    /// Gives a message's room back, as dropping it does, but inlined. Messages may be released in
    /// any order; a buffer returns to the device with the last of its messages.
    ///
    /// # Panics
    ///
    /// If the message is another inbox's.
    #[inline(always)]
    pub fn release(&mut self, message: Message) {
        message.release(&self.shelf);
    }

    /// Does nothing, as every buffer that nobody holds goes back to the device by itself.
    pub fn refill(&mut self) {}

    /// Whether the message came from this inbox.
    #[inline(always)]
    pub fn owns(&self, message: &Message) -> bool {
        message.is_of(&self.shelf)
    }

    /// The bytes of all its buffers.
    pub fn buffer_bytes(&self) -> u64 {
        u64::from(self.geometry.buffer_len) * u64::from(self.geometry.buffers)
    }

    /// The queue's properties and controls. Clone it to create queue pairs on another thread.
    pub fn handle(&self) -> &SrqHandle {
        &self.handle
    }
}

impl AsRef<SrqHandle> for Inbox {
    fn as_ref(&self) -> &SrqHandle {
        self.handle()
    }
}
