//! Regions that peers know by a virtual or chosen address, and memory that the program had before.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use mlx5::prm::{CommandOpcode, CommandStatus, CqeSyndrome};
use mlx5::sim::{CommandFault, Profile, Quirk};
use mlx5::{Access, ExternalRegion, Inline, Region, RegionBuilder, RemoteSlice, Request};
use mlx5_testkit::rig::{End, ends, ends_of, link};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::memory::{external, round_trip};
use crate::{Loop, assert_refused};

fn keys(end: &End) -> usize {
    end.watch.0.objects().into_iter().find(|(kind, _)| *kind == "memory key").map_or(0, |it| it.1)
}

fn memfd(len: u64) -> File {
    let file = File::from(memfd_create("buffer", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    file
}

/// Writes from `a` to `b` over a new connection, and gives the syndrome of a failure.
fn write(a: &mut End, b: &End, bytes: &[u8], to: RemoteSlice) -> Option<CqeSyndrome> {
    let (mut qp, _peer, _receives) = link(a, b, |qp| qp);
    qp.post(Request::write(Inline(bytes), to).signalled()).unwrap();
    a.outcomes().remove(0).err().and_then(|error| error.syndrome())
}

#[test]
fn every_byte_is_reached_at_any_chosen_address_and_locally() {
    let (mut rig, mut rng) = (Loop::stepped(), fastrand::Rng::with_seed(1));
    for round in 0..40 {
        let most = 16 << rng.u32(..20);
        let len = rng.u64(8..most);
        let address = [0, (1 << 60) - len].get(round).copied().unwrap_or(rng.u64(..1 << 59));
        let access = [Access::REMOTE, Access::all()][round % 2];
        let region = RegionBuilder::new(&rig.pd, access).address(address).allocate(len as usize);
        let region = region.unwrap();
        assert!(region.remote().address() == address && region.local().address() >= 1 << 60);
        for at in [0, rng.u64(..=len - 8), len - 8] {
            let bytes = rng.u64(..).to_le_bytes();
            for key in [region.remote().key(), region.remote().strict_key()] {
                region.write(at, &[0; 8]).unwrap();
                let remote = RemoteSlice::new(address + at, 8, key);
                round_trip(&mut rig, region.slice(at, 8).unwrap(), remote, &bytes);
                assert_eq!(region.to_vec(at, 8).unwrap(), bytes);
            }
        }
    }
    assert_eq!(rig.function.take_violations(), []);
}

#[test]
fn a_buffer_has_one_address_on_every_card() {
    let (_fabric, mut a, mut b) = ends();
    let bytes = vec![0; 5000].into_boxed_slice();
    let pointer = bytes.as_ptr().addr() as u64;
    let region = RegionBuilder::new(&a.pd, Access::LOCAL_WRITE).virtual_address().adopt(bytes);
    let region = region.unwrap();
    let on_b = region.share(&b.pd, Access::REMOTE).unwrap();
    let on_a = on_b.share(&a.pd, Access::REMOTE).unwrap();
    let at = |offset, region: &Region| RemoteSlice::new(pointer + offset, 1, region.remote().key());
    assert_eq!(write(&mut b, &a, b"x", at(0, &region)), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
    drop(region);
    assert_eq!(write(&mut a, &b, b"b", at(4998, &on_b)), None);
    assert_eq!(write(&mut b, &a, b"a", at(4999, &on_a)), None);
    assert_eq!(write(&mut b, &a, b"x", at(5000, &on_a)), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
    assert_eq!(on_a.to_vec(4998, 2).unwrap(), b"ba");
}

#[test]
fn a_second_key_is_made_only_where_peers_need_one() {
    for (profile, relaxed) in
        [(Profile::cx8(), 3), (Profile::cx8().with_quirk(Quirk::RelaxedOnly), 2)]
    {
        let (_fabric, a, _b) = ends_of(&profile, 0);
        for (access, count) in
            [(Access::LOCAL_WRITE, 1), (Access::REMOTE, 2), (Access::all(), relaxed)]
        {
            let before = keys(&a);
            let region = RegionBuilder::new(&a.pd, access).virtual_address().allocate(8).unwrap();
            assert_eq!(keys(&a) - before, count);
            drop(region);
            assert_eq!(keys(&a), before);
        }
    }
}

#[test]
fn a_stale_key_reaches_only_an_heir_that_peers_know_by_the_same_address() {
    let (_fabric, mut a, mut b) = ends();
    let builder = RegionBuilder::new(&b.pd, Access::REMOTE).address(0);
    let first = builder.allocate(64).unwrap();
    let (local, remote) = (first.local(), first.remote());
    let by_local_key = RemoteSlice::new(local.address(), 64, local.key());
    assert_eq!(write(&mut a, &b, b"x", by_local_key), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
    drop(first);

    // The model gives the two indices again in either order, and the tag comes round in the end.
    let mut rng = fastrand::Rng::with_seed(1);
    let mut heir_of = |key, make: &dyn Fn() -> Region| {
        let mut heirs = (0..100_000).map(|_| {
            let _rival = rng.bool().then(|| Region::new(&b.pd, 1, Access::empty()).unwrap());
            make()
        });
        heirs.find(|heir| heir.remote().key() == key).unwrap()
    };
    let heir = heir_of(remote.key(), &|| Region::new(&b.pd, 64, Access::REMOTE).unwrap());
    assert_eq!(write(&mut a, &b, b"x", remote), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
    drop(heir);

    let heir = heir_of(remote.key(), &|| builder.allocate(64).unwrap());
    assert_eq!(write(&mut a, &b, b"x", remote), None);
    assert_eq!(heir.to_vec(0, 1).unwrap(), b"x");
    let (mut qp, _peer, _receives) = link(&b, &a, |qp| qp);
    qp.post(Request::read(local, a.remote(0, 64))).unwrap();
    assert_eq!(b.errors()[0].syndrome(), Some(CqeSyndrome::LOCAL_PROT_ERR));
}

#[test]
fn an_address_that_cannot_be_is_refused() {
    let rig = Loop::stepped();
    let at = |address| RegionBuilder::new(&rig.pd, Access::REMOTE).address(address);
    for address in [(1 << 60) - 7, 1 << 60, u64::MAX] {
        assert_refused(at(address).allocate(8), "do not lie below");
    }
    assert_refused(at(1).allocate(0), "cannot register 0 bytes");
    assert_refused(at(1).allocate(usize::MAX), "cannot register");
    assert_refused(at(1).map_file(memfd(64), 2, 8), "the memory starts 2 bytes into one");
    assert_refused(at(0).virtual_address().dma_buf(memfd(64), 0, 8), "no virtual address");
}

#[test]
fn a_vector_that_is_refused_comes_back() {
    let rig = Loop::stepped();
    let builder = RegionBuilder::new(&rig.pd, Access::REMOTE).virtual_address();
    assert_refused(builder.adopt(Vec::new()), "cannot register 0 bytes");
    let refuse = |opcode| CommandFault::refuse(CommandStatus::NO_RESOURCES).only(opcode);
    for keeps_a_key in [false, true] {
        rig.function.add_command_fault(refuse(CommandOpcode::CREATE_MKEY).after(1));
        if keeps_a_key {
            rig.function.add_command_fault(refuse(CommandOpcode::DESTROY_MKEY));
        }
        let bytes = vec![7; 100];
        let place = bytes.as_ptr();
        let (_, bytes) = builder.adopt(bytes).unwrap_err().into_parts();
        assert_eq!(bytes, [7; 100]);
        assert_eq!(bytes.as_ptr() == place, !keeps_a_key, "bytes under a key are not handed out");
    }
}

#[test]
fn external_memory_is_shared_with_no_more_rights_and_freed_with_its_last_region() {
    let (_fabric, mut a, b) = ends();
    let (region, map) = external(&a.pd, 5, 100);
    let twin = region.share(&b.pd, Access::REMOTE_WRITE | Access::RELAXED_ORDERING).unwrap();
    assert_refused(twin.share(&a.pd, Access::REMOTE), "REMOTE_READ");
    drop(region);
    assert_eq!(write(&mut a, &b, b"z", twin.remote()), None);
    // SAFETY: within the mapping, and the device is idle.
    assert_eq!((unsafe { map.as_ptr().add(5).read() }, Arc::strong_count(&map)), (b'z', 2));
    drop(twin);
    assert_eq!(Arc::strong_count(&map), 1);

    let buffer = ExternalRegion::from_dma_buf(&a.pd, memfd(8), 0, 8, Access::REMOTE).unwrap();
    assert_refused(buffer.share(&b.pd, Access::REMOTE), "register it again");
}

#[test]
fn a_file_is_registered_on_several_cards_at_one_address() {
    let (_fabric, mut a, b) = ends();
    let (file, address) = (memfd(20_000), (9 << 20) + 5000);
    let builder = |end: &End, access| RegionBuilder::new(&end.pd, access).address(address);
    let mapped = builder(&a, Access::REMOTE).map_file(&file, 5000, 100).unwrap();
    let twin = mapped.share(&b.pd, Access::REMOTE).unwrap();
    let exported = builder(&b, Access::REMOTE).dma_buf(&file, 5000, 100).unwrap();
    for (at, region) in [(0, twin), (1, exported)] {
        let remote = RemoteSlice::new(address + at, 1, region.remote().key());
        assert_eq!(write(&mut a, &b, b"f", remote), None);
    }
    let mut seen = [0; 3];
    file.read_exact_at(&mut seen, 5000).unwrap();
    assert_eq!(&seen, b"ff\0");

    let read_only = builder(&a, Access::REMOTE_READ).map_file(&file, 5000, 100).unwrap();
    assert_refused(read_only.share(&b.pd, Access::LOCAL_WRITE), "LOCAL_WRITE");
}
