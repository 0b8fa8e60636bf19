//! The DMA mapping table: the model's only way into host memory.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering, fence};

use mlx5_prm::Field;

use super::relay::Relay;

/// An access that the mapping table does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("address {iova:#x} is not mapped for {}", if *write { "writing" } else { "reading" })]
pub(crate) struct DmaFault {
    pub(crate) iova: u64,
    pub(crate) write: bool,
}

#[derive(Clone, Copy, Debug)]
struct Mapping {
    host: NonNull<u8>,
    len: u64,
    writable: bool,
    /// Its pages may go at any time, so only the [`Relay`] touches them.
    of_file: bool,
}

/// Bytes that lie in one mapping.
struct Run {
    host: NonNull<u8>,
    len: usize,
    of_file: bool,
}

/// Host memory by I/O virtual address. Mappings never overlap.
#[derive(Debug, Default)]
pub(crate) struct Dma {
    mappings: BTreeMap<u64, Mapping>,
    /// Counts changes that take memory away, which ends the life of every [`Word`].
    generation: u64,
    bus_master: bool,
    /// From the first mapping of a file on.
    relay: Option<Relay>,
}

// SAFETY: `map` obliges its caller to keep the memory valid for access from any thread.
unsafe impl Send for Dma {}

/// A doorbell record that is read often, with its translation remembered.
#[derive(Debug)]
pub(crate) struct Word {
    iova: u64,
    host: Option<(u64, NonNull<u32>)>,
}

// SAFETY: the pointer is only used through the `Dma` that made it, which is `Send`.
unsafe impl Send for Word {}

impl Word {
    /// One word of the doorbell record at `record`.
    pub(crate) fn at(record: u64, word: Field) -> Self {
        Self { iova: record.wrapping_add(word.byte_offset() as u64), host: None }
    }
}

impl Dma {
    /// Adds a mapping, replacing whatever it overlaps.
    ///
    /// # Safety
    /// As [`Function::map`](crate::Function::map).
    pub(crate) unsafe fn map(&mut self, iova: u64, host: NonNull<u8>, len: u64, writable: bool) {
        self.insert(iova, Mapping { host, len, writable, of_file: false });
    }

    /// As [`Dma::map`], for a view of a file that may shrink.
    ///
    /// # Safety
    /// As [`Function::map_file_view`](crate::Function::map_file_view).
    pub(crate) unsafe fn map_file_view(
        &mut self,
        iova: u64,
        host: NonNull<u8>,
        len: u64,
        writable: bool,
    ) -> io::Result<()> {
        self.relay = Some(self.relay.take().map_or_else(Relay::new, Ok)?);
        self.insert(iova, Mapping { host, len, writable, of_file: true });
        Ok(())
    }

    fn insert(&mut self, iova: u64, mapping: Mapping) {
        let len = mapping.len.min(u64::MAX - iova);
        if len > 0 {
            self.unmap(iova, len);
            self.mappings.insert(iova, Mapping { len, ..mapping });
        }
    }

    pub(crate) fn mappings(&self) -> usize {
        self.mappings.len()
    }

    /// Removes a range, which may cover any number of mappings or parts of them.
    pub(crate) fn unmap(&mut self, iova: u64, len: u64) {
        let end = iova.saturating_add(len);
        while let Some((&start, &old)) = self.mappings.range(..end).next_back() {
            if len == 0 || start + old.len <= iova {
                break;
            }
            self.generation += 1;
            self.mappings.remove(&start);
            if start + old.len > end {
                // SAFETY: `end` lies inside the old mapping.
                let host = unsafe { old.host.add((end - start) as usize) };
                let len = start + old.len - end;
                self.mappings.insert(end, Mapping { host, len, ..old });
            }
            if start < iova {
                let len = iova - start;
                self.mappings.insert(start, Mapping { len, ..old });
            }
        }
    }

