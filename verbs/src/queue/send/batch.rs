//! The requests from `ibv_wr_start` to `ibv_wr_complete`, each of which comes in several calls.

use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use mlx5::raw::SendRing;

use super::general::Data;
use super::quick::{OPCODES, Shape, for_each_opcode};
use super::{Progress, Sender, Terms};
use crate::abi::*;
use crate::boundary::{Errno, Failure, Result, caught, refuse};
use crate::queue::receive::list;
use crate::queue::route::Route;

/// What the request in hand may still lack.
const DATA: u8 = 1;
const ADDRESS: u8 = 2;

/// Gives the request in hand its data. The arguments are those of the C entry, which so only jumps.
type WithEntry = unsafe extern "C" fn(&mut SendQueue, u32, u64, u32);
type WithBytes = unsafe extern "C" fn(&mut SendQueue, *mut c_void, usize);

/// Stands for flags that are known only at run time.
const ANY_FLAGS: u32 = u32::MAX;

/// A function for each [`Shape`]. `quick` has those for no flags, for a signal, and for any flags.
const fn by_shape<F: Copy>(quick: [[F; OPCODES]; 3], other: F) -> [F; Shape::COUNT] {
    let (mut table, mut at) = ([other; _], 0);
    while at < Shape::COUNT {
        let shape = Shape(at as u8);
        if let (Some(opcode), false) = (shape.opcode(), shape.is_barred()) {
            let is_signalled = shape.flags() & IBV_SEND_SIGNALED != 0;
            let flags = if shape.is_plain() { is_signalled as usize } else { 2 };
            table[at] = quick[flags][opcode as usize];
        }
        at += 1;
    }
    table
}

/// A QP's send queue, and the batch that is being written to it.
pub(crate) struct SendQueue {
    pub(crate) sender: Sender,
    batch: Batch,
}

// SAFETY: the pointers of a batch are used only by the thread that holds the queue's lock.
unsafe impl Send for SendQueue {}

#[derive(Default)]
struct Batch {
    /// The request in hand.
    work: ibv_send_wr,
    /// Its shape. Unless that is [`Shape::OTHER`], it stands for the opcode and flags of `work`, and only
    /// the data is lacking.
    pending: Shape,
    lacks: u8,
    /// The first failure.
    failure: Option<Failure>,
    /// Where the ring and the queue stood at its start.
    start: (u16, Progress),
    /// Its data, if that came before its address.
    early: Early,
}

impl Batch {
    /// Those of the request in hand, given what the caller knows of them.
    #[inline(always)]
    fn flags<const FLAGS: u32>(&self) -> u32 {
        if FLAGS == ANY_FLAGS { self.pending.flags() } else { FLAGS }
    }
}

#[derive(Default)]
struct Early {
    is_inline: bool,
    entries: Vec<ibv_sge>,
    bytes: Vec<u8>,
}

impl SendQueue {
    pub(in crate::queue) fn new(ring: SendRing, route: Arc<Route>, terms: Terms) -> Self {
        Self { sender: Sender::new(ring, route, terms), batch: Batch::default() }
    }

    #[inline(always)]
    pub(crate) fn start_batch(&mut self) {
        self.batch.start = (self.sender.ring.index(), self.sender.progress);
    }

    /// Fails the batch if the request in hand still lacks something.
    #[inline(always)]
    fn expect_whole(&mut self) {
        if self.batch.pending != Shape::NONE {
            std::hint::cold_path();
            self.batch.failure.get_or_insert(Failure(Errno::INVAL));
        }
    }

    /// Starts a request that has data, and gives it for its operands to be filled in. `ADDRESSED` says
    /// whether the QP's requests also have an address.
    #[inline(always)]
    pub(crate) fn begin<const ADDRESSED: bool>(
        &mut self,
        opcode: u32,
        wr_id: u64,
        flags: u32,
    ) -> &mut ibv_send_wr {
        self.expect_whole();
        let Batch { work, pending, lacks, .. } = &mut self.batch;
        work.wr_id = wr_id;
        if ADDRESSED || opcode as usize >= OPCODES {
            (work.opcode, work.send_flags, *pending) = (opcode, flags, Shape::OTHER);
            *lacks = if ADDRESSED { DATA | ADDRESS } else { DATA };
        } else {
            *pending = self.sender.shape(opcode, flags);
        }
        work
    }

