//! A function as the PCI device of a virtual machine, over the vfio-user protocol.
#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_PCI_BAR0_REGION_INDEX,
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS,
    VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

use crate::firmware::config::{BAR_SIZE, CONFIG_SIZE, VECTORS};
use crate::function::Function;

/// A socket on which a virtual machine finds a function, as with QEMU's `vfio-user-pci` device.
///
/// The machine's memory must be shared, so that it arrives as file descriptors. The socket's file
/// is removed on drop.
///
/// ```no_run
/// # fn serve(function: &mlx5_sim::Function) -> std::io::Result<()> {
/// mlx5_sim::VfioUserServer::bind("card.sock")?.serve(function)
/// # }
/// ```
pub struct VfioUserServer(vfio_user::Server);

impl VfioUserServer {
    /// Listens at `path`, which must not exist.
    ///
    /// # Errors
    ///
    /// If `path` exists, or no socket can be made there.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        let regions = (0..VFIO_PCI_NUM_REGIONS).map(|index| {
            let size = region_size(index);
            let flags = if size == 0 {
                0
            } else {
                VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
            };
            let argsz = size_of::<vfio_region_info>() as u32;
            let region_info = vfio_region_info { argsz, flags, index, size, ..Default::default() };
            ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None }
        });
        let irqs = (0..VFIO_PCI_NUM_IRQS).map(|index| {
            let count = if index == VFIO_PCI_MSIX_IRQ_INDEX { VECTORS } else { 0 };
            IrqInfo { index, flags: VFIO_IRQ_INFO_EVENTFD, count }
        });
        let resettable = true;
        vfio_user::Server::new(path.as_ref(), resettable, irqs.collect(), regions.collect())
            .map(Self)
            .map_err(io::Error::other)
    }

    /// Waits for one client, and serves `function` until that client hangs up.
    ///
    /// The function then has no mappings or interrupts, but keeps the objects that the client left.
    ///
    /// # Errors
    ///
    /// If the socket fails, or the client breaks the protocol.
    pub fn serve(&self, function: &Function) -> io::Result<()> {
        self.0.run(&mut Client { function, files: Vec::new() }).map_err(io::Error::other)
    }
}

impl fmt::Debug for VfioUserServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VfioUserServer").finish_non_exhaustive()
    }
}

fn region_size(index: u32) -> u64 {
    match index {
        VFIO_PCI_BAR0_REGION_INDEX => BAR_SIZE,
        VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_SIZE,
        _ => 0,
    }
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, what)
}

fn check_access(region: u32, offset: u64, len: usize) -> io::Result<()> {
    match offset.checked_add(len as u64) {
        Some(end) if len > 0 && end <= region_size(region) => Ok(()),
        _ => Err(invalid("an access outside its region")),
    }
}

/// One file of the client's memory, mapped whole. Behind an IOMMU the same file arrives once for
/// every page, and a mapping for each would soon reach the host's limit.
struct SharedFile {
    device_and_inode: (u64, u64),
    writable: bool,
    memory: MmapRaw,
}

struct Client<'a> {
    function: &'a Function,
    /// Only grows, so the function may point into any of them until `drop`.
    files: Vec<SharedFile>,
}

impl Client<'_> {
    /// The host address of `len` bytes at `offset` in `file`.
    fn locate(
        &mut self,
        file: &File,
        offset: u64,
        len: u64,
        writable: bool,
    ) -> io::Result<NonNull<u8>> {
        let metadata = file.metadata()?;
        let device_and_inode = (metadata.dev(), metadata.ino());
        let end = offset.checked_add(len).filter(|&end| end <= metadata.len());
        let end = end.ok_or_else(|| invalid("a mapping beyond the end of its file"))?;
        let known = self.files.iter().position(|known| {
            (known.device_and_inode, known.writable) == (device_and_inode, writable)
                && end <= known.memory.len() as u64
        });
        let index = match known {
            Some(index) => index,
            None => {
                let options = MmapOptions::new();
                let memory =
                    if writable { options.map_raw(file) } else { options.map_raw_read_only(file) }?;
                self.files.push(SharedFile { device_and_inode, writable, memory });
                self.files.len() - 1
            }
        };
        let memory = &self.files[index].memory;
        NonNull::new(memory.as_mut_ptr().wrapping_add(offset as usize))
            .filter(|_| end <= memory.len() as u64)
            .ok_or_else(|| invalid("a file that shrank"))
    }

    fn clear_interrupts(&self, vectors: std::ops::Range<u32>) {
        vectors.for_each(|vector| self.function.clear_interrupt(vector));
    }
}

impl ServerBackend for Client<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        check_access(region, offset, data.len())?;
        match region {
            VFIO_PCI_CONFIG_REGION_INDEX => self.function.config_read(offset, data),
            _ => self.function.bar_read(offset, data),
        }
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        check_access(region, offset, data.len())?;
        match region {
            VFIO_PCI_CONFIG_REGION_INDEX => self.function.config_write(offset, data),
            // SAFETY: all that is mapped is the guest's memory, which no reference here covers.
            _ => unsafe { self.function.bar_write(offset, data) },
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        iova: u64,
        len: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROMs and other devices' BARs come without a file. DMA to them faults.
        let Some(file) = file else { return Ok(()) };
        let writable = flags.contains(DmaMapFlags::WRITE);
        let host = self.locate(&file, offset, len, writable)?;
        // SAFETY: the range lies inside a mapping with these rights, which Rust code never borrows,
        // and which lives until `drop` has taken it from the function.
        unsafe { self.function.map(iova, host, len as usize, writable) };
        Ok(())
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, iova: u64, len: u64) -> io::Result<()> {
        let (iova, len) =
            if flags.contains(DmaUnmapFlags::UNMAP_ALL) { (0, u64::MAX) } else { (iova, len) };
        self.function.unmap(iova, len);
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.function.reset();
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        // The client keeps the MSI-X table, so masking is its own affair.
        if index != VFIO_PCI_MSIX_IRQ_INDEX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        let end = start.checked_add(count).filter(|&end| end <= VECTORS);
        let vectors = start..end.ok_or_else(|| invalid("no such vector"))?;
        // A count of zero means every vector, and a vector without a descriptor is turned off.
        if files.len() < vectors.len() || count == 0 {
            self.clear_interrupts(if count == 0 { 0..VECTORS } else { vectors.clone() });
        }
        for (vector, eventfd) in vectors.zip(files) {
            // The write fails only if the counter is full, and then an interrupt is pending anyway.
            self.function.set_interrupt(vector, move || _ = (&eventfd).write(&1u64.to_ne_bytes()));
        }
        Ok(())
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        self.function.unmap(0, u64::MAX);
        self.clear_interrupts(0..VECTORS);
    }
}
