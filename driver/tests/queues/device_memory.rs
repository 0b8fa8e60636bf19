//! Memory on the card.

use mlx5::prm::CqeSyndrome;
use mlx5::{Access, DeviceMemory, ErrorKind, RegionBuilder, Request};

use crate::rig::*;

const ALL: usize = 128 << 10;

#[test]
fn it_runs_out_comes_back_and_is_cleared() {
    let (_fabric, a, _b) = ends();
    let (device, before) = (a.pd.device(), a.watch.0.objects());
    assert_refused(DeviceMemory::new(device, 0), "at least 1");
    assert_refused(DeviceMemory::new(device, ALL + 1), "max_memic_size");
    for _ in 0..2 {
        let (memory, mut bytes) = (DeviceMemory::new(device, ALL).unwrap(), vec![1; ALL]);
        memory.read(0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; ALL]);
        memory.write(0, &pattern(1, ALL)).unwrap();
        let region = memory.register(&a.pd, 0, 8, Access::REMOTE).unwrap();
        drop(memory);
        assert_eq!(DeviceMemory::new(device, 4).unwrap_err().kind(), ErrorKind::OutOfResources);
        drop(region);
    }
    // Small allocations use up the BAR's pages before they use up the memory.
    let small = Vec::from_iter(std::iter::from_fn(|| DeviceMemory::new(device, 1).ok()));
    assert_eq!((small.len(), small[0].len()), (128, 4));
    assert_eq!(DeviceMemory::new(device, 1).unwrap_err().kind(), ErrorKind::OutOfResources);
    drop(small);
    assert_eq!(a.watch.0.objects(), before);
}

#[test]
fn bad_copies_and_registrations_are_refused() {
    let (_fabric, a, b) = ends();
    let memory = DeviceMemory::new(a.pd.device(), 100).unwrap();
    assert_refused(memory.write(2, &[0; 4]), "multiples of 4");
    assert_refused(memory.read(0, &mut [0; 3]), "multiples of 4");
    assert_refused(memory.write(100, &[0; 4]), "do not fit");
    assert_refused(memory.register(&a.pd, 96, 8, Access::empty()), "do not fit");
    assert_refused(memory.register(&a.pd, 0, 0, Access::empty()), "at least 1");
    assert_refused(memory.register(&a.pd, 4, 8, Access::REMOTE_ATOMIC), "multiple of 8");
    assert_refused(memory.register(&a.pd, 0, 8, Access::RELAXED_ORDERING), "relaxed");
    assert_refused(memory.register(&b.pd, 0, 8, Access::empty()), "different devices");
    a.watch.0.unplug();
    assert_eq!(memory.read(0, &mut [0; 4]).unwrap_err().kind(), ErrorKind::DeviceLost);
}

#[test]
fn a_message_lands_in_it_and_a_peer_has_only_the_rights_given() {
    let (_fabric, mut a, mut b) = ends();
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp);
    let memory = DeviceMemory::new(b.pd.device(), 64).unwrap();
    let region = memory.register(&b.pd, 16, 32, Access::LOCAL_WRITE | Access::REMOTE_READ).unwrap();
    a.memory.write(0, b"hello").unwrap();
    receives.post(region.slice(1, 5).unwrap(), 7).unwrap();
    qp.post(Request::send(a.slice(0, 5))).unwrap();
    qp.post(Request::write(a.slice(0, 5), region.remote())).unwrap();
    assert_eq!(b.cookies(), [7]);
    assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
    let mut bytes = [0; 8];
    memory.read(16, &mut bytes).unwrap();
    assert_eq!(&bytes, b"\0hello\0\0");
}

#[test]
fn a_stale_slice_matches_no_later_key_at_address_0() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _) = link(&a, &b, |qp| qp);
    let memory = DeviceMemory::new(a.pd.device(), 64).unwrap();
    let stale = memory.register(&a.pd, 0, 64, Access::REMOTE).unwrap().local();
    let _heir = RegionBuilder::new(&a.pd, Access::REMOTE).address(0).allocate(64).unwrap();
    assert!(stale.address() >= 1 << 60);
    qp.post(Request::read(stale, b.remote(0, 64))).unwrap();
    assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::LOCAL_PROT_ERR));
}
