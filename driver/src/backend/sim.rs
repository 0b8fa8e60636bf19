//! The model as a bus for the `pci` back end, and the names that make one.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::SocketAddrV4;
use std::ops::Range;
use std::process;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use mlx5_sim::{Fabric, Function, LinkLayer, Profile, Quirk, Udp};

use super::pci::bus::Bus;
use crate::backend::{Signal, Span};
use crate::values::{Error, Gid, Result, lock};

/// The functions that have a driver. A second one would share its I/O addresses.
static TAKEN: Mutex<HashSet<Function, BuildHasherDefault<DefaultHasher>>> =
    Mutex::new(HashSet::with_hasher(BuildHasherDefault::new()));

#[derive(Debug)]
pub(crate) struct SimBus(Function);

impl SimBus {
    pub(crate) fn take(function: &Function) -> Result<Self> {
        if !lock(&TAKEN).insert(function.clone()) {
            return Err(Error::invalid(
                "the function is already open; drop its device, and everything made from it, first",
            ));
        }
        Ok(Self(function.clone()))
    }
}

impl Drop for SimBus {
    fn drop(&mut self) {
        self.0.clear_interrupt(0);
        lock(&TAKEN).remove(&self.0);
    }
}

impl Bus for SimBus {
    fn read_dwords(&self, offset: usize, into: &mut [u8]) {
        self.0.bar_read(offset as u64, into);
    }

    #[allow(unsafe_code)]
    fn write_dwords(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: this is the function's only driver, which made every mapping.
        unsafe { self.0.bar_write(offset as u64, bytes) };
    }

    fn read_config(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.0.config_read(offset, bytes);
        Ok(())
    }

    fn write_config(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0.config_write(offset, bytes);
        Ok(())
    }

    fn uar_page(&self, index: u32) -> Option<NonNull<u8>> {
        self.0.uar_page(index)
    }

    fn combines_writes(&self) -> bool {
        true
    }

    fn reset(&self) -> Result<()> {
        self.0.reset();
        Ok(())
    }

    fn set_interrupt(&self, signal: &Arc<Signal>) -> Result<()> {
        let signal = signal.clone();
        self.0.set_interrupt(0, move || signal.raise());
        Ok(())
    }

    fn neighbour(&self, gid: Gid) -> Option<[u8; 6]> {
        self.0.find_neighbour(gid.0.into())
    }

    fn address_space(&self) -> Vec<Range<u64>> {
        // Above 4 GiB, so that both halves of every address are put to use.
        Vec::from_iter(Some(1 << 32..1 << 48))
    }

    #[allow(unsafe_code)]
    unsafe fn map(&self, iova: u64, memory: &Span, writable: bool) -> Result<()> {
        let (start, len) = memory.pages()?;
        if memory.is_unowned() {
            let pages = start.addr().get()..start.addr().get() + len;
            check_mapped(pages, writable).map_err(Error::io(format!("register {memory:?}")))?;
        }
        if memory.may_shrink() {
            // SAFETY: the span keeps the view, to which nothing holds a reference, until `unmap`.
            let mapped = unsafe { self.0.map_file_view(iova, start, len, writable) };
            return mapped.map_err(Error::io("let the model reach a file"));
        }
        // SAFETY: the span keeps the pages until `unmap`. The function is told to write only the
        // span's own bytes, which the layers above keep references off meanwhile.
        unsafe { self.0.map(iova, start, len, writable) };
        Ok(())
    }

    fn unmap(&self, iova: u64, len: usize) -> Result<()> {
        self.0.unmap(iova, len as u64);
        Ok(())
    }
}

