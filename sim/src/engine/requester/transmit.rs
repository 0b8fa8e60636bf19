//! Cutting a request into packets.

use mlx5_prm::WqeRaddrSeg;
use mlx5_prm::wqe::{self, Address, Data, Operation, SendWqe};

use super::ring::{self, WqeBytes};
use super::{Kind, Request, Requester, psn};
use crate::engine::Core;
use crate::engine::failure::Failure;
use crate::memory::keys::{Access, Buffer, User};
use crate::memory::{Denied, Memory};
use crate::transport::Role;
use crate::wire::packet::{Atomic, Body, Disorder, Extra, Packet, Part, Service};

/// Unacknowledged packets of a QP whose peer is in this process.
const WINDOW: u64 = 512;
/// The same through a socket, whose buffer is small. Reads are asked for in parts of this size too.
const SOCKET_WINDOW: u64 = 32;

impl Requester {
    /// How many more packets may be sent before one is acknowledged.
    pub(super) fn window(&self, core: &Core) -> u64 {
        let size = if core.is_far(&self.destination.route) { SOCKET_WINDOW } else { WINDOW };
        size.saturating_sub(self.sending - self.acknowledged)
    }

    /// Reads a request's WQE once more.
    pub(super) fn reread<'a>(
        &self,
        core: &mut Core,
        request: &Request,
        buffer: &'a mut WqeBytes,
    ) -> Result<SendWqe<'a>, Failure> {
        let (qpn, index) = (self.config.user.qpn, request.index);
        let bytes = self.ring.read(&core.memory.dma, qpn, index, buffer).ok();
        let same = bytes.filter(|bytes| ring::digest(bytes) == request.digest);
        same.and_then(|bytes| SendWqe::parse(bytes, self.config.transport.wqe).ok()).ok_or_else(
            || {
                core.log.violation(format_args!(
                    "WQE {index:#x} of QP {qpn:#x} changed before it completed"
                ));
                Failure::BAD_WQE
            },
        )
    }

    /// Goes on with the request at the cursor. Returns whether it could.
    pub(super) fn resume(
        &mut self,
        core: &mut Core,
        buffer: &mut WqeBytes,
        budget: &mut u32,
    ) -> bool {
        let request = &self.requests[self.cursor];
        // The parts of a read share one responder resource.
        let part_pending =
            request.kind == Kind::Read && self.sending > request.first.max(self.acknowledged);
        if request.failure.is_some() || part_pending || self.window(core) == 0 {
            return false;
        }
        match self.reread(core, request, buffer) {
            Ok(wqe) => self.transmit(core, &wqe, budget),
            Err(failure) => self.requests[self.cursor].failure = Some(failure),
        }
        true
    }

    /// Sends packets of the request at the cursor: at least one, and more as far as limits allow.
    pub(super) fn transmit(&mut self, core: &mut Core, wqe: &SendWqe<'_>, budget: &mut u32) {
        let Request { first, end, len, kind, .. } = self.requests[self.cursor];
        let mtu = self.config.mtu;
        if let Some(Address::Xrc(segment)) = wqe.address() {
            self.destination.service = Service::Extended { srq: segment.xrc_srqn() };
        }
        loop {
            let done = self.sending - first;
            let offset = done as u32 * mtu;
            let part = Part { first: done == 0, last: self.sending + 1 == end };
            let packets = match kind {
                Kind::Read if core.is_far(&self.destination.route) => {
                    (SOCKET_WINDOW - done % SOCKET_WINDOW).min(end - self.sending)
                }
                Kind::Read => end - self.sending,
                _ => 1,
            };
            let mut payload = Vec::new();
            if kind == Kind::Message {
                payload = core.payload();
                if let Err(denied) =
                    gather(&mut core.memory, self.config.user, wqe, offset, mtu, &mut payload)
                {
                    self.requests[self.cursor].failure = Some(Failure::sending(denied));
                    return;
                }
            }
            let body = body(wqe.operation(), part, len, (offset, packets as u32 * mtu));
            self.emit(core, body, part.last && wqe.control().se(), payload);
            self.sending += packets;
            self.sent = self.sent.max(self.sending);
            *budget -= 1;
            if self.config.transport.sends_unacknowledged() {
                self.acknowledged = self.sending;
            }
            if kind != Kind::Message || part.last || *budget == 0 || self.window(core) == 0 {
                return;
            }
        }
    }

    /// As a DC initiator stops, tells its target, if that may hold half of a request.
    pub(in crate::engine) fn hang_up(&mut self, core: &mut Core) {
        if matches!(self.destination.service, Service::Dynamic(_))
            && (self.cut_short
                || self.requests.iter().any(|request| request.is_divisible(self.sent)))
        {
            self.emit(core, Body::Disconnect, false, Vec::new());
            // The connection is over.
            self.destination.service = Service::Connected;
        }
    }

    fn emit(&self, core: &mut Core, body: Body, solicited: bool, payload: Vec<u8>) {
        if self.config.transport.role != Role::SubnetManagement {
            core.outbox.push(Packet {
                route: self.destination.route,
                service: self.destination.service,
                source_qp: self.config.source_qp,
                destination_qp: self.destination.qpn,
                psn: psn(self.sending),
                solicited,
                disorder: match self.config.transport.sends_unacknowledged() {
                    true => Disorder::None,
                    false => core.disorder(self.config.ordering, &self.destination.route),
                },
                body,
                payload,
            });
        }
    }
}

