//! Memory of this process, and what keeps it mapped.

#![allow(unsafe_code)]

use std::any::Any;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::{fmt, mem, process};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::io::Errno;

use crate::values::{Error, Result};

/// Bytes that stay mapped for as long as any clone of this lives. There is at least one.
///
/// It gives out only their address, so whoever goes through that answers for races.
#[derive(Clone)]
pub(crate) struct Span {
    start: NonNull<u8>,
    len: usize,
    owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the owner may go to any thread, and no method reads or writes through `start`.
unsafe impl Send for Span {}
// SAFETY: no method reads or writes through `start`.
unsafe impl Sync for Span {}

/// Anonymous pages that a child of `fork` does not inherit.
///
/// Were they inherited, the parent's next write could move it to a copy, and leave the device
/// with the child's page.
struct Pages {
    /// `None` only while dropping.
    map: Option<MmapRaw>,
    process: u32,
}

impl Drop for Pages {
    fn drop(&mut self) {
        // A child may have something else at these addresses.
        if self.process != process::id() {
            mem::forget(self.map.take());
        }
    }
}

/// A shared mapping of a descriptor.
struct FileView(MmapRaw);

/// Stands for the owner of memory that its program may unmap at any time.
struct Nobody;

impl Span {
    /// New zeroed memory, which starts a page.
    pub(crate) fn new(len: usize) -> Result<Self> {
        Self::anonymous(MmapOptions::new().len(len), len, format_args!("allocate {len} bytes"))
    }

    /// As [`Span::new`], from the system's reserve of pages of `1 << log_page_size` bytes.
    pub(crate) fn huge(len: usize, log_page_size: u8) -> Result<Self> {
        check_len(len)?;
        let page_size = 1usize.checked_shl(log_page_size.into());
        let Some(whole) = page_size.and_then(|size| len.checked_next_multiple_of(size)) else {
            return Err(Error::invalid(format!("{len} bytes do not fit in whole huge pages")));
        };
        Self::anonymous(
            MmapOptions::new().len(whole).huge(Some(log_page_size)),
            len,
            format_args!(
                "allocate {len} bytes of huge pages (reserve some in \
                 /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages)",
                (1u64 << log_page_size) / 1024
            ),
        )
    }

    fn anonymous(options: &MmapOptions, len: usize, operation: fmt::Arguments<'_>) -> Result<Self> {
        check_len(len)?;
        let map = options.map_anon().and_then(|map| map.advise(Advice::DontFork).map(|()| map));
        let map = MmapRaw::from(map.map_err(|cause| Error::io(operation.to_string())(cause))?);
        let start = start_of(&map);
        Ok(Self { start, len, owner: Arc::new(Pages { map: Some(map), process: process::id() }) })
    }

