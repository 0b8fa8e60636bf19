//! Receive queues: a QP's own ring, and receive memory pools of every topology.

use mlx5_prm::wqe::{ReceiveQueue, ReceiveWqe, SEGMENT_BYTES};
use mlx5_prm::{
    DoorbellCounter, QpDoorbellRecord, Qpc, RmpState, Rmpc, WqType, WqeSrqNextSeg, XrcSrqc, u24,
};
use zerocopy::{IntoBytes, transmute};

use super::failure::Failure;
use super::{Ring, TooSmall};
use crate::memory::dma::{Dma, DmaFault, Word};
use crate::memory::keys::{Access, Buffer, User};
use crate::memory::pages::Pages;
use crate::memory::{Memory, Order, Stream};

/// The longest receive WQE that a QP's context can describe.
const MAX_WQE_BYTES: usize = 2048;
/// How many WQEs of a list an out-of-order QP chooses among.
const LOOKAHEAD: usize = 4;

/// Why a receive queue cannot go on.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Broken {
    #[error(transparent)]
    Unmapped(#[from] DmaFault),
    #[error("its doorbell record counts more WQEs than the ring holds, or went back")]
    Overfull,
    #[error("a WQE links to index {0:#x}, which is outside the ring")]
    BadLink(u16),
}

/// The part of a receive WQE that a message has been given.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slot {
    /// The CQE's `wqe_counter`.
    pub(super) counter: u16,
    /// On a striding queue, the first stride and how many are reserved.
    pub(super) first: u32,
    pub(super) strides: u32,
    /// On a striding queue, how many WQEs had been opened.
    serial: u64,
}

/// What came of asking for a slot.
#[derive(Default)]
pub(super) struct Claim {
    /// Strides that were too few for the request, which a filler must give back.
    pub(super) filler: Option<Slot>,
    /// `None` if the queue has run dry.
    pub(super) slot: Option<Slot>,
}

struct Striding {
    stride_bytes: u32,
    strides: u32,
    /// The unclaimed end of the WQE in use.
    tail: Slot,
}

pub(super) struct Receives {
    pages: Pages,
    pub(super) pd: u24,
    size: u32,
    wqe_bytes: usize,
    kind: ReceiveQueue,
    record: Word,
    /// WQEs taken from the ring, to compare with the doorbell record.
    pub(super) taken: u16,
    /// On a list, the index of the next WQE.
    head: Option<u16>,
    /// WQEs taken from a list but not yet given out.
    ahead: Vec<u16>,
    striding: Option<Striding>,
}

impl Receives {
    fn new(
        ring: &Ring,
        pd: u24,
        size: u64,
        wqe_bytes: u64,
        has_header: bool,
    ) -> Result<Self, TooSmall> {
        let sane = (SEGMENT_BYTES..=MAX_WQE_BYTES).contains(&(wqe_bytes as usize))
            && size <= 1 << u16::BITS;
        Ok(Self {
            pages: ring.pages.slice(0, size * wqe_bytes).filter(|_| sane).ok_or(TooSmall)?,
            pd,
            size: size as u32,
            wqe_bytes: wqe_bytes as usize,
            kind: if has_header { ReceiveQueue::Shared } else { ReceiveQueue::Own },
            record: Word::at(ring.record, QpDoorbellRecord::RECEIVE),
            taken: 0,
            head: None,
            ahead: Vec::new(),
            striding: None,
        })
    }

    /// A QP's own queue, which starts its buffer. A signature takes the place of a header.
    pub(super) fn own(context: &Qpc, ring: &Ring) -> Result<Self, TooSmall> {
        let wqe_bytes = context.rq_stride().get().get();
        Self::new(
            ring,
            context.pd(),
            context.log_rq_size().count(),
            wqe_bytes,
            context.wq_signature(),
        )
    }

