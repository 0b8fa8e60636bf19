//! Each command of each operation on memory, refused in turn.

use std::any::Any;
use std::fs::File;
use std::sync::{Arc, Mutex};

use mlx5::prm::{CommandOpcode, CommandStatus};
use mlx5::raw::Umem;
use mlx5::sim::CommandFault;
use mlx5::{
    Access, Error, ExternalRegion, IndirectRegion, Inline, OpenOptions, Pd, QpBuilder, Region,
    Request, Window,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::Loop;
use crate::costs::holdings;

const TWO_KEYS: Access = Access::REMOTE.union(Access::RELAXED_ORDERING);

type Operation = fn(&Loop) -> mlx5::Result<Box<dyn Any>>;

fn boxed(made: mlx5::Result<impl Any>) -> mlx5::Result<Box<dyn Any>> {
    Ok(Box::new(made?))
}

fn refusal() -> CommandFault {
    CommandFault::refuse(CommandStatus::NO_RESOURCES)
}

/// Registers a page whose owner is a clone of `witness`.
fn owned(pd: &Pd, witness: &Arc<Region>) -> mlx5::Result<ExternalRegion> {
    // SAFETY: the owner keeps the page, to which there are no references.
    unsafe { ExternalRegion::from_raw_parts(pd, witness.as_ptr(), 4096, TWO_KEYS, witness.clone()) }
}

#[test]
fn a_refused_command_leaves_nothing_of_what_was_being_made() {
    let operations: [(Operation, u32); 9] = [
        (|rig| boxed(Region::new(&rig.pd, 100, Access::REMOTE)), 1),
        (|rig| boxed(Region::new(&rig.pd, 3 << 20, TWO_KEYS)), 2),
        (|rig| boxed(rig.memory.share(&rig.pd, TWO_KEYS)), 2),
        (
            |rig| {
                let file = File::from(memfd_create("buffer", MemfdFlags::CLOEXEC).unwrap());
                file.set_len(4096).unwrap();
                boxed(ExternalRegion::from_dma_buf(&rig.pd, file, 0, 4096, TWO_KEYS))
            },
            2,
        ),
        (|rig| boxed(IndirectRegion::new(&rig.pd, &[rig.memory.local()], Access::REMOTE)), 1),
        (|rig| boxed(IndirectRegion::with_capacity(&rig.pd, 4)), 1),
        (|rig| boxed(Window::new(&rig.pd)), 1),
        (|rig| boxed(Umem::new(rig.device(), 40_000)), 1),
        (|rig| boxed(Umem::new(rig.device(), 5 << 20)), 1),
    ];
    let mut rig = Loop::stepped();
    let before = holdings(&rig.function);
    for (case, (operation, commands)) in operations.into_iter().enumerate() {
        for spared in 0..commands {
            rig.function.add_command_fault(refusal().after(spared));
            assert!(matches!(operation(&rig), Err(Error::Command { .. })), "{case}, {spared}");
            assert_eq!(holdings(&rig.function), before, "{case}, {spared}");
        }
        rig.function.add_command_fault(refusal().after(commands));
        let made = operation(&rig).unwrap();
        assert_eq!(rig.function.clear_command_faults(), 1, "{case} has more commands");
        drop(made);
        assert_eq!(holdings(&rig.function), before, "{case}");
    }
    // The region that was to be shared is as it was.
    rig.qp.post(Request::write(Inline(b"whole"), rig.memory.remote()).signalled()).unwrap();
    assert_eq!(rig.completions().len(), 1);
    assert_eq!(rig.memory.to_vec(0, 5).unwrap(), b"whole");
}

#[test]
fn the_callers_memory_is_freed_only_when_no_key_reaches_it() {
    let destroy = refusal().only(CommandOpcode::DESTROY_MKEY);
    let second_key = refusal().only(CommandOpcode::CREATE_MKEY).after(1);
    for (faults, keys_left) in [
        (&[][..], 0),
        (&[second_key], 0),
        (&[second_key, destroy], 1),
        (&[destroy], 1),
        (&[destroy.after(1)], 1),
        (&[destroy.repeated()], 2),
    ] {
        let rig = Loop::stepped();
        let witness = Arc::new(Region::new(&rig.pd, 4096, Access::empty()).unwrap());
        let keys = || rig.function.objects().iter().find(|kind| kind.0 == "memory key").unwrap().1;
        let before = keys();
        faults.iter().for_each(|&fault| rig.function.add_command_fault(fault));
        drop(owned(&rig.pd, &witness));
        rig.function.clear_command_faults();
        assert_eq!(keys() - before, keys_left, "{faults:?}");
        assert_eq!(Arc::strong_count(&witness) > 1, keys_left > 0, "{faults:?}");
    }
}

#[test]
fn a_ring_that_the_device_keeps_goes_to_nobody_else() {
    let rig = Loop::stepped();
    let new = || Umem::new(rig.device(), 20_000).unwrap();
    let mut umems = Vec::from_iter((0..8).map(|_| new()));
    let kept = umems[7].as_ptr();
    rig.function.add_command_fault(refusal().only(CommandOpcode::DESTROY_UMEM));
    umems.pop();
    umems.clear();
    umems.extend((0..16).map(|_| new()));
    assert!(umems.iter().all(|umem| umem.as_ptr() != kept));
}

/// Keeps the level and text of each event.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl tracing::Subscriber for Log {
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        metadata.target() == "mlx5"
    }

    fn event(&self, event: &tracing::Event<'_>) {
        let level = event.metadata().level();
        event.record(&mut |_: &tracing::field::Field, text: &dyn std::fmt::Debug| {
            self.0.lock().unwrap().push(format!("{level} {text:?}"));
        });
    }

    fn new_span(&self, _: &tracing::span::Attributes<'_>) -> tracing::span::Id {
        unreachable!("the driver has no spans")
    }

    fn record(&self, _: &tracing::span::Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &tracing::span::Id, _: &tracing::span::Id) {}
    fn enter(&self, _: &tracing::span::Id) {}
    fn exit(&self, _: &tracing::span::Id) {}
}

#[test]
fn a_refusal_a_leak_and_a_fallback_are_logged() {
    let function = mlx5::sim::Fabric::stepped(1).add(mlx5::sim::Profile::cx8());
    let rig = Loop::of(&OpenOptions::new().blueflame_qps(1).on_sim(&function).unwrap(), function);
    let region = Region::new(&rig.pd, 64, Access::empty()).unwrap();
    let log = Log::default();
    // With a second subscriber, `tracing` lets no other test's thread turn an event off for good.
    let _second = tracing::Dispatch::new(Log::default());
    tracing::subscriber::with_default(log.clone(), || {
        rig.function.add_command_fault(refusal());
        drop(region);
        QpBuilder::rc(&rig.pd, &rig.cq).create_send_only().unwrap();
    });
    let log = log.0.lock().unwrap();
    let expected = [("DEBUG", "DESTROY_MKEY"), ("WARN", "leaked"), ("INFO", "blueflame_qps")];
    for (level, words) in expected {
        assert!(log.iter().any(|line| line.starts_with(level) && line.contains(words)), "{log:?}");
    }
}
