//! A device that refuses, hangs, dies or vanishes.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use mlx5::prm::{CommandOpcode, CommandStatus, HealthSyndrome};
use mlx5::sim::{CommandFault, Fabric, Function, LinkLayer, Profile};
use mlx5::{
    Access, Bytes, Cq, Device, Error, Event, Fault, IndirectRegion, OpenOptions, Pd, QpBuilder,
    Region, Result, SrqBuilder, Window,
};

use crate::memory::external;
use crate::{LONG, Loop};

const STATUS: CommandStatus = CommandStatus::NO_RESOURCES;

/// Commands on a stepped fabric complete at once or never, so the timeout can be short.
fn impatient() -> OpenOptions {
    OpenOptions::new().command_timeout(Duration::from_millis(10))
}

fn cards() -> [Function; 2] {
    [LinkLayer::InfiniBand, LinkLayer::Ethernet]
        .map(|link_layer| Fabric::stepped(1).add(Profile::cx8().with_link_layer(link_layer)))
}

/// Makes one of everything. The fault that is planned may strike until `built` is called.
fn build_everything(device: &Device, built: impl FnOnce()) -> Result<()> {
    let (pd, mut cq) = (Pd::new(device)?, Cq::new(device, 4096)?);
    cq.descriptor()?;
    let region = Region::new(&pd, 8192, Access::REMOTE | Access::RELAXED_ORDERING)?;
    let _shared = region.share(&pd, Access::REMOTE_READ)?;
    let _indirect = IndirectRegion::new(&pd, &[region.local()], Access::REMOTE_READ)?;
    let _window = Window::new(&pd)?;
    let srq = SrqBuilder::new(&pd, &cq, 16).create()?;
    let _inbox = SrqBuilder::new(&pd, &cq, 16).create_inbox(Bytes::new(256))?;
    let (a, _receives) = QpBuilder::rc(&pd, &cq).create()?;
    let b = QpBuilder::rc(&pd, &cq).create_on(&srq)?;
    let (to_a, to_b) = (a.endpoint(), b.endpoint());
    let _connected = (a.connect(&to_b)?, b.connect(&to_a)?);
    let _datagrams = QpBuilder::ud(&pd, &cq).create()?;
    let dynamic = QpBuilder::dc(&pd, &cq);
    let for_target = SrqBuilder::new(&pd, &cq, 16).transport(mlx5::TransportKind::Dc).create()?;
    let _dynamic = (dynamic.create_initiator()?, dynamic.create_target(&for_target)?);
    built();
    Ok(())
}

/// Runs `attempt` with `fault` at its first command, then at its second, and so on until it
/// says that the fault did not strike. Gives the number of commands.
fn at_each_step(
    function: &Function,
    fault: CommandFault,
    mut attempt: impl FnMut() -> bool,
) -> u32 {
    let spared = |&step: &u32| {
        function.add_command_fault(fault.after(step));
        !attempt()
    };
    (0..).find(spared).unwrap()
}

#[test]
fn a_failure_at_any_step_of_opening_leaves_a_function_that_opens() {
    for (function, fault) in
        cards().into_iter().zip([CommandFault::refuse(STATUS), CommandFault::stall()])
    {
        let steps = at_each_step(&function, fault, || {
            let opened = impatient().on_sim(&function);
            let struck = function.clear_command_faults() == 0;
            match opened {
                // The driver does without some answers.
                Ok(device) => _ = device.port().unwrap(),
                Err(Error::Command { status: STATUS, .. } | Error::Timeout { .. }) => {
                    assert!(struck)
                }
                Err(error) => panic!("{error}"),
            }
            function.resume_commands();
            assert_eq!(function.objects(), []);
            struck
        });
        assert!(steps > 15);
        assert_eq!(function.take_violations(), []);
    }
}

#[test]
fn a_refusal_at_any_step_of_any_constructor_leaves_nothing_behind() {
    for function in cards() {
        let device = Device::on_sim(&function).unwrap();
        let before = function.objects();
        let steps = at_each_step(&function, CommandFault::refuse(STATUS), || {
            let built =
                build_everything(&device, || assert_eq!(function.clear_command_faults(), 1));
            assert!(
                matches!(built, Ok(()) | Err(Error::Command { status: STATUS, .. })),
                "{built:?}"
            );
            assert_eq!(function.objects(), before);
            built.is_err()
        });
        assert!(steps > 40);
        assert_eq!(function.take_violations(), []);
    }
}

#[test]
fn a_hang_at_any_step_of_building_or_dropping_gives_the_whole_device_up() {
    let [function, _] = cards();
    let steps = at_each_step(&function, CommandFault::stall(), || {
        let built =
            impatient().on_sim(&function).and_then(|device| build_everything(&device, || ()));
        assert!(matches!(built, Ok(()) | Err(Error::Timeout { .. })), "{built:?}");
        // Nothing was leaked, or the function would not have been reset and could not be opened.
        assert_eq!(function.objects(), []);
        function.clear_command_faults() == 0
    });
    assert!(steps > 100);
}

