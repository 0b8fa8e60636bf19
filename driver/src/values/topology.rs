//! How a shared receive queue hands its buffers to the device, and when each way can be used.

use std::fmt;

use mlx5_prm::{Bytes, Pow2, Strides, Wq, WqType};

use super::detail::lacks;
use crate::values::{Capabilities, Error, Feature, Placement, Result, TransportKind, at_most};

/// The longest message whose length a striding CQE can give.
pub(crate) const MAX_STRIDING_MESSAGE: u32 = 1 << 16;

/// How a shared receive queue hands its buffers to the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Topology {
    /// A linked list, so that a stalled message holds up no other buffer. It suits everything.
    List,
    /// A ring, which the device reads ahead more easily. A stalled message keeps the buffers
    /// behind it from being posted again.
    Cyclic,
    /// A list whose links never change, which behaves as a ring does.
    EmulatedCyclic,
    /// Messages share a buffer, each taking only the strides that it needs, with one completion
    /// each. It needs ConnectX-8, and rests on an unmerged upstream change.
    MessageBased(Striding),
    /// As `MessageBased`, but with a completion for each packet; see
    /// [`Message::is_last`](crate::Message::is_last).
    PerPacket(Striding),
}

/// How the buffers of a striding queue are cut up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Striding {
    pub(crate) stride: Bytes<u32>,
    pub(crate) per_buffer: Strides<u32>,
}

impl Striding {
    /// Buffers of `per_buffer` strides (8 to 65,536) of `stride` bytes (64 to 8,192). Both are
    /// powers of two.
    pub const fn new(stride: Bytes<u32>, per_buffer: Strides<u32>) -> Self {
        Self { stride, per_buffer }
    }

    /// The size of one buffer.
    pub(crate) fn buffer_bytes(self) -> u32 {
        self.stride.get() * self.per_buffer.get()
    }

    fn check(self, caps: &Capabilities) -> Result<()> {
        let general = caps.general();
        let (stride, count) = (self.stride.get(), self.per_buffer.get());
        let least = general.log_min_stride_sz_rq().count().max(64);
        let most = general.log_max_stride_sz_rq().count().min(8192);
        if !stride.is_power_of_two() || !(least..=most).contains(&stride.into()) {
            return Err(Error::invalid(format!(
                "a stride is a power of two from {least} to {most} bytes (capabilities \
                 `log_min_stride_sz_rq` and `log_max_stride_sz_rq`), and not {stride}"
            )));
        }
        if !count.is_power_of_two() || !(8..=65536).contains(&count) {
            let why =
                format!("a buffer has a power of two from 8 to 65536 strides, and not {count}");
            return Err(Error::invalid(why));
        }
        if count >= 512 { Ok(()) } else { caps.require(Feature::FewStrides) }
    }
}

impl Topology {
    pub(crate) fn striding(self) -> Option<Striding> {
        match self {
            Self::MessageBased(striding) | Self::PerPacket(striding) => Some(striding),
            Self::List | Self::Cyclic | Self::EmulatedCyclic => None,
        }
    }

    /// Whether finished WQEs are linked in again, and not reused in ring order.
    pub(crate) fn relinks(self) -> bool {
        !matches!(self, Self::Cyclic | Self::EmulatedCyclic)
    }

    /// Says why a queue, whose CQ is `compressed` or not, cannot have this topology for such a user.
    pub(crate) fn check(
        self,
        caps: &Capabilities,
        compressed: bool,
        transport: TransportKind,
        placement: Placement,
    ) -> Result<(), String> {
        if !self.relinks() && placement == Placement::All {
            return Err("direct placement uses buffers out of order".into());
        }
        let feature = match (self, transport.properties().reliable.and_then(|it| it.message_based))
        {
            (Self::List | Self::Cyclic | Self::EmulatedCyclic, _) => return Ok(()),
            (Self::MessageBased(_) | Self::PerPacket(_), None) => {
                return Err("striding is for RC and DC".into());
            }
            (Self::MessageBased(_), Some(message_based)) => message_based,
            (Self::PerPacket(_), Some(_)) => Feature::Striding,
        };
        if compressed {
            return Err("a compressed CQE has no stride index".into());
        }
        caps.denial(feature).map_or(Ok(()), |denial| Err(lacks(denial.capability)))
    }

    /// Checks the sizes for messages of up to `message` bytes. For a message-based queue, returns
    /// that limit as the device takes it.
    pub(crate) fn check_sizes(
        self,
        caps: &Capabilities,
        message: Bytes<u32>,
    ) -> Result<Option<Strides<u16>>> {
        let Some(striding) = self.striding() else { return Ok(None) };
        striding.check(caps)?;
        if matches!(self, Self::PerPacket(_)) {
            return Ok(None);
        }
        let stride = u64::from(striding.stride.get());
        let strides = u64::from(message.get()).div_ceil(stride).max(1);
        let (bytes, caps) = (strides * stride, caps.adv_rdma());
        at_most(
            "the longest message, in strides,",
            strides,
            caps.max_receive_send_message_size_stride().get().into(),
            "max_receive_send_message_size_stride",
        )?;
        at_most(
            "the longest message, in bytes and rounded up to whole strides,",
            bytes,
            caps.max_receive_send_message_size_byte().get().into(),
            "max_receive_send_message_size_byte",
        )?;
        for (most, what) in [
            (striding.buffer_bytes(), "a buffer holds"),
            (MAX_STRIDING_MESSAGE, "a completion can report"),
        ] {
            if bytes > most.into() {
                return Err(Error::too_long("the longest message", bytes, what, most.into()));
            }
        }
        Ok(Some(Strides::new(strides as u16)))
    }

    /// Sets the fields that follow from a topology whose sizes have been checked.
    pub(crate) fn describe(self, queue: Wq) -> Wq {
        let Some(Striding { stride, per_buffer }) = self.striding() else {
            let cyclic = self == Self::Cyclic;
            return queue.with_wq_type(if cyclic { WqType::CYCLIC } else { WqType::LINKED_LIST });
        };
        let count = Pow2::new(Strides::new(per_buffer.get().into()));
        let size = Pow2::new(Bytes::new(stride.get().into()));
        queue
            .with_wq_type(WqType::LINKED_LIST_STRIDING)
            .with_strides_per_wqe(count.expect("it has been checked"))
            .with_stride_size(size.expect("it has been checked"))
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::List => "list",
            Self::Cyclic => "cyclic",
            Self::EmulatedCyclic => "emulated cyclic",
            Self::MessageBased(_) => "message-based",
            Self::PerPacket(_) => "per-packet striding",
        })
    }
}
