//! Awaiting the completions that belong to no request's future.

use std::future::poll_fn;

use super::cq::AsyncCq;
use crate::tracking::Completion;
use crate::values::{Error, Result};

/// The receives of the queues that have one [context](crate::QpBuilder::context), in order.
///
/// Their other completions come here too if no future asked for them, such as a failed
/// [keep-alive](crate::Qp::keep_alive). Dropping this drops those that wait in it.
///
/// ```
/// use mlx5::{AsyncQp, Completions, Inbox};
///
/// async fn echo(qp: &AsyncQp, mut arrivals: Completions, inbox: &Inbox) -> mlx5::Result<()> {
///     loop {
///         if let Some(message) = arrivals.next().await?.into_message() {
///             qp.send(inbox.buffer(message)).await?;
///         }
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Completions {
    cq: AsyncCq,
    context: u64,
}

impl AsyncCq {
    /// Starts keeping the completions of the queues that have this `context`. Call it before such a
    /// queue is connected, or its first messages may be dropped.
    ///
    /// Up to `backlog` of them may wait unread. The one after that is dropped, and so is every later
    /// one, so that a peer who floods cannot hold all the buffers of a shared inbox.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if another [`Completions`] has that context.
    pub fn completions(&self, context: u64, backlog: usize) -> Result<Completions> {
        if !self.waiters().subscribe(context, backlog) {
            return Err(Error::invalid(format!("the completions of context {context} are taken")));
        }
        Ok(Completions { cq: self.clone(), context })
    }
}

impl Completions {
    /// Waits for the next one. Dropping the future loses none.
    ///
    /// A queue pair that receives through a shared queue has nothing to flush when it fails, so
    /// watch its [connection](crate::cm::Connection::next) as well.
    ///
    /// # Errors
    ///
    /// [`Error::Completion`] for one that failed; more may follow it. Any other error is for good:
    /// [`ErrorKind::LimitExceeded`](crate::ErrorKind::LimitExceeded) once all that came before the
    /// backlog overflowed have been read, or one that [stops the CQ](crate::AsyncQp::submit).
    pub async fn next(&mut self) -> Result<Completion> {
        tokio::task::coop::consume_budget().await;
        poll_fn(|cx| {
            let (next, _replaced) = self.cq.waiters().next(self.context, cx.waker());
            next
        })
        .await
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // What waits in it is dropped after the lock is released.
        let _left = self.cq.waiters().unsubscribe(self.context);
    }
}
