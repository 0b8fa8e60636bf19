//! Packet captures in the classic pcap format.

use std::io::{self, BufWriter, Write};
use std::net::SocketAddrV4;
use std::time::Duration;

use super::packet::Packet;
use super::roce;
use crate::log::contain;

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
        const VERSION_2_4: u32 = 4 << 16 | 2;
        const ETHERNET: u32 = 1;
        let mut out = BufWriter::new(Output(out));
        let header = [NANOSECOND_MAGIC, VERSION_2_4, 0, 0, u16::MAX.into(), ETHERNET];
        let result = out.write_all(header.map(u32::to_le_bytes).as_flattened());
        Self { out, result }
    }

    pub(crate) fn record(&mut self, now: Duration, packet: &Packet) {
        const IPV4: [u8; 2] = [0x08, 0x00];
        if self.result.is_err() {
            return;
        }
        let route = packet.route;
        let [from, to] = [route.from, route.to].map(|end| SocketAddrV4::new(end.0, roce::PORT));
        let datagram = roce::encode(packet, from, to);
        let headers = roce::ip_headers(from, to, datagram.len());
        let frame = [&route.to.mac()[..], &route.from.mac(), &IPV4, &headers, &datagram].concat();
        let record =
            [now.as_secs() as u32, now.subsec_nanos(), frame.len() as u32, frame.len() as u32];
        self.result = (self.out.write_all(record.map(u32::to_le_bytes).as_flattened()))
            .and_then(|()| self.out.write_all(&frame));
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
