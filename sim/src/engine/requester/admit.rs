//! Taking a WQE from the ring: checking it, and holding it back for as long as it must wait.

use std::fmt::Display;

use mlx5_prm::wqe::{Address, Data, Operation, SendWqe};
use mlx5_prm::{CompletionMode, FenceMode, Mkey, WqeAv, WqeBaseAv, WqeCtrlSeg, WqeOpcode, u24};
use zerocopy::IntoBytes;

use super::ring::{self, WqeBytes};
use super::{Destination, Kind, Request, Requester, psn};
use crate::engine::Core;
use crate::engine::failure::Failure;
use crate::engine::umr::Umr;
use crate::log::Record;
use crate::profile::Quirk;
use crate::transport::{Delivery, Role};
use crate::wire::packet::{Route, Service, Session};

/// The opcodes whose `opmod` means something.
const MODIFIED: [WqeOpcode; 3] =
    [WqeOpcode::ATOMIC_MASKED_CS, WqeOpcode::ATOMIC_MASKED_FA, WqeOpcode::MMO];

impl Requester {
    /// Takes the next WQE and starts on it. Returns whether there was one that need not wait.
    pub(super) fn admit(
        &mut self,
        core: &mut Core,
        buffer: &mut WqeBytes,
        budget: &mut u32,
    ) -> bool {
        let index = self.ring.fetched;
        if index == self.ring.producer || self.window(core) == 0 {
            return false;
        }
        let bytes = match self.ring.read(&core.memory.dma, self.config.user.qpn, index, buffer) {
            Ok(bytes) => bytes,
            Err(flaw) => return self.reject(core, ring::control(buffer), flaw),
        };
        let (control, transport) = (ring::control(bytes), self.config.transport);
        let trace =
            |core: &mut Core| core.log.trace(Record::Wqe { transport: transport.wqe, bytes });
        if transport.delivery == Delivery::Frames {
            trace(core);
            self.push(control, 0, Kind::Local, 0);
            *budget -= 1;
            return true;
        }
        let wqe = match SendWqe::parse(bytes, transport.wqe) {
            Ok(wqe) => wqe,
            Err(error) => return self.reject(core, control, error),
        };
        let kind = match self.classify(core, &wqe) {
            Ok(kind) => kind,
            Err(reason) => return self.reject(core, control, format_args!("{reason}: {wqe}")),
        };
        if self.waits_for_another_stream(&control) {
            return false;
        }
        if self.stream_has_failed(&control) {
            self.push(control, 0, Kind::Local, 0).failure = Some(Failure::FLUSHED);
            return true;
        }
        if self.must_wait(core, &wqe, kind) || !self.aim(core, &wqe) {
            return false;
        }
        trace(core);
        self.check_fence(core, &wqe);

        let longest = if transport.sends_datagrams() { self.config.mtu } else { u32::MAX }
            .min(self.config.max_message);
        let len = wqe.payload_len();
        let outcome = match wqe.operation() {
            Operation::Umr { control, .. }
                if control.mkey_mask().a() && core.has(Quirk::UnannouncedNoUmrAtomic) =>
            {
                Err(Failure::UMR_REFUSED)
            }
            Operation::Nop if transport.sends_datagrams() && core.has(Quirk::NoUdNop) => {
                Err(Failure::BAD_WQE)
            }
            Operation::Umr { mkey, control, context, translations } => {
                let privileged = transport.role == Role::Registration;
                Umr { mkey, control, context, translations }.execute(
                    &mut core.memory,
                    self.config.user,
                    privileged,
                    core.conditions.umr_limits,
                )
            }
            Operation::Copy { metadata, source, destination } => {
                core.copy((self.config.user, self.stream()), metadata, source, destination)
            }
            Operation::Atomic { atomic, .. } if len != atomic.bytes() as u64 => {
                Err(Failure::SEND_LENGTH)
            }
            _ if len > longest.into() => Err(Failure::SEND_LENGTH),
            _ => Ok(()),
        };
        if outcome.is_ok() && kind != Kind::Local {
            self.push(control, ring::digest(bytes), kind, len as u32);
            self.transmit(core, &wqe, budget);
        } else {
            self.push(control, 0, Kind::Local, 0).failure = outcome.err();
            *budget -= 1;
        }
        true
    }

    fn push(&mut self, control: WqeCtrlSeg, digest: u64, kind: Kind, len: u32) -> &mut Request {
        let (index, first) = (self.ring.fetched, self.assigned);
        let left = self.ring.producer.wrapping_sub(index);
        self.ring.fetched = index.wrapping_add(control.wqe_blocks().clamp(1, left));
        if kind != Kind::Local {
            self.assigned += u64::from(len.div_ceil(self.config.mtu).max(1));
        }
        let request = Request {
            control,
            index,
            digest,
            kind,
            len,
            first,
            end: self.assigned,
            scattered: Vec::new(),
            failure: None,
        };
        self.replies += usize::from(request.has_reply());
        self.requests.push_back_mut(request)
    }

    /// Takes a malformed WQE, to fail it in its turn.
    #[cold]
    fn reject(&mut self, core: &mut Core, control: WqeCtrlSeg, reason: impl Display) -> bool {
        let (qpn, index) = (self.config.user.qpn, self.ring.fetched);
        core.log.violation(format_args!("WQE {index:#x} of QP {qpn:#x} is malformed: {reason}"));
        self.push(control, 0, Kind::Local, 0).failure = Some(Failure::BAD_WQE);
        true
    }

