//! What a fabric's capture shows of the wire.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use mlx5_sim::Fabric;

/// Opcodes of the InfiniBand base transport header.
pub(crate) mod opcode {
    pub(crate) const SEND_ONLY: u8 = 0x04;
    pub(crate) const WRITE_FIRST: u8 = 0x06;
    pub(crate) const WRITE_MIDDLE: u8 = 0x07;
    pub(crate) const WRITE_LAST: u8 = 0x08;
    pub(crate) const WRITE_ONLY: u8 = 0x0a;
    pub(crate) const READ: u8 = 0x0c;
    pub(crate) const ACKNOWLEDGE: u8 = 0x11;
}

/// The Ethernet, IPv4 and UDP headers.
const BEFORE_BTH: usize = 14 + 20 + 8;

#[derive(Clone, Default)]
pub(crate) struct Tap(Arc<Mutex<Vec<u8>>>);

impl Write for Tap {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Tap {
    pub(crate) fn on(fabric: &Fabric) -> Self {
        let tap = Self::default();
        fabric.start_capture(tap.clone()).unwrap();
        tap
    }

    /// The pcap file, up to when the fabric was last idle.
    pub(crate) fn file(&self) -> Vec<u8> {
        self.0.lock().unwrap().clone()
    }

    /// The UDP payloads.
    pub(crate) fn datagrams(&self) -> Vec<Vec<u8>> {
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
    pub(crate) fn packets(&self) -> Vec<(u8, u32)> {
        let header = |bth: Vec<u8>| (bth[0], u32::from_be_bytes([0, bth[9], bth[10], bth[11]]));
        self.datagrams().into_iter().map(header).collect()
    }
}
