//! Listening on a port, and answering the requests that come.

use std::marker::PhantomData;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use mlx5_prm::{CmRej, CmRep, CmSidrRep};

use super::connection::Connection;
use super::held::{self, Held, check_fits, with_manager};
use crate::backend::cm::{Exchange, Listening};
use crate::backend::deadline;
use crate::device::Device;
use crate::queue::qp::{Qp, Unconnected};
use crate::tracking::Tracking;
use crate::values::cm::{Arrival, Offer, QKEY, Space};
use crate::values::{Error, Rc, Refused, Result, Ud};

/// A port on which peers ask for reliable connections or, as `Listener<Ud>`, for a UD queue.
///
/// Up to 1,024 requests wait to be taken. More are dropped, and their senders try again. Dropping
/// the listener refuses those that wait, and leaves alone those that were taken.
#[derive(Debug)]
pub struct Listener<T = Rc> {
    listening: Held<dyn Listening>,
    address: SocketAddr,
    transport: PhantomData<T>,
}

impl Listener<Rc> {
    /// Listens for connections to `device`. An unspecified IP address stands for all that the
    /// device has, and port 0 for any free one.
    ///
    /// # Errors
    ///
    /// [`Error::Address`] if the address is not the device's, and [`Error::Io`] if the port is
    /// taken. Through the kernel, also [`Error::MissingLibrary`] without librdmacm and
    /// [`Error::NoDevice`] without the module `rdma_ucm`.
    #[inline]
    pub fn bind(device: &Device, address: SocketAddr) -> Result<Self> {
        Self::new(device, Space::Connections, address)
    }
}

impl Listener<Ud> {
    /// As [`Listener::bind`], for peers that [look up](super::Connector::look_up) a UD queue. These
    /// ports are apart from those of connections.
    ///
    /// # Errors
    ///
    /// As there.
    #[inline]
    pub fn bind_ud(device: &Device, address: SocketAddr) -> Result<Self> {
        Self::new(device, Space::Datagrams, address)
    }
}

impl<T> Listener<T> {
    fn new(device: &Device, space: Space, address: SocketAddr) -> Result<Self> {
        let listening = with_manager(device, |manager| manager.listen(space, address))?;
        let address = listening.address();
        Ok(Self { listening: Held::new(device, listening), address, transport: PhantomData })
    }

    /// The address that it listens on, with the port that was chosen.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Sleeps until the next request; `None` if `timeout` passes first.
    ///
    /// # Errors
    ///
    /// [`Error::Fatal`] if the device has failed. [`Error::Io`] if the process has no descriptor
    /// left for the request, which is then refused; the listener goes on.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Incoming<T>>> {
        held::wait(self, deadline(timeout), Self::take)
    }

    /// As [`Listener::wait`], for a task of a tokio runtime that has I/O enabled. Dropping the
    /// future loses no request.
    ///
    /// # Errors
    ///
    /// As there.
    #[cfg(feature = "tokio")]
    pub async fn next(&mut self) -> Result<Incoming<T>> {
        held::wait_async(self, Self::take).await
    }

    fn take(&mut self) -> Result<Option<Incoming<T>>> {
        Ok(self.listening.get()?.take()?.map(|(exchange, arrival)| Incoming {
            exchange: Held::new(&self.listening.device, exchange),
            arrival,
            transport: PhantomData,
        }))
    }
}

/// Readable when there may be a request, for an event loop of the caller's. Then call
/// [`Listener::wait`] with a timeout of zero, until it gives `None`.
impl<T> AsFd for Listener<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listening.as_fd()
    }
}

/// A peer's request. It is refused if it is dropped, or if accepting or rejecting it fails.
#[derive(Debug)]
#[must_use = "dropping it refuses the request"]
pub struct Incoming<T = Rc> {
    exchange: Held<dyn Exchange>,
    arrival: Arrival,
    transport: PhantomData<T>,
}

impl<T> Incoming<T> {
    /// The address that the peer asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.arrival.local
    }

    /// The address that the peer says it has.
    pub fn peer_addr(&self) -> SocketAddr {
        self.arrival.peer
    }

    /// What the peer sent with it, padded with zeros to 56 bytes, or for a UD queue to 180.
    pub fn private_data(&self) -> &[u8] {
        &self.arrival.data
    }

    /// Refuses it. The peer gets [`Error::Rejected`], with `private_data`.
    ///
    /// # Errors
    ///
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if `private_data` has more than 148
    /// bytes, or for a UD queue 136.
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        let is_connection = self.arrival.terms.is_some();
        let room = if is_connection { CmRej::PRIVATE_DATA } else { CmSidrRep::PRIVATE_DATA };
        check_fits(private_data, room)?;
        self.exchange.get().map(|exchange| exchange.reject(private_data))
    }

    fn check_on(&self, device: &Device) -> Result<()> {
        if *device != self.exchange.device {
            return Err(Error::invalid("the QP and the listener belong to different devices"));
        }
        Ok(())
    }
}

impl Incoming<Rc> {
    /// Connects `qp` to the peer's and answers, without waiting. Post its receives first.
    ///
    /// The peer cannot receive until it has the answer. So send only after its first message, or
    /// after [`Event::Established`](super::Event::Established). If the peer has given up meanwhile,
    /// the connection's first event is its end.
    ///
    /// # Errors
    ///
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if `private_data` has more than 196
    /// bytes, [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `qp` is on another device,
    /// and as for [`Unconnected::connect_with`]. The queue pair comes back in the error.
    #[allow(clippy::type_complexity, reason = "it is the pair, or the QP back")]
    pub fn accept<R: Tracking>(
        self,
        qp: Unconnected<R>,
        private_data: &[u8],
    ) -> Result<(Qp<Rc, R>, Connection), Refused<Unconnected<R>>> {
        let checked = check_fits(private_data, CmRep::PRIVATE_DATA);
        if let Err(error) = checked.and_then(|()| self.check_on(qp.qp().device())) {
            return Err(Refused::new(error, qp));
        }
        let Arrival { local, peer, terms, data } = self.arrival;
        let terms = terms.expect("a request for a connection has terms");
        let (ours, theirs) = (qp.qp().offer(), terms.offer);
        let (serves, issues) = (ours.serves.min(theirs.issues), ours.issues.min(theirs.serves));
        let qp = qp.connect_on(&terms)?;
        let connection =
            Connection::new(self.exchange, qp.tie(), [local, peer], data, |exchange| {
                exchange.accept(Offer { serves, issues, ..ours }, private_data)
            });
        Ok((qp, connection))
    }
}

impl Incoming<Ud> {
    /// Tells the peer to send to `qp`. No connection comes of it.
    ///
    /// # Errors
    ///
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if `private_data` has more than 136
    /// bytes, and [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `qp` is on another
    /// device or has another Q_Key than [`QKEY`](super::QKEY).
    pub fn accept(mut self, qp: &Qp<Ud>, private_data: &[u8]) -> Result<()> {
        check_fits(private_data, CmSidrRep::PRIVATE_DATA)?;
        self.check_on(qp.device())?;
        if qp.endpoint().key != u64::from(QKEY) {
            return Err(Error::invalid("a UD service's QP must be created with `.qkey(cm::QKEY)`"));
        }
        self.exchange.get()?.accept(qp.offer(), private_data)
    }
}