    fn classify(&self, core: &Core, wqe: &SendWqe<'_>) -> Result<Kind, &'static str> {
        let transport = self.config.transport;
        let reliable = transport.reliable().is_some();
        if wqe.control().fm().raw() > FenceMode::SMALL_AND_FENCE.raw() {
            return Err("its fence mode is undefined");
        }
        if wqe.control().ce() == CompletionMode::ON_FIRST_ERROR {
            return Err("completing only the first error is not supported");
        }
        if wqe.control().opmod() != 0 && !MODIFIED.contains(&wqe.control().opcode()) {
            return Err("its opcode has no `opmod`");
        }
        match wqe.operation() {
            Operation::Nop
                if transport.delivery == Delivery::Connected && core.has(Quirk::NopTakesPsn) =>
            {
                Ok(Kind::Message)
            }
            Operation::Nop | Operation::Umr { .. } => Ok(Kind::Local),
            Operation::Copy { .. } if self.copies || reliable && core.settings.every_qp_copies => {
                Ok(Kind::Local)
            }
            Operation::Copy { .. } => Err("the QP has not been given `mmo`"),
            Operation::Send { .. } if reliable || transport.sends_unacknowledged() => {
                Ok(Kind::Message)
            }
            Operation::SendInvalidate { .. } if reliable => Ok(Kind::Message),
            Operation::Write { .. } if transport.writes() && self.config.writes => {
                Ok(Kind::Message)
            }
            Operation::Read { .. } if reliable => Ok(Kind::Read),
            Operation::Atomic { .. } if reliable => Ok(Kind::Atomic),
            _ => Err("its opcode does not suit the QP"),
        }
    }

    fn must_wait(&self, core: &Core, wqe: &SendWqe<'_>, kind: Kind) -> bool {
        // An earlier request may yet have to read through the key that a UMR changes.
        let needs_all = matches!(wqe.operation(), Operation::Umr { .. });
        match wqe.control().fm() {
            _ if needs_all => !self.requests.is_empty(),
            FenceMode::STRONG_ORDERING if core.has(Quirk::StrongOrderPassesReads) => {
                self.requests.len() > self.replies
            }
            FenceMode::STRONG_ORDERING => !self.requests.is_empty(),
            FenceMode::FENCE | FenceMode::SMALL_AND_FENCE => {
                self.replies > 0 || core.memory.holds(self.stream())
            }
            _ => {
                matches!(kind, Kind::Read | Kind::Atomic) && self.replies >= self.config.max_replies
            }
        }
    }

    /// Linux and libmlx5 put a small fence after a UMR, so a card may start the next WQE before the
    /// key has changed. One that was posted after the UMR had run is safe.
    fn check_fence(&mut self, core: &mut Core, wqe: &SendWqe<'_>) {
        let (index, name) = (self.ring.fetched, |key| Mkey::new().with_key(key).index());
        let fenced = !matches!(wqe.control().fm(), FenceMode::NONE | FenceMode::FENCE);
        self.unfenced.retain(|&(_, later)| !fenced && index.wrapping_sub(later).cast_signed() < 0);
        let races = |&(key, _): &(u24, u16)| match wqe.operation() {
            Operation::Copy { source, destination, .. } => {
                [source, destination].iter().any(|buffer| name(buffer.lkey()) == key)
            }
            _ => {
                wqe.data().any(|piece| matches!(piece, Data::Pointer(to) if name(to.lkey()) == key))
            }
        };
        if self.unfenced.iter().any(races) {
            core.log.violation(format_args!(
                "WQE {index:#x} of QP {:#x} uses a key with no small fence after its UMR",
                self.config.user.qpn
            ));
        }
        if let Operation::Umr { mkey, .. } = wqe.operation() {
            self.unfenced.push((name(mkey), self.ring.producer));
        }
    }

    /// Turns to the WQE's destination. A DC initiator must first finish with its present target.
    fn aim(&mut self, core: &mut Core, wqe: &SendWqe<'_>) -> bool {
        let vector = match wqe.address() {
            Some(Address::Long(vector)) => *vector,
            Some(Address::Short(base)) => {
                let mut vector = WqeAv::new();
                vector.as_mut_bytes()[..WqeBaseAv::BYTES].copy_from_slice(base.as_bytes());
                vector
            }
            _ => return true,
        };
        let (route, qpn) =
            (core.port.route(&vector, self.config.pkey_index), vector.dqp_dct().value());
        let service = match self.config.transport.delivery {
            Delivery::Dynamic => {
                let access_key = vector.dc_key();
                if self.is_connected_to(&route, qpn, access_key) {
                    return true;
                } else if !self.requests.is_empty() {
                    return false;
                }
                core.sessions = core.sessions.wrapping_add(1);
                Service::Dynamic(Session {
                    access_key,
                    number: core.sessions,
                    first_psn: psn(self.assigned),
                })
            }
            Delivery::Datagrams => {
                let own = vector.qkey_is_controlled();
                Service::Datagram { qkey: if own { self.config.qkey } else { vector.qkey() } }
            }
            Delivery::Connected
            | Delivery::Extended
            | Delivery::Unacknowledged
            | Delivery::Local
            | Delivery::Frames => return true,
        };
        self.destination = Destination { route, service, qpn };
        true
    }

    /// A connection lasts only while it has requests, so a target's number can be reused.
    fn is_connected_to(&self, route: &Route, dctn: u32, access_key: u64) -> bool {
        let now = &self.destination;
        !self.requests.is_empty()
            && (now.route, now.qpn) == (*route, dctn)
            && matches!(now.service, Service::Dynamic(session) if session.access_key == access_key)
    }
}
