//! DC targets.

use mlx5_prm::{AtomicMode, CqeGranularity, CreateDctIn, Dctc, QueryDctIn, u20, u24};

use super::flush;
use super::{Options, Setup};
use crate::device::{CounterSet, FirmwareObject, Pd, Uses};
use crate::queue::memory::Region;
use crate::queue::recv::SrqHandle;
use crate::values::{
    Endpoint, FlushWord, GidType, Placement, Result, TransportKind, dscp, priority,
};

/// The receiving end of the dynamically connected transport. Any number of initiators reach it,
/// and the memory of its protection domain, with nothing but its [`Endpoint`].
///
/// ```
/// use mlx5::{Bytes, Cq, Device, Inline, Pd, QpBuilder, Request, SrqBuilder, TransportKind};
///
/// let device = Device::open("sim")?;
/// let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 256)?);
/// let inbox = SrqBuilder::new(&pd, &cq, 64).transport(TransportKind::Dc).create_inbox(Bytes::new(256))?;
/// let builder = QpBuilder::dc(&pd, &cq);
/// let (target, mut initiator) = (builder.create_target(&inbox)?, builder.create_initiator()?);
///
/// let to = initiator.destination(&target.endpoint())?;
/// initiator.post_to(&to, Request::send(Inline(b"hello")))?;
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
pub struct DcTarget {
    pub(crate) object: FirmwareObject,
    endpoint: Endpoint,
    placement: Placement,
    /// Of the endpoint.
    _flush_word: Option<Region>,
}

impl DcTarget {
    pub(super) fn new(
        pd: &Pd,
        options: &Options,
        counters: Option<&CounterSet>,
        srq: &SrqHandle,
    ) -> Result<Self> {
        let mut setup = Setup::new(pd, options, TransportKind::Dc)?;
        let Setup { local, placement, endpoint, .. } = setup;
        // On a bond, Linux spreads targets by naming the bond's own ports here.
        let port = pd.device().next_port(setup.bond_ports).map_or(local.port, |port| port.value());
        let word = flush::word(pd, &endpoint)?;
        let user_index =
            srq.claim(pd.device(), TransportKind::Dc, placement)?.attach(options.context)?;
        let atomic_mode = options.atomic_mode(pd.device().caps());
        let mut uses = Uses::new(pd.device());
        setup.count_in(&mut uses, counters)?;
        let mut context = Dctc::new()
            .with_user_index(uses.name(&user_index))
            .with_pd(uses.name(pd))
            .with_cqn(uses.name(srq.cq()))
            .with_srqn_xrqn(uses.name(srq))
            .with_cs_res(srq.scatter(TransportKind::Dc))
            .with_dc_access_key(endpoint.key)
            .with_rre(true)
            .with_rwe(true)
            .with_rae(atomic_mode != AtomicMode::NONE)
            .with_atomic_mode(atomic_mode)
            .with_dp_ordering(placement.dp_ordering())
            .with_dp_ordering_force(placement.forced)
            .with_min_rnr_nak(options.rnr_delay_code())
            .with_port(port)
            .with_pkey_index(setup.pkey_index)
            .with_counter_set_id(setup.counter_set)
            .with_mtu(endpoint.mtu.field())
            .with_my_addr_index(local.gid_index)
            .with_hop_limit(options.hop_limit)
            .with_flow_label(u20::new(options.flow_label.unwrap_or(0)))
            .with_tclass(setup.traffic_class)
            .with_dscp(dscp(local.gid_type, setup.traffic_class));
        if local.gid_type != GidType::InfiniBand {
            // Of its acknowledgements and read responses.
            context.set_eth_prio(priority(setup.service_level));
        }
        if let Some(limit) = srq.message_limit() {
            context.set_receive_send_cqe_granularity(CqeGranularity::PER_MESSAGE);
            context.set_max_receive_send_message_size(limit);
        }
        let command = CreateDctIn::new().with_dct_context_entry(context);
        let (object, output) = uses.create(&command, &[])?;
        let flush_word = word.as_ref().and_then(|word| FlushWord::at(word.remote()));
        let endpoint = Endpoint { flush_word, number: output.dctn().value(), ..endpoint };
        Ok(Self { object, endpoint, placement: placement.level, _flush_word: word })
    }

    /// What initiators need to reach it, the access key included.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// The placement that its [policy](crate::QpBuilder::placement) came to.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// Asks the device how many requests it has refused for a wrong access key.
    ///
    /// # Errors
    ///
    /// Only a [device error](crate::Error#device-errors).
    pub fn key_violations(&self) -> Result<u32> {
        let output =
            self.object.query(&QueryDctIn::new().with_dctn(u24::new(self.endpoint.number)))?;
        Ok(output.dct_context_entry().dc_access_key_violation_count())
    }
}
