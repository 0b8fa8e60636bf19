//! Memory keys: who may touch which bytes, and where those are.

use mlx5_prm::wqe::BLOCK_BYTES;
use mlx5_prm::{AccessMode, Klm, Mkc, Mkey, Mtt, WqeDataSeg, u24};
use zerocopy::{FromBytes, transmute};

use super::Denied;
use super::pages::Pages;
use super::strided::Strided;
use crate::table::Table;

/// The `max_indirection` of real cards, which also ends a cycle of keys.
const MAX_DEPTH: u8 = 4;
/// The `qpn` of a key that is bound to no QP.
pub(crate) const ANY_QP: u24 = u24::new(0xff_ffff);

/// Where a memory key's addresses lead.
pub(crate) enum Translation {
    /// The MTT, KLM or KSM entries of the command, as `access_mode` says; none for a physical key
    /// or one that a UMR will fill.
    Entries(Vec<u8>),
    /// A part of a umem, whose first byte is at `start_addr`.
    Umem(Pages),
}

/// The queue on whose behalf memory is touched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct User {
    pub(crate) pd: u24,
    pub(crate) qpn: u24,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    Atomic,
}

/// A range of a key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Buffer {
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) len: u32,
}

impl Buffer {
    /// Up to `len` bytes from `offset` on, which lies within the buffer.
    pub(crate) fn part(self, offset: u32, len: u32) -> Self {
        Self {
            address: self.address.wrapping_add(offset.into()),
            len: len.min(self.len - offset),
            ..self
        }
    }
}

impl From<&WqeDataSeg> for Buffer {
    fn from(segment: &WqeDataSeg) -> Self {
        Self { address: segment.addr(), key: segment.lkey(), len: segment.length() }
    }
}

/// Bytes that are adjacent on the bus, or in the device's own memory.
pub(super) struct Span {
    pub(super) on_device: bool,
    pub(super) iova: u64,
    pub(super) len: usize,
}

pub(crate) struct Key {
    pub(crate) context: Mkc,
    translation: Translation,
    /// For a KLM key, the offset at which each entry ends.
    ends: Vec<u64>,
    /// Stands in for the entries of a KLM key that is strided.
    strided: Option<Strided>,
}

impl Key {
    pub(crate) fn new(context: Mkc, translation: Translation) -> Self {
        let mut key = Self { context, translation, ends: Vec::new(), strided: None };
        key.index_entries();
        key
    }

    /// Replaces entries from a byte offset on, if the key has room for them and they make sense.
    pub(crate) fn set_entries(&mut self, offset: u64, new: &[u8]) -> Option<()> {
        // Linux asks for just the room that a list needs, and then writes it in whole blocks.
        let room = self.context.translations_size().get().get();
        let room = room.next_multiple_of(BLOCK_BYTES as u64);
        let end = Some(offset + new.len() as u64).filter(|&end| end <= room)? as usize;
        let Translation::Entries(entries) = &mut self.translation else { return None };
        let before = (self.context.access_mode() == AccessMode::KLM).then(|| entries.clone());
        entries.resize(entries.len().max(end), 0);
        entries[offset as usize..end].copy_from_slice(new);
        if let Some(before) = before.filter(|_| Strided::read(entries).is_err()) {
            *entries = before;
            return None;
        }
        self.index_entries();
        Some(())
    }

    fn index_entries(&mut self) {
        if let (AccessMode::KLM, Translation::Entries(entries)) =
            (self.context.access_mode(), &self.translation)
        {
            let klms = entries
                .as_chunks::<{ Klm::BYTES }>()
                .0
                .iter()
                .map(|&klm| -> Klm { transmute!(klm) });
            let ends = klms.scan(0, |end, klm| {
                *end += u64::from(klm.byte_count().get());
                Some(*end)
            });
            self.ends = ends.collect();
            self.strided = Strided::read(entries).ok().flatten();
        }
    }

    /// Whether the key belongs to the user's protection domain, and to no other QP.
    pub(crate) fn serves(&self, user: User) -> bool {
        let qpn = self.context.qpn();
        self.context.pd() == user.pd && (qpn == ANY_QP || qpn == user.qpn)
    }

    fn allows(&self, access: Access, buffer: Buffer) -> bool {
        let context = &self.context;
        let right = match access {
            Access::LocalRead => context.lr(),
            Access::LocalWrite => context.lw(),
            Access::RemoteRead => context.rr(),
            Access::RemoteWrite => context.rw(),
            Access::Atomic => context.a(),
        };
        // The `start_addr` of a key to device memory says where that is. Its addresses start at 0.
        let on_device = context.access_mode() == AccessMode::MEMIC;
        let end = buffer
            .address
            .checked_sub(if on_device { 0 } else { context.start_addr() })
            .and_then(|at| at.checked_add(buffer.len.into()));
        right && end.is_some_and(|end| context.length64() || end <= context.len())
    }

