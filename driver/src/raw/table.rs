//! Arrays indexed by ring position, without a bounds check.

use std::sync::Arc;

/// A shared array whose length is a power of two, and whose index wraps.
#[derive(Debug)]
pub(crate) struct Table<T> {
    items: Arc<[T]>,
    /// The length less one.
    mask: usize,
}

impl<T> Table<T> {
    /// Holds at least `len` items.
    pub(crate) fn new(len: usize, item: impl FnMut(usize) -> T) -> Self {
        let len = len.next_power_of_two();
        Self { items: (0..len).map(item).collect(), mask: len - 1 }
    }

    #[inline(always)]
    pub(crate) fn mask(&self) -> usize {
        self.mask
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.mask + 1
    }

    #[inline(always)]
    pub(crate) fn at(&self, index: u32) -> &T {
        // SAFETY: the masked index is at most `mask`, which is below the length.
        unsafe { self.items.get_unchecked(index as usize & self.mask) }
    }

    /// # Safety
    ///
    /// `index` must be below the length.
    #[inline(always)]
    pub(crate) unsafe fn at_unchecked(&self, index: u32) -> &T {
        // SAFETY: the caller's promise.
        unsafe { self.items.get_unchecked(index as usize) }
    }

    /// # Panics
    ///
    /// If the table has been cloned.
    pub(crate) fn at_mut(&mut self, index: u32) -> &mut T {
        let items = Arc::get_mut(&mut self.items).expect("a table that changes is not shared");
        &mut items[index as usize & self.mask]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter()
    }
}

impl<T: Default> Table<T> {
    pub(crate) fn zeroed(len: usize) -> Self {
        Self::new(len, |_| T::default())
    }
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Self { items: self.items.clone(), mask: self.mask }
    }
}
