//! Reads completion queue entries in place.
//!
//! As in [`wqe`](crate::wqe), an entry is checked once and nothing panics.
//!
//! ```
//! use mlx5_prm::cqe::Cqe;
//! use mlx5_prm::{CqeOpcode, CqeSyndrome, ErrCqe};
//!
//! let entry = ErrCqe::new().with_opcode(CqeOpcode::REQ_ERR).with_syndrome(CqeSyndrome::WR_FLUSH_ERR);
//! assert_eq!(Cqe::parse(&entry.to_array()), Ok(Cqe::Failure(&entry)));
//! ```

use core::fmt::{self, Display, Formatter};

use zerocopy::{FromBytes, transmute_ref};

use crate::{CompressedCqe, Cqe64, Cqe128, CqeFormat, CqeOpcode, CqeSize, ErrCqe, MiniCqe8};

/// Why bytes are not a CQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An entry is neither 64 nor 128 bytes long.
    #[error("a CQE is 64 or 128 bytes long, not {0}")]
    BadLength(usize),
    /// The opcode is none of a work queue's.
    #[error("CQE opcode {0} is not supported")]
    UnsupportedOpcode(CqeOpcode),
    /// The entry claims to hold more data than it has room for.
    #[error("{length} scattered bytes do not fit in the entry's {room}")]
    ScatterOverrun {
        /// The length in the entry.
        length: usize,
        /// The bytes that its format and size leave for data.
        room: usize,
    },
    /// A compressed block claims more completions than it has room for.
    #[error("a compressed block cannot hold {0} completions")]
    BlockOverrun(usize),
    /// A ring does not hold a power of two of entries of a known size.
    #[error("a ring of such entries cannot be {0} bytes long")]
    BadRingSize(usize),
}

/// A well-formed CQE, borrowed from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cqe<'a> {
    /// The device has never written the entry.
    Invalid,
    /// A WQE finished.
    Success {
        /// The completion. Its first 32 bytes are data if its format is `SCATTER_32`.
        cqe: &'a Cqe64,
        /// The message or reply, if it came in the entry and not in the WQE's buffers.
        scattered: Option<&'a [u8]>,
    },
    /// A WQE failed or was flushed.
    Failure(&'a ErrCqe),
    /// Several WQEs finished.
    Compressed(Block<'a>),
}

impl<'a> Cqe<'a> {
    /// Parses one entry of 64 or 128 bytes. Compressed blocks are read in the enhanced layout.
    ///
    /// # Errors
    ///
    /// [`Error::BadLength`] for another length, [`Error::UnsupportedOpcode`] if it is no completion
    /// of a work queue, and [`Error::ScatterOverrun`] or [`Error::BlockOverrun`] if it claims to
    /// hold more than it can.
    pub fn parse(entry: &'a [u8]) -> Result<Self, Error> {
        let (before, cqe) = halves(entry)?;
        // The format comes first, because a block keeps its count where the opcode would be.
        if cqe.format() == CqeFormat::COMPRESSED {
            return Block::parse(transmute_ref!(cqe)).map(Self::Compressed);
        }
        match cqe.opcode() {
            CqeOpcode::INVALID => Ok(Self::Invalid),
            CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR => Ok(Self::Failure(transmute_ref!(cqe))),
            CqeOpcode::REQ
            | CqeOpcode::RESP_WR_IMM
            | CqeOpcode::RESP_SEND
            | CqeOpcode::RESP_SEND_IMM
            | CqeOpcode::RESP_SEND_INV => {
                Ok(Self::Success { cqe, scattered: scattered(before, cqe)? })
            }
            other => Err(Error::UnsupportedOpcode(other)),
        }
    }
}

/// What precedes the CQE in its entry, and the CQE.
fn halves(entry: &[u8]) -> Result<(&[u8], &Cqe64), Error> {
    Cqe64::ref_from_suffix(entry)
        .ok()
        .filter(|_| matches!(entry.len(), Cqe64::BYTES | Cqe128::BYTES))
        .ok_or(Error::BadLength(entry.len()))
}

fn scattered<'a>(before: &'a [u8], cqe: &'a Cqe64) -> Result<Option<&'a [u8]>, Error> {
    let room = match cqe.format() {
        CqeFormat::SCATTER_32 => cqe.scatter_32_ref(),
        CqeFormat::SCATTER_64 => before,
        _ => return Ok(None),
    };
    // On a striding queue the upper half of the count is not part of the length.
    let length = cqe.striding().length().get().into();
    room.get(..length).map(Some).ok_or(Error::ScatterOverrun { length, room: room.len() })
}

/// One to seven completions that share an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block<'a>(&'a [MiniCqe8]);

impl<'a> Block<'a> {
    fn parse(block: &'a CompressedCqe) -> Result<Self, Error> {
        let all: &[MiniCqe8; Cqe64::BYTES / MiniCqe8::BYTES] = transmute_ref!(block);
        let count = usize::from(block.last_mini().value()) + 1;
        all[..CompressedCqe::MINIS.count()].get(..count).map(Self).ok_or(Error::BlockOverrun(count))
    }

    /// The completions. The block advances its ring's index by their number.
    pub fn minis(&self) -> &'a [MiniCqe8] {
        self.0
    }

    /// The completions in full, given the one before them, whether ordinary or itself expanded.
    pub fn expand(&self, previous: &Cqe64) -> impl Iterator<Item = Cqe64> + use<'a> {
        self.0.iter().scan(previous.with_format(CqeFormat::PLAIN), |cqe, mini| {
            if cqe.opcode() == CqeOpcode::REQ {
                cqe.set_wqe_counter(mini.wqe_counter());
                cqe.set_wqe_opcode(mini.wqe_opcode());
            } else {
                cqe.set_wqe_counter(cqe.wqe_counter().wrapping_add(1));
            }
            cqe.set_byte_cnt(mini.byte_cnt());
            Some(*cqe)
        })
    }
}

