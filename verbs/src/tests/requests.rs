//! Posting and polling.

use super::*;

fn write(rig: &Rig, wr_id: u64, entries: &[ibv_sge]) -> ibv_send_wr {
    request(wr_id, IBV_WR_RDMA_WRITE, entries, rig.remote(4096))
}

#[test]
fn a_list_is_posted_up_to_the_request_that_is_refused() {
    let rig = Rig::new();
    let (qp, entries) = (rig.rc(), [rig.entry(0, 8); 4]);
    let good = write(&rig, u64::MAX, &entries[..1]);
    let inline = |work| ibv_send_wr { send_flags: IBV_SEND_INLINE, ..work };
    let (long, huge) = ([rig.entry(0, 2000)], [rig.entry(0, 1 << 31)]);
    for (bad, errno) in [
        (write(&rig, 2, &entries), Errno::NOMEM),
        (inline(write(&rig, 2, &long)), Errno::NOMEM),
        (write(&rig, 2, &huge), Errno::INVAL),
        (ibv_send_wr { opcode: 77, ..good }, Errno::INVAL),
        (ibv_send_wr { num_sge: -1, ..good }, Errno::INVAL),
        (inline(ibv_send_wr { opcode: IBV_WR_RDMA_READ, ..good }), Errno::INVAL),
    ] {
        assert_eq!(rig.post(qp, &mut [good, bad, good]), Err((1, number(errno))));
        assert_eq!(rig.outcomes(), [(u64::MAX, IBV_WC_SUCCESS)]);
    }
    assert!(rig.poll().is_none());
}

#[test]
fn a_completion_frees_the_unsignalled_requests_before_it() {
    let rig = Rig::new();
    let mut attr = rig.attributes(IBV_QPT_RC);
    let (qp, entries) = (rig.started(&mut attr), [rig.entry(0, 8)]);
    let (depth, signalled) = (attr.cap.max_send_wr as usize, write(&rig, 7, &entries));
    for _ in 0..3 {
        let mut list = vec![ibv_send_wr { send_flags: 0, ..signalled }; depth + 1];
        list[depth - 1] = signalled;
        assert_eq!(rig.post(qp, &mut list), Err((depth, number(Errno::NOMEM))));
        assert_eq!(rig.outcomes(), [(7, IBV_WC_SUCCESS)]);
    }
}

#[test]
fn empty_entries_are_dropped_and_inline_pieces_are_joined() {
    let rig = Rig::new();
    let qp = rig.rc();
    rig.bytes(0, 6).copy_from_slice(b"abcdef");
    let gather = [rig.entry(4, 2), rig.entry(0, 0), rig.entry(0, 3)];
    // Enough for WQEs to cross the end of the ring.
    for round in 0..100 {
        rig.bytes(100, 200).fill(0);
        assert_eq!(rig.receive(qp, 1, &[rig.entry(100, 1), rig.entry(0, 0), rig.entry(200, 9)]), 0);
        let send_flags = if round % 3 == 0 { 0 } else { IBV_SEND_INLINE };
        let send = request(2, IBV_WR_SEND_WITH_IMM, &gather, Remote::default());
        let send = ibv_send_wr {
            send_flags: send_flags | IBV_SEND_SIGNALED,
            imm_data: 0x01020304,
            ..send
        };
        rig.post(qp, &mut [send]).unwrap();
        let mut both = [rig.next(), rig.next()];
        both.sort_by_key(|wc| wc.wr_id);
        let [received, sent] = both;
        assert_eq!(
            (received.opcode, received.wc_flags & IBV_WC_WITH_IMM),
            (IBV_WC_RECV, IBV_WC_WITH_IMM)
        );
        assert_eq!(
            (received.byte_len, received.imm_data, sent.opcode),
            (5, 0x01020304, IBV_WC_SEND)
        );
        assert_eq!([&*rig.bytes(100, 1), rig.bytes(200, 5)].concat(), b"efabc\0");
    }
}

