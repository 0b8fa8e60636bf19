//! What a request in sequence does to memory and to the receive queue.

use mlx5_prm::{AtomicMode, CqeFormat, CqeOpcode, CqeStridingCount};

use super::{Answer, Inbound, Rejection, Reply, Responder, Target};
use crate::engine::cq::Completion;
use crate::engine::failure::Failure;
use crate::engine::receive::Slot;
use crate::engine::{Core, MAX_MESSAGE, umr};
use crate::memory::keys::{Access, Buffer};
use crate::memory::{Denied, Order, Stream};
use crate::wire::packet::{Atomic, Body, Disorder, Extra, Packet, Part, Service, Verdict};

impl From<Denied> for Rejection {
    fn from(_: Denied) -> Self {
        Self::Access
    }
}

fn require(condition: bool) -> Result<(), Rejection> {
    if condition { Ok(()) } else { Err(Rejection::Invalid) }
}

/// How the packet's payload is placed, given the level from which its kind may be out of order.
fn placement(
    target: &Target,
    core: &mut Core,
    packet: &Packet,
    part: Part,
    from: Disorder,
) -> (Stream, Order) {
    let level = packet.disorder.min(core.disorder(target.ordering, &packet.route));
    (target.stream(), core.order(target.stream(), target.ordering, level >= from, part))
}

impl Responder {
    /// Returns how many PSNs the request takes.
    pub(super) fn execute(
        &mut self,
        target: &mut Target,
        core: &mut Core,
        packet: &Packet,
    ) -> Result<u32, Rejection> {
        let (len, mtu) = (packet.payload.len() as u32, target.mtu);
        if let Body::Send { part, .. } | Body::Write { part, .. } = packet.body {
            require(
                part.first == self.inbound.is_none() && (len == mtu || part.last && len < mtu),
            )?;
        }
        if let Service::Extended { srq } = packet.service {
            require(target.turn_to(core, srq, self.inbound.is_some()))?;
        }
        let (packets, answer) = match packet.body {
            Body::Send { part, extra } => {
                return self.accept_send(target, core, packet, part, extra).map(|()| 1);
            }
            Body::Write { part, remote, extra } => {
                return self.accept_write(target, core, packet, (part, remote, extra)).map(|()| 1);
            }
            Body::Read(remote) => {
                require(target.readable && remote.len <= MAX_MESSAGE)?;
                self.make_way(target, core)?;
                if remote.len > 0 {
                    core.memory.keys.check(target.user, Access::RemoteRead, remote)?;
                }
                (
                    target.packets(remote.len),
                    Answer::Read { remote, user: target.user, first: true },
                )
            }
            Body::Atomic { remote, operation } => {
                self.make_way(target, core)?;
                let old = apply(target, core, remote, operation)?;
                if self.results.len() >= target.max_replies {
                    self.results.pop_front();
                }
                self.results.push_back((packet.psn, old));
                (1, Answer::Atomic(old))
            }
            _ => return Err(Rejection::Invalid),
        };
        self.replies.push_back(Reply {
            psn: packet.psn,
            end: packet.psn + packets,
            repeated: false,
            answer,
        });
        Ok(packets)
    }

    /// Room for a message whose first packet is this one, with `len` bytes for the buffer.
    fn claim(
        &mut self,
        target: &mut Target,
        core: &mut Core,
        len: u32,
        packet: &Packet,
    ) -> Result<Slot, Rejection> {
        self.spare.take().map_or_else(|| target.claim(core, len, packet.disorder), Ok)
    }

    /// A read or atomic needs a responder resource, and every earlier message in place.
    fn make_way(&self, target: &Target, core: &mut Core) -> Result<(), Rejection> {
        core.memory.settle(target.stream());
        let in_use = self.replies.iter().filter(|reply| !reply.repeated).count();
        require(self.inbound.is_none() && in_use < target.max_replies)
    }

    fn accept_write(
        &mut self,
        target: &mut Target,
        core: &mut Core,
        packet: &Packet,
        (part, remote, extra): (Part, Buffer, Extra),
    ) -> Result<(), Rejection> {
        let (remote, offset) = match self.inbound {
            None => (remote, 0),
            Some(Inbound::Write { remote, received }) => (remote, received),
            Some(Inbound::Send { .. }) => return Err(Rejection::Invalid),
        };
        let received = offset + packet.payload.len() as u32;
        let fits = if part.last { received == remote.len } else { received < remote.len };
        require(target.writable && fits && remote.len <= MAX_MESSAGE)?;
        if part.first && !part.last {
            core.memory.keys.check(target.user, Access::RemoteWrite, remote)?;
        }
        let slot = match extra {
            Extra::Immediate(_) => Some(self.claim(target, core, 0, packet)?),
            _ => None,
        };
        // An empty write touches nothing, so its key is not looked at.
        if received > offset {
            let placement = placement(target, core, packet, part, Disorder::ReadsAndWrites);
            let buffer = remote.part(offset, received - offset);
            if core
                .memory
                .write(target.user, Access::RemoteWrite, buffer, &packet.payload, placement)
                .is_err()
            {
                match slot {
                    Some(_) if packet.service == Service::Unacknowledged => self.spare = slot,
                    Some(slot) => target.fail(core, slot, Failure::REFUSED_ACCESS),
                    None => {}
                }
                return Err(Rejection::Access);
            }
        }
        self.inbound = (!part.last).then_some(Inbound::Write { remote, received });
        if let Some(mut slot) = slot {
            target.shrink(core, &mut slot, 0);
            let cqe = target.cqe(
                core,
                slot,
                received,
                CqeStridingCount::new().with_first(true).with_last(true),
            );
            target.deliver(core, packet, extra, cqe.with_opcode(CqeOpcode::RESP_WR_IMM).into());
        }
        Ok(())
    }

