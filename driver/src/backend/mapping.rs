//! Pages from the system.

use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::values::{Error, Result};

/// Zeroed anonymous pages that a child of `fork` does not inherit.
///
/// Were they inherited, the parent's next write could move it to a copy, and leave the device
/// with the child's page.
#[derive(Debug)]
pub(crate) struct Pages(MmapRaw);

impl Pages {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Self::map(MmapOptions::new().len(len), format_args!("allocate {len} bytes"))
    }

    pub(crate) fn huge(len: usize, log_page_size: u8) -> Result<Self> {
        let page_size = 1usize.checked_shl(log_page_size.into());
        let Some(whole) = page_size.and_then(|size| len.checked_next_multiple_of(size)) else {
            return Err(Error::invalid(format!("{len} bytes do not fit in whole huge pages")));
        };
        Self::map(
            MmapOptions::new().len(whole).huge(Some(log_page_size)),
            format_args!(
                "allocate {len} bytes of huge pages (reserve some in \
                 /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages)",
                (1u64 << log_page_size) / 1024
            ),
        )
    }

    fn map(options: &MmapOptions, operation: std::fmt::Arguments<'_>) -> Result<Self> {
        let map = options.map_anon().and_then(|map| map.advise(Advice::DontFork).map(|()| map));
        map.map(|map| Self(map.into())).map_err(|cause| Error::io(operation.to_string())(cause))
    }

    pub(crate) fn as_ptr(&self) -> NonNull<u8> {
        NonNull::new(self.0.as_mut_ptr()).expect("a mapping is never at address 0")
    }
}
