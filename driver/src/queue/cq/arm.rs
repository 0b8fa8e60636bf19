//! Asking for an event when a completion queue has something.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::Cq;
use crate::backend::Signal;
use crate::values::Result;

/// Which completions end a sleep.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Wake {
    /// Any.
    #[default]
    Any,
    /// Errors, and receives of [solicited](crate::Request::solicited) messages.
    Solicited,
}

/// A queue's subscription to its completion events.
#[derive(Debug)]
pub(super) struct Alarm {
    signal: Arc<Signal>,
    /// How many armings have found `signal` raised. The device ignores an arming that repeats the
    /// count with which it last fired; that event is then still on its way to `signal`. Raisings
    /// are not counted singly, as those that stand for no event could bring the count round.
    events: u64,
}

impl Cq {
    /// Prepares to sleep in an event loop of the caller's, and says whether sleeping is right.
    ///
    /// After `true`, the [descriptor](Cq::descriptor) becomes readable at the next completion that
    /// `wake` asks for, or when the device fails; sometimes also for no reason. After `false`,
    /// there is something to poll already. So no completion is ever slept through by this loop:
    ///
    /// ```
    /// use std::os::fd::BorrowedFd;
    /// use mlx5::{Cq, Wake};
    ///
    /// fn serve(cq: &mut Cq, sleep_on: impl Fn(BorrowedFd<'_>)) -> mlx5::Result<()> {
    ///     loop {
    ///         for completion in cq.poll() {
    ///             println!("request {} is done", completion?.cookie());
    ///         }
    ///         if cq.arm(Wake::Any)? {
    ///             sleep_on(cq.descriptor()?);
    ///         }
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Cq::wait`].
    pub fn arm(&mut self, wake: Wake) -> Result<bool> {
        // A child of `fork` has no ring, and must not take its parent's signal.
        self.handle.device().backend()?;
        if self.has_entry() {
            return Ok(false);
        }
        let alarm = self.alarm()?;
        alarm.events = alarm.events.wrapping_add(alarm.signal.clear().min(1));
        let events = alarm.events;
        // After the clearing, which may have taken the one signal that a failure gives.
        self.handle.device().check()?;

        self.poller.ring.arm(events, wake == Wake::Solicited);
        Ok(!self.has_entry())
    }

    /// The descriptor that [`Cq::arm`] speaks of, for `poll` or `epoll`. It is the same for the
    /// queue's whole life. Do not read it: arming resets it.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.alarm()?.signal.as_fd())
    }

    /// Made on first use, so that a queue that is only polled costs no descriptor.
    fn alarm(&mut self) -> Result<&mut Alarm> {
        match &mut self.alarm {
            Some(alarm) => Ok(alarm),
            none => Ok(none.insert(Alarm { signal: self.handle.0.object.subscribe()?, events: 0 })),
        }
    }
}
