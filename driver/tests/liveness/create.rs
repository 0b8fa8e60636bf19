//! Making and connecting things, with options of every kind.

use std::collections::BTreeSet;
use std::time::Duration;

use mlx5::replay::Tracking;
use mlx5::{
    Access, Bytes, CqBuilder, Endpoint, EntrySize, IndirectRegion, Mtu, PlacementPolicy, QpBuilder,
    Rc, RecvQueue, Region, SrqBuilder, SrqHandle, Strides, Striding, Topology, Transport,
    TransportKind, Unconnected, Window,
};

use crate::world::*;

pub(crate) const MAX_INLINE: u64 = 100;
pub(crate) const MTU: Mtu = Mtu::Bytes1024;
const STRIDE: u32 = 256;
const STRIDES: u32 = 8;
const STRIDING: Striding = Striding::new(Bytes::new(STRIDE), Strides::new(STRIDES));
const TOPOLOGIES: [Topology; 5] = [
    Topology::List,
    Topology::Cyclic,
    Topology::EmulatedCyclic,
    Topology::MessageBased(STRIDING),
    Topology::PerPacket(STRIDING),
];

/// Where a new queue's incoming sends are to go.
enum Receiving {
    Nowhere,
    Own { cq: usize },
    Shared(usize, SrqHandle),
}

/// The options that RC and DC have in common, but not through a trait. A patient queue waits for
/// its peer's buffers for ever.
macro_rules! reliable {
    ($world:expr, $builder:expr, $is_patient:expr) => {{
        let builder = ($builder.ack_timeout(Duration::from_millis(2)))
            .retries($world.choose(&[0, 3, 7, 7]))
            .rnr_delay(Duration::from_millis($world.choose(&[3, 20])))
            .masked_atomics(true)
            .replies_in_completions($world.one_in(4));
        let builder = if $is_patient { builder } else { builder.rnr_retries(2) };
        if $world.one_in(4) { builder.placement(PlacementPolicy::new()) } else { builder }
    }};
}

impl World {
    pub(crate) fn create_cq(&mut self) {
        let node = self.pick_node();
        self.create_cq_on(node);
    }

    fn create_cq_on(&mut self, node: usize) -> Option<usize> {
        let size = self.choose(&[EntrySize::Bytes64, EntrySize::Bytes128]);
        let (capacity, compressed) = (self.choose(&[15, 31, 63, 255]), self.one_in(3));
        let form = format!("{size:?} {}", if compressed { "compressed" } else { "plain" });
        note!(self, "cq {} on node {node}: {capacity} of {form}", self.cqs.len());
        let builder = CqBuilder::new(self.nodes[node].device(), capacity).entry_size(size);
        let cq = self.build(node, |_| builder.compressed(compressed).create())?;
        self.cqs.push(CqSlot { node, cq: Some(cq), form, is_armed: false });
        Some(self.cqs.len() - 1)
    }

    fn some_cq(&mut self, node: usize) -> Option<usize> {
        let old = self.pick(|world| &world.cqs, |slot| slot.node == node && slot.cq.is_some());
        old.filter(|_| !self.one_in(4)).or_else(|| self.create_cq_on(node))
    }

    pub(crate) fn create_shared(&mut self) {
        let node = self.pick_node();
        self.create_shared_on(node);
    }

