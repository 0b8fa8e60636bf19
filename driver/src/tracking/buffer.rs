//! Registered bytes that have one owner at a time: the program, or a request.

#![allow(unsafe_code)]

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, slice};

use super::message::Message;
use crate::ring::{Gated, Pass};
use crate::values::{CompletionError, LocalSlice, OutOfBounds, Result, check_range};

/// Registered bytes that the program reads and writes in place, as a `[u8]`.
///
/// One comes from a [`BufferPool`](crate::BufferPool), or from a
/// [received message](crate::Inbox::buffer), and goes back there when it is dropped, on any thread.
/// [`Qp::lend`](crate::Qp::lend) moves it into a request, whose completion brings it back.
pub struct Buffer(ManuallyDrop<Box<Node>>);

/// What a buffer is. It is boxed so that a completion has room for it, and used again so that no
/// request allocates.
struct Node {
    place: Place,
    /// What keeps an inbox from receiving into these bytes.
    message: Option<Message>,
    home: Pass<Nodes>,
    _memory: Owner,
}

// SAFETY: a node that is in a buffer is the only way to its bytes, as a `Box<[u8]>` is.
unsafe impl Send for Node {}
// SAFETY: as for `Send`.
unsafe impl Sync for Node {}

type Nodes = Vec<Box<Node>>;
type Owner = Arc<dyn Any + Send + Sync>;

/// Where a buffer's bytes are.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub(crate) start: NonNull<u8>,
    /// The same bytes for the device, with the length that is in use.
    pub(crate) slice: LocalSlice,
    /// At least that length.
    pub(crate) capacity: usize,
}

impl Buffer {
    /// The most bytes that it can have.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.place.capacity
    }

    /// Sets its length, which is what a request sends or reads. Bytes that this uncovers have
    /// whatever an earlier use left there.
    ///
    /// # Errors
    ///
    /// If `len` is more than the [capacity](Self::capacity).
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), OutOfBounds> {
        check_range(0, len as u64, self.capacity() as u64)?;
        self.0.place.slice.len = len as u64;
        Ok(())
    }

    /// Only for the request that it is lent to. Any other could reach it after it has come back.
    #[inline(always)]
    pub(crate) fn slice(&self) -> LocalSlice {
        self.0.place.slice
    }

    #[inline(always)]
    pub(super) fn into_word(self) -> u64 {
        // SAFETY: the buffer is not dropped, so the box is taken once.
        let node = unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) };
        Box::into_raw(node).expose_provenance() as u64
    }

    /// # Safety
    ///
    /// The word must be from [`Buffer::into_word`], and must not be used again.
    #[inline(always)]
    pub(super) unsafe fn from_word(word: u64) -> Self {
        // SAFETY: the word is the address of a box that nothing else owns.
        Self(ManuallyDrop::new(unsafe {
            Box::from_raw(ptr::with_exposed_provenance_mut(word as usize))
        }))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let Place { start, slice, .. } = self.0.place;
        // SAFETY: the node keeps the memory, and the length is within its capacity. The device
        // reaches these bytes only while the buffer is in a queue's loans, where nobody refers to it.
        unsafe { slice::from_raw_parts(start.as_ptr(), slice.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let Place { start, slice, .. } = self.0.place;
        // SAFETY: as in `deref`, and no other buffer or message has any of these bytes.
        unsafe { slice::from_raw_parts_mut(start.as_ptr(), slice.len as usize) }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut node = unsafe { ManuallyDrop::take(&mut self.0) };
        node.message = None;
        if let Some(mut home) = node.home.enter() {
            home.get().push(node);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, capacity) = (self.len(), self.capacity());
        f.debug_struct("Buffer").field("len", &len).field("capacity", &capacity).finish()
    }
}

/// The buffers of one region that nobody holds. Those that are out keep its `memory`.
pub(crate) struct Stock {
    nodes: Gated<Nodes>,
    memory: Owner,
}

impl Stock {
    /// # Safety
    ///
    /// Each place must be apart from the others, in memory that `memory` keeps and that has no
    /// remote rights. There must be no other way to it, for the program or the device.
    pub(crate) unsafe fn new(memory: Owner, places: impl Iterator<Item = Place>) -> Result<Self> {
        let stock = Self { nodes: Gated::new(Nodes::new())?, memory };
        let nodes = places.map(|place| stock.node(place)).collect();
        *stock.nodes.pass().enter().expect("the gate is new").get() = nodes;
        Ok(stock)
    }

    fn node(&self, place: Place) -> Box<Node> {
        let (home, _memory) = (self.nodes.pass(), self.memory.clone());
        Box::new(Node { place, message: None, home, _memory })
    }

    #[inline]
    fn pop(&self) -> Option<Box<Node>> {
        self.nodes.enter(self.nodes.pass())?.get().pop()
    }

    /// One of the places that it was made with, at its full length. Only for a stock that
    /// [adopts](Stock::adopt) nothing.
    #[inline]
    pub(crate) fn take(&self) -> Option<Buffer> {
        let mut node = self.pop()?;
        node.place.slice.len = node.place.capacity as u64;
        Some(Buffer(ManuallyDrop::new(node)))
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.pass().enter().map_or(0, |mut nodes| nodes.get().len())
    }

    /// # Safety
    ///
    /// The place must be the message's own, in this stock's memory. Nothing may
    /// [take](Stock::take) from this stock.
    #[inline]
    pub(crate) unsafe fn adopt(&self, place: Place, message: Message) -> Buffer {
        let mut node = self.pop().unwrap_or_else(|| self.node(place));
        (node.place, node.message) = (place, Some(message));
        Buffer(ManuallyDrop::new(node))
    }
}

impl fmt::Debug for Stock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stock").finish_non_exhaustive()
    }
}

impl CompletionError {
    /// The buffer that was [lent](crate::Qp::lend) to the request. Only the first call gets it, on
    /// this error or any clone. If it is not taken, it is dropped with the last of them.
    pub fn take_buffer(&self) -> Option<Buffer> {
        self.take_cargo()?.downcast().ok().map(|buffer| *buffer)
    }
}
