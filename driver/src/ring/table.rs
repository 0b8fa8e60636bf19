//! Arrays indexed by ring position, without a bounds check.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

/// A shared array whose length is a power of two, and whose index wraps.
///
/// `AHEAD` more items lie before it, which no index reaches but the same pointer does.
#[derive(Debug)]
pub(crate) struct Table<T, const AHEAD: usize = 0> {
    items: Arc<[T]>,
    /// The offset of the last item, in bytes.
    last: usize,
}

impl<T, const AHEAD: usize> Table<T, AHEAD> {
    /// Holds at least `len` items.
    pub(crate) fn new(len: usize, item: impl FnMut(usize) -> T) -> Self {
        const { assert!(size_of::<T>().is_power_of_two()) };
        let len = len.next_power_of_two();
        Self { items: (0..AHEAD + len).map(item).collect(), last: (len - 1) * size_of::<T>() }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.items.len() - AHEAD
    }

    #[inline(always)]
    pub(crate) fn borrow(&self) -> TableRef<'_, T> {
        // SAFETY: there is at least one item after those ahead.
        let first = unsafe { NonNull::from(&*self.items).cast().add(AHEAD) };
        TableRef { first, last: self.last, items: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn at(&self, index: u32) -> &T {
        self.borrow().at_offset(index as usize * size_of::<T>())
    }

    /// # Safety
    ///
    /// `offset` must be that of an item, in bytes.
    #[inline(always)]
    pub(crate) unsafe fn at_offset_unchecked(&self, offset: usize) -> &T {
        // SAFETY: the caller's promise.
        unsafe { &*self.items.as_ptr().add(AHEAD).byte_add(offset) }
    }

    #[inline(always)]
    pub(crate) fn ahead(&self) -> &[T; AHEAD] {
        // SAFETY: the items start with that many.
        unsafe { &*self.items.as_ptr().cast() }
    }
}

impl<T> Table<T> {
    /// # Panics
    ///
    /// If the table has been cloned.
    pub(crate) fn at_mut(&mut self, index: u32) -> &mut T {
        let items = Arc::get_mut(&mut self.items).expect("a table that changes is not shared");
        &mut items[index as usize & (items.len() - 1)]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter()
    }
}

impl<T: Default, const AHEAD: usize> Table<T, AHEAD> {
    pub(crate) fn zeroed(len: usize) -> Self {
        Self::new(len, |_| T::default())
    }
}

impl<T, const AHEAD: usize> Clone for Table<T, AHEAD> {
    fn clone(&self) -> Self {
        Self { items: self.items.clone(), last: self.last }
    }
}

/// A borrowed [`Table`], which a loop keeps in registers.
#[derive(Debug)]
pub(crate) struct TableRef<'a, T> {
    first: NonNull<T>,
    last: usize,
    items: PhantomData<&'a [T]>,
}

// SAFETY: it stands for a `&[T]`.
unsafe impl<T: Sync> Send for TableRef<'_, T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for TableRef<'_, T> {}

impl<'a, T> TableRef<'a, T> {
    /// The item that holds byte `offset` of the table, repeated without end.
    #[inline(always)]
    pub(crate) fn at_offset(&self, offset: usize) -> &'a T {
        // SAFETY: the table's length and an item's size are powers of two, so the masked offset is
        // that of an item.
        unsafe { self.first.byte_add(offset & self.last).as_ref() }
    }
}
