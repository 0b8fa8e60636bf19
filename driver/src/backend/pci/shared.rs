//! Memory that the back end itself shares with firmware.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use mlx5_prm::{Field, Layout};

use super::function::{Function, Mapping};
use crate::backend::Span;
use crate::values::Result;

/// Zeroed pages, mapped for the function until they are dropped.
#[derive(Debug)]
pub(super) struct SharedMemory(Mapping);

impl SharedMemory {
    pub(super) fn new(function: &Arc<Function>, len: usize, align: usize) -> Result<Self> {
        let memory = Span::new(len.next_multiple_of(rustix::param::page_size()))?;
        function.map(memory, align, 0, true).map(Self)
    }

    pub(super) fn len(&self) -> usize {
        self.0.memory().len()
    }

    /// The function's address for the byte at `offset`.
    pub(super) fn iova(&self, offset: usize) -> u64 {
        self.0.iova() + offset as u64
    }

    /// Copies out a layout that the function has handed over.
    pub(super) fn read<L: Layout>(&self, offset: usize) -> L {
        // SAFETY: in bounds; a layout has no alignment, and any bytes are a value of it.
        unsafe { self.at::<L>(offset).read() }
    }

    /// Copies in a layout that the function does not own yet.
    pub(super) fn write<L: Layout>(&mut self, offset: usize, value: &L) {
        // SAFETY: in bounds, and a layout has no alignment.
        unsafe { self.at::<L>(offset).write(*value) }
    }

    /// Reads an ownership bit of the layout at `offset`, which the function may be writing.
    pub(super) fn flag(&self, offset: usize, field: Field) -> bool {
        let dword = self.at::<u32>(offset + field.dword_offset());
        assert!(dword.is_aligned());
        // SAFETY: in bounds and aligned, and our own writes need `&mut self`.
        let dword = unsafe { AtomicU32::from_ptr(dword) }.load(Ordering::Acquire);
        field.extract(u32::from_be(dword)) != 0
    }

    fn at<T>(&self, offset: usize) -> *mut T {
        assert!(offset + size_of::<T>() <= self.len());
        self.0.memory().as_ptr().as_ptr().wrapping_add(offset).cast()
    }
}
