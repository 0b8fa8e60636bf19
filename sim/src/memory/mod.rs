//! Host memory as the function sees it: through keys, and then the DMA mapping table.

mod device;
pub(crate) mod dma;
mod held;
pub(crate) mod keys;
pub(crate) mod pages;
pub(crate) mod registers;
mod relay;
pub(crate) mod strided;

pub(crate) use device::DeviceMemory;
use dma::{Dma, DmaFault};
use held::Held;
pub(crate) use held::Stream;
use keys::{Access, Buffer, Keys, Span, User};

/// Why an access was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denied {
    /// The key is unknown, stale or free, or not the user's.
    Key,
    /// The key does not cover the bytes, or lacks the right.
    Range,
    /// The key leads to memory that is not mapped.
    Unmapped,
}

impl From<DmaFault> for Denied {
    fn from(_: DmaFault) -> Self {
        Self::Unmapped
    }
}

/// How a write relates to the earlier writes of its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// It lands after them, unless its key has relaxed ordering.
    ByKey,
    Any,
}

pub(crate) struct Memory {
    pub(crate) dma: Dma,
    pub(crate) keys: Keys,
    pub(crate) device: DeviceMemory,
    held: Held,
    /// The result of the last translation.
    spans: Vec<Span>,
}

impl Memory {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            dma: Dma::default(),
            keys: Keys::default(),
            device: DeviceMemory::default(),
            held: Held::new(seed),
            spans: Vec::new(),
        }
    }

    /// Appends a buffer's bytes to `out`.
    pub(crate) fn read(
        &mut self,
        user: User,
        access: Access,
        buffer: Buffer,
        out: &mut Vec<u8>,
    ) -> Result<(), Denied> {
        self.keys.translate(user, access, buffer, &mut self.spans)?;
        for span in &self.spans {
            if span.on_device {
                out.extend_from_slice(self.device.bytes(span.iova, span.len)?);
            } else {
                self.dma.append(span.iova, span.len, out)?;
            }
        }
        Ok(())
    }

    /// Writes `bytes`, which are as long as the buffer, now or when the stream settles.
    pub(crate) fn write(
        &mut self,
        user: User,
        access: Access,
        buffer: Buffer,
        mut bytes: &[u8],
        (stream, order): (Stream, Order),
    ) -> Result<(), Denied> {
        let relaxed = self.keys.translate(user, access, buffer, &mut self.spans)?;
        let hold = relaxed || order == Order::Any;
        if !hold {
            self.settle(stream);
        }
        for span in &self.spans {
            let part;
            (part, bytes) = bytes.split_at(span.len);
            if span.on_device {
                // It crosses no bus that could put it off.
                self.device.bytes(span.iova, span.len)?.copy_from_slice(part);
            } else if hold {
                self.dma.check_write(span.iova, span.len)?;
                self.held.push(stream, span.iova, part);
            } else {
                self.dma.write(span.iova, part)?;
            }
        }
        Ok(())
    }

    /// Whether some writes of the stream have yet to land.
    pub(crate) fn holds(&self, stream: Stream) -> bool {
        self.held.holds(stream)
    }

    /// Lets a random part of the stream's writes land.
    pub(crate) fn trickle(&mut self, stream: Stream) {
        self.held.trickle(&self.dma, stream);
    }

    /// Lets all of the stream's writes land, in random order.
    pub(crate) fn settle(&mut self, stream: Stream) {
        self.held.settle(&self.dma, stream);
    }

    /// Lets every write land, as it must before the key or mapping that it passed changes.
    pub(crate) fn settle_all(&mut self) {
        self.held.settle_all(&self.dma);
    }

    pub(crate) fn reseed(&mut self, seed: u64) {
        self.held.reseed(seed);
    }
}
