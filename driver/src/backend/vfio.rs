//! A function that is bound to vfio-pci, through the group and container interface.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::io::Errno;
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, ioctl, opcode};
use vfio_bindings::bindings::vfio::*;
use zerocopy::FromBytes;

use super::ADAPTER_PAGE;
use super::pci::bus::Bus;
use crate::backend::sysfs::{attribute, link_name, numa_node};
use crate::backend::{Signal, Span};
use crate::values::{Error, Result, log};

const MELLANOX: &str = "0x15b3";

/// VFIO's calls, as offsets from `VFIO_BASE`.
#[derive(Debug, Clone, Copy)]
enum Call {
    SetIommu = 2,
    GroupStatus = 3,
    SetContainer = 4,
    DeviceFd = 6,
    RegionInfo = 8,
    SetIrqs = 10,
    Reset = 11,
    IommuInfo = 12,
    MapDma = 13,
    UnmapDma = 14,
}

struct RawCall(Call, *mut c_void);

// SAFETY: only `call` makes one, and its contract is that the argument suits the number. The output
// is the system call's result, which is never read through the pointer.
unsafe impl Ioctl for RawCall {
    type Output = IoctlOutput;
    const IS_MUTATING: bool = true;

    fn opcode(&self) -> Opcode {
        opcode::none(VFIO_TYPE, VFIO_BASE as u8 + self.0 as u8)
    }

    fn as_ptr(&mut self) -> *mut c_void {
        self.1
    }

    unsafe fn output_from_ptr(
        output: IoctlOutput,
        _: *mut c_void,
    ) -> rustix::io::Result<IoctlOutput> {
        Ok(output)
    }
}

/// # Safety
///
/// `argument` must be what `linux/vfio.h` asks for this call.
unsafe fn call<T>(file: &File, call: Call, argument: *mut T) -> rustix::io::Result<c_int> {
    // SAFETY: each caller passes the argument that `linux/vfio.h` gives this call's number.
    unsafe { ioctl(file, RawCall(call, argument.cast())) }
}

const fn argsz<T>() -> u32 {
    size_of::<T>() as u32
}

/// The fields are in the order in which they must be closed.
#[derive(Debug)]
pub(crate) struct Vfio {
    bar: MmapRaw,
    bar_offset: u64,
    config_offset: u64,
    address_space: Vec<Range<u64>>,
    numa_node: Option<u32>,
    device: File,
    _group: File,
    container: File,
}

impl Vfio {
    /// Takes the function at a PCI address, with or without its domain.
    pub(crate) fn open(address: &str) -> Result<Self> {
        let domain = if address.matches(':').count() == 1 { "0000:" } else { "" };
        let address = format!("{domain}{}", address.to_lowercase());
        let refuse = |advice: String| Error::NotAssignable { address: address.clone(), advice };
        let devices = Path::new("/sys/bus/pci/devices");
        let number = group_of(devices, &address).map_err(refuse)?;

        let container = open("/dev/vfio/vfio".into())?;
        let group = open(format!("/dev/vfio/{number}")).map_err(|error| match &error {
            Error::Io { cause, .. } if cause.kind() == io::ErrorKind::ResourceBusy => refuse(
                format!("its IOMMU group, {number}, is already open, here or in another process"),
            ),
            _ => error,
        })?;
        let mut status = vfio_group_status { argsz: argsz::<vfio_group_status>(), flags: 0 };
        // SAFETY: the call fills in the status.
        unsafe { call(&group, Call::GroupStatus, &mut status) }
            .map_err(Error::io("query a VFIO group"))?;
        if status.flags & VFIO_GROUP_FLAGS_VIABLE == 0 {
            return Err(refuse(format!(
                "other drivers hold functions of its IOMMU group; bind all of \
                 /sys/kernel/iommu_groups/{number}/devices to vfio-pci"
            )));
        }

        let kind = ptr::without_provenance_mut::<c_void>(VFIO_TYPE1v2_IOMMU as usize);
        // SAFETY: the first call reads a descriptor, and the second takes a number.
        let attached = unsafe {
            call(&group, Call::SetContainer, &mut container.as_raw_fd())
                .and_then(|_| call(&container, Call::SetIommu, kind))
        };
        attached.map_err(|cause| match cause {
            Errno::PERM => refuse("the machine does not remap interrupts; turn that on".into()),
            _ => refuse(format!("no type 1 IOMMU ({cause}); run `modprobe vfio_iommu_type1`")),
        })?;

        let name = CString::new(address.as_str()).expect("sysfs has a file of this name");
        // SAFETY: the call reads a string, and returns a new descriptor.
        let device = unsafe {
            call(&group, Call::DeviceFd, name.as_ptr().cast_mut()).map(|fd| File::from_raw_fd(fd))
        };
        let device = device.map_err(Error::io(format!("open {address}")))?;

        let region = region(&device, VFIO_PCI_BAR0_REGION_INDEX)?;
        let bar =
            MmapOptions::new().offset(region.offset).len(region.size as usize).map_raw(&device);
        let bar = bar.and_then(|bar| bar.advise(Advice::DontFork).map(|()| bar));
        Ok(Self {
            bar: bar.map_err(Error::io("map BAR0"))?,
            bar_offset: region.offset,
            config_offset: self::region(&device, VFIO_PCI_CONFIG_REGION_INDEX)?.offset,
            address_space: address_space(&container)?,
            numa_node: numa_node(&devices.join(&address)),
            device,
            _group: group,
            container,
        })
    }
}

