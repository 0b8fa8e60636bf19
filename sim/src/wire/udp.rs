//! The socket through which a function reaches functions in other processes.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle, Thread};

use rustix::net::{
    AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType, bind, recvfrom, shutdown,
    socket_with, sockopt,
};

use super::packet::{Address, MANAGER_LID, Packet};
use super::{ip, roce};

/// LIDs below these belong to functions without a socket; those above are multicast.
pub(crate) const SOCKET_LIDS: Range<u16> = 0x1000..MANAGER_LID;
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
    /// A free address in 127.88.0.0/16. The function sends over the loopback interface only.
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

/// Where a function's sockets put what they receive.
#[derive(Clone)]
struct Intake {
    local: SocketAddrV4,
    arrivals: SyncSender<Packet>,
    bad_datagrams: Arc<AtomicU64>,
    /// Is woken for every packet.
    fabric: Option<Thread>,
}

/// A bound socket, and the thread that empties it so that the kernel's buffer seldom fills.
struct Reader {
    socket: UdpSocket,
    thread: Option<JoinHandle<()>>,
    stopping: Arc<AtomicBool>,
}

impl Reader {
    /// For a socket that is bound to `bound`.
    fn start(socket: UdpSocket, bound: SocketAddrV4, intake: Intake) -> io::Result<Self> {
        // The kernel grants as much of this as its limit allows.
        sockopt::set_socket_recv_buffer_size(&socket, 8 << 20)?;
        let stopping = Arc::<AtomicBool>::default();
        let (own, stop) = (socket.try_clone()?, Arc::clone(&stopping));
        let thread = thread::Builder::new().name("mlx5-sim-udp".into()).spawn(move || {
            // Longer than any packet, so that one cut short here fails its CRC.
            let mut datagram = [0; 4352];
            while !stop.load(Ordering::Relaxed) {
                // Unlike the standard library's, this call survives the socket's shutdown.
                let Ok((len, _, Some(from))) = recvfrom(&own, &mut datagram, RecvFlags::empty())
                else {
                    continue;
                };
                let from = SocketAddrV4::try_from(from)
                    .ok()
                    .filter(|from| may_talk(*intake.local.ip(), *from.ip()));
                // A function has had its own multicast already.
                if bound != intake.local && from == Some(intake.local) {
                    continue;
                }
                match from.and_then(|from| roce::decode(&datagram[..len], from, bound)) {
                    // A packet that finds the backlog full is lost, as on any wire.
                    Some(packet) => _ = intake.arrivals.try_send(packet),
                    None => _ = intake.bad_datagrams.fetch_add(1, Ordering::Relaxed),
                }
                intake.fabric.iter().for_each(Thread::unpark);
            }
        })?;
        Ok(Self { socket, thread: Some(thread), stopping })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        // Linux reports an error for a socket with no peer, but wakes the reader all the same.
        let _ = shutdown(&self.socket, Shutdown::Read);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A function's second socket, for multicast. It is opened when a QP first joins a group.
pub(crate) struct GroupSocket {
    intake: Intake,
    reader: Option<Reader>,
}

impl GroupSocket {
    /// Joins [`Address::GROUPS`], on the interface that has the function's address and no other.
    pub(crate) fn open(&mut self) -> io::Result<()> {
        if self.reader.is_none() {
            let local = self.intake.local;
            let groups = SocketAddrV4::new(Address::GROUPS.0, local.port());
            let socket =
                socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
            // Every function of the machine binds the same address.
            sockopt::set_socket_reuseaddr(&socket, true)?;
            bind(&socket, &groups)?;
            let socket = UdpSocket::from(socket);
            socket.join_multicast_v4(groups.ip(), local.ip())?;
            self.reader = Some(Reader::start(socket, groups, self.intake.clone())?);
        }
        Ok(())
    }
}

/// A function's own socket.
pub(crate) struct Socket {
    reader: Reader,
    local: SocketAddrV4,
    intake: Intake,
    arrivals: Receiver<Packet>,
}

impl Socket {
    /// `fabric` is woken for every packet.
    pub(crate) fn bind(options: Udp, fabric: Option<Thread>) -> io::Result<Self> {
        let (socket, local) = options.bind()?;
        let (sender, arrivals) = mpsc::sync_channel(BACKLOG);
        let intake = Intake { local, arrivals: sender, bad_datagrams: Arc::default(), fabric };
        Ok(Self { reader: Reader::start(socket, local, intake.clone())?, local, intake, arrivals })
    }

    /// What it receives comes out of [`Socket::receive`] too.
    pub(crate) fn group_socket(&self) -> GroupSocket {
        GroupSocket { intake: self.intake.clone(), reader: None }
    }

    pub(crate) fn address(&self) -> Address {
        Address(*self.local.ip())
    }

    pub(crate) fn local(&self) -> SocketAddrV4 {
        self.local
    }

    pub(crate) fn bad_datagrams(&self) -> u64 {
        self.intake.bad_datagrams.load(Ordering::Relaxed)
    }

    pub(crate) fn may_send_to(&self, peer: Ipv4Addr) -> bool {
        may_talk(*self.local.ip(), peer)
    }

    pub(crate) fn send(&self, packet: &Packet) {
        let to = SocketAddrV4::new(packet.route.to.0, self.local.port());
        let may_leave = match packet.route.to {
            // So the multicast of a function with a loopback address stays on this machine.
            Address::GROUPS => {
                sockopt::set_ip_multicast_if(&self.reader.socket, self.local.ip()).is_ok()
            }
            _ => self.may_send_to(*to.ip()),
        };
        if may_leave {
            // A packet that cannot leave is lost, as on any wire.
            let _ = self.reader.socket.send_to(&roce::encode(packet, self.local, to), to);
        }
    }

    pub(crate) fn receive(&self) -> Option<Packet> {
        self.arrivals.try_recv().ok()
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
