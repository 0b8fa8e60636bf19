//! Asking for an event when a completion queue has something.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
#[cfg(feature = "tokio")]
use std::task::{Context, Poll};

use super::Cq;
#[cfg(feature = "tokio")]
use crate::backend::Registration;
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
    /// The hub's count of lost events when the queue was last known to work.
    losses: u64,
    /// Kept from one sleep to the next, which saves each of them four system calls.
    #[cfg(feature = "tokio")]
    registration: Option<Registration>,
    #[cfg(feature = "tokio")]
    device: crate::device::Device,
}

#[cfg(feature = "tokio")]
impl Drop for Alarm {
    fn drop(&mut self) {
        // A child of `fork` shares its parent's epoll set, and would end the parent's registration.
        if self.device.backend().is_err() {
            std::mem::forget(self.registration.take());
        }
    }
}

impl Cq {
    /// Prepares to sleep in an event loop of the caller's, and says whether sleeping is right.
    ///
    /// After `true`, the [descriptor](Cq::descriptor) becomes readable at the next completion that
    /// `wake` asks for, or when the queue or the device fails; sometimes also for no reason. After
    /// `false`, there is something to poll already. So this loop never sleeps through a completion:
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
        if let Err(error) = self.check() {
            // What came just before the failure is still the caller's to poll.
            return if self.has_entry() { Ok(false) } else { Err(error) };
        }

        self.poller.ring.arm(events, wake == Wake::Solicited);
        Ok(!self.has_entry())
    }

    /// The descriptor that [`Cq::arm`] speaks of, for `poll` or `epoll`. It is the same for the
    /// queue's whole life. Do not read it: arming resets it.
    ///
    /// # Errors
    ///
    /// The first call subscribes to the queue's events, and can give a
    /// [device error](crate::Error#device-errors), such as [`Error::Io`](crate::Error::Io) if the
    /// process has no descriptor left.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.alarm()?.signal.as_fd())
    }

    /// Ready when there is something to poll. A sleep costs the `read` that resets the descriptor,
    /// and the runtime's `epoll_wait`.
    #[cfg(feature = "tokio")]
    pub(crate) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            // A child of `fork` has no ring.
            self.handle.device().backend()?;
            if self.has_entry() {
                return Poll::Ready(Ok(()));
            }
            // Before the arming, so that the event which ended the last sleep does not cost another.
            if self.registration()?.poll_edge(cx)?.is_pending() {
                return if self.arm(Wake::Any)? { Poll::Pending } else { Poll::Ready(Ok(())) };
            }
        }
    }

    /// Its descriptor, as the current runtime watches it.
    #[cfg(feature = "tokio")]
    pub(crate) fn registration(&mut self) -> Result<&Registration> {
        let Alarm { signal, registration, .. } = self.alarm()?;
        match registration {
            Some(registration) if registration.is_current() => {}
            _ => *registration = Some(Registration::new(signal.as_fd())?),
        }
        Ok(registration.as_ref().expect("there is one by now"))
    }

    /// As [`Cq::health`], but it goes by events, and asks the device only if some have been lost.
    fn check(&mut self) -> Result<()> {
        let losses = self.handle.device().backend()?.hub().check_cq(self.number())?;
        if losses != self.alarm()?.losses {
            self.health()?;
            self.alarm()?.losses = losses;
        }
        Ok(())
    }

    /// Made on first use, so that a queue that is only polled costs no descriptor.
    fn alarm(&mut self) -> Result<&mut Alarm> {
        match &mut self.alarm {
            Some(alarm) => Ok(alarm),
            none => Ok(none.insert(Alarm {
                signal: self.handle.0.object.subscribe()?,
                events: 0,
                losses: 0,
                #[cfg(feature = "tokio")]
                registration: None,
                #[cfg(feature = "tokio")]
                device: self.handle.device().clone(),
            })),
        }
    }
}
