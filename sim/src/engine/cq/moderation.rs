//! Holding a completion event back, so that one event stands for many completions.
//!
//! The period starts when the event would have been raised. That is inferred, and is the longest
//! wait that a card's could mean.

use std::time::Duration;

use super::Cq;
use crate::engine::Core;

impl Cq {
    /// How long the event that is due may be held back.
    fn patience(&self) -> Option<Duration> {
        let (context, waiting) = (&self.context, self.news());
        let enough = (1..=waiting).contains(&context.cq_max_count().into());
        let urged = context.scqe_break_moderation_en() && waiting > self.produced - self.solicited;
        let period = Duration::from_micros(context.cq_period().into());
        (!period.is_zero() && !enough && !urged).then_some(period)
    }
}

impl Core {
    /// Raises the CQ's event if one is due, or starts holding it back.
    pub(in crate::engine) fn review(&mut self, cqn: u32) {
        let Some(cq) = self.cqs.get_mut(cqn).filter(|cq| cq.is_due()) else { return };
        match cq.patience() {
            None => self.notify(cqn),
            Some(_) if cq.held_until.is_some() => {}
            Some(period) => {
                let due = self.now.saturating_add(period);
                cq.held_until = Some(due);
                self.held_events.insert((due, cqn));
            }
        }
    }

    /// Stops the CQ's period, if it runs.
    pub(in crate::engine) fn release_event(&mut self, cqn: u32) {
        if let Some(due) = self.cqs.get_mut(cqn).and_then(|cq| cq.held_until.take()) {
            self.held_events.remove(&(due, cqn));
        }
    }

    /// Ends the periods that are over. Returns whether there were any.
    pub(in crate::engine) fn raise_held_events(&mut self) -> bool {
        let mut any = false;
        while let Some(&(_, cqn)) = self.held_events.first().filter(|first| first.0 <= self.now) {
            self.release_event(cqn);
            // The consumer may have caught up and armed the CQ anew.
            if self.cqs.get(cqn).is_some_and(Cq::is_due) {
                self.notify(cqn);
            }
            any = true;
        }
        any
    }
}