#[test]
fn after_a_failure_everything_is_flushed_in_order_and_a_reset_starts_afresh() {
    let rig = Rig::new();
    let (qp, good) = (rig.rc(), [rig.entry(0, 8)]);
    let wrong = [ibv_sge { lkey: good[0].lkey ^ 1, ..good[0] }];
    let unsignalled = |wr_id, entries| ibv_send_wr { send_flags: 0, ..write(&rig, wr_id, entries) };
    rig.post(qp, &mut [unsignalled(1, &wrong), unsignalled(2, &good)]).unwrap();
    assert_eq!(rig.outcomes(), [(1, IBV_WC_LOC_PROT_ERR), (2, IBV_WC_WR_FLUSH_ERR)]);
    assert_eq!(rig.receive(qp, 3, &good), 0);
    assert_eq!(rig.outcomes(), [(3, IBV_WC_WR_FLUSH_ERR)]);

    assert_eq!(rig.force(qp, IBV_QPS_RESET), 0);
    assert_eq!(rig.post(qp, &mut [write(&rig, 4, &good)]), Err((0, number(Errno::INVAL))));
    assert_eq!(rig.receive(qp, 4, &good), number(Errno::INVAL));
    rig.start(qp);
    rig.post(qp, &mut [write(&rig, 5, &good)]).unwrap();
    assert_eq!(rig.outcomes(), [(5, IBV_WC_SUCCESS)]);
}

#[test]
fn a_batch_is_posted_whole_or_not_at_all() {
    let rig = Rig::new();
    let (entry, to) = (rig.entry(0, 8), unsafe { rig.remote(4096).rdma });
    unsafe {
        let qp = made(ibv_qp_to_qp_ex(rig.rc()));
        let begin = |wr_id| {
            ((*qp).wr_id, (*qp).wr_flags) = (wr_id, IBV_SEND_SIGNALED);
            (*qp).wr_rdma_write.unwrap()(qp, to.rkey, to.remote_addr);
        };
        let start = |wr_id| {
            (*qp).wr_start.unwrap()(qp);
            begin(wr_id);
            (*qp).wr_set_sge.unwrap()(qp, entry.lkey, entry.addr, entry.length);
        };
        start(1);
        (*qp).wr_abort.unwrap()(qp);
        start(2);
        begin(3);
        (*qp).wr_set_inline_data.unwrap()(qp, rig.memory.cast(), 2000);
        assert_eq!((*qp).wr_complete.unwrap()(qp), number(Errno::NOMEM));
        start(4);
        begin(5);
        assert_eq!((*qp).wr_complete.unwrap()(qp), number(Errno::INVAL));
        start(6);
        assert_eq!((*qp).wr_complete.unwrap()(qp), 0);
    }
    assert_eq!(rig.outcomes(), [(6, IBV_WC_SUCCESS)]);
}

#[test]
fn a_datagram_takes_its_address_and_data_in_either_order_and_can_be_answered() {
    let rig = Rig::new();
    let plain = rig.started(&mut rig.attributes(IBV_QPT_UD));
    let mut ah = made(ibv_create_ah(rig.pd, Some(&mut rig.address())));
    for address_first in [true, false] {
        assert_eq!(rig.receive(plain, 1, &[rig.entry(0, 100)]), 0);
        unsafe {
            let (qp, mut text) = (made(ibv_qp_to_qp_ex(plain)), *b"hi");
            let address = || (*qp).wr_set_ud_addr.unwrap()(qp, ah, (*plain).qp_num, QKEY);
            (*qp).wr_start.unwrap()(qp);
            (*qp).wr_send.unwrap()(qp);
            address_first.then(address);
            (*qp).wr_set_inline_data.unwrap()(qp, text.as_mut_ptr().cast(), 2);
            text.fill(0);
            (!address_first).then(address);
            assert_eq!((*qp).wr_complete.unwrap()(qp), 0);
            let mut wc = rig.next();
            assert_eq!((wc.byte_len, wc.src_qp, wc.wc_flags), (42, (*plain).qp_num, IBV_WC_GRH));
            assert_eq!(rig.bytes(40, 2), b"hi");
            ah = made(ibv_create_ah_from_wc(
                rig.pd,
                Some(&mut wc),
                rig.memory.cast::<ibv_grh>().as_mut(),
                1,
            ));
        }
    }
}

