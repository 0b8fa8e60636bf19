//! The connection manager for queue pairs that the caller moves from state to state itself, such as
//! those of [`raw`](crate::raw). No call waits: each handle is a descriptor that is readable while
//! there may be something to `take`.
//!
//! | The client | The server |
//! |---|---|
//! | [`Manager::call`] | [`Manager::listen`], and takes an [`Arrival`] |
//! | Takes [`Step::Accepted`], and connects its QP on those [`Terms`] | Connects its QP on the arrival's, and calls [`Exchange::accept`] |
//! | [`Exchange::establish`] | Takes [`Step::Established`] |
//!
//! ```
//! use mlx5::cm::external::{Manager, Space, Step};
//!
//! let device = mlx5::Device::open("sim,roce")?;
//! let manager = Manager::new(&device)?;
//! let ip = std::net::IpAddr::from(device.port()?.default_gid().unwrap().gid);
//! let mut request = manager.request(Space::Connections, (ip, 7471).into())?;
//! request.offer.number = mlx5::prm::u24::new(0x123);
//! let mut exchange = manager.call(&request)?;
//! let answer = loop {
//!     if let Some(step) = exchange.take()? {
//!         break step;
//!     }
//! };
//! assert!(matches!(answer, Step::Rejected(..))); // Nothing listens there.
//! # Ok::<(), mlx5::Error>(())
//! ```

use std::fmt::Debug;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use mlx5_prm::{CmRej, CmRep, CmReq, CmSidrRep, CmSidrReq, Field, u3, u4, u5, u20};

use super::held::{Held, check_fits, with_manager};
use super::own::Own;
use crate::backend::cm;
use crate::device::Device;
use crate::values::cm::Call;
pub use crate::values::cm::{Arrival, Offer, Space, Step, Terms, Way};
use crate::values::{Gid, Result};

/// A device's connection manager. Where that is the driver's own, it runs while this exists, and so
/// refuses requests for ports that nothing listens on.
#[derive(Debug)]
pub struct Manager(Held<dyn Debug + Send + Sync>);

/// What to ask of whom. Start from [`Manager::request`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Request {
    /// Whether it asks for a connection or for a UD queue.
    pub space: Space,
    /// The listener's address.
    pub to: SocketAddr,
    /// Our address, of the same family. By default it is that of our GID. Port 0 is any free one.
    pub from: Option<SocketAddr>,
    /// The GID and LID of the listener's port, if `to` does not lead there by itself. The kernel's
    /// manager ignores it, and finds the port by its routes.
    pub via: Option<(Gid, u16)>,
    /// The GID to send from. By default it is the port's [default](crate::Port::default_gid).
    pub gid_index: Option<u8>,
    /// What both ends are to use.
    pub way: Way,
    /// Our queue pair.
    pub offer: Offer,
    /// Up to 56 bytes, or for a UD queue 180.
    pub private_data: Vec<u8>,
    /// How long a silent peer is asked, up to about 70 seconds.
    pub timeout: Duration,
}

impl Manager {
    /// Starts the driver's own manager, unless the kernel has one.
    ///
    /// # Errors
    ///
    /// If the port has no address, or its QP 1 cannot be created.
    #[inline]
    pub fn new(device: &Device) -> Result<Self> {
        let running = match device.backend()?.connection_manager() {
            Some(_) => Box::new(()),
            None => Own(device).keep()?,
        };
        Ok(Self(Held::new(device, running)))
    }

    /// Listens at `address`.
    ///
    /// # Errors
    ///
    /// As for [`cm::Listener::bind`](super::Listener::bind).
    #[inline]
    pub fn listen(&self, space: Space, address: SocketAddr) -> Result<Listener> {
        let listening = with_manager(&self.0.device, |manager| manager.listen(space, address))?;
        Ok(Listener { listening: Held::new(&self.0.device, listening), space })
    }

