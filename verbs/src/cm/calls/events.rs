//! Channels, and turning news into the events that the program takes.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mlx5::cm::external::{Arrival, Exchange, Space, Step, Terms};
use mlx5::prm::{CmRejectReason, CmSidrStatus};

use super::{call, status};
use crate::abi::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use crate::bell::Bell;
use crate::boundary::{Errno, Failure, Result, given, guarded, pointer};
use crate::cm::abi::*;
use crate::cm::address::c_gid;
use crate::cm::channel::{Key, News};
use crate::cm::id::{Id, Stage, succeeded};
use crate::cm::nic::Nic;
use crate::cm::pump;
use crate::cm::state::{self, State, Taken};
use crate::exports::ibv_attach_mcast;

/// How long after a connection's end its QP may be used again, as on Linux.
const TIME_WAIT: Duration = Duration::from_secs(1);
/// The QP number that stands for all members of a group.
const MULTICAST_QP: u32 = 0xff_ffff;

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    pointer(|| Ok(state::lock().new_channel()? as _))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    call(|| {
        let mut state = state::lock();
        let blocks = given(state.channels.remove(&(channel as Key)))?.bell().blocks();
        state.gone_channels.extend(blocks.then_some(channel as Key));
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub(crate) extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    event: Option<&mut *mut rdma_cm_event>,
) -> c_int {
    status(given(event).and_then(|event| next(channel as Key).map(|taken| *event = taken)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    call(|| given(state::lock().acknowledge(event).then_some(())))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_event_str(event: u32) -> *const c_char {
    macro_rules! names {
        ($($name:ident)*) => {
            match event {
                $($name => concat!(stringify!($name), "\0"),)*
                _ => "UNKNOWN EVENT\0",
            }
        };
    }
    let name = names! {
        RDMA_CM_EVENT_ADDR_RESOLVED RDMA_CM_EVENT_ADDR_ERROR RDMA_CM_EVENT_ROUTE_RESOLVED
        RDMA_CM_EVENT_ROUTE_ERROR RDMA_CM_EVENT_CONNECT_REQUEST RDMA_CM_EVENT_CONNECT_RESPONSE
        RDMA_CM_EVENT_CONNECT_ERROR RDMA_CM_EVENT_UNREACHABLE RDMA_CM_EVENT_REJECTED
        RDMA_CM_EVENT_ESTABLISHED RDMA_CM_EVENT_DISCONNECTED RDMA_CM_EVENT_DEVICE_REMOVAL
        RDMA_CM_EVENT_MULTICAST_JOIN RDMA_CM_EVENT_MULTICAST_ERROR RDMA_CM_EVENT_ADDR_CHANGE
        RDMA_CM_EVENT_TIMEWAIT_EXIT
    };
    CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default().as_ptr()
}

/// Waits for a channel's next event. Call it outside `catch_unwind`.
pub(super) fn next(channel: Key) -> Result<*mut rdma_cm_event> {
    loop {
        let outcome = guarded(|| {
            let mut state = state::lock();
            // Programs such as rping destroy a channel as their event thread goes back to it. With
            // rdma-core that thread nearly always wins, and then sleeps until the process ends.
            if state.gone_channels.contains(&channel) {
                return Ok(Err(Arc::new(Bell::new()?)));
            }
            while let Some((id, news)) = given(state.channels.get_mut(&channel))?.pop() {
                if let Some(event) = deliver(&mut state, id, news)? {
                    return Ok(Ok(event));
                }
            }
            Ok(Err(state.channels[&channel].bell()))
        });
        match outcome? {
            Ok(event) => return Ok(event),
            Err(bell) => Bell::wait(bell.descriptor())?,
        }
    }
}

/// Runs `start`. If the id is synchronous, then waits for its next event and leaves that with it.
pub(super) fn completed(id: *mut rdma_cm_id, start: impl FnOnce() -> Result) -> Result {
    let channel = guarded(|| start().and_then(|()| ready_to_wait(id)))?;
    channel.map_or(Ok(()), |channel| next(channel).and_then(|event| guarded(|| keep(id, event))))
}

/// Acknowledges the event that a synchronous id holds, and gives its channel.
pub(super) fn ready_to_wait(id: *mut rdma_cm_id) -> Result<Option<Key>> {
    let mut state = state::lock();
    // Another thread may have had the event, and have destroyed the id.
    let Some(id) = state.id(id).ok().filter(|id| id.is_synchronous) else { return Ok(None) };
    let (held, channel) = (std::mem::take(&mut id.c().event), id.channel);
    state.acknowledge(held);
    Ok(Some(channel))
}

/// Leaves an event with a synchronous id, and fails if it reports a failure.
pub(super) fn keep(id: *mut rdma_cm_id, event: *mut rdma_cm_event) -> Result {
    let mut state = state::lock();
    state.id(id)?.c().event = event;
    match *given(state.taken.get(&(event as Key)))?.public {
        rdma_cm_event { status: 0, .. } => Ok(()),
        rdma_cm_event { event: RDMA_CM_EVENT_REJECTED, .. } => Err(Errno::CONNREFUSED.into()),
        rdma_cm_event { status, .. } => Err(Errno::from_raw_os_error(status.abs()).into()),
    }
}

/// An event, and the peer's private data.
type Draft = (rdma_cm_event, Vec<u8>);

fn plain(event: u32, status: c_int) -> rdma_cm_event {
    rdma_cm_event { event, status, ..Default::default() }
}

fn failed(event: u32, Failure(errno): Failure) -> rdma_cm_event {
    plain(event, -errno.raw_os_error())
}

/// Acts on news, and gives the event unless it has been overtaken.
fn deliver(state: &mut State, key: Key, news: News) -> Result<Option<*mut rdma_cm_event>> {
    let id = state.id(key as _)?;
    let holds = (!id.is_synchronous).then_some(key);
    let draft = match news {
        News::Plain(event, status) => Some((plain(event, status), Vec::new())),
        News::Step(step) => on_step(id, step)?,
        News::Joined(gid) => on_join(id, gid)?.map(|event| (event, Vec::new())),
        News::Request(nic, exchange, arrival) => {
            Some(on_request(state, key, nic, exchange, *arrival)?)
        }
    };
    let Some((mut event, data)) = draft else { return Ok(None) };
    if event.event == RDMA_CM_EVENT_DISCONNECTED {
        start_time_wait(state, key)?;
    }
    if event.id.is_null() {
        event.id = key as _;
    }
    if !data.is_empty() {
        // Both kinds of parameters start with these.
        event.param.conn.private_data = data.as_ptr().cast();
        event.param.conn.private_data_len = data.len() as u8;
    }
    let mut taken = Taken { public: Box::new(event), _private_data: data, holds };
    let pointer = ptr::from_mut(&mut *taken.public);
    state.taken.insert(pointer as Key, taken);
    Ok(Some(pointer))
}

/// Starts the wait for old packets, if both ends have disconnected.
pub(super) fn start_time_wait(state: &mut State, key: Key) -> Result {
    let id = state.id(key as _)?;
    if id.stage == Stage::Closing && id.has_heard_end {
        id.stage = Stage::Over;
        state.time_wait.push_back((Instant::now() + TIME_WAIT, key));
    }
    Ok(())
}

/// What the peer has said of its QP, with the depths from our side.
fn with_terms(mut event: rdma_cm_event, Terms { offer, .. }: Terms) -> rdma_cm_event {
    event.param.conn = rdma_conn_param {
        responder_resources: offer.issues,
        initiator_depth: offer.serves,
        rnr_retry_count: offer.rnr_retries.value(),
        srq: offer.on_srq.into(),
        qp_num: offer.number.value(),
        ..Default::default()
    };
    event
}

fn on_request(
    state: &mut State,
    key: Key,
    nic: &'static Nic,
    exchange: Exchange,
    Arrival { local, peer, terms, data, .. }: Arrival,
) -> Result<Draft> {
    let place = nic.place(Some(local.ip()))?;
    let listener = state.id(key as _)?;
    let (space, options, context) = (listener.space, listener.options, listener.c().context);
    let channel = (!listener.is_synchronous).then_some(listener.channel);
    let new = state.new_id(space, channel, context as usize)?.key();
    let exchange = pump::watch(state, new, exchange).inspect_err(|_| state.remove_id(new))?;
    let id = state.id(new as _)?;
    (id.stage, id.options, id.exchange) = (Stage::Asked, options, Some(exchange));
    id.settle(place);
    id.set_local(local);
    id.set_peer(peer);
    let mut event = plain(RDMA_CM_EVENT_CONNECT_REQUEST, 0);
    (event.id, event.listen_id) = (new as _, key as _);
    if let Some(terms) = terms {
        id.agree(terms)?;
        event = with_terms(event, terms);
        event.param.conn.retry_count = terms.way.retries.value();
    }
    Ok((event, data))
}

/// Connects the id's own QP, and tells the peer that has accepted.
pub(super) fn establish(id: &mut Id) -> Result {
    let connected = id.move_qp(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]);
    let outcome = connected.and_then(|()| id.tell_peer(Exchange::establish));
    id.stage = Stage::Connected;
    outcome.inspect_err(|_| abandon(id))
}

fn abandon(id: &mut Id) {
    _ = id.move_qp(&[IBV_QPS_ERR]);
    (id.stage, id.exchange) = (Stage::Over, None);
}

fn on_step(id: &mut Id, step: Step) -> Result<Option<Draft>> {
    if id.stage == Stage::Asking
        && let Some(exchange) = &mut id.exchange
    {
        let local = exchange.inner.local_addr()?;
        id.set_local(local);
    }
    Ok(Some(match step {
        Step::Accepted(terms, data) => {
            id.agree(terms)?;
            id.stage = Stage::Answered;
            let event = match (!id.c().qp.is_null()).then(|| establish(id)) {
                None => plain(RDMA_CM_EVENT_CONNECT_RESPONSE, 0),
                Some(Ok(())) => plain(RDMA_CM_EVENT_ESTABLISHED, 0),
                Some(Err(failure)) => failed(RDMA_CM_EVENT_CONNECT_ERROR, failure),
            };
            (with_terms(event, terms), data)
        }
        Step::Found(queue, data) => {
            (id.stage, id.exchange) = (Stage::Over, None);
            id.set_path(queue.gid, queue.lid)?;
            let mut event = plain(RDMA_CM_EVENT_ESTABLISHED, 0);
            let (ah_attr, qkey) = (id.address_of(queue.gid, queue.lid)?, queue.key as u32);
            event.param.ud =
                rdma_ud_param { ah_attr, qp_num: queue.number, qkey, ..Default::default() };
            (event, data)
        }
        Step::Established => {
            // The program disconnected before there was a connection to end.
            if id.stage == Stage::Closing {
                id.tell_peer(Exchange::disconnect)?;
            }
            (plain(RDMA_CM_EVENT_ESTABLISHED, 0), Vec::new())
        }
        Step::Rejected(reason, data) if id.space == Space::Datagrams => {
            (id.stage, id.exchange) = (Stage::Over, None);
            let status = match reason {
                CmRejectReason::CONSUMER => CmSidrStatus::REJECT,
                CmRejectReason::NO_QP => CmSidrStatus::NO_QP,
                _ => CmSidrStatus::UNSUPPORTED,
            };
            (plain(RDMA_CM_EVENT_UNREACHABLE, status.raw().into()), data)
        }
        Step::Rejected(reason, data) => {
            abandon(id);
            (plain(RDMA_CM_EVENT_REJECTED, reason.raw().into()), data)
        }
        Step::Unreachable => {
            (id.stage, id.exchange) = (Stage::Over, None);
            (plain(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT), Vec::new())
        }
        Step::Disconnected if !id.has_heard_end => {
            id.has_heard_end = true;
            (plain(RDMA_CM_EVENT_DISCONNECTED, 0), Vec::new())
        }
        _ => return Ok(None),
    }))
}

/// Attaches the id's own QP to a group, unless the program has left that already.
fn on_join(id: &mut Id, gid: mlx5::Gid) -> Result<Option<rdma_cm_event>> {
    let Some(&group) = id.groups.iter().find(|group| group.gid == gid) else { return Ok(None) };
    let (qp, mut event) = (id.c().qp, plain(RDMA_CM_EVENT_MULTICAST_JOIN, 0));
    if group.receives
        && !qp.is_null()
        && let Err(failure) = succeeded(ibv_attach_mcast(qp, Some(&c_gid(gid)), 0))
    {
        event = failed(RDMA_CM_EVENT_MULTICAST_ERROR, failure);
    }
    event.param.ud = rdma_ud_param {
        private_data: group.context as _,
        private_data_len: 0,
        ah_attr: id.address_of(gid, 0)?,
        qp_num: MULTICAST_QP,
        qkey: RDMA_UDP_QKEY,
    };
    Ok(Some(event))
}
