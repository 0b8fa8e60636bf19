//! The responder of an unreliable connection, which drops in silence what it cannot take whole.

use super::{Inbound, Rejection, Responder, Target};
use crate::engine::Core;
use crate::engine::counters::Counter;
use crate::wire::packet::{Body, Packet};

impl Responder {
    /// The first packet of a message is always in sequence. Any other must follow the one before.
    pub(super) fn receive_unacknowledged(
        &mut self,
        target: &mut Target,
        core: &mut Core,
        packet: &Packet,
    ) {
        let (Body::Send { part, .. } | Body::Write { part, .. }) = packet.body else { return };
        if packet.psn != self.expected {
            target.count(core, Counter::OUT_OF_SEQUENCE);
        }
        if part.first || packet.psn != self.expected {
            self.drop_message();
        }
        self.expected = packet.psn + 1;
        match self.execute(target, core, packet) {
            Ok(_) => target.count_request(core, packet),
            Err(refusal @ Rejection::Reported(_)) => self.fatal = Some(refusal),
            Err(Rejection::NotReady | Rejection::Invalid | Rejection::Access) => {
                self.drop_message()
            }
        }
    }

    /// The buffer of half a message does not complete. It goes to the next message.
    fn drop_message(&mut self) {
        if let Some(Inbound::Send { slot: Some(slot), .. }) = self.inbound.take() {
            self.spare = Some(slot);
        }
    }
}