    /// Follows the bus-master bit of configuration space. Without it every access faults.
    pub(crate) fn set_bus_master(&mut self, enabled: bool) {
        self.generation += u64::from(self.bus_master != enabled);
        self.bus_master = enabled;
    }

    /// The host address of `iova`, and how many of `len` bytes follow it in the same mapping.
    fn translate(&self, iova: u64, len: usize, write: bool) -> Result<Run, DmaFault> {
        match self.mappings.range(..=iova).next_back() {
            Some((&start, mapping))
                if self.bus_master
                    && iova - start < mapping.len
                    && (mapping.writable || !write) =>
            {
                let offset = iova - start;
                // SAFETY: the offset lies inside the mapping.
                let host = unsafe { mapping.host.add(offset as usize) };
                let len = (mapping.len - offset).min(len as u64) as usize;
                Ok(Run { host, len, of_file: mapping.of_file })
            }
            _ => Err(DmaFault { iova, write }),
        }
    }

    /// As [`Dma::translate`], for an atomic access, which the relay cannot make.
    fn translate_word(
        &self,
        iova: u64,
        len: usize,
        write: bool,
    ) -> Result<(NonNull<u8>, usize), DmaFault> {
        let run = self.translate(iova, len, write)?;
        if run.of_file { Err(DmaFault { iova, write }) } else { Ok((run.host, run.len)) }
    }

    /// Copies all of a run, and says whether its pages were there.
    ///
    /// # Safety
    /// One of `from` and `to` must be the run's start, as translated for that direction, and the
    /// other that many bytes of the model's own.
    #[inline]
    unsafe fn copy(&self, run: &Run, from: *const u8, to: *mut u8) -> bool {
        if run.of_file {
            // SAFETY: whoever mapped the run keeps references off what the function writes.
            return self
                .relay
                .as_ref()
                .is_some_and(|relay| unsafe { relay.copy(from, to, run.len) });
        }
        // SAFETY: whoever mapped the run keeps it valid, and the model's own memory is elsewhere.
        unsafe { from.copy_to_nonoverlapping(to, run.len) };
        true
    }

    pub(crate) fn read(&self, mut iova: u64, mut bytes: &mut [u8]) -> Result<(), DmaFault> {
        while !bytes.is_empty() {
            let run @ Run { host, len, .. } = self.translate(iova, bytes.len(), false)?;
            // SAFETY: the run was translated for reading, and is no longer than `bytes`.
            if !unsafe { self.copy(&run, host.as_ptr(), bytes.as_mut_ptr()) } {
                return Err(DmaFault { iova, write: false });
            }
            bytes = &mut bytes[len..];
            iova += len as u64;
        }
        Ok(())
    }

    /// Reads `len` bytes to the end of `out`.
    pub(crate) fn append(&self, iova: u64, len: usize, out: &mut Vec<u8>) -> Result<(), DmaFault> {
        let start = out.len();
        out.resize(start + len, 0);
        self.read(iova, &mut out[start..])
    }

    pub(crate) fn write(&self, mut iova: u64, mut bytes: &[u8]) -> Result<(), DmaFault> {
        while !bytes.is_empty() {
            let run @ Run { host, len, .. } = self.translate(iova, bytes.len(), true)?;
            // SAFETY: the run was translated for writing, and is no longer than `bytes`.
            if !unsafe { self.copy(&run, bytes.as_ptr(), host.as_ptr()) } {
                return Err(DmaFault { iova, write: true });
            }
            bytes = &bytes[len..];
            iova += len as u64;
        }
        Ok(())
    }

    /// Whether a write of `len` bytes would succeed.
    pub(crate) fn check_write(&self, mut iova: u64, mut len: usize) -> Result<(), DmaFault> {
        while len > 0 {
            let run = self.translate(iova, len, true)?;
            if run.of_file {
                // A file loses its end first.
                self.read(iova + run.len as u64 - 1, &mut [0])
                    .map_err(|_| DmaFault { iova, write: true })?;
            }
            len -= run.len;
            iova += run.len as u64;
        }
        Ok(())
    }

