//! Commands and WQEs of the caller's own making.

use mlx5::prm::zerocopy::IntoBytes;
use mlx5::prm::{
    AllocPdIn, CommandIn, CommandOpcode, CommandStatus, CompletionMode, CqArm, CqDoorbell,
    CqDoorbellRecord, Cqe64, CqeOpcode, Qp2errIn, QpState, QueryAdapterIn, QueryCqIn, QueryQpIn,
    UarPage, WqeCtrlSeg, WqeDataSeg, WqeOpcode, u6, u24,
};
use mlx5::raw::{self, Object};
use mlx5::{Bytes, Error, LocalSlice};

use crate::events::is_readable;
use crate::{LONG, Loop, assert_refused};

#[test]
fn a_safe_queue_can_be_queried_and_changed() {
    let rig = Loop::stepped();
    let qpn = u24::new(rig.qp.number());
    // SAFETY: queries, and a change that the safe API also makes.
    unsafe {
        let state = || raw::query(&rig.qp, &QueryQpIn::new().with_qpn(qpn)).unwrap().qpc().state();
        assert_eq!(state(), QpState::RTS);
        raw::modify(&rig.qp, &Qp2errIn::new().with_qpn(qpn)).unwrap();
        assert_eq!(state(), QpState::ERR);
        let cq =
            raw::query(&rig.cq, &QueryCqIn::new().with_cqn(u24::new(rig.cq.number()))).unwrap();
        assert_eq!(cq.cq_context().log_cq_size().count(), u64::from(rig.cq.memory().entries));
    }
}

#[test]
fn an_object_is_destroyed_with_its_handle() {
    let rig = Loop::stepped();
    let before = rig.function.objects();
    // SAFETY: a domain reaches no memory.
    let (object, _) = unsafe { Object::create(rig.device(), &AllocPdIn::new(), &[]) }.unwrap();
    assert_ne!(rig.function.objects(), before);
    drop(object);
    assert_eq!(rig.function.objects(), before);
    // SAFETY: a query changes nothing.
    assert_refused(
        unsafe { Object::create(rig.device(), &QueryAdapterIn::new(), &[]) },
        "general command",
    );
}

#[test]
fn bad_mailboxes_give_errors_and_leave_the_device_working() {
    let rig = Loop::stepped();
    let unknown = CommandIn::new().with_opcode(CommandOpcode::from_raw(0x7777));
    // SAFETY: firmware runs none of these.
    let run =
        |input: &[u8], len| unsafe { raw::execute_bytes(rig.device(), input, &mut vec![0; len]) };
    assert_refused(run(&[1; 15], 16), "at least 16 bytes");
    // Also through a chain of mailboxes that is longer than those a slot keeps.
    for len in [0, 1, 16, 100_000] {
        let refusal = run(&[unknown.as_bytes(), &vec![0; len]].concat(), len);
        assert!(
            matches!(refusal, Err(Error::Command { status: CommandStatus::BAD_OP, .. })),
            "{refusal:?}"
        );
    }
    rig.device().port().unwrap();
}

/// What a GPU would do with the addresses: the driver's own writers and poller take no part.
#[test]
fn queues_are_driven_through_their_addresses_alone() {
    fn data(slice: LocalSlice) -> WqeDataSeg {
        let count = Bytes::new(slice.len() as u32);
        WqeDataSeg::new().with_byte_count(count).with_lkey(slice.key()).with_addr(slice.address())
    }

    let rig = Loop::stepped();
    let (send, receive, cq) = (rig.qp.memory(), rig.receives.memory(), rig.cq.memory());
    rig.memory.write(0, b"by hand").unwrap();
    let control = WqeCtrlSeg::new()
        .with_opcode(WqeOpcode::SEND)
        .with_qpn(u24::new(send.qpn))
        .with_ds(u6::new(2))
        .with_ce(CompletionMode::ALWAYS);
    // SAFETY: the first place of each ring, which nothing else is using, and one aligned doorbell.
    let cqes = unsafe {
        receive.ring.cast().write(data(rig.memory.slice(100, 7).unwrap()));
        receive.record.cast().write(1u32.to_be());
        send.ring.cast().write(control);
        send.ring.add(WqeCtrlSeg::BYTES).cast().write(data(rig.memory.slice(0, 7).unwrap()));
        send.record.cast().write(1u32.to_be());
        send.register.cast().write_volatile(u64::from_ne_bytes(control.doorbell()));
        rig.run();
        [0, 1, 2].map(|index| cq.ring.add(index * cq.entry_bytes).cast::<Cqe64>().read())
    };
    let opcodes = [CqeOpcode::RESP_SEND, CqeOpcode::REQ, CqeOpcode::INVALID];
    assert_eq!(cqes.map(|cqe| cqe.opcode()), opcodes);
    assert_eq!(rig.memory.to_vec(100, 7).unwrap(), b"by hand");
    assert_eq!(rig.function.take_violations(), []);
}

#[test]
fn a_completion_queue_is_armed_through_its_addresses() {
    let mut rig = Loop::stepped();
    let (cq, descriptor) = (rig.cq.memory(), rig.cq.descriptor().unwrap().try_clone_to_owned());
    let doorbell = CqDoorbell::new().with_arm(CqArm::new()).with_cqn(u24::new(cq.cqn));
    // SAFETY: the arming word and register, which nothing else is using.
    unsafe {
        cq.record.add(CqDoorbellRecord::ARM.byte_offset()).cast().write(CqArm::new());
        let register = cq.uar_page.add(UarPage::CQ_DOORBELL.byte_offset());
        register.cast().write_volatile(u64::from_ne_bytes(doorbell.to_array()));
    }
    rig.ping(0);
    rig.run();
    assert!(is_readable(descriptor.unwrap(), LONG));
}
