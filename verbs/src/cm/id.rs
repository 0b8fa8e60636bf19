//! An id: what the program sees of it, how far it has come, and what its QP is to be set to.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5::Gid;
use mlx5::cm::external::{Exchange, Space, Terms};
use rustix::event::epoll;

use super::abi::*;
use super::address::{self, c_gid};
use super::channel::Key;
use super::directory::Claim;
use super::nic::Place;
use crate::abi::*;
use crate::boundary::{Errno, Failure, Result, refuse};
use crate::exports::ibv_modify_qp;
use crate::{host, registry};

const HOP_LIMIT: u8 = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// Our request has been sent.
    Asking,
    /// The peer has accepted it, and waits for `rdma_establish`.
    Answered,
    /// The peer's request waits for the program.
    Asked,
    Connected,
    /// One end has asked to disconnect, and the other has not done so yet.
    Closing,
    Over,
}

/// A handle that the pump is woken for, while this exists.
#[derive(Debug)]
pub(super) struct Watched<T: AsFd> {
    pub(super) inner: T,
    epoll: Arc<OwnedFd>,
}

impl<T: AsFd> Watched<T> {
    pub(super) fn new(epoll: Arc<OwnedFd>, key: Key, inner: T) -> Result<Self> {
        epoll::add(&epoll, &inner, epoll::EventData::new_u64(key as u64), epoll::EventFlags::IN)?;
        Ok(Self { inner, epoll })
    }
}

