//! The gate in front of an inbox's shelf.

use super::race;
use crate::ring::{Gated, Pass, UnsafeCell};

/// Loom fails a test in which two threads touch the cell with nothing to order them.
struct Counter(UnsafeCell<u32>);

impl Counter {
    fn add(&self) -> u32 {
        // SAFETY: loom checks that nothing else touches it.
        self.0.with_mut(|count| unsafe {
            *count += 1;
            *count
        })
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.add();
    }
}

fn visit(pass: Pass<Counter>) -> Option<u32> {
    pass.enter().map(|mut inside| inside.get().add())
}

#[test]
fn one_thread_is_inside_at_a_time_and_sees_what_the_last_did() {
    loom::model(|| {
        let gated = Gated::new(Counter(UnsafeCell::new(0))).unwrap();
        let pass = gated.pass();
        let (first, second) = race(move || visit(pass), || visit(pass));
        assert_eq!(first.unwrap() + second.unwrap(), 1 + 2);
    });
}

#[test]
fn a_visit_comes_wholly_before_the_drop_or_fails() {
    loom::model(|| {
        let gated = Gated::new(Counter(UnsafeCell::new(0))).unwrap();
        let pass = gated.pass();
        let (visited, ()) = race(move || visit(pass), || drop(gated));
        assert!(matches!(visited, None | Some(1)));
        assert_eq!(visit(pass), None);
    });
}
