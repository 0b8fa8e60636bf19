//! Connecting, accepting, refusing and disconnecting.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;
use std::{slice, thread};

use mlx5::Gid;
use mlx5::cm::external::{Exchange, Offer, Request, Space};
use mlx5::prm::{u3, u5, u24};

use super::events::{completed, establish, ready_to_wait, start_time_wait};
use super::{call, status};
use crate::abi::{
    IBV_EVENT_COMM_EST, IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, ibv_ece,
};
use crate::boundary::{Errno, Failure, Result, given, guarded, lacks, require};
use crate::cm::abi::*;
use crate::cm::channel::{Key, News};
use crate::cm::id::{Id, Stage};
use crate::cm::nic::{self, Place};
use crate::cm::state::{self, State, listeners};
use crate::cm::{directory, pump};
use crate::host;

/// How long a model asks a silent peer. There is no far network to allow for, and a lost message is
/// sent again sooner.
const MODELS_PATIENCE: Duration = Duration::from_secs(8);

/// How long a client waits before it asks a second time.
const GRACE: Duration = Duration::from_millis(200);

/// # Safety
///
/// `data` is null, or has `len` bytes.
unsafe fn bytes<'a>(data: *const c_void, len: u8) -> &'a [u8] {
    // SAFETY: as the caller promises.
    if data.is_null() { &[] } else { unsafe { slice::from_raw_parts(data.cast(), len.into()) } }
}

/// A count of retries, of which the kernel too takes at most 7.
fn retries(count: u8) -> u3 {
    u3::try_new(count).unwrap_or(u3::new(7))
}

/// What a null `rdma_conn_param` stands for.
fn or_defaults(param: Option<&mut rdma_conn_param>) -> rdma_conn_param {
    param.copied().unwrap_or(rdma_conn_param {
        responder_resources: RDMA_MAX_RESP_RES,
        initiator_depth: RDMA_MAX_INIT_DEPTH,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Default::default()
    })
}

/// What we say of our QP. A depth that is left to us is the most that we and the peer can do.
///
/// # Safety
///
/// The id's QP is null or alive.
unsafe fn offer(id: &mut Id, param: &rdma_conn_param) -> Result<Offer> {
    // SAFETY: as the caller promises.
    let (number, on_srq) = match unsafe { id.c().qp.as_ref() } {
        Some(qp) => (qp.qp_num, !qp.srq.is_null()),
        None => (param.qp_num, param.srq != 0),
    };
    let mut offer = Offer::default();
    (offer.number, offer.on_srq) = (given(u24::try_new(number).ok())?, on_srq);
    if id.space == Space::Connections {
        require(number != 0, "an id without a QP needs the `qp_num` of one")?;
        let (nic, peer) = (id.placed()?.nic, id.terms.map(|terms| terms.offer));
        let depth = |asked: u8, most: u8, peers: Option<u8>| match asked {
            RDMA_MAX_RESP_RES => Ok(most.min(peers.unwrap_or(most))),
            _ => require(
                asked <= most,
                format_args!("a QP can have {most} reads in progress, not {asked}"),
            )
            .map(|()| asked),
        };
        offer.serves = depth(param.responder_resources, nic.most_served, peer.map(|it| it.issues))?;
        offer.issues = depth(param.initiator_depth, nic.most_issued, peer.map(|it| it.serves))?;
        offer.rnr_retries = retries(param.rnr_retry_count);
    }
    Ok(offer)
}

