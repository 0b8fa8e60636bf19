//! Reliable connections: limits, wraps, errors and states.

use std::time::Duration;

use mlx5::prm::CqeSyndrome;
use mlx5::sim::{Fabric, LinkLayer, Profile};
use mlx5::{
    Access, Cq, Endpoint, Inline, Mtu, PostError, QpBuilder, QpState, Region, RemoteSlice, Request,
    SrqBuilder, TransportKind,
};

use crate::rig::*;

#[test]
fn a_refused_request_leaves_no_trace_and_permanent_errors_come_first() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(4));
    let (local, remote) = (a.slice(0, 8), b.remote(0, 64));
    for cookie in 0..4 {
        qp.post(Request::write(local, remote).cookie(cookie).signalled()).unwrap();
    }
    // SAFETY: the request is refused.
    let huge = unsafe { mlx5::raw::local_slice(0, (1 << 30) + 1, 0) };
    assert_eq!(qp.post(Request::write(local, remote)), Err(PostError::Full));
    assert_eq!(qp.post(Request::send(huge)), Err(PostError::TooLong));
    assert_eq!(qp.post(Request::send(&[local; 4])), Err(PostError::TooLarge));
    assert_eq!(qp.post(Request::send(Inline(&[0; 45]))), Err(PostError::TooLarge));
    assert_eq!(qp.post(Request::write(a.slice(0, 65), remote)), Err(PostError::OutOfBounds));
    assert_eq!(qp.post(Request::fetch_add(local, b.remote(4, 8), 1)), Err(PostError::BadAtomic));
    assert_eq!(qp.post(Request::fetch_add(a.slice(0, 4), remote, 1)), Err(PostError::BadAtomic));
    assert_eq!((controls(&qp).len(), a.cookies()), (4, vec![0, 1, 2, 3]));
    assert!(qp.drain());
}

#[test]
fn unsignalled_requests_cannot_wedge_a_queue() {
    for depth in [2, 3, 8] {
        let (_fabric, mut a, b) = ends();
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(depth));
        for n in 0..100 {
            let byte = [n as u8 + 1];
            let write = Request::write(Inline(&byte), b.remote(n, 1));
            if qp.post(write) == Err(PostError::Full) {
                assert_eq!(a.cookies(), [0; 0], "the driver's own NOP completes in silence");
                qp.post(write).unwrap();
            }
        }
        assert!(!qp.drain() && a.cookies().is_empty() && qp.drain());
        assert_eq!(b.bytes(0, 100), (1..=100).collect::<Vec<u8>>());
    }
}

#[test]
fn every_counter_wraps() {
    const BURST: u64 = 100;
    const TOTAL: u64 = 66_000;
    let (_fabric, mut a, mut b) = ends();
    let psn = 0xff_ffff - 30_000;
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp.psn(psn));
    let mut srq = SrqBuilder::new(&b.pd, &b.cq, BURST as u32).create().unwrap();
    let (mut other, _other) =
        connect(a.rc().create_send_only().unwrap(), b.rc().create_on(&srq).unwrap());
    for first in (0..TOTAL).step_by(BURST as usize) {
        let numbers = first..first + BURST;
        let (mut sends, mut more) = (qp.batch(), other.batch());
        for n in numbers.clone() {
            let bytes = n.to_le_bytes();
            receives.post(b.slice(n % BURST * 16, 8), n).unwrap();
            srq.post(b.slice(n % BURST * 16 + 8, 8), n).unwrap();
            sends.push(Request::send(Inline(&bytes)).cookie(n).signalled()).unwrap();
            more.push(Request::send(Inline(&bytes)).signalled_if(n % BURST == BURST - 1)).unwrap();
        }
        drop((sends, more));
        let ours = a.completions().into_iter().filter(|done| done.queue() == qp.number());
        assert!(ours.map(|done| done.cookie()).eq(numbers.clone()));
        let mut received = b.cookies();
        received.sort_unstable();
        assert!(received.into_iter().eq(numbers.clone().flat_map(|n| [n, n])));
        assert!(
            b.bytes(0, BURST as usize * 16)
                .into_iter()
                .eq(numbers.flat_map(|n| [n.to_le_bytes(); 2]).flatten())
        );
    }
    assert_eq!(qp.query().unwrap().next_send_psn, (psn + TOTAL as u32) % (1 << 24));
}