    fn create_shared_on(&mut self, node: usize) -> Option<usize> {
        let (cq, is_inbox) = (self.some_cq(node)?, !self.one_in(3));
        let topology = self.choose(&TOPOLOGIES[..if is_inbox { 5 } else { 3 }]);
        let (depth, longest) = (self.rng.u32(2..=4), self.choose(&[100, 600, 1500, 2048]));
        let id = self.receivers.len();
        let form = format!("{} {topology}", if is_inbox { "lent" } else { "posted" });
        note!(self, "receiver {id} on cq {cq}: {form}, {depth} for {longest} bytes");
        let builder = SrqBuilder::new(&self.nodes[node].pd, &self.cq_handle(cq), depth);
        let builder = builder.prefer(&[topology]).cookie(self.cookie(Owner::Receiver(id)));
        let builder = builder.data_in_completions(self.rng.bool());
        let buffers = self.build(node, |_| match is_inbox {
            true => builder.create_inbox(Bytes::new(longest)).map(Buffers::Lent),
            false => builder.max_slices(2).create().map(Buffers::Posted),
        })?;
        let (messages, len, is_striding) = match topology {
            Topology::MessageBased(_) => (STRIDES / longest.div_ceil(STRIDE), longest, true),
            Topology::PerPacket(_) => (STRIDES, 1, true),
            _ => (1, longest, false),
        };
        let shape =
            is_inbox.then_some(Shape { buffers: depth, messages, len: len.into(), is_striding });
        let (pending, longest) = (BTreeSet::new(), longest.into());
        self.receivers.push(Receiver { node, buffers, cq, form, pending, longest, shape });
        Some(id)
    }

    fn some_shared(&mut self, node: usize) -> Option<Receiving> {
        let handle = |receiver: &Receiver| match &receiver.buffers {
            Buffers::Posted(srq) => Some(srq.handle().clone()),
            Buffers::Lent(inbox) => Some(inbox.handle().clone()),
            Buffers::Own(_) | Buffers::Dropped => None,
        };
        let old = self.pick(|world| &world.receivers, |it| it.node == node && handle(it).is_some());
        let id = old.filter(|_| !self.one_in(4)).or_else(|| self.create_shared_on(node))?;
        Some(Receiving::Shared(id, handle(&self.receivers[id])?))
    }

    fn some_receiving(&mut self, node: usize, cq: usize) -> Option<Receiving> {
        match self.rng.u8(..6) {
            0 => Some(Receiving::Own { cq }),
            1 => Some(Receiving::Own { cq: self.some_cq(node)? }),
            _ => self.some_shared(node),
        }
    }

    fn options<T: Transport>(&mut self, builder: QpBuilder<T>) -> QpBuilder<T> {
        (builder.context(self.queues.len() as u64).send_depth(self.choose(&[2, 3, 4, 8, 12])))
            .send_slices(2)
            .max_inline(MAX_INLINE as usize)
            .mtu(MTU)
            .blueflame(self.rng.bool())
    }

    fn add(
        &mut self,
        handle: Handle,
        transport: TransportKind,
        cq: usize,
        receiving: Receiving,
        own: Option<RecvQueue>,
    ) -> &mut Queue {
        let node = self.cqs[cq].node;
        let receiver = match (receiving, own) {
            (Receiving::Own { cq }, Some(queue)) => {
                let (buffers, form, pending) = (Buffers::Own(queue), "own".into(), BTreeSet::new());
                self.receivers.push(Receiver {
                    node,
                    buffers,
                    cq,
                    form,
                    pending,
                    longest: 2048,
                    shape: None,
                });
                Some(self.receivers.len() - 1)
            }
            (Receiving::Shared(id, _), _) => Some(id),
            _ => None,
        };
        let what = if matches!(handle, Handle::Target(_)) { " target" } else { "" };
        note!(
            self,
            "queue {} on cq {cq}: {transport:?}{what}, receiver {receiver:?}",
            self.queues.len()
        );
        self.queues.push(Queue::new(node, handle, transport, cq, receiver));
        self.queues.last_mut().unwrap()
    }

