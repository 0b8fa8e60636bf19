//! What two ends settle once their queue pairs exist.

use std::time::Duration;

use super::options::{ENDLESS, Options, ack_timeout_of, rnr_delay_of};
use crate::values::{Access, Error, Mtu, Result};

/// The settings of one connection, for [`Unconnected::connect_with`](crate::Unconnected::connect_with).
///
/// They are what a verbs program gives at RTR and RTS. Whatever is left out stays as the
/// [`QpBuilder`](crate::QpBuilder) had it, and a [reset](crate::Qp::reset) forgets them all.
///
/// ```
/// use mlx5::{Access, ConnectOptions, Cq, Device, Pd, QpBuilder};
///
/// let device = Device::open("sim")?;
/// let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 256)?);
/// let qp = QpBuilder::rc(&pd, &cq).create_send_only()?;
/// let agreed = ConnectOptions::new().psn(0).ack_timeout_code(14).peer_access(Access::REMOTE_WRITE);
/// let itself = qp.endpoint_with(&agreed)?;
/// let qp = qp.connect_with(&itself, &agreed)?;
/// assert_eq!(qp.endpoint().psn, 0);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct ConnectOptions {
    pub(super) psn: Option<u32>,
    pub(super) mtu: Option<Mtu>,
    pub(super) gid_index: Option<u8>,
    pub(super) service_level: Option<u8>,
    pub(super) traffic_class: Option<u8>,
    pub(super) pkey: Option<u16>,
    hop_limit: Option<u8>,
    flow_label: Option<u32>,
    ack_timeout: Option<Wait>,
    retries: Option<u8>,
    rnr_delay: Option<Wait>,
    rnr_retries: Option<u8>,
    pub(super) reads_issued: Option<u8>,
    reads_served: Option<u8>,
    peer_access: Option<Access>,
}

/// A time, or InfiniBand's code for one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Wait {
    Time(Duration),
    Code(u8),
}

impl Wait {
    fn time(self, name: &str, decode: fn(u8) -> Option<Duration>) -> Result<Duration> {
        match self {
            Self::Time(time) => Ok(time),
            Self::Code(code) => {
                decode(code).ok_or_else(|| Error::over_limit(name, code.into(), 31, None))
            }
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(self, $name: $type) -> Self {
            Self { $name: Some($name), ..self }
        }
    )*};
}

impl ConnectOptions {
    /// Settings that change nothing.
    pub const fn new() -> Self {
        Self {
            psn: None,
            mtu: None,
            gid_index: None,
            service_level: None,
            traffic_class: None,
            pkey: None,
            hop_limit: None,
            flow_label: None,
            ack_timeout: None,
            retries: None,
            rnr_delay: None,
            rnr_retries: None,
            reads_issued: None,
            reads_served: None,
            peer_access: None,
        }
    }

    setters! {
        /// The 24-bit sequence number of our first packet. The peer's is
        /// [`Endpoint::psn`](crate::Endpoint::psn).
        psn: u32,
        /// The largest packet. The connection takes the least of this, the port's and the peer's.
        mtu: Mtu,
        /// As [`QpBuilder::gid_index`](crate::QpBuilder::gid_index).
        gid_index: u8,
        /// As [`QpBuilder::service_level`](crate::QpBuilder::service_level).
        service_level: u8,
        /// As [`QpBuilder::traffic_class`](crate::QpBuilder::traffic_class).
        traffic_class: u8,
        /// As [`QpBuilder::pkey`](crate::QpBuilder::pkey).
        pkey: u16,
        /// The hop limit.
        hop_limit: u8,
        /// The 20-bit flow label.
        flow_label: u32,
        /// How often to send again after a timeout, 0 to 7.
        retries: u8,
        /// How often to send again when the peer has no receive, 0 to 6, or 7 for ever.
        rnr_retries: u8,
        /// How many of our reads and atomics may be in progress, whatever the peer's
        /// [`Endpoint::read_depth`](crate::Endpoint::read_depth) says: verbs' `max_rd_atomic`. It is
        /// rounded down to a power of two that the device allows.
        ///
        /// The device has no setting below 1. So with 0, as in verbs, a read that is posted all the
        /// same goes out, and it is the peer that refuses it.
        reads_issued: u8,
        /// How many of the peer's reads and atomics may be in progress: verbs'
        /// `max_dest_rd_atomic`. It is rounded up to a power of two. With 0, all are refused.
        reads_served: u8,
        /// What the peer may do through this connection, to regions that allow it too: verbs'
        /// `qp_access_flags`. Only the remote rights count, and the default is all of them. Sends
        /// need no right.
        peer_access: Access,
    }