#[test]
fn an_error_explains_itself_and_flushes_the_rest_by_cookie() {
    let (_fabric, mut a, mut b) = ends();
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp);
    receives.post((), 9).unwrap();
    qp.post(Request::write(a.slice(0, 8), b.remote(0, 8)).cookie(1)).unwrap();
    qp.post(Request::write(a.slice(0, 8), RemoteSlice::new(0x5000, 8, 0xbad00)).cookie(2)).unwrap();
    qp.post(Request::send(()).cookie(3)).unwrap();
    let errors = a.errors();
    let seen: Vec<_> = errors.iter().map(|error| (error.cookie(), error.syndrome())).collect();
    let (access, flush) = (CqeSyndrome::REMOTE_ACCESS_ERR, CqeSyndrome::WR_FLUSH_ERR);
    assert_eq!(seen, [(Some(2), Some(access)), (Some(3), Some(flush))]);
    let text = errors[0].to_string().to_lowercase();
    assert!(
        ["request 2", "write", "bad00", "refused access"].iter().all(|word| text.contains(word)),
        "{text}"
    );

    qp.post(Request::send(()).cookie(4)).unwrap();
    assert_eq!(a.errors()[0].cookie(), Some(4));
    assert!(matches!(&b.errors()[..], [error] if error.is_receive() && error.cookie() == Some(9)));
}

#[test]
fn a_send_waits_for_a_receive_unless_its_retries_run_out() {
    let (fabric, mut a, mut b) = ends();
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp);
    qp.post(Request::send(()).solicited().cookie(1).signalled()).unwrap();
    fabric.advance(Duration::from_millis(50));
    assert_eq!(a.cookies(), [0; 0]);
    receives.post((), 2).unwrap();
    run_out(&fabric);
    assert_eq!(a.cookies(), [1]);
    assert!(b.completions()[0].is_solicited());

    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.rnr_retries(2));
    qp.post(Request::send(())).unwrap();
    run_out(&fabric);
    assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::RNR_RETRY_EXC_ERR));
}

#[test]
fn a_keep_alive_is_silent_until_the_peer_is_gone() {
    let (fabric, mut a, b) = ends();
    let (mut qp, peer, receives) = link(&a, &b, |qp| qp);
    qp.keep_alive().unwrap();
    assert!(a.outcomes().is_empty() && qp.drain());
    drop((peer, receives));
    qp.keep_alive().unwrap();
    run_out(&fabric);
    let error = a.errors().remove(0);
    assert_eq!(
        (error.cookie(), error.syndrome()),
        (None, Some(CqeSyndrome::TRANSPORT_RETRY_EXC_ERR))
    );
}

#[test]
fn a_queue_is_failed_drained_reset_and_connected_again() {
    let (_fabric, mut a, mut b) = ends();
    let (mut qp, mut peer, mut receives) = link(&a, &b, |qp| qp);
    for round in 0..3 {
        receives.post(b.slice(0, 8), 1).unwrap();
        receives.post(b.slice(8, 8), 2).unwrap();
        qp.post(Request::send(Inline(&[round; 8]))).unwrap();
        assert_eq!((b.cookies(), b.bytes(0, 8)), (vec![1], vec![round; 8]));
        assert_eq!(qp.query().unwrap().peer, peer.number());

        let (error, undrained) = qp.reset(None).unwrap_err().into_parts();
        assert_refused(Err::<(), _>(error), "drain");
        let (error, busy) = peer.reset(Some(&mut receives)).unwrap_err().into_parts();
        assert_refused(Err::<(), _>(error), "receives are outstanding");
        busy.fail().unwrap();
        assert_eq!(busy.query().unwrap().state, QpState::Error);
        assert_eq!((a.outcomes().len(), b.errors().len()), (0, 1));
        let (error, busy) = busy.reset(None).unwrap_err().into_parts();
        assert_refused(Err::<(), _>(error), "must be reset with it");
        (qp, peer) =
            connect(undrained.reset(None).unwrap(), busy.reset(Some(&mut receives)).unwrap());
    }
}

#[test]
fn a_connection_takes_the_smaller_mtu_on_either_link() {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let (_fabric, mut a, b) = ends_of(&Profile::cx7().with_link_layer(link_layer), 0);
        let options =
            a.rc().psn(5).service_level(3).traffic_class(104).read_depth(3).create_send_only();
        let (mut qp, _peer) =
            connect(options.unwrap(), b.rc().mtu(Mtu::Bytes256).create_send_only().unwrap());
        qp.post(Request::write(a.slice(0, 2560), b.remote(0, 2560)).signalled()).unwrap();
        assert_eq!((a.cookies(), qp.query().unwrap().next_send_psn), (vec![0], 15));
    }
}