    fn create_rc(&mut self) -> Option<usize> {
        fn create<R: Tracking>(
            builder: QpBuilder<Rc, R>,
            receiving: &Receiving,
        ) -> mlx5::Result<(Unconnected<R>, Option<RecvQueue>)> {
            match receiving {
                Receiving::Nowhere => Ok((builder.create_send_only()?, None)),
                Receiving::Own { .. } => builder.create().map(|(qp, own)| (qp, Some(own))),
                Receiving::Shared(_, srq) => Ok((builder.create_on(srq)?, None)),
            }
        }

        let node = self.pick_node();
        let cq = self.some_cq(node)?;
        let receiving =
            if self.one_in(10) { Receiving::Nowhere } else { self.some_receiving(node, cq)? };
        let builder = self.options(QpBuilder::rc(&self.nodes[node].pd, &self.cq_handle(cq)));
        let is_patient = !self.one_in(3);
        let mut builder = reliable!(self, builder, is_patient).max_key_parts(2);
        builder =
            builder.psn(self.rng.u32(..1 << 24)).recv_depth(self.rng.u32(1..=4)).recv_slices(2);
        if let Receiving::Own { cq } = receiving {
            builder = builder.recv_cq(&self.cq_handle(cq));
        }
        let replays = self.one_in(4);
        let (handle, own) = self.build(node, |_| match replays {
            true => create(builder.replay(), &receiving)
                .map(|(qp, own)| (Handle::UnconnectedReplay(qp), own)),
            false => create(builder, &receiving).map(|(qp, own)| (Handle::Unconnected(qp), own)),
        })?;
        self.add(handle, TransportKind::Rc, cq, receiving, own).awaits =
            is_patient.then(BTreeSet::new);
        Some(self.queues.len() - 1)
    }

    pub(crate) fn create_connection(&mut self) {
        if let (Some(a), Some(b)) = (self.create_rc(), self.create_rc()) {
            self.connect(a, b);
        }
    }

    pub(crate) fn create_datagram_qp(&mut self) {
        let node = self.pick_node();
        let Some(cq) = self.some_cq(node) else { return };
        let Some(receiving) = self.some_receiving(node, cq) else { return };
        let builder = self.options(QpBuilder::ud(&self.nodes[node].pd, &self.cq_handle(cq)));
        let mut builder = builder.recv_depth(self.rng.u32(1..=4)).recv_slices(2);
        if let Receiving::Own { cq } = receiving {
            builder = builder.recv_cq(&self.cq_handle(cq));
        }
        let built = self.build(node, |_| match &receiving {
            Receiving::Shared(_, srq) => Ok((builder.create_on(srq)?, None)),
            _ => builder.create().map(|(qp, own)| (qp, Some(own))),
        });
        if let Some((qp, own)) = built {
            let address = Some(qp.endpoint());
            self.add(Handle::Ud(qp), TransportKind::Ud, cq, receiving, own).address = address;
        }
    }

    pub(crate) fn create_initiator(&mut self) {
        let node = self.pick_node();
        let Some(cq) = self.some_cq(node) else { return };
        let builder = self.options(QpBuilder::dc(&self.nodes[node].pd, &self.cq_handle(cq)));
        let is_patient = !self.one_in(3);
        let builder = reliable!(self, builder, is_patient);
        if let Some(qp) = self.build(node, |_| builder.create_initiator()) {
            let queue = self.add(Handle::Dc(qp), TransportKind::Dc, cq, Receiving::Nowhere, None);
            queue.awaits = is_patient.then(BTreeSet::new);
        }
    }

    pub(crate) fn create_target(&mut self) {
        let node = self.pick_node();
        let Some(cq) = self.some_cq(node) else { return };
        let Some(Receiving::Shared(id, srq)) = self.some_shared(node) else { return };
        let builder = self.options(QpBuilder::dc(&self.nodes[node].pd, &self.cq_handle(cq)));
        let builder = reliable!(self, builder, true).access_key(self.number());
        if let Some(target) = self.build(node, |_| builder.create_target(&srq)) {
            let (address, receiving) = (Some(target.endpoint()), Receiving::Shared(id, srq));
            self.add(Handle::Target(target), TransportKind::Dc, cq, receiving, None).address =
                address;
        }
    }

