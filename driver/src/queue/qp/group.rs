//! A UD queue pair's multicast groups.

use mlx5_prm::{AttachToMcgIn, u24};

use super::Qp;
use crate::device::Uses;
use crate::values::{Endpoint, Feature, Result, Ud};

impl Qp<Ud> {
    /// Has it receive what is sent to a [group](Endpoint::group), its own datagrams included, until
    /// it [leaves](Self::leave) or is dropped. Joining twice is the same as once.
    ///
    /// This tells only the card. Switches that forward a group just to its members must be told too:
    /// on InfiniBand through the subnet's administrator, and on Ethernet by IGMP or MLD.
    ///
    /// # Errors
    ///
    /// [`Error::Address`](crate::Error::Address) if the endpoint is no group that the port can use,
    /// [`Error::Unsupported`](crate::Error::Unsupported) if the device has no multicast, or its
    /// refusal if the group has too many members.
    pub fn join(&mut self, group: &Endpoint) -> Result<()> {
        let device = self.core.device();
        device.caps().require(Feature::Multicast)?;
        group.group_mac(&self.setup.local)?;
        if self.setup.groups.iter().all(|(gid, _)| *gid != group.gid) {
            let mut uses = Uses::new(device);
            // A queue pair cannot be destroyed while it is attached.
            uses.hold(self.core.clone());
            let command = AttachToMcgIn::new().with_qpn(u24::new(self.number()));
            let (attachment, _) = uses.create(&command.with_multicast_gid(group.gid.0), &[])?;
            self.setup.groups.push((group.gid, attachment));
        }
        Ok(())
    }

    /// Stops receiving from a group, and says whether it had joined it.
    pub fn leave(&mut self, group: &Endpoint) -> bool {
        self.setup.groups.extract_if(.., |(gid, _)| *gid == group.gid).count() > 0
    }
}
