//! What hand-made queues share with the driver's own: doorbells, contexts, paths and CQs.

use std::net::IpAddr;
use std::ptr::NonNull;

use mlx5_prm::Qpc;

use crate::device::{Device, Register};
use crate::queue::cq::Cq;
use crate::queue::qp::timestamp_format;
use crate::ring::{CqRing, SendMemory};
use crate::values::{Endpoint, Gid, Path, Result};

/// A send doorbell register from the device's pool. Unlike a [`Uar`](super::Uar), any number of
/// queues can have one.
#[derive(Debug)]
pub struct Doorbell {
    register: Register,
    blueflame_bytes: usize,
}

impl Doorbell {
    /// Takes one with BlueFlame while [there are any](crate::OpenOptions::blueflame_qps), and after
    /// that a shared one.
    ///
    /// # Errors
    ///
    /// If the device refuses another UAR page.
    pub fn new(device: &Device) -> Result<Self> {
        let register = Register::exclusive(device)?;
        Ok(Self { blueflame_bytes: register.blueflame_bytes(device.caps()), register })
    }

    /// The value for a context's `uar_page`.
    pub fn id(&self) -> u32 {
        self.register.page_id()
    }

    /// Describes a send queue that rings here. The arguments are those of [`SendMemory::new`].
    pub fn memory(
        &self,
        qpn: u32,
        ring: NonNull<u8>,
        blocks: u32,
        record: NonNull<u8>,
    ) -> SendMemory {
        let register =
            self.register.page().map_addr(|at| at.saturating_add(self.register.offset()));
        let mut memory = SendMemory::new(qpn, ring, blocks, record, register);
        memory.blueflame_bytes = self.blueflame_bytes;
        memory
    }
}

/// A QP context with what the device and its site ask of any QP: the `ts_format` to create it with,
/// and the `counter_set_id` and `lag_tx_port_affinity` for its first transition. On a bond, each
/// call takes the next port.
///
/// # Errors
///
/// If the device has failed.
pub fn qp_context(device: &Device) -> Result<Qpc> {
    let site = device.site(&device.backend()?.port()?)?;
    Ok(Qpc::new()
        .with_ts_format(timestamp_format(device.caps()))
        .with_counter_set_id(device.counter_set()?)
        .with_lag_tx_port_affinity(device.next_port(site.affinity_ports).unwrap_or_default()))
}

/// Has the QP of this number give [`Event::QpEstablished`](crate::Event::QpEstablished).
///
/// # Errors
///
/// [`Error::Forked`](crate::Error::Forked) in a child of the process that opened the device.
pub fn report_establishment(device: &Device, qpn: u32) -> Result<()> {
    device.backend().map(|backend| backend.hub().report_establishment(qpn))
}

/// The path from the port's GID at `gid_index` to `gid`. On RoCE it has the MAC of the next hop, or
/// of the multicast group.
///
/// # Errors
///
/// [`Error::Address`](crate::Error::Address) if that entry is empty, or there is no way from it.
pub fn path_to(device: &Device, gid_index: u8, gid: Gid) -> Result<Path> {
    let local = device.backend()?.port()?.address(Some(gid_index))?;
    let is_group = IpAddr::from(gid).is_multicast();
    let known = if is_group { Endpoint::group(gid, 0).mac } else { [0; 6] };
    let mac = device.resolve_mac(&local, gid, known)?;
    Ok(Path { mac, gid: Some(gid), gid_index, ..Path::new(local.gid_type) })
}

/// The GUID by which peers tell this function from others.
///
/// # Errors
///
/// If the port has no GID, or the device has failed.
pub fn node_guid(device: &Device) -> Result<u64> {
    device.node_guid(&device.backend()?.port()?.address(None)?)
}

/// The ring of a CQ on which hand-made queues complete. The CQ can still be resized.
///
/// Whoever arms the ring reads the CQ's [descriptor](Cq::descriptor) too. It is an eventfd that does
/// not block, and each read that succeeds is one event for [`CqRing::arm`].
///
/// # Safety
///
/// The ring must not be replaced. The CQ must never be polled or armed itself, and none of this
/// crate's queues may complete on it.
#[inline(always)]
pub unsafe fn cq_ring(cq: &mut Cq) -> &mut CqRing {
    cq.ring_for_raw()
}
