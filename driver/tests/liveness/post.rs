//! Posting requests and receives of every kind, a few of which are bound to fail.

use mlx5::{
    Access, Endpoint, Grh, Inline, LocalSlice, Masked, PostError, RemoteSlice, Request, Transfer,
    TransportKind, put_notify,
};

use crate::create::{MAX_INLINE, MTU};
use crate::ledger::Posted;
use crate::world::*;

/// A request, before it has a type.
#[derive(Debug, Clone, Copy)]
struct Work {
    kind: Kind,
    carrier: Carrier,
    local: LocalSlice,
    remote: RemoteSlice,
    /// UD and DC.
    to: Option<Endpoint>,
    posted: Posted,
    fenced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Send,
    Write,
    WriteImmediate,
    Read,
    Add,
    Swap,
    MaskedSwap,
}

#[derive(Debug, Clone, Copy)]
enum Carrier {
    Slice,
    Inline,
    /// An inline header and a slice.
    Gathered,
}

/// Evaluates `$post` with a request that has the flags of `$work`.
macro_rules! flagged {
    ($work:expr, $plain:expr, |$request:ident| $post:expr) => {{
        let plain = $plain.cookie($work.posted.cookie).signalled_if($work.posted.signalled);
        let $request = if $work.fenced { plain.fenced() } else { plain };
        $post
    }};
}

/// Evaluates `$post` with the request that `$make` makes of the payload of `$work`.
macro_rules! carried {
    ($work:expr, |$payload:ident| $make:expr, |$request:ident| $post:expr) => {{
        let (local, len) = ($work.local, $work.local.len());
        match $work.carrier {
            Carrier::Slice => {
                let $payload = local;
                flagged!($work, $make, |$request| $post)
            }
            Carrier::Inline => {
                let $payload = Inline(&SOURCE[..len as usize]);
                flagged!($work, $make, |$request| $post)
            }
            Carrier::Gathered => {
                let head = len.min(9);
                let rest = [local.slice(head, len - head).unwrap()];
                let $payload = (Inline(&SOURCE[..head as usize]), &rest);
                flagged!($work, $make, |$request| $post)
            }
        }
    }};
}

/// Evaluates `$post` with the request that `$work` stands for.
macro_rules! typed {
    ($work:expr, |$request:ident| $post:expr) => {{
        let Work { local, remote, .. } = *$work;
        let any = Masked { value: 1_u64, mask: 0xff };
        match $work.kind {
            Kind::Send => carried!($work, |payload| Request::send(payload), |$request| $post),
            Kind::Write => {
                carried!($work, |payload| Request::write(payload, remote), |$request| $post)
            }
            Kind::WriteImmediate => {
                flagged!($work, Request::write(local, remote).immediate(1), |$request| $post)
            }
            Kind::Read => flagged!($work, Request::read(local, remote), |$request| $post),
            Kind::Add => flagged!($work, Request::fetch_add(local, remote, 1), |$request| $post),
            Kind::Swap => {
                flagged!($work, Request::compare_swap(local, remote, 0, 1), |$request| $post)
            }
            Kind::MaskedSwap => {
                flagged!($work, Request::masked_compare_swap(local, remote, any, any), |$request| {
                    $post
                })
            }
        }
    }};
}

/// `$body`, for a handle that is known to be a connection.
macro_rules! with_connection {
    ($handle:expr, |$qp:ident| $body:expr) => {
        match $handle {
            Handle::Rc($qp) => $body,
            Handle::Replay($qp) => $body,
            _ => unreachable!(),
        }
    };
}

impl World {
    /// Mostly one that has not failed, or nearly all traffic would be flushes.
    fn pick_sender(&mut self, suits: fn(&Queue) -> bool) -> Option<usize> {
        let may_have_failed = self.one_in(6);
        self.pick_queue(|queue| suits(queue) && (may_have_failed || !queue.ledger.has_failed))
    }

    /// The queue that `id` is to talk to. Now and then it is one that has been dropped.
    fn pick_far(&mut self, id: usize) -> Option<usize> {
        let (Queue { transport, peer, .. }, may_be_gone) =
            (&self.queues[id], self.rng.u8(..30) == 0);
        let (transport, peer) = (*transport, *peer);
        peer.map(|(peer, _)| peer).or_else(|| {
            self.pick_queue(|far| {
                let is_gone = matches!(far.handle, Handle::Dropped);
                far.transport == transport && far.address.is_some() && (may_be_gone || !is_gone)
            })
        })
    }

