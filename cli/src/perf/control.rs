//! The conversation between the two ends: one line of JSON for each message.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::plan::Plan;
use super::report::Row;

/// Changes whenever the messages do.
pub(super) const VERSION: u32 = 1;
/// Room for the endpoints of the most QPs.
const LONGEST_LINE: u64 = 16 << 20;
/// How long the other end may take over anything but a measurement.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Hello {
        version: u32,
        plan: Plan,
    },
    /// The byte forms of an end's QPs and of its target memory.
    Addresses {
        endpoints: Vec<Vec<u8>>,
        target: Vec<u8>,
    },
    /// The server is ready for the next size.
    Ready,
    Measured(Row),
    /// The sender gives up, for this reason.
    Failed(String),
}

#[derive(Debug)]
pub(super) struct Control(BufReader<Socket>);

impl Control {
    pub(super) fn new(stream: impl Into<Socket>) -> io::Result<Self> {
        let socket = stream.into();
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_keepalive(true)?;
        Ok(Self(BufReader::new(socket)))
    }

    pub(super) fn send(&mut self, message: &Message) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.0.get_mut().write_all(line.as_bytes()).context("cannot write to the other end")
    }

    pub(super) fn receive(&mut self) -> Result<Message> {
        let mut line = Vec::new();
        let read = self.0.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
        ensure!(read.context("the other end does not answer")? > 0, "the other end has gone");
        match serde_json::from_slice(&line)
            .context("the other end is not this version of mlx5 perf")?
        {
            Message::Failed(reason) => bail!("the other end failed: {reason}"),
            message => Ok(message),
        }
    }

    /// Whether [`Control::receive`] has something to say. It does not wait.
    pub(super) fn is_pending(&mut self) -> io::Result<bool> {
        self.0.get_ref().set_nonblocking(true)?;
        let pending = self.fill();
        self.0.get_ref().set_nonblocking(false).map(|()| pending)
    }

    /// Sleeps, for however long it takes, until [`Control::receive`] has something to say.
    pub(super) fn wait(&mut self) {
        while !self.fill() {}
    }

    fn fill(&mut self) -> bool {
        let nothing = |error: io::Error| {
            matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        };
        !self.0.fill_buf().is_err_and(nothing)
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
