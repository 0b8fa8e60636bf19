//! Dropping, failing and restarting things, and faults of the link and the device.

use std::time::Duration;

use mlx5::prm::HealthSyndrome;
use mlx5::sim::{CommandFault, LinkFault};
use mlx5::{Pd, QpState};

use crate::create::change;
use crate::world::*;

impl World {
    pub(crate) fn drop_any(&mut self) {
        let (node, choice) = (self.pick_node(), self.rng.u8(..12));
        let ((), struck) = self.refusing(node, 60, |world| match choice {
            0 => {
                let id = world.pick(|world| &world.cqs, |it| it.node == node && it.cq.is_some());
                note!(world, "drop cq {id:?}");
                id.into_iter().for_each(|id| world.cqs[id].cq = None);
            }
            1 | 2 => {
                let id = world.pick(|world| &world.receivers, |it| it.node == node);
                note!(world, "drop receiver {id:?}");
                id.into_iter().for_each(|id| world.receivers[id].buffers = Buffers::Dropped);
            }
            3..6 => {
                let id = world.pick(|world| &world.memories, |(on, _)| *on == node);
                note!(world, "drop memory {id:?}");
                id.into_iter().for_each(|id| drop(world.memories.remove(id)));
            }
            _ => {
                let id =
                    world.pick_queue(|it| it.node == node && !matches!(it.handle, Handle::Dropped));
                note!(world, "drop queue {id:?}");
                id.into_iter().for_each(|id| drop(world.take_handle(id)));
            }
        });
        if struck {
            self.nodes[node].leaks = true;
            self.reach("destroy refused");
        }
    }

    pub(crate) fn fail_any(&mut self) {
        if let Some(id) = self.pick_queue(Queue::can_post) {
            _ = self.refusing(self.queues[id].node, 8, |world| world.try_fail(id));
        }
    }

    fn try_fail(&mut self, id: usize) -> mlx5::Result<()> {
        note!(self, "fail queue {id}");
        with_qp!(&self.queues[id].handle, |qp| qp.fail()).unwrap_or(Ok(()))
    }

    pub(crate) fn fail(&mut self, id: usize) {
        let outcome = self.try_fail(id);
        assert!(outcome.is_ok() || self.nodes[self.queues[id].node].is_dead, "{outcome:?}");
    }

    pub(crate) fn state(&self, id: usize) -> Option<QpState> {
        Some(with_qp!(&self.queues[id].handle, |qp| qp.query())?.ok()?.state)
    }

    /// Resets and connects a queue and its peer, or recovers one. Mostly it has failed.
    pub(crate) fn restart_any(&mut self) {
        let is_any = self.one_in(5);
        let Some(id) = self.pick_queue(|it| it.can_post() && (is_any || it.ledger.has_failed))
        else {
            return;
        };
        let peer = self.partner(id).unwrap_or(id);
        self.restart(id);
        if peer != id {
            self.restart(peer);
        }
        if self.queues[id].is_unconnected() && self.queues[peer].is_unconnected() && !self.one_in(5)
        {
            self.connect(id, peer);
        }
    }

    /// The other end of a connection, if both still have it.
    pub(crate) fn partner(&self, id: usize) -> Option<usize> {
        let (peer, number) = self.queues[id].peer?;
        (self.queues[peer].is_connection() && self.queues[peer].peer == Some((id, number)))
            .then_some(peer)
    }

