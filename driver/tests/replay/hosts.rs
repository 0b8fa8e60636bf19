//! Two hosts with two devices each, and the connections between them.

use std::time::Duration;

use mlx5::replay::{KeyMap, Replay};
use mlx5::sim::{Fabric, Profile};
use mlx5::{
    Access, Cq, Device, Inline, LocalSlice, Masked, Mtu, Payload, Pd, PlacementPolicy, PostError,
    Qp, QpBuilder, Rc, RecvQueue, Region, RemoteSlice, Request, Transfer, put_notify,
};

use crate::rig::{Watch, connect};
use crate::workload::{Atomic, Carrier, Kind, MAX_INLINE, MAX_LEN, MEMORY, Op, Span};

pub(crate) const BOUNCE_BUFFERS: u64 = 64;
const RECEIVES: u64 = 4;

/// One device of a host, with the host's memory registered.
pub(crate) struct Card {
    pd: Pd,
    pub(crate) memory: Region,
    /// The sender's bounce buffers, or the receiver's receive buffers.
    pub(crate) buffers: Region,
    pub(crate) watch: Watch,
}

impl Card {
    /// The first of a host's cards brings the memory, and the second shares it.
    pub(crate) fn new(fabric: &Fabric, first: Option<&Self>, relaxed: bool) -> Self {
        let function = fabric.add(Profile::cx8());
        let pd = Pd::new(&Device::on_sim(&function).unwrap()).unwrap();
        let mut access = Access::REMOTE;
        access.set(Access::RELAXED_ORDERING, relaxed);
        let register = |old: Option<&Region>, len, access| match old {
            Some(old) => old.share(&pd, access).unwrap(),
            None => Region::new(&pd, len as usize, access).unwrap(),
        };
        let memory = register(first.map(|card| &card.memory), MEMORY, access);
        let buffers = first.map(|card| &card.buffers);
        let buffers = register(buffers, BOUNCE_BUFFERS * MAX_LEN, Access::LOCAL_WRITE);
        Self { pd, memory, buffers, watch: Watch(function) }
    }

    pub(crate) fn buffer(&self, number: u64, len: u64) -> LocalSlice {
        self.buffers.slice(number * MAX_LEN, len).unwrap()
    }
}

/// A card of each host.
pub(crate) struct Rail {
    pub(crate) near: Card,
    pub(crate) far: Card,
}

impl Rail {
    pub(crate) fn keys_to<'a>(&self, next: &'a Self) -> KeyMap<'a> {
        let mut keys = KeyMap::new();
        keys.local(self.near.memory.local(), &next.near.memory)
            .local(self.near.buffers.local(), &next.near.buffers)
            .remote(self.far.memory.remote(), next.far.memory.remote());
        keys
    }

    fn transfer(&self, span: &Span) -> Transfer {
        Transfer {
            local: self.near.memory.slice(span.local, span.len).unwrap(),
            remote: self.far.memory.remote().slice(span.remote, span.len).unwrap(),
        }
    }
}

/// What differs from one connection to the next.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) depth: u32,
    pub(crate) psn: u32,
    /// How many blocks before the end of the ring the traffic starts.
    pub(crate) blocks_left: u32,
    /// The sender's and the receiver's.
    pub(crate) mtus: [Mtu; 2],
    pub(crate) placement: PlacementPolicy,
}

pub(crate) struct Connection<'a> {
    pub(crate) rail: &'a Rail,
    pub(crate) qp: Qp<Rc, Replay>,
    pub(crate) cq: Cq,
    pub(crate) peer: Qp<Rc, Replay>,
    pub(crate) peer_cq: Cq,
    receives: RecvQueue,
}

impl<'a> Connection<'a> {
    pub(crate) fn new(rail: &'a Rail, settings: Settings) -> Self {
        let end = |card: &Card, mtu| {
            let cq = Cq::new(card.pd.device(), 100).unwrap();
            let builder = QpBuilder::rc(&card.pd, &cq)
                .replay()
                .send_depth(settings.depth)
                .recv_depth(RECEIVES as u32)
                .psn(settings.psn)
                .mtu(mtu)
                .placement(settings.placement)
                .max_inline(MAX_INLINE as usize)
                .send_slices(2)
                .masked_atomics(true)
                .ack_timeout(Duration::from_millis(1))
                .retries(3);
            (builder.create().unwrap(), cq)
        };
        let ((qp, _), mut cq) = end(&rail.near, settings.mtus[0]);
        let ((peer, receives), peer_cq) = end(&rail.far, settings.mtus[1]);
        let (mut qp, peer) = connect(qp, peer);
        let blocks = qp.memory().blocks.saturating_sub(settings.blocks_left);
        skip_blocks(&mut qp, &mut cq, rail.near.watch.0.fabric(), blocks);
        let mut connection = Self { rail, qp, cq, peer, peer_cq, receives };
        (0..RECEIVES).for_each(|buffer| connection.offer(buffer));
        connection
    }

