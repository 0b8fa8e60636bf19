//! Packet captures in the classic pcap format.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use zerocopy::{Immutable, IntoBytes};

use super::packet::Packet;
use super::{ip, roce};
use crate::log::contain;

/// In the host's byte order, which readers learn from the magic number.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct FileHeader {
    magic: u32,
    version: [u16; 2],
    reserved: [u32; 2],
    longest_frame: u32,
    link_type: u32,
}

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct FrameHeader {
    seconds: u32,
    nanoseconds: u32,
    captured_len: u32,
    len: u32,
}

/// The user's writer, whose panic is an error.
struct Output(Box<dyn Write + Send>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        contain(|| self.0.write(bytes).map(|count| count.min(bytes.len()))).ok_or_else(panicked)?
    }

    fn flush(&mut self) -> io::Result<()> {
        contain(|| self.0.flush()).ok_or_else(panicked)?
    }
}

fn panicked() -> io::Error {
    io::Error::other("the capture's writer panicked")
}

/// Writes each packet as a RoCE v2 frame over IPv4, whatever the link layer of its function.
pub(crate) struct Capture {
    out: BufWriter<Output>,
    /// The first failure, which ends the capture.
    result: io::Result<()>,
}

impl Capture {
    pub(crate) fn new(out: Box<dyn Write + Send>) -> Self {
        const NANOSECOND_MAGIC: u32 = 0xa1b2_3c4d;
        const ETHERNET: u32 = 1;
        let mut out = BufWriter::new(Output(out));
        let header = FileHeader {
            magic: NANOSECOND_MAGIC,
            version: [2, 4],
            reserved: [0; 2],
            longest_frame: u16::MAX.into(),
            link_type: ETHERNET,
        };
        let result = out.write_all(header.as_bytes());
        Self { out, result }
    }

    pub(crate) fn record(&mut self, now: Duration, packet: &Packet) {
        if self.result.is_err() {
            return;
        }
        let [from, to] = ip::sockets(&packet.route);
        let frame = ip::frame(&packet.route, &roce::encode(packet, from, to));
        let (seconds, len) = (now.as_secs() as u32, frame.len() as u32);
        let header =
            FrameHeader { seconds, nanoseconds: now.subsec_nanos(), captured_len: len, len };
        self.result =
            self.out.write_all(header.as_bytes()).and_then(|()| self.out.write_all(&frame));
    }

    pub(crate) fn flush(&mut self) {
        if self.result.is_ok() {
            self.result = self.out.flush();
        }
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.flush();
        self.result
    }
}
