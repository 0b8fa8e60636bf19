//! A safe userspace driver for NVIDIA ConnectX RDMA cards. It has not yet run on a physical card.
//!
//! | Start with | For |
//! |---|---|
//! | [`Device`], [`Pd`] | A card, through the kernel or VFIO, or the software ConnectX (feature `sim`) |
//! | [`Region`], [`IndirectRegion`], [`Window`] | Memory that the device may reach |
//! | [`QpBuilder`], [`Qp`], [`Request`] | RC, UD and DC queues, and what is posted to them |
//! | [`RecvQueue`], [`Srq`], [`Inbox`] | Receiving |
//! | [`Cq`] | Completions |
//! | [`replay`] | Failover |
//! | [`raw`], [`prm`] | The `unsafe` rings beneath, and the hardware's layouts |
//!
//! ```
//! use mlx5::{Access, Cq, Device, Pd, QpBuilder, Region, Request};
//!
//! let device = Device::open("sim")?; // or "mlx5_0"
//! let (pd, mut cq) = (Pd::new(&device)?, Cq::new(&device, 256)?);
//! let builder = QpBuilder::rc(&pd, &cq);
//! let (a, b) = (builder.create_send_only()?, builder.create_send_only()?);
//! let (to_a, to_b) = (a.endpoint(), b.endpoint());
//! let (mut a, _b) = (a.connect(&to_b)?, b.connect(&to_a)?);
//!
//! let source = Region::new(&pd, 4096, Access::empty())?;
//! let target = Region::new(&pd, 4096, Access::REMOTE_WRITE)?;
//! source.write(0, b"hello")?;
//! a.post(Request::write(source.slice(0, 5)?, target.remote()).signalled())?;
//! while cq.poll().next().transpose()?.is_none() {}
//! assert_eq!(target.to_vec(0, 5)?, b"hello");
//! # Ok::<(), mlx5::Error>(())
//! ```

mod backend;
mod cq;
mod device;
mod dma;
mod error;
mod limits;
mod memory;
mod pd;
mod pool;
mod qp;
pub mod raw;
mod recv;
pub mod replay;
mod request;
mod wire;

pub use cq::{
    Completion, CompletionError, CompletionKind, Cq, CqBuilder, CqHandle, EntrySize, Poll, Sender,
    Wake,
};
pub use device::{
    Capabilities, CapabilitySet, Device, DeviceInfo, Event, Events, Gid, GidEntry, GidType,
    LinkLayer, Mtu, OpenOptions, Port, PortState,
};
pub use error::{Error, Fault, Result};
pub use memory::{
    Access, ExternalRegion, HugePage, IndirectRegion, LocalSlice, OutOfBounds, Region, RemoteSlice,
    Window,
};
pub use mlx5_prm as prm;
pub use mlx5_prm::{Bytes, Strides};
#[cfg(feature = "sim")]
pub use mlx5_sim as sim;
pub use pd::Pd;
pub use qp::{
    Dc, DcTarget, Destination, Endpoint, Grh, Lane, Placement, PlacementPolicy, Preference, Qp,
    QpBuilder, QpLane, QpState, QpStatus, Rc, Refused, SendBatch, Transfer, Transport,
    TransportKind, Ud, Unconnected, put_notify,
};
pub use recv::{
    Inbox, Message, RecvBatch, RecvQueue, Srq, SrqBuilder, SrqHandle, Striding, Topology,
};
pub use request::{
    Buffers, Inline, InlineList, MAX_MESSAGE, Masked, Payload, PostError, Request, op,
};

// Handles can go to other threads, and what stands for a resource cannot be duplicated.
static_assertions::assert_impl_all!(
    (Device, Pd, Region, Cq, Qp, Qp<Ud>, RecvQueue, Srq, Inbox, Message, DcTarget, Completion): Send, Sync
);
static_assertions::assert_not_impl_any!(Message: Clone);
static_assertions::assert_not_impl_any!(Region: Clone, AsRef<[u8]>);