    fn accept_send(
        &mut self,
        target: &mut Target,
        core: &mut Core,
        packet: &Packet,
        part: Part,
        extra: Extra,
    ) -> Result<(), Rejection> {
        let len = packet.payload.len() as u32;
        let (mut slot, offset) = match self.inbound {
            None | Some(Inbound::Send { slot: None, .. }) => {
                (self.claim(target, core, len, packet)?, 0)
            }
            Some(Inbound::Send { slot: Some(slot), received }) => (slot, received),
            Some(Inbound::Write { .. }) => return Err(Rejection::Invalid),
        };
        self.inbound = None;
        let format =
            if part == Part::ONLY { target.scatter_format(core, len) } else { CqeFormat::PLAIN };
        let placement = (format == CqeFormat::PLAIN)
            .then(|| placement(target, core, packet, part, Disorder::All));
        let received = offset + len;
        target.grow(core, &mut slot, received);
        let mut outcome = target.scatter(core, (slot, offset), &packet.payload, placement);
        if received > MAX_MESSAGE {
            outcome = Err(Failure::RECEIVE_LENGTH);
        }
        if let (Ok(()), Extra::Invalidate(rkey)) = (outcome, extra)
            && !umr::invalidate(&mut core.memory, target.user, rkey)
        {
            outcome = Err(Failure::REFUSED_ACCESS);
        }
        outcome.map_err(|failure| abandon(target, core, slot, failure))?;

        let completes = part.last || target.completes_packets(core);
        if completes {
            target.shrink(core, &mut slot, received);
            let flags = CqeStridingCount::new().with_first(part.first).with_last(part.last);
            let cqe = target.cqe(core, slot, received, flags).with_format(format).with_opcode(
                match extra {
                    Extra::None => CqeOpcode::RESP_SEND,
                    Extra::Immediate(_) => CqeOpcode::RESP_SEND_IMM,
                    Extra::Invalidate(_) => CqeOpcode::RESP_SEND_INV,
                },
            );
            target.deliver(core, packet, extra, Completion { data: &packet.payload, ..cqe.into() });
        }
        self.inbound =
            (!part.last).then_some(Inbound::Send { slot: (!completes).then_some(slot), received });
        Ok(())
    }
}

/// Completes a receive WQE in error, and chooses what the requester is told.
fn abandon(target: &mut Target, core: &mut Core, slot: Slot, failure: Failure) -> Rejection {
    target.fail(core, slot, failure);
    Rejection::Reported(match failure {
        Failure::RECEIVE_LENGTH => Verdict::InvalidRequest,
        Failure::REFUSED_ACCESS => Verdict::AccessError,
        _ => Verdict::OperationError,
    })
}

/// Executes an atomic on a word in host order, and returns the old value.
fn apply(
    target: &Target,
    core: &mut Core,
    remote: Buffer,
    operation: Atomic,
) -> Result<u64, Rejection> {
    let needs = match (operation.is_masked(), remote.len) {
        (false, 8) => AtomicMode::IB_SPEC,
        (true, 8) => AtomicMode::ONLY_8B,
        (true, 4) => AtomicMode::UP_TO_8B,
        _ => return Err(Rejection::Invalid),
    };
    require(
        target.atomic_mode.raw() >= needs.raw() && remote.address.is_multiple_of(remote.len.into()),
    )?;
    let mut word = core.payload();
    core.memory.read(target.user, Access::Atomic, remote, &mut word)?;
    let old = if let Ok(bytes) = word[..].try_into() {
        let old = u64::from_ne_bytes(bytes);
        word.copy_from_slice(&operation.apply(old).to_ne_bytes());
        old
    } else {
        let old = word[..].try_into().map_or(0, u32::from_ne_bytes).into();
        word.copy_from_slice(&(operation.apply(old) as u32).to_ne_bytes());
        old
    };
    core.memory.write(
        target.user,
        Access::Atomic,
        remote,
        &word,
        (target.stream(), Order::ByKey),
    )?;
    core.memory.settle(target.stream());
    core.recycle(word);
    Ok(old)
}
