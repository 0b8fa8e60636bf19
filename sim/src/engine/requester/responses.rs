//! Acknowledgements, replies, and what happens when they do not come.

use std::time::Duration;

use mlx5_prm::wqe::Data;
use mlx5_prm::{CqeFormat, Field};

use super::transmit::pieces;
use super::{Failed, Kind, Requester, psn};
use crate::engine::Core;
use crate::engine::counters::Counter;
use crate::engine::failure::Failure;
use crate::memory::Order;
use crate::memory::keys::{Access, Buffer};
use crate::profile::Quirk;
use crate::wire::packet::{Body, Disorder, Packet, Verdict};

/// The `rnr_retry` that never runs out.
const FOREVER: u8 = 7;
/// While the fabric skips a span, nobody posts a receive. After this many NAKs in one span, a QP
/// that never gives up next tries at its end, so that a span of any length takes little work.
const NAKS_PER_SPAN: u32 = 1000;
/// The first wait before a packet that a full socket may have dropped is sent again.
const FIRST_PROBE: Duration = Duration::from_millis(10);

/// The wait that an RNR NAK asks for: 10 us, 20 us, then alternately 1.5 and 1.33 times the last.
fn rnr_delay(timer: u8) -> Duration {
    let tens_of_micros = match if timer == 0 { 32 } else { timer } {
        1 => 1,
        step => (2 + u64::from(step % 2)) << (step / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_micros)
}

impl Requester {
    pub(in crate::engine) fn receive(
        &mut self,
        core: &mut Core,
        packet: &Packet,
    ) -> Result<(), Failed> {
        let number = self.acknowledged + u64::from(packet.psn - psn(self.acknowledged));
        if number >= self.sent
            || (packet.service, packet.route.from)
                != (self.destination.service.of_connection(), self.destination.route.to)
        {
            return Ok(());
        }
        let covered = number + u64::from(packet.body == Body::Acknowledge(Verdict::Ack));
        let reached = self.acknowledge(covered);
        match packet.body {
            Body::Acknowledge(Verdict::InvalidRequest) => {
                self.blame(number, Failure::REMOTE_INVALID)
            }
            Body::Acknowledge(Verdict::AccessError) => self.blame(number, Failure::REMOTE_ACCESS),
            Body::Acknowledge(Verdict::OperationError) => {
                self.blame(number, Failure::REMOTE_OPERATION)
            }
            // A reply or a request was lost.
            body if !reached || body == Body::Acknowledge(Verdict::OutOfSequence) => {
                if !std::mem::replace(&mut self.recovering, true) {
                    let cause = match body {
                        Body::Acknowledge(Verdict::OutOfSequence) => Counter::PACKET_SEQ_ERR,
                        _ => Counter::IMPLIED_NAK_SEQ_ERR,
                    };
                    self.retry(core, cause);
                }
            }
            Body::Acknowledge(Verdict::Ack) => {}
            Body::Acknowledge(Verdict::NotReady { timer }) => self.pause(core, timer),
            _ => match self.take_reply(core, packet) {
                Ok(()) => self.advance(number + 1),
                Err(failure) => self.blame(number, failure),
            },
        }
        self.retire(core)?;
        self.start_timer(core);
        Ok(())
    }

    /// The position of the request that a packet belongs to.
    fn owner(&self, packet: u64) -> usize {
        self.requests.partition_point(|request| request.end <= packet)
    }

    fn blame(&mut self, packet: u64, failure: Failure) {
        let at = self.owner(packet);
        if let Some(request) = self.requests.get_mut(at) {
            request.failure.get_or_insert(failure);
        }
    }

    /// Acknowledges the packets before `end`. Returns whether no missing reply was in the way.
    fn acknowledge(&mut self, end: u64) -> bool {
        let pending = self
            .requests
            .range(self.owner(self.acknowledged)..)
            .take_while(|request| request.first < end);
        let limit =
            pending.filter(|request| request.has_reply()).map(|request| request.first).next();
        self.advance(limit.unwrap_or(end));
        self.acknowledged >= end
    }

    fn advance(&mut self, to: u64) {
        if to > self.acknowledged {
            self.acknowledged = to;
            self.sending = self.sending.max(to);
            (self.retries, self.rnr_retries) = (self.config.retries, self.config.rnr_retries);
            (self.recovering, self.paused, self.deadline, self.probe) = (false, false, None, None);
        }
    }

    /// Places the reply that is next in sequence.
    fn take_reply(&mut self, core: &mut Core, packet: &Packet) -> Result<(), Failure> {
        let at = self.owner(self.acknowledged);
        let request = self.requests.get(at).ok_or(Failure::BAD_RESPONSE)?;
        let offset = (self.acknowledged - request.first) as u32 * self.config.mtu;
        let len = (request.len - offset).min(self.config.mtu);
        let in_cqe = self.reply_format(core, request) != CqeFormat::PLAIN;
        let word;
        let (mut bytes, order) = match (request.kind, packet.body) {
            (Kind::Read, Body::ReadResponse(part)) if packet.payload.len() == len as usize => {
                let level = packet.disorder.min(core.disorder(self.config.ordering, &packet.route));
                (
                    &packet.payload[..],
                    core.order(self.stream(), self.config.ordering, level > Disorder::None, part),
                )
            }
            (Kind::Atomic, Body::AtomicResponse(value)) => {
                let host_order = len as usize == size_of::<u64>()
                    && if in_cqe {
                        core.has(Quirk::HostOrderReplies)
                    } else {
                        core.settings.host_order_atomics
                    };
                word = if host_order { value.to_ne_bytes() } else { value.to_be_bytes() };
                (&word[word.len() - len as usize..], Order::ByKey)
            }
            _ => return Err(Failure::BAD_RESPONSE),
        };
        if in_cqe {
            self.requests[at].scattered = bytes.to_vec();
            return Ok(());
        }
        let mut buffer = [0; _];
        for (piece, start, count) in pieces(&self.reread(core, request, &mut buffer)?, offset, len)
        {
            let Data::Pointer(segment) = piece else { return Err(Failure::BAD_WQE) };
            let part;
            (part, bytes) = bytes.split_at(count as usize);
            let buffer = Buffer::from(segment).part(start, count);
            (core.memory.write(
                self.config.user,
                Access::LocalWrite,
                buffer,
                part,
                (self.stream(), order),
            ))
            .map_err(Failure::sending)?;
        }
        Ok(())
    }

    fn rewind(&mut self) {
        (self.sending, self.cursor) = (self.acknowledged, 0);
    }

    /// Only a retry that is made counts towards its `cause`.
    fn retry(&mut self, core: &mut Core, cause: Field) {
        if self.paused {
            return;
        }
        (self.deadline, self.probe) = (None, None);
        match self.retries.checked_sub(1) {
            Some(left) => {
                self.retries = left;
                core.counters.count(self.config.counter_set, cause);
            }
            None => self.blame(self.acknowledged, Failure::RETRIES),
        }
        self.rewind();
    }

    fn pause(&mut self, core: &mut Core, timer: u8) {
        match self.rnr_retries {
            _ if self.paused => return,
            0 => return self.blame(self.acknowledged, Failure::RNR_RETRIES),
            FOREVER => {}
            _ => self.rnr_retries -= 1,
        }
        core.counters.count(self.config.counter_set, Counter::RNR_NAK_RETRY_ERR);
        // The responder is alive, so earlier silence no longer counts.
        (self.retries, self.recovering) = (self.config.retries, false);
        let (span, naks) = self.naks;
        self.naks = (core.horizon, if span == core.horizon { naks.saturating_add(1) } else { 1 });
        let futile = self.rnr_retries == FOREVER && self.naks.1 > NAKS_PER_SPAN;
        let deadline =
            core.after(rnr_delay(timer)).map(|at| if futile { at.max(core.horizon) } else { at });
        (self.paused, self.deadline, self.probe) = (true, deadline, None);
        self.rewind();
    }

    /// Starts the timeout, unless it runs already or nothing is awaited.
    pub(super) fn start_timer(&mut self, core: &Core) {
        if self.deadline.is_none() && self.acknowledged < self.sending {
            self.deadline = self.config.timeout.and_then(|timeout| core.after(timeout));
            if self.probe.is_none() && core.is_far(&self.destination.route) {
                self.probe = core.after(FIRST_PROBE).zip(Some(FIRST_PROBE));
            }
        }
    }

    /// When `expire` next has something to do.
    pub(in crate::engine) fn alarm(&self) -> Option<Duration> {
        self.deadline.into_iter().chain(self.probe.map(|probe| probe.0)).min()
    }

    pub(in crate::engine) fn expire(&mut self, core: &mut Core) {
        let now = core.now;
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.retry(core, Counter::LOCAL_ACK_TIMEOUT_ERR);
            self.paused = false;
        } else if let Some((_, wait)) = self.probe.filter(|probe| probe.0 <= now) {
            let wait = wait.saturating_mul(2);
            self.probe = now.checked_add(wait).zip(Some(wait));
            self.rewind();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timers_are_those_of_the_standard() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|timer| rnr_delay(timer).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
    }
}
