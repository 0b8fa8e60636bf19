//! One `rdma_cm_id` with an event channel of its own, behind calls that are safe.

use std::ffi::c_int;
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};
use std::{io, mem, ptr, slice};

use mlx5_prm::{u3, u24};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;

use super::context::{Handle, errno, name_of};
use super::rdmacm::{self as c, Api, Storage};
use super::sys;
use crate::values::cm::{Offer, Space};
use crate::values::{DEFAULT_PKEY, Error, Gid, Result};

const DEVICE_FILE: &str = "/dev/infiniband/rdma_cm";

/// Takes what a call returned: zero, or -1 with the reason in `errno`.
fn done(returned: c_int) -> io::Result<()> {
    if returned == 0 { Ok(()) } else { Err(super::sys::last_error()) }
}

/// A queue of events that never blocks.
#[derive(Debug)]
struct Channel(&'static Api, Handle<c::rdma_event_channel>);

impl Channel {
    fn new() -> Result<Self> {
        let api = Api::get()?;
        // SAFETY: the call takes nothing.
        let handle = Handle::new(unsafe { (api.rdma_create_event_channel)() });
        let handle = handle.map_err(|cause| match errno(&cause) {
            Some(Errno::ACCESS | Errno::PERM) => {
                Error::PermissionDenied { path: DEVICE_FILE.into() }
            }
            Some(Errno::NODEV | Errno::NOENT) => Error::NoDevice {
                name: DEVICE_FILE.into(),
                advice: "run `modprobe rdma_ucm`, and in a container pass /dev/infiniband in"
                    .into(),
            },
            _ => Error::io(format!("open {DEVICE_FILE}"))(cause),
        })?;
        let channel = Self(api, handle);
        fcntl_setfl(&channel, OFlags::NONBLOCK).map_err(Error::io("set up an event channel"))?;
        Ok(channel)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.1.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the one id that used it has been destroyed, and this is its last use.
        unsafe { (self.0.rdma_destroy_event_channel)(self.1.get()) }
    }
}

/// What is kept of an event, which has been acknowledged.
#[derive(Debug)]
pub(super) struct Event {
    pub(super) kind: u32,
    pub(super) status: c_int,
    pub(super) data: Vec<u8>,
    /// The peer's queue pair. Of a UD queue, only the number is known.
    pub(super) offer: Offer,
    /// A UD service's LID, GID and Q_Key.
    pub(super) service: (u16, Gid, u32),
    /// The id that a request brought.
    pub(super) request: Option<Id>,
}

/// The invariant of every call below: `id` is alive, its events go to `channel` and are all
/// acknowledged, and the library writes to it only within calls that have `&mut self`.
#[derive(Debug)]
pub(super) struct Id {
    id: Handle<c::rdma_cm_id>,
    channel: Channel,
    space: Space,
}

impl Id {
    pub(super) fn new(space: Space) -> Result<Self> {
        let (channel, mut id) = (Channel::new()?, ptr::null_mut());
        let ports = match space {
            Space::Connections => c::RDMA_PS_TCP,
            Space::Datagrams => c::RDMA_PS_UDP,
        };
        let create = channel.0.rdma_create_id;
        // SAFETY: the channel is open, and the call writes one pointer.
        let created = done(unsafe { create(channel.1.get(), &mut id, ptr::null_mut(), ports) });
        let id = created.and_then(|()| Handle::new(id));
        Ok(Self { id: id.map_err(Error::io("create an id of RDMA CM"))?, channel, space })
    }

    fn api(&self) -> &'static Api {
        self.channel.0
    }

    fn fields(&self) -> &c::rdma_cm_id {
        // SAFETY: by the invariant, the id is alive and does not change during this borrow.
        unsafe { &*self.id.get() }
    }

    pub(super) fn local(&self) -> SocketAddr {
        from_c(&self.fields().source)
    }

    pub(super) fn peer(&self) -> SocketAddr {
        from_c(&self.fields().destination)
    }

    /// The kernel reads it from an IPoIB interface's broadcast address, and so reports 0 on
    /// Ethernet, where `cma_ib_init_qp_attr` takes the default.
    pub(super) fn pkey(&self) -> u16 {
        match u16::from_be_bytes(self.fields().pkey) {
            0 => DEFAULT_PKEY,
            pkey => pkey,
        }
    }

    /// The name of the device that it has come to belong to.
    pub(super) fn device(&self, verbs: &sys::Api) -> Option<String> {
        // SAFETY: the library keeps this context open, and so its device alive, while the id lives.
        unsafe { self.fields().verbs.as_ref().map(|context| name_of(verbs, context.device)) }
    }

    pub(super) fn set_option(&mut self, name: c_int, mut value: u8) -> io::Result<()> {
        let (set, value) = (self.api().rdma_set_option, (&raw mut value).cast());
        // SAFETY: the id is alive, and the value has that one byte.
        done(unsafe { set(self.id.get(), c::RDMA_OPTION_ID, name, value, 1) })
    }

    pub(super) fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        let mut address = to_c(address);
        // SAFETY: the id is alive, and the address is whole.
        done(unsafe { (self.api().rdma_bind_addr)(self.id.get(), address.as_mut_ptr().cast()) })
    }

    pub(super) fn listen(&mut self, backlog: c_int) -> io::Result<()> {
        // SAFETY: the id is alive.
        done(unsafe { (self.api().rdma_listen)(self.id.get(), backlog) })
    }

    pub(super) fn resolve_address(
        &mut self,
        from: Option<SocketAddr>,
        to: SocketAddr,
        milliseconds: c_int,
    ) -> io::Result<()> {
        let (mut from, mut to) = (from.map(to_c), to_c(to));
        let from = from.as_mut().map_or(ptr::null_mut(), |from| from.as_mut_ptr().cast());
        let resolve = self.api().rdma_resolve_addr;
        // SAFETY: the id is alive, and each address is whole or, for the source, absent.
        done(unsafe { resolve(self.id.get(), from, to.as_mut_ptr().cast(), milliseconds) })
    }

    pub(super) fn resolve_route(&mut self, milliseconds: c_int) -> io::Result<()> {
        // SAFETY: the id is alive.
        done(unsafe { (self.api().rdma_resolve_route)(self.id.get(), milliseconds) })
    }

    /// What verbs would be given to take a QP to `state`.
    pub(super) fn attributes(&mut self, state: u32) -> io::Result<sys::ibv_qp_attr> {
        // SAFETY: zeros are a value of a structure of numbers.
        let mut attr = sys::ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } };
        // SAFETY: the id is alive, and the call writes only the other two.
        done(unsafe { (self.api().rdma_init_qp_attr)(self.id.get(), &mut attr, &mut 0) })?;
        Ok(attr)
    }

    pub(super) fn connect(&mut self, offer: Offer, retries: u3, data: &[u8]) -> io::Result<()> {
        let mut param = c::rdma_conn_param { retry_count: retries.value(), ..param(offer, data) };
        // SAFETY: the id is alive and has a device, as its route is resolved. `data` outlives the
        // call.
        done(unsafe { (self.api().rdma_connect)(self.id.get(), &mut param) })
    }

    pub(super) fn accept(&mut self, offer: Offer, data: &[u8]) -> io::Result<()> {
        // SAFETY: the id is alive and has the device of its request. `data` outlives the call.
        done(unsafe { (self.api().rdma_accept)(self.id.get(), &mut param(offer, data)) })
    }

    pub(super) fn reject(&mut self, data: &[u8]) -> io::Result<()> {
        let reject = self.api().rdma_reject;
        // SAFETY: the id is alive, and `data` has at least that many bytes.
        done(unsafe { reject(self.id.get(), data.as_ptr().cast(), data.len() as u8) })
    }

    pub(super) fn establish(&mut self) -> io::Result<()> {
        // SAFETY: the id is alive.
        done(unsafe { (self.api().rdma_establish)(self.id.get()) })
    }

    pub(super) fn disconnect(&mut self) -> io::Result<()> {
        // SAFETY: the id is alive.
        done(unsafe { (self.api().rdma_disconnect)(self.id.get()) })
    }

    pub(super) fn next_event(&mut self) -> Result<Option<Event>> {
        let (api, mut event) = (self.api(), ptr::null_mut());
        // SAFETY: the channel is open, and the call writes one pointer.
        match done(unsafe { (api.rdma_get_cm_event)(self.channel.1.get(), &mut event) }) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            taken => taken.map_err(Error::io("read an event of RDMA CM"))?,
        }
        // SAFETY: the event is ours until it is acknowledged, and nothing that is kept points into it.
        let (mut copy, id) = unsafe {
            let kept = (copy_event(&*event, self.space), (*event).id);
            (api.rdma_ack_cm_event)(event);
            kept
        };
        if copy.kind == c::RDMA_CM_EVENT_CONNECT_REQUEST {
            // SAFETY: a request brings a new id, which is on this channel.
            copy.request = Some(unsafe { self.adopt(id) }?);
        }
        Ok(Some(copy))
    }

    /// Gives an id a channel of its own. If that fails, its request is refused.
    ///
    /// # Safety
    ///
    /// `id` must be alive, have no other owner, and have had no event.
    unsafe fn adopt(&self, id: *mut c::rdma_cm_id) -> Result<Self> {
        let moved = Channel::new().and_then(|channel| {
            // SAFETY: the id and both channels are alive.
            let id = done(unsafe { (channel.0.rdma_migrate_id)(id, channel.1.get()) })
                .and_then(|()| Handle::new(id));
            Ok(Self { id: id.map_err(Error::io("take a request"))?, channel, space: self.space })
        });
        // SAFETY: nothing has taken the id over, so this is its last use.
        moved.inspect_err(|_| _ = unsafe { (self.api().rdma_destroy_id)(id) })
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: this is the id's last use. It does not wait, as no event is unacknowledged.
        unsafe { (self.api().rdma_destroy_id)(self.id.get()) };
    }
}

