//! The library as a C program meets it, on the model. These are the points on which rdma-core's own
//! tests and Debian's programs, which CI runs too, are silent.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the tests keep to the manual pages")]

mod events;
mod memory;
mod objects;
mod requests;

use std::ffi::c_int;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use crate::abi::*;
use crate::boundary::Errno;
use crate::exports::*;

const ALL_RIGHTS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;
const QKEY: u32 = 0x1234;
const PATIENCE: Duration = Duration::from_secs(60);

/// A context with a domain, a CQ on a channel, and a region. Dropping it closes them all.
struct Rig {
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    channel: *mut ibv_comp_channel,
    cq: *mut ibv_cq,
    mr: *mut ibv_mr,
    memory: *mut [u8; 8192],
}

fn errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap()
}

fn number(errno: Errno) -> c_int {
    errno.raw_os_error()
}

#[track_caller]
fn made<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", errno());
    object
}

/// Waits until `ready` gives something.
#[track_caller]
fn eventually<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match ready() {
            Some(value) => return value,
            None => assert!(start.elapsed() < PATIENCE, "it did not happen"),
        }
        std::thread::yield_now();
    }
}

fn is_readable(fd: c_int) -> bool {
    unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0) == 1 }
}

impl Rig {
    fn new() -> Self {
        unsafe {
            let list = made(ibv_get_device_list(None));
            let context = made(ibv_open_device(*list));
            ibv_free_device_list(list);
            let (pd, channel) =
                (made(ibv_alloc_pd(context)), made(ibv_create_comp_channel(context)));
            let cq = made(ibv_create_cq(context, 500, null_mut(), channel, 0));
            let memory = Box::into_raw(Box::new([0u64; 1024])).cast::<[u8; 8192]>();
            let mr = made(ibv_reg_mr(pd, memory.cast(), 8192, ALL_RIGHTS as c_int));
            Self { context, pd, channel, cq, mr, memory }
        }
    }

    fn ops(&self) -> ibv_context_ops {
        unsafe { (*self.context).ops }
    }

    #[expect(clippy::mut_from_ref, reason = "the tests look only while the device does not")]
    fn bytes(&self, at: usize, len: usize) -> &mut [u8] {
        unsafe { std::slice::from_raw_parts_mut(self.memory.cast::<u8>().add(at), len) }
    }

    fn entry(&self, at: usize, length: u32) -> ibv_sge {
        ibv_sge { addr: (self.memory.addr() + at) as u64, length, lkey: unsafe { (*self.mr).lkey } }
    }

    fn remote(&self, at: usize) -> Remote {
        let ibv_sge { addr, lkey, .. } = self.entry(at, 0);
        Remote { rdma: Rdma { remote_addr: addr, rkey: lkey } }
    }

    /// The attributes of a small QP, which has every operation of its type.
    fn attributes(&self, qp_type: u32) -> ibv_qp_init_attr_ex {
        ibv_qp_init_attr_ex {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap: ibv_qp_cap {
                max_send_wr: 8,
                max_recv_wr: 8,
                max_send_sge: 3,
                max_recv_sge: 3,
                max_inline_data: 32,
            },
            qp_type,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: self.pd,
            send_ops_flags: if qp_type == IBV_QPT_UD { 0xc } else { 0x3ff },
            ..Default::default()
        }
    }

    fn address(&self) -> ibv_ah_attr {
        let mut address = ibv_ah_attr { is_global: 1, port_num: 1, ..Default::default() };
        address.grh.hop_limit = 64;
        assert_eq!(ibv_query_gid(self.context, 1, 0, Some(&mut address.grh.dgid)), 0);
        address
    }

    /// Takes a QP from RESET to RTS, with itself as its peer.
    fn start(&self, qp: *mut ibv_qp) {
        self.connect(qp, qp, IBV_QPS_RTS);
    }

