//! The function's one event queue, which carries completion events too.

use mlx5_prm::{
    AllocUarIn, Bytes, CmdHcaCap, CreateEqIn, DeallocUarIn, DestroyEqIn, EqDoorbell, Eqe,
    EventType, Field, Log2, Pow2, UarPage, u24,
};

use super::command::CommandQueue;
use super::function::Function;
use super::shared::SharedMemory;
use crate::backend::{ADAPTER_PAGE, barrier};
use crate::values::{Error, Event, Result};

/// As many as Linux allows for asynchronous events.
const ENTRIES: u64 = 4096;
/// Firmware learns of our progress at least this often.
const REPORT_EVERY: u32 = 64;

#[derive(Debug)]
pub(super) struct EventQueue {
    ring: SharedMemory,
    entries: u32,
    consumed: u32,
    number: u8,
    uar: u24,
}

impl EventQueue {
    /// Creates the queue on vector 0, not yet armed.
    pub(super) fn new(queue: &CommandQueue, caps: &CmdHcaCap) -> Result<Self> {
        let entries = ENTRIES.min(caps.log_max_eq_sz().count());
        let len = (entries as usize * Eqe::BYTES).max(ADAPTER_PAGE);
        let sizes = Log2::from_count(entries).zip(Pow2::new(Bytes::new(len as u64)));
        let Some((log_entries, page_size)) = sizes.filter(|_| entries > REPORT_EVERY.into()) else {
            return Err(Error::Unsupported {
                feature: "event queues",
                capability: "log_max_eq_sz",
            });
        };
        // Aligned to its size, the ring is a single page to firmware.
        let mut ring = SharedMemory::new(queue.function(), len, len)?;
        let unwritten = Eqe::new().with_owner(true);
        (0..len).step_by(Eqe::BYTES).for_each(|offset| ring.write(offset, &unwritten));

        let uar = queue.run(&AllocUarIn::new())?.uar();
        queue.function().uar_page(uar.value())?;
        let for_users = [Event::OF_PORT, Event::OF_QP, Event::OF_SRQ, Event::OF_CQ];
        let wanted = for_users.into_iter().flatten().chain(&[EventType::PAGE_REQUEST]);
        let mut command = CreateEqIn::new().with_events(wanted.copied().collect());
        let context = command.eq_context_entry_mut();
        context.set_log_eq_size(log_entries);
        context.set_page_size(page_size);
        context.set_uar_page(uar);
        let pages = [ring.iova(0).into()];
        let pages = command.set_pas(&pages);
        let number = queue.run_with(&command, pages)?.eq_number();
        Ok(Self { ring, entries: entries as u32, consumed: 0, number, uar })
    }

    pub(super) fn number(&self) -> u8 {
        self.number
    }

    /// Takes the next entry, if firmware has written it.
    pub(super) fn pop(&mut self, function: &Function) -> Option<Eqe> {
        let offset = (self.consumed % self.entries) as usize * Eqe::BYTES;
        let odd_lap = self.consumed & self.entries != 0;
        if self.ring.flag(offset, Eqe::OWNER) != odd_lap {
            return None;
        }
        barrier::from_device();
        let entry = self.ring.read(offset);
        self.consumed = self.consumed.wrapping_add(1);
        if self.consumed.is_multiple_of(REPORT_EVERY) {
            self.report(function, UarPage::EQ_UPDATE);
        }
        Some(entry)
    }

    /// Asks for an interrupt as soon as there is an entry that has not been taken.
    pub(super) fn arm(&self, function: &Function) {
        self.report(function, UarPage::EQ_ARM);
    }

    fn report(&self, function: &Function, register: Field) {
        let doorbell = EqDoorbell::new()
            .with_eqn(self.number)
            .with_consumer_index(u24::extract_u32(self.consumed, 0));
        let offset = self.uar.value() as usize * ADAPTER_PAGE + register.byte_offset();
        // The entries must have been read before firmware may overwrite them.
        barrier::from_device();
        function.bus.write(offset, u32::from_be_bytes(doorbell.to_array()));
    }

    pub(super) fn destroy(&self, queue: &CommandQueue) -> Result<()> {
        queue.run(&DestroyEqIn::new().with_eq_number(self.number))?;
        queue.run(&DeallocUarIn::new().with_uar(self.uar)).map(drop)
    }
}
