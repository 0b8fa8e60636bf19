//! Moving to another ring, as Linux and libmlx5 do when they resize a CQ.
//!
//! The device ends the old ring with an entry that says so, and writes the next index in the new
//! one. The unread entries are copied there, each one index later, so that they fill the gap.

use std::ptr;

use mlx5_prm::cqe::Cqe;
use mlx5_prm::{Cqe64, Cqe128, CqeFormat, CqeOpcode};
use zerocopy::IntoBytes;

use super::{CqMemory, CqRing};
use crate::backend::barrier;

impl CqMemory {
    /// Writes an entry so that it counts as written at `index`.
    ///
    /// # Safety
    ///
    /// The ring must be mapped, and nobody else may be using that entry.
    unsafe fn place(&self, index: u64, mut entry: Cqe128) {
        let (cqe, lap) = (entry.cqe_mut(), self.lap(index));
        cqe.set_owner(lap % 2 == 1);
        if self.compressed {
            cqe.set_validity_iteration_count(lap);
        }
        let bytes = &entry.as_bytes()[Cqe128::BYTES - self.entry_bytes..];
        // SAFETY: an entry ends where its CQE does.
        unsafe {
            let start = self.cqe(index).add(1).cast::<u8>().sub(bytes.len());
            start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
    }

    /// A copy of the entry that has this CQE.
    ///
    /// # Safety
    ///
    /// It must be a written entry of this ring, or one of its expansion.
    unsafe fn entry(&self, cqe: *mut Cqe64) -> Cqe128 {
        // SAFETY: an entry of 128 bytes starts a CQE's length before its CQE.
        unsafe {
            match self.entry_bytes {
                Cqe128::BYTES => cqe.sub(1).cast::<Cqe128>().read(),
                _ => Cqe128::new().with_cqe(cqe.read()),
            }
        }
    }
}

impl CqRing {
    /// Describes the `entries` at `ring` as its next ring, and marks them as unwritten.
    ///
    /// # Safety
    ///
    /// They must be mapped, and the device must not know them yet.
    pub(super) unsafe fn prepare(&self, ring: ptr::NonNull<u8>, entries: u32) -> CqMemory {
        let next = CqMemory { ring, entries, ..self.memory };
        next.check();
        let (first, lap) = (self.index(self.cursor()) + 1, u64::from(entries));
        let blank = Cqe128::new().with_cqe(Cqe64::new().with_opcode(CqeOpcode::INVALID));
        // SAFETY: nobody else uses the ring. An entry of the lap before counts as unwritten.
        (first..first + lap)
            .for_each(|index| unsafe { next.place(index.wrapping_sub(lap), blank) });
        next
    }

    /// Goes on in `next`, if the device has ended the present ring. Otherwise nothing changes.
    ///
    /// # Safety
    ///
    /// `next` must be from [`CqRing::prepare`], with no poll since, and stay mapped while `self` is
    /// used. No other thread may look at either ring meanwhile.
    pub(super) unsafe fn move_to(&mut self, next: CqMemory) -> bool {
        let unread = self.unread().filter(|unread| unread.len() < next.entries as usize);
        let Some(unread) = unread else { return false };
        let first = self.index(self.cursor()) + 1;
        for (index, entry) in (first..).zip(unread) {
            // SAFETY: the device writes only after these, and no further than a lap past the
            // consumer index, which is before them.
            unsafe { next.place(index, entry) };
        }
        self.restart(next, first);
        true
    }

    /// Publishes `index`, and opens a window there in `memory`.
    fn restart(&mut self, memory: CqMemory, index: u64) {
        // As at the end of a lap, with a window that is still to be published.
        let end = memory.end();
        (self.at, self.window_end, self.lap_end) = (end, end, end);
        self.bias = index.wrapping_sub((end.addr() >> self.shift) as u64);
        self.window_bytes = Self::WINDOW.min(memory.entries as usize) << self.shift;
        (self.memory, self.awaited) = (memory, self.owner);
        self.next_window(1);
        if !memory.compressed {
            // Windows end at multiples of their length, so that none wraps.
            let before = (memory.slot(index) << self.shift) % self.window_bytes;
            self.window_end = self.window_end.wrapping_byte_sub(before);
            self.pause = self.window_end;
        }
    }

    /// The entries before the one that ends the ring, with one for each completion of a compressed
    /// block; `None` if that one has not been written.
    fn unread(&self) -> Option<Vec<Cqe128>> {
        let (memory, first) = (self.memory, self.index(self.cursor()));
        let (mut unread, mut title) = (Vec::new(), Cqe64::new());
        // SAFETY: the ring is mapped while `self` is used, and an entry is read only if it is written.
        // A compressed ring has its expansion, in which its window lies.
        unsafe {
            if memory.compressed {
                let mut at = self.at;
                while at != self.window_end {
                    unread.push(memory.entry(at));
                    at = at.byte_add(memory.entry_bytes);
                }
                title = (*self.expansion).title;
            }
            while unread.len() < memory.entries as usize {
                let index = first + unread.len() as u64;
                if memory.span(index) == 0 {
                    break;
                }
                barrier::from_device();
                let entry = memory.entry(memory.cqe(index));
                let is_block = entry.cqe().format() == CqeFormat::COMPRESSED;
                match Cqe::parse(entry.cqe().as_bytes()) {
                    Ok(Cqe::Compressed(block)) if memory.compressed => {
                        unread.extend(block.expand(&title).map(|cqe| Cqe128::new().with_cqe(cqe)));
                    }
                    _ if !is_block && entry.cqe().opcode() == CqeOpcode::RESIZE_CQ => {
                        return Some(unread);
                    }
                    _ => unread.push(entry),
                }
                title = unread.last().map_or(title, |last| *last.cqe());
            }
        }
        None
    }
}
