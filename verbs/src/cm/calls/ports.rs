//! Binding ids to addresses, listening, and resolving a peer's address.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::events::completed;
use super::{call, status};
use crate::boundary::{Errno, Failure, Result, given, refuse, require};
use crate::cm::abi::*;
use crate::cm::address::{self, c_gid, unspecified};
use crate::cm::channel::{Key, News};
use crate::cm::directory::Claim;
use crate::cm::id::{Id, Stage};
use crate::cm::nic::{self, Nic, Place};
use crate::cm::pump::{self, PORTS};
use crate::cm::state::{self, Post, State};

/// The ports that are given out, as in Linux.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

fn random_port() -> u16 {
    EPHEMERAL.start() + (RandomState::new().hash_one(()) % EPHEMERAL.len() as u64) as u16
}

/// A client's port, which it does not claim among processes. Each process gives them out in turn, from
/// a random start, so that a server tells its clients apart.
fn next_port(state: &mut State) -> u16 {
    let next = |last| if last < *EPHEMERAL.end() { last + 1 } else { *EPHEMERAL.start() };
    *state.last_port.insert(state.last_port.map_or_else(random_port, next))
}

/// The other ids that hold the port of `address`.
fn neighbours<'a>(
    state: &'a State,
    id: &'a Id,
    address: SocketAddr,
) -> impl Iterator<Item = &'a Id> {
    state.ids.values().filter(move |other| {
        let has_port =
            other.holds_port && other.local().is_some_and(|at| at.port() == address.port());
        has_port && other.space == id.space && other.key() != id.key()
    })
}

/// Linux's `cma_check_port` has one error for the same address, and another for a wildcard.
fn clash(is_wildcard: bool) -> Failure {
    Failure(if is_wildcard { Errno::ADDRNOTAVAIL } else { Errno::ADDRINUSE })
}

/// Fails if another id of this process is in the way of this one at `address`.
fn check_free(state: &State, id: &Id, address: SocketAddr, listens: bool) -> Result {
    neighbours(state, id, address).try_for_each(|other| {
        let (ours, theirs) = (address.ip(), other.local().map_or(address.ip(), |at| at.ip()));
        let is_split = [(id, ours), (other, theirs)]
            .iter()
            .all(|(id, ip)| ip.is_ipv4() || id.options.is_one_family);
        let is_apart = is_split && ours.is_ipv4() != theirs.is_ipv4();
        let is_wildcard = ours.is_unspecified() || theirs.is_unspecified();
        let overlaps = !is_apart && (is_wildcard || ours == theirs);
        let is_shared = id.options.reuses_address && other.options.reuses_address;
        match overlaps && (!is_shared || listens || other.stage == Stage::Listening) {
            true => Err(clash(is_wildcard)),
            false => Ok(()),
        }
    })
}

/// Takes a port in this process and, if the address is the machine's, among all processes.
fn take_port(state: &mut State, key: Key, address: SocketAddr, place: Option<&Place>) -> Result {
    let id = &state.ids[&key];
    check_free(state, id, address, false)?;
    let nic = match place {
        Some(place) => {
            Some(place.nic).filter(|nic| nic.socket().is_some() && place.is_known_as(address))
        }
        None => pump::reachable(),
    };
    let Some(nic) = nic else { return Ok(()) };
    let shared = neighbours(state, id, address).find_map(|other| other.claim.clone());
    let claim = match shared {
        Some(shared) => shared,
        None => match Claim::new(id.space, address.port()) {
            Ok(claim) => Arc::new(pump::watch(state, PORTS, claim)?),
            Err(error) if error.kind() != ErrorKind::AddrInUse => return Err(error.into()),
            // A model that was given an address is a host of its own, with ports of its own.
            Err(_) if nic.card.has_address() => return Ok(()),
            Err(_) => return Err(clash(address.ip().is_unspecified())),
        },
    };
    state.id(key as _)?.claim = Some(claim);
    Ok(())
}

