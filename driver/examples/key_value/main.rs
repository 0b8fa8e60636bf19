//! A key-value service: one tokio task for each connection, all on one CQ, and no copy of a message.
//!
//! ```text
//! cargo run --release --example key_value -- serve
//! cargo run --release --example key_value -- ask 127.x.y.z:7471 --connections 1000
//! ```

#![forbid(unsafe_code)]

mod client;
mod protocol;
mod server;

use std::net::SocketAddr;

use anyhow::Result;
use clap::{Parser, Subcommand};
use mlx5::{Device, Pd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Either end of a key-value service.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    role: Role,
    /// The device, which must be on RoCE
    #[arg(long, global = true, default_value = "sim,udp")]
    device: String,
}

#[derive(Subcommand)]
enum Role {
    /// Keep the values
    Serve {
        /// The port to listen on
        #[arg(long, default_value_t = 7471)]
        port: u16,
        /// Stop when this many connections have come and gone
        #[arg(long)]
        connections: Option<u64>,
    },
    /// Store values, fetch them again and compare
    Ask {
        /// The server
        address: SocketAddr,
        /// How many connections to use at once
        #[arg(long, default_value_t = 100)]
        connections: u32,
        /// How many values each of them stores
        #[arg(long, default_value_t = 10)]
        rounds: u64,
    },
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { role, device } = Args::parse();
    // A connection that is being waited for takes two descriptors.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let pd = Pd::new(&Device::open(&device)?)?;
    match role {
        Role::Serve { port, connections } => server::run(pd, port, connections).await,
        Role::Ask { address, connections, rounds } => {
            client::run(pd, address, connections, rounds).await
        }
    }
}
