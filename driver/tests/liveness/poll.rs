//! Moving the fabric, taking completions, and giving messages back.

use std::time::Duration;

use mlx5::{Completion, CompletionError, Grh, TransportKind, Wake};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::world::*;

impl World {
    pub(crate) fn run(&mut self) {
        let choice = self.rng.u8(..4);
        note!(self, "run {}", ["a step", "a step", "until idle", "for 7 ms"][usize::from(choice)]);
        match choice {
            0 | 1 => _ = self.fabric.step(),
            2 => self.fabric.run_until_idle(),
            _ => self.fabric.advance(Duration::from_millis(7)),
        }
    }

    fn pick_cq(&mut self) -> Option<usize> {
        self.pick(|world| &world.cqs, |slot| slot.cq.is_some())
    }

    pub(crate) fn poll_some(&mut self) {
        for _ in 0..3 {
            let most = self.choose(&[0, 1, 1, 2, 5, usize::MAX, usize::MAX]);
            self.pick_cq().into_iter().for_each(|cq| _ = self.poll(cq, most));
        }
    }

    pub(crate) fn poll_all(&mut self) {
        (0..self.cqs.len()).for_each(|cq| _ = self.poll(cq, usize::MAX));
    }

    pub(crate) fn arm(&mut self) {
        let Some(id) = self.pick_cq() else { return };
        let CqSlot { cq: Some(cq), is_armed, node, .. } = &mut self.cqs[id] else { unreachable!() };
        let armed = cq.arm(Wake::Any);
        note!(self, "arm cq {id}: {armed:?}");
        assert!(armed.is_ok() || self.nodes[*node].is_dead);
        *is_armed = matches!(armed, Ok(true));
        // The device sees the doorbell before it has anything more to complete.
        self.fabric.step();
    }

    pub(crate) fn poll(&mut self, id: usize, most: usize) -> usize {
        let CqSlot { cq: Some(cq), is_armed, form, .. } = &mut self.cqs[id] else { return 0 };
        let outcomes: Vec<_> = cq.poll().take(most).collect();
        let count = outcomes.len();
        if count > 0 {
            note!(self, "poll cq {id} for {most}");
            self.reached.insert(format!("polled {form}"));
        }
        if count > 0
            && std::mem::take(is_armed)
            && let Ok(descriptor) = cq.descriptor()
        {
            // The device's thread raises it, so it may take a moment.
            let mut descriptor = [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)];
            let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
            assert_eq!(rustix::event::poll(&mut descriptor, Some(&patience)), Ok(1), "no wake-up");
            self.reach("woken");
        }
        for outcome in outcomes {
            match outcome {
                Ok(completion) => self.succeed(id, completion),
                Err(error) => self.take_error(id, &error),
            }
        }
        count
    }

    fn succeed(&mut self, cq: usize, completion: Completion) {
        let (cookie, context) = (completion.cookie(), completion.context());
        note!(
            self,
            "  {cookie} of queue {context}: {:?} of {}",
            completion.kind(),
            completion.byte_len()
        );
        let Owner::Receiver(id) = self.account(cq, cookie, context, true) else { return };
        let transport = self.queues[context as usize].transport;
        self.reach(format!("{transport:?} received on {}", self.receivers[id].form));
        // Dropping a completion gives its message back too.
        if self.one_in(8) {
            return;
        }
        let Some(message) = completion.into_message() else { return };
        let bytes = match &self.receivers[id].buffers {
            Buffers::Lent(inbox) => Some(inbox.bytes(&message).to_vec()),
            _ => None,
        };
        let header = if transport == TransportKind::Ud { Grh::BYTES } else { 0 };
        let payload = bytes.as_ref().and_then(|bytes| bytes.get(header..)).unwrap_or_default();
        let follows = |pair: &[u8]| usize::from(pair[1]) == (usize::from(pair[0]) + 1) % PERIOD;
        assert!(payload.windows(2).all(follows), "the message is none that was sent");
        self.held.push(Held { receiver: id, message, bytes });
    }

    fn take_error(&mut self, cq: usize, error: &CompletionError) {
        let (cookie, context) =
            (error.cookie(), error.context().unwrap_or_else(|| panic!("{error}")));
        note!(self, "  {cookie:?} of queue {context}: {:?}", error.syndrome());
        match cookie {
            Some(cookie) => _ = self.account(cq, cookie, context, false),
            // A request of the driver's own has failed, or the first of a replaying queue.
            None => {
                let queue = &mut self.queues[context as usize];
                assert!(!error.is_receive() && queue.cq == cq, "{error}");
                queue.ledger.has_failed = true;
            }
        }
    }

    /// Strikes a cookie off, and checks that it came on its own CQ and with its queue's context.
    fn account(&mut self, cq: usize, cookie: u64, context: u64, succeeded: bool) -> Owner {
        let owner = self.owners[&cookie];
        match owner {
            Owner::Queue(id) => {
                assert_eq!((cq, context), (self.queues[id].cq, id as u64));
                let what = self.queues[id].ledger.complete(cookie, succeeded).what;
                self.reach(format!("{what} {}", if succeeded { "succeeded" } else { "failed" }));
            }
            Owner::Receiver(id) => {
                let receiver = &mut self.receivers[id];

                assert_eq!((cq, self.queues[context as usize].receiver), (receiver.cq, Some(id)));
                let is_due = receiver.shape.is_some() || receiver.pending.remove(&cookie);
                assert!(is_due, "receive {cookie} completed twice");
            }
        }
        owner
    }

    /// Asks a queue whether it has a completion to come, and holds it to the answer.
    pub(crate) fn drain(&mut self, id: usize) -> bool {
        let Queue { handle, ledger, .. } = &mut self.queues[id];
        if with_qp!(&mut *handle, |qp| qp.drain()) == Some(false) {
            return false;
        }
        match handle {
            Handle::Replay(qp) if ledger.has_failed => {
                let Ok(taken) = qp.take_outstanding() else { return true };
                ledger.take(&Vec::from_iter(taken.requests().iter().map(|it| it.cookie())));
                self.reach("replay taken");
            }
            Handle::Dropped => {}
            _ => ledger.drained(),
        }
        true
    }

    pub(crate) fn give_back_messages(&mut self) {
        let count = self.rng.usize(1..8);
        self.give_back(count);
    }

    /// Releases or drops up to `count` messages, in any order and on any thread.
    pub(crate) fn give_back(&mut self, count: usize) {
        for _ in 0..count.min(self.held.len()) {
            let Held { receiver, message, bytes } =
                self.held.swap_remove(self.rng.usize(..self.held.len()));
            let way = self.rng.u8(..20);
            note!(
                self,
                "{} a message of receiver {receiver}",
                if way < 10 { "release" } else { "drop" }
            );
            let mut inbox = match &mut self.receivers[receiver].buffers {
                Buffers::Lent(inbox) => Some(inbox),
                _ => None,
            };
            if let Some(inbox) = &inbox {
                assert!(bytes.as_deref() == Some(inbox.bytes(&message)), "a held message changed");
            }
            match (way, &mut inbox) {
                (..10, Some(inbox)) => inbox.release(message),
                (10, _) => std::thread::spawn(|| drop(message)).join().unwrap(),
                _ => drop(message),
            }
        }
    }
}
