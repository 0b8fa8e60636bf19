//! Send WQEs at their place in a ring.

use super::{BLOCK_BYTES, Error, SendWqe, Transport, Wrapped};

/// The offset of entry `index`, counted freely, in a ring of `entry`-byte entries.
pub(super) fn slot(ring: &[u8], entry: usize, index: u16) -> Result<usize, Error> {
    let entries = ring.len() / entry;
    if !ring.len().is_multiple_of(entry) || !entries.is_power_of_two() || entries > 1 << u16::BITS {
        return Err(Error::BadRingSize(ring.len()));
    }
    Ok(usize::from(index) % entries * entry)
}

/// The memory of a send queue.
///
/// ```
/// use mlx5_prm::wqe::{BLOCK_BYTES, SendRing, Transport};
/// use mlx5_prm::{WqeCtrlSeg, WqeOpcode, u6};
///
/// let mut memory = [0; 4 * BLOCK_BYTES];
/// for block in memory.chunks_mut(BLOCK_BYTES) {
///     let nop = WqeCtrlSeg::new().with_opcode(WqeOpcode::NOP).with_ds(u6::new(1));
///     block[..WqeCtrlSeg::BYTES].copy_from_slice(&nop.to_array());
/// }
///
/// // Indices wrap at 16 bits, and a WQE may cross the end of the memory.
/// let ring = SendRing::new(&memory, Transport::Rc)?;
/// let wqes = ring.walk(0xffff, 2).collect::<Result<Vec<_>, _>>()?;
/// assert!(wqes.iter().map(|(index, _)| *index).eq([0xffff, 0, 1]));
/// # Ok::<(), mlx5_prm::wqe::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct SendRing<'a> {
    bytes: &'a [u8],
    transport: Transport,
}

impl<'a> SendRing<'a> {
    /// `bytes` must hold a power of two of 64-byte blocks.
    ///
    /// # Errors
    ///
    /// [`Error::BadRingSize`] if they do not, or hold more than 65,536.
    pub fn new(bytes: &'a [u8], transport: Transport) -> Result<Self, Error> {
        slot(bytes, BLOCK_BYTES, 0).map(|_| Self { bytes, transport })
    }

    /// The WQE that starts at a free-running block index.
    ///
    /// # Errors
    ///
    /// As for [`SendWqe::parse`].
    pub fn get(&self, index: u16) -> Result<SendWqe<'a>, Error> {
        let (before, after) = self.bytes.split_at(slot(self.bytes, BLOCK_BYTES, index)?);
        SendWqe::parse_wrapped(Wrapped::new(after, before), self.transport)
    }

    /// The WQEs from index `start` up to index `end`, each with its own index.
    pub fn walk(&self, start: u16, end: u16) -> Walk<'a> {
        Walk { ring: *self, index: start, end }
    }
}

/// Consecutive WQEs of a ring. It ends after the first error.
#[derive(Clone, Debug)]
pub struct Walk<'a> {
    ring: SendRing<'a>,
    index: u16,
    end: u16,
}

impl<'a> Iterator for Walk<'a> {
    type Item = Result<(u16, SendWqe<'a>), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let (index, left) = (self.index, self.end.wrapping_sub(self.index));
        if left == 0 {
            return None;
        }
        self.index = self.end;
        Some(self.ring.get(index).and_then(|wqe| {
            if wqe.blocks() > left {
                return Err(Error::PastProducer(index));
            }
            self.index = index.wrapping_add(wqe.blocks());
            Ok((index, wqe))
        }))
    }
}
