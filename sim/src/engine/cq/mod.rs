//! Completion queues: writing entries, compressing them, and arming.

mod moderation;

use std::time::Duration;

use mlx5_prm::{
    ArmState, CompressedCqe, CqArm, CqConsumerIndex, CqDoorbellRecord, CqErrorSyndrome, CqStatus,
    Cqc, Cqe64, Cqe128, CqeCompressionLayout, CqeFormat, CqeOpcode, CqeSize, Eqe, EqeCompletion,
    EqeCqError, ErrCqe, EventData, EventType, MiniCqe8, MiniCqeFormat, u2, u4, u24,
};
use zerocopy::{IntoBytes, transmute};

use super::{Core, Ring, TooSmall};
use crate::log::Log;
use crate::log::Record;
use crate::memory::dma::{Dma, Word};
use crate::memory::pages::Pages;
use crate::profile::Quirk;

/// A completion on its way to a CQ.
#[derive(Clone, Copy)]
pub(super) struct Completion<'a> {
    pub(super) cqe: Cqe64,
    /// What goes in the entry, if the CQE's format says so.
    pub(super) data: &'a [u8],
    /// Raises an event whether or not the CQ is armed.
    pub(super) urgent: bool,
}

impl From<Cqe64> for Completion<'_> {
    fn from(cqe: Cqe64) -> Self {
        Self { cqe, data: &[], urgent: false }
    }
}

pub(super) struct Cq {
    /// Holds the status and the arming state.
    pub(super) context: Cqc,
    number: u24,
    pages: Pages,
    size: u64,
    /// How many of its entries may be unread.
    capacity: u64,
    entry_bytes: usize,
    signs: bool,
    /// Completions so far, `minis` included.
    produced: u64,
    /// `produced` after the last solicited or failed completion.
    solicited: u64,
    /// `produced` at the last event.
    notified: u64,
    /// Completions up to this many are known to fit.
    room: u64,
    consumer_word: Word,
    arm_word: Word,
    /// The last request to arm, at first what the record held at creation.
    arm: CqArm,
    /// The sequence number of the request that last led to an event. A repeat of it is ignored.
    spent: Option<u2>,
    /// When the event that is being held back is raised at the latest.
    held_until: Option<Duration>,
    compresses: bool,
    /// The last completion, if the next may be compressed against it.
    title: Option<Cqe64>,
    /// The block being filled.
    minis: Vec<MiniCqe8>,
}

impl Cq {
    pub(super) fn new(
        core: &Core,
        number: u32,
        context: &Cqc,
        ring: &Ring,
    ) -> Result<Self, TooSmall> {
        let entry_bytes =
            if context.cqe_sz() == CqeSize::BYTES_64 { Cqe64::BYTES } else { Cqe128::BYTES };
        let size = context.log_cq_size().count();
        let capacity = size - u64::from(core.has(Quirk::CqKeepsSpare));
        let mut arm_word = Word::at(ring.record, CqDoorbellRecord::ARM);
        Ok(Self {
            context: context.with_status(CqStatus::OK).with_st(ArmState::FIRED),
            number: u24::new(number),
            pages: ring.pages.slice(0, size * entry_bytes as u64).ok_or(TooSmall)?,
            size,
            entry_bytes,
            produced: 0,
            solicited: 0,
            notified: 0,
            capacity,
            signs: !core.has(Quirk::NoCqeSignature),
            room: capacity,
            consumer_word: Word::at(ring.record, CqDoorbellRecord::CONSUMER),
            arm: core.memory.dma.load(&mut arm_word).map_or(CqArm::new(), |word| transmute!(word)),
            arm_word,
            spent: None,
            held_until: None,
            compresses: context.cqe_comp_en()
                && context.cqe_compression_layout() == CqeCompressionLayout::ENHANCED
                && !context.cc(),
            title: None,
            minis: Vec::new(),
        })
    }

    pub(super) fn query(&self) -> Cqc {
        (self.context.with_producer_counter(wrapped(self.produced)))
            .with_consumer_counter(wrapped(self.room - self.capacity))
    }

