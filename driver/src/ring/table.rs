//! Arrays indexed by ring position, without a bounds check.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use super::sync::LINE;

/// A shared array whose length is a power of two, and whose index wraps. It shares no cache line
/// with anything else.
#[derive(Debug)]
pub(crate) struct Table<T> {
    items: TableRef<'static, T>,
    /// Holds the items, and perhaps those of other tables.
    _slab: Arc<[T]>,
}

impl<T> Table<T> {
    /// Holds at least `len` items.
    pub(crate) fn new(len: usize, item: impl Fn(usize) -> T) -> Self {
        Self::many(1, len, item).next().expect("one was asked for")
    }

    /// `count` tables in one allocation, so that a walk over all of them touches few pages.
    ///
    /// The line between two also keeps their first items from falling in the same cache sets.
    pub(crate) fn many(
        count: usize,
        len: usize,
        item: impl Fn(usize) -> T,
    ) -> impl Iterator<Item = Self> {
        let (len, gap) = (len.next_power_of_two(), LINE.div_ceil(size_of::<T>()));
        let indices =
            (0..count * (gap + len) + gap).map(|at| (at % (gap + len)).saturating_sub(gap));
        let slab: Arc<[T]> = indices.map(item).collect();
        (0..count).map(move |table| {
            let first = NonNull::from(&slab[table * (gap + len) + gap..][..len]).cast();
            let items = TableRef { first, last: (len - 1) * Self::SCALE, items: PhantomData };
            Self { items, _slab: slab.clone() }
        })
    }

    const SCALE: usize = TableRef::<T>::SCALE;

    pub(crate) fn len(&self) -> usize {
        self.items.last / Self::SCALE + 1
    }

    #[inline(always)]
    pub(crate) fn borrow(&self) -> TableRef<'_, T> {
        self.items
    }

    #[inline(always)]
    pub(crate) fn at(&self, index: usize) -> &T {
        self.borrow().at(index)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len()).map(|index| self.at(index))
    }
}

impl<T: Default> Table<T> {
    pub(crate) fn zeroed(len: usize) -> Self {
        Self::new(len, |_| T::default())
    }
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Self { items: self.items, _slab: self._slab.clone() }
    }
}

/// A position in a ring or a table, times 8. An address can scale that on to 16, 32 or 64 bytes,
/// which it cannot do with the index, so such positions are kept and wrapped already scaled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Scaled(pub(super) usize);

impl Scaled {
    pub(crate) const STEP: usize = 8;

    #[inline(always)]
    pub(crate) fn of(index: usize) -> Self {
        Self(index.wrapping_mul(Self::STEP))
    }

    /// From a position that is scaled already.
    #[inline(always)]
    pub(crate) fn from_scaled(scaled: usize) -> Self {
        Self(scaled)
    }

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.0 / Self::STEP
    }

    /// The offset of the same position among items of `size` bytes, a multiple of 8. The position
    /// must have been wrapped.
    #[inline(always)]
    pub(crate) fn times(self, size: usize) -> usize {
        self.0 * (size / Self::STEP)
    }

    #[inline(always)]
    pub(crate) fn next(self) -> Self {
        self.plus(1)
    }

    #[inline(always)]
    pub(super) fn plus(self, items: usize) -> Self {
        Self(self.0.wrapping_add(Self::of(items).0))
    }

    /// Wrapped for a ring, a power of two long, whose last position is `last`.
    #[inline(always)]
    pub(super) fn within(self, last: Self) -> Self {
        Self(self.0 & last.0)
    }
}

/// A borrowed [`Table`], which a loop keeps in registers.
#[derive(Debug)]
pub(crate) struct TableRef<'a, T> {
    first: NonNull<T>,
    /// The last index, times [`TableRef::SCALE`].
    last: usize,
    items: PhantomData<&'a ()>,
}

// SAFETY: it stands for a `&[T]`.
unsafe impl<T: Sync> Send for TableRef<'_, T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for TableRef<'_, T> {}

impl<T> Clone for TableRef<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for TableRef<'_, T> {}

impl<'a, T: 'a> TableRef<'a, T> {
    const SCALE: usize = if size_of::<T>() >= Scaled::STEP { Scaled::STEP } else { 1 };

    /// The index within the table that `index` wraps to.
    #[inline(always)]
    pub(crate) fn wrap(self, index: usize) -> usize {
        (index.wrapping_mul(Self::SCALE) & self.last) / Self::SCALE
    }

    #[inline(always)]
    pub(crate) fn at(self, index: usize) -> &'a T {
        // SAFETY: `wrap` gives an index within the table.
        unsafe { self.get(self.wrap(index)) }
    }

    /// # Safety
    ///
    /// `index` must be within the table.
    #[inline(always)]
    pub(crate) unsafe fn get(self, index: usize) -> &'a T {
        // SAFETY: the table's slab lives for `'a`, and the caller keeps the index within it.
        unsafe { self.first.add(index).as_ref() }
    }

    /// As [`TableRef::wrap`]. The position may have anything in its low three bits.
    #[inline(always)]
    pub(crate) fn wrap_scaled(self, position: Scaled) -> Scaled {
        match Self::SCALE {
            Scaled::STEP => Scaled(position.0 & self.last),
            _ => Scaled::of(self.wrap(position.index())),
        }
    }

    #[inline(always)]
    pub(crate) fn at_scaled(self, position: Scaled) -> &'a T {
        // SAFETY: `wrap_scaled` gives a position within the table.
        unsafe { self.get_scaled(self.wrap_scaled(position)) }
    }

    /// # Safety
    ///
    /// `position` must have been wrapped for a table or ring of this length.
    #[inline(always)]
    pub(crate) unsafe fn get_scaled(self, position: Scaled) -> &'a T {
        // SAFETY: a wrapped position is a whole number of steps, and less than the length.
        unsafe {
            match Self::SCALE {
                Scaled::STEP => self.first.byte_add(position.times(size_of::<T>())).as_ref(),
                _ => self.get(position.index()),
            }
        }
    }
}