    fn restart(&mut self, id: usize) {
        let Queue { node, cq, receiver, .. } = self.queues[id];
        let own = receiver.filter(|&it| self.receivers[it].form == "own");
        let is_datagram = matches!(self.queues[id].handle, Handle::Ud(_));
        // Without these steps it may well be refused, and must then be as it was.
        if !self.one_in(6) {
            if !is_datagram {
                self.fail(id);
            }
            for _ in 0..2 {
                self.fabric.run_until_idle();
                self.poll(cq, usize::MAX);
                own.into_iter().for_each(|own| _ = self.poll(self.receivers[own].cq, usize::MAX));
                self.drain(id);
            }
        }
        let is_due = self.drain(id)
            && !self.nodes[node].is_dead
            && match own.map(|own| &self.receivers[own]) {
                _ if is_datagram => self.state(id) == Some(QpState::SendError),
                Some(own) => matches!(own.buffers, Buffers::Own(_)) && own.pending.is_empty(),
                None => true,
            };
        let what = match self.queues[id].handle {
            Handle::Ud(_) => "recover Ud",
            Handle::Dc(_) => "recover Dc",
            _ => "reset",
        };
        let (mut outcome, struck) = self.refusing(node, 3, |world| world.try_restart(id, own));
        note!(self, "{what} queue {id}: {outcome:?}");
        if struck && outcome.is_err() {
            self.reach(format!("{what} refused"));
            // It is as it was, or takes no request. The ledger finds out if it is neither.
            self.queues[id].ledger.restart();
            self.queues[id].may_refuse = true;
            if self.rng.bool() {
                return;
            }
            outcome = self.try_restart(id, own);
        }
        assert!(outcome.is_ok() || !is_due, "{outcome:?}");
        if outcome.is_ok() {
            let queue = &mut self.queues[id];
            assert!(queue.ledger.pending.is_empty(), "it forgot {:?}", queue.ledger.pending);
            queue.ledger.restart();
            (queue.peer, queue.may_refuse) = (None, false);
            self.reach(what);
        }
    }

    fn try_restart(&mut self, id: usize, own: Option<usize>) -> mlx5::Result<()> {
        let handle = self.take_handle(id);
        let receives = own.and_then(|own| match &mut self.receivers[own].buffers {
            Buffers::Own(queue) => Some(queue),
            _ => None,
        });
        let (handle, outcome) = match handle {
            Handle::Rc(qp) => change(qp.reset(receives), Handle::Unconnected, Handle::Rc),
            Handle::Replay(qp) => {
                change(qp.reset(receives), Handle::UnconnectedReplay, Handle::Replay)
            }
            Handle::Ud(mut qp) => {
                let outcome = qp.recover();
                (Handle::Ud(qp), outcome)
            }
            Handle::Dc(mut qp) => {
                let outcome = qp.recover();
                (Handle::Dc(qp), outcome)
            }
            _ => unreachable!(),
        };
        self.queues[id].handle = handle;
        outcome
    }

    pub(crate) fn disturb_link(&mut self) {
        let (node, choice) = (self.pick_node(), self.rng.u8(..12));
        let late = LinkFault::delay(Duration::from_millis(self.rng.u64(1..9)));
        let mut fault = self
            .choose(&[LinkFault::drop(), LinkFault::duplicate(), late])
            .after(self.rng.u64(..6));
        if self.one_in(3) {
            fault = fault.only_responses();
        }
        note!(self, "link of node {node}: way {choice} with {fault:?}");
        let function = &self.nodes[node].function;
        match choice {
            0..3 => function.add_link_fault(fault),
            3 => function.add_link_fault(fault.one_in(5)),
            4 => function.add_link_fault(fault.repeated()),
            5 => function.set_port_up(false),
            6 => function.set_scrambled_messages(true),
            _ => self.mend_links(),
        }
    }

    pub(crate) fn mend_links(&self) {
        for Node { function, .. } in &self.nodes {
            function.clear_link_faults();
            function.set_port_up(true);
        }
    }

    pub(crate) fn disturb_device(&mut self) {
        if self.one_in(15) {
            let node = self.pick_node();
            self.kill(node);
        }
    }

    pub(crate) fn kill(&mut self, node: usize) {
        let way = self.rng.u8(..4);
        note!(
            self,
            "node {node}: {}",
            ["stall", "reset", "unplug", "fail health"][usize::from(way)]
        );
        let Node { function, pd, is_dead, .. } = &mut self.nodes[node];
        // From here on the driver has cut the device off, which the model may well complain of.
        assert_eq!(function.take_violations().first().filter(|_| !*is_dead), None);
        match way {
            0 => function.add_command_fault(CommandFault::stall()),
            1 => function.reset(),
            2 => function.unplug(),
            _ => function.fail_health(HealthSyndrome::FW_INTERNAL_ERR),
        }
        // The driver's thread would notice within a second, but at no step that a seed fixes.
        assert!(Pd::new(pd.device()).is_err() && pd.device().health().is_err());
        function.clear_command_faults();
        *is_dead = true;
        self.reach("device died");
    }
}