/// # Safety
///
/// `event` must be unacknowledged, and of an id in `space`.
unsafe fn copy_event(event: &c::rdma_cm_event, space: Space) -> Event {
    let ud = &event.param;
    // SAFETY: this member of the union is smaller, and the library clears an event before it fills it.
    let connection = unsafe { &*ptr::from_ref(ud).cast::<c::rdma_conn_param>() };
    let number = |number| u24::extract_u32(number, 0);
    let (offer, service) = match space {
        Space::Connections => {
            // The kernel has turned the two depths round, to what our QP is to do.
            let offer = Offer {
                number: number(connection.qp_num),
                serves: connection.initiator_depth,
                issues: connection.responder_resources,
                rnr_retries: u3::extract_u8(connection.rnr_retry_count, 0),
                on_srq: connection.srq != 0,
            };
            (offer, Default::default())
        }
        Space::Datagrams => {
            let service = (ud.ah_attr.dlid, gid_of(&ud.ah_attr), ud.qkey);
            (Offer { number: number(ud.qp_num), ..Offer::default() }, service)
        }
    };
    // Both members start with the private data.
    let data = match ud.private_data_len.into() {
        0 => Vec::new(),
        // SAFETY: the event holds that many bytes.
        len => unsafe { slice::from_raw_parts(ud.private_data.cast(), len) }.to_vec(),
    };
    Event { kind: event.event, status: event.status, data, offer, service, request: None }
}