    /// Where the byte at `address` is, and how many bytes follow it there.
    fn locate(&self, address: u64) -> Option<(Place, u64)> {
        let offset = address.wrapping_sub(self.context.start_addr());
        let entries = match &self.translation {
            Translation::Umem(pages) => {
                let (iova, run) = pages.try_locate(offset)?;
                return Some((Place::Bus(iova), run));
            }
            Translation::Entries(entries) => entries,
        };
        if let Some(strided) = &self.strided {
            let (key, address, run) = strided.locate(offset)?;
            return Some((Place::Key(key, address), run));
        }
        let size = self.context.log_page_size().count();
        let child = |index, within: u64, len: u64| {
            let klm: Klm = entry(entries, index)?;
            Some((Place::Key(klm.mkey(), klm.address().wrapping_add(within)), len - within))
        };
        match self.context.access_mode() {
            AccessMode::PA => Some((Place::Bus(address), u64::MAX)),
            AccessMode::MEMIC => {
                Some((Place::Device(self.context.start_addr().checked_add(address)?), u64::MAX))
            }
            AccessMode::MTT => {
                let at = offset.checked_add(self.context.start_addr() % size)?;
                let page = entry::<Mtt>(entries, at / size)?.with_rd_en(false).with_wr_en(false);
                Some((Place::Bus(page.ptag().wrapping_add(at % size)), size - at % size))
            }
            AccessMode::KSM => child(offset / size, offset % size, size),
            AccessMode::KLM => {
                let index = self.ends.partition_point(|&end| end <= offset);
                let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
                child(index as u64, offset - start, self.ends.get(index)? - start)
            }
            _ => None,
        }
    }
}

enum Place {
    Bus(u64),
    Device(u64),
    /// At an address of another key.
    Key(u32, u64),
}

fn entry<T: FromBytes>(entries: &[u8], index: u64) -> Option<T> {
    let at = usize::try_from(index).ok()?.checked_mul(size_of::<T>())?;
    T::read_from_prefix(entries.get(at..)?).ok().map(|(entry, _)| entry)
}

#[derive(Default)]
pub(crate) struct Keys {
    pub(crate) by_index: Table<Key>,
}

impl Keys {
    /// Checks a buffer against its own key, but not against the keys behind that.
    pub(crate) fn check(&self, user: User, access: Access, buffer: Buffer) -> Result<&Key, Denied> {
        let name = Mkey::new().with_key(buffer.key);
        let key = (self.by_index.get(name.index().value()))
            .filter(|key| {
                key.context.mkey_7_0() == name.tag() && !key.context.free() && key.serves(user)
            })
            .ok_or(Denied::Key)?;
        if key.allows(access, buffer) { Ok(key) } else { Err(Denied::Range) }
    }

    /// Sets `spans` to where a buffer lies. Returns whether any key on the way has relaxed ordering.
    pub(super) fn translate(
        &self,
        user: User,
        access: Access,
        buffer: Buffer,
        spans: &mut Vec<Span>,
    ) -> Result<bool, Denied> {
        spans.clear();
        self.walk(user, access, buffer, spans, MAX_DEPTH)
    }

    fn walk(
        &self,
        user: User,
        access: Access,
        mut buffer: Buffer,
        spans: &mut Vec<Span>,
        depth: u8,
    ) -> Result<bool, Denied> {
        let key = self.check(user, access, buffer)?;
        let (mut relaxed, earlier) = (key.context.relaxed_ordering_write(), spans.len());
        while buffer.len > 0 {
            let (place, run) = key.locate(buffer.address).ok_or(Denied::Range)?;
            let len = run.min(buffer.len.into()) as u32;
            match place {
                // Pages that follow each other are one span, so that a seeded run does not depend
                // on where the host happened to put them.
                Place::Bus(iova) => match spans[earlier..].last_mut() {
                    Some(last)
                        if !last.on_device
                            && last.iova.checked_add(last.len as u64) == Some(iova) =>
                    {
                        last.len += len as usize
                    }
                    _ => spans.push(Span { on_device: false, iova, len: len as usize }),
                },
                Place::Device(iova) => {
                    spans.push(Span { on_device: true, iova, len: len as usize })
                }
                Place::Key(key, address) => {
                    // A window grants remote rights of its own over what is locally accessible.
                    let reads = matches!(access, Access::LocalRead | Access::RemoteRead);
                    let access = if reads { Access::LocalRead } else { Access::LocalWrite };
                    let depth = depth.checked_sub(1).ok_or(Denied::Key)?;
                    relaxed |=
                        self.walk(user, access, Buffer { address, key, len }, spans, depth)?;
                }
            }
            buffer = buffer.part(len, u32::MAX);
        }
        Ok(relaxed)
    }
}