    /// Writes a request that is whole as it is.
    ///
    /// # Safety
    ///
    /// What it points to must be alive.
    pub(crate) unsafe fn add(&mut self, work: &ibv_send_wr) {
        self.expect_whole();
        // SAFETY: as the caller has it.
        self.attempt(|queue| unsafe { queue.sender.push_any(work, Data::Entries(&[])) });
    }

    /// Runs a step, and keeps its failure for the end of the batch.
    pub(crate) fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result) {
        if self.batch.failure.is_none() {
            self.batch.failure = caught(|| step(self)).err();
        }
    }

    /// # Safety
    ///
    /// The program answers for what the device does with the memory.
    #[inline(always)]
    pub(crate) unsafe fn set_entry(&mut self, entry: ibv_sge) {
        static WAYS: [WithEntry; Shape::COUNT] = by_shape(
            [
                for_each_opcode!(quick_entry, 0),
                for_each_opcode!(quick_entry, IBV_SEND_SIGNALED),
                for_each_opcode!(quick_entry, ANY_FLAGS),
            ],
            any_entry,
        );
        // SAFETY: as the caller has it.
        unsafe {
            WAYS[usize::from(self.batch.pending.0)](self, entry.lkey, entry.addr, entry.length)
        }
    }

    /// # Safety
    ///
    /// As for [`SendQueue::set_entry`]; and there must be `count` entries.
    #[inline(never)]
    pub(crate) unsafe fn set_entries(&mut self, first: *const ibv_sge, count: usize) {
        // SAFETY: as the caller has it.
        self.attempt(|queue| unsafe { queue.set_data(Data::Entries(list(first, count)?)) });
    }

    /// # Safety
    ///
    /// The bytes must be readable.
    #[inline(always)]
    pub(crate) unsafe fn set_inline(&mut self, piece: ibv_data_buf) {
        static WAYS: [WithBytes; Shape::COUNT] = by_shape(
            [
                for_each_opcode!(quick_bytes, 0),
                for_each_opcode!(quick_bytes, IBV_SEND_SIGNALED),
                for_each_opcode!(quick_bytes, ANY_FLAGS),
            ],
            any_bytes,
        );
        // SAFETY: as the caller has it.
        unsafe { WAYS[usize::from(self.batch.pending.0)](self, piece.addr, piece.length) }
    }

    /// # Safety
    ///
    /// There must be `count` pieces, each readable.
    #[inline(never)]
    pub(crate) unsafe fn set_inline_list(&mut self, first: *const ibv_data_buf, count: usize) {
        // SAFETY: as the caller has it.
        self.attempt(|queue| unsafe {
            let pieces =
                list(first, count)?.iter().map(|it| (it.addr.cast_const().cast(), it.length));
            let mut room = [MaybeUninit::uninit(); _];
            let bytes = queue.sender.gather(pieces, &mut room)?;
            queue.set_data(Data::Inline(bytes))
        });
    }

    /// Notes that `part` of the request has come, and says whether it is now whole.
    fn receive(&mut self, part: u8) -> Result<bool> {
        let Batch { work, pending, lacks, .. } = &mut self.batch;
        if let Some(opcode) = pending.opcode() {
            (work.opcode, work.send_flags, *lacks) = (opcode, pending.flags(), DATA);
        }
        if *pending == Shape::NONE || *lacks & part == 0 {
            let why = "an `ibv_wr_set_` call has no request before it that needs it";
            return Err(refuse(Errno::INVAL, why));
        }
        *lacks &= !part;
        *pending = if *lacks == 0 { Shape::NONE } else { Shape::OTHER };
        Ok(*lacks == 0)
    }

    /// # Safety
    ///
    /// As for [`Sender::push_any`].
    unsafe fn set_data(&mut self, data: Data<'_>) -> Result {
        if self.receive(DATA)? {
            // SAFETY: as the caller has it.
            return unsafe { self.sender.push_any(&self.batch.work, data) };
        }
        let early = &mut self.batch.early;
        early.is_inline = matches!(data, Data::Inline(_));
        match data {
            Data::Entries(entries) => entries.clone_into(&mut early.entries),
            Data::Inline(bytes) => bytes.clone_into(&mut early.bytes),
        }
        Ok(())
    }

    /// Has `fill` give the request its address.
    ///
    /// # Safety
    ///
    /// An address handle must be null, or live until the request is whole.
    pub(crate) unsafe fn set_address(&mut self, fill: impl FnOnce(&mut ibv_send_wr)) {
        self.attempt(|queue| {
            fill(&mut queue.batch.work);
            if !queue.receive(ADDRESS)? {
                return Ok(());
            }
            let early = mem::take(&mut queue.batch.early);
            let data = if early.is_inline {
                Data::Inline(&early.bytes)
            } else {
                Data::Entries(&early.entries)
            };
            // SAFETY: the data was checked as it came.
            let outcome = unsafe { queue.sender.push_any(&queue.batch.work, data) };
            queue.batch.early = early;
            outcome
        });
    }

    /// Rings for the batch, unless any of it was wrong. Says whether it has.
    #[inline(always)]
    pub(crate) fn complete_batch(&mut self) -> bool {
        let is_right = self.batch.pending == Shape::NONE && self.batch.failure.is_none();
        if is_right {
            self.sender.ring.ring();
        }
        is_right
    }

    /// Takes back a batch that was wrong, and gives its `errno`.
    pub(crate) fn fail_batch(&mut self) -> c_int {
        let unfinished =
            || refuse(Errno::INVAL, "a request of `ibv_wr_*` got no data, or no address");
        let failure = self.batch.failure.unwrap_or_else(unfinished);
        self.abort_batch();
        failure.raise()
    }

    pub(crate) fn abort_batch(&mut self) {
        let (index, progress) = self.batch.start;
        self.sender.ring.seek(index);
        self.sender.progress = progress;
        self.sender.set_fence(progress.fence);
        (self.batch.pending, self.batch.failure) = (Shape::NONE, None);
    }
}

