//! The streams of a DC initiator.

use mlx5::sim::Profile;
use mlx5::{
    Access, Bytes, Dc, DcTarget, Inbox, Inline, QpBuilder, QpState, Region, Request, SrqBuilder,
};

use crate::rig::*;

fn builder(end: &End) -> QpBuilder<Dc> {
    QpBuilder::dc(&end.pd, &end.cq)
}

fn target(end: &End) -> (DcTarget, Inbox) {
    let inbox = SrqBuilder::new(&end.pd, &end.cq, 4).create_inbox(Bytes::new(8)).unwrap();
    (builder(end).create_target(&inbox).unwrap(), inbox)
}

/// The cookie of each completion, with `.` for a success, `f` for a flush and `E` for another error.
fn story(end: &mut End) -> String {
    run_out(end.watch.0.fabric());
    let told = end.outcomes().into_iter().map(|outcome| match outcome {
        Ok(done) => format!("{}.", done.cookie()),
        Err(error) => {
            format!("{}{}", error.cookie().unwrap(), if error.is_flush() { 'f' } else { 'E' })
        }
    });
    told.collect()
}

#[test]
fn a_dead_target_fails_only_its_stream() {
    let (_fabric, mut a, b) = ends();
    let mut qp = builder(&a).streams(4).create_initiator().unwrap();
    let ((living, _inbox), (dead, _)) = (target(&b), target(&b));
    let [to_living, to_dead] = [&living, &dead].map(|it| qp.destination(&it.endpoint()).unwrap());
    drop(dead);
    let write = |n| Request::write(Inline(b"x"), b.remote(n, 1)).cookie(n).signalled();
    let mut batch = qp.batch();
    for (n, (stream, to)) in
        (0..).zip([(900, to_dead), (900, to_dead), (1, to_living), (900, to_living)])
    {
        batch.push_on(stream, &to, write(n)).unwrap();
    }
    batch.push_to(&to_living, write(4)).unwrap();
    drop(batch);
    assert_eq!((story(&mut a), b.bytes(0, 5)), ("0E1f2.3f4.".into(), b"\0\0x\0x".to_vec()));

    assert_refused(qp.reset_stream(1), "RTS2RTS_QP");
    qp.reset_stream(900).unwrap();
    qp.post_on(900, &to_living, write(5)).unwrap();
    assert_eq!(story(&mut a), "5.");
}

#[test]
fn enough_failed_streams_fail_the_initiator_until_it_recovers() {
    let (_fabric, mut a, b) = ends();
    let mut qp = builder(&a).streams(2).failed_streams(2).create_initiator().unwrap();
    let ((target, _inbox), closed) = (target(&b), Region::new(&b.pd, 1, Access::empty()).unwrap());
    let to = qp.destination(&target.endpoint()).unwrap();
    let write = |n, remote| Request::write(Inline(b"x"), remote).cookie(n).signalled();
    let (bad, good) = (closed.remote(), b.remote(0, 1));
    for (n, (stream, remote)) in (0..).zip([(1, bad), (1, bad), (2, good), (2, bad), (3, good)]) {
        qp.post_on(stream, &to, write(n, remote)).unwrap();
    }
    assert_eq!((story(&mut a), qp.query().unwrap().state), ("0E1f2.3E4f".into(), QpState::Error));
    qp.recover().unwrap();
    qp.post_on(1, &to, write(5, good)).unwrap();
    assert_eq!(story(&mut a), "5.");
}

#[test]
fn counts_that_the_card_cannot_have_are_refused() {
    let ((_fabric, a, _), (_other, old, _)) = (ends(), ends_of(&Profile::cx5(), 0));
    for (builder, why) in [
        (builder(&old).streams(2), "log_max_dci_stream_channels"),
        (builder(&a).streams(1), "streams"),
        (builder(&a).streams(u32::MAX), "log_max_dci_stream_channels"),
        (builder(&a).streams(2).failed_streams(0), "failed_streams"),
        (builder(&a).streams(2).failed_streams(17), "log_max_dci_errored_streams"),
        (builder(&a).failed_streams(2), "needs `streams`"),
    ] {
        assert_refused(builder.create_initiator(), why);
    }
}