#[test]
fn bad_options_and_endpoints_are_named() {
    let (_fabric, a, b) = ends();
    for (builder, words) in [
        (a.rc().send_depth(1), "send_depth is at least 2"),
        (a.rc().send_depth(u32::MAX), "log_max_qp_sz"),
        (a.rc().recv_depth(0), "recv_depth"),
        (a.rc().recv_slices(usize::MAX), "max_wqe_sz_rq"),
        (a.rc().send_slices(usize::MAX), "max_wqe_sz_sq"),
        (a.rc().max_inline(usize::MAX), "max_wqe_sz_sq"),
        (a.rc().max_key_parts(usize::MAX), "max_wqe_sz_sq"),
        (a.rc().psn(1 << 24), "psn"),
        (a.rc().retries(8), "retries"),
        (a.rc().read_depth(0), "read_depth"),
        (a.rc().read_depth(255), "log_max_ra_res_qp"),
        (a.rc().gid_index(200), "GID index 200"),
        (a.rc().recv_cq(&b.cq), "different devices"),
        (QpBuilder::rc(&a.pd, &b.cq), "different devices"),
    ] {
        assert_refused(builder.create(), words);
    }
    let qp = a.rc().create_send_only().unwrap();
    let (error, qp) =
        qp.connect(&Endpoint::new(TransportKind::Ud, 1, Mtu::Bytes256)).unwrap_err().into_parts();
    assert_refused(Err::<(), _>(error), "RC cannot reach an endpoint of UD");
    let (error, qp) =
        qp.connect(&Endpoint::new(TransportKind::Rc, 1, Mtu::Bytes256)).unwrap_err().into_parts();
    assert_refused(Err::<(), _>(error), "no LID");
    connect(qp, b.rc().create_send_only().unwrap());
}

#[test]
fn a_cq_refuses_a_queue_that_could_overrun_it() {
    let (_fabric, mut a, b) = ends();
    a.cq = Cq::new(a.pd.device(), 100).unwrap();
    let depth = a.cq.capacity();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(depth));
    assert_refused(a.rc().send_depth(2).create_send_only(), "create a larger one");
    qp.fail().unwrap();
    (0..depth).for_each(|n| qp.post(Request::send(()).cookie(n.into()).signalled()).unwrap());
    a.watch.0.fabric().run_until_idle();
    drop(qp);
    assert_refused(a.rc().send_depth(2).create_send_only(), "poll it until it is empty");
    assert_eq!(a.errors().len(), depth as usize);
    a.rc().send_depth(depth).create_send_only().unwrap();
}

#[test]
fn posting_and_polling_go_to_different_threads() {
    const COUNT: u64 = 3000;
    let fabric = Fabric::threaded();
    let (mut a, mut b) = (End::new(&fabric, Profile::cx8()), End::new(&fabric, Profile::cx8()));
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp.send_depth(64).recv_depth(64));
    let numbers = Region::new(&b.pd, COUNT as usize * 8, Access::LOCAL_WRITE).unwrap();
    let retry = |post: &mut dyn FnMut() -> Result<(), PostError>| {
        while post() == Err(PostError::Full) {
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..COUNT).for_each(|n| retry(&mut || receives.post(numbers.slice(n * 8, 8)?, n)))
        });
        scope.spawn(|| {
            (0..COUNT).for_each(|n| {
                retry(&mut || {
                    qp.post(Request::send(Inline(&n.to_le_bytes())).cookie(n).signalled())
                })
            });
        });
        for cq in [&mut a.cq, &mut b.cq] {
            scope.spawn(|| {
                let mut next = 0..COUNT;
                while !next.is_empty() {
                    assert!(cq.wait(Some(Duration::from_secs(60))).unwrap());
                    cq.poll()
                        .for_each(|done| assert_eq!(Some(done.unwrap().cookie()), next.next()));
                }
            });
        }
    });
    assert!(
        numbers
            .to_vec(0, COUNT as usize * 8)
            .unwrap()
            .into_iter()
            .eq((0..COUNT).flat_map(u64::to_le_bytes))
    );
}