pub(super) fn bind(state: &mut State, key: Key, mut address: SocketAddr) -> Result {
    require(state.id(key as _)?.stage == Stage::Idle, "the id has an address already")?;
    let place = (!address.ip().is_unspecified()).then(|| nic::with_address(address)).transpose()?;
    let mut tries = if address.port() == 0 { 100 } else { 0 };
    loop {
        if tries > 0 {
            address.set_port(random_port());
        }
        match take_port(state, key, address, place.as_ref()) {
            Err(Failure(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL)) if tries > 1 => tries -= 1,
            outcome => break outcome?,
        }
    }
    let id = state.id(key as _)?;
    (id.stage, id.holds_port) = (Stage::Bound, true);
    id.set_local(address);
    place.into_iter().for_each(|place| id.settle(place));
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn rdma_bind_addr(
    id: *mut rdma_cm_id,
    address: *mut sockaddr,
) -> c_int {
    // SAFETY: the program gives an address.
    call(|| bind(&mut state::lock(), id as Key, unsafe { address::required(address) }?))
}

/// Has a device listen for an id, unless it does so for another.
fn post(state: &mut State, key: Key, nic: &'static Nic) -> Result {
    let id = state.id(key as _)?;
    let (space, mut address) = (id.space, given(id.local())?);
    let has_company = nic::all().iter().filter(|nic| nic.card.is_kernels()).count() > 1;
    if !nic.card.is_kernels() {
        // The pump finds the id that a request is for.
        address.set_ip(Ipv4Addr::UNSPECIFIED.into());
    } else if address.ip().is_unspecified() && has_company {
        // The kernel would give the port on all devices to the first.
        address.set_ip(nic.place(None)?.ip());
    }
    if !state.posts.iter().any(|post| (post.nic, post.space, post.address) == (nic, space, address))
    {
        let listener = state.manager(nic)?.listen(space, address)?;
        let listener = pump::watch(state, PORTS, listener)?;
        state.posts.push(Post { nic, space, address, listener });
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_listen(id: *mut rdma_cm_id, _backlog: c_int) -> c_int {
    call(|| {
        let (mut state, key) = (state::lock(), id as Key);
        if state.id(id)?.stage == Stage::Idle {
            bind(&mut state, key, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let listener = &state.ids[&key];
        require(listener.stage == Stage::Bound, "the id is in use, and cannot listen")?;
        check_free(&state, listener, given(listener.local())?, true)?;
        let nics =
            listener.place.as_ref().map_or(nic::all(), |place| std::slice::from_ref(place.nic));
        nics.first().ok_or(Errno::NODEV)?;
        let posted = nics.iter().try_for_each(|nic| post(&mut state, key, nic));
        posted.inspect_err(|_| state.close_unused_posts())?;
        state.id(id)?.stage = Stage::Listening;
        Ok(())
    })
}

/// Finds the device and our address, or says why the peer cannot be reached.
fn find_way(id: &Id, peer: SocketAddr) -> Result<(Place, IpAddr)> {
    let place = id.place.clone().or_else(|| nic::towards(peer));
    let place = place
        .ok_or_else(|| refuse(Errno::NODEV, format_args!("no device leads to {}", peer.ip())))?;
    let (name, ours, theirs) = (&place.nic.card.name, place.ip(), peer.ip().to_canonical());
    let is_near = place.is_known_as(peer) || theirs.is_multicast();
    if place.nic.socket().is_some_and(|ip| ip.is_loopback()) && !is_near && !theirs.is_loopback() {
        let why = format_args!("{name} is a model on loopback, and cannot reach {theirs}");
        return Err(refuse(Errno::HOSTUNREACH, why));
    }
    let source = match id.local().map(|local| local.ip()).filter(|ip| !ip.is_unspecified()) {
        Some(bound) => bound,
        None if ours.is_ipv4() == peer.is_ipv4() && !place.is_known_as(peer) => ours,
        None if place.nic.card.is_model() => peer.ip(),
        None => address::source_towards(peer).unwrap_or(unspecified(peer.ip())),
    };
    Ok((place, source))
}

pub(super) fn resolve_address(
    id: *mut rdma_cm_id,
    source: Option<SocketAddr>,
    mut peer: SocketAddr,
) -> Result {
    let (mut state, key) = (state::lock(), id as Key);
    let is_chosen = |source: &SocketAddr| source.port() != 0 || !source.ip().is_unspecified();
    if let (Stage::Idle, Some(source)) = (state.id(id)?.stage, source.filter(is_chosen)) {
        bind(&mut state, key, source)?;
    }
    let next = next_port(&mut state);
    let id = state.id(id)?;
    require(
        matches!(id.stage, Stage::Idle | Stage::Bound),
        "the id is in use, and cannot resolve",
    )?;
    let is_one_family = id.local().is_none_or(|local| local.is_ipv4() == peer.is_ipv4());
    require(is_one_family, "one of the id's two addresses is IPv4, and the other IPv6")?;
    if peer.ip().is_unspecified() {
        let localhost =
            if peer.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        peer.set_ip(
            id.local()
                .map(|local| local.ip())
                .filter(|ip| !ip.is_unspecified())
                .unwrap_or(localhost),
        );
    }
    let news = match find_way(id, peer) {
        Ok((place, source)) => {
            // The kernel has ports of its own to give out.
            let free = if place.nic.card.is_kernels() { 0 } else { next };
            id.set_local((source, id.local().map_or(free, |local| local.port())).into());
            id.set_peer(peer);
            id.settle(place);
            id.c().route.addr.ibaddr.dgid = c_gid(peer.ip().into());
            id.stage = Stage::AddressResolved;
            News::Plain(RDMA_CM_EVENT_ADDR_RESOLVED, 0)
        }
        Err(Failure(errno)) => News::Plain(RDMA_CM_EVENT_ADDR_ERROR, -errno.raw_os_error()),
    };
    state.report(key, news);
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *mut sockaddr,
    peer: *mut sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    // SAFETY: the program gives addresses.
    status(completed(id, || unsafe {
        resolve_address(id, address::read(source)?, address::required(peer)?)
    }))
}

pub(super) fn resolve_route(id: *mut rdma_cm_id) -> Result {
    let mut state = state::lock();
    let resolved = state.id(id)?;
    require(
        resolved.stage == Stage::AddressResolved,
        "the id's address must be resolved first, and once",
    )?;
    resolved.set_path(given(resolved.peer())?.ip().into(), 0)?;
    resolved.stage = Stage::RouteResolved;
    state.report(id as Key, News::Plain(RDMA_CM_EVENT_ROUTE_RESOLVED, 0));
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) extern "C-unwind" fn rdma_resolve_route(
    id: *mut rdma_cm_id,
    _timeout_ms: c_int,
) -> c_int {
    status(completed(id, || resolve_route(id)))
}
