//! Creating a completion queue.

use std::sync::Arc;

use mlx5_prm::{Cqc, CqeCompressionLayout, CqeSize, CreateCqIn};

use super::{Cq, CqHandle, Shared};
use crate::device::{Device, DmaBuffer, Exchangeable, Record, Register, Uses};
use crate::ring::{CqRing, CqView};
use crate::tracking::Poller;
use crate::values::{Capabilities, Error, Feature, Result, Subject, at_most, log2};

/// The size of a completion queue's entries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum EntrySize {
    /// Holds up to 32 bytes of data.
    #[default]
    Bytes64 = 64,
    /// Holds up to 64 bytes of data, and suits CPUs with cache lines of 128 bytes.
    Bytes128 = 128,
}

impl EntrySize {
    pub(super) fn field(self, padded: bool) -> CqeSize {
        match self {
            Self::Bytes64 => CqeSize::BYTES_64,
            Self::Bytes128 if padded => CqeSize::BYTES_128_PADDED,
            Self::Bytes128 => CqeSize::BYTES_128,
        }
    }
}

/// The options of a [`Cq`].
///
/// ```
/// use mlx5::{CqBuilder, Device, EntrySize};
///
/// let device = Device::open("sim:cx8")?;
/// let cq = CqBuilder::new(&device, 1000).entry_size(EntrySize::Bytes128).compressed(true).create()?;
/// assert!(cq.capacity() >= 1000);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct CqBuilder {
    device: Device,
    capacity: u32,
    entry_size: EntrySize,
    padded: bool,
    compressed: bool,
    timestamps: bool,
    context: u64,
    overcommit: bool,
    vector: u32,
}

impl CqBuilder {
    /// For at least `capacity` completions: the sum of the depths of the queues that will use it.
    pub fn new(device: &Device, capacity: u32) -> Self {
        Self {
            device: device.clone(),
            capacity,
            entry_size: EntrySize::default(),
            padded: false,
            compressed: false,
            timestamps: false,
            context: 0,
            overcommit: false,
            vector: 0,
        }
    }

    /// The size of an entry. The default is 64 bytes.
    pub fn entry_size(self, entry_size: EntrySize) -> Self {
        Self { entry_size, ..self }
    }

    /// Has the device write all of each [128-byte](EntrySize::Bytes128) entry, and not only the half
    /// that it uses. A CPU with cache lines of that size then need not merge them. Off by default.
    pub fn padded(self, padded: bool) -> Self {
        Self { padded, ..self }
    }

    /// Allows [`Cq::poll_timed`], and has the CQ's queues use the [device's clock](Device::clock).
    /// A compressed CQ cannot have timestamps. Off by default.
    pub fn timestamps(self, timestamps: bool) -> Self {
        Self { timestamps, ..self }
    }

    /// Lets the device pack up to seven completions into one entry. That saves PCI bandwidth and
    /// costs CPU time; polling gives the same completions. Off by default.
    pub fn compressed(self, compressed: bool) -> Self {
        Self { compressed, ..self }
    }

    /// A value of the caller's that comes back with the queue's events, in a
    /// [`Notice`](crate::Notice). The default is 0.
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Admits any number of queues, whatever their depths add up to, as verbs does. Off by default.
    ///
    /// It is then for the caller to keep the unpolled completions within the capacity. If they pass
    /// it, the CQ may overrun: it stops for good, its queues fail, and [`Cq::wait`] and [`Cq::health`]
    /// give [`Error::CqOverrun`]. That loses completions, but touches no other memory.
    pub fn overcommit(self, overcommit: bool) -> Self {
        Self { overcommit, ..self }
    }

    /// Which of the device's [interrupts](Device::completion_vectors) announces its completions to
    /// a sleeper. The default is 0. Polling does not use it.
    pub fn vector(self, vector: u32) -> Self {
        Self { vector, ..self }
    }

    /// Creates the queue.
    ///
    /// # Errors
    ///
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if the capacity or the vector is above
    /// the device's limit, [`Error::Unsupported`] if the device lacks [`Feature::CompletionQueues`]
    /// or the compression that was asked for, or a [device error](crate::Error#device-errors).
    pub fn create(&self) -> Result<Cq> {
        let Self { ref device, capacity, entry_size, padded, compressed, .. } = *self;
        self.check()?;
        let entries = ring_entries(device.caps(), capacity)?;
        let entry_bytes = entry_size as usize;
        let buffer = DmaBuffer::new(device, entries as usize * entry_bytes, true)?;
        let (record, register) = (Record::new(device)?, Register::shared(device)?);
        let mut uses = Uses::new(device);
        let ring = Exchangeable::new(buffer.clone());
        let (umem, (record_umem, record_offset)) = (uses.name(&ring), uses.name(&record));
        let view = CqView::new(buffer, record.clone(), entry_bytes, compressed);

        let mut context = Cqc::new()
            .with_log_cq_size(log2(entries))
            .with_cqe_sz(entry_size.field(padded))
            .with_c_eqn_or_apu_element(device.completion_eqn(self.vector)?)
            .with_uar_page(uses.name(&register))
            .with_dbr_umem_id(record_umem)
            .with_dbr_addr(record_offset);
        if compressed {
            context.set_cqe_comp_en(true);
            context.set_cqe_compression_layout(CqeCompressionLayout::ENHANCED);
        }
        let command = CreateCqIn::new().with_cq_context(context).with_cq_umem_id(umem);
        let (object, output) = uses.create(&command, &[])?;

        let number = output.cqn().value();
        device.set_context(Subject::Cq(number), self.context);
        let poller = Poller::new(view, number, register);
        let roster = poller.roster();
        if self.overcommit {
            roster.overcommit();
        }
        let clock_khz = self.timestamps.then(|| device.caps().general().device_frequency_khz());
        let shared = Shared {
            object,
            number,
            entry_size,
            padded,
            compressed,
            clock_khz,
            roster,
            ring,
            record,
        };
        Ok(Cq { poller, handle: CqHandle(Arc::new(shared)), alarm: None })
    }

    fn check(&self) -> Result<()> {
        let caps = self.device.caps();
        caps.require(Feature::CompletionQueues)?;
        if self.compressed {
            caps.require(match self.entry_size {
                EntrySize::Bytes64 => Feature::Compression,
                EntrySize::Bytes128 => Feature::Compression128,
            })?;
        }
        if self.padded {
            if self.entry_size != EntrySize::Bytes128 {
                return Err(Error::invalid("only entries of 128 bytes can be padded"));
            }
            caps.require(Feature::PaddedEntries)?;
        }
        if self.timestamps {
            if self.compressed {
                return Err(Error::invalid("a compressed CQ has no room for timestamps"));
            }
            caps.require(Feature::Timestamps)?;
        }
        match self.device.completion_vectors() {
            count if self.vector < count => Ok(()),
            count => Err(Error::over_limit("vector", self.vector.into(), (count - 1).into(), None)),
        }
    }
}

/// How many entries a ring needs for `capacity` completions.
pub(super) fn ring_entries(caps: &Capabilities, capacity: u32) -> Result<u32> {
    // The 24-bit consumer index must tell one lap from the next.
    let entries = caps.general().log_max_cq_sz().count().min(1 << 23);
    let most = entries.saturating_sub((CqRing::SPARE + 1).into());
    at_most("the CQ's capacity", capacity.into(), most, "log_max_cq_sz")?;
    Ok((capacity + CqRing::SPARE + 1).next_power_of_two())
}
