//! Completion channels, and asynchronous events.

use super::*;

fn stop_blocking(fd: c_int) {
    assert_eq!(unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) }, 0);
}

#[test]
fn a_channel_gives_one_event_for_each_arming_of_each_cq() {
    let rig = Rig::new();
    let second = made(ibv_create_cq(rig.context, 100, rig.memory.cast(), rig.channel, 0));
    let on_second =
        rig.started(&mut ibv_qp_init_attr_ex { send_cq: second, ..rig.attributes(IBV_QPT_RC) });
    let (on_first, entries) = (rig.rc(), [rig.entry(0, 8)]);
    let event = || {
        let (mut cq, mut context) = (null_mut(), null_mut());
        (ibv_get_cq_event(rig.channel, Some(&mut cq), Some(&mut context)) == 0)
            .then_some((cq, context))
    };
    // More rounds than an arming has sequence numbers.
    for _ in 0..6 {
        for (qp, cq, context) in
            [(on_first, rig.cq, null_mut()), (on_second, second, rig.memory.cast())]
        {
            assert_eq!(unsafe { rig.ops().req_notify_cq.unwrap()(cq, 0) }, 0);
            rig.post(qp, &mut [request(1, IBV_WR_RDMA_WRITE, &entries, rig.remote(64)); 2])
                .unwrap();
            assert_eq!(event(), Some((cq, context)));
            for _ in 0..2 {
                let poll = || unsafe { rig.ops().poll_cq.unwrap()(cq, 1, &mut ibv_wc::default()) };
                eventually(|| (poll() == 1).then_some(()));
            }
        }
    }
    stop_blocking(unsafe { (*rig.channel).fd });
    assert_eq!((event(), errno()), (None, Errno::AGAIN));
}

#[test]
fn an_event_goes_to_its_own_context_and_holds_its_queue_until_it_is_acknowledged() {
    let (rig, bystander) = (Rig::new(), Rig::new());
    let (_, qp) = rig.on_srq();
    assert_eq!(rig.force(qp, IBV_QPS_ERR), 0);
    let mut event = ibv_async_event::default();
    assert_eq!(ibv_get_async_event(rig.context, Some(&mut event)), 0);
    assert_eq!((event.element, event.event_type), (qp.addr(), IBV_EVENT_QP_LAST_WQE_REACHED));
    assert!(!is_readable(unsafe { (*bystander.context).async_fd }));

    let address = qp.expose_provenance();
    let destroyer =
        std::thread::spawn(move || ibv_destroy_qp(std::ptr::with_exposed_provenance_mut(address)));
    std::thread::sleep(Duration::from_millis(50));
    assert!(!destroyer.is_finished());
    unsafe { ibv_ack_async_event(Some(&mut event)) };
    assert_eq!(destroyer.join().unwrap(), 0);
}

#[test]
fn the_unread_events_of_a_queue_go_with_it() {
    let rig = Rig::new();
    let ((_, qp), fd) = (rig.on_srq(), unsafe { (*rig.context).async_fd });
    assert_eq!(rig.force(qp, IBV_QPS_ERR), 0);
    eventually(|| is_readable(fd).then_some(()));
    assert_eq!(ibv_destroy_qp(qp), 0);
    assert!(!is_readable(fd));
    stop_blocking(fd);
    assert_eq!(
        (ibv_get_async_event(rig.context, Some(&mut Default::default())), errno()),
        (-1, Errno::AGAIN)
    );
}

#[test]
fn a_qp_that_is_only_ready_to_receive_reports_its_first_packet() {
    let rig = Rig::new();
    let [active, passive] =
        [(); 2].map(|()| made(create_qp_ex(rig.context, Some(&mut rig.attributes(IBV_QPT_RC)))));
    rig.connect(passive, active, IBV_QPS_RTR);
    rig.connect(active, passive, IBV_QPS_RTS);
    rig.post(active, &mut [request(1, IBV_WR_RDMA_WRITE, &[], rig.remote(0))]).unwrap();
    eventually(|| is_readable(unsafe { (*rig.context).async_fd }).then_some(()));
    let mut event = ibv_async_event::default();
    assert_eq!(ibv_get_async_event(rig.context, Some(&mut event)), 0);
    assert_eq!((event.element, event.event_type), (passive.addr(), IBV_EVENT_COMM_EST));
}

impl Rig {
    fn arm(&self, solicited_only: bool) {
        assert_eq!(unsafe { self.ops().req_notify_cq.unwrap()(self.cq, solicited_only.into()) }, 0);
    }

    fn has_event(&self) -> bool {
        is_readable(unsafe { (*self.channel).fd })
    }

    fn take_event(&self) {
        eventually(|| self.has_event().then_some(()));
        assert_eq!(ibv_get_cq_event(self.channel, Some(&mut null_mut()), Some(&mut null_mut())), 0);
    }

    /// Returns when the completions of `count` writes are in the CQ.
    fn complete(&self, qp: *mut ibv_qp, count: usize) {
        let work = request(1, IBV_WR_RDMA_WRITE, &[], self.remote(0));
        self.post(qp, &mut vec![work; count]).unwrap();
        crate::host::hasten(&crate::host::cards()[0].open().unwrap());
    }
}

#[test]
fn a_program_that_arms_and_then_polls_once_hears_of_every_completion_once() {
    let rig = Rig::new();
    let qp = rig.rc();
    rig.arm(false);
    for count in [1, 3, 1, 2] {
        rig.complete(qp, count);
        for _ in 0..count {
            rig.take_event();
            rig.arm(false);
            assert!(rig.poll().is_some());
        }
        assert!(!rig.has_event());
    }
}

#[test]
fn events_go_on_after_one_of_ours_has_merged_with_the_devices() {
    let rig = Rig::new();
    let qp = rig.rc();
    for _ in 0..3 {
        rig.arm(false);
        rig.complete(qp, 1);
        assert_eq!(ibv_destroy_qp(rig.rc()), 0);
        rig.arm(false);
        rig.take_event();
        rig.next();
        rig.arm(false);
        rig.complete(qp, 1);
        rig.take_event();
        rig.next();
    }
}

#[test]
fn a_completion_that_was_set_aside_is_no_more_solicited_than_before() {
    let rig = Rig::new();
    rig.complete(rig.rc(), 1);
    assert_eq!(ibv_destroy_qp(rig.rc()), 0);
    rig.arm(true);
    assert!(!rig.has_event());
    rig.arm(false);
    assert!(rig.has_event());
}

#[test]
fn a_cq_can_be_armed_in_the_middle_of_polling_it() {
    let rig = Rig::new();
    rig.complete(rig.rc(), 1);
    let cq = rig.cq.cast::<ibv_cq_ex>();
    assert_eq!(unsafe { (*cq).start_poll.unwrap()(cq, null_mut()) }, 0);
    rig.arm(false);
    rig.take_event();
    unsafe { (*cq).end_poll.unwrap()(cq) };
}

#[test]
fn an_event_that_was_taken_late_stands_for_no_later_completion() {
    let rig = Rig::new();
    let qp = rig.rc();
    rig.arm(false);
    rig.complete(qp, 1);
    rig.next();
    rig.take_event();
    rig.complete(qp, 1);
    rig.arm(false);
    rig.take_event();
    (0..2).for_each(|_| rig.arm(false));
    assert!(!rig.has_event());
}
