//! XRC domains, and the firmware object of a shared receive queue that is in one.

use std::sync::Arc;

use mlx5_prm::{AllocXrcdIn, Bytes, CreateXrcSrqIn, Multiple, Pow2, XrcSrqc, u24};

use crate::device::{Dependency, Device, DmaBuffer, FirmwareObject, Holding, Pd, Record, Uses};
use crate::queue::cq::CqHandle;
use crate::values::{Error, Feature, Result, log2};

/// A set of shared receive queues, any of which a peer can reach through any
/// [`XrcReceiver`](crate::XrcReceiver) of the domain. Clones stand for the same domain.
///
/// Each queue brings its protection domain: a request that names the queue may use that domain's
/// regions. [`SrqBuilder::xrc_domain`](crate::SrqBuilder::xrc_domain) puts a queue in the set.
#[derive(Debug, Clone)]
pub struct XrcDomain(Arc<(FirmwareObject, u24)>);

impl XrcDomain {
    /// Allocates an empty domain.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device has no XRC, or the device's refusal.
    pub fn new(device: &Device) -> Result<Self> {
        device.caps().require(Feature::Xrc)?;
        let (object, output) = Uses::new(device).create(&AllocXrcdIn::new(), &[])?;
        Ok(Self(Arc::new((object, output.xrcd()))))
    }

    pub(crate) fn check_on(&self, device: &Device) -> Result<()> {
        match self.0.0.device() == device {
            true => Ok(()),
            false => Err(Error::invalid("the XRC domain belongs to another device")),
        }
    }
}

impl Dependency for XrcDomain {
    type Name = u24;

    fn name(&self, _: &Holding) -> u24 {
        self.0.1
    }
}

/// What an XRC SRQ is created in.
pub(super) struct Parents<'a> {
    pub(super) domain: &'a XrcDomain,
    pub(super) pd: &'a Pd,
    pub(super) cq: &'a CqHandle,
    /// Its CQEs carry this, and not the index of the queue pair that took the message.
    pub(super) user_index: u24,
}

/// The firmware object for `wqes` entries that fill `buffer`.
pub(super) fn create_xrc_srq(
    mut uses: Uses<'_>,
    parents: &Parents<'_>,
    wqes: u32,
    buffer: &DmaBuffer,
    record: &Record,
) -> Result<(FirmwareObject, u24)> {
    let (record_umem, record_offset) = uses.name(record);
    let stride = Pow2::new(Bytes::new(buffer.len() as u64 / u64::from(wqes)));
    let context = XrcSrqc::new()
        .with_xrcd(uses.name(parents.domain))
        .with_pd(uses.name(parents.pd))
        .with_cqn(uses.name(parents.cq))
        .with_user_index(parents.user_index)
        .with_log_xrc_srq_size(log2(wqes))
        .with_rq_stride(
            stride.ok_or_else(|| Error::invalid("a receive has too many slices for XRC"))?,
        )
        .with_dbr_umem_id(record_umem)
        .with_db_record_addr(
            Multiple::new(Bytes::new(record_offset)).expect("a record is aligned"),
        );
    let command = CreateXrcSrqIn::new()
        .with_xrc_srq_context_entry(context)
        .with_xrc_srq_umem_id(uses.name(buffer));
    let (object, output) = uses.create(&command, &[])?;
    Ok((object, output.xrc_srqn()))
}
