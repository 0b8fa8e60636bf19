//! What the schedule knows of a QP or DC target.

use std::time::Duration;

use super::Core;

/// A queue's places in the schedule.
#[derive(Clone, Copy, Default)]
pub(super) struct Ticket {
    /// It is in the queue of turns.
    pub(super) queued: bool,
    /// Its entry among the timers, which is never later than its alarm.
    pub(super) timer: Option<Duration>,
}

pub(super) trait Scheduled {
    fn ticket(&mut self) -> &mut Ticket;

    /// When it next needs the clock's attention.
    fn alarm(&self) -> Option<Duration>;

    /// Does whatever is due by now.
    fn expire(&mut self, core: &mut Core);
}
