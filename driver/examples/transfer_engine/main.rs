//! A transfer engine for a paged cache, such as the KV cache of a language model.
//!
//! The sink asks for sequences, and says which of its pages are to hold each. The source writes
//! them over two devices at once, with a notice on each, and if one connection fails it carries on
//! over the other. The sink checks every byte.
//!
//! ```text
//! cargo run --example transfer_engine -- source --fail-after 10 &     # on the model
//! cargo run --example transfer_engine -- sink
//!
//! transfer_engine source --devices mlx5_0 mlx5_1 --address 192.0.2.1:18516     # on two hosts
//! transfer_engine sink   --devices mlx5_0 mlx5_1 --address 192.0.2.1:18516
//! ```

#![forbid(unsafe_code)]

mod cache;
mod control;
mod rail;
mod sink;
mod source;

use std::net::SocketAddr;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use tokio::net::{TcpListener, TcpStream};

use crate::control::Control;

/// Moves the pages of a cache between two processes, over two devices.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    role: Role,
    /// Where the source listens for the sink, on TCP
    #[arg(long, global = true, default_value = "127.0.0.1:18516")]
    address: SocketAddr,
    /// The two devices; each connects to the other process's in the same position
    #[arg(long, global = true, num_args = 2, default_values = ["sim,udp", "sim,udp"])]
    devices: Vec<String>,
}

#[derive(Subcommand)]
enum Role {
    /// Waits for one sink, and sends what it asks for
    Source {
        /// Breaks the first connection after posting this many sequences
        #[arg(long, value_name = "COUNT")]
        fail_after: Option<u64>,
    },
    /// Fetches sequences and checks them
    Sink {
        /// How many
        #[arg(long, default_value_t = 48)]
        sequences: u64,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Args { role, address, devices } = Args::parse();
    let devices = [&*devices[0], &*devices[1]];
    match role {
        Role::Source { fail_after } => {
            let listener = TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen on {address}"))?;
            println!("listening on {}", listener.local_addr()?);
            let control = Control::new(listener.accept().await?.0)?;
            source::run(devices, control, fail_after).await
        }
        Role::Sink { sequences } => {
            let stream = TcpStream::connect(address)
                .await
                .with_context(|| format!("no source answers at {address}"))?;
            sink::run(devices, Control::new(stream)?, sequences).await
        }
    }
}