    fn shared(context: &Rmpc, ring: &Ring) -> Result<Self, TooSmall> {
        let wq = context.wq();
        let linked = matches!(wq.wq_type(), WqType::LINKED_LIST | WqType::LINKED_LIST_STRIDING);
        let striding =
            matches!(wq.wq_type(), WqType::LINKED_LIST_STRIDING | WqType::CYCLIC_STRIDING).then(
                || Striding {
                    stride_bytes: wq.stride_size().get().get() as u32,
                    strides: wq.strides_per_wqe().get().get() as u32,
                    tail: Slot::default(),
                },
            );
        let has_header = linked || !context.basic_cyclic_rcv_wqe();
        let ring = Self::new(
            ring,
            wq.pd(),
            wq.log_wq_sz().count(),
            wq.log_wq_stride().count(),
            has_header,
        )?;
        Ok(Self { head: linked.then_some(0), striding, ..ring })
    }

    pub(super) fn bytes(&self) -> u64 {
        u64::from(self.size) * self.wqe_bytes as u64
    }

    pub(super) fn stride_bytes(&self) -> Option<u32> {
        self.striding.as_ref().map(|striding| striding.stride_bytes)
    }

    /// The count in the doorbell record.
    pub(super) fn posted(&mut self, dma: &Dma) -> Result<u16, DmaFault> {
        dma.load(&mut self.record).map(|word| DoorbellCounter::counter(&transmute!(word)))
    }

    fn offset(&self, counter: u16) -> u64 {
        u64::from(u32::from(counter) & (self.size - 1)) * self.wqe_bytes as u64
    }

    /// The counter of the next WQE, if one is posted.
    fn take(&mut self, dma: &Dma) -> Result<Option<u16>, Broken> {
        let posted = self.posted(dma)?.wrapping_sub(self.taken);
        if u32::from(posted) > self.size {
            return Err(Broken::Overfull);
        }
        if posted == 0 {
            return Ok(None);
        }
        let counter = self.head.unwrap_or(self.taken);
        if self.head.is_some() {
            if u32::from(counter) >= self.size {
                return Err(Broken::BadLink(counter));
            }
            // The driver may relink the WQE as soon as it completes.
            let mut header = WqeSrqNextSeg::new();
            self.pages.read(dma, self.offset(counter), header.as_mut_bytes())?;
            self.head = Some(header.next_wqe_index());
        }
        self.taken = self.taken.wrapping_add(1);
        Ok(Some(counter))
    }

    /// A whole WQE. With `dice`, a list gives them out of order.
    pub(super) fn claim(&mut self, dma: &Dma, dice: Option<usize>) -> Result<Claim, Broken> {
        let wanted = if dice.is_some() && self.head.is_some() { LOOKAHEAD } else { 1 };
        while self.ahead.len() < wanted
            && let Some(counter) = self.take(dma)?
        {
            self.ahead.push(counter);
        }
        let counter =
            dice.unwrap_or(0).checked_rem(self.ahead.len()).map(|at| self.ahead.remove(at));
        Ok(Claim { filler: None, slot: counter.map(|counter| Slot { counter, ..Slot::default() }) })
    }

    /// How many WQEs no message has claimed.
    pub(super) fn unclaimed(&mut self, dma: &Dma) -> usize {
        self.ahead.len()
            + usize::from(self.posted(dma).map_or(0, |posted| posted.wrapping_sub(self.taken)))
    }

    /// `strides` adjacent strides of a striding queue, or a whole WQE if it has fewer.
    pub(super) fn claim_strides(&mut self, dma: &Dma, strides: u32) -> Result<Claim, Broken> {
        let Some(Striding { strides: whole, mut tail, .. }) = self.striding else {
            return Ok(Claim::default());
        };
        let strides = strides.min(whole);
        let mut claim = Claim::default();
        if tail.strides < strides.max(1) {
            claim.filler = Some(tail).filter(|tail| tail.strides > 0);
            tail = match self.take(dma)? {
                Some(counter) => {
                    Slot { counter, first: 0, strides: whole, serial: tail.serial + 1 }
                }
                None => Slot { strides: 0, serial: tail.serial + 1, ..tail },
            };
        }
        if tail.strides > 0 {
            claim.slot = Some(Slot { strides, ..tail });
            (tail.first, tail.strides) = (tail.first + strides, tail.strides - strides);
        }
        self.striding.iter_mut().for_each(|striding| striding.tail = tail);
        Ok(claim)
    }

