//! Either end of rdma-core's `ibv_uc_pingpong` or `ibv_xsrq_pingpong`, on our driver.
//!
//! `uc_xrc_pingpong uc|xrc client|server DEVICE ROUNDS BYTES [GID_INDEX]`, with the stock program on
//! the same machine. That sends back whatever it last received, so this one checks every byte.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::{Result, bail, ensure};
use mlx5::{
    Access, Bytes, Cq, Device, Endpoint, Gid, Inbox, Mtu, Pd, PostError, QpBuilder, Region,
    Request, SrqBuilder, TransportKind, XrcDomain, XrcSrqNumber,
};

/// Both are the stock programs' defaults.
const ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 18515);
const MTU: Mtu = Mtu::Bytes1024;

struct End {
    pd: Pd,
    cq: Cq,
    outgoing: Region,
    gid_index: Option<u8>,
    rounds: usize,
    is_client: bool,
    stream: TcpStream,
}

impl End {
    fn placed<T: mlx5::Transport>(&self, builder: QpBuilder<T>) -> QpBuilder<T> {
        self.gid_index.into_iter().fold(builder.mtu(MTU), QpBuilder::gid_index)
    }

    /// Sends `LID:NUMBER..:GID` in hex, and a NUL. Any GID asks for global route headers.
    fn greet(&mut self, own: &Endpoint, numbers: &[u32]) -> Result<()> {
        let gid = self.gid_index.map_or(0, |_| u128::from_be_bytes(own.gid.0));
        let numbers: String = numbers.iter().map(|number| format!("{number:06x}:")).collect();
        Ok(self.stream.write_all(format!("{:04x}:{numbers}{gid:032x}\0", own.lid).as_bytes())?)
    }

    /// The peer's port, and its `N` numbers.
    fn hear<const N: usize>(&mut self, transport: TransportKind) -> Result<(Endpoint, [u32; N])> {
        let mut greeting = vec![0; 5 + 7 * N + 33];
        self.stream.read_exact(&mut greeting)?;
        let fields = str::from_utf8(&greeting)?.trim_end_matches('\0').split(':');
        let fields =
            fields.map(|field| u128::from_str_radix(field, 16)).collect::<Result<Vec<_>, _>>()?;
        ensure!(fields.len() == N + 2, "the peer is another program");
        let mut peer = Endpoint::new(transport, 0, MTU);
        (peer.lid, peer.gid) = (fields[0] as u16, Gid(fields[N + 1].to_be_bytes()));
        Ok((peer, std::array::from_fn(|at| fields[1 + at] as u32)))
    }

    /// Waits for `count` completions, and gives the message among them.
    fn wait(&mut self, inbox: &Inbox, count: usize) -> Result<Option<Vec<u8>>> {
        let (mut seen, mut bytes) = (0, None);
        while seen < count {
            if let Some(completion) = self.cq.poll().next().transpose()? {
                bytes = completion.into_message().map(|it| inbox.bytes(&it).to_vec()).or(bytes);
                seen += 1;
            }
        }
        Ok(bytes)
    }

    /// The end that does not lead has a message to receive before its first send, and none after its last.
    fn play(
        &mut self,
        inbox: &Inbox,
        leads: bool,
        mut post: impl FnMut(Request<mlx5::op::Send, mlx5::LocalSlice>) -> Result<(), PostError>,
    ) -> Result<()> {
        self.wait(inbox, usize::from(!leads))?;
        for round in 1..=self.rounds {
            let sent: Vec<u8> =
                (0..self.outgoing.local().len()).map(|_| fastrand::u8(..)).collect();
            self.outgoing.write(0, &sent)?;
            post(Request::send(self.outgoing.local()).signalled())?;
            let comes_back = leads || round < self.rounds;
            let echo = self.wait(inbox, 1 + usize::from(comes_back))?;
            ensure!(echo == comes_back.then_some(sent), "message {round} came back changed");
        }
        println!("{} exchanges, all intact", self.rounds);
        Ok(())
    }

    fn uc(&mut self, size: Bytes<u32>) -> Result<()> {
        let inbox = SrqBuilder::new(&self.pd, &self.cq, 2).create_inbox(size)?;
        let qp = self.placed(QpBuilder::uc(&self.pd, &self.cq)).create_on(&inbox)?;
        let own = qp.endpoint();
        if self.is_client {
            self.greet(&own, &[own.number, own.psn])?;
        }
        let (mut peer, [number, psn]) = self.hear(TransportKind::Uc)?;
        (peer.number, peer.psn) = (number, psn);
        let mut qp = qp.connect(&peer)?;
        if self.is_client {
            self.stream.write_all(b"done\0")?;
        } else {
            self.greet(&own, &[own.number, own.psn])?;
            self.stream.read_exact(&mut [0; 5])?;
        }
        self.play(&inbox, self.is_client, |request| qp.post(request))
    }

    fn xrc(&mut self, size: Bytes<u32>) -> Result<()> {
        let domain = XrcDomain::new(self.pd.device())?;
        let inbox =
            SrqBuilder::new(&self.pd, &self.cq, 2).xrc_domain(&domain).create_inbox(size)?;
        let builder = self.placed(QpBuilder::xrc(&self.pd, &self.cq));
        let (sender, receiver) = (builder.create_sender()?, builder.create_receiver(&domain)?);
        let own = sender.endpoint();
        self.greet(
            &own,
            &[receiver.endpoint().number, own.number, own.psn, inbox.handle().number()],
        )?;

        let (mut peer, [their_receiver, their_sender, psn, srq]) = self.hear(TransportKind::Xrc)?;
        (peer.number, peer.psn) = (their_sender, psn);
        let _receiver = receiver.connect(&peer)?;
        peer.number = their_receiver;
        let (mut sender, srq) = (sender.connect(&peer)?, XrcSrqNumber::new(srq)?);
        self.play(&inbox, !self.is_client, |request| sender.post_to(srq, request))?;
        self.stream.write_all(b"END\0")?;
        Ok(self.stream.read_exact(&mut [0; 4])?)
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [transport, role, device, rounds, size, gid_index @ ..] = &arguments[..] else {
        bail!("usage: uc_xrc_pingpong uc|xrc client|server DEVICE ROUNDS BYTES [GID_INDEX]");
    };
    let (pd, size, is_client) =
        (Pd::new(&Device::open(device)?)?, size.parse::<u32>()?, role == "client");
    let mut end = End {
        cq: Cq::new(pd.device(), 256)?,
        outgoing: Region::new(&pd, size as usize, Access::empty())?,
        gid_index: gid_index.first().map(|index| index.parse()).transpose()?,
        rounds: rounds.parse()?,
        stream: match is_client {
            true => TcpStream::connect(ADDRESS)?,
            false => TcpListener::bind(ADDRESS)?.accept()?.0,
        },
        is_client,
        pd,
    };
    match transport.as_str() {
        "uc" => end.uc(Bytes::new(size)),
        "xrc" => end.xrc(Bytes::new(size)),
        other => bail!("`{other}` is neither `uc` nor `xrc`"),
    }
}