    pub(crate) fn create_memory(&mut self) {
        let (node, kind) = (self.pick_node(), self.rng.u8(..7));
        note!(self, "memory of kind {kind} on node {node}");
        let built = self.build(node, |Node { pd, memory, .. }| match kind {
            0 => Region::new(pd, LONGEST as usize, Access::REMOTE | Access::RELAXED_ORDERING)
                .map(Memory::Region),
            1 => Region::new(pd, LONGEST as usize, Access::LOCAL_WRITE)?
                .share(pd, Access::REMOTE)
                .map(Memory::Region),
            2 => IndirectRegion::new(pd, &[memory.slice(LONGEST, LONGEST)?], Access::REMOTE)
                .map(Memory::Indirect),
            3 | 4 => IndirectRegion::with_capacity(pd, 2).map(Memory::Indirect),
            _ => Window::new(pd).map(Memory::Window),
        });
        let Some(memory) = built else { return };
        let slices = match &memory {
            Memory::Region(region) => Some((region.local(), region.remote())),
            Memory::Indirect(key) if kind == 2 => Some((key.local(), key.remote())),
            _ => None,
        };
        self.nodes[node].locals.extend(slices.map(|(local, _)| local));
        self.nodes[node].remotes.extend(slices.map(|(_, remote)| remote));
        self.memories.push((node, memory));
    }

    /// Connects two queues that wait for a peer, which may be the same.
    pub(crate) fn connect_any(&mut self) {
        if let (Some(a), Some(b)) =
            (self.pick_queue(Queue::is_unconnected), self.pick_queue(Queue::is_unconnected))
        {
            self.connect(a, b);
        }
    }

    pub(crate) fn connect(&mut self, a: usize, b: usize) {
        let [to_a, to_b] = [a, b].map(|id| match &self.queues[id].handle {
            Handle::Unconnected(qp) => qp.endpoint(),
            Handle::UnconnectedReplay(qp) => qp.endpoint(),
            _ => unreachable!(),
        });
        let number = self.number();
        for (id, peer, endpoint) in [(a, b, to_b), (b, a, to_a)] {
            if !self.queues[id].is_unconnected() {
                continue;
            }
            note!(self, "connect queue {id} to {peer}");
            let node = self.queues[id].node;
            let (mut outcome, struck) =
                self.refusing(node, 6, |world| world.try_connect(id, &endpoint));
            if struck {
                self.reach("connect refused");
                outcome = outcome.or_else(|_| self.try_connect(id, &endpoint));
            }
            match outcome {
                Ok(()) => self.queues[id].peer = Some((peer, number)),
                Err(error) => assert!(self.nodes[node].is_dead, "{error}"),
            }
        }
    }

    fn try_connect(&mut self, id: usize, peer: &Endpoint) -> mlx5::Result<()> {
        let (handle, outcome) = match self.take_handle(id) {
            Handle::Unconnected(qp) => change(qp.connect(peer), Handle::Rc, Handle::Unconnected),
            Handle::UnconnectedReplay(qp) => {
                change(qp.connect(peer), Handle::Replay, Handle::UnconnectedReplay)
            }
            _ => unreachable!(),
        };
        self.queues[id].handle = handle;
        outcome.inspect(|()| self.reach("connect"))
    }

    pub(crate) fn take_handle(&mut self, id: usize) -> Handle {
        std::mem::replace(&mut self.queues[id].handle, Handle::Dropped)
    }
}

/// The handle that a call which uses up a queue has left.
pub(crate) fn change<New, Old>(
    outcome: Result<New, mlx5::Refused<Old>>,
    new: fn(New) -> Handle,
    old: fn(Old) -> Handle,
) -> (Handle, mlx5::Result<()>) {
    match outcome.map_err(mlx5::Refused::into_parts) {
        Ok(qp) => (new(qp), Ok(())),
        Err((error, qp)) => (old(qp), Err(error)),
    }
}
