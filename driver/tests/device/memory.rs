//! Memory that is not an ordinary region.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use mlx5::{
    Access, ExternalRegion, HugePage, Inline, LocalSlice, Pd, PostError, Region, RemoteSlice,
    Request,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{Loop, assert_refused};

/// Writes `bytes` to the start of `remote`, and checks that `local` then gives them.
pub(crate) fn round_trip(rig: &mut Loop, local: LocalSlice, remote: RemoteSlice, bytes: &[u8]) {
    rig.qp.post(Request::write(Inline(bytes), remote).signalled()).unwrap();
    assert_eq!(rig.completions().len(), 1);
    let written = local.slice(0, bytes.len() as u64).unwrap();
    rig.qp.post(Request::write(written, rig.memory.remote()).signalled()).unwrap();
    assert_eq!(rig.completions().len(), 1);
    assert_eq!(rig.memory.to_vec(0, bytes.len()).unwrap(), bytes);
}

/// Part of a mapping that takes room only where it is touched.
pub(crate) fn external(pd: &Pd, offset: usize, len: usize) -> (ExternalRegion, Arc<MmapRaw>) {
    let map = MmapOptions::new().len(offset + len).no_reserve_swap().map_anon().unwrap();
    let map = Arc::new(MmapRaw::from(map));
    let start = NonNull::new(map.as_mut_ptr().wrapping_add(offset)).unwrap();
    // SAFETY: the region keeps the mapping, to which there are no references.
    let region =
        unsafe { ExternalRegion::from_raw_parts(pd, start, len, Access::REMOTE, map.clone()) };
    (region.unwrap(), map)
}

#[test]
fn the_callers_memory_is_reached_at_any_alignment_and_size() {
    let mut rig = Loop::stepped();
    for (offset, len) in [(0, 8), (1, 8), (4093, 8), (12_345, 3 << 20), (64, 5 << 30)] {
        let (region, map) = external(&rig.pd, offset, len);
        assert_eq!(region.len(), len as u64);
        // In the largest region, the second lies across the 4 GiB mark.
        for at in [0, (len - 8).min((4 << 30) - 4), len - 8] {
            let bytes = ((at + offset) as u64 ^ 0x0102_0304_0506_0708).to_le_bytes();
            let remote = region.remote().slice(at as u64, 8).unwrap();
            round_trip(&mut rig, region.slice(at as u64, 8).unwrap(), remote, &bytes);
            // SAFETY: within the mapping, and the device is idle.
            assert_eq!(unsafe { map.as_ptr().add(offset + at).cast::<[u8; 8]>().read() }, bytes);
        }
        assert_eq!(Arc::strong_count(&map), 2);
        drop(region);
        assert_eq!(Arc::strong_count(&map), 1, "the owner goes with the region");
    }
    assert_eq!(rig.function.take_violations(), []);
}

#[test]
fn a_descriptor_is_registered_in_part_and_may_then_be_closed() {
    let mut rig = Loop::stepped();
    let file = File::from(memfd_create("buffer", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(16 << 10).unwrap();
    let register = |offset, len| {
        ExternalRegion::from_dma_buf(
            &rig.pd,
            file.try_clone().unwrap(),
            offset,
            len,
            Access::REMOTE,
        )
    };
    assert_refused(register(16 << 10, 1), "do not lie within");
    assert_refused(register(u64::MAX, 2), "do not lie within");
    assert_refused(register(0, 0), "cannot register 0 bytes");

    let region = register(5000, 100).unwrap();
    round_trip(&mut rig, region.local(), region.remote(), b"tensor");
    let mut seen = [0; 6];
    file.read_exact_at(&mut seen, 5000).unwrap();
    assert_eq!(&seen, b"tensor");
}

#[test]
fn a_file_that_is_shortened_fails_the_requests_for_what_it_lost() {
    const KEPT: u64 = 64 << 10;
    type Post = fn(&mut Loop, &ExternalRegion, u64) -> Result<(), PostError>;
    let posts: [Post; 5] = [
        |rig, file, at| {
            rig.qp.post(
                Request::write(Inline(b"12345678"), file.remote().slice(at, 8).unwrap())
                    .signalled(),
            )
        },
        |rig, file, at| {
            rig.qp.post(Request::write(file.slice(at, 8).unwrap(), rig.memory.remote()).signalled())
        },
        |rig, file, at| {
            rig.qp.post(Request::read(file.slice(at, 8).unwrap(), rig.memory.remote()).signalled())
        },
        |rig, file, at| {
            rig.qp.post(
                Request::read(rig.memory.slice(0, 8).unwrap(), file.remote().slice(at, 8).unwrap())
                    .signalled(),
            )
        },
        |rig, file, at| {
            rig.qp.post(
                Request::fetch_add(
                    rig.memory.slice(0, 8).unwrap(),
                    file.remote().slice(at, 8).unwrap(),
                    1,
                )
                .signalled(),
            )
        },
    ];
    // A relaxed write lands some time after it was accepted.
    for (access, post) in
        [Access::REMOTE, Access::all()].map(|access| posts.map(|post| (access, post))).concat()
    {
        let mut rig = Loop::stepped();
        let file = File::from(memfd_create("buffer", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(2 * KEPT).unwrap();
        let region =
            ExternalRegion::from_dma_buf(&rig.pd, &file, 0, 2 * KEPT as usize, access).unwrap();
        file.set_len(KEPT).unwrap();
        for at in [KEPT - 8, KEPT] {
            post(&mut rig, &region, at).unwrap();
            rig.run();
            assert_eq!(rig.cq.poll().next().unwrap().is_ok(), at < KEPT, "{access:?}");
        }
        assert_eq!(file.metadata().unwrap().len(), KEPT);
    }
}

#[test]
fn an_address_lies_in_a_large_page_as_its_memory_does() {
    let rig = Loop::stepped();
    let host_page = rustix::param::page_size();
    for (len, page) in [(1, host_page), (3 << 20, 2 << 20), (3 << 30, 1 << 30)] {
        let (region, map) = external(&rig.pd, 12_345, len);
        let address = region.local().address();
        assert!(address >= 1 << 60);
        assert_eq!(address as usize % page, (map.as_ptr().addr() + 12_345) % page);
    }
}

#[test]
fn huge_pages_work_or_the_error_says_how_to_reserve_them() {
    let mut rig = Loop::stepped();
    match Region::on_huge_pages(&rig.pd, 3 << 20, HugePage::Mib2, Access::REMOTE) {
        Ok(region) => round_trip(&mut rig, region.local(), region.remote(), b"huge"),
        none => assert_refused(none, "hugepages-2048kB/nr_hugepages"),
    }
}

#[test]
fn impossible_sizes_are_refused() {
    let rig = Loop::stepped();
    assert_refused(Region::new(&rig.pd, 0, Access::empty()), "cannot register 0 bytes");
    assert_refused(Region::new(&rig.pd, usize::MAX, Access::empty()), "cannot register");
    assert_refused(Region::new(&rig.pd, 1 << 60, Access::empty()), "cannot allocate");
    // SAFETY: a device that adopted no domain never reads the pointer.
    assert_refused(unsafe { ExternalRegion::from_verbs(&rig.pd, NonNull::dangling()) }, "adopted");
}