/// The memory of a completion queue.
///
/// ```
/// use mlx5_prm::cqe::{CompletionRing, Cqe};
/// use mlx5_prm::{Cqe64, CqeOpcode, CqeSize};
///
/// let written = Cqe64::new().with_opcode(CqeOpcode::REQ);
/// let unused = Cqe64::new().with_opcode(CqeOpcode::INVALID);
/// let memory = [written.to_array(), unused.to_array()].concat();
///
/// let ring = CompletionRing::new(&memory, CqeSize::BYTES_64)?;
/// assert_eq!(ring.get(0)?, Some(Cqe::Success { cqe: &written, scattered: None }));
/// assert_eq!(ring.get(1)?, None);
/// // On the second lap, the first entry has the wrong owner bit.
/// assert_eq!(ring.get(2)?, None);
/// # Ok::<(), mlx5_prm::cqe::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct CompletionRing<'a> {
    bytes: &'a [u8],
    entry_bytes: usize,
    compression: bool,
}

impl<'a> CompletionRing<'a> {
    /// `bytes` must hold a power of two of entries.
    ///
    /// # Errors
    ///
    /// [`Error::BadRingSize`] if they do not, or `size` is unknown.
    pub fn new(bytes: &'a [u8], size: CqeSize) -> Result<Self, Error> {
        let entry_bytes = match size {
            CqeSize::BYTES_64 => Cqe64::BYTES,
            CqeSize::BYTES_128 | CqeSize::BYTES_128_PADDED => Cqe128::BYTES,
            _ => return Err(Error::BadRingSize(bytes.len())),
        };
        if !bytes.len().is_power_of_two() || bytes.len() < entry_bytes {
            return Err(Error::BadRingSize(bytes.len()));
        }
        Ok(Self { bytes, entry_bytes, compression: false })
    }

    /// Says that the queue uses enhanced compression, which marks new entries differently.
    #[must_use]
    pub fn with_compression(self) -> Self {
        Self { compression: true, ..self }
    }

    /// The entry at a free-running consumer index, or `None` if it is left from an earlier lap.
    ///
    /// # Errors
    ///
    /// As for [`Cqe::parse`].
    pub fn get(&self, index: u32) -> Result<Option<Cqe<'a>>, Error> {
        let entries = self.bytes.len() / self.entry_bytes;
        let (lap, slot) = (index as usize / entries, index as usize % entries);
        let entry = &self.bytes[slot * self.entry_bytes..][..self.entry_bytes];
        let (_, cqe) = halves(entry)?;
        let is_new = match self.compression {
            true => cqe.validity_iteration_count() == lap as u8,
            false => cqe.owner() == (lap % 2 == 1),
        };
        if !is_new {
            return Ok(None);
        }
        Cqe::parse(entry).map(|cqe| Some(cqe).filter(|cqe| *cqe != Cqe::Invalid))
    }
}

impl Display for Cqe<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid => CqeOpcode::INVALID.fmt(f),
            Self::Success { cqe, scattered } => {
                write!(
                    f,
                    "{} qpn {:#x} counter {:#x}",
                    cqe.opcode(),
                    cqe.qpn(),
                    cqe.wqe_counter()
                )?;
                match cqe.opcode() {
                    CqeOpcode::REQ => write!(f, " {}", cqe.wqe_opcode())?,
                    CqeOpcode::RESP_SEND => {}
                    CqeOpcode::RESP_SEND_INV => {
                        write!(f, " invalidated {:#x}", cqe.imm_inval_pkey())?
                    }
                    _ => write!(f, " immediate {:#x}", cqe.imm_inval_pkey())?,
                }
                write!(
                    f,
                    ", {}{}",
                    cqe.byte_cnt(),
                    if scattered.is_some() { " in the entry" } else { "" }
                )
            }
            Self::Failure(cqe) => {
                write!(
                    f,
                    "{} qpn {:#x} counter {:#x}",
                    cqe.opcode(),
                    cqe.qpn(),
                    cqe.wqe_counter()
                )?;
                if cqe.opcode() == CqeOpcode::REQ_ERR {
                    write!(f, " {}", cqe.wqe_opcode())?;
                }
                write!(
                    f,
                    ", {} vendor {:#x} hardware {:#x}",
                    cqe.syndrome(),
                    cqe.vendor_err_synd(),
                    cqe.hw_err_synd()
                )
            }
            Self::Compressed(block) => {
                f.write_str("COMPRESSED")?;
                block.minis().iter().try_for_each(|mini| write!(f, ", {}", mini.byte_cnt()))
            }
        }
    }
}