/// The IOMMU group of a function that is ours to take; or else what stands in the way.
fn group_of(devices: &Path, address: &str) -> Result<String, String> {
    let function = devices.join(address);
    let vendor = attribute(&function.join("vendor")).filter(|_| !address.contains('/'));
    match vendor.as_deref() {
        None => return Err("there is no such PCI function; `lspci -D -d 15b3:` lists them".into()),
        Some(MELLANOX) => {}
        Some(vendor) => return Err(format!("it is not a ConnectX function (vendor {vendor})")),
    }
    let group = link_name(&function.join("iommu_group")).ok_or(
        "it is behind no IOMMU; turn that on in the firmware setup and, on Intel, boot with \
         intel_iommu=on",
    )?;
    let bind = format!("`driverctl set-override {address} vfio-pci`");
    match link_name(&function.join("driver")).as_deref() {
        Some("vfio-pci" | "mlx5_vfio_pci") => Ok(group),
        Some(driver) => Err(format!("the driver {driver} holds it; to take it away, run {bind}")),
        None => Err(format!("it is not bound to vfio-pci; run {bind}")),
    }
}

fn open(path: String) -> Result<File> {
    File::options().read(true).write(true).open(&path).map_err(|cause| match cause.kind() {
        io::ErrorKind::PermissionDenied => Error::PermissionDenied { path },
        _ => Error::io(format!("open {path}"))(cause),
    })
}

fn region(device: &File, index: u32) -> Result<vfio_region_info> {
    let mut info =
        vfio_region_info { argsz: argsz::<vfio_region_info>(), index, ..Default::default() };
    // SAFETY: the call fills in no more than `argsz` bytes.
    unsafe { call(device, Call::RegionInfo, &mut info) }
        .map_err(Error::io("query a VFIO region"))?;
    Ok(info)
}

/// The addresses that the IOMMU can map, from the capabilities that follow its description.
fn address_space(container: &File) -> Result<Vec<Range<u64>>> {
    #[repr(C)]
    struct Answer(vfio_iommu_type1_info, [u8; 4096]);

    let info = vfio_iommu_type1_info { argsz: argsz::<Answer>(), ..Default::default() };
    let mut answer = Answer(info, [0; 4096]);
    // SAFETY: the call fills in no more than `argsz` bytes.
    unsafe { call(container, Call::IommuInfo, &mut answer) }
        .map_err(Error::io("query the IOMMU"))?;
    iova_ranges(answer.0.cap_offset, &answer.1).ok_or_else(|| {
        Error::io("learn the IOMMU's address ranges (it needs Linux 5.4 or later)")(Errno::NOSYS)
    })
}

fn iova_ranges(mut offset: u32, capabilities: &[u8]) -> Option<Vec<Range<u64>>> {
    /// A `vfio_iommu_type1_info_cap_iova_range`, whose header all capabilities share.
    #[derive(FromBytes)]
    #[repr(C)]
    struct Capability {
        id: u16,
        _version: u16,
        next: u32,
        count: u32,
        _reserved: u32,
    }

    loop {
        let at = offset.checked_sub(argsz::<vfio_iommu_type1_info>())? as usize;
        let (capability, rest) = Capability::read_from_prefix(capabilities.get(at..)?).ok()?;
        if u32::from(capability.id) == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
            let ranges = rest.chunks(size_of::<vfio_iova_range>()).take(capability.count as usize);
            let ends = ranges.map(|range| <[u64; 2]>::read_from_bytes(range).ok());
            return ends
                .map(|ends| ends.map(|[first, last]| first..last.saturating_add(1)))
                .collect();
        }
        offset = capability.next;
    }
}

/// Registers go through the descriptor, where a function that is gone gives an error, not SIGBUS.
impl Bus for Vfio {
    fn read_dwords(&self, offset: usize, into: &mut [u8]) {
        if self.device.read_exact_at(into, self.bar_offset + offset as u64).is_err() {
            into.fill(u8::MAX);
        }
    }

    fn write_dwords(&self, offset: usize, bytes: &[u8]) {
        // As on the bus, a write to a function that is gone is lost.
        let _ = self.device.write_all_at(bytes, self.bar_offset + offset as u64);
    }

