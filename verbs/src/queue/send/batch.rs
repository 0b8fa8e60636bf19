//! The requests from `ibv_wr_start` to `ibv_wr_complete`, each of which comes in several calls.

use std::mem::{self, MaybeUninit};

use mlx5_prm::FenceMode;

use super::Sender;
use super::general::Data;
use crate::abi::*;
use crate::boundary::{Errno, Failure, Result, caught, refuse};
use crate::queue::receive::list;

/// What the request in hand still lacks.
const DATA: u8 = 1;
const ADDRESS: u8 = 2;

#[derive(Default)]
pub(super) struct Batch {
    /// The request in hand.
    work: ibv_send_wr,
    lacks: u8,
    /// The first failure.
    failure: Option<Failure>,
    start: Mark,
    /// Its data, if that came before its address.
    early: Early,
}

/// Where a queue stood.
#[derive(Default, Clone, Copy)]
struct Mark {
    index: u16,
    posted: u16,
    fence: FenceMode,
}

#[derive(Default)]
struct Early {
    is_inline: bool,
    entries: Vec<ibv_sge>,
    bytes: Vec<u8>,
}

impl Sender {
    #[inline(always)]
    pub(crate) fn start_batch(&mut self) {
        self.batch.start =
            Mark { index: self.ring.index(), posted: self.posted, fence: self.fence };
    }

    /// Fails the batch if the request in hand still lacks something.
    #[inline(always)]
    fn expect_whole(&mut self) {
        if self.batch.lacks != 0 {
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
        self.batch.lacks = if ADDRESSED { DATA | ADDRESS } else { DATA };
        let work = &mut self.batch.work;
        (work.opcode, work.wr_id, work.send_flags) = (opcode, wr_id, flags);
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
        self.attempt(|sender| unsafe { sender.push_any(work, Data::Entries(&[])) });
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
        // SAFETY: writing a request leaves the batch alone.
        unsafe {
            if self.batch.lacks == DATA && self.quick_slice(&self.batch.work.clone(), &entry) {
                self.batch.lacks = 0;
            } else {
                self.set_other_entry(entry.lkey, entry.addr, entry.length);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Sender::set_entry`].
    #[inline(never)]
    unsafe extern "C" fn set_other_entry(&mut self, lkey: u32, addr: u64, length: u32) {
        // SAFETY: there is one entry.
        unsafe { self.set_entries(&ibv_sge { addr, length, lkey }, 1) };
    }

    /// # Safety
    ///
    /// As for [`Sender::set_entry`]; and there must be `count` entries.
    #[inline(never)]
    pub(crate) unsafe fn set_entries(&mut self, first: *const ibv_sge, count: usize) {
        // SAFETY: as the caller has it.
        self.attempt(|sender| unsafe { sender.set_data(Data::Entries(list(first, count)?)) });
    }

    /// # Safety
    ///
    /// The bytes must be readable.
    #[inline(always)]
    pub(crate) unsafe fn set_inline(&mut self, piece: ibv_data_buf) {
        let ibv_data_buf { addr, length } = piece;
        // SAFETY: as the caller has it.
        unsafe {
            if self.batch.lacks == DATA
                && self.quick_inline(&self.batch.work.clone(), addr.cast(), length)
            {
                self.batch.lacks = 0;
            } else {
                self.set_inline_list(&ibv_data_buf { addr, length }, 1);
            }
        }
    }

    /// # Safety
    ///
    /// There must be `count` pieces, each readable.
    #[inline(never)]
    pub(crate) unsafe fn set_inline_list(&mut self, first: *const ibv_data_buf, count: usize) {
        // SAFETY: as the caller has it.
        self.attempt(|sender| unsafe {
            let pieces =
                list(first, count)?.iter().map(|it| (it.addr.cast_const().cast(), it.length));
            let mut room = [MaybeUninit::uninit(); _];
            let bytes = sender.gather(pieces, &mut room)?;
            sender.set_data(Data::Inline(bytes))
        });
    }

    /// Notes that `part` of the request has come, and says whether it is now whole.
    fn receive(&mut self, part: u8) -> Result<bool> {
        if self.batch.lacks & part == 0 {
            let why = "an `ibv_wr_set_` call has no request before it that needs it";
            return Err(refuse(Errno::INVAL, why));
        }
        self.batch.lacks &= !part;
        Ok(self.batch.lacks == 0)
    }

    /// # Safety
    ///
    /// As for [`Sender::push_any`].
    unsafe fn set_data(&mut self, data: Data<'_>) -> Result {
        if self.receive(DATA)? {
            // SAFETY: as the caller has it.
            return unsafe { self.push_any(&self.batch.work.clone(), data) };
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
        self.attempt(|sender| {
            fill(&mut sender.batch.work);
            if !sender.receive(ADDRESS)? {
                return Ok(());
            }
            let early = mem::take(&mut sender.batch.early);
            let data = if early.is_inline {
                Data::Inline(&early.bytes)
            } else {
                Data::Entries(&early.entries)
            };
            // SAFETY: the data was checked as it came.
            let outcome = unsafe { sender.push_any(&sender.batch.work.clone(), data) };
            sender.batch.early = early;
            outcome
        });
    }

    /// Rings for the batch or, if any of it was wrong, takes it all back.
    #[inline(always)]
    pub(crate) fn complete_batch(&mut self) -> std::ffi::c_int {
        if self.batch.lacks != 0 || self.batch.failure.is_some() {
            return self.fail_batch();
        }
        self.ring.ring();
        0
    }

    #[cold]
    #[inline(never)]
    fn fail_batch(&mut self) -> std::ffi::c_int {
        let unfinished =
            || refuse(Errno::INVAL, "a request of `ibv_wr_*` got no data, or no address");
        let failure = self.batch.failure.unwrap_or_else(unfinished);
        self.abort_batch();
        failure.raise()
    }

    pub(crate) fn abort_batch(&mut self) {
        let Mark { index, posted, fence } = self.batch.start;
        self.ring.seek(index);
        (self.posted, self.fence) = (posted, fence);
        (self.batch.lacks, self.batch.failure) = (0, None);
    }
}
