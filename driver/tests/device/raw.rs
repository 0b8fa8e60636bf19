//! Commands of the caller's own making.

use mlx5::Error;
use mlx5::prm::zerocopy::IntoBytes;
use mlx5::prm::{
    AllocPdIn, CommandIn, CommandOpcode, CommandStatus, Qp2errIn, QpState, QueryAdapterIn,
    QueryCqIn, QueryQpIn, u24,
};
use mlx5::raw::{self, Object};

use crate::{Loop, assert_refused};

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