    /// How many completions have come since a consumer index.
    fn since(&self, index: u24) -> u64 {
        wrapped(self.produced).wrapping_sub(index).value().into()
    }

    /// How many entries the doorbell record has not given back.
    fn unread(&mut self, dma: &Dma) -> Result<u64, CqErrorSyndrome> {
        let word =
            dma.load(&mut self.consumer_word).map_err(|_| CqErrorSyndrome::ACCESS_VIOLATION)?;
        let consumer: CqConsumerIndex = transmute!(word);
        Ok(self.since(consumer.consumer_index()))
    }

    fn make_room(&mut self, dma: &Dma) -> Result<(), CqErrorSyndrome> {
        if self.produced < self.room || self.context.oi() {
            return Ok(());
        }
        let unread = self.unread(dma)?;
        if unread >= self.capacity {
            return Err(CqErrorSyndrome::OVERRUN);
        }
        self.room = self.produced + self.capacity - unread;
        Ok(())
    }

    fn push(
        &mut self,
        dma: &Dma,
        log: &mut Log,
        Completion { cqe, data, .. }: Completion<'_>,
    ) -> Result<(), CqErrorSyndrome> {
        self.make_room(dma)?;
        let title = self.title.take();
        let plain = cqe.format() == CqeFormat::PLAIN && !is_error(&cqe);
        self.title = (self.compresses && plain).then_some(cqe);
        // UCX needs a title and its blocks to lie in one lap.
        if title.is_some_and(|title| follows(&title, &cqe))
            && !self.produced.is_multiple_of(self.size)
        {
            if self.minis.len() == CompressedCqe::MINIS.count() {
                self.close_block(dma, log)?;
            }
            let mini = MiniCqe8::new().with_byte_cnt(cqe.byte_cnt());
            self.minis.push(match cqe.opcode() {
                CqeOpcode::REQ => {
                    mini.with_wqe_counter(cqe.wqe_counter()).with_wqe_opcode(cqe.wqe_opcode())
                }
                _ if self.context.mini_format() == MiniCqeFormat::STRIDE_INDEX => {
                    mini.with_stride_index(cqe.wqe_counter())
                }
                // Only Ethernet frames have a hash or a checksum.
                _ => mini,
            });
        } else {
            self.close_block(dma, log)?;
            let mut entry = Cqe128::new().with_cqe(cqe);
            match cqe.format() {
                CqeFormat::SCATTER_32 => {
                    entry.cqe_mut().scatter_32_mut()[..data.len()].copy_from_slice(data)
                }
                CqeFormat::SCATTER_64 => entry.scatter_64_mut()[..data.len()].copy_from_slice(data),
                _ => {}
            }
            self.write(dma, log, self.produced, entry)?;
        }
        self.produced += 1;
        if cqe.se() || is_error(&cqe) {
            self.solicited = self.produced;
        }
        Ok(())
    }

    fn close_block(&mut self, dma: &Dma, log: &mut Log) -> Result<(), CqErrorSyndrome> {
        let Some(last) = self.minis.len().checked_sub(1) else { return Ok(()) };
        let mut block = CompressedCqe::new()
            .with_format(CqeFormat::COMPRESSED)
            .with_last_mini(u4::new(last as u8));
        self.minis.drain(..).enumerate().for_each(|(at, mini)| block.set_minis(at, mini));
        self.write(
            dma,
            log,
            self.produced - 1 - last as u64,
            Cqe128::new().with_cqe(transmute!(block)),
        )
    }

