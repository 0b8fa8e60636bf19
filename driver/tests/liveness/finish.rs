//! The end of a run, in which all that is owed is called in.

use std::collections::BTreeSet;
use std::time::Duration;

use mlx5::sim::LinkFault;
use mlx5::{Cq, Error, Qp, QpBuilder, QpState, Request, SrqBuilder, SrqHandle, TransportKind};

use crate::create::MTU;
use crate::world::*;

impl World {
    pub(crate) fn finish(mut self) -> BTreeSet<String> {
        note!(self, "finish");
        self.mend_links();
        // What a device has leaked may go on sending, and holds its buffers and entries for good.
        for node in 0..self.nodes.len() {
            if self.nodes[node].leaks && !self.nodes[node].is_dead {
                self.kill(node);
            }
        }
        self.complete_requests();
        self.stop_queues();
        (0..self.receivers.len()).for_each(|id| self.count_buffers(id));
        self.count_entries();
        self.count_objects()
    }

    fn is_polled(&self, cq: usize) -> bool {
        self.cqs[cq].cq.is_some() && !self.nodes[self.cqs[cq].node].is_dead
    }

    /// Whether it waits for a buffer that the program is no longer able to give.
    fn may_starve(&self, queue: &Queue) -> bool {
        let is_abandoned = |&id: &usize| {
            let Receiver { buffers, cq, .. } = &self.receivers[id];
            matches!(buffers, Buffers::Dropped) || self.cqs[*cq].cq.is_none()
        };
        queue.awaits.iter().flatten().any(is_abandoned)
    }

    fn pending(&self) -> usize {
        self.queues.iter().map(|queue| queue.ledger.pending.len()).sum()
    }

    /// With buffers and time, every request ends by itself.
    fn complete_requests(&mut self) {
        let all = 0..self.queues.len();
        for id in all.clone() {
            if self.may_starve(&self.queues[id]) {
                self.fail(id);
            }
        }
        let mut waiting: Vec<_> = all
            .clone()
            .filter(|&id| self.queues[id].can_post() && self.is_polled(self.queues[id].cq))
            .collect();
        let mut idle = 0;
        while !waiting.is_empty() {
            // A connection has no timeout for half a message, so its owner must give it up.
            for id in all.clone() {
                let is_alone =
                    self.partner(id).is_none_or(|peer| self.state(peer) != Some(QpState::Ready));
                if self.queues[id].is_connection()
                    && is_alone
                    && !waiting.contains(&id)
                    && self.state(id) == Some(QpState::Ready)
                {
                    self.fail(id);
                }
            }
            self.give_back(usize::MAX);
            (0..self.receivers.len()).for_each(|id| self.supply(id, 4));
            // The waits add up to more than any timeout of the model's.
            self.fabric.advance(Duration::from_millis(4 << (idle / 2)));
            let before = self.pending();
            self.poll_all();
            waiting.retain(|&id| !self.drain(id));
            idle = if self.pending() < before { 0 } else { idle + 1 };
            assert!(idle < 24 || waiting.is_empty(), "queues {waiting:?} have stalled");
        }
    }

    /// Flushes the receives that queues have to themselves, and ends all traffic.
    fn stop_queues(&mut self) {
        for id in 0..self.queues.len() {
            let Queue { node, receiver, .. } = self.queues[id];
            let own = receiver.filter(|&own| self.receivers[own].form == "own");
            if own.is_some() && self.queues[id].is_unconnected() {
                self.connect(id, id);
            }
            if let Some(own) = own
                && self.queues[id].can_post()
            {
                self.fail(id);
                self.fabric.run_until_idle();
                self.poll(self.receivers[own].cq, usize::MAX);
                let Receiver { cq, pending, buffers, .. } = &self.receivers[own];
                if self.is_polled(*cq) {
                    assert!(pending.is_empty(), "receives {pending:?} were never flushed");
                    assert!(!matches!(buffers, Buffers::Own(queue) if queue.outstanding() > 0));
                }
            }
            // A target lives on at times, to show that it keeps no buffer for a lost initiator.
            if !matches!(self.queues[id].handle, Handle::Target(_)) || self.rng.bool() {
                note!(self, "drop queue {id} of node {node}");
                drop(self.take_handle(id));
            }
            own.into_iter().for_each(|own| self.receivers[own].buffers = Buffers::Dropped);
        }
        self.fabric.advance(Duration::from_secs(3600));
        self.poll_all();
        self.give_back(usize::MAX);
    }