/// A [`WithEntry`] for a request of the quick way.
unsafe extern "C" fn quick_entry<const OPCODE: u32, const FLAGS: u32>(
    queue: &mut SendQueue,
    lkey: u32,
    addr: u64,
    length: u32,
) {
    // SAFETY: the program answers for the memory.
    unsafe {
        match queue.sender.quick_slice::<OPCODE>(
            &queue.batch.work,
            queue.batch.flags::<FLAGS>(),
            ibv_sge { addr, length, lkey },
        ) {
            true => queue.batch.pending = Shape::NONE,
            false => any_entry(queue, lkey, addr, length),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn any_entry(queue: &mut SendQueue, lkey: u32, addr: u64, length: u32) {
    // SAFETY: there is one entry, for whose memory the program answers.
    unsafe { queue.set_entries(&ibv_sge { addr, length, lkey }, 1) };
}

/// A [`WithBytes`] for a request of the quick way.
unsafe extern "C" fn quick_bytes<const OPCODE: u32, const FLAGS: u32>(
    queue: &mut SendQueue,
    addr: *mut c_void,
    length: usize,
) {
    // SAFETY: the program's bytes are readable.
    unsafe {
        match queue.sender.quick_inline::<OPCODE>(
            &queue.batch.work,
            queue.batch.flags::<FLAGS>(),
            addr.cast(),
            length,
        ) {
            true => queue.batch.pending = Shape::NONE,
            false => any_bytes(queue, addr, length),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn any_bytes(queue: &mut SendQueue, addr: *mut c_void, length: usize) {
    // SAFETY: there is one piece, which is readable.
    unsafe { queue.set_inline_list(&ibv_data_buf { addr, length }, 1) };
}
