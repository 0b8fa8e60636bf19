//! Data that comes with a completion, and the ways in which a message goes back to its inbox.

use std::thread;

use mlx5::prm::CqeFormat;
use mlx5::{
    Bytes, Completion, CqBuilder, EntrySize, Inbox, Request, SrqBuilder, Strides, Striding,
    Topology,
};

use crate::rig::*;

const STRIDING: Striding = Striding::new(Bytes::new(4096), Strides::new(8));
const TOPOLOGIES: [Topology; 5] = [
    Topology::List,
    Topology::Cyclic,
    Topology::EmulatedCyclic,
    Topology::MessageBased(Striding::new(Bytes::new(64), Strides::new(16))),
    Topology::PerPacket(STRIDING),
];

#[test]
fn a_buffer_goes_back_however_its_message_is_let_go() {
    let ways: [fn(Completion, &mut Inbox); 4] = [
        |done, inbox| inbox.release(done.into_message().unwrap()),
        |done, _| drop(done.into_message().unwrap()),
        |done, _| drop(done),
        |done, _| thread::spawn(|| drop(done.into_message())).join().unwrap(),
    ];
    for (topology, let_go) in TOPOLOGIES.into_iter().flat_map(|it| ways.map(|way| (it, way))) {
        let (_fabric, mut a, mut b) = ends();
        let srq = SrqBuilder::new(&b.pd, &b.cq, 2).prefer(&[topology]);
        let mut inbox = srq.create_inbox(Bytes::new(400)).unwrap();
        // With no retry, the first send that finds no buffer fails.
        let sender = a.rc().rnr_retries(0).create_send_only().unwrap();
        let (mut sender, _receiver) = connect(sender, b.rc().create_on(&inbox).unwrap());
        for cookie in 0..40 {
            sender.post(Request::send(a.slice(0, 300)).cookie(cookie).signalled()).unwrap();
            assert_eq!(a.cookies(), [cookie], "{topology}");
            b.completions().into_iter().for_each(|done| let_go(done, &mut inbox));
        }
    }
}

#[test]
fn small_messages_come_in_their_cqes_unless_that_is_turned_off() {
    for (in_completions, format) in [(true, CqeFormat::SCATTER_32), (false, CqeFormat::PLAIN)] {
        let (_fabric, a, mut b) = ends();
        let srq = SrqBuilder::new(&b.pd, &b.cq, 4).data_in_completions(in_completions);
        let inbox = srq.create_inbox(Bytes::new(64)).unwrap();
        let (mut sender, _receiver) =
            connect(a.rc().create_send_only().unwrap(), b.rc().create_on(&inbox).unwrap());
        for len in 1..=32 {
            let bytes = pattern(len, len as usize);
            a.memory.write(0, &bytes).unwrap();
            sender.post(Request::send(a.slice(0, len))).unwrap();
            let done = b.completions().remove(0);
            assert_eq!(done.cqe().format(), format);
            assert_eq!(inbox.bytes(&done.into_message().unwrap()), bytes);
        }
    }
}

#[test]
fn a_reply_of_any_length_is_in_its_completion_or_else_in_its_buffer() {
    for (entry_size, room) in [(EntrySize::Bytes64, 32), (EntrySize::Bytes128, 64)] {
        for compressed in [false, true] {
            let (_fabric, mut a, b) = ends();
            let cq = CqBuilder::new(a.pd.device(), 500).entry_size(entry_size);
            a.cq = cq.compressed(compressed).create().unwrap();
            let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.replies_in_completions(true));
            let source = pattern(1, 200);
            b.memory.write(0, &source).unwrap();
            for len in 1..=70 {
                let read = Request::read(a.slice(100 * len, len), b.remote(len, len));
                qp.post(read.cookie(len).signalled()).unwrap();
            }
            // All are polled first, as a reply must outlast its place in the ring.
            let completions = a.completions();
            assert_eq!(completions.len(), 70);
            for done in completions {
                let len = done.cookie() as usize;
                let (expected, buffer) = (&source[len..][..len], a.bytes(100 * done.cookie(), len));
                assert_eq!(done.reply(), (len <= room).then_some(expected));
                assert_eq!(buffer == expected, len > room);
            }
        }
    }
}