    /// Gives back the strides that a message of `len` bytes did not need, unless another message
    /// already lies behind them.
    pub(super) fn shrink(&mut self, slot: &mut Slot, len: u32) {
        if let Some(Striding { stride_bytes, tail, .. }) = &mut self.striding
            && (tail.serial, tail.first) == (slot.serial, slot.first + slot.strides)
        {
            let spare = slot.strides.saturating_sub(len.div_ceil(*stride_bytes));
            slot.strides -= spare;
            (tail.first, tail.strides) = (tail.first - spare, tail.strides + spare);
        }
    }

    /// Gives a message of `len` bytes the strides that it lacks, as far as those behind it are free.
    pub(super) fn grow(&mut self, slot: &mut Slot, len: u32) {
        if let Some(Striding { stride_bytes, tail, .. }) = &mut self.striding
            && (tail.serial, tail.first) == (slot.serial, slot.first + slot.strides)
        {
            let more = len.div_ceil(*stride_bytes).saturating_sub(slot.strides).min(tail.strides);
            slot.strides += more;
            (tail.first, tail.strides) = (tail.first + more, tail.strides - more);
        }
    }

    /// Writes `bytes` at `offset` into a slot's buffers. Without `placement` it only checks their length.
    pub(super) fn scatter(
        &self,
        memory: &mut Memory,
        qpn: u24,
        (slot, offset): (Slot, u32),
        mut bytes: &[u8],
        placement: Option<(Stream, Order)>,
    ) -> Result<(), Failure> {
        let stride_bytes = self.stride_bytes().map(u64::from);
        let end = u64::from(offset) + bytes.len() as u64;
        if stride_bytes.is_some_and(|stride| end > stride * u64::from(slot.strides)) {
            return Err(Failure::RECEIVE_LENGTH);
        }
        let base = stride_bytes.unwrap_or(0) * u64::from(slot.first);
        let mut wqe = vec![0; self.wqe_bytes];
        (self.pages.read(&memory.dma, self.offset(slot.counter), &mut wqe))
            .map_err(|fault| Failure::receiving(fault.into()))?;
        let wqe = ReceiveWqe::parse(&wqe, self.kind).map_err(|_| Failure::BAD_WQE)?;
        if base + end > wqe.capacity() {
            return Err(Failure::RECEIVE_LENGTH);
        }
        let Some(placement) = placement else { return Ok(()) };
        let (user, mut skip) = (User { pd: self.pd, qpn }, base + u64::from(offset));
        for buffer in wqe.buffers().iter().map(Buffer::from) {
            if skip < buffer.len.into() && !bytes.is_empty() {
                let buffer = buffer.part(skip as u32, bytes.len() as u32);
                let part;
                (part, bytes) = bytes.split_at(buffer.len as usize);
                memory
                    .write(user, Access::LocalWrite, buffer, part, placement)
                    .map_err(Failure::receiving)?;
            }
            skip = skip.saturating_sub(buffer.len.into());
        }
        Ok(())
    }
}

/// A receive memory pool.
pub(super) struct Rmp {
    /// Holds the state and the armed limit.
    pub(super) context: Rmpc,
    pub(super) receives: Receives,
    /// Of one that stands for an XRC SRQ.
    pub(super) xrc: Option<XrcSrqc>,
}

impl Rmp {
    pub(super) fn new(context: &Rmpc, ring: &Ring) -> Result<Self, TooSmall> {
        Ok(Self {
            context: context.with_state(RmpState::RDY),
            receives: Receives::shared(context, ring)?,
            xrc: None,
        })
    }
}
