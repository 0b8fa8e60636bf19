//! Memory that the kernel pins in other ways than a region's ordinary pages.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use anyhow::{Result, ensure};
use mlx5::{Access, ExternalRegion, HugePage, Pd, Region, RegionBuilder};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::{Link, random_bytes};

/// The memory around a registration, which begins and ends in the middle of a page.
const WHOLE: usize = 64 << 10;
const OFFSET: usize = 8192 + 520;
const LEN: usize = 40_000;

fn holds_only(memory: &[u8], written: &[u8]) -> Result<()> {
    let mut expected = vec![0; WHOLE];
    expected[OFFSET..][..LEN].copy_from_slice(written);
    ensure!(memory == expected, "the memory does not hold just what was written");
    Ok(())
}

/// The peer writes to a dma-buf, and the file behind that is read.
pub(crate) fn dma_buf(pd: &Pd, peer: &Pd) -> Result<()> {
    let file = File::from(memfd_create("exported", MemfdFlags::ALLOW_SEALING)?);
    file.set_len(WHOLE as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK)?;
    let region =
        ExternalRegion::from_dma_buf(pd, export(&file)?, OFFSET as u64, LEN, Access::REMOTE)?;
    let written = Link::new(peer, pd)?.fill(region.remote())?;
    let mut memory = vec![0; WHOLE];
    file.read_exact_at(&mut memory, 0)?;
    holds_only(&memory, &written)
}

/// A file is registered at a chosen address, and written through its share on the other card.
pub(crate) fn mapped_file(pd: &Pd, peer: &Pd) -> Result<()> {
    let file = File::from(memfd_create("mapped", MemfdFlags::empty())?);
    file.set_len(WHOLE as u64)?;
    let builder = RegionBuilder::new(peer, Access::REMOTE).address(OFFSET as u64);
    let region = builder.map_file(&file, OFFSET as u64, LEN)?.share(pd, Access::REMOTE)?;
    ensure!(region.remote().address() == OFFSET as u64, "the share has another address");
    let written = Link::new(peer, pd)?.fill(region.remote())?;
    let mut memory = vec![0; WHOLE];
    file.read_exact_at(&mut memory, 0)?;
    holds_only(&memory, &written)
}

/// Makes a dma-buf of a memfd, as `linux/udmabuf.h` describes.
fn export(file: &File) -> Result<OwnedFd> {
    #[repr(C)]
    struct Create {
        memfd: i32,
        flags: u32,
        offset: u64,
        size: u64,
    }

    let request = Create { memfd: file.as_raw_fd(), flags: 0, offset: 0, size: WHOLE as u64 };
    let exporter = File::open("/dev/udmabuf")?;
    // SAFETY: the call only reads the request.
    let fd = unsafe {
        libc::ioctl(exporter.as_raw_fd(), libc::_IOW::<Create>(b'u'.into(), 0x42), &request)
    };
    ensure!(fd >= 0, io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(crate) fn own_memory(pd: &Pd, peer: &Pd) -> Result<()> {
    let mut memory = vec![0; WHOLE];
    let start = NonNull::from(&mut memory[OFFSET..]).cast();
    // SAFETY: the vector outlives the region, and is not used meanwhile.
    let region = unsafe { ExternalRegion::from_raw_parts(pd, start, LEN, Access::REMOTE, ()) }?;
    let written = Link::new(peer, pd)?.fill(region.remote())?;
    drop(region);
    holds_only(&memory, &written)
}

/// The device reads constants, which cannot be pinned for writing, and a region that is first
/// written after it was pinned.
pub(crate) fn read_only(pd: &Pd, peer: &Pd) -> Result<()> {
    static CONSTANT: [u8; LEN] = [0x5a; LEN];
    let start = NonNull::from(&CONSTANT).cast();
    // SAFETY: a static stays mapped, and the device may only read it.
    let constant = unsafe { ExternalRegion::from_raw_parts(pd, start, LEN, Access::empty(), ()) }?;
    let (late, bytes) = (Region::new(pd, LEN, Access::empty())?, random_bytes(LEN));
    late.write(0, &bytes)?;

    let (mut link, copy) = (Link::new(pd, peer)?, Region::new(peer, LEN, Access::REMOTE_WRITE)?);
    for (source, expected) in [(constant.local(), &CONSTANT[..]), (late.local(), &bytes)] {
        link.write(source, copy.remote())?;
        ensure!(copy.to_vec(0, LEN)? == expected, "the device read other bytes");
    }
    Ok(())
}

/// The peer writes across the border of two huge pages.
pub(crate) fn huge_pages(pd: &Pd, peer: &Pd) -> Result<()> {
    fs::write("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "2")?;
    let region = Region::on_huge_pages(pd, 4 << 20, HugePage::Mib2, Access::REMOTE)?;
    let around = (2 << 20) - WHOLE as u64 / 2;
    let target = region.remote().slice(around + OFFSET as u64, LEN as u64)?;
    let written = Link::new(peer, pd)?.fill(target)?;
    holds_only(&region.to_vec(around, WHOLE)?, &written)
}
