//! Attaching UD QPs to multicast groups.

use std::net::Ipv6Addr;

use mlx5_prm::{AttachToMcgIn, AttachToMcgOut, CommandStatus, DetachFromMcgIn, DetachFromMcgOut};

use super::Firmware;
use super::call::Call;
use super::objects::{Kind, Uses};
use crate::engine::Engine;
use crate::refusal::{Refusal, Result, require, require_or};
use crate::transport::{Role, Transport};
use crate::wire::packet::is_group;

impl Firmware {
    /// Attaching a QP twice is the same as once. An attached QP cannot be destroyed.
    pub(super) fn attach_to_mcg(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, AttachToMcgIn>,
    ) -> Result<AttachToMcgOut> {
        let (group, qpn) = (Ipv6Addr::from(call.multicast_gid()), call.qpn().value());
        let transport = Transport::accepted(self.own_qp(engine, call.uid, call.qpn())?.st());
        let is_ud = transport.sends_datagrams() && transport.role == Role::Ordinary;
        require(is_ud, "only a UD QP can be attached to a group")?;
        require(is_group(group), "`multicast_gid` is no multicast address")?;
        if self.attachments.contains_key(&(group, qpn)) {
            return Ok(AttachToMcgOut::new());
        }
        let (caps, (groups, members)) = (self.caps.general(), engine.group_counts(group));
        require_or(
            members < caps.max_qp_mcg().value() as usize,
            CommandStatus::EXCEED_LIMIT,
            "the group has `max_qp_mcg` QPs already",
        )?;
        require_or(
            members > 0 || (groups as u64) < caps.log_max_mcg().count(),
            CommandStatus::EXCEED_LIMIT,
            "there are `log_max_mcg` groups already",
        )?;
        require_or(
            engine.listen_to_groups().is_ok(),
            CommandStatus::NO_RESOURCES,
            "the model could not open its socket for multicast",
        )?;
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::Qp, qpn)?;
        let number = self.create(Kind::Attachment, uses)?;
        self.attachments.insert((group, qpn), number);
        engine.attach(group, qpn);
        Ok(AttachToMcgOut::new())
    }

    pub(super) fn detach_from_mcg(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DetachFromMcgIn>,
    ) -> Result<DetachFromMcgOut> {
        let (group, qpn) = (Ipv6Addr::from(call.multicast_gid()), call.qpn().value());
        self.objects.owned(call.uid, Kind::Qp, qpn)?;
        let number = self.attachments.get(&(group, qpn)).copied();
        let number = number.ok_or(Refusal::bad("the QP is not attached to this group"))?;
        self.objects.destroy(call.uid, Kind::Attachment, number)?;
        self.attachments.remove(&(group, qpn));
        engine.detach(group, qpn);
        Ok(DetachFromMcgOut::new())
    }
}
