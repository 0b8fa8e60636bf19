//! A connection once it has been agreed, and its end.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use mlx5_prm::CmRejectReason;

use super::held::{self, Held};
use crate::backend::cm::Exchange;
use crate::backend::deadline;
use crate::queue::qp::Tie;
use crate::values::Result;
use crate::values::cm::Step;

/// What has happened to a [`Connection`]. Every event but `Established` is its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// The peer that was accepted can now receive. Its own messages may come before this.
    Established,
    /// One of the two ends has disconnected, or has dropped its connection.
    Disconnected,
    /// The peer has withdrawn from a connection that was being made, for this reason.
    Rejected(CmRejectReason),
    /// The peer that was accepted never confirmed, or had given up before it was.
    Unreachable,
}

/// The bond between a queue pair and its peer, which both ends can end.
///
/// The queue pair is failed, so that its work is flushed, when this disconnects, is dropped or
/// reports its end. Until then the queue pair exists, even if its [`Qp`](crate::Qp) was dropped.
///
/// A peer that vanishes sends no word. [`Qp::keep_alive`](crate::Qp::keep_alive) finds that out.
#[derive(Debug)]
#[must_use = "dropping it disconnects"]
pub struct Connection {
    exchange: Held<dyn Exchange>,
    /// Until the queue pair has been failed.
    tie: Option<Tie>,
    addresses: [SocketAddr; 2],
    data: Vec<u8>,
    end: Option<Event>,
}

impl Connection {
    /// `confirm` tells the peer that the queue pair is connected.
    pub(super) fn new(
        exchange: Held<dyn Exchange>,
        tie: Tie,
        addresses: [SocketAddr; 2],
        data: Vec<u8>,
        confirm: impl FnOnce(&mut (dyn Exchange + 'static)) -> Result<()>,
    ) -> Self {
        let mut connection = Self { exchange, tie: Some(tie), addresses, data, end: None };
        // A peer may withdraw at any moment, so this is reported as if it had done so just after.
        if connection.exchange.get().and_then(confirm).is_err() {
            connection.cut();
            connection.end = Some(Event::Unreachable);
        }
        connection
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.addresses[1]
    }

    /// What the peer sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }

    /// Fails the queue pair and tells the peer. [`Event::Disconnected`] follows when the peer has
    /// answered, or has been asked 16 times. Calling it again does nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`](crate::Error::Forked) in a child of `fork`.
    pub fn disconnect(&mut self) -> Result<()> {
        self.exchange.get()?;
        if self.tie.is_some() {
            self.cut();
            self.exchange.get()?.disconnect();
        }
        Ok(())
    }

    /// Sleeps until the next event; `None` if `timeout` passes first. Once the connection has
    /// ended, every call gives that last event at once.
    ///
    /// A peer's request to disconnect is answered here, so keep waiting while the connection lasts.
    ///
    /// # Errors
    ///
    /// [`Error::Fatal`](crate::Error::Fatal) if the device has failed.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Event>> {
        held::wait(self, deadline(timeout), Self::take)
    }

    /// As [`Connection::wait`], for a task of a tokio runtime that has I/O enabled. Dropping the
    /// future loses no event.
    ///
    /// # Errors
    ///
    /// As there.
    #[cfg(feature = "tokio")]
    pub async fn next(&mut self) -> Result<Event> {
        held::wait_async(self, Self::take).await
    }

    fn take(&mut self) -> Result<Option<Event>> {
        while self.end.is_none() {
            let exchange = self.exchange.get()?;
            let end = match exchange.take()? {
                None => return Ok(None),
                Some(Step::Established) if self.tie.is_some() => {
                    return Ok(Some(Event::Established));
                }
                // The program disconnected before there was a connection to end.
                Some(Step::Established) => {
                    exchange.disconnect();
                    continue;
                }
                Some(Step::Accepted(..) | Step::Found(..)) => continue,
                Some(Step::Disconnected) => Event::Disconnected,
                Some(Step::Rejected(reason, _)) => Event::Rejected(reason),
                Some(Step::Unreachable) => Event::Unreachable,
            };
            self.cut();
            self.exchange.get()?.disconnect();
            self.end = Some(end);
        }
        Ok(self.end)
    }

    fn cut(&mut self) {
        self.tie.take().into_iter().for_each(Tie::cut);
    }
}

/// Readable when there may be an event, for an event loop of the caller's. Then call
/// [`Connection::wait`] with a timeout of zero, until it gives `None` or the end.
impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.exchange.as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // In a child of `fork`, the connection is the parent's to end.
        _ = self.disconnect();
    }
}
