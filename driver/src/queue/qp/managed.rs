//! What a connection manager needs of queue pairs.

use std::sync::Arc;

use mlx5_prm::{u3, u4, u20, u24};

use super::options::ENDLESS;
use super::{ConnectOptions, Core, Qp, Unconnected};
use crate::device::Device;
use crate::tracking::Tracking;
use crate::values::cm::{Offer, Terms, Way};
use crate::values::{Error, LocalAddress, Rc, Refused, Result, Transport, log};

/// A connection's hold on its queue pair. It keeps the number from passing to another.
#[derive(Debug)]
pub(crate) struct Tie {
    core: Arc<Core>,
    resets: u32,
}

impl Tie {
    /// Fails the queue pair, unless it has been reset for another connection.
    pub(crate) fn cut(self) {
        if self.core.resets() == self.resets
            && let Err(error @ Error::Command { .. }) = self.core.fail()
        {
            log!(warn, "a QP goes on after its connection has ended: {error}");
        }
    }
}

impl<T: Transport, R: Tracking> Qp<T, R> {
    pub(crate) fn device(&self) -> &Device {
        self.core.device()
    }

    /// The address that it sends from, and its hop limit.
    pub(crate) fn source(&self) -> (LocalAddress, u8) {
        (self.setup.local, self.setup.options.hop_limit)
    }

    /// The way that its options ask for.
    pub(crate) fn way(&self) -> Way {
        let (setup, options) = (&self.setup, &self.setup.options);
        Way {
            mtu: setup.endpoint.mtu,
            pkey: setup.pkey,
            service_level: u4::new(setup.service_level),
            traffic_class: setup.traffic_class,
            flow_label: u20::new(options.flow_label.unwrap_or(0)),
            ack_timeout: options.ack_timeout_code(),
            retries: u3::new(options.retries),
        }
    }

    pub(crate) fn offer(&self) -> Offer {
        let (endpoint, caps) = (self.setup.endpoint, self.device().caps().general());
        let most = T::KIND.properties().reliable.map_or(0, |reliable| (reliable.max_reads)(caps));
        Offer {
            number: u24::new(endpoint.number),
            serves: endpoint.read_depth,
            issues: most.min(endpoint.read_depth.into()) as u8,
            rnr_retries: u3::new(self.setup.options.rnr_retries.unwrap_or(ENDLESS)),
            on_srq: self.core.is_on_srq(),
        }
    }

    pub(crate) fn tie(&self) -> Tie {
        Tie { core: self.core.clone(), resets: self.core.resets() }
    }
}

impl<R: Tracking> Unconnected<R> {
    /// Connects it as a connection manager has agreed.
    pub(crate) fn connect_on(self, terms: &Terms) -> Result<Qp<Rc, R>, Refused<Self>> {
        let Terms { peer, offer, way, .. } = terms;
        let most = self.qp().setup.local.mtu;
        if way.mtu > most {
            let (mtu, most) = (way.mtu.bytes().into(), most.bytes().into());
            return Err(Refused::new(Error::over_limit("the path's MTU", mtu, most, None), self));
        }
        let mut options = ConnectOptions::new()
            .psn(terms.send_psn.value())
            .mtu(way.mtu)
            .pkey(way.pkey)
            .service_level(way.service_level.value())
            .traffic_class(way.traffic_class)
            .ack_timeout_code(way.ack_timeout.value())
            .retries(way.retries.value())
            .rnr_retries(offer.rnr_retries.value())
            .reads_issued(offer.serves.min(self.qp().offer().issues));
        if way.flow_label.value() != 0 {
            options = options.flow_label(way.flow_label.value());
        }
        if let Some(index) = terms.gid_index {
            options = options.gid_index(index);
        }
        self.connect_with(peer, &options)
    }
}