    /// Bytes that the device may write. Now and then they are under a key that may have gone.
    fn writable(&mut self, node: usize, len: u64, odds: u32) -> LocalSlice {
        let Node { memory, locals, .. } = &self.nodes[node];
        let other = self.rng.choice(locals).filter(|_| self.rng.u32(..odds) == 0);
        other.map_or(memory.slice(LONGEST, len), |other| other.slice(0, len)).unwrap()
    }

    fn remote(&mut self, node: usize, len: u64) -> RemoteSlice {
        let Node { memory, remotes, .. } = &self.nodes[node];
        let other = self.rng.choice(remotes).filter(|_| self.rng.u8(..15) == 0);
        other.map_or(memory.remote().slice(LONGEST, len), |other| other.slice(0, len)).unwrap()
    }

    fn length(&mut self, longest: u64) -> u64 {
        let (short, any) = (self.rng.u64(..=64), self.rng.u64(..=longest));
        self.choose(&[0, short, short, any, any, longest]).min(longest)
    }

    /// Notes that `id` sends `far` a message, and gives the lengths that this should have.
    fn address_message(&mut self, id: usize, far: usize) -> Option<(u64, u64)> {
        let place = self.queues[far].receiver?;
        self.queues[id].awaits.iter_mut().for_each(|awaits| _ = awaits.insert(place));
        let Receiver { longest, shape, cq, .. } = self.receivers[place];
        // An empty message takes no stride, so only a CQ with room to spare is sure to hold it.
        let is_roomy = self.cqs[cq].cq.as_ref().is_some_and(|cq| cq.capacity() > 200);
        Some((u64::from(shape.is_some_and(|shape| shape.is_striding) && !is_roomy), longest))
    }

    fn work(&mut self, id: usize) -> Option<Work> {
        use Kind::*;

        let far = self.pick_far(id)?;
        let (node, is_datagram) =
            (self.queues[id].node, self.queues[id].transport == TransportKind::Ud);
        let mut kind = self.choose(&[
            Send,
            Send,
            Send,
            Send,
            Send,
            Send,
            Write,
            Write,
            WriteImmediate,
            Read,
            Read,
            Add,
            Swap,
            MaskedSwap,
        ]);
        let mut len = self.length(LONGEST);
        if is_datagram {
            kind = Send;
        }
        if matches!(kind, Send | WriteImmediate) {
            match self.address_message(id, far) {
                None if !self.one_in(10) => kind = Write,
                None => {}
                Some((least, longest)) => {
                    let longest = if is_datagram { longest - Grh::BYTES as u64 } else { longest };
                    let longest = if self.one_in(100) { LONGEST } else { longest };
                    len = self.length(longest).max(least);
                    kind = if least > 0 { Send } else { kind };
                }
            }
        }
        let len = match kind {
            Add | Swap | MaskedSwap => 8,
            _ if is_datagram => len.min(MTU.bytes().into()),
            _ => len,
        };
        let (local, what) = match kind {
            // A slice of memory that has been dropped is the one way to make a datagram fail.
            Send if self.one_in(if is_datagram { 25 } else { 200 }) => {
                (self.stale(node, len)?, "send")
            }
            Send => (self.nodes[node].memory.slice(0, len).unwrap(), "send"),
            Write | WriteImmediate => (self.writable(node, len, 20), "write"),
            Read => (self.writable(node, len, 20), "read"),
            Add | Swap | MaskedSwap => (self.writable(node, len, 20), "atomic"),
        };
        let carriers = [Carrier::Slice, Carrier::Gathered, Carrier::Inline];
        Some(Work {
            kind,
            carrier: self.choose(&carriers[..if len <= MAX_INLINE { 3 } else { 2 }]),
            local,
            remote: self.remote(self.queues[far].node, len),
            to: self.queues[far].address,
            posted: self.posted(id, what),
            fenced: self.one_in(10),
        })
    }

    fn stale(&mut self, node: usize, len: u64) -> Option<LocalSlice> {
        let region = mlx5::Region::new(&self.nodes[node].pd, LONGEST as usize, Access::empty());
        region.ok()?.slice(0, len).ok()
    }

    fn posted(&mut self, id: usize, what: &'static str) -> Posted {
        Posted { cookie: self.cookie(Owner::Queue(id)), signalled: self.rng.bool(), what }
    }

