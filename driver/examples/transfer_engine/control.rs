//! What the two processes tell each other over TCP, as lines of JSON.

use anyhow::{Context, Result};
use mlx5::replay::Receipt;
use mlx5::{Endpoint, RemoteSlice};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// From both, once for each rail.
    Hello { endpoint: Endpoint, cache: RemoteSlice },
    /// From the sink.
    Want(Want),
    /// From the source, which needs a receipt for that rail.
    Failed { rail: usize },
    /// The sink's answer.
    Receipt(Receipt),
    /// From the sink when it has everything, and then from the source when it knows so too.
    Done,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Want {
    pub(crate) sequence: u64,
    /// Where in the sink's cache it is to go.
    pub(crate) pages: Vec<u64>,
}

pub(crate) struct Control(Lines<BufReader<TcpStream>>);

impl Control {
    pub(crate) fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream).lines()))
    }

    pub(crate) async fn send(&mut self, note: &Note) -> Result<()> {
        let line = serde_json::to_string(note)? + "\n";
        Ok(self.0.get_mut().write_all(line.as_bytes()).await?)
    }

    /// Loses nothing if it is cancelled.
    pub(crate) async fn receive(&mut self) -> Result<Note> {
        let line = self.0.next_line().await?.context("the other process has gone")?;
        serde_json::from_str(&line).context("the other process is no transfer engine")
    }
}
