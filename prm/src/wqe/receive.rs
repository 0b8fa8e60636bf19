//! Receive WQEs.

use zerocopy::FromBytes;

use super::{Error, SEGMENT_BYTES, TERMINATOR_LKEY, ring};
use crate::{WqeDataSeg, WqeSrqNextSeg};

/// The kind of receive queue, which decides whether a WQE has a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "arbitrary", derive(arbitrary::Arbitrary))]
pub enum ReceiveQueue {
    /// A QP's own queue: only buffers.
    Own,
    /// A shared queue: a link to the next WQE, then buffers.
    Shared,
}

/// A receive WQE, borrowed from its bytes.
///
/// ```
/// use mlx5_prm::wqe::{ReceiveQueue, ReceiveWqe, TERMINATOR_LKEY};
/// use mlx5_prm::{Bytes, WqeDataSeg};
///
/// let buffer = WqeDataSeg::new().with_byte_count(Bytes::new(4096)).with_lkey(5);
/// let end = WqeDataSeg::new().with_lkey(TERMINATOR_LKEY);
/// let bytes = [buffer.to_array(), end.to_array()].concat();
///
/// let wqe = ReceiveWqe::parse(&bytes, ReceiveQueue::Own)?;
/// assert_eq!((wqe.buffers(), wqe.capacity()), (&[buffer][..], 4096));
/// # Ok::<(), mlx5_prm::wqe::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceiveWqe<'a> {
    header: Option<&'a WqeSrqNextSeg>,
    buffers: &'a [WqeDataSeg],
}

impl<'a> ReceiveWqe<'a> {
    /// Parses `bytes`, which are one whole stride of the queue.
    ///
    /// # Errors
    ///
    /// [`Error::BadStride`] unless they are one or more whole segments.
    pub fn parse(bytes: &'a [u8], queue: ReceiveQueue) -> Result<Self, Error> {
        let bad_stride = Error::BadStride(bytes.len());
        let (header, rest) = match queue {
            ReceiveQueue::Own if bytes.is_empty() => return Err(bad_stride),
            ReceiveQueue::Own => (None, bytes),
            ReceiveQueue::Shared => {
                let (header, rest) =
                    WqeSrqNextSeg::ref_from_prefix(bytes).map_err(|_| bad_stride)?;
                (Some(header), rest)
            }
        };
        let segments = <[WqeDataSeg]>::ref_from_bytes(rest).map_err(|_| bad_stride)?;
        let used = segments.iter().take_while(|segment| segment.lkey() != TERMINATOR_LKEY).count();
        Ok(Self { header, buffers: &segments[..used] })
    }

    /// Parses the WQE at a free-running `index` in a ring of WQEs that are `stride` bytes long.
    ///
    /// # Errors
    ///
    /// [`Error::BadStride`] unless `stride` is a power of two of at least one segment, and
    /// [`Error::BadRingSize`] unless the ring holds a power of two of WQEs, up to 65,536.
    pub fn parse_in_ring(
        ring: &'a [u8],
        stride: usize,
        index: u16,
        queue: ReceiveQueue,
    ) -> Result<Self, Error> {
        if stride < SEGMENT_BYTES || !stride.is_power_of_two() {
            return Err(Error::BadStride(stride));
        }
        Self::parse(&ring[ring::slot(ring, stride, index)?..][..stride], queue)
    }

    /// The index of the following WQE, on a shared queue.
    pub fn next_index(&self) -> Option<u16> {
        self.header.map(WqeSrqNextSeg::next_wqe_index)
    }

    /// The buffers, without the terminator or anything after it.
    pub fn buffers(&self) -> &'a [WqeDataSeg] {
        self.buffers
    }

    /// The bytes in all buffers.
    pub fn capacity(&self) -> u64 {
        self.buffers.iter().map(|buffer| u64::from(buffer.length())).sum()
    }
}