#[test]
fn a_destroyed_qp_leaves_no_completions_and_gives_its_srq_the_receives_back() {
    let rig = Rig::new();
    let ((srq, doomed), entries) = (rig.on_srq(), [rig.entry(0, 8)]);
    let other = rig.started(&mut ibv_qp_init_attr_ex { srq, ..rig.attributes(IBV_QPT_RC) });
    let fill = || (0..).take_while(|&wr_id| rig.receive(other, wr_id, &entries) == 0).count();
    assert_eq!(fill(), 3);
    for (nth, qp) in [doomed, other, doomed].into_iter().enumerate() {
        // The write shows that the send before it has arrived, without a poll.
        rig.bytes(0, 1)[0] = nth as u8 + 1;
        let mut list =
            [request(0, IBV_WR_SEND, &entries, Remote::default()), write(&rig, 0, &entries)];
        list.iter_mut().for_each(|work| work.send_flags = 0);
        rig.post(qp, &mut list).unwrap();
        eventually(|| {
            (unsafe { rig.bytes(4096, 1).as_ptr().read_volatile() } == nth as u8 + 1).then_some(())
        });
    }
    assert_eq!(ibv_destroy_qp(doomed), 0);
    assert_eq!(fill(), 2);
    assert_eq!(unsafe { rig.ops().req_notify_cq.unwrap()(rig.cq, 0) }, 0);
    assert!(is_readable(unsafe { (*rig.channel).fd }));
    let wc = rig.next();
    assert_eq!((wc.wr_id, wc.qp_num), (1, unsafe { (*other).qp_num }));
    assert!(rig.poll().is_none());
}

#[test]
fn threads_share_a_qp_and_a_cq() {
    const EACH: u64 = 200;

    struct Shared<'a>(&'a Rig, *mut ibv_qp);
    unsafe impl Sync for Shared<'_> {}

    let rig = Rig::new();
    let (shared, seen) = (&Shared(&rig, rig.rc()), &std::sync::Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for first in [0, EACH, 2 * EACH] {
            scope.spawn(move || {
                let &Shared(rig, qp) = shared;
                let (entries, mut ids) = ([rig.entry(0, 8)], (first..first + EACH).peekable());
                eventually(|| {
                    ids.next_if(|&wr_id| rig.post(qp, &mut [write(rig, wr_id, &entries)]).is_ok());
                    let polled = rig.poll().map(|wc| (wc.wr_id, wc.status));
                    let mut seen = seen.lock().unwrap();
                    seen.extend(polled);
                    (seen.len() as u64 >= 3 * EACH).then_some(())
                });
            });
        }
    });
    let mut seen = seen.lock().unwrap();
    seen.sort_unstable();
    assert!(seen.iter().copied().eq((0..3 * EACH).map(|wr_id| (wr_id, IBV_WC_SUCCESS))));
}

#[test]
fn every_flag_reaches_the_wqe_by_every_way() {
    use mlx5_prm::{CompletionMode, FenceMode, WqeCtrlSeg};

    let rig = Rig::new();
    let (entries, to) = ([rig.entry(0, 8); 2], unsafe { rig.remote(4096).rdma });
    for (signals_all, flags, count) in
        [0, 1].into_iter().flat_map(|all| (0..16).flat_map(move |it| [(all, it, 1), (all, it, 2)]))
    {
        let mut attr =
            ibv_qp_init_attr_ex { sq_sig_all: signals_all, ..rig.attributes(IBV_QPT_RC) };
        let qp = rig.started(&mut attr);
        let work = ibv_send_wr { send_flags: flags, ..write(&rig, 1, &entries[..count]) };
        rig.post(qp, &mut [work]).unwrap();
        let ring = unsafe {
            let batch = made(ibv_qp_to_qp_ex(qp));
            (*batch).wr_start.unwrap()(batch);
            (*batch).wr_flags = flags;
            (*batch).wr_rdma_write.unwrap()(batch, to.rkey, to.remote_addr);
            match flags & IBV_SEND_INLINE {
                0 => (*batch).wr_set_sge_list.unwrap()(batch, count, entries.as_ptr()),
                _ => (*batch).wr_set_inline_data.unwrap()(batch, rig.memory.cast(), 8),
            }
            assert_eq!((*batch).wr_complete.unwrap()(batch), 0);
            crate::queue::qp::Qp::at(qp).sender.lock().as_ref().unwrap().sender.memory().ring
        };
        let has = |flag| flags & flag != 0;
        let is_signalled = has(IBV_SEND_SIGNALED) || signals_all != 0;
        let wanted = (
            if has(IBV_SEND_FENCE) { FenceMode::SMALL_AND_FENCE } else { FenceMode::NONE },
            if is_signalled { CompletionMode::ALWAYS } else { CompletionMode::ON_ERROR },
            has(IBV_SEND_SOLICITED),
        );
        for block in [0, mlx5_prm::wqe::BLOCK_BYTES] {
            let control = unsafe { ring.add(block).cast::<WqeCtrlSeg>().read() };
            assert_eq!(
                (control.fm(), control.ce(), control.se()),
                wanted,
                "{flags} {count} {block}"
            );
        }
        assert_eq!(ibv_destroy_qp(qp), 0);
    }
}