    /// Posts a receive buffer, whose number is its cookie.
    pub(crate) fn offer(&mut self, buffer: u64) {
        self.receives.post(self.rail.far.buffer(buffer, MAX_LEN), buffer).unwrap();
    }

    /// Posts all but the operation's fence. It may use the bounce buffer of that number.
    pub(crate) fn post(&mut self, op: &Op, cookie: u64, bounce: u64) -> Result<(), PostError> {
        let list: Vec<_> = op.spans.iter().map(|span| self.rail.transfer(span)).collect();
        let (qp, near) = (&mut self.qp, &self.rail.near);
        match op.kind {
            Kind::KeepAlive => qp.keep_alive(),
            Kind::Put => qp.put(list, cookie),
            Kind::Get => qp.get(list, cookie),
            Kind::PutNotify => {
                put_notify(&mut [qp.lane(&list, Inline(&cookie.to_le_bytes()), cookie)])
            }
            Kind::Read => {
                let buffers = halves(list[0].local);
                let request = Request::read(&buffers, list[0].remote);
                qp.post(request.cookie(cookie).signalled_if(op.signalled))
            }
            Kind::Atomic(atomic) => qp.post(
                atomic_request(atomic, list[0], cookie).cookie(cookie).signalled_if(op.signalled),
            ),
            Kind::Write { carrier, .. } | Kind::Send(carrier) => {
                let (Transfer { local, remote }, span) = (list[0], op.spans[0]);
                let bytes = near.memory.to_vec(span.local, span.len as usize).unwrap();
                match carrier {
                    Carrier::Inline => carry(qp, op, cookie, Inline(&bytes), remote),
                    Carrier::ZeroCopy => carry(qp, op, cookie, local, remote),
                    Carrier::Buffered => {
                        near.buffers.write(bounce * MAX_LEN, &bytes).unwrap();
                        carry(qp, op, cookie, near.buffer(bounce, span.len), remote)
                    }
                    Carrier::Gathered => {
                        let header = span.len.min(cookie);
                        let body = halves(local.slice(header, span.len - header).unwrap());
                        carry(qp, op, cookie, (Inline(&bytes[..header as usize]), &body), remote)
                    }
                }
            }
        }
    }
}

/// Moves an idle ring on, with requests that send no packet.
pub(crate) fn skip_blocks(qp: &mut Qp<Rc, Replay>, cq: &mut Cq, fabric: &Fabric, mut blocks: u32) {
    while blocks > 0 {
        let count = blocks.min(qp.depth());
        (0..count).for_each(|_| qp.put([], 0).unwrap());
        fabric.run_until_idle();
        assert_eq!(cq.poll().flatten().count(), count as usize);
        blocks -= count;
    }
}

fn halves(whole: LocalSlice) -> [LocalSlice; 2] {
    let half = whole.len() / 2;
    [whole.slice(0, half).unwrap(), whole.slice(half, whole.len() - half).unwrap()]
}

fn carry(
    qp: &mut Qp<Rc, Replay>,
    op: &Op,
    cookie: u64,
    payload: impl Payload,
    remote: RemoteSlice,
) -> Result<(), PostError> {
    let write = Request::write(payload, remote).cookie(cookie).signalled_if(op.signalled);
    let send = Request::send(payload).cookie(cookie).signalled_if(op.signalled);
    match op.kind {
        Kind::Write { immediate: false, .. } => qp.post(write),
        Kind::Write { immediate: true, .. } => qp.post(write.immediate(cookie as u32)),
        _ => qp.post(send.immediate(cookie as u32).solicited()),
    }
}

fn atomic_request(
    atomic: Atomic,
    Transfer { local, remote }: Transfer,
    cookie: u64,
) -> Request<mlx5::op::Atomic, LocalSlice> {
    let value = (cookie + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    match atomic {
        Atomic::Add => Request::fetch_add(local, remote, value),
        Atomic::CompareSwap => Request::compare_swap(local, remote, 0, value),
        Atomic::MaskedAdd32 => Request::masked_fetch_add(local, remote, value as u32, 0x8000),
        Atomic::MaskedSwap64 => {
            let (compare, swap) = (Masked { value, mask: 1 }, Masked { value, mask: 0xff00 });
            Request::masked_compare_swap(local, remote, compare, swap)
        }
    }
}
