//! The port and its neighbours, as the kernel knows them.

use std::mem;
use std::path::Path;

use mlx5_prm::WqeAv;
use zerocopy::transmute;

use super::PORT;
use super::context::{Handle, status};
use super::object::Kernel;
use super::sys;
use crate::backend::sysfs::{CLASS, attribute};
use crate::values::{
    Error, Gid, GidEntry, GidType, LinkLayer, LocalAddress, Mtu, Port, PortState, Result,
};

/// Room for the entries in use on all of a device's ports.
const MOST_GIDS: usize = 1024;

fn attributes(kernel: &Kernel) -> Result<sys::ibv_port_attr> {
    let context = &kernel.context;
    // SAFETY: zeros are a value of a structure of numbers.
    let mut attr: sys::ibv_port_attr = unsafe { mem::zeroed() };
    // SAFETY: the context is open.
    let queried = status(unsafe { (context.api.ibv_query_port)(context.get(), PORT, &mut attr) });
    queried.map_err(kernel.refused("query the port"))?;
    Ok(attr)
}

pub(super) fn query(kernel: &Kernel) -> Result<Port> {
    let (context, attr) = (&kernel.context, attributes(kernel)?);
    let ethernet = attr.link_layer == sys::IBV_LINK_LAYER_ETHERNET;
    let mut port = Port {
        state: PortState::from_code(attr.state),
        active_mtu: Mtu::from_code(attr.active_mtu).unwrap_or(Mtu::Bytes256),
        lid: attr.lid,
        gids: gids(kernel)?,
        grh_required: ethernet || attr.flags & sys::IBV_QPF_GRH_REQUIRED != 0,
        ..Port::new(PORT, if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand })
    };
    if let Some(entry) = port.default_gid().filter(|_| ethernet) {
        port.mac = mac(&context.name, entry.index).unwrap_or_default();
    }
    Ok(port)
}

/// DEVX does not pass firmware's own query on. An entry that cannot be read counts as empty.
pub(super) fn pkeys(kernel: &Kernel) -> Result<Vec<u16>> {
    let (context, len) = (&kernel.context, attributes(kernel)?.pkey_tbl_len);
    let entry = |index: u16| {
        let mut pkey = 0;
        // SAFETY: `kernel` keeps the context open, and the call writes one key.
        let failed =
            unsafe { (context.api.ibv_query_pkey)(context.get(), PORT, index.into(), &mut pkey) };
        if failed == 0 { u16::from_be(pkey) } else { 0 }
    };
    Ok((0..len).map(entry).collect())
}

/// Only the vendor's own kernel driver has this file.
pub(super) fn traffic_class(device: &str) -> Option<u8> {
    let text = attribute(&Path::new(CLASS).join(device).join(format!("tc/{PORT}/traffic_class")))?;
    text.strip_prefix("Global tclass=")?.split_whitespace().next()?.parse().ok()
}

/// In Mb/s. The file reads like `2.5 Gb/sec (1X SDR)`, and has speeds that `ibv_port_attr` cannot hold.
pub(super) fn speed(device: &str) -> Option<u32> {
    let text = attribute(&Path::new(CLASS).join(device).join(format!("ports/{PORT}/rate")))?;
    let gigabits: f64 = text.split_whitespace().next()?.parse().ok()?;
    Some((gigabits * 1000.0) as u32)
}

fn gids(kernel: &Kernel) -> Result<Vec<GidEntry>> {
    let mut entries = Vec::<sys::ibv_gid_entry>::with_capacity(MOST_GIDS);
    let (query, size) = (kernel.context.api._ibv_query_gid_table, size_of::<sys::ibv_gid_entry>());
    // SAFETY: the context is open, and there is room for that many entries.
    let count = unsafe { query(kernel.context.get(), entries.as_mut_ptr(), MOST_GIDS, 0, size) };
    status(count.min(0) as _).map_err(kernel.refused("read the GID table"))?;
    // SAFETY: the call filled that many.
    unsafe { entries.set_len(count as usize) };

    let ours = entries.into_iter().filter(|entry| entry.port_num == u32::from(PORT));
    let usable = ours.filter_map(|entry| {
        let gid_type = match entry.gid_type {
            sys::IBV_GID_TYPE_ROCE_V1 => GidType::RoceV1,
            sys::IBV_GID_TYPE_ROCE_V2 => GidType::RoceV2,
            _ => GidType::InfiniBand,
        };
        let index = entry.gid_index.try_into().ok()?;
        // An InfiniBand entry without a GUID is empty, whatever its prefix.
        let empty = gid_type == GidType::InfiniBand && entry.gid[1] == 0;
        (!empty).then(|| GidEntry { index, gid: Gid(transmute!(entry.gid)), gid_type })
    });
    Ok(usable.collect())
}