/// The headers of one packet of a message of `len` bytes. A read asks for the given range of it.
fn body(operation: Operation<'_>, part: Part, len: u32, (offset, most): (u32, u32)) -> Body {
    let range = |remote: &WqeRaddrSeg| Buffer { address: remote.raddr(), key: remote.rkey(), len };
    let at_end = |extra: Option<Extra>| extra.filter(|_| part.last).unwrap_or(Extra::None);
    match operation {
        Operation::Write { remote, immediate } => {
            let remote = if part.first { range(remote) } else { Buffer::default() };
            Body::Write { part, remote, extra: at_end(immediate.map(Extra::Immediate)) }
        }
        Operation::Read { remote } => Body::Read(range(remote).part(offset, most)),
        Operation::Atomic { remote, atomic } => {
            Body::Atomic { remote: range(remote), operation: operands(atomic) }
        }
        Operation::SendInvalidate { rkey } => {
            Body::Send { part, extra: at_end(Some(Extra::Invalidate(rkey))) }
        }
        Operation::Send { immediate } => {
            Body::Send { part, extra: at_end(immediate.map(Extra::Immediate)) }
        }
        Operation::Nop => Body::Write { part, remote: Buffer::default(), extra: Extra::None },
        _ => unreachable!("other operations have no packets"),
    }
}

fn operands(atomic: wqe::Atomic) -> Atomic {
    match atomic {
        wqe::Atomic::CompareSwap { compare, swap } => Atomic::CompareSwap { swap, compare },
        wqe::Atomic::FetchAdd { add } => Atomic::FetchAdd { add },
        wqe::Atomic::MaskedCompareSwap { compare, compare_mask, swap, swap_mask, .. } => {
            Atomic::MaskedCompareSwap { swap, compare, swap_mask, compare_mask }
        }
        wqe::Atomic::MaskedFetchAdd { add, boundary, .. } => {
            Atomic::MaskedFetchAdd { add, boundary }
        }
        _ => unreachable!("the parser has no other atomics"),
    }
}

/// The pieces of a WQE's data that hold up to `len` bytes from `offset` on, each with where in it
/// they start and how many it holds.
pub(super) fn pieces<'a>(
    wqe: &SendWqe<'a>,
    mut offset: u32,
    mut len: u32,
) -> impl Iterator<Item = (Data<'a>, u32, u32)> + use<'a> {
    wqe.data().filter_map(move |piece| {
        let start = offset.min(piece.length());
        let count = len.min(piece.length() - start);
        (offset, len) = (offset - start, len - count);
        (count > 0).then_some((piece, start, count))
    })
}

fn gather(
    memory: &mut Memory,
    user: User,
    wqe: &SendWqe<'_>,
    offset: u32,
    len: u32,
    out: &mut Vec<u8>,
) -> Result<(), Denied> {
    for (piece, start, count) in pieces(wqe, offset, len) {
        match piece {
            // The WQE is a copy, which does not wrap.
            Data::Inline(bytes) => {
                out.extend_from_slice(&bytes.as_slices().0[start as usize..][..count as usize])
            }
            Data::Pointer(segment) => memory.read(
                user,
                Access::LocalRead,
                Buffer::from(segment).part(start, count),
                out,
            )?,
        }
    }
    Ok(())
}
