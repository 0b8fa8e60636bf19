//! What a layout keeps of the one that it replaces.

use std::collections::{HashMap, HashSet};

use crate::{Field, Kind, Layout, Role};

impl Layout {
    pub(crate) fn inherit(&mut self, old: &Self) {
        let known: HashMap<_, _> = old.named_fields().map(|field| (&*field.name, field)).collect();
        let mut redefined = vec![false; self.bits as usize];
        for field in self.fields.iter_mut().filter(|field| field.role != Role::Reserved) {
            let place = |field: &Field| (field.offset, field.width);
            match known.get(&*field.name).filter(|old| place(old) == place(field)) {
                Some(old) if field.kind == Kind::Uint => field.kind = old.kind.clone(),
                Some(_) => {}
                // The arms of a union do not contradict each other.
                None if self.is_union => {}
                None => bits_of(field, &mut redefined).into_iter().for_each(|bits| bits.fill(true)),
            }
        }
        if self.is_union != old.is_union {
            return;
        }
        let taken: HashSet<_> = self.named_fields().map(|field| field.name.clone()).collect();
        let kept = old.named_fields().filter(|field| {
            !taken.contains(&field.name)
                && bits_of(field, &mut redefined).is_some_and(|bits| !bits.contains(&true))
        });
        self.fields.extend(kept.cloned());
        self.fields.sort_by_key(|field| field.offset);
    }
}

/// `None` if the field ends after the layout.
fn bits_of<'a>(field: &Field, layout: &'a mut [bool]) -> Option<&'a mut [bool]> {
    layout.get_mut(field.offset as usize..field.end() as usize)
}
