//! Memory for rings and doorbell records.
//!
//! Each buffer is a umem of its own, so that its ring lies at offset 0, as old kernels demand. But
//! buffers of one size are cut from chunks, each of which is one mapping of the process and one of
//! the IOMMU: Linux allows only about 65,000 of either.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::object::{Held, Kept};
use super::pool::Pool;
use super::{Dependency, Device, Holding};
use crate::backend::{Attached, Span, check_len};
use crate::values::{Error, Result, lock, log};

/// A chunk has as many buffers as are in use already, within these limits. So a program with few
/// queues maps, and through VFIO pins, little more than it uses.
const MOST_BUFFERS: usize = 256;
const LARGEST_CHUNK: usize = 4 << 20;

/// A device's pools of chunks, by the size of their buffers.
#[derive(Default)]
pub(super) struct Chunks(Mutex<BTreeMap<usize, Pool<Chunk>>>);

#[derive(Debug)]
struct Chunk {
    memory: Span,
    attached: Held<dyn Attached>,
}

impl Chunk {
    fn new(device: &Device, memory: Span) -> Result<Self> {
        let attached = device.backend()?.attach(memory.clone())?;
        Ok(Self { memory, attached: Held::new(device, attached, Kept::new()) })
    }

    /// A new chunk for buffers of `size` bytes, of which `in_use` exist, and how many it holds.
    fn for_buffers(device: &Device, size: usize, in_use: usize) -> Result<(Self, usize)> {
        let of = |count| Ok((Self::new(device, Span::new(count * size)?)?, count));
        let count = in_use.clamp(1, MOST_BUFFERS.min(LARGEST_CHUNK / size));
        match of(count) {
            Err(Error::MemlockLimit { .. }) if count > 1 => {
                log!(info, "the process may not lock {count} more rings, so one is mapped alone");
                of(1)
            }
            outcome => outcome,
        }
    }
}

/// Memory registered as a umem. Clones are handles to the same.
///
/// Dropping the last deregisters the memory and only then frees it for another buffer. If the
/// device refuses, the memory is leaked. So nobody may go through its address without holding a
/// clone, or something that does.
#[derive(Debug, Clone)]
pub(crate) struct DmaBuffer {
    memory: Span,
    umem_id: u32,
    _umem: Arc<Held>,
}

impl DmaBuffer {
    /// Allocates zeroed, page-aligned memory.
    #[allow(unsafe_code)]
    pub(crate) fn new(device: &Device, len: usize, device_writes: bool) -> Result<Self> {
        check_len(len)?;
        // A child of `fork` has none of the chunks.
        device.backend()?;
        let size = len.next_multiple_of(rustix::param::page_size());
        if size > LARGEST_CHUNK / 2 {
            return Self::over(device, Span::new(len)?, device_writes);
        }
        let pool = lock(&device.0.chunks.0).entry(size).or_default().clone();
        let share = pool.take(|| Chunk::for_buffers(device, size, pool.taken()))?;
        let (chunk, offset) = (share.resource.clone(), share.index * size);
        if share.reused {
            // SAFETY: the pool gives a share to one user at a time. The last one's came back only
            // when its umem was destroyed and no handle to its buffer was left.
            unsafe { chunk.memory.part(offset, len).clear() };
        }
        Self::cut(&chunk, offset, len, device_writes, vec![Box::new(share)])
    }

    /// Registers all of `memory`, which must be writable, at any alignment.
    pub(crate) fn over(device: &Device, memory: Span, device_writes: bool) -> Result<Self> {
        let (len, chunk) = (memory.len(), Arc::new(Chunk::new(device, memory)?));
        Self::cut(&chunk, 0, len, device_writes, vec![Box::new(chunk.clone())])
    }

    /// `kept` must keep the chunk.
    fn cut(
        chunk: &Chunk,
        offset: usize,
        len: usize,
        device_writes: bool,
        kept: Kept,
    ) -> Result<Self> {
        let (umem_id, umem) = chunk.attached.resource()?.umem(offset, len, device_writes)?;
        let umem = Held::new(chunk.attached.device(), umem, kept);
        Ok(Self { memory: chunk.memory.part(offset, len), umem_id, _umem: umem.into() })
    }

    /// For [`raw`](crate::raw), whose caller keeps the buffer for its own objects.
    pub(crate) fn umem_id_for_raw(&self) -> u32 {
        self.umem_id
    }
}

impl Deref for DmaBuffer {
    type Target = Span;

    #[inline]
    fn deref(&self) -> &Span {
        &self.memory
    }
}

/// By its umem, whose byte 0 is the buffer's.
impl Dependency for DmaBuffer {
    type Name = u32;

    fn name(&self, _: &Holding) -> u32 {
        self.umem_id
    }
}
