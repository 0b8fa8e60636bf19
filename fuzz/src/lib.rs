//! What the targets with structured input share.
//!
//! Such a target does valid things, and the fuzzer's bytes choose which, and which fields to change.
//! So nearly every input gets past the checks at the door.

pub mod model;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use arbitrary::{Arbitrary, Result, Unstructured};
use mlx5_prm::reflect::{Kind, LayoutInfo};
use mlx5_prm::{Field, Layout};

/// As many steps as the rest of the input has bytes for. A `Vec` would mostly end after one or two.
#[derive(Debug)]
pub struct Steps<T>(pub Vec<T>);

impl<'a, T: Arbitrary<'a>> Arbitrary<'a> for Steps<T> {
    fn arbitrary(data: &mut Unstructured<'a>) -> Result<Self> {
        let next = || (!data.is_empty()).then(|| data.arbitrary());
        std::iter::from_fn(next).collect::<Result<_>>().map(Self)
    }
}

/// A field at any depth, and the offset of the layout that it is directly in.
pub type Leaf = (usize, &'static Field);

/// The fields of `layout` that are not layouts themselves.
pub fn leaves(layout: &'static LayoutInfo) -> Rc<[Leaf]> {
    thread_local! {
        static KNOWN: RefCell<HashMap<&'static str, Rc<[Leaf]>>> = RefCell::default();
    }
    if let Some(known) = KNOWN.with_borrow(|known| known.get(layout.name()).cloned()) {
        return known;
    }
    let within = |field: &'static Field| match field.kind() {
        Kind::Layout(inner) => leaves(inner)
            .iter()
            .map(|&(offset, leaf)| (field.byte_offset() + offset, leaf))
            .collect(),
        _ => vec![(0, field)],
    };
    let all: Rc<[Leaf]> = layout.fields().iter().flat_map(within).collect();
    KNOWN.with_borrow_mut(|known| known.insert(layout.name(), all.clone()));
    all
}

/// Writes as much of `value` as the field holds, if `bytes` reach that far.
pub fn set((offset, field): Leaf, bytes: &mut [u8], value: u64) {
    let value = value & u64::MAX >> 64_usize.saturating_sub(field.bit_width());
    bytes.get_mut(offset..).and_then(|bytes| field.write(bytes, value));
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Value {
    /// A variant of the field's enum, or else a number that is in use.
    Known(u8),
    Small(u8),
    /// Near the old value.
    Step(i8),
    Power(u8),
    Any(u64),
}

/// A few changes to fields. Half the time there is none.
#[derive(Debug, Clone, Default, Arbitrary)]
pub struct Changes(Vec<(u16, Value)>);

impl Changes {
    /// `known` has the numbers that are in use, such as those of keys and queues.
    pub fn apply_to(&self, layout: &'static LayoutInfo, bytes: &mut [u8], known: &[u64]) {
        for &(choice, value) in &self.0 {
            let Some(&leaf @ (offset, field)) = pick(&leaves(layout), choice) else { return };
            let value = match (value, field.kind()) {
                (Value::Known(choice), Kind::Enum(info)) => {
                    pick(info.variants(), choice).map(|it| it.value())
                }
                (Value::Known(choice), _) => pick(known, choice).copied(),
                (Value::Small(value), _) => Some(value.into()),
                (Value::Step(step), _) => {
                    let old = bytes.get(offset..).and_then(|bytes| field.read(bytes));
                    old.map(|old| old.wrapping_add_signed(step.into()))
                }
                (Value::Power(exponent), _) => Some(1 << (exponent % 64)),
                (Value::Any(value), _) => Some(value),
            };
            value.into_iter().for_each(|value| set(leaf, bytes, value));
        }
    }

    /// As [`Changes::apply_to`], for a typed layout.
    pub fn apply<L: Layout>(&self, mut layout: L, known: &[u64]) -> L {
        self.apply_to(L::INFO, layout.as_mut_bytes(), known);
        layout
    }
}

/// One of `choices`, unless there is none.
pub fn pick<T>(choices: &[T], choice: impl Into<usize>) -> Option<&T> {
    choices.get(choice.into().checked_rem(choices.len())?)
}

/// A length of up to 8 KiB, most often a short one.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Length(u8);

impl Length {
    pub fn get(self) -> u32 {
        u32::from(self.0).pow(2) / 8
    }
}
