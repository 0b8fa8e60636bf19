//! RDMA CM: finding a peer by its socket address, with no channel of the program's own.
//!
//! It talks to any program that uses librdmacm. Through the kernel it uses that library too. On
//! VFIO and the model it is the driver's own, on a thread that runs while the device has a listener
//! or a connection.
//!
//! | Start with | To |
//! |---|---|
//! | [`Listener`], [`Incoming`] | Accept or reject the requests that come to a port |
//! | [`Connector`] | Ask for a connection, or for a UD queue |
//! | [`Connection`] | Disconnect, and hear when the peer does |
//! | [`external`] | Do all that for a queue pair that you create and connect yourself |
//!
//! ```
//! use std::net::SocketAddr;
//! use mlx5::cm::{Connector, Event, Listener};
//! use mlx5::{Cq, Device, Pd, QpBuilder};
//!
//! let new_qp = |device: &Device| {
//!     QpBuilder::rc(&Pd::new(device)?, &Cq::new(device, 256)?).create_send_only()
//! };
//! let (server, client) = (Device::open("sim,roce")?, Device::open("sim,roce")?);
//! let ip = server.port()?.default_gid().unwrap().gid.into();
//! let mut listener = Listener::bind(&server, SocketAddr::new(ip, 7471))?;
//!
//! let (connector, qp) = (Connector::new(listener.local_addr()), new_qp(&client)?);
//! let asking = std::thread::spawn(move || connector.private_data(b"hello").connect(qp));
//!
//! let incoming = listener.wait(None)?.unwrap();
//! assert!(incoming.private_data().starts_with(b"hello"));
//! let (_qp, mut connection) = incoming.accept(new_qp(&server)?, b"welcome")?;
//! assert_eq!(connection.wait(None)?, Some(Event::Established));
//!
//! let (_qp, other_end) = asking.join().unwrap()?;
//! assert!(other_end.private_data().starts_with(b"welcome"));
//! drop(other_end);
//! assert_eq!(connection.wait(None)?, Some(Event::Disconnected));
//! # Ok::<(), mlx5::Error>(())
//! ```

mod connection;
mod connector;
pub mod external;
mod held;
mod listener;
mod own;

pub use connection::{Connection, Event};
pub use connector::Connector;
pub use listener::{Incoming, Listener};
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use own::exercise;

pub use crate::values::cm::QKEY;

static_assertions::assert_impl_all!((Listener, Incoming, Connector, Connection): Send, Sync);