    /// Maps part of a dma-buf, or of any other file.
    pub(crate) fn of_file(
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        writable: bool,
    ) -> Result<Self> {
        check_len(len)?;
        let size = rustix::fs::fstat(fd)
            .map_err(Error::io("size a file or dma-buf"))?
            .st_size
            .unsigned_abs();
        if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} do not lie within a file or dma-buf of {size} bytes"
            )));
        }
        let mut options = MmapOptions::new();
        options.offset(offset).len(len);
        let fd = fd.as_raw_fd();
        let view = if writable { options.map_raw(fd) } else { options.map_raw_read_only(fd) };
        let view = FileView(view.map_err(Error::io(
            "map a file or dma-buf (a dma-buf that the CPU cannot map needs a kernel device)",
        ))?);
        Ok(Self { start: start_of(&view.0), len, owner: Arc::new(view) })
    }

    /// Memory of the program's, at any alignment.
    ///
    /// # Safety
    ///
    /// The bytes must stay mapped until `owner` is dropped, and writable if the span is to be
    /// registered for the device to write.
    pub(crate) unsafe fn borrowed(
        start: NonNull<u8>,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        check_len(len).map(|()| Self { start, len, owner: Arc::new(owner) })
    }

    /// Memory that nothing keeps mapped, for a back end to pin.
    ///
    /// # Safety
    ///
    /// The CPU must never go through the span, which may only be registered.
    pub(crate) unsafe fn unowned(start: NonNull<u8>, len: usize) -> Result<Self> {
        if start.addr().checked_add(len).is_none_or(|end| isize::try_from(end.get()).is_err()) {
            return Err(Error::io(format!("register {len} bytes at {start:p}"))(Errno::FAULT));
        }
        check_len(len).map(|()| Self { start, len, owner: Arc::new(Nobody) })
    }

    /// Some of the bytes, which keep all of them mapped.
    ///
    /// # Panics
    ///
    /// If there are none, or they are not all in the span.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        assert!((1..=self.len).contains(&len) && offset <= self.len - len, "outside the span");
        // SAFETY: the assertion keeps the offset within the mapped bytes.
        Self { start: unsafe { self.start.add(offset) }, len, owner: self.owner.clone() }
    }

    /// Clears memory from [`Span::new`] for its next user.
    ///
    /// # Safety
    ///
    /// Neither the device nor another thread may be using the bytes.
    pub(crate) unsafe fn clear(&self) {
        // SAFETY: `owner` keeps the bytes mapped, and the caller has them to itself.
        unsafe { self.start.write_bytes(0, self.len) };
    }

    /// The host's pages that the bytes lie in: the first one, and the length of them all.
    pub(super) fn pages(&self) -> Result<(NonNull<u8>, usize)> {
        let size = rustix::param::page_size();
        let lead = self.start.addr().get() % size;
        let first = NonNull::new(self.start.as_ptr().wrapping_sub(lead))
            .ok_or_else(|| Error::invalid("cannot register the page at address 0"))?;
        Ok((first, (lead + self.len).next_multiple_of(size)))
    }

    /// Whether pages can be taken away, by shortening their file or unmapping them. To touch one
    /// then raises a signal, so the CPU never does.
    #[cfg(feature = "sim")]
    pub(super) fn may_shrink(&self) -> bool {
        self.owner.is::<FileView>() || self.is_unowned()
    }

    #[cfg(feature = "sim")]
    pub(super) fn is_unowned(&self) -> bool {
        self.owner.is::<Nobody>()
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:p}", self.len, self.start)
    }
}

fn start_of(map: &MmapRaw) -> NonNull<u8> {
    NonNull::new(map.as_mut_ptr()).expect("a mapping is never at address 0")
}

/// Refuses a length that no memory has.
pub(crate) fn check_len(len: usize) -> Result<()> {
    if len == 0 || isize::try_from(len).is_err() {
        return Err(Error::invalid(format!("cannot register {len} bytes of memory")));
    }
    Ok(())
}

/// A mapped UAR page, and the part of it that is ours.
#[derive(Debug)]
pub(crate) struct UarPage {
    pub(crate) id: u32,
    pub(crate) base: NonNull<u8>,
    /// Byte offsets of send doorbell registers.
    pub(crate) registers: Vec<usize>,
    /// If set, nobody else writes those registers either.
    pub(crate) write_combining: bool,
}

// SAFETY: `base` is device memory that any thread may write; this type only carries its address.
unsafe impl Send for UarPage {}
// SAFETY: this type only carries the address, and never goes through it.
unsafe impl Sync for UarPage {}

/// Zeroed pages that are never unmapped. They take no memory until they are written.
pub(crate) fn for_good(len: usize) -> Result<NonNull<u8>> {
    let map = MmapOptions::new().len(len).map_anon().map_err(Error::io("allocate a table"))?;
    Ok(NonNull::from(&mut **Box::leak(Box::new(map))).cast())
}

/// Zeroed pages that are never unmapped, and whether a child of `fork` finds them zeroed again. Only
/// emulators refuse that.
pub(crate) fn wiped_at_fork(len: usize) -> Result<(NonNull<u8>, bool)> {
    use rustix::mm::{Advice, madvise};

    let start = for_good(len)?;
    // SAFETY: the pages are new, and the advice changes nothing in this process.
    Ok((start, unsafe { madvise(start.as_ptr().cast(), len, Advice::LinuxWipeOnFork) }.is_ok()))
}

/// As [`process::id`], but with a system call only once in each process.
pub(crate) fn process_id() -> u32 {
    static KNOWN: LazyLock<Option<&AtomicU32>> = LazyLock::new(|| {
        let (page, is_wiped) = wiped_at_fork(size_of::<AtomicU32>()).ok()?;
        // SAFETY: the page is aligned, zeroed and never unmapped.
        is_wiped.then(|| unsafe { page.cast().as_ref() })
    });
    let Some(known) = *KNOWN else { return process::id() };
    if known.load(Relaxed) == 0 {
        known.store(process::id(), Relaxed);
    }
    known.load(Relaxed)
}
