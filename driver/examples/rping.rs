//! Either end of rdma-core's `rping`: how to meet a peer that uses RDMA CM.
//!
//! ```text
//! cargo run --example rping -- -s --device mlx5_0      # here
//! rping -c -a ADDRESS -C 10 -V                         # there
//! ```
//!
//! In each ping the client names a buffer, which the server reads, and then another, into which
//! the server writes the same text. The client compares them, as the stock one does with `-V`.

#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use mlx5::cm::{Connection, Connector, Event, Listener};
use mlx5::{
    Access, CompletionKind, Cq, Inline, OpenOptions, Pd, Qp, QpBuilder, RecvQueue, Region,
    RemoteSlice, Request, Wake,
};
use rustix::event::{PollFd, PollFlags, poll};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The most that the stock program sends.
const LONGEST: usize = 64 << 10;

/// Either end of rping, whose short options these are.
#[derive(Parser)]
#[command(group = clap::ArgGroup::new("role").required(true))]
struct Args {
    /// Serve one client
    #[arg(short, group = "role")]
    server: bool,
    /// Be the client
    #[arg(short, group = "role", requires = "address")]
    client: bool,
    /// The server's address [default: all of the device's]
    #[arg(short)]
    address: Option<IpAddr>,
    /// The server's port
    #[arg(short, default_value_t = 7174)]
    port: u16,
    /// How many pings
    #[arg(short = 'C', default_value_t = 10)]
    count: usize,
    /// Bytes in a ping; a stock server needs the same
    #[arg(short = 'S', default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// The device
    #[arg(long, default_value = "mlx5_0")]
    device: String,
    /// On VFIO, the port's own address
    #[arg(long)]
    ip: Option<IpAddr>,
    /// On VFIO, the peer's address and MAC
    #[arg(long, value_name = "IP=MAC", value_parser = neighbour)]
    neighbour: Option<(IpAddr, [u8; 6])>,
}

fn neighbour(text: &str) -> Result<(IpAddr, [u8; 6])> {
    let (ip, mac) = text.split_once('=').context("there is no `=`")?;
    let mac: Result<Vec<_>, _> = mac.split(':').map(|byte| u8::from_str_radix(byte, 16)).collect();
    Ok((ip.parse()?, mac?.try_into().ok().context("a MAC has six bytes")?))
}

/// The one message. From the server it only means "go on".
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Buffer {
    address: U64,
    key: U32,
    len: U32,
}

struct Link {
    qp: Qp,
    connection: Connection,
    cq: Cq,
    receives: RecvQueue,
    inbox: Region,
}

impl Link {
    /// Sleeps until a receive or a read completes; `false` if the peer disconnects first.
    fn wait(&mut self) -> Result<bool> {
        loop {
            for completion in self.cq.poll() {
                // A send is signalled only so that its place in the queue comes back.
                if completion?.kind() != CompletionKind::Send {
                    return Ok(true);
                }
            }
            match self.connection.wait(Some(Duration::ZERO))? {
                Some(Event::Disconnected) => return Ok(false),
                Some(event) => ensure!(event == Event::Established, "the peer is gone: {event:?}"),
                None if self.cq.arm(Wake::Any)? => {
                    let cq = PollFd::from_borrowed_fd(self.cq.descriptor()?, PollFlags::IN);
                    let mut either = [cq, PollFd::new(&self.connection, PollFlags::IN)];
                    rustix::io::retry_on_intr(|| poll(&mut either, None))?;
                }
                None => {}
            }
        }
    }

    fn receive(&mut self) -> Result<Option<RemoteSlice>> {
        if !self.wait()? {
            return Ok(None);
        }
        let mut buffer = Buffer::new_zeroed();
        self.inbox.read(0, buffer.as_mut_bytes())?;
        self.receives.post(self.inbox.local(), 0)?;
        Ok(Some(RemoteSlice::new(buffer.address.get(), buffer.len.get().into(), buffer.key.get())))
    }

    fn send(&mut self, slice: RemoteSlice) -> Result<()> {
        let (address, key, len) = (slice.address(), slice.key(), slice.len() as u32);
        let buffer = Buffer { address: address.into(), key: key.into(), len: len.into() };
        Ok(self.qp.post(Request::send(Inline(buffer.as_bytes())).signalled())?)
    }
}

fn serve(mut link: Link, pd: &Pd) -> Result<()> {
    let (text, mut pings) = (Region::new(pd, LONGEST, Access::LOCAL_WRITE)?, 0);
    while let Some(source) = link.receive()? {
        let local = text.slice(0, source.len())?;
        link.qp.post(Request::read(local, source).signalled())?;
        ensure!(link.wait()?, "the client left during a ping");
        link.send(source)?;
        let sink = link.receive()?.context("the client left during a ping")?;
        link.qp.post(Request::write(local, sink))?;
        link.send(sink)?;
        pings += 1;
    }
    println!("served {pings} pings");
    Ok(())
}

fn ping(mut link: Link, pd: &Pd, count: usize, size: usize) -> Result<()> {
    let source = Region::new(pd, size, Access::REMOTE_READ)?;
    let sink = Region::new(pd, size, Access::REMOTE_WRITE)?;
    for round in 0..count {
        // The stock server takes it for a C string.
        let letters = (1..size).map(|at| b'a' + ((at + round) % 26) as u8);
        let text = Vec::from_iter(letters.chain([0]));
        source.write(0, &text)?;
        for buffer in [&source, &sink] {
            link.send(buffer.remote())?;
            link.receive()?.context("the server left during a ping")?;
        }
        ensure!(sink.to_vec(0, size)? == text, "ping {round} came back changed");
    }
    link.connection.disconnect()?;
    link.connection.wait(None)?;
    println!("{count} pings of {size} bytes, all intact");
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let options = args.ip.into_iter().fold(OpenOptions::new(), OpenOptions::ip_address);
    let options = args.neighbour.into_iter().fold(options, |it, (ip, mac)| it.neighbour(ip, mac));
    let device = options.open(&args.device)?;
    let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 256)?);
    let (qp, mut receives) = QpBuilder::rc(&pd, &cq).create()?;
    let inbox = Region::new(&pd, size_of::<Buffer>(), Access::LOCAL_WRITE)?;
    receives.post(inbox.local(), 0)?;

    let address = SocketAddr::new(args.address.unwrap_or([0; 4].into()), args.port);
    if args.server {
        let mut listener = Listener::bind(&device, address)?;
        let gid = device.port()?.default_gid().context("the port has no address")?.gid;
        let ip = args.address.unwrap_or(gid.into());
        println!("listening on {ip} port {}", listener.local_addr().port());
        let incoming = listener.wait(None)?.context("no client came")?;
        let (qp, connection) = incoming.accept(qp, &[]).map_err(mlx5::Error::from)?;
        serve(Link { qp, connection, cq, receives, inbox }, &pd)
    } else {
        let (qp, connection) = Connector::new(address).connect(qp).map_err(mlx5::Error::from)?;
        ping(Link { qp, connection, cq, receives, inbox }, &pd, args.count, args.size.into())
    }
}
