//! Send WQEs.

use super::{BLOCK_BYTES, Data, DataSegments, Error, SEGMENT_BYTES, Wrapped};
use crate::{
    KlmOperation, MaskedAtomicSize, Mkc, MmoEngine, MmoMetadataSeg, WqeAtomicSeg, WqeAv, WqeBaseAv,
    WqeCtrlSeg, WqeDataSeg, WqeEthSeg, WqeMaskedCs32Seg, WqeMaskedCs64Seg, WqeMaskedFa32Seg,
    WqeMaskedFa64Seg, WqeOpcode, WqeRaddrSeg, WqeUmrCtrlSeg, WqeUmrRepeatBlockSeg,
    WqeUmrRepeatEntSeg, WqeXrcSeg,
};

/// The kind of send queue. A WQE does not say, but its segments depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "arbitrary", derive(arbitrary::Arbitrary))]
#[non_exhaustive]
pub enum Transport {
    /// A connected QP, reliable or not, or one that only registers memory.
    Rc,
    /// Unreliable datagrams.
    Ud,
    /// An initiator of the dynamically connected transport.
    Dc,
    /// An initiator of the extended reliable transport.
    Xrc,
    /// An Ethernet send queue.
    Ethernet,
}

/// What a transport puts between the control segment and the operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address<'a> {
    /// A full address vector.
    Long(&'a WqeAv),
    /// An address vector without its global part.
    Short(&'a WqeBaseAv),
    /// The receiver's shared queue.
    Xrc(&'a WqeXrcSeg),
    /// Offloads, and the start of the frame.
    Ethernet {
        /// The segment.
        segment: &'a WqeEthSeg,
        /// The frame's first bytes, which precede the payload.
        headers: Wrapped<'a>,
    },
}

/// What a send WQE asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation<'a> {
    /// Nothing but, perhaps, a fence and a completion.
    Nop,
    /// A message for one of the peer's receive WQEs.
    Send {
        /// Delivered in the peer's completion.
        immediate: Option<u32>,
    },
    /// A send that also invalidates one of the peer's keys.
    SendInvalidate {
        /// That key.
        rkey: u32,
    },
    /// An RDMA write.
    Write {
        /// Where to.
        remote: &'a WqeRaddrSeg,
        /// Consumes a receive WQE at the peer, and is delivered in its completion.
        immediate: Option<u32>,
    },
    /// An RDMA read.
    Read {
        /// Where from.
        remote: &'a WqeRaddrSeg,
    },
    /// An atomic operation, whose reply is the old value.
    Atomic {
        /// The word to change.
        remote: &'a WqeRaddrSeg,
        /// The change.
        atomic: Atomic,
    },
    /// A change to a local memory key: registration, binding or invalidation.
    Umr {
        /// The key.
        mkey: u32,
        /// What changes.
        control: &'a WqeUmrCtrlSeg,
        /// The new values.
        context: &'a Mkc,
        /// The new translations.
        translations: Translations<'a>,
    },
    /// A copy from one local buffer to another, by the card's DMA engine.
    Copy {
        /// Names the memory that the engine keeps its notes in.
        metadata: &'a MmoMetadataSeg,
        /// Where from.
        source: &'a WqeDataSeg,
        /// Where to.
        destination: &'a WqeDataSeg,
    },
}

/// The operands of an atomic operation. Those of a 4-byte operation are widened with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's line describes its fields")]
#[non_exhaustive]
pub enum Atomic {
    /// Stores `swap` if the word equals `compare`.
    CompareSwap { compare: u64, swap: u64 },
    /// Adds `add`.
    FetchAdd { add: u64 },
    /// Stores the `swap_mask` bits of `swap` if the `compare_mask` bits equal those of `compare`.
    MaskedCompareSwap { bytes: usize, compare: u64, compare_mask: u64, swap: u64, swap_mask: u64 },
    /// Adds `add`, with no carry out of the bits set in `boundary`.
    MaskedFetchAdd { bytes: usize, add: u64, boundary: u64 },
}

impl Atomic {
    /// The size of the word: 4 or 8.
    pub fn bytes(&self) -> usize {
        match *self {
            Self::CompareSwap { .. } | Self::FetchAdd { .. } => size_of::<u64>(),
            Self::MaskedCompareSwap { bytes, .. } | Self::MaskedFetchAdd { bytes, .. } => bytes,
        }
    }
}

/// Where a UMR's translation entries are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translations<'a> {
    /// The WQE ends after the key's context.
    None,
    /// In the WQE, with any padding.
    Inline(Wrapped<'a>),
    /// In local memory.
    Pointer(&'a WqeDataSeg),
}

impl<'a> Translations<'a> {
    /// The header of inline translations that make a strided key, and those of its entries that
    /// the WQE holds. Only a key of mode KLM reads its translations this way.
    pub fn strided(
        self,
    ) -> Option<(&'a WqeUmrRepeatBlockSeg, impl Iterator<Item = &'a WqeUmrRepeatEntSeg>)> {
        let Self::Inline(mut rest) = self else { return None };
        let header: &WqeUmrRepeatBlockSeg = rest.take().ok()?;
        let entries = core::iter::from_fn(move || rest.take().ok()).take(header.num_ent().into());
        (header.op() == KlmOperation::REPEAT).then_some((header, entries))
    }
}

/// A well-formed send WQE, borrowed from its bytes.
///
/// ```
/// use mlx5_prm::wqe::{Data, Error, SendWqe, Transport};
/// use mlx5_prm::{Bytes, WqeCtrlSeg, WqeDataSeg, WqeOpcode, u6};
///
/// let control = WqeCtrlSeg::new().with_opcode(WqeOpcode::SEND).with_ds(u6::new(2));
/// let buffer = WqeDataSeg::new().with_byte_count(Bytes::new(64)).with_lkey(5);
/// let bytes = [control.to_array(), buffer.to_array()].concat();
///
/// let wqe = SendWqe::parse(&bytes, Transport::Rc)?;
/// assert!(wqe.data().eq([Data::Pointer(&buffer)]));
/// assert_eq!(
///     SendWqe::parse(&bytes[..16], Transport::Rc),
///     Err(Error::Truncated { needed: 32, available: 16 })
/// );
/// # Ok::<(), mlx5_prm::wqe::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SendWqe<'a> {
    control: &'a WqeCtrlSeg,
    address: Option<Address<'a>>,
    operation: Operation<'a>,
    data: DataSegments<'a>,
}

impl<'a> SendWqe<'a> {
    /// Parses the WQE at the start of `bytes`. For one in a ring, see [`SendRing`](super::SendRing).
    ///
    /// # Errors
    ///
    /// [`Error::Truncated`] if `bytes` end before the WQE does. [`Error::MissingSegment`],
    /// [`Error::InlineOverrun`] or [`Error::UnexpectedInline`] if it contradicts itself.
    /// [`Error::UnsupportedOpcode`] or [`Error::UnsupportedAtomicSize`] if the parser does not know
    /// its form.
    pub fn parse(bytes: &'a [u8], transport: Transport) -> Result<Self, Error> {
        Self::parse_wrapped(Wrapped::new(bytes, &[]), transport)
    }

    /// `bytes` may wrap only between two blocks.
    pub(super) fn parse_wrapped(
        mut bytes: Wrapped<'a>,
        transport: Transport,
    ) -> Result<Self, Error> {
        let available = bytes.len();
        let truncated = |needed| Error::Truncated { needed, available };
        let needed =
            bytes.peek::<WqeCtrlSeg>().map_err(|_| truncated(WqeCtrlSeg::BYTES))?.wqe_bytes();
        let mut rest = bytes.take_bytes(needed).ok_or(truncated(needed))?;

        let control: &WqeCtrlSeg = rest.take()?;
        let (address, operation) = match control.opcode() {
            // These never reach the wire, so they have no address.
            WqeOpcode::NOP => (None, Operation::Nop),
            WqeOpcode::UMR => (None, umr(control, &mut rest)?),
            WqeOpcode::MMO if MmoEngine::from_raw(control.opmod()) == MmoEngine::DMA => {
                let (metadata, source, destination) = (rest.take()?, rest.take()?, rest.take()?);
                (None, Operation::Copy { metadata, source, destination })
            }
            _ => return Self::transfer(control, rest, transport),
        };
        Ok(Self { control, address, operation, data: DataSegments::default() })
    }

    fn transfer(
        control: &'a WqeCtrlSeg,
        mut rest: Wrapped<'a>,
        transport: Transport,
    ) -> Result<Self, Error> {
        let address = address(transport, &mut rest)?;
        let (opcode, immediate) = (control.opcode(), Some(control.imm()));
        let operation = match opcode {
            WqeOpcode::SEND => Operation::Send { immediate: None },
            WqeOpcode::LSO if transport == Transport::Ethernet => {
                Operation::Send { immediate: None }
            }
            WqeOpcode::SEND_IMM => Operation::Send { immediate },
            WqeOpcode::SEND_INVAL => Operation::SendInvalidate { rkey: control.imm() },
            WqeOpcode::RDMA_WRITE => Operation::Write { remote: rest.take()?, immediate: None },
            WqeOpcode::RDMA_WRITE_IMM => Operation::Write { remote: rest.take()?, immediate },
            WqeOpcode::RDMA_READ => Operation::Read { remote: rest.take()? },
            WqeOpcode::ATOMIC_CS
            | WqeOpcode::ATOMIC_FA
            | WqeOpcode::ATOMIC_MASKED_CS
            | WqeOpcode::ATOMIC_MASKED_FA => {
                Operation::Atomic { remote: rest.take()?, atomic: atomic(control, &mut rest)? }
            }
            _ => return Err(Error::UnsupportedOpcode(opcode)),
        };
        let data = DataSegments::parse(rest)?;
        let has_reply = matches!(operation, Operation::Read { .. } | Operation::Atomic { .. });
        if has_reply && data.clone().any(|piece| matches!(piece, Data::Inline(_))) {
            return Err(Error::UnexpectedInline(opcode));
        }
        Ok(Self { control, address, operation, data })
    }

    /// The control segment: index, QP number, fence and completion flags.
    pub fn control(&self) -> &'a WqeCtrlSeg {
        self.control
    }

    /// The destination, on transports that have one in each WQE.
    pub fn address(&self) -> Option<Address<'a>> {
        self.address
    }

    /// What the WQE asks for.
    pub fn operation(&self) -> Operation<'a> {
        self.operation
    }

    /// The local side: what is sent, or where the reply goes.
    pub fn data(&self) -> DataSegments<'a> {
        self.data.clone()
    }

    /// The bytes in all of [`data`](Self::data).
    pub fn payload_len(&self) -> u64 {
        self.data().map(|piece| u64::from(piece.length())).sum()
    }

    /// How far the WQE advances its ring's index.
    pub fn blocks(&self) -> u16 {
        self.control.wqe_blocks()
    }
}