/// An attribute of the network interface that a GID belongs to, if that is in our namespace.
fn of_interface(device: &str, gid_index: u8, name: &str) -> Option<String> {
    let file = format!("ports/{PORT}/gid_attrs/ndevs/{gid_index}");
    let interface = attribute(&Path::new(CLASS).join(device).join(file))?;
    attribute(&Path::new("/sys/class/net").join(interface).join(name))
}

/// An InfiniBand GID belongs to no interface. Of the device's IPoIB interfaces the oldest is the
/// port's own, and the others are its partitions'.
fn ipoib_index(device: &str) -> Option<u32> {
    let interfaces = Path::new(CLASS).join(device).join("device/net").read_dir().ok()?;
    interfaces.flatten().filter_map(|it| attribute(&it.path().join("ifindex"))?.parse().ok()).min()
}

/// The index of the interface that has `gid`, or else of that of the default GID; 0 if unknown.
pub(super) fn interface_index(kernel: &Kernel, gid: Gid) -> Result<u32> {
    let port = query(kernel)?;
    if port.link_layer == LinkLayer::InfiniBand {
        return Ok(ipoib_index(&kernel.context.name).unwrap_or(0));
    }
    let entry = port.gids.iter().copied().find(|entry| entry.gid == gid).or(port.default_gid());
    let text = entry.and_then(|entry| of_interface(&kernel.context.name, entry.index, "ifindex"));
    Ok(text.and_then(|text| text.parse().ok()).unwrap_or(0))
}

fn mac(device: &str, gid_index: u8) -> Option<[u8; 6]> {
    let text = of_interface(device, gid_index, "address")?;
    let bytes: Option<Vec<_>> =
        text.split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
    bytes?.try_into().ok()
}

/// Has the kernel route to `remote` and find the next hop, by making an address handle.
pub(super) fn resolve_mac(
    kernel: &Kernel,
    pd: &Handle<sys::ibv_pd>,
    local: &LocalAddress,
    remote: Gid,
) -> Result<[u8; 6]> {
    let api = kernel.context.api;
    // SAFETY: zeros are a value of a structure of numbers.
    let mut attr: sys::ibv_ah_attr = unsafe { mem::zeroed() };
    (attr.is_global, attr.port_num) = (1, local.port);
    (attr.grh.dgid, attr.grh.sgid_index) = (transmute!(remote.0), local.gid_index);
    attr.grh.hop_limit = u8::MAX;
    // SAFETY: the domain is alive.
    let handle = Handle::new(unsafe { (api.ibv_create_ah)(pd.get(), &mut attr) }).map_err(|cause| {
        Error::Address(format!(
            "the kernel finds no way from {} to {remote} ({cause}); check that `ping` gets through, \
             or choose another GID index",
            local.gid
        ))
    })?;

    // SAFETY: zeros are a value of both structures. `av` points into the handle, which is read
    // before it is destroyed.
    let vector = unsafe {
        let (mut found, mut request): (sys::mlx5dv_ah, sys::mlx5dv_obj) = mem::zeroed();
        (request.ah_in, request.ah_out) = (handle.get(), &raw mut found);
        let exported = status((api.mlx5dv_init_obj)(&mut request, sys::MLX5DV_OBJ_AH));
        let vector = exported.map(|()| found.av.cast::<WqeAv>().read());
        (api.ibv_destroy_ah)(handle.get());
        vector
    };
    Ok(vector.map_err(Error::io("read an address handle"))?.rmac())
}