    /// A request with the port's MTU and default partition, seven retries and an acknowledgement
    /// timeout of half a second. Fill in at least the number in its `offer`.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn request(&self, space: Space, to: SocketAddr) -> Result<Request> {
        let port = self.0.device.port()?;
        let way = Way {
            mtu: port.active_mtu,
            pkey: port.pkeys.first().copied().unwrap_or(u16::MAX),
            service_level: u4::new(0),
            traffic_class: 0,
            flow_label: u20::new(0),
            ack_timeout: u5::new(17),
            retries: u3::new(7),
        };
        Ok(Request {
            space,
            to,
            from: None,
            via: None,
            gid_index: None,
            way,
            offer: Offer::default(),
            private_data: Vec::new(),
            timeout: Duration::from_secs(60),
        })
    }

    /// Starts to ask.
    ///
    /// # Errors
    ///
    /// If the private data is too long, and [`Error::Address`](crate::Error::Address) if there is
    /// no way to the peer.
    #[inline]
    pub fn call(&self, request: &Request) -> Result<Exchange> {
        let (&Request { space, to, via, way, offer, timeout, .. }, device) =
            (request, &self.0.device);
        let data = request.private_data.clone();
        check_fits(&data, room(space, CmReq::PRIVATE_DATA, CmSidrReq::PRIVATE_DATA))?;
        let (from, source) = (device.local_address(request.gid_index)?.0, request.from);
        let (via, lid) = (via.map(|(gid, _)| gid), via.map_or(0, |(_, lid)| lid));
        let call =
            Call { space, from, to, source, via, lid, hop_limit: 64, way, offer, data, timeout };
        let exchange = with_manager(device, |manager| manager.call(call))?;
        Ok(Exchange { exchange: Held::new(device, exchange), space })
    }
}

fn room(space: Space, of_connections: Field, of_datagrams: Field) -> Field {
    if space == Space::Connections { of_connections } else { of_datagrams }
}

/// A port that is listened on. Dropping it refuses the requests that have not been taken.
#[derive(Debug)]
pub struct Listener {
    listening: Held<dyn cm::Listening>,
    space: Space,
}

impl Listener {
    /// The oldest request, if one waits.
    ///
    /// # Errors
    ///
    /// As for [`cm::Listener::wait`](super::Listener::wait).
    pub fn take(&mut self) -> Result<Option<(Exchange, Arrival)>> {
        Ok(self.listening.get()?.take()?.map(|(exchange, arrival)| {
            let exchange = Held::new(&self.listening.device, exchange);
            (Exchange { exchange, space: self.space }, arrival)
        }))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listening.as_fd()
    }
}

/// One request, and the connection that comes of it. Dropping it tells the peer that it is over.
#[derive(Debug)]
#[must_use = "dropping it withdraws, refuses or disconnects"]
pub struct Exchange {
    exchange: Held<dyn cm::Exchange>,
    space: Space,
}

impl Exchange {
    /// Our end's address. That of a request of ours is known once it has been answered.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`](crate::Error::Forked) in a child of `fork`.
    pub fn local_addr(&mut self) -> Result<SocketAddr> {
        Ok(self.exchange.get()?.address())
    }

    /// The next step, if there is one.
    ///
    /// # Errors
    ///
    /// If the device has failed, or the kernel finds no way to the peer.
    pub fn take(&mut self) -> Result<Option<Step>> {
        self.exchange.get()?.take()
    }

    /// Answers an [`Arrival`], once our queue pair can receive.
    ///
    /// # Errors
    ///
    /// If `private_data` has more than 196 bytes, or for a UD queue 136, and if the peer has withdrawn.
    pub fn accept(&mut self, offer: Offer, private_data: &[u8]) -> Result<()> {
        check_fits(private_data, room(self.space, CmRep::PRIVATE_DATA, CmSidrRep::PRIVATE_DATA))?;
        self.exchange.get()?.accept(offer, private_data)
    }

    /// Refuses an [`Arrival`], or the peer's answer in [`Step::Accepted`].
    ///
    /// # Errors
    ///
    /// If `private_data` has more than 148 bytes, or for a UD queue 136.
    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        check_fits(private_data, room(self.space, CmRej::PRIVATE_DATA, CmSidrRep::PRIVATE_DATA))?;
        self.exchange.get().map(|exchange| exchange.reject(private_data))
    }

    /// Answers [`Step::Accepted`], once our queue pair can receive.
    ///
    /// # Errors
    ///
    /// If the peer has withdrawn.
    pub fn establish(&mut self) -> Result<()> {
        self.exchange.get()?.establish()
    }

    /// Asks to end an established connection, or answers [`Step::Disconnected`]. Fail the queue
    /// pair first. In any other state it does nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`](crate::Error::Forked) in a child of `fork`.
    pub fn disconnect(&mut self) -> Result<()> {
        self.exchange.get().map(|exchange| exchange.disconnect())
    }
}

impl AsFd for Exchange {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.exchange.as_fd()
    }
}
