//! Either end of rdma-core's `ibv_rc_pingpong`: how to connect to a peer that runs verbs.
//!
//! ```text
//! cargo run --example rc_pingpong -- -d mlx5_0      # here
//! ibv_rc_pingpong -d mlx5_0 HOST                    # there; on RoCE add -g INDEX
//! ```
//!
//! The stock program sends back whatever it last received, so this one checks every byte.

use std::error::Error;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::ExitCode;

use clap::Parser;
use mlx5::{
    Access, Cq, Device, Endpoint, Gid, LinkLayer, Mtu, Pd, QpBuilder, Region, Request,
    TransportKind,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// `LID:QPN:PSN:GID` in hex, and a NUL.
const GREETING: usize = 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1;
const DONE: &[u8; 5] = b"done\0";
/// With `-c`, the stock server wants a zero at the start of each page.
const PAGE: usize = 4096;
const RECEIVE: u64 = 1;

/// Either end of ibv_rc_pingpong, whose options these are.
#[derive(Parser)]
struct Args {
    /// The server to connect to; without one, wait for a client
    host: Option<String>,
    /// The device
    #[arg(short, default_value = "mlx5_0")]
    device: String,
    /// The TCP port
    #[arg(short, default_value_t = 18515)]
    port: u16,
    /// Bytes in a message
    #[arg(short, default_value_t = 4096)]
    size: usize,
    /// How many exchanges
    #[arg(short = 'n', default_value_t = 1000)]
    rounds: usize,
    /// The path MTU, which both ends must be told
    #[arg(short, default_value_t = 1024)]
    mtu: u32,
    /// The GID index
    #[arg(short)]
    gid_index: Option<u8>,
}

fn greet(stream: &mut TcpStream, own: &Endpoint) -> Result<()> {
    let gid = u128::from_be_bytes(own.gid.0);
    let greeting = format!("{:04x}:{:06x}:{:06x}:{gid:032x}\0", own.lid, own.number, own.psn);
    Ok(stream.write_all(greeting.as_bytes())?)
}

fn hear(stream: &mut TcpStream, mtu: Mtu) -> Result<Endpoint> {
    let mut greeting = [0; GREETING];
    stream.read_exact(&mut greeting)?;
    let fields: Vec<_> = str::from_utf8(&greeting)?.trim_end_matches('\0').split(':').collect();
    let [lid, number, psn, gid] = fields[..] else {
        return Err("the peer is no ibv_rc_pingpong".into());
    };
    let mut peer = Endpoint::new(TransportKind::Rc, u32::from_str_radix(number, 16)?, mtu);
    peer.lid = u16::from_str_radix(lid, 16)?;
    peer.psn = u32::from_str_radix(psn, 16)?;
    peer.gid = Gid(u128::from_str_radix(gid, 16)?.to_be_bytes());
    Ok(peer)
}

fn message(size: usize, round: usize) -> Vec<u8> {
    (0..size).map(|at| if at % PAGE == 0 { 0 } else { (at % 251 + round) as u8 }).collect()
}

fn run(args: &Args) -> Result<()> {
    let device = Device::open(&args.device)?;
    let (pd, mut cq) = (Pd::new(&device)?, Cq::new(&device, 256)?);
    let mtu = Mtu::at_most(args.mtu).ok_or("the least MTU is 256")?;
    let mut builder = QpBuilder::rc(&pd, &cq).mtu(mtu);
    if let Some(index) = args.gid_index {
        builder = builder.gid_index(index);
    }
    let (qp, mut receives) = builder.create()?;
    let outgoing = Region::new(&pd, args.size, Access::empty())?;
    let incoming = Region::new(&pd, args.size, Access::LOCAL_WRITE)?;
    receives.post(incoming.local(), RECEIVE)?;

    let mut own = qp.endpoint();
    // The stock program takes any GID as a request for global route headers.
    if device.port()?.link_layer == LinkLayer::InfiniBand && args.gid_index.is_none() {
        own.gid = Gid::default();
    }
    let mut qp = if let Some(host) = &args.host {
        let mut stream = TcpStream::connect((host.as_str(), args.port))?;
        greet(&mut stream, &own)?;
        let qp = qp.connect(&hear(&mut stream, mtu)?)?;
        stream.write_all(DONE)?;
        qp
    } else {
        let (mut stream, _) = TcpListener::bind((Ipv4Addr::UNSPECIFIED, args.port))?.accept()?;
        let qp = qp.connect(&hear(&mut stream, mtu)?)?;
        greet(&mut stream, &own)?;
        stream.read_exact(&mut [0; DONE.len()])?;
        qp
    };

    // The client sends first, so the server has one message to receive before its first send and
    // none after its last.
    let mut wait_for = |completions| -> Result<()> {
        for _ in 0..completions {
            while cq.poll().next().transpose()?.is_none() {}
        }
        Ok(())
    };
    let is_client = args.host.is_some();
    if !is_client {
        wait_for(1)?;
        receives.post(incoming.local(), RECEIVE)?;
    }
    for round in 0..args.rounds {
        let sent = message(args.size, round);
        outgoing.write(0, &sent)?;
        qp.post(Request::send(outgoing.local()).signalled())?;
        if !is_client && round + 1 == args.rounds {
            wait_for(1)?;
            break;
        }
        wait_for(2)?;
        if incoming.to_vec(0, args.size)? != sent {
            return Err(format!("message {round} came back changed").into());
        }
        receives.post(incoming.local(), RECEIVE)?;
    }
    println!("{} exchanges of {} bytes, all intact", args.rounds, args.size);
    Ok(())
}

fn main() -> ExitCode {
    run(&Args::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
