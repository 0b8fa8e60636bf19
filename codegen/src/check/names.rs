//! Checks that names are distinct, both as written and as they come out in Rust.

use std::collections::HashMap;

use crate::emit::names;
use crate::syntax::{Item, width_digits};
use crate::{Diagnostic, Enum, Layout, Location};

/// The Rust names taken so far in one scope, and by whom.
#[derive(Default)]
struct Scope<'a>(HashMap<String, (&'a str, &'a Location)>);

impl<'a> Scope<'a> {
    fn claim(
        &mut self,
        owner: &str,
        name: &'a str,
        location: &'a Location,
        rust_names: impl IntoIterator<Item = String>,
    ) -> Option<Diagnostic> {
        rust_names.into_iter().find_map(|rust_name| {
            let (other, first) = self.0.insert(rust_name.clone(), (name, location))?;
            let message = if other == name {
                format!("duplicate name `{owner}{name}`, first declared at {first}")
            } else {
                format!("duplicate name: `{owner}{name}` and `{other}` at {first} both become `{rust_name}` in Rust")
            };
            Some(Diagnostic::new(location, message))
        })
    }
}

pub(super) fn check_items(items: &[Item], mistakes: &mut Vec<Diagnostic>) {
    let mut scope = Scope::default();
    for item in items {
        let (name, location) = match item {
            Item::Enum(item) => (&item.name, &item.location),
            Item::Layout(decl) => (&decl.name, &decl.location),
            Item::Command(_) => continue,
        };
        if width_digits(name).is_some() {
            mistakes.push(Diagnostic::new(
                location,
                format!("`{name}` is a width, so it cannot name a type"),
            ));
        }
        mistakes.extend(scope.claim("", name, location, [names::type_name(name)]));
    }
}

pub(super) fn check_variants(item: &Enum, mistakes: &mut Vec<Diagnostic>) {
    let (mut scope, owner) = (Scope::default(), format!("{}.", item.name));
    for variant in &item.variants {
        mistakes.extend(scope.claim(
            &owner,
            &variant.name,
            &variant.location,
            [names::constant(&variant.name)],
        ));
    }
}

pub(super) fn check_members(layout: &Layout, mistakes: &mut Vec<Diagnostic>) {
    let (mut scope, owner) = (Scope::default(), format!("{}.", layout.name));
    for field in layout.named_fields() {
        mistakes.extend(scope.claim(&owner, &field.name, &field.location, names::of_field(field)));
    }
    for split in &layout.splits {
        mistakes.extend(scope.claim(
            &owner,
            &split.name,
            &split.location,
            names::accessors(&split.name),
        ));
    }
}