    fn read_config(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let read = self.device.read_exact_at(bytes, self.config_offset + offset);
        read.map_err(Error::io("read configuration space"))
    }

    fn write_config(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let written = self.device.write_all_at(bytes, self.config_offset + offset);
        written.map_err(Error::io("write configuration space"))
    }

    fn uar_page(&self, index: u32) -> Option<NonNull<u8>> {
        let offset = index as usize * ADAPTER_PAGE;
        NonNull::new(self.bar.as_mut_ptr().wrapping_add(offset)).filter(|_| offset < self.bar.len())
    }

    /// vfio-pci maps BARs uncached.
    fn combines_writes(&self) -> bool {
        false
    }

    fn reset(&self) -> Result<()> {
        // SAFETY: the call has no argument.
        let reset = unsafe { call(&self.device, Call::Reset, ptr::null_mut::<c_void>()) };
        reset.map(drop).map_err(Error::io("reset the function"))
    }

    fn set_interrupt(&self, signal: &Arc<Signal>) -> Result<()> {
        #[repr(C)]
        struct OneVector(vfio_irq_set, c_int);

        let set = vfio_irq_set {
            argsz: argsz::<OneVector>(),
            flags: VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
            index: VFIO_PCI_MSIX_IRQ_INDEX,
            count: 1,
            ..Default::default()
        };
        let mut vector = OneVector(set, signal.as_fd().as_raw_fd());
        // SAFETY: one descriptor follows the header; the kernel takes its own hold of it.
        unsafe { call(&self.device, Call::SetIrqs, &mut vector) }
            .map(drop)
            .map_err(Error::io("enable MSI-X"))
    }

    fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    fn address_space(&self) -> Vec<Range<u64>> {
        self.address_space.clone()
    }

    /// Pages are pinned for writing wherever they can be, as rdma-core does. Before Linux 6.2, a
    /// page that was never written is otherwise pinned as the shared zero page, and our first store
    /// leaves the function with that.
    unsafe fn map(&self, iova: u64, memory: &Span, writable: bool) -> Result<()> {
        let (start, len) = memory.pages()?;
        let map = |flags| {
            let (argsz, size) = (argsz::<vfio_iommu_type1_dma_map>(), len as u64);
            let vaddr = start.as_ptr().expose_provenance() as u64;
            let mut map = vfio_iommu_type1_dma_map { argsz, flags, vaddr, iova, size };
            // SAFETY: the call reads the request, and the span keeps the pages until `unmap`.
            unsafe { call(&self.container, Call::MapDma, &mut map) }.map(drop)
        };
        let mapped = match map(VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE) {
            Err(Errno::FAULT) if !writable => {
                log!(info, "{memory:?} cannot be pinned for writing, so they are mapped read-only");
                map(VFIO_DMA_MAP_FLAG_READ)
            }
            outcome => outcome,
        };
        mapped.map_err(|cause| match cause {
            Errno::NOSPC => {
                Error::io("add a mapping (raise vfio_iommu_type1.dma_entry_limit)")(cause)
            }
            Errno::FAULT => Error::io(
                "pin the memory (VFIO takes ordinary pages and devices' BARs, but no dma-buf \
                     in system memory)",
            )(cause),
            _ => Error::pinning(len, cause.into()),
        })
    }

    fn unmap(&self, iova: u64, len: usize) -> Result<()> {
        let (argsz, size) = (argsz::<vfio_iommu_type1_dma_unmap>(), len as u64);
        let mut unmap = vfio_iommu_type1_dma_unmap { argsz, iova, size, ..Default::default() };
        // SAFETY: the call reads the request and writes its size.
        unsafe { call(&self.container, Call::UnmapDma, &mut unmap) }
            .map(drop)
            .map_err(Error::io("unmap memory"))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn each_obstacle_to_taking_a_function_is_named() {
        let root = tempfile::tempdir().unwrap();
        let function = root.path().join("0000:3b:00.0");
        let obstacle = || group_of(root.path(), "0000:3b:00.0").unwrap_err();
        assert!(obstacle().contains("no such PCI function"));
        fs::create_dir(&function).unwrap();
        fs::write(function.join("vendor"), "0x8086\n").unwrap();
        assert!(obstacle().contains("not a ConnectX"));
        fs::write(function.join("vendor"), "0x15b3\n").unwrap();
        assert!(obstacle().contains("no IOMMU"));
        symlink("../iommu_groups/42", function.join("iommu_group")).unwrap();
        assert!(obstacle().contains("not bound to vfio-pci"));
        symlink("../drivers/mlx5_core", function.join("driver")).unwrap();
        assert!(obstacle().contains("the driver mlx5_core holds it"));

        fs::remove_file(function.join("driver")).unwrap();
        symlink("../drivers/vfio-pci", function.join("driver")).unwrap();
        assert_eq!(group_of(root.path(), "0000:3b:00.0").unwrap(), "42");
    }
}