    fn write(
        &self,
        dma: &Dma,
        log: &mut Log,
        index: u64,
        mut entry: Cqe128,
    ) -> Result<(), CqErrorSyndrome> {
        let log_size = self.size.trailing_zeros();
        let lap = index >> log_size;
        let cqe = entry.cqe_mut();
        cqe.set_owner(lap % 2 == 1);
        if self.compresses {
            cqe.set_validity_iteration_count(lap as u8);
        } else if self.signs {
            // Inferred from two entries of a real card.
            cqe.set_signature(cqe.as_bytes().iter().fold(!(index as u8), |sum, byte| sum ^ byte));
        }
        let slot = if self.context.cc() { 0 } else { index - (lap << log_size) };
        let bytes = &entry.as_bytes()[Cqe128::BYTES - self.entry_bytes..];
        log.trace(Record::Cqe { cqn: self.number.value(), bytes });
        // Unless entries are padded, a first half that holds no data is not written.
        let halved = self.context.cqe_sz() == CqeSize::BYTES_128
            && entry.cqe().format() != CqeFormat::SCATTER_64;
        let skipped = if halved { Cqe128::BYTES - Cqe64::BYTES } else { 0 };
        let address = self.pages.address(slot * self.entry_bytes as u64 + skipped as u64);
        dma.publish(address, &bytes[skipped..]).map_err(|_| CqErrorSyndrome::ACCESS_VIOLATION)
    }

    /// How many completions have come since the last event, and were unread when the CQ was armed.
    /// perftest's `ib_send_lat -e` arms before it polls, and fails if it hears of one twice.
    fn news(&self) -> u64 {
        self.since(self.arm.consumer_index()).min(self.produced - self.notified)
    }

    /// Whether the CQ is armed and has something to report.
    fn is_due(&self) -> bool {
        match self.context.st() {
            ArmState::ARMED => self.news() > 0,
            ArmState::ARMED_SOLICITED => self.news() > self.produced - self.solicited,
            _ => false,
        }
    }
}

fn wrapped(count: u64) -> u24 {
    u24::extract_u64(count, 0)
}

fn is_error(cqe: &Cqe64) -> bool {
    matches!(cqe.opcode(), CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR)
}

/// Whether `cqe` differs from the one before it only in what a mini CQE restores.
fn follows(before: &Cqe64, cqe: &Cqe64) -> bool {
    let implied = before.with_byte_cnt(cqe.byte_cnt()).with_timestamp(cqe.timestamp());
    *cqe == match cqe.opcode() {
        CqeOpcode::REQ => {
            implied.with_wqe_counter(cqe.wqe_counter()).with_wqe_opcode(cqe.wqe_opcode())
        }
        _ => implied.with_wqe_counter(before.wqe_counter().wrapping_add(1)),
    }
}

impl Core {
    /// Whether `len` bytes go in an entry of the CQ, and where, if their QP allows up to `most`.
    pub(super) fn scatter_format(&self, cqn: u32, most: u32, len: u32) -> CqeFormat {
        if !(1..=most).contains(&len) {
            CqeFormat::PLAIN
        } else if len as usize <= Cqe64::SCATTER_32.count() {
            CqeFormat::SCATTER_32
        } else if self.cqs.get(cqn).is_some_and(|cq| cq.entry_bytes == Cqe128::BYTES) {
            CqeFormat::SCATTER_64
        } else {
            CqeFormat::PLAIN
        }
    }

    /// Writes a completion. If the CQ is broken, so is the completion's QP from the next turn on.
    pub(super) fn complete(&mut self, cqn: u32, mut completion: Completion<'_>) {
        if !is_error(&completion.cqe) {
            completion.cqe.set_timestamp(self.ticks);
        } else if self.has(Quirk::NoVendorSyndromes) {
            let error: ErrCqe = transmute!(completion.cqe);
            completion.cqe = transmute!(error.with_vendor_err_synd(0));
        }
        let Some(cq) = self.cqs.get_mut(cqn).filter(|cq| cq.context.status() == CqStatus::OK)
        else {
            return self.doomed.push(completion.cqe.qpn().value());
        };
        if let Err(syndrome) = cq.push(&self.memory.dma, &mut self.log, completion) {
            self.doomed.push(completion.cqe.qpn().value());
            return self.break_cq(cqn, syndrome);
        }
        if cq.minis.len() == 1 {
            self.open_blocks.push(cqn);
        }
        if completion.urgent {
            self.notify(cqn);
        } else if cq.is_due() {
            self.review(cqn);
        }
    }

