//! The lives of objects, and their attributes.

use std::os::fd::AsRawFd;

use super::*;

#[test]
fn what_is_in_use_is_busy_and_what_is_gone_is_invalid() {
    let (rig, busy, invalid) = (Rig::new(), number(Errno::BUSY), number(Errno::INVAL));
    let (srq, qp) = rig.on_srq();
    assert_eq!([ibv_dealloc_pd(rig.pd), ibv_destroy_cq(rig.cq), ibv_destroy_srq(srq)], [busy; 3]);
    assert_eq!(ibv_destroy_comp_channel(rig.channel), busy);
    assert_eq!(
        [ibv_destroy_cq(qp.cast()), ibv_destroy_qp(null_mut()), ibv_modify_qp(qp, None, 1)],
        [invalid; 3]
    );
    assert_eq!(
        [ibv_destroy_qp(qp), ibv_destroy_srq(srq), ibv_destroy_cq(rig.cq), ibv_dereg_mr(rig.mr)],
        [0; 4]
    );
    assert_eq!([ibv_destroy_comp_channel(rig.channel), ibv_dealloc_pd(rig.pd)], [0; 2]);
}

#[test]
fn a_transition_takes_just_its_own_attributes() {
    let rig = Rig::new();
    let qp = made(create_qp_ex(rig.context, Some(&mut rig.attributes(IBV_QPT_RC))));
    let needed = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    let good = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: 1, ..Default::default() };
    for (mut attr, mask) in [
        (good, needed & !IBV_QP_PORT),
        (good, needed | IBV_QP_QKEY),
        (ibv_qp_attr { port_num: 2, ..good }, needed),
        (ibv_qp_attr { pkey_index: 1, ..good }, needed),
        (ibv_qp_attr { qp_state: IBV_QPS_RTS, ..good }, needed),
        (ibv_qp_attr { qp_state: 99, ..good }, IBV_QP_STATE),
    ] {
        assert_eq!(ibv_modify_qp(qp, Some(&mut attr), mask as c_int), number(Errno::INVAL));
        assert_eq!(unsafe { (*qp).state }, IBV_QPS_RESET);
    }
    rig.start(qp);
    let (mut attr, mut created) = Default::default();
    assert_eq!(ibv_query_qp(qp, Some(&mut attr), 0, Some(&mut created)), 0);
    assert_eq!(
        (attr.qp_state, attr.rnr_retry, attr.dest_qp_num),
        (IBV_QPS_RTS, 7, unsafe { (*qp).qp_num })
    );
    assert_eq!(rig.force(qp, IBV_QPS_SQD), number(Errno::OPNOTSUPP));
}

#[test]
fn every_size_is_refused_or_granted_in_full_and_usable() {
    let rig = Rig::new();
    let (piece, mut refused) = ([rig.entry(0, 1); 70], 0);
    for (max_send_sge, max_inline_data) in
        [(0, 0), (1, 0), (30, 0), (70, 0), (1, 220), (1, 828), (1, 972), (1, u32::MAX)]
    {
        for send_ops_flags in [1, 0x3ff] {
            let cap =
                ibv_qp_cap { max_send_wr: 3, max_send_sge, max_inline_data, ..Default::default() };
            let mut attr =
                ibv_qp_init_attr_ex { cap, send_ops_flags, ..rig.attributes(IBV_QPT_RC) };
            let qp = create_qp_ex(rig.context, Some(&mut attr));
            if qp.is_null() {
                assert_eq!(errno(), Errno::INVAL);
                refused += 1;
                continue;
            }
            rig.start(qp);
            let ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data: inline, .. } = attr.cap;
            assert!(
                max_send_wr >= 3 && max_send_sge >= cap.max_send_sge && inline >= max_inline_data
            );
            let whole = [rig.entry(0, inline)];
            let gathered =
                request(1, IBV_WR_RDMA_WRITE, &piece[..max_send_sge as usize], rig.remote(4096));
            let inlined = request(
                1,
                IBV_WR_RDMA_WRITE,
                &whole[..max_send_sge.min(1) as usize],
                rig.remote(4096),
            );
            for work in [
                gathered,
                ibv_send_wr { send_flags: IBV_SEND_INLINE | IBV_SEND_SIGNALED, ..inlined },
            ] {
                rig.post(qp, &mut vec![work; max_send_wr as usize]).unwrap();
                (0..max_send_wr).for_each(|_| assert_eq!(rig.outcomes(), [(1, IBV_WC_SUCCESS)]));
            }
        }
    }
    assert_eq!(refused, 5);
}

#[test]
fn a_group_gets_a_datagram_to_each_member_and_keeps_them_from_being_destroyed() {
    let rig = Rig::new();
    let members = [(); 2].map(|()| rig.started(&mut rig.attributes(IBV_QPT_UD)));
    let mut address = rig.address();
    // The port's own address ends the group's, so that no other process has the group.
    address.grh.dgid.raw[12] = 239;
    for qp in members {
        assert_eq!(ibv_attach_mcast(qp, Some(&address.grh.dgid), 0), 0);
        assert_eq!(rig.receive(qp, 1, &[rig.entry(0, 100)]), 0);
    }
    let ah = made(ibv_create_ah(rig.pd, Some(&mut address)));
    let ud = Datagram { ah, remote_qpn: 0xff_ffff, remote_qkey: QKEY };
    rig.post(members[0], &mut [request(1, IBV_WR_SEND, &[], Remote { ud })]).unwrap();
    assert_eq!(rig.outcomes(), [(1, IBV_WC_SUCCESS); 3]);

    assert_eq!(ibv_destroy_qp(members[0]), number(Errno::BUSY));
    let detach = || ibv_detach_mcast(members[0], Some(&address.grh.dgid), 0);
    assert_eq!([detach(), detach(), ibv_destroy_qp(members[0])], [0, number(Errno::INVAL), 0]);
}

#[test]
fn an_xrc_domain_is_found_by_its_file_and_a_receiver_lives_while_it_is_open() {
    let rig = Rig::new();
    let file = rustix::fs::memfd_create("domain", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let open = |oflags| {
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        unsafe {
            open_xrcd(
                rig.context,
                Some(&mut ibv_xrcd_init_attr { comp_mask, fd: file.as_raw_fd(), oflags }),
            )
        }
    };
    assert!(open(0).is_null());
    let (first, second) = (made(open(libc::O_CREAT)), made(open(0)));
    assert!(open(libc::O_CREAT | libc::O_EXCL).is_null());

    let (qp_type, comp_mask) = (IBV_QPT_XRC_RECV, IBV_QP_INIT_ATTR_XRCD);
    let mut attr = ibv_qp_init_attr_ex { qp_type, comp_mask, xrcd: first, ..Default::default() };
    let created = made(create_qp_ex(rig.context, Some(&mut attr)));
    let comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    let mut attr = ibv_qp_open_attr {
        comp_mask,
        qp_num: unsafe { (*created).qp_num },
        xrcd: second,
        qp_type,
        ..Default::default()
    };
    let opened = made(open_qp(rig.context, Some(&mut attr)));
    assert_eq!(
        [ibv_destroy_qp(created), close_xrcd(first), close_xrcd(second)],
        [0, 0, number(Errno::BUSY)]
    );
    rig.start(opened);
}