#[test]
fn a_command_that_completes_late_reaches_no_memory() {
    let [function, _] = cards();
    let mut rig = Loop::of(&impatient().on_sim(&function).unwrap(), function.clone());
    let (region, owner) = external(&rig.pd, 0, 4096);
    rig.qp.post(mlx5::Request::write(mlx5::Inline(b"late"), region.remote())).unwrap();

    function.add_command_fault(CommandFault::stall());
    assert!(matches!(Pd::new(rig.device()), Err(Error::Timeout { .. })));
    let objects = function.objects();
    function.resume_commands();
    rig.run();
    assert_eq!(function.objects(), objects);
    // SAFETY: the mapping is alive, and the device idle.
    assert_eq!(unsafe { owner.as_ptr().cast::<[u8; 4]>().read() }, [0; 4]);

    let fault = rig.device().health().unwrap_err();
    assert!(matches!(
        fault,
        Error::Fatal(Fault::CommandTimeout { opcode: CommandOpcode::ALLOC_PD, .. })
    ));
    drop(region);
    assert_eq!(Arc::strong_count(&owner), 1, "what is cut off may be freed");
}

#[test]
fn memory_is_leaked_rather_than_freed_when_a_destroy_is_refused() {
    let rig = Loop::stepped();
    let (region, owner) = external(&rig.pd, 0, 4096);
    rig.function.add_command_fault(CommandFault::refuse(STATUS).only(CommandOpcode::DESTROY_MKEY));
    drop(region);
    drop(rig);
    assert_eq!(Arc::strong_count(&owner), 2);
}

#[test]
fn a_queue_that_cannot_be_destroyed_keeps_its_rings() {
    let Loop { mut qp, receives, cq, memory, function, .. } = Loop::stepped();
    let before = function.objects();
    qp.post(mlx5::Request::write(mlx5::Inline(b"still"), memory.remote()).signalled()).unwrap();
    function.add_command_fault(CommandFault::refuse(STATUS).repeated());
    drop((qp, receives, cq));
    function.clear_command_faults();

    // The device reads the WQE and writes the CQE, in memory that is still there.
    function.fabric().run_until_idle();
    assert_eq!(memory.to_vec(0, 5).unwrap(), b"still");
    assert_eq!((function.objects(), function.take_violations()), (before, vec![]));
}

/// Kills the device while one thread sleeps on a CQ and another on the events.
fn assert_dies(kill: impl FnOnce(&Function), expected: impl Fn(Fault) -> bool) {
    let mut rig = Loop::stepped();
    let (region, owner) = external(&rig.pd, 0, 4096);
    let (function, device) = (rig.function.clone(), rig.device().clone());
    let is_fatal =
        |error: Option<Error>| matches!(error, Some(Error::Fatal(fault)) if expected(fault));

    let (completion, event) = thread::scope(|scope| {
        let completion = scope.spawn(|| rig.cq.wait(LONG));
        let event = scope.spawn(|| device.events().wait(LONG));
        kill(&function);
        (completion.join().unwrap(), event.join().unwrap())
    });
    assert!(is_fatal(completion.err()));
    assert!(matches!(event, Ok(Some(Event::Fatal(fault))) if expected(fault)), "{event:?}");

    rig.ping(0);
    assert!(rig.completions().is_empty());
    assert!(is_fatal(rig.cq.wait(LONG).err()) && is_fatal(device.events().wait(LONG).err()));
    assert!(is_fatal(build_everything(&device, || ()).err()) && is_fatal(rig.qp.query().err()));
    drop(region);
    assert_eq!(Arc::strong_count(&owner), 1, "what is cut off may be freed");
}

#[test]
fn a_fatal_health_error_wakes_everyone_and_fails_everything() {
    const SYNDROME: HealthSyndrome = HealthSyndrome::FW_INTERNAL_ERR;
    assert_dies(
        |function| function.fail_health(SYNDROME),
        |fault| matches!(fault, Fault::Health { syndrome: SYNDROME, .. }),
    );
}

#[test]
fn so_does_surprise_removal() {
    assert_dies(Function::unplug, |fault| fault == Fault::Removed);
}

#[test]
fn a_command_notices_death_without_waiting_for_its_timeout() {
    let kills: [fn(&Function); 3] = [Function::unplug, Function::reset, |function| {
        function.fail_health(HealthSyndrome::DEAD_IRISC)
    }];
    for kill in kills {
        let rig = Loop::stepped();
        kill(&rig.function);
        let error = Pd::new(rig.device()).unwrap_err();
        assert!(matches!(error, Error::Fatal(Fault::Removed | Fault::Health { .. })), "{error}");
    }
}

#[test]
fn a_dead_function_opens_again_and_a_removed_one_does_not() {
    let [function, _] = cards();
    let device = Device::on_sim(&function).unwrap();
    function.fail_health(HealthSyndrome::HW_FATAL_ERR);
    drop(device);
    build_everything(&Device::on_sim(&function).unwrap(), || ()).unwrap();
    function.unplug();
    assert!(matches!(Device::on_sim(&function), Err(Error::Fatal(Fault::Removed))));
}