    /// Ends the old ring with an entry that says so. The next index is the first in the new ring,
    /// where the driver is to copy the unread entries to just before it.
    pub(super) fn resize_cq(&mut self, cqn: u32, context: &Cqc, pages: Pages) -> bool {
        self.close_block(cqn);
        let Some(cq) = self.cqs.get_mut(cqn) else { return false };
        let (dma, size) = (&self.memory.dma, context.log_cq_size().count());
        let capacity = size.saturating_sub(cq.size - cq.capacity);
        let Ok(unread) = cq.unread(dma) else { return false };
        if unread >= capacity.min(cq.capacity) && !cq.context.oi() {
            return false;
        }
        let last = Cqe128::new().with_cqe(Cqe64::new().with_opcode(CqeOpcode::RESIZE_CQ));
        let written = cq.write(dma, &mut self.log, cq.produced, last);
        cq.context = (cq.context.with_log_cq_size(context.log_cq_size()))
            .with_page_offset(context.page_offset())
            .with_log_page_size(context.log_page_size());
        cq.room = cq.produced.saturating_sub(unread) + capacity;
        (cq.pages, cq.size, cq.capacity, cq.title) = (pages, size, capacity, None);
        cq.produced += 1;
        match written {
            Err(syndrome) => self.break_cq(cqn, syndrome),
            Ok(()) => self.review(cqn),
        }
        true
    }

    /// Writes the compressed blocks that are still being filled.
    pub(super) fn close_blocks(&mut self) {
        while let Some(cqn) = self.open_blocks.pop() {
            self.close_block(cqn);
        }
    }

    fn close_block(&mut self, cqn: u32) {
        if let Some(Err(syndrome)) =
            self.cqs.get_mut(cqn).map(|cq| cq.close_block(&self.memory.dma, &mut self.log))
        {
            self.break_cq(cqn, syndrome);
        }
    }

    fn break_cq(&mut self, cqn: u32, syndrome: CqErrorSyndrome) {
        let Some(cq) = self.cqs.get_mut(cqn) else { return };
        let overrun = syndrome == CqErrorSyndrome::OVERRUN;
        cq.context.set_status(if overrun { CqStatus::OVERFLOW } else { CqStatus::WRITE_FAIL });
        self.log.violation(format_args!("CQ {cqn:#x} stopped: {syndrome}"));
        let data = EventData::new()
            .with_cq_error(EqeCqError::new().with_cqn(cq.number).with_syndrome(syndrome));
        self.raise(Eqe::new().with_event_type(EventType::CQ_ERROR).with_event_data(data));
    }

    fn notify(&mut self, cqn: u32) {
        self.release_event(cqn);
        self.close_block(cqn);
        let Some(cq) = self.cqs.get_mut(cqn) else { return };
        cq.notified = cq.produced;
        if cq.context.st() != ArmState::FIRED {
            cq.context.set_st(ArmState::FIRED);
            cq.spent = Some(cq.arm.sequence());
        }
        let data = EventData::new().with_completion(EqeCompletion::new().with_cqn(cq.number));
        let eqn = cq.context.c_eqn();
        self.post_event(
            eqn,
            Eqe::new().with_event_type(EventType::COMPLETION).with_event_data(data),
        );
    }

    pub(super) fn arm_cq(&mut self, cqn: u32, arm: CqArm) {
        let Some(cq) = self.cqs.get_mut(cqn) else { return };
        cq.arm = arm;
        if cq.spent == Some(arm.sequence()) {
            return;
        }
        let narrow = arm.solicited_only() && cq.context.st() != ArmState::ARMED;
        cq.context.set_st(if narrow { ArmState::ARMED_SOLICITED } else { ArmState::ARMED });
        self.review(cqn);
    }

    /// Arms the CQ if its doorbell record shows a request whose doorbell was overwritten.
    pub(super) fn recover_arm(&mut self, cqn: u32) {
        let Some(cq) = self.cqs.get_mut(cqn) else { return };
        let Ok(word) = self.memory.dma.load(&mut cq.arm_word) else { return };
        let arm: CqArm = transmute!(word);
        // A first request can be all zeros. Linux starts the word at another value for this reason.
        if arm != cq.arm || arm == CqArm::new() && cq.spent.is_none() {
            self.arm_cq(cqn, arm);
        }
    }
}
