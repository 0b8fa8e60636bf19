//! The function's event queues. As in Linux, completions, requests for pages and all other events
//! have one each, so that a flood of one kind loses none of another.

use std::sync::Mutex;

use mlx5_prm::{
    AllocUarIn, Bytes, CmdHcaCap, CreateEqIn, DeallocUarIn, DestroyEqIn, EqDoorbell, Eqe,
    EventType, Field, Pow2, UarPage, u24,
};

use super::command::CommandQueue;
use super::function::Function;
use super::shared::SharedMemory;
use crate::backend::{ADAPTER_PAGE, barrier};
use crate::values::{Error, Event, Result, lock, log2};

/// The entries that Linux's three queues come to, with their spare ones.
const COMPLETION_ENTRIES: u32 = 2048;
const ASYNC_ENTRIES: u32 = 8192;
const PAGE_ENTRIES: u32 = 256;
const LEAST_ENTRIES: u32 = 128;
/// Firmware learns of our progress at least this many times a lap.
const REPORTS_PER_LAP: u32 = 64;
/// A queue counts as full with the entries of this many reports still free: firmware goes by the
/// last report that has reached it, which need not be the last that was sent.
const REPORTS_TO_SPARE: u32 = 4;

/// The three queues, on vector 0.
#[derive(Debug)]
pub(super) struct EventQueues {
    pub(super) completions: EventQueue,
    pub(super) asynchronous: EventQueue,
    pub(super) page_requests: EventQueue,
    uar: u24,
}

impl EventQueues {
    /// Creates and arms them.
    pub(super) fn new(queue: &CommandQueue, caps: &CmdHcaCap) -> Result<Self> {
        let most = caps.log_max_eq_sz().count().min(ASYNC_ENTRIES.into()) as u32;
        if most < LEAST_ENTRIES {
            return Err(Error::Unsupported {
                feature: "event queues",
                capability: "log_max_eq_sz",
            });
        }
        let uar = queue.run(&AllocUarIn::new())?.uar();
        queue.function().uar_page(uar.value())?;
        let new =
            |entries: u32, events: &[_]| EventQueue::new(queue, uar, entries.min(most), events);
        let for_users = [Event::OF_PORT, Event::OF_QP, Event::OF_SRQ, Event::OF_CQ].concat();
        Ok(Self {
            completions: new(COMPLETION_ENTRIES, &[])?,
            asynchronous: new(ASYNC_ENTRIES, &for_users)?,
            page_requests: new(PAGE_ENTRIES, &[EventType::PAGE_REQUEST])?,
            uar,
        })
    }

    pub(super) fn destroy(&self, queue: &CommandQueue) -> Result<()> {
        for eq in [&self.completions, &self.asynchronous, &self.page_requests] {
            queue.run(&DestroyEqIn::new().with_eq_number(eq.number))?;
        }
        queue.run(&DeallocUarIn::new().with_uar(self.uar)).map(drop)
    }
}

#[derive(Debug)]
pub(super) struct EventQueue {
    ring: SharedMemory,
    entries: u32,
    /// Locked until the entries that it counts have been dealt with, so that they stay in order.
    consumed: Mutex<u32>,
    pub(super) number: u8,
    uar: u24,
}

impl EventQueue {
    fn new(queue: &CommandQueue, uar: u24, entries: u32, events: &[EventType]) -> Result<Self> {
        let len = entries as usize * Eqe::BYTES;
        // Aligned to its size, the ring is a single page to firmware.
        let mut ring = SharedMemory::new(queue.function(), len, len)?;
        let unwritten = Eqe::new().with_owner(true);
        (0..len).step_by(Eqe::BYTES).for_each(|offset| ring.write(offset, &unwritten));

        let mut command = CreateEqIn::new().with_events(events.iter().copied().collect());
        let context = command.eq_context_entry_mut();
        context.set_log_eq_size(log2(entries));
        context.set_page_size(Pow2::new(Bytes::new(len as u64)).expect("at least a page"));
        context.set_uar_page(uar);
        let pages = [ring.iova(0).into()];
        let pages = command.set_pas(&pages);
        let number = queue.run_with(&command, pages)?.eq_number();
        let eq = Self { ring, entries, consumed: Mutex::new(0), number, uar };
        eq.report(queue.function(), 0, UarPage::EQ_ARM);
        Ok(eq)
    }

    /// Hands `take` every entry that firmware has written, and then `None` if the queue has been so
    /// full that firmware may have dropped some. The next entry will interrupt again.
    pub(super) fn drain(&self, function: &Function, mut take: impl FnMut(Option<Eqe>)) {
        let mut consumed = lock(&self.consumed);
        let (start, mut was_full) = (*consumed, false);
        while self.is_written(*consumed) {
            barrier::from_device();
            take(Some(self.ring.read(self.offset(*consumed))));
            *consumed = consumed.wrapping_add(1);
            if consumed.is_multiple_of(self.entries / REPORTS_PER_LAP) {
                was_full |= self.report(function, *consumed, UarPage::EQ_UPDATE);
            }
        }
        // Only an entry disarms the queue.
        if *consumed != start && (self.report(function, *consumed, UarPage::EQ_ARM) || was_full) {
            take(None);
        }
    }

    fn offset(&self, index: u32) -> usize {
        (index % self.entries) as usize * Eqe::BYTES
    }

    /// For an index less than a lap ahead of those that have been read.
    fn is_written(&self, index: u32) -> bool {
        self.ring.flag(self.offset(index), Eqe::OWNER) == (index & self.entries != 0)
    }

    /// Gives firmware the entries before `consumed` back, and says whether the queue was full.
    fn report(&self, function: &Function, consumed: u32, register: Field) -> bool {
        let doorbell = EqDoorbell::new()
            .with_eqn(self.number)
            .with_consumer_index(u24::extract_u32(consumed, 0));
        let offset = self.uar.value() as usize * ADAPTER_PAGE + register.byte_offset();
        // The entries must have been read before firmware may overwrite them.
        barrier::from_device();
        function.bus.write(offset, u32::from_be_bytes(doorbell.to_array()));
        let spare = self.entries / REPORTS_PER_LAP * REPORTS_TO_SPARE;
        self.is_written(consumed.wrapping_add(self.entries - spare))
    }
}
