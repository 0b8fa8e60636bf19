//! The process's table of routes, and the tags that are places in it.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Mutex, OnceLock};

use mlx5_prm::{Cqe64, u24};
use zerocopy::IntoBytes;

use super::progress::SendTarget;
use super::receives::RecvTarget;
use super::routes::{Pair, Route, SendRoute};
use crate::backend::for_good;
use crate::ring::{Line, settled};
use crate::values::{Error, Result, lock};

const ROUTES: usize = 1 << u16::BITS;
const CHUNKS: usize = 1 << u8::BITS;
/// The last chunk is not used, as it has the `user_index` of a queue without one.
const TAGS: usize = (CHUNKS - 1) * ROUTES;

/// The two sides lie apart, as they may have two pollers and only the send side is written.
#[repr(C)]
struct Chunk {
    sends: [Line<SendRoute<SendTarget>>; ROUTES],
    receives: [Route<RecvTarget>; ROUTES],
}

/// Stands for the chunks that do not exist, or that a poller has not yet heard of.
// SAFETY: a route of zeros is a vacant one.
#[cfg(not(mlx5_loom))]
static VACANT: Chunk = unsafe { std::mem::zeroed() };

static DIRECTORY: [OnceLock<&'static Chunk>; CHUNKS] = [const { OnceLock::new() }; CHUNKS];

/// How many tags have ever been given out, and those that have come back.
static POOL: Mutex<(usize, Vec<usize>)> = Mutex::new((0, Vec::new()));

/// A poller's copy of the directory, which it reaches with no register but its own.
pub(super) struct Directory([&'static Chunk; CHUNKS]);

impl Directory {
    pub(super) fn new() -> Self {
        #[cfg(mlx5_loom)]
        unreachable!("loom's tests hold their routes themselves");
        #[cfg(not(mlx5_loom))]
        Self([&VACANT; CHUNKS])
    }

    /// Copies the chunk that `cqe` names, if it exists.
    #[inline(always)]
    pub(super) fn learn(&mut self, cqe: &Cqe64) {
        let (chunk, _) = place_of(cqe);
        if let Some(found) = DIRECTORY[chunk].get() {
            self.0[chunk] = found;
        }
    }

    #[inline(always)]
    pub(super) fn send_route(&self, cqe: &Cqe64) -> &'static SendRoute<SendTarget> {
        let (chunk, place) = place_of(cqe);
        // SAFETY: the pointer is unchanged.
        unsafe { &*settled(&raw const self.0[chunk].sends[place].0) }
    }

    #[inline(always)]
    pub(super) fn recv_route(&self, cqe: &Cqe64) -> &'static Route<RecvTarget> {
        let (chunk, place) = place_of(cqe);
        // The chunk's address and the place take one addition, and the rest is a constant.
        let moved =
            std::ptr::from_ref(self.0[chunk]).cast::<Route<RecvTarget>>().wrapping_add(place);
        // SAFETY: that is where the route at `place` lies.
        unsafe { &*settled(moved).byte_add(std::mem::offset_of!(Chunk, receives)) }
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Directory")
    }
}

/// The chunk and the place that a CQE's `user_index` names. Its first byte is the chunk, and the
/// other two are the place, low byte first so that reading them swaps nothing.
#[inline(always)]
fn place_of(cqe: &Cqe64) -> (usize, usize) {
    let bytes = &cqe.as_bytes()[Cqe64::USER_INDEX.byte_offset()..];
    let place = u16::from_le_bytes(*bytes[1..].first_chunk().expect("it has three bytes"));
    (bytes[0].into(), place.into())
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
        if number == TAGS {
            return Err(Error::invalid(format!("a process can have at most {number} queues")));
        }
        let chunk = match DIRECTORY[chunk].get() {
            Some(chunk) => chunk,
            None => {
                // SAFETY: the pages are aligned and never unmapped, and zeros are vacant routes.
                let fresh = unsafe { for_good(size_of::<Chunk>())?.cast().as_ref() };
                DIRECTORY[chunk].get_or_init(|| fresh)
            }
        };
        *issued = (*issued).max(number + 1);
        Ok(Self { number, routes: (&chunk.sends[place], &chunk.receives[place]) })
    }

    /// The value for a context's `user_index`.
    pub(crate) fn user_index(&self) -> u24 {
        let [low, high] = ((self.number % ROUTES) as u16).to_le_bytes();
        u24::from_be_bytes([(self.number / ROUTES) as u8, low, high])
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        lock(&POOL).1.push(self.number);
    }
}
