//! The socket through which a function reaches functions in other processes.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle, Thread};

use rustix::net::{RecvFlags, Shutdown, recvfrom, shutdown};

use super::packet::{Address, Packet};
use super::{ip, roce};

/// LIDs below these belong to functions without a socket; those above are multicast.
pub(crate) const SOCKET_LIDS: Range<u16> = 0x1000..0xc000;
/// Packets that may wait for the fabric's next step.
const BACKLOG: usize = 4096;

/// Where a function listens for functions in other processes; see
/// [`Fabric::add_udp`](crate::Fabric::add_udp).
///
/// ```
/// use mlx5_sim::{Fabric, LinkLayer, Profile, Udp};
///
/// let card = Profile::cx8().with_link_layer(LinkLayer::Ethernet);
/// let function = Fabric::threaded().add_udp(card, Udp::loopback())?;
/// assert!(function.udp_address().is_some_and(|address| address.ip().is_loopback()));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Udp {
    address: Option<Ipv4Addr>,
    port: u16,
}

impl Udp {
    /// A free address in 127.88.0.0/16. The function sends to loopback addresses only.
    pub fn loopback() -> Self {
        Self { address: None, port: ip::PORT }
    }

    /// An address of this machine. If it is not a loopback address, the function accepts packets
    /// from, and sends them to, other hosts. Nothing is authenticated or encrypted.
    pub fn at(address: Ipv4Addr) -> Self {
        Self { address: Some(address), port: ip::PORT }
    }

    /// The port, which all peers must share. The default is RoCE v2's, 4791.
    #[must_use]
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    fn bind(self) -> io::Result<(UdpSocket, SocketAddrV4)> {
        let bind = |address: Ipv4Addr| {
            if !is_unicast(address) || self.port == 0 {
                let message = "a function needs one unicast address and a port that its peers know";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
            let local = SocketAddrV4::new(address, self.port);
            Ok((UdpSocket::bind(local)?, local))
        };
        if let Some(address) = self.address {
            return bind(address);
        }
        // A random choice keeps a new process from inheriting the traffic of one that just ended.
        let mut attempts = (0..64).map(|_| bind(Address::loopback(fastrand::u16(SOCKET_LIDS)).0));
        attempts
            .find(|result| {
                !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
            })
            .unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
    }
}

/// A bound socket, and the thread that empties it so that the kernel's buffer seldom fills.
pub(crate) struct Socket {
    socket: UdpSocket,
    local: SocketAddrV4,
    arrivals: Receiver<Packet>,
    reader: Option<JoinHandle<()>>,
    state: Arc<ReaderState>,
}

#[derive(Default)]
struct ReaderState {
    bad_datagrams: AtomicU64,
    stopping: AtomicBool,
}

impl Socket {
    /// `fabric` is woken for every packet.
    pub(crate) fn bind(options: Udp, fabric: Option<Thread>) -> io::Result<Self> {
        let (socket, local) = options.bind()?;
        // The kernel grants as much of this as its limit allows.
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 8 << 20)?;
        let (sender, arrivals) = mpsc::sync_channel(BACKLOG);
        let state = Arc::<ReaderState>::default();
        let (own, shared) = (socket.try_clone()?, Arc::clone(&state));
        let reader = thread::Builder::new().name("mlx5-sim-udp".into()).spawn(move || {
            // Longer than any packet, so that one cut short here fails its CRC.
            let mut datagram = [0; 4352];
            while !shared.stopping.load(Ordering::Relaxed) {
                // Unlike the standard library's, this call survives the socket's shutdown.
                let Ok((len, _, Some(from))) = recvfrom(&own, &mut datagram, RecvFlags::empty())
                else {
                    continue;
                };
                let from = SocketAddrV4::try_from(from)
                    .ok()
                    .filter(|from| may_talk(*local.ip(), *from.ip()));
                match from.and_then(|from| roce::decode(&datagram[..len], from, local)) {
                    // A packet that finds the backlog full is lost, as on any wire.
                    Some(packet) => _ = sender.try_send(packet),
                    None => _ = shared.bad_datagrams.fetch_add(1, Ordering::Relaxed),
                }
                fabric.iter().for_each(Thread::unpark);
            }
        })?;
        Ok(Self { socket, local, arrivals, reader: Some(reader), state })
    }

    pub(crate) fn address(&self) -> Address {
        Address(*self.local.ip())
    }

    pub(crate) fn local(&self) -> SocketAddrV4 {
        self.local
    }

    pub(crate) fn bad_datagrams(&self) -> u64 {
        self.state.bad_datagrams.load(Ordering::Relaxed)
    }

    pub(crate) fn may_send_to(&self, peer: Ipv4Addr) -> bool {
        may_talk(*self.local.ip(), peer)
    }

    pub(crate) fn send(&self, packet: &Packet) {
        let to = SocketAddrV4::new(packet.route.to.0, self.local.port());
        if self.may_send_to(*to.ip()) {
            // A packet that cannot leave is lost, as on any wire.
            let _ = self.socket.send_to(&roce::encode(packet, self.local, to), to);
        }
    }

    pub(crate) fn receive(&self) -> Option<Packet> {
        self.arrivals.try_recv().ok()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.state.stopping.store(true, Ordering::Relaxed);
        // Linux reports an error for a socket with no peer, but wakes the reader all the same.
        let _ = shutdown(&self.socket, Shutdown::Read);
        let _ = self.reader.take().map(JoinHandle::join);
    }
}

fn is_unicast(address: Ipv4Addr) -> bool {
    !(address.is_unspecified() || address.is_multicast() || address.is_broadcast())
}

fn may_talk(local: Ipv4Addr, peer: Ipv4Addr) -> bool {
    is_unicast(peer) && (peer.is_loopback() || !local.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loopback_function_talks_to_loopback_addresses_only() {
        let (local, documentation) = (Address::loopback(1).0, Ipv4Addr::new(192, 0, 2, 1));
        assert!(may_talk(local, Address::loopback(2).0));
        assert!(!may_talk(local, documentation) && !may_talk(local, Address::NOWHERE.0));
        assert!(may_talk(documentation, Ipv4Addr::new(192, 0, 2, 2)));
    }
}
