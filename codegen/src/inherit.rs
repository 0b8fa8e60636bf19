//! What a layout keeps of the one that it replaces.

use std::collections::{HashMap, HashSet};

use crate::{Count, Field, Kind, Layout, Role};

impl Layout {
    pub(crate) fn inherit(&mut self, old: &Self) {
        let known: HashMap<_, _> = old.named_fields().map(|field| (&*field.name, field)).collect();
        let mut redefined = vec![false; self.bits as usize];
        for field in self.fields.iter_mut().filter(|field| field.role != Role::Reserved) {
            let place = |field: &Field| (field.offset, field.width);
            match known.get(&*field.name).filter(|old| place(old) == place(field)) {
                Some(old) => {
                    if field.kind == Kind::Uint {
                        field.kind = old.kind.clone();
                    }
                    if field.count == Count::Flexible && field.tail_count.is_none() {
                        field.tail_count = old.tail_count.clone();
                    }
                }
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

        let place = |field: &Field| (field.offset, field.bits());
        let in_place: HashSet<_> = self
            .named_fields()
            .filter(|field| known.get(&*field.name).is_some_and(|old| place(old) == place(field)))
            .map(|field| field.name.clone())
            .collect();
        let own: HashSet<_> = self.splits.iter().map(|split| split.name.clone()).collect();
        let kept = old.splits.iter().filter(|split| {
            !taken.contains(&split.name)
                && !own.contains(&split.name)
                && split.parts.iter().all(|part| in_place.contains(part))
        });
        self.splits.extend(kept.cloned());
    }
}

/// `None` if the field ends after the layout.
fn bits_of<'a>(field: &Field, layout: &'a mut [bool]) -> Option<&'a mut [bool]> {
    layout.get_mut(field.offset as usize..field.end() as usize)
}
