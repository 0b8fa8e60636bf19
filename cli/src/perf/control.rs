//! The conversation between the two ends: one line of JSON for each message.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::figures::Row;
use super::plan::Plan;

/// Changes whenever the messages do.
pub(super) const VERSION: u32 = 2;
/// Room for the endpoints of the most QPs.
const LONGEST_LINE: u64 = 16 << 20;
/// How long the other end may take over anything but a measurement.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Hello {
        version: u32,
        plan: Plan,
    },
    Addresses(Addresses),
    /// The sender is ready for the next size.
    Ready,
    /// The sender has finished, after this many messages in all.
    Measured {
        row: Row,
        sent: u64,
    },
    /// The sender has nothing in flight, and misses this many of the other end's messages.
    Done {
        lost: u64,
    },
    /// The sender gives up, for this reason.
    Failed(String),
}

/// Where an end's queues and memory are.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Addresses {
    /// The byte forms of its QPs.
    pub(super) endpoints: Vec<Vec<u8>>,
    /// The byte form of its target memory.
    pub(super) target: Vec<u8>,
    /// The number of its shared receive queue.
    pub(super) srq: Option<u32>,
    /// Where its connection manager listens.
    pub(super) listener: Option<SocketAddr>,
}

#[derive(Debug)]
pub(super) struct Control {
    socket: BufReader<Socket>,
    /// A message that came while this end was still measuring.
    early: Option<Message>,
}

impl Control {
    pub(super) fn new(stream: impl Into<Socket>) -> io::Result<Self> {
        let socket = stream.into();
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_keepalive(true)?;
        if socket.local_addr()?.as_socket().is_some() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self { socket: BufReader::new(socket), early: None })
    }

    /// The other end's address, unless it is in this process.
    pub(super) fn peer_ip(&self) -> Option<IpAddr> {
        Some(self.socket.get_ref().peer_addr().ok()?.as_socket()?.ip())
    }

    pub(super) fn send(&mut self, message: &Message) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.socket.get_mut().write_all(line.as_bytes()).context("cannot write to the other end")
    }

    pub(super) fn receive(&mut self) -> Result<Message> {
        self.early.take().map_or_else(|| self.read(), Ok)
    }

    fn read(&mut self) -> Result<Message> {
        let mut line = Vec::new();
        let read = self.socket.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
        ensure!(read.context("the other end does not answer")? > 0, "the other end has gone");
        match serde_json::from_slice(&line)
            .context("the other end is not this version of mlx5 perf")?
        {
            Message::Failed(reason) => bail!("the other end failed: {reason}"),
            message => Ok(message),
        }
    }

    /// Whether [`Control::receive`] has a message. It does not wait, and fails if the other end has.
    pub(super) fn is_pending(&mut self) -> Result<bool> {
        if self.early.is_some() {
            return Ok(true);
        }
        self.socket.get_ref().set_nonblocking(true)?;
        let has_bytes = self.fill();
        self.socket.get_ref().set_nonblocking(false)?;
        if has_bytes {
            self.early = Some(self.read()?);
        }
        Ok(has_bytes)
    }

    /// Sleeps, for however long it takes, until [`Control::receive`] has something to say.
    pub(super) fn wait(&mut self) {
        while self.early.is_none() && !self.fill() {}
    }

    fn fill(&mut self) -> bool {
        let nothing = |error: io::Error| {
            matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        };
        !self.socket.fill_buf().is_err_and(nothing)
    }

    /// Passes on `result`, and tells the other end if it is a failure.
    pub(super) fn conclude<T>(&mut self, result: Result<T>) -> Result<T> {
        // It may be the other end that has gone.
        result.inspect_err(|error| _ = self.send(&Message::Failed(format!("{error:#}"))))
    }
}

pub(super) fn out_of_turn() -> anyhow::Error {
    anyhow::anyhow!("the other end spoke out of turn")
}