    /// Writes a queue entry whose last four bytes hand it to the host. They become visible
    /// together, and after the rest of the entry and every earlier write.
    pub(crate) fn publish(&self, iova: u64, entry: &[u8]) -> Result<(), DmaFault> {
        let (body, last) = entry.split_last_chunk::<4>().expect("an entry has a last word");
        self.write(iova, body)?;
        let iova = iova + body.len() as u64;
        let (host, len) = self.translate_word(iova, last.len(), true)?;
        if len == last.len() && host.cast::<u32>().is_aligned() {
            // SAFETY: four aligned bytes are mapped writable.
            unsafe { AtomicU32::from_ptr(host.as_ptr().cast()) }
                .store(u32::from_ne_bytes(*last), Ordering::Release);
            return Ok(());
        }
        for (at, byte) in (iova..).zip(last) {
            let (host, _) = self.translate_word(at, 1, true)?;
            // SAFETY: the byte is mapped writable.
            unsafe { AtomicU8::from_ptr(host.as_ptr()) }.store(*byte, Ordering::Release);
        }
        Ok(())
    }

    /// Reads a doorbell record in one piece. Later reads see what the host wrote before it.
    #[inline]
    pub(crate) fn load(&self, word: &mut Word) -> Result<[u8; 4], DmaFault> {
        let host = match word.host {
            Some((generation, host)) if generation == self.generation => host,
            _ => {
                let (host, len) = self.translate_word(word.iova, 4, false)?;
                if len < 4 || !host.cast::<u32>().is_aligned() {
                    return Err(DmaFault { iova: word.iova, write: false });
                }
                word.host = Some((self.generation, host.cast()));
                host.cast()
            }
        };
        // SAFETY: the word is aligned and mapped, as nothing was unmapped since its translation.
        // A relaxed load is allowed on read-only memory.
        let value = unsafe { AtomicU32::from_ptr(host.as_ptr()) }.load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        Ok(value.to_ne_bytes())
    }
}

#[cfg(test)]
mod tests {
    use mlx5_prm::QpDoorbellRecord;

    use super::*;

    fn mapped(memory: &mut [u32; 16]) -> Dma {
        let mut dma = Dma::default();
        dma.set_bus_master(true);
        let host = NonNull::from(memory).cast::<u8>();
        // SAFETY: each test's array outlives its table, and is not touched meanwhile.
        unsafe {
            dma.map(0x1000, host, 32, true);
            dma.map(0x1020, host.add(32), 32, false);
        }
        dma
    }

    #[test]
    fn an_access_is_split_at_mappings_and_checked_in_each() {
        let mut memory = [0; 16];
        let dma = mapped(&mut memory);
        assert_eq!(dma.read(0x1010, &mut [0; 48]), Ok(()));
        assert_eq!(dma.read(0x1010, &mut [0; 49]), Err(DmaFault { iova: 0x1040, write: false }));
        assert_eq!(dma.write(0x1010, &[0; 17]), Err(DmaFault { iova: 0x1020, write: true }));
    }

    #[test]
    fn unmapping_a_middle_keeps_both_ends_and_forgets_translations() {
        let mut memory = std::array::from_fn(|index| index as u32);
        let mut dma = mapped(&mut memory);
        let mut word = Word::at(0x1008, QpDoorbellRecord::RECEIVE);
        assert_eq!(dma.load(&mut word), Ok(2u32.to_ne_bytes()));
        dma.unmap(0x1008, 8);
        assert!(dma.load(&mut word).is_err());
        assert_eq!(
            dma.load(&mut Word::at(0x1004, QpDoorbellRecord::RECEIVE)),
            Ok(1u32.to_ne_bytes())
        );
        assert_eq!(
            dma.load(&mut Word::at(0x1010, QpDoorbellRecord::RECEIVE)),
            Ok(4u32.to_ne_bytes())
        );
        dma.unmap(0, u64::MAX);
        assert!(dma.mappings.is_empty());
    }
}