impl WqeCtrlSeg {
    /// The length of the WQE that this segment starts.
    pub const fn wqe_bytes(&self) -> usize {
        self.ds().value() as usize * SEGMENT_BYTES
    }

    /// How far the WQE that this segment starts advances its ring's index.
    pub const fn wqe_blocks(&self) -> u16 {
        self.wqe_bytes().div_ceil(BLOCK_BYTES) as u16
    }
}

fn address<'a>(transport: Transport, rest: &mut Wrapped<'a>) -> Result<Option<Address<'a>>, Error> {
    Ok(Some(match transport {
        Transport::Rc => return Ok(None),
        Transport::Ud | Transport::Dc if rest.peek::<WqeBaseAv>()?.ext() => {
            Address::Long(rest.take()?)
        }
        Transport::Ud | Transport::Dc => Address::Short(rest.take()?),
        Transport::Xrc => Address::Xrc(rest.take()?),
        Transport::Ethernet => {
            let segment: &WqeEthSeg = rest.peek()?;
            let length =
                if segment.insert_vlan() { 0 } else { segment.inline_hdr_sz().get().value() };
            let headers =
                rest.take_inline(WqeEthSeg::INLINE_HDR_START.byte_offset(), length.into())?;
            Address::Ethernet { segment, headers }
        }
    }))
}

