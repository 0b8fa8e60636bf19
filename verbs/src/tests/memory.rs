//! Regions over any memory that a program may give.

use std::ffi::c_void;

use super::*;

fn protect(start: *mut c_void, len: usize, rights: c_int) {
    assert_eq!(unsafe { libc::mprotect(start, len, rights) }, 0);
}

#[test]
fn memory_that_is_not_there_is_an_error_and_never_a_signal() {
    let (rig, page) = (Rig::new(), rustix::param::page_size());
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let start = unsafe { libc::mmap(null_mut(), 2 * page, libc::PROT_READ, flags, -1, 0) };
    protect(start.wrapping_byte_add(page), page, libc::PROT_NONE);
    let register =
        |start, len, access: u32| unsafe { ibv_reg_mr(rig.pd, start, len, access as c_int) };
    for (start, len, access) in [
        (start, page + 1, 0),
        (start, 1, IBV_ACCESS_LOCAL_WRITE),
        (start, usize::MAX / 2, 0),
        (null_mut(), 1, 0),
    ] {
        assert!(register(start, len, access).is_null());
        assert_eq!(errno(), Errno::FAULT);
    }

    let (qp, mr) = (rig.rc(), made(register(start, page, 0)));
    let entries = [ibv_sge { addr: start.addr() as u64, length: 8, lkey: unsafe { (*mr).lkey } }];
    for (rights, succeeds) in [(libc::PROT_READ, true), (libc::PROT_NONE, false)] {
        protect(start, page, rights);
        rig.post(qp, &mut [request(1, IBV_WR_RDMA_WRITE, &entries, rig.remote(0))]).unwrap();
        assert_eq!(rig.next().status == IBV_WC_SUCCESS, succeeds);
    }
}

#[test]
fn a_region_may_have_any_address_that_lies_alike_in_its_page() {
    let (rig, page) = (Rig::new(), rustix::param::page_size() as u64);
    let mut large = vec![0u8; 5 << 20];
    let (start, len) = (large[3..].as_mut_ptr(), large.len() - 3);
    let iova = 7 * page + start.addr() as u64 % page;
    // A flag that is optional and unknown is ignored.
    let register =
        |iova| unsafe { ibv_reg_mr_iova2(rig.pd, start.cast(), len, iova, ALL_RIGHTS | 1 << 29) };
    assert!(register(iova + 1).is_null());
    assert_eq!(errno(), Errno::INVAL);

    let rdma =
        Rdma { remote_addr: iova + len as u64 - 2, rkey: unsafe { (*made(register(iova))).rkey } };
    rig.bytes(0, 2).copy_from_slice(b"ok");
    rig.post(rig.rc(), &mut [request(1, IBV_WR_RDMA_WRITE, &[rig.entry(0, 2)], Remote { rdma })])
        .unwrap();
    assert_eq!(rig.outcomes(), [(1, IBV_WC_SUCCESS)]);
    drop(rig);
    assert!(large.ends_with(b"\0ok"));
}

#[test]
fn a_registration_that_fails_again_leaves_the_region_as_it_was() {
    let rig = Rig::new();
    let (change, access) = (IBV_REREG_MR_CHANGE_ACCESS as c_int, IBV_ACCESS_REMOTE_WRITE as c_int);
    assert_eq!(
        unsafe { ibv_rereg_mr(rig.mr, change, null_mut(), null_mut(), 0, access) },
        IBV_REREG_MR_ERR_CMD
    );
    rig.post(rig.rc(), &mut [request(1, IBV_WR_RDMA_READ, &[rig.entry(0, 9)], rig.remote(64))])
        .unwrap();
    let wc = rig.next();
    assert_eq!((wc.status, wc.opcode, wc.byte_len), (IBV_WC_SUCCESS, IBV_WC_RDMA_READ, 9));
}