/// The port of the model that `peer` stands for, where the address alone does not lead to it.
fn find_model(from: &Place, space: Space, peer: SocketAddr) -> Result<Option<(Gid, u16)>> {
    let station = |place: Place| (place.gid.gid, place.port.lid);
    let models = nic::all().iter().filter(|nic| nic.card.is_model());
    let mut ours = models.filter_map(|nic| nic.place(Some(peer.ip())).ok());
    if !from.is_known_as(peer) {
        return Ok(ours.find(|place| place.ip() == peer.ip().to_canonical()).map(station));
    }
    let state = state::lock();
    let here = listeners(&state.ids, space, peer.port()).find(|id| id.hears(peer.ip()));
    if let Some(listener) = here {
        return Ok(Some(station(listener.place.as_ref().unwrap_or(from).clone())));
    }
    drop(state);
    let elsewhere =
        from.nic.socket().map_or(Ok(None), |_| directory::look_up(space, peer.port()))?;
    // A model may have been given this very address. Otherwise our own refuses the request.
    let may_be_model =
        matches!(peer.ip(), IpAddr::V4(ip) if ip.is_loopback() && ip != Ipv4Addr::LOCALHOST);
    Ok(elsewhere.map(|gid| (gid, 0)).or((!may_be_model).then(|| station(from.clone()))))
}

/// # Safety
///
/// As for `rdma_connect`.
unsafe fn connect(id: *mut rdma_cm_id, param: &rdma_conn_param) -> Result {
    let (place, space, peer) = {
        let mut state = state::lock();
        let id = state.id(id)?;
        (id.placed()?.clone(), id.space, given(id.peer())?)
    };
    let via = if place.nic.card.is_model() { find_model(&place, space, peer)? } else { None };

    let mut state = state::lock();
    let mut request = state.manager(place.nic)?.request(space, peer)?;
    let asker = state.id(id)?;
    require(
        asker.stage == Stage::RouteResolved,
        "the id's route must be resolved before it connects, and it connects once",
    )?;
    // SAFETY: as the caller promises.
    unsafe {
        request.offer = offer(asker, param)?;
        request.private_data = bytes(param.private_data, param.private_data_len).into();
    }
    (request.from, request.via, request.gid_index) = (asker.local(), via, Some(place.gid.index));
    let way = &mut request.way;
    (way.retries, way.traffic_class) = (retries(param.retry_count), asker.options.traffic_class);
    way.ack_timeout = asker.options.ack_timeout.map_or(way.ack_timeout, u5::new);
    if place.nic.card.is_model() {
        request.timeout = MODELS_PATIENCE;
    }
    ask(&mut state, id as Key, &request)?;
    if place.nic.card.is_model() {
        let asker = state.id(id)?;
        let who = (asker.key(), asker.serial);
        asker.second_try = Some(Box::new(move || ask_again(who, &place, request)));
    }
    Ok(())
}

fn ask(state: &mut State, key: Key, request: &Request) -> Result {
    let nic = state.id(key as _)?.placed()?.nic;
    let exchange = state.manager(nic)?.call(request)?;
    let exchange = pump::watch(state, key, exchange)?;
    let asker = state.id(key as _)?;
    (asker.stage, asker.exchange) = (Stage::Asking, Some(exchange));
    host::hasten(&nic.device);
    Ok(())
}