/// The peer's GID, or zeros if packets to it have no global header.
pub(super) fn gid_of(path: &sys::ibv_ah_attr) -> Gid {
    if path.is_global == 0 { Gid::default() } else { Gid(zerocopy::transmute!(path.grh.dgid)) }
}

fn param(offer: Offer, data: &[u8]) -> c::rdma_conn_param {
    c::rdma_conn_param {
        private_data: data.as_ptr().cast(),
        // The library's buffer holds any length that a byte can say.
        private_data_len: data.len() as u8,
        responder_resources: offer.serves,
        initiator_depth: offer.issues,
        flow_control: 0,
        retry_count: 0,
        rnr_retry_count: offer.rnr_retries.value(),
        srq: offer.on_srq.into(),
        qp_num: offer.number.value(),
    }
}

fn to_c(address: SocketAddr) -> Storage {
    let (mut storage, port) = (Storage::default(), address.port().to_be_bytes());
    let place = storage.as_mut_ptr();
    // SAFETY: the storage is large and aligned enough for either structure, and neither has padding.
    unsafe {
        match address {
            SocketAddr::V4(address) => place.cast::<c::sockaddr_in>().write(c::sockaddr_in {
                sin_family: c::AF_INET,
                sin_port: port,
                sin_addr: address.ip().octets(),
                sin_zero: [0; 8],
            }),
            SocketAddr::V6(address) => place.cast::<c::sockaddr_in6>().write(c::sockaddr_in6 {
                sin6_family: c::AF_INET6,
                sin6_port: port,
                sin6_flowinfo: 0,
                sin6_addr: address.ip().octets(),
                sin6_scope_id: address.scope_id(),
            }),
        }
    }
    storage
}

/// An id has no other family than these two, and none before it is bound.
fn from_c(storage: &Storage) -> SocketAddr {
    let place = storage.as_ptr();
    // SAFETY: the storage is large and aligned enough for both, and any bytes are a value of each.
    let (v4, v6) = unsafe { (&*place.cast::<c::sockaddr_in>(), &*place.cast::<c::sockaddr_in6>()) };
    let port = u16::from_be_bytes(v4.sin_port);
    match v4.sin_family {
        c::AF_INET6 => SocketAddrV6::new(v6.sin6_addr.into(), port, 0, v6.sin6_scope_id).into(),
        _ => (v4.sin_addr, port).into(),
    }
}

#[test]
fn socket_addresses_come_back_from_their_c_form() {
    for text in ["192.0.2.7:7471", "[2001:db8::1]:1", "[fe80::2%3]:65535"] {
        assert_eq!(from_c(&to_c(text.parse().unwrap())).to_string(), text);
    }
    let bytes: [u8; 128] = zerocopy::transmute!(to_c("192.0.2.7:258".parse().unwrap()));
    assert_eq!(bytes[2..8], [1, 2, 192, 0, 2, 7]);
}
