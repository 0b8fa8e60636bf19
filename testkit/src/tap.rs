//! What a fabric's capture shows of the wire.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use mlx5_sim::Fabric;

/// Opcodes of the InfiniBand base transport header.
pub mod opcode {
    /// A send of one packet.
    pub const SEND_ONLY: u8 = 0x04;
    /// The first packet of a longer write.
    pub const WRITE_FIRST: u8 = 0x06;
    /// A packet between its first and its last.
    pub const WRITE_MIDDLE: u8 = 0x07;
    /// Its last packet.
    pub const WRITE_LAST: u8 = 0x08;
    /// A write of one packet.
    pub const WRITE_ONLY: u8 = 0x0a;
    /// A request to read.
    pub const READ: u8 = 0x0c;
    /// An ACK or a NAK.
    pub const ACKNOWLEDGE: u8 = 0x11;
}

/// The Ethernet, IPv4 and UDP headers.
const BEFORE_BTH: usize = 14 + 20 + 8;

/// A capture in memory. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Tap(Arc<Mutex<Vec<u8>>>);

impl Write for Tap {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Tap {
    /// Starts to capture.
    pub fn on(fabric: &Fabric) -> Self {
        let tap = Self::default();
        fabric.start_capture(tap.clone()).unwrap();
        tap
    }

    /// The pcap file, up to when the fabric was last idle.
    pub fn file(&self) -> Vec<u8> {
        self.0.lock().unwrap().clone()
    }

    /// The UDP payloads.
    pub fn datagrams(&self) -> Vec<Vec<u8>> {
        let file = self.file();
        let mut rest = &file[24..];
        let next = || {
            let (header, after) = rest.split_first_chunk::<16>()?;
            let frame;
            (frame, rest) = after.split_at(u32::from_le_bytes(header.as_chunks().0[2]) as usize);
            Some(frame[BEFORE_BTH..].to_vec())
        };
        std::iter::from_fn(next).collect()
    }

    /// The opcode and PSN of each packet.
    pub fn packets(&self) -> Vec<(u8, u32)> {
        let header = |bth: Vec<u8>| (bth[0], u32::from_be_bytes([0, bth[9], bth[10], bth[11]]));
        self.datagrams().into_iter().map(header).collect()
    }
}