    /// A shared queue has all its buffers with the device, with no call made to put them there.
    fn count_buffers(&mut self, id: usize) {
        let Receiver { buffers, cq, pending, shape, .. } = &self.receivers[id];
        let (cq, posted, shape) = (*cq, pending.len() as u32, *shape);
        let srq = match buffers {
            Buffers::Posted(srq) if self.is_polled(cq) => srq.handle().clone(),
            Buffers::Lent(inbox) if self.is_polled(cq) => inbox.handle().clone(),
            _ => return,
        };
        let Some(Shape { buffers, messages, len, is_striding }) = shape else {
            assert_eq!(self.flood(id, &srq, 0), posted, "receiver {id} has lost a buffer");
            let Receiver { buffers: Buffers::Posted(srq), pending, .. } = &self.receivers[id]
            else {
                unreachable!()
            };
            return assert_eq!((pending.len(), srq.outstanding()), (0, 0));
        };
        if self.receivers[id].longest > MTU.bytes().into() {
            self.overtake(id, &srq);
        }
        if is_striding {
            // The device may be partway through one buffer. This takes it to the end of the last.
            let taken = self.flood(id, &srq, len);
            assert!(taken >= (buffers - 1) * messages, "receiver {id} took only {taken}");
        }
        assert_eq!(
            self.flood(id, &srq, len),
            buffers * messages,
            "receiver {id} has lost a buffer"
        );
    }

    /// A new connection whose far end receives on a shared queue, and the CQ of its sends.
    fn visit(&mut self, id: usize, srq: &SrqHandle) -> (Qp, Qp, Cq) {
        let Receiver { node, cq: receiving, .. } = self.receivers[id];
        let pd = &self.nodes[node].pd;
        let cq = Cq::new(pd.device(), 127).unwrap();
        let builder = QpBuilder::rc(pd, &cq).context(self.queues.len() as u64).send_depth(40);
        let builder = builder.mtu(MTU).rnr_retries(0).ack_timeout(Duration::from_secs(1));
        let (near, far) = (builder.create_send_only().unwrap(), builder.create_on(srq).unwrap());
        let (near, far) = mlx5_testkit::rig::connect(near, far);
        self.queues.push(Queue::new(node, Handle::Dropped, TransportKind::Rc, receiving, Some(id)));
        (near, far, cq)
    }

    /// Leaves a message half delivered while others go round the ring, which stalls a cyclic one.
    fn overtake(&mut self, id: usize, srq: &SrqHandle) {
        let Receiver { node, cq, longest, .. } = self.receivers[id];
        note!(self, "overtake a message on receiver {id}");
        let (mut slow, mut quick) = (self.visit(id, srq), self.visit(id, srq));
        let Node { function, memory, .. } = &self.nodes[node];
        let send = Request::send(memory.slice(0, longest).unwrap());
        function.add_link_fault(LinkFault::drop().after(1));
        slow.0.post(send).unwrap();
        for _ in 0..10 {
            self.fabric.step();
            quick.0.post(send).unwrap();
            self.fabric.advance(Duration::from_millis(1));
            self.poll(cq, usize::MAX);
            self.give_back(usize::MAX);
        }
        self.fabric.advance(Duration::from_secs(60));
        self.poll(cq, usize::MAX);
        self.give_back(usize::MAX);
    }

    /// Sends to a shared queue until it has no buffer left, and counts the messages that it took.
    fn flood(&mut self, id: usize, srq: &SrqHandle, len: u64) -> u32 {
        let Receiver { node, cq: receiving, .. } = self.receivers[id];
        note!(self, "flood receiver {id}");
        let (mut near, far, mut cq) = self.visit(id, srq);
        let send = Request::send(self.nodes[node].memory.slice(0, len).unwrap()).signalled();
        (0..near.depth()).for_each(|_| near.post(send).unwrap());
        self.fabric.advance(Duration::from_secs(60));
        let taken = cq.poll().flatten().count() as u32;
        assert_eq!(self.poll(receiving, usize::MAX), taken as usize);
        drop((near, far));
        self.give_back(usize::MAX);
        taken
    }

    /// Once its queues are gone and it has been polled until empty, a CQ has all its room.
    fn count_entries(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.handle = Handle::Dropped);
        self.receivers.iter_mut().for_each(|receiver| receiver.buffers = Buffers::Dropped);
        self.poll_all();
        self.give_back(usize::MAX);
        for CqSlot { cq, node, .. } in &mut self.cqs {
            let (Some(cq), Node { pd, is_dead, .. }) = (cq, &self.nodes[*node]) else { continue };
            if *is_dead {
                assert!(matches!(cq.wait(Some(Duration::from_secs(60))), Err(Error::Fatal(_))));
            } else {
                SrqBuilder::new(pd, cq, cq.capacity()).create().unwrap();
            }
        }
    }

    fn count_objects(self) -> BTreeSet<String> {
        let Self { diary: _diary, nodes, cqs, memories, reached, .. } = self;
        drop((cqs, memories));
        for Node { function, pd, memory, objects, binds, is_dead, leaks, .. } in nodes {
            let device = pd.device().clone();
            drop((pd, memory, binds));
            assert!(is_dead || function.objects() == objects, "{:?} are left", function.objects());
            drop(device);
            assert!(is_dead || leaks || function.objects().is_empty());
            assert_eq!(function.take_violations().first().filter(|_| !is_dead), None);
        }
        reached
    }
}