    fn connect(&self, qp: *mut ibv_qp, peer: *mut ibv_qp, last_state: u32) {
        let mut attr = ibv_qp_attr {
            port_num: 1,
            qkey: QKEY,
            qp_access_flags: ALL_RIGHTS,
            path_mtu: IBV_MTU_4096,
            dest_qp_num: unsafe { (*peer).qp_num },
            ah_attr: self.address(),
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 1,
            rnr_retry: 7,
            ..Default::default()
        };
        let masks = match unsafe { (*qp).qp_type } {
            IBV_QPT_UD => [IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN],
            _ => [
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | IBV_QP_MAX_DEST_RD_ATOMIC
                    | IBV_QP_MIN_RNR_TIMER,
                IBV_QP_SQ_PSN
                    | IBV_QP_TIMEOUT
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY
                    | IBV_QP_MAX_QP_RD_ATOMIC,
            ],
        };
        for (state, mask) in (IBV_QPS_INIT..=last_state).zip(masks) {
            attr.qp_state = state;
            assert_eq!(ibv_modify_qp(qp, Some(&mut attr), (IBV_QP_STATE | mask) as c_int), 0);
        }
    }

    fn started(&self, attr: &mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
        let qp = made(create_qp_ex(self.context, Some(attr)));
        self.start(qp);
        qp
    }

    fn rc(&self) -> *mut ibv_qp {
        self.started(&mut self.attributes(IBV_QPT_RC))
    }

    /// An SRQ of three receives, and a QP on it.
    fn on_srq(&self) -> (*mut ibv_srq, *mut ibv_qp) {
        let attr = ibv_srq_attr { max_wr: 3, max_sge: 1, srq_limit: 0 };
        let srq = made(ibv_create_srq(
            self.pd,
            Some(&mut ibv_srq_init_attr { attr, ..Default::default() }),
        ));
        (srq, self.started(&mut ibv_qp_init_attr_ex { srq, ..self.attributes(IBV_QPT_RC) }))
    }

    fn force(&self, qp: *mut ibv_qp, qp_state: u32) -> c_int {
        ibv_modify_qp(
            qp,
            Some(&mut ibv_qp_attr { qp_state, ..Default::default() }),
            IBV_QP_STATE as c_int,
        )
    }

    /// Posts a list, and gives the place of the request that was refused, with the result.
    fn post(&self, qp: *mut ibv_qp, list: &mut [ibv_send_wr]) -> Result<(), (usize, c_int)> {
        let (first, mut bad) = (list.as_mut_ptr(), null_mut());
        unsafe {
            (1..list.len()).for_each(|at| (*first.add(at - 1)).next = first.add(at));
            match self.ops().post_send.unwrap()(qp, first, &mut bad) {
                0 => Ok(()),
                errno => Err((bad.offset_from_unsigned(first), errno)),
            }
        }
    }

    fn receive(&self, qp: *mut ibv_qp, wr_id: u64, entries: &[ibv_sge]) -> c_int {
        let (sg_list, num_sge) = (entries.as_ptr().cast_mut(), entries.len() as c_int);
        let (mut work, mut bad) =
            (ibv_recv_wr { wr_id, next: null_mut(), sg_list, num_sge }, null_mut());
        unsafe {
            match (*qp).srq {
                srq if srq.is_null() => self.ops().post_recv.unwrap()(qp, &mut work, &mut bad),
                srq => self.ops().post_srq_recv.unwrap()(srq, &mut work, &mut bad),
            }
        }
    }

    fn poll(&self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        (unsafe { self.ops().poll_cq.unwrap()(self.cq, 1, &mut wc) } == 1).then_some(wc)
    }

    #[track_caller]
    fn next(&self) -> ibv_wc {
        eventually(|| self.poll())
    }

    /// The `wr_id` and the status of the next completions.
    fn outcomes<const N: usize>(&self) -> [(u64, u32); N] {
        std::array::from_fn(|_| self.next()).map(|wc| (wc.wr_id, wc.status))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        ibv_close_device(self.context);
        drop(unsafe { Box::from_raw(self.memory.cast::<[u64; 1024]>()) });
    }
}

/// A signalled request. The entries must outlive its posting.
fn request(wr_id: u64, opcode: u32, entries: &[ibv_sge], wr: Remote) -> ibv_send_wr {
    let (sg_list, num_sge) = (entries.as_ptr().cast_mut(), entries.len() as c_int);
    ibv_send_wr {
        wr_id,
        sg_list,
        num_sge,
        opcode,
        send_flags: IBV_SEND_SIGNALED,
        wr,
        ..Default::default()
    }
}