fn atomic(control: &WqeCtrlSeg, rest: &mut Wrapped<'_>) -> Result<Atomic, Error> {
    Ok(match (control.opcode(), MaskedAtomicSize::from_raw(control.opmod())) {
        (WqeOpcode::ATOMIC_CS, _) => {
            let segment: &WqeAtomicSeg = rest.take()?;
            Atomic::CompareSwap { compare: segment.compare(), swap: segment.swap_add() }
        }
        (WqeOpcode::ATOMIC_FA, _) => {
            Atomic::FetchAdd { add: rest.take::<WqeAtomicSeg>()?.swap_add() }
        }
        (WqeOpcode::ATOMIC_MASKED_CS, MaskedAtomicSize::BYTES_4) => {
            let segment: &WqeMaskedCs32Seg = rest.take()?;
            Atomic::MaskedCompareSwap {
                bytes: size_of::<u32>(),
                compare: segment.compare().into(),
                compare_mask: segment.compare_mask().into(),
                swap: segment.swap().into(),
                swap_mask: segment.swap_mask().into(),
            }
        }
        (WqeOpcode::ATOMIC_MASKED_CS, MaskedAtomicSize::BYTES_8) => {
            // After a short address vector, this segment straddles two blocks.
            let segment: WqeMaskedCs64Seg = rest.take_copy()?;
            Atomic::MaskedCompareSwap {
                bytes: size_of::<u64>(),
                compare: segment.compare(),
                compare_mask: segment.compare_mask(),
                swap: segment.swap(),
                swap_mask: segment.swap_mask(),
            }
        }
        (WqeOpcode::ATOMIC_MASKED_FA, MaskedAtomicSize::BYTES_4) => {
            let segment: &WqeMaskedFa32Seg = rest.take()?;
            let (add, boundary) = (segment.add().into(), segment.field_boundary().into());
            Atomic::MaskedFetchAdd { bytes: size_of::<u32>(), add, boundary }
        }
        (WqeOpcode::ATOMIC_MASKED_FA, MaskedAtomicSize::BYTES_8) => {
            let segment: &WqeMaskedFa64Seg = rest.take()?;
            let (add, boundary) = (segment.add(), segment.field_boundary());
            Atomic::MaskedFetchAdd { bytes: size_of::<u64>(), add, boundary }
        }
        _ => return Err(Error::UnsupportedAtomicSize(control.opmod())),
    })
}

fn umr<'a>(wqe: &WqeCtrlSeg, rest: &mut Wrapped<'a>) -> Result<Operation<'a>, Error> {
    let (control, context): (&WqeUmrCtrlSeg, &Mkc) = (rest.take()?, rest.take()?);
    let translations = if rest.is_empty() {
        Translations::None
    } else if control.inline() {
        Translations::Inline(*rest)
    } else {
        Translations::Pointer(rest.take()?)
    };
    Ok(Operation::Umr { mkey: wqe.imm(), control, context, translations })
}
