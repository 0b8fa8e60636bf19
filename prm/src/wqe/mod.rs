//! Reads work queue entries in place.
//!
//! A WQE is checked once, when it is parsed. Nothing here panics or reads past the WQE's own
//! length, whatever the bytes. The parser judges form only: whether a QP may use an opcode, or a key
//! covers a buffer, is for the device to say.
//!
//! ```
//! use mlx5_prm::wqe::{Operation, SendWqe, Transport};
//! use mlx5_prm::{WqeCtrlSeg, WqeOpcode, WqeRaddrSeg, u6};
//!
//! let control = WqeCtrlSeg::new().with_opcode(WqeOpcode::RDMA_WRITE).with_ds(u6::new(2));
//! let remote = WqeRaddrSeg::new().with_raddr(0x1000).with_rkey(7);
//! let bytes = [control.to_array(), remote.to_array()].concat();
//!
//! let wqe = SendWqe::parse(&bytes, Transport::Rc)?;
//! assert!(matches!(wqe.operation(), Operation::Write { remote, .. } if remote.rkey() == 7));
//! assert_eq!(wqe.payload_len(), 0);
//! # Ok::<(), mlx5_prm::wqe::Error>(())
//! ```

mod data;
mod display;
mod receive;
mod ring;
mod send;
mod wrapped;

pub use data::{Data, DataSegments};
pub use receive::{ReceiveQueue, ReceiveWqe};
pub use ring::{SendRing, Walk};
pub use send::{Address, Atomic, Operation, SendWqe, Translations, Transport};
pub use wrapped::Wrapped;

use crate::{WqeCtrlSeg, WqeOpcode};

/// The unit of a WQE's length, `ds`.
pub const SEGMENT_BYTES: usize = WqeCtrlSeg::BYTES;

/// The unit of a send ring and of its indices.
pub const BLOCK_BYTES: usize = 4 * SEGMENT_BYTES;

/// The `lkey` that ends a receive WQE's list of buffers early.
pub const TERMINATOR_LKEY: u32 = 0x100;

/// Why bytes are not a WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There are fewer bytes than the WQE needs.
    #[error("the WQE needs {needed} bytes, but there are only {available}")]
    Truncated {
        /// The WQE's length.
        needed: usize,
        /// What there is.
        available: usize,
    },
    /// The length in the control segment leaves no room for a segment that the opcode needs.
    #[error("`ds` ends the WQE before its `{0}`")]
    MissingSegment(&'static str),
    /// Inline data runs past the end of the WQE.
    #[error("{length} inline bytes do not fit in the {available} that remain of the WQE")]
    InlineOverrun {
        /// The length that the segment claims.
        length: usize,
        /// What is left of the WQE.
        available: usize,
    },
    /// A read or atomic has inline data where its reply should go.
    #[error("{0} cannot have inline data")]
    UnexpectedInline(WqeOpcode),
    /// The parser does not know this opcode's segments.
    #[error("opcode {0} is not supported")]
    UnsupportedOpcode(WqeOpcode),
    /// A masked atomic is neither 4 nor 8 bytes wide.
    #[error("a masked atomic with opmod {0:#x} is not supported")]
    UnsupportedAtomicSize(u8),
    /// A receive WQE is not a whole number of segments.
    #[error("a receive WQE cannot be {0} bytes long")]
    BadStride(usize),
    /// A ring does not hold a power of two of entries, up to 65,536.
    #[error("a ring cannot be {0} bytes long")]
    BadRingSize(usize),
    /// A WQE runs past the index where a walk should end.
    #[error("the WQE at index {0:#x} runs past the producer index")]
    PastProducer(u16),
}