    fn record(&mut self, id: usize, posted: Posted, outcome: Result<(), PostError>) {
        note!(self, "queue {id}: {posted:?}: {outcome:?}");
        match outcome {
            Ok(()) => self.queues[id].ledger.pending.push_back(posted),
            Err(PostError::Full) => {
                self.reach("full");
                if self.one_in(3) {
                    self.run();
                    self.poll(self.queues[id].cq, usize::MAX);
                }
            }
            Err(PostError::Failed) => {
                assert!(self.queues[id].ledger.has_failed || self.queues[id].may_refuse)
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// One request, or several under one doorbell.
    pub(crate) fn post(&mut self) {
        let Some(id) = self.pick_sender(Queue::can_post) else { return };
        let count = self.choose(&[1, 1, 1, 2, 4, 7]);
        let works: Vec<_> = (0..count).filter_map(|_| self.work(id)).collect();
        macro_rules! each {
            ($qp:ident, |$door:ident, $work:ident, $to:ident| $single:expr, $batched:expr, $resolve:expr) => {{
                let resolve = |$work: &Work| $resolve;
                let places: Vec<_> = works.iter().map(resolve).collect();
                let all =
                    works.iter().zip(&places).filter_map(|(work, to)| Some((work, to.as_ref()?)));
                if count == 1 {
                    let $door = $qp;
                    Vec::from_iter(all.map(|($work, $to)| ($work, $single)))
                } else {
                    let mut $door = $qp.batch();
                    Vec::from_iter(all.map(|($work, $to)| ($work, $batched)))
                }
            }};
        }
        let outcomes = match &mut self.queues[id].handle {
            Handle::Ud(qp) => each!(
                qp,
                |door, work, to| carried!(work, |it| Request::send(it), |it| door.post_to(to, it)),
                carried!(work, |it| Request::send(it), |it| door.push_to(to, it)),
                qp.destination(&work.to?).ok()
            ),
            Handle::Dc(qp) => each!(
                qp,
                |door, work, to| typed!(work, |request| door.post_to(to, request)),
                typed!(work, |request| door.push_to(to, request)),
                qp.destination(&work.to?).ok()
            ),
            handle => with_connection!(handle, |qp| each!(
                qp,
                |door, _work, _to| typed!(_work, |request| door.post(request)),
                typed!(_work, |request| door.push(request)),
                Some(())
            )),
        };
        // The accepted ones are entered first, as a refusal may lead to a poll.
        let (accepted, refused): (Vec<_>, Vec<_>) =
            outcomes.into_iter().partition(|(_, outcome)| outcome.is_ok());
        for (work, outcome) in accepted.into_iter().chain(refused.into_iter().take(1)) {
            let (kind, len, to) = (work.kind, work.local.len(), work.to.map(|to| to.number));
            note!(self, "  {kind:?} of {len} bytes to {to:?}");
            self.record(id, work.posted, outcome);
        }
    }

    pub(crate) fn post_list(&mut self) {
        let Some(id) = self.pick_sender(Queue::is_connection) else { return };
        let Some(far) = self.pick_far(id) else { return };
        let mut what = self.choose(&["put", "get", "notify"]);
        if what == "notify" && self.address_message(id, far).is_none() {
            what = "put";
        }
        let depth = with_connection!(&self.queues[id].handle, |qp| qp.depth());
        let count = self.rng.u32(..=depth - u32::from(what == "notify"));
        let transfer = |_| {
            let len = self.length(LONGEST);
            let local = self.writable(self.queues[id].node, len, 50);
            Transfer { local, remote: self.remote(self.queues[far].node, len) }
        };
        let list: Vec<_> = (0..count).map(transfer).collect();
        let posted = Posted { signalled: true, ..self.posted(id, what) };
        let outcome = with_connection!(&mut self.queues[id].handle, |qp| match what {
            "put" => qp.put(list, posted.cookie),
            "get" => qp.get(list, posted.cookie),
            _ => put_notify(&mut [qp.lane(&list, Inline(&SOURCE[..8]), posted.cookie)]),
        });
        note!(self, "  {count} elements");
        self.record(id, posted, outcome);
    }

    pub(crate) fn post_key_request(&mut self) {
        let Some(id) = self.pick_sender(Queue::is_connection) else { return };
        let Some(far) = self.pick_far(id) else { return };
        let node = self.queues[id].node;
        let key = self.pick(
            |world| &world.memories,
            |(on, it)| *on == node && !matches!(it, Memory::Region(_)),
        );
        let whole = self.nodes[node].memory.slice(LONGEST, LONGEST).unwrap();
        let halves = [0, LONGEST / 2].map(|offset| whole.slice(offset, LONGEST / 2).unwrap());
        macro_rules! post {
            ($id:expr, $what:literal, $request:expr) => {{
                let (request, posted) = ($request, self.posted($id, $what));
                let request = request.cookie(posted.cookie).signalled_if(posted.signalled);
                let outcome = with_connection!(&mut self.queues[$id].handle, |qp| qp.post(request));
                self.record($id, posted, outcome);
            }};
        }
        match key.map(|key| &mut self.memories[key].1) {
            Some(Memory::Window(window)) => {
                let Ok(bind) = window.bind(whole, Access::REMOTE) else { return };
                let (remote, invalidate) = (window.remote(), window.invalidate());
                self.nodes[node].remotes.push(remote);
                self.nodes[node].binds.push(bind);
                post!(id, "bind", bind);
                let is_back = self.queues[far].peer.is_some_and(|(peer, _)| peer == id);
                if self.one_in(3) && is_back && self.queues[far].is_connection() {
                    self.run();
                    self.address_message(far, id);
                    post!(
                        far,
                        "send-invalidate",
                        Request::send_invalidate(Inline(&SOURCE[..8]), remote)
                    );
                } else if !self.one_in(6) {
                    post!(id, "invalidate", invalidate);
                }
            }
            Some(Memory::Indirect(key)) => {
                let Ok(map) = key.map(&halves, Access::REMOTE_WRITE | Access::REMOTE_READ) else {
                    return;
                };
                self.nodes[node].locals.push(key.local());
                self.nodes[node].remotes.push(key.remote());
                post!(id, "map", map);
            }
            _ => {
                if let Some(&late) = self.rng.choice(&self.nodes[node].binds) {
                    post!(id, "bind", late);
                }
            }
        }
    }

    /// The calls that may post something of the driver's own, or change the next request.
    pub(crate) fn post_nothing(&mut self) {
        let Some(id) = self.pick_sender(Queue::can_post) else { return };
        let choice = self.rng.u8(..3);
        note!(self, "queue {id}: {}", ["fence", "keep alive", "drain"][usize::from(choice)]);
        match (choice, &mut self.queues[id].handle) {
            (0, Handle::Dc(qp)) => qp.fence(),
            (0, Handle::Rc(qp)) => qp.fence(),
            (0, Handle::Replay(qp)) => qp.fence(),
            (1, Handle::Rc(qp)) => _ = qp.keep_alive(),
            (1, Handle::Replay(qp)) => _ = qp.keep_alive(),
            _ => _ = self.drain(id),
        }
    }

    pub(crate) fn post_receives(&mut self) {
        let takes_buffers =
            |it: &Receiver| matches!(it.buffers, Buffers::Own(_) | Buffers::Posted(_));
        if let Some(id) = self.pick(|world| &world.receivers, takes_buffers) {
            let count = self.rng.u32(1..=5);
            self.supply(id, count);
        }
    }

    /// Posts up to `count` receives, if the receiver takes its buffers from the program.
    pub(crate) fn supply(&mut self, id: usize, count: u32) {
        let Receiver { node, longest, .. } = self.receivers[id];
        let whole = self.nodes[node].memory.slice(LONGEST, longest).unwrap();
        let parts = [whole.slice(0, 50).unwrap(), whole.slice(50, longest - 50).unwrap()];
        let cookies: Vec<_> = (0..count).map(|_| self.cookie(Owner::Receiver(id))).collect();
        let Receiver { buffers, pending, .. } = &mut self.receivers[id];
        let mut batch = match buffers {
            Buffers::Own(queue) => queue.batch(),
            Buffers::Posted(srq) => srq.batch(),
            Buffers::Lent(_) | Buffers::Dropped => return,
        };
        for cookie in cookies {
            match if cookie % 2 == 0 {
                batch.push(whole, cookie)
            } else {
                batch.push(&parts, cookie)
            } {
                Ok(()) => pending.insert(cookie),
                Err(PostError::Full | PostError::Failed) => break,
                Err(error) => panic!("{error}"),
            };
            note!(self, "receiver {id}: receive {cookie}");
        }
    }
}
