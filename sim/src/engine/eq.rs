//! Event queues and interrupts.

use std::collections::BTreeMap;

use mlx5_prm::{
    ArmState, BitSet, EqDoorbell, Eqc, Eqe, EqeQueue, EventData, EventQueueType, EventType, u24,
};
use zerocopy::IntoBytes;

use super::{Core, TooSmall};
use crate::memory::pages::Pages;

pub(crate) type Handler = Box<dyn FnMut() + Send>;

pub(super) struct Eq {
    /// Holds the arming state and both counters.
    pub(super) context: Eqc,
    subscribed: BitSet<EventType, 256>,
    pages: Pages,
}

impl Eq {
    pub(super) fn new(
        context: &Eqc,
        subscribed: BitSet<EventType, 256>,
        pages: &Pages,
    ) -> Result<Self, TooSmall> {
        let pages =
            pages.slice(0, context.log_eq_size().count() * Eqe::BYTES as u64).ok_or(TooSmall)?;
        let context = context.with_consumer_counter(u24::new(0)).with_producer_counter(u24::new(0));
        Ok(Self { context, subscribed, pages })
    }

    fn unread(&self) -> u64 {
        self.context.producer_counter().wrapping_sub(self.context.consumer_counter()).value().into()
    }
}

#[derive(Default)]
pub(super) struct Events {
    pub(super) queues: BTreeMap<u8, Eq>,
    /// By MSI-X vector.
    pub(super) handlers: BTreeMap<u32, Handler>,
}

impl Events {
    /// Interrupts if the EQ is armed and has entries to read.
    fn interrupt(&mut self, eqn: u8) {
        let Some(eq) = self.queues.get_mut(&eqn).filter(|eq| eq.unread() > 0) else { return };
        match eq.context.st() {
            ArmState::ARMED => eq.context.set_st(ArmState::FIRED),
            ArmState::ALWAYS_ARMED => {}
            _ => return,
        }
        if let Some(handler) = self.handlers.get_mut(&eq.context.intr().value().into()) {
            crate::log::contain(handler);
        }
    }
}

impl Core {
    /// Writes an event to one EQ.
    pub(super) fn post_event(&mut self, eqn: u8, event: Eqe) {
        let Some(eq) = self.events.queues.get_mut(&eqn) else { return };
        let (size, producer) = (eq.context.log_eq_size().count(), eq.context.producer_counter());
        if eq.unread() >= size && !eq.context.oi() {
            return self.log.violation(format_args!(
                "EQ {eqn:#x} overflowed, and lost a {} event",
                event.event_type()
            ));
        }
        let index = u64::from(producer.value());
        let event = event.with_owner(index / size % 2 == 1);
        if let Err(fault) = self
            .memory
            .dma
            .publish(eq.pages.address(index % size * Eqe::BYTES as u64), event.as_bytes())
        {
            return self.log.violation(format_args!("EQ {eqn:#x}: {fault}"));
        }
        eq.context.set_producer_counter(producer.wrapping_add(u24::new(1)));
        self.events.interrupt(eqn);
    }

    /// Writes an event to every EQ that subscribes to its type. Returns whether any does.
    pub(super) fn raise(&mut self, event: Eqe) -> bool {
        let subscribers: Vec<u8> = (self.events.queues.iter())
            .filter(|(_, eq)| eq.subscribed.contains(event.event_type()))
            .map(|(&eqn, _)| eqn)
            .collect();
        subscribers.iter().for_each(|&eqn| self.post_event(eqn, event));
        !subscribers.is_empty()
    }

    /// Raises an event about a QP, DC target or receive memory pool.
    pub(super) fn raise_about(&mut self, kind: EventType, queue_type: EventQueueType, number: u24) {
        let data = EventData::new()
            .with_queue(EqeQueue::new().with_queue_type(queue_type).with_number(number));
        self.raise(Eqe::new().with_event_type(kind).with_event_data(data));
    }

    pub(super) fn ring_eq(&mut self, uar: u32, doorbell: EqDoorbell, arm: bool) {
        let eqn = doorbell.eqn();
        let Some(eq) =
            self.events.queues.get_mut(&eqn).filter(|eq| eq.context.uar_page().value() == uar)
        else {
            return self.log.violation(format_args!(
                "a doorbell names EQ {eqn:#x}, which is not on UAR {uar:#x}"
            ));
        };
        if u64::from(doorbell.consumer_index().wrapping_sub(eq.context.consumer_counter()).value())
            > eq.unread()
        {
            return self.log.violation(format_args!(
                "the consumer index of EQ {eqn:#x} went back, or past the producer"
            ));
        }
        eq.context.set_consumer_counter(doorbell.consumer_index());
        if arm && eq.context.st() != ArmState::ALWAYS_ARMED {
            eq.context.set_st(ArmState::ARMED);
            self.events.interrupt(eqn);
        }
    }
}