    /// Sets both [`reads_issued`](Self::reads_issued) and [`reads_served`](Self::reads_served),
    /// for ends that take their depths to be equal.
    pub fn read_depth(self, depth: u8) -> Self {
        self.reads_issued(depth).reads_served(depth)
    }

    /// As [`QpBuilder::ack_timeout`](crate::QpBuilder::ack_timeout).
    pub fn ack_timeout(self, time: Duration) -> Self {
        Self { ack_timeout: Some(Wait::Time(time)), ..self }
    }

    /// The same as verbs' `timeout`: 4.096 µs × 2^`code` for 1 to 31, or 0 for ever.
    pub fn ack_timeout_code(self, code: u8) -> Self {
        Self { ack_timeout: Some(Wait::Code(code)), ..self }
    }

    /// As [`QpBuilder::rnr_delay`](crate::QpBuilder::rnr_delay).
    pub fn rnr_delay(self, time: Duration) -> Self {
        Self { rnr_delay: Some(Wait::Time(time)), ..self }
    }

    /// The same as verbs' `min_rnr_timer`, 0 to 31.
    pub fn rnr_delay_code(self, code: u8) -> Self {
        Self { rnr_delay: Some(Wait::Code(code)), ..self }
    }

    /// The builder's options with these laid over them. They have yet to be checked.
    pub(super) fn over(&self, built: &Options) -> Result<Options> {
        let time = |wait: Option<Wait>, name, decode, otherwise| {
            wait.map_or(Ok(otherwise), |wait| wait.time(name, decode))
        };
        Ok(Options {
            psn: self.psn.or(built.psn),
            mtu: self.mtu.or(built.mtu),
            gid_index: self.gid_index.or(built.gid_index),
            service_level: self.service_level.or(built.service_level),
            traffic_class: self.traffic_class.or(built.traffic_class),
            pkey: self.pkey.or(built.pkey),
            hop_limit: self.hop_limit.unwrap_or(built.hop_limit),
            flow_label: self.flow_label.or(built.flow_label),
            ack_timeout: time(
                self.ack_timeout,
                "ack_timeout_code",
                ack_timeout_of,
                built.ack_timeout,
            )?,
            retries: self.retries.unwrap_or(built.retries),
            rnr_delay: time(self.rnr_delay, "rnr_delay_code", rnr_delay_of, built.rnr_delay)?,
            rnr_retries: match self.rnr_retries {
                None => built.rnr_retries,
                Some(ENDLESS) => None,
                Some(count @ ..ENDLESS) => Some(count),
                Some(count) => {
                    return Err(Error::over_limit(
                        "rnr_retries",
                        count.into(),
                        ENDLESS.into(),
                        None,
                    ));
                }
            },
            read_depth: self.reads_served.map(|depth| depth.max(1)).or(built.read_depth),
            ..*built
        })
    }

    /// The remote rights that the peer gets. Linux too takes a depth of 0 to deny reads and atomics.
    pub(super) fn granted(&self) -> Access {
        let most = if self.reads_served == Some(0) { Access::REMOTE_WRITE } else { Access::REMOTE };
        self.peer_access.unwrap_or(Access::REMOTE) & most
    }
}

/// The empty request with which [`Qp::keep_alive_by`](crate::Qp::keep_alive_by) asks after a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeepAlive {
    /// A write, for a peer whose queue pair allows remote writes.
    Write,
    /// A read, for a peer whose queue pair allows remote reads.
    Read,
    /// A send, which needs no right. It uses up one of the peer's receives, so the peer's program
    /// must know to ignore a message of no bytes.
    Send,
}
