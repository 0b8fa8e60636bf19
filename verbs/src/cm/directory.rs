//! How a client finds the model that listens on a port of this machine.
//!
//! Each process has a model with an address of its own, yet programs expect to meet at 127.0.0.1.
//! So a process that binds a port there holds an abstract Unix socket named after the port, and
//! tells whoever connects to it its model's GID. The kernel keeps the name unique, keeps it within
//! the network namespace, and frees it when the process ends.

use std::io::ErrorKind::{ConnectionRefused, ConnectionReset, UnexpectedEof, WouldBlock};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use mlx5::Gid;
use mlx5::cm::external::Space;
use rustix::net::{SendFlags, Shutdown, send, shutdown};

/// How long the holder of a port may take to answer. It may be stopped in a debugger.
const PATIENCE: Duration = Duration::from_secs(10);

fn name(space: Space, port: u16) -> io::Result<SocketAddr> {
    let space = if space == Space::Connections { "tcp" } else { "udp" };
    SocketAddr::from_abstract_name(format!("mlx5-run/{space}/{port}"))
}

/// A port of this machine. Its descriptor is readable while a client waits for an answer.
#[derive(Debug)]
pub(super) struct Claim(UnixListener);

impl Claim {
    pub(super) fn new(space: Space, port: u16) -> io::Result<Self> {
        let socket = UnixListener::bind_addr(&name(space, port)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// Tells the clients that wait where the listener is, or else that there is none yet.
    pub(super) fn answer(&self, listener: Option<Gid>) {
        while let Ok((client, _)) = self.0.accept() {
            if let Some(gid) = listener {
                _ = send(client, &gid.0, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
            }
        }
    }
}

impl AsFd for Claim {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Claim {
    /// A child of `fork` may still have the socket, and would not answer.
    fn drop(&mut self) {
        _ = shutdown(&self.0, Shutdown::Both);
    }
}

/// Asks for the listener's GID, if there is a listener. It fails if the holder of the port does not
/// answer. The asker must not hold the lock, which its own answers need.
pub(super) fn look_up(space: Space, port: u16) -> io::Result<Option<Gid>> {
    let mut gid = Gid::default();
    let answer = UnixStream::connect_addr(&name(space, port)?).and_then(|mut holder| {
        holder.set_read_timeout(Some(PATIENCE))?;
        holder.read_exact(&mut gid.0)
    });
    match answer.map_err(|error| (error.kind(), error)) {
        Ok(()) => Ok(Some(gid)),
        Err((ConnectionRefused | ConnectionReset | UnexpectedEof, _)) => Ok(None),
        Err((WouldBlock, _)) => Err(io::Error::from_raw_os_error(libc::ETIMEDOUT)),
        Err((_, error)) => Err(error),
    }
}