/// Gives a server that is about to listen the time that it would have with a card; see
/// [`Id::second_try`].
fn ask_again((key, serial): (Key, u32), place: &Place, mut request: Request) {
    thread::sleep(GRACE);
    let via = find_model(place, request.space, request.to);
    let mut state = state::lock();
    if state.id(key as _).is_ok_and(|id| id.serial == serial && id.stage == Stage::Asking) {
        let asked = via.and_then(|via| {
            request.via = via;
            ask(&mut state, key, &request)
        });
        if let Err(Failure(errno)) = asked {
            state.report(key, News::Plain(RDMA_CM_EVENT_UNREACHABLE, -errno.raw_os_error()));
        }
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C-unwind" fn rdma_connect(
    id: *mut rdma_cm_id,
    param: Option<&mut rdma_conn_param>,
) -> c_int {
    // SAFETY: the program gives the length of its data, and has not destroyed the id's QP.
    status(completed(id, || unsafe { connect(id, &or_defaults(param)) }))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    call(|| {
        let mut state = state::lock();
        let id = state.id(id)?;
        require(id.stage == Stage::Answered, "rdma_establish answers a CONNECT_RESPONSE event")?;
        establish(id)
    })
}

/// Says whether an event will follow.
///
/// # Safety
///
/// As for `rdma_accept`.
unsafe fn accept(id: *mut rdma_cm_id, param: &rdma_conn_param) -> Result<bool> {
    let mut state = state::lock();
    let id = state.id(id)?;
    require(id.stage == Stage::Asked, "the id has no request to accept")?;
    // SAFETY: as the caller promises.
    let (offer, data) =
        unsafe { (offer(id, param)?, bytes(param.private_data, param.private_data_len)) };
    let is_connection = id.space == Space::Connections;
    if is_connection {
        (id.served, id.issued) = (offer.serves, offer.issues);
        id.move_qp(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])?;
    }
    id.tell_peer(|exchange| exchange.accept(offer, data))
        .inspect_err(|_| _ = id.move_qp(&[IBV_QPS_ERR]))?;
    id.stage = if is_connection { Stage::Connected } else { Stage::Over };
    Ok(is_connection)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C-unwind" fn rdma_accept(
    id: *mut rdma_cm_id,
    param: Option<&mut rdma_conn_param>,
) -> c_int {
    // SAFETY: the program gives the length of its data, and has not destroyed the id's QP.
    status(match guarded(|| unsafe { accept(id, &or_defaults(param)) }) {
        Ok(true) => completed(id, || Ok(())),
        outcome => outcome.and_then(|_| guarded(|| ready_to_wait(id)).map(drop)),
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn rdma_reject(
    id: *mut rdma_cm_id,
    data: *const c_void,
    len: u8,
) -> c_int {
    call(|| {
        let mut state = state::lock();
        let id = state.id(id)?;
        given(matches!(id.stage, Stage::Asked | Stage::Answered).then_some(()))?;
        // SAFETY: the program gives the length of its data.
        id.tell_peer(|exchange| exchange.reject(unsafe { bytes(data, len) }))?;
        id.end();
        Ok(())
    })
}

/// Says whether an event will follow.
fn disconnect(id: *mut rdma_cm_id) -> Result<bool> {
    let mut state = state::lock();
    let ending = state.id(id)?;
    given(ending.place.as_ref())?;
    ending.move_qp(&[IBV_QPS_ERR])?;
    match ending.stage {
        Stage::Connected => ending.tell_peer(Exchange::disconnect)?,
        Stage::Closing | Stage::Over | Stage::Asking | Stage::Answered | Stage::Asked => {
            return Ok(false);
        }
        _ => return Err(Errno::INVAL.into()),
    }
    ending.stage = Stage::Closing;
    let is_awaited = !ending.has_heard_end;
    start_time_wait(&mut state, id as Key).map(|()| is_awaited)
}

#[unsafe(no_mangle)]
pub(crate) extern "C-unwind" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    status(match guarded(|| disconnect(id)) {
        Ok(true) => completed(id, || Ok(())),
        outcome => outcome.map(drop),
    })
}

/// Our answer is repeated until the peer confirms it, so the hint that data has come is not needed.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    call(|| match (state::lock().id(id)?.stage, event) {
        (Stage::Connected, IBV_EVENT_COMM_EST) => Ok(()),
        _ => Err(Errno::INVAL.into()),
    })
}

/// A peer's options for enhanced connection establishment are not read, which zeros say.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_get_remote_ece(
    id: *mut rdma_cm_id,
    ece: Option<&mut ibv_ece>,
) -> c_int {
    call(|| {
        given(state::lock().id(id)?.c().qp.is_null().then_some(()))?;
        given(ece).map(|ece| *ece = ibv_ece::default())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_set_local_ece(_: *mut rdma_cm_id, _: Option<&mut ibv_ece>) -> c_int {
    call(|| Err(lacks("enhanced connection establishment")))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_reject_ece(_: *mut rdma_cm_id, _: *const c_void, _: u8) -> c_int {
    call(|| Err(lacks("enhanced connection establishment")))
}
