//! The process's table of routes, and the tags that are places in it.

#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use mlx5_prm::{Cqe64, u24};
use zerocopy::IntoBytes;

use super::progress::SendTarget;
use super::receives::RecvTarget;
use super::routes::{Pair, Route, SendRoute};
use crate::ring::Line;
use crate::values::{Error, Result, lock};

/// The routes of a chunk. A tag holds its place times [`SCALE`], which an address can scale on.
const ROUTES: usize = (1 << u16::BITS) / SCALE;
const SCALE: usize = 8;
const CHUNKS: usize = 1 << u8::BITS;

/// The two sides lie apart, as they may have two pollers and only the send side is written.
#[repr(C)]
struct Chunk {
    sends: [Line<SendRoute<SendTarget>>; ROUTES],
    receives: [Route<RecvTarget>; ROUTES],
}

// SAFETY: a route of zeros is a vacant one.
#[cfg(not(mlx5_loom))]
static FIRST: Chunk = unsafe { std::mem::zeroed() };

/// Chunks that do not exist yet stand for the first, where a garbled tag finds no route of its CQ
/// or one of another queue. Either is what any other garbled tag may find.
static DIRECTORY: [AtomicPtr<Chunk>; CHUNKS] = {
    #[cfg(not(mlx5_loom))]
    const CHUNK: *mut Chunk = (&raw const FIRST).cast_mut();
    #[cfg(mlx5_loom)]
    const CHUNK: *mut Chunk = std::ptr::null_mut();
    [const { AtomicPtr::new(CHUNK) }; CHUNKS]
};

/// How many tags have ever been given out, and those that have come back.
static POOL: Mutex<(usize, Vec<usize>)> = Mutex::new((0, Vec::new()));

/// The routes that a CQE's `user_index` names. Its first byte is the chunk, and the other two are
/// the scaled place, low byte first so that reading them swaps nothing.
#[inline(always)]
pub(super) fn routes_of(cqe: &Cqe64) -> Pair<SendTarget, RecvTarget> {
    let bytes = &cqe.as_bytes()[Cqe64::USER_INDEX.byte_offset()..];
    routes_at(bytes[0].into(), usize::from(u16::from_le_bytes([bytes[1], bytes[2]])) / SCALE)
}

#[inline(always)]
fn routes_at(chunk: usize, place: usize) -> Pair<SendTarget, RecvTarget> {
    // SAFETY: the directory holds only chunks that are never freed.
    let chunk = unsafe { &*DIRECTORY[chunk].load(Acquire) };
    (&chunk.sends[place], &chunk.receives[place])
}

/// A queue's place in the table of routes. Both of its routes are vacant when it is made, and must
/// be so again when it is dropped.
#[derive(Debug)]
pub(crate) struct Tag {
    number: usize,
    pub(super) routes: Pair<SendTarget, RecvTarget>,
}

impl Tag {
    #[cfg(mlx5_loom)]
    pub(super) fn for_loom() -> Self {
        Self { number: 0, routes: super::routes::leak() }
    }

    pub(crate) fn new() -> Result<Self> {
        let (issued, returned) = &mut *lock(&POOL);
        let number = returned.pop().unwrap_or(*issued);
        let (chunk, place) = (number / ROUTES, number % ROUTES);
        if chunk == CHUNKS {
            return Err(Error::invalid(format!("a process can have at most {number} queues")));
        }
        if number == *issued {
            *issued += 1;
            if place == 0 && chunk > 0 {
                // Zeroed, and so all vacant.
                DIRECTORY[chunk].store(Box::into_raw(Box::<Chunk>::new_zeroed()).cast(), Release);
            }
        }
        Ok(Self { number, routes: routes_at(chunk, place) })
    }

    /// The value for a context's `user_index`. It is never that of a queue without one, all ones.
    pub(crate) fn user_index(&self) -> u24 {
        let [low, high] = ((self.number % ROUTES * SCALE) as u16).to_le_bytes();
        u24::from_be_bytes([(self.number / ROUTES) as u8, low, high])
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        lock(&POOL).1.push(self.number);
    }
}
