//! Objects by number.

/// A table indexed by object number. The firmware keeps numbers low, so it stays dense.
pub(crate) struct Table<T>(Vec<Option<Box<T>>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    pub(crate) fn insert(&mut self, number: u32, object: T) {
        let at = number as usize;
        self.0.resize_with(self.0.len().max(at + 1), || None);
        self.0[at] = Some(Box::new(object));
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<Box<T>> {
        self.0.get_mut(number as usize)?.take()
    }

    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        self.0.get(number as usize)?.as_deref()
    }

    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.0.get_mut(number as usize)?.as_deref_mut()
    }
}