impl<T: AsFd> Drop for Watched<T> {
    /// Closing the descriptor would not do, as a child of `fork` may have a copy.
    fn drop(&mut self) {
        _ = epoll::delete(&self.epoll, &self.inner);
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Options {
    pub(super) traffic_class: u8,
    pub(super) ack_timeout: Option<u8>,
    pub(super) reuses_address: bool,
    pub(super) is_one_family: bool,
}

/// A multicast group that an id has joined.
#[derive(Debug, Clone, Copy)]
pub(super) struct Group {
    pub(super) gid: Gid,
    pub(super) context: usize,
    pub(super) receives: bool,
}

/// The part of an id that the program reads and writes.
#[repr(C)]
#[derive(Default)]
struct Public {
    id: rdma_cm_id,
    path: ibv_sa_path_rec,
}

pub(super) struct Id {
    public: NonNull<Public>,
    /// Tells it from an earlier id that had its address.
    pub(super) serial: u32,
    pub(super) space: Space,
    pub(super) stage: Stage,
    pub(super) channel: Key,
    /// Whether the channel is its own, and its calls wait for their events.
    pub(super) is_synchronous: bool,
    pub(super) options: Options,
    pub(super) place: Option<Place>,
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
    /// Whether it holds the port of its address, which one that came from a listener does not.
    pub(super) holds_port: bool,
    pub(super) claim: Option<Arc<Watched<Claim>>>,
    pub(super) exchange: Option<Watched<Exchange>>,
    /// What to run, on a thread of its own, in place of reporting that nobody listens. Programs such as
    /// perftest start a server and its client at the same moment, and count on a card's client being
    /// the slower. A model's need not be.
    pub(super) second_try: Option<Box<dyn FnOnce() + Send>>,
    pub(super) terms: Option<Terms>,
    /// How many reads and atomics our QP serves at once, and how many it issues.
    pub(super) served: u8,
    pub(super) issued: u8,
    /// Whether the program has been told of the disconnecting.
    pub(super) has_heard_end: bool,
    pub(super) groups: Vec<Group>,
    /// What `rdma_get_request` creates QPs with.
    pub(super) template: Option<ibv_qp_init_attr>,
}

// SAFETY: its pointers are to verbs objects, which any thread may use, and to its own box.
unsafe impl Send for Id {}

impl Id {
    pub(super) fn new(space: Space, channel: Key, is_synchronous: bool, context: usize) -> Self {
        let (ps, qp_type) = match space {
            Space::Connections => (RDMA_PS_TCP, IBV_QPT_RC),
            _ => (RDMA_PS_UDP, IBV_QPT_UD),
        };
        let id = rdma_cm_id {
            channel: channel as _,
            context: context as _,
            ps,
            qp_type,
            ..Default::default()
        };
        Self {
            public: Box::leak(Box::new(Public { id, ..Default::default() })).into(),
            serial: registry::next_handle(),
            space,
            stage: Stage::Idle,
            channel,
            is_synchronous,
            options: Options::default(),
            place: None,
            local: None,
            peer: None,
            holds_port: false,
            claim: None,
            exchange: None,
            second_try: None,
            terms: None,
            served: 0,
            issued: 0,
            has_heard_end: false,
            groups: Vec::new(),
            template: None,
        }
    }

    pub(super) fn key(&self) -> Key {
        self.public.as_ptr() as Key
    }

    /// What the program sees.
    pub(super) fn c(&mut self) -> &mut rdma_cm_id {
        // SAFETY: the box lives as long as `self`, and we reach it only under the lock.
        unsafe { &mut (*self.public.as_ptr()).id }
    }

    pub(super) fn local(&self) -> Option<SocketAddr> {
        self.local
    }

    pub(super) fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    pub(super) fn set_local(&mut self, local: SocketAddr) {
        self.local = Some(local);
        address::write(local, &mut self.c().route.addr.src_storage);
    }

    pub(super) fn set_peer(&mut self, peer: SocketAddr) {
        self.peer = Some(peer);
        address::write(peer, &mut self.c().route.addr.dst_storage);
    }

    /// Ties it to a device.
    pub(super) fn settle(&mut self, place: Place) {
        let public = self.c();
        (public.verbs, public.pd) = (place.nic.context, place.nic.pd);
        public.port_num = place.port.number;
        public.route.addr.ibaddr.sgid = c_gid(place.gid.gid);
        public.route.addr.ibaddr.pkey = place.port.pkeys.first().unwrap_or(&u16::MAX).to_be();
        self.place = Some(place);
    }

    pub(super) fn placed(&self) -> Result<&Place> {
        self.place
            .as_ref()
            .ok_or_else(|| refuse(Errno::INVAL, "the id is not bound to a device yet"))
    }

    /// Shows the program the path to the peer's port.
    pub(super) fn set_path(&mut self, gid: Gid, lid: u16) -> Result {
        let (Place { port, gid: ours, .. }, way) = (self.placed()?, self.terms.map(|it| it.way));
        let path = ibv_sa_path_rec {
            dgid: c_gid(gid),
            sgid: c_gid(ours.gid),
            dlid: lid.to_be(),
            slid: port.lid.to_be(),
            flow_label: way.map_or(0, |way| way.flow_label.value().to_be()),
            hop_limit: HOP_LIMIT,
            traffic_class: way.map_or(self.options.traffic_class, |way| way.traffic_class),
            reversible: 1,
            numb_path: 1,
            sl: way.map_or(0, |way| way.service_level.value()),
            mtu: way.map_or(port.active_mtu, |way| way.mtu) as u8,
            pkey: self.c().route.addr.ibaddr.pkey,
            ..Default::default()
        };
        // SAFETY: as in `c`.
        let Public { id, path: place } = unsafe { self.public.as_mut() };
        *place = path;
        (id.route.path_rec, id.route.num_paths, id.route.addr.ibaddr.dgid) = (place, 1, path.dgid);
        Ok(())
    }

    /// Takes what the peer has said of its QP. We serve as many reads as it issues.
    pub(super) fn agree(&mut self, terms: Terms) -> Result {
        (self.terms, self.served, self.issued) =
            (Some(terms), terms.offer.issues, terms.offer.serves);
        self.set_path(terms.peer.gid, terms.peer.lid)
    }

    /// Whether a listener at this id takes requests for `ip`.
    pub(super) fn hears(&self, ip: IpAddr) -> bool {
        self.local.is_some_and(|local| match local.ip() {
            IpAddr::V6(any) if any.is_unspecified() => ip.is_ipv6() || !self.options.is_one_family,
            IpAddr::V4(any) if any.is_unspecified() => ip.is_ipv4(),
            bound => bound.to_canonical() == ip.to_canonical(),
        })
    }

    /// The address of a port, for a QP or for an address handle.
    pub(super) fn address_of(&self, gid: Gid, lid: u16) -> Result<ibv_ah_attr> {
        let place = self.placed()?;
        let grh = ibv_global_route {
            dgid: c_gid(gid),
            flow_label: 0,
            sgid_index: place.gid.index,
            hop_limit: HOP_LIMIT,
            traffic_class: self.options.traffic_class,
        };
        let (is_global, port_num) = (place.port.grh_required.into(), place.port.number);
        Ok(ibv_ah_attr { grh, dlid: lid, is_global, port_num, ..Default::default() })
    }

    /// The attributes and the mask that take its QP to `state`.
    pub(super) fn attributes(&self, state: u32) -> Result<(ibv_qp_attr, u32)> {
        let port = &self.placed()?.port;
        let mut attr = ibv_qp_attr { qp_state: state, port_num: port.number, ..Default::default() };
        let at_first = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        let mask = match (self.space, state, self.terms) {
            (Space::Datagrams, ..) => {
                attr.qkey = RDMA_UDP_QKEY;
                at_first | IBV_QP_QKEY
            }
            (_, IBV_QPS_INIT, None) => at_first | IBV_QP_ACCESS_FLAGS,
            (_, IBV_QPS_INIT, Some(Terms { way, .. })) => {
                attr.pkey_index =
                    port.pkeys.iter().position(|&it| it == way.pkey).unwrap_or(0) as u16;
                let reads = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
                attr.qp_access_flags =
                    IBV_ACCESS_REMOTE_WRITE | if self.served > 0 { reads } else { 0 };
                at_first | IBV_QP_ACCESS_FLAGS
            }
            (_, IBV_QPS_RTR, Some(Terms { peer, way, gid_index, .. })) => {
                attr.ah_attr = self.address_of(peer.gid, peer.lid)?;
                attr.ah_attr.sl = way.service_level.value();
                let grh = &mut attr.ah_attr.grh;
                (grh.flow_label, grh.traffic_class) = (way.flow_label.value(), way.traffic_class);
                grh.sgid_index = gid_index.unwrap_or(grh.sgid_index);
                (attr.path_mtu, attr.dest_qp_num, attr.rq_psn) =
                    (way.mtu as u32, peer.number, peer.psn);
                attr.max_dest_rd_atomic = self.served;
                let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
                IBV_QP_STATE | path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
            }
            (_, IBV_QPS_RTS, Some(Terms { offer, way, send_psn, .. })) => {
                (attr.sq_psn, attr.max_rd_atomic) = (send_psn.value(), self.issued);
                (attr.retry_cnt, attr.rnr_retry) = (way.retries.value(), offer.rnr_retries.value());
                attr.timeout = self.options.ack_timeout.unwrap_or(way.ack_timeout.value());
                let retrying = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
                IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retrying
            }
            _ => return Err(Errno::INVAL.into()),
        };
        Ok((attr, mask))
    }

    /// Takes its own QP through `states`, if it has one.
    pub(super) fn move_qp(&mut self, states: &[u32]) -> Result {
        let qp = self.c().qp;
        states.iter().filter(|_| !qp.is_null()).try_for_each(|&state| {
            let plain = ibv_qp_attr { qp_state: state, ..Default::default() };
            let (mut attr, mask) = match (self.space, state) {
                (_, IBV_QPS_ERR) | (Space::Datagrams, IBV_QPS_RTR) => (plain, IBV_QP_STATE),
                (Space::Datagrams, IBV_QPS_RTS) => (plain, IBV_QP_STATE | IBV_QP_SQ_PSN),
                _ => self.attributes(state)?,
            };
            succeeded(ibv_modify_qp(qp, Some(&mut attr), mask as _))
        })
    }

    /// Has `act` use its exchange, and sends what that causes.
    pub(super) fn tell_peer(
        &mut self,
        act: impl FnOnce(&mut Exchange) -> mlx5::Result<()>,
    ) -> Result {
        act(&mut self.exchange.as_mut().ok_or(Errno::INVAL)?.inner)?;
        self.placed().map(|place| host::hasten(&place.nic.device))
    }

    /// Stops listening, or tells its peer that it is gone.
    pub(super) fn end(&mut self) {
        self.stage = Stage::Over;
        if let (Some(exchange), Some(place)) = (self.exchange.take(), &self.place) {
            drop(exchange);
            host::hasten(&place.nic.device);
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: `new` leaked the box.
        drop(unsafe { Box::from_raw(self.public.as_ptr()) });
    }
}

/// Takes the result of a verb that gives 0 or a value of `errno`.
pub(super) fn succeeded(code: i32) -> Result {
    if code == 0 { Ok(()) } else { Err(Failure(Errno::from_raw_os_error(code))) }
}

/// Takes the result of a verb that gives null when it fails.
pub(super) fn created<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(std::io::Error::last_os_error().into()) } else { Ok(object) }
}
