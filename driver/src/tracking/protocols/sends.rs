//! A send queue's owner reuses its ring as the poller frees it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use mlx5_prm::{Cqe64, CqeOpcode};

use super::{race, shared, wait_until};
use crate::ring::{AtomicU64, Table, UnsafeCell};
use crate::tracking::outcome::Outcome;
use crate::tracking::progress::SendTarget;
use crate::tracking::{Failures, Flags, Mark, SendProgress, Serial, Wqes};
use crate::values::TransportKind;

const BLOCKS: u64 = 2;

fn sides(keeps_failed: bool) -> (SendProgress, SendTarget, &'static AtomicU64) {
    let failures = Failures::new(Wqes::Kept(HashMap::new()), TransportKind::Rc, keeps_failed);
    let (entries, failures) = (Table::zeroed(BLOCKS as usize), Arc::new(failures));
    let freed = &*Box::leak(Box::new(AtomicU64::new(0)));
    let progress = SendProgress::new(entries.clone(), freed, failures.clone());
    (progress, SendTarget { entries, context: 0, failures }, freed)
}

/// Files the request at `index`, with that as its cookie.
fn file(progress: &SendProgress, index: u64) {
    let mark = Mark::new(Serial::NONE + (index + 1), Flags::NONE);
    progress.entries.at(index as usize).set(mark, index);
}

#[test]
fn a_block_is_written_again_only_after_the_poller_is_done_with_it() {
    loom::model(|| {
        let (progress, target, freed) = sides(false);
        let (ours, theirs) = shared((AtomicU64::new(0), [0, 0].map(UnsafeCell::new)));
        let poller = move || {
            let (doorbell, wqes) = &*theirs;
            for index in 0..=BLOCKS {
                wait_until(|| doorbell.load(Acquire) > index);
                // SAFETY: loom checks that the owner is not writing it.
                let wqe = wqes[(index % BLOCKS) as usize].with(|wqe| unsafe { *wqe });
                let done = target.complete(freed, &Cqe64::new().with_wqe_counter(index as u16));
                assert_eq!((wqe, done.map(|(_, cookie)| cookie)), (index, Some(index)));
            }
        };
        let (doorbell, wqes) = &*ours;
        race(poller, || {
            for index in 0..=BLOCKS {
                wait_until(|| index < progress.completed().since(Serial::NONE) + BLOCKS);
                // SAFETY: loom checks that the poller is not reading it.
                wqes[(index % BLOCKS) as usize].with_mut(|wqe| unsafe { *wqe = index });
                file(&progress, index);
                doorbell.store(index + 1, Release);
            }
        });
        assert_eq!(progress.completed(), Serial::NONE + (BLOCKS + 1));
    });
}

#[test]
fn once_its_failures_are_reported_the_owner_knows_the_first() {
    loom::model(|| {
        let (progress, target, freed) = sides(true);
        (0..BLOCKS).for_each(|index| file(&progress, index));
        let poller = move || {
            let error = Cqe64::new().with_opcode(CqeOpcode::REQ_ERR);
            [0, 1].map(|index| target.fail::<()>(freed, &error.with_wqe_counter(index)))
        };
        let (outcomes, ()) = race(poller, || {
            wait_until(|| progress.reported() == Serial::NONE + BLOCKS);
            assert_eq!((progress.first_failed(), progress.completed()), (Some(0), Serial::NONE));
            progress.forget_failure();
        });
        assert!(matches!(outcomes, [Outcome::Failed(_), Outcome::Silent]));
        assert_eq!((progress.first_failed(), progress.completed()), (None, Serial::NONE + BLOCKS));
    });
}
