//! Sleeping until a completion queue has something.

use std::time::Duration;

use crate::backend::{deadline, wait_readable};
use crate::queue::cq::{Cq, Wake};
use crate::values::Result;

impl Cq {
    /// Sleeps until there is something to [poll](Cq::poll), and says so; `false` if `timeout`
    /// passes first. The thread uses no CPU meanwhile.
    ///
    /// The poll may still come up empty, as the driver has entries of its own in the queue.
    ///
    /// ```
    /// use std::time::Duration;
    /// use mlx5::{Cq, Device};
    ///
    /// let mut cq = Cq::new(&Device::open("sim")?, 256)?;
    /// while cq.wait(Some(Duration::from_millis(10)))? {
    ///     for completion in cq.poll() {
    ///         println!("request {} is done", completion?.cookie());
    ///     }
    /// }
    /// # Ok::<(), mlx5::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Fatal`](crate::Error::Fatal) if the queue is empty and the device has failed, and
    /// [`Error::CqOverrun`](crate::Error::CqOverrun) or [`Error::CqFatal`](crate::Error::CqFatal) if it
    /// is empty and has stopped.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let deadline = deadline(timeout);
        while self.arm(Wake::Any)? {
            if !wait_readable(self.descriptor()?, deadline)? {
                return Ok(self.has_entry());
            }
        }
        Ok(true)
    }

    /// As [`Cq::wait`], for a task of a tokio runtime that has I/O enabled.
    ///
    /// The future takes no completion, so dropping it at any point loses none. It counts against
    /// the task's budget, so a loop over a queue that is never empty still lets other tasks run.
    ///
    /// ```
    /// async fn next_cookie(cq: &mut mlx5::Cq) -> mlx5::Result<u64> {
    ///     loop {
    ///         cq.ready().await?;
    ///         if let Some(completion) = cq.poll().next() {
    ///             return Ok(completion?.cookie());
    ///         }
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Cq::wait`].
    #[cfg(feature = "tokio")]
    pub async fn ready(&mut self) -> Result<()> {
        tokio::task::coop::consume_budget().await;
        std::future::poll_fn(|cx| self.poll_ready(cx)).await
    }
}
