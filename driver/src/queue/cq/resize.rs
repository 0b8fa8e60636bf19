//! Giving a completion queue another ring.

use mlx5_prm::{Cqc, ModifyCqIn, ModifyCqOp};

use super::builder::ring_entries;
use super::{Cq, Shared};
use crate::device::DmaBuffer;
use crate::values::{Error, ErrorKind, Feature, Result, log2};

impl Cq {
    /// Makes it hold at least `capacity` completions, which may be fewer than before.
    ///
    /// Its queues go on working meanwhile. The completions that wait in it stay, in their order, and
    /// so do its number, its handles and its descriptor. Its [memory](Cq::memory) changes.
    ///
    /// ```
    /// use mlx5::{Cq, Device, Pd, QpBuilder};
    ///
    /// let device = Device::open("sim")?;
    /// let (pd, mut cq) = (Pd::new(&device)?, Cq::new(&device, 16)?);
    /// let builder = QpBuilder::rc(&pd, &cq).send_depth(1024);
    /// assert!(builder.create_send_only().is_err());
    /// cq.resize(cq.capacity() + 1024)?;
    /// builder.create_send_only()?;
    /// # Ok::<(), mlx5::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] without [`Feature::CqResize`],
    /// [`LimitExceeded`](ErrorKind::LimitExceeded) if `capacity` is above the device's limit,
    /// [`Error::InvalidArgument`] if the new ring would not hold what the queues have reserved or
    /// what is unread, and [`Error::Command`] if firmware refuses. The CQ is then as it was.
    ///
    /// [`Error::CqOverrun`] or [`Error::CqFatal`] if it has stopped, or another
    /// [device error](crate::Error#device-errors). After [`Error::Timeout`] it may complete nothing
    /// more, and cannot be resized again.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        let Shared { object, entry_size, padded, ring, record, .. } = &*self.handle.0;
        let device = object.device();
        device.caps().require(Feature::CqResize)?;
        if !ring.is_settled() {
            return Err(Error::invalid("an earlier resize of this CQ did not finish"));
        }
        let entries = ring_entries(device.caps(), capacity)?;
        if entries == self.memory().entries {
            return Ok(());
        }
        let buffer = DmaBuffer::new(device, entries as usize * *entry_size as usize, true)?;
        let context =
            Cqc::new().with_log_cq_size(log2(entries)).with_cqe_sz(entry_size.field(*padded));
        let command = (ModifyCqIn::new().with_cqn(self.handle.id()))
            .with_operation(ModifyCqOp::RESIZE)
            .with_resize_log_cq_size(true)
            .with_resize_page_offset(true)
            .with_resize_log_page_size(true)
            .with_cq_context(context)
            .with_cq_umem_valid(true);
        let outcome = self.poller.resize((buffer.clone(), record.clone()), || {
            let outcome = object.modify(&command.with_cq_umem_id(ring.offer(&buffer)));
            outcome.map(drop).inspect_err(|error| {
                // After any other error, the device may have either ring.
                if matches!(error.kind(), ErrorKind::CommandRefused | ErrorKind::OutOfResources) {
                    ring.withdraw();
                }
            })
        });
        outcome.map(|()| ring.settle()).map_err(|error| match error {
            Error::Command { .. } => self.health().err().unwrap_or(error),
            _ => error,
        })
    }
}
