//! A received message as a buffer.

use mlx5::prm::CqeSyndrome;
use mlx5::*;
use mlx5_testkit::rig::*;

/// A QP of `a`, and its peer, which receives into an inbox of two buffers.
fn with_inbox(a: &End, b: &End, topology: Topology) -> (Qp, Qp, Inbox) {
    let builder = SrqBuilder::new(&b.pd, &b.cq, 2).prefer(&[topology]);
    let inbox = builder.create_inbox(Bytes::new(1000)).unwrap();
    let (qp, peer) = connect(a.rc().create_send_only().unwrap(), b.rc().create_on(&inbox).unwrap());
    (qp, peer, inbox)
}

#[test]
fn a_message_is_changed_in_place_and_forwarded_on_any_topology() {
    let striding = Striding::new(Bytes::new(256), Strides::new(64));
    for topology in [Topology::List, Topology::Cyclic, Topology::MessageBased(striding)] {
        let (_fabric, mut a, mut b) = ends();
        let (mut qp, mut peer, inbox) = with_inbox(&a, &b, topology);
        // More than the inbox holds, and the first ones come in their CQEs.
        for len in (1..1000).step_by(7) {
            let bytes = pattern(len, len as usize);
            a.memory.write(0, &bytes).unwrap();
            qp.post(Request::send(a.slice(0, len)).signalled()).unwrap();
            let message = b.completions().remove(0).into_message().unwrap();
            let arrived = inbox.bytes(&message).as_ptr();
            let mut buffer = inbox.buffer(message);
            let room = match topology {
                Topology::MessageBased(_) => len.next_multiple_of(256) as usize,
                _ => 1000,
            };
            assert_eq!((buffer.as_ptr(), buffer.capacity(), &*buffer), (arrived, room, &*bytes));

            buffer.set_len(room).unwrap();
            buffer[len as usize..].fill(0xee);
            let whole = buffer.to_vec();
            peer.lend(Request::write((), a.remote(4096, 1024)), buffer).unwrap();
            assert!(b.completions().remove(0).into_message().is_none());
            assert_eq!(a.bytes(4096, room), whole);
            a.completions();
        }
    }
}

#[test]
fn nothing_is_received_into_a_message_until_its_forwarding_has_been_polled() {
    let (fabric, a, mut b) = ends();
    let (mut qp, _peer, inbox) = with_inbox(&a, &b, Topology::List);
    // Its peer has no receive, so what it sends waits.
    let (mut onward, _far, mut receives) = link(&b, &a, |qp| qp);
    (0..4).for_each(|n| qp.post(Request::send(Inline(&[n]))).unwrap());
    for done in b.completions() {
        onward.lend(Request::send(()), inbox.buffer(done.into_message().unwrap())).unwrap();
    }
    fabric.advance(std::time::Duration::from_millis(20));
    assert!(b.completions().is_empty());

    (0..2).for_each(|n| receives.post(a.slice(n, 1), n).unwrap());
    fabric.advance(std::time::Duration::from_millis(20));
    assert_eq!(a.bytes(0, 2), [0, 1]);
    assert!(b.completions().iter().map(Completion::kind).eq([CompletionKind::Send; 2]));
    fabric.advance(std::time::Duration::from_millis(20));
    let next = b.completions().into_iter().map(|it| inbox.bytes(&it.into_message().unwrap())[0]);
    assert!(next.eq([2, 3]));
}

#[test]
fn a_buffer_outlives_its_inbox_but_the_device_cannot_reach_it() {
    let (_fabric, a, mut b) = ends();
    let (mut qp, mut peer, inbox) = with_inbox(&a, &b, Topology::List);
    qp.post(Request::send(Inline(b"hello"))).unwrap();
    let buffer = inbox.buffer(b.completions().remove(0).into_message().unwrap());
    drop(inbox);
    peer.lend(Request::write((), a.remote(0, 5)), buffer).unwrap();
    let error = b.errors().remove(0);
    assert_eq!(error.syndrome(), Some(CqeSyndrome::LOCAL_PROT_ERR));
    assert_eq!(*error.take_buffer().unwrap(), *b"hello");
}