/// Fails with `EFAULT`, as pinning would, unless the process may read all of `pages`, and write them
/// if they are to be `writable`.
fn check_mapped(mut pages: Range<usize>, writable: bool) -> io::Result<()> {
    let rights: &[u8] = if writable { b"rw" } else { b"r" };
    // In the order of their addresses, each line starts with `FIRST-END rwxp`.
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let line = line?;
        let mut fields = line.split(|byte| b"- ".contains(byte));
        let mut address = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
        let Some((first, end)) = address().zip(address()) else { continue };
        let granted = line.split(|&byte| byte == b' ').nth(1).unwrap_or_default();
        if (first..end).contains(&pages.start) && granted.starts_with(rights) {
            pages.start = end;
        }
        if pages.is_empty() {
            return Ok(());
        }
    }
    Err(rustix::io::Errno::FAULT.into())
}

/// Makes the function that a name describes, given what follows its `sim`.
pub(crate) fn function(description: &str) -> Result<Function, String> {
    let (mut card, mut link_layer, mut udp, mut pcap) = (description, None, None, None);
    let mut quirks = Vec::new();
    // From the end, as a file's name may have commas too.
    while let Some((rest, option)) = card.rsplit_once(',') {
        if let Some(path) = option.trim().strip_prefix("pcap=") {
            (card, pcap) = (rest, pcap.or(Some(path)));
            continue;
        }
        if let Some(quirk) = Quirk::from_name(option.trim()) {
            quirks.push(quirk);
            card = rest;
            continue;
        }
        let wanted = match option.trim() {
            "ib" => LinkLayer::InfiniBand,
            "roce" => LinkLayer::Ethernet,
            option => {
                let Some(socket) = udp_option(option)? else { break };
                udp.get_or_insert(socket);
                LinkLayer::Ethernet
            }
        };
        if *link_layer.get_or_insert(wanted) != wanted {
            return Err("the option ib contradicts roce and udp".into());
        }
        card = rest;
    }
    let mut profile = profile(card.strip_prefix(':').unwrap_or(card))?;
    if let Some(link_layer) = link_layer {
        profile = profile.with_link_layer(link_layer);
    }
    let profile = quirks.into_iter().fold(profile, Profile::with_quirk);
    let function = match udp {
        None => fabric().try_add(profile).ok_or("the process has 4,095 models open already")?,
        Some(udp) => fabric()
            .add_udp(profile, udp)
            .map_err(|error| format!("cannot bind its UDP socket: {error}"))?,
    };
    if let Some(path) = pcap {
        let started = File::create(path).and_then(|file| fabric().start_capture(file));
        started.map_err(|error| format!("cannot capture to {path}: {error}"))?;
    }
    Ok(function)
}

/// The fabric on which the devices that a process opens by name reach each other.
fn fabric() -> Fabric {
    /// By process, as a child of `fork` lacks the thread that runs its parent's.
    static FABRICS: Mutex<BTreeMap<u32, Fabric>> = Mutex::new(BTreeMap::new());

    lock(&FABRICS).entry(process::id()).or_insert_with(Fabric::threaded).clone()
}

fn udp_option(option: &str) -> Result<Option<Udp>, String> {
    let Some(place) = option.strip_prefix("udp=") else {
        return Ok((option == "udp").then(Udp::loopback));
    };
    let with_port = place.parse().map(|at: SocketAddrV4| Udp::at(*at.ip()).port(at.port()));
    let udp = with_port.or_else(|_| place.parse().map(Udp::at));
    udp.map(Some).map_err(|_| format!("`{place}` is not an IPv4 address, with or without a port"))
}

fn profile(card: &str) -> Result<Profile, String> {
    if card.is_empty() {
        return Ok(Profile::cx8());
    }
    card.parse::<Profile>().or_else(|unknown| {
        File::open(card).and_then(Profile::read).map_err(|error| match error.kind() {
            ErrorKind::NotFound if card.contains(',') => {
                let quirks = Vec::from_iter(Quirk::ALL.iter().map(|quirk| quirk.name())).join(", ");
                format!(
                    "there is no such file, and a model's options are ib, roce, udp, udp=ADDRESS[:PORT] and pcap=FILE; its quirks are {quirks}"
                )
            }
            ErrorKind::NotFound => format!("{unknown}, and no file has that name"),
            _ => format!("cannot read {card}: {error}"),
        })
    })
}
