//! A safe userspace driver for NVIDIA ConnectX RDMA cards. It has not yet run on a physical card.
//!
//! If RDMA is new to you, start with the repository's `docs/tutorial.md`. In short, a program posts
//! requests to a queue pair, the card moves bytes between registered regions, and the program polls a
//! completion queue for the results.
//!
//! | Start with | For |
//! |---|---|
//! | [`Device`], [`Pd`] | A card, through the kernel or VFIO, or the software ConnectX (feature `sim`) |
//! | [`Region`], [`IndirectRegion`], [`Window`], [`DeviceMemory`] | Memory that the device may reach |
//! | [`QpBuilder`], [`Qp`], [`Request`] | RC, UC, UD, XRC and DC queues, and what is posted to them |
//! | [`RecvQueue`], [`Srq`], [`Inbox`] | Receiving |
//! | [`Cq`] | Completions |
//! | [`BufferPool`], [`Buffer`] | Bytes that are written in place, and lent to a request |
//! | `AsyncCq`, `AsyncQp` | Requests as futures (feature `tokio`) |
//! | [`Timestamp`], [`CounterSet`] | Measuring |
//! | [`cm`] | Connecting by socket address |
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

// The layers, from the bottom. Each imports only from those above it in this list; see
// `docs/architecture.md`.
mod values;

mod backend;

mod device;

mod ring;

mod tracking;

mod queue;

mod service;

pub mod raw;

pub use backend::DeviceInfo;
pub use device::{CounterSet, Device, DeviceMemory, Events, OpenOptions, Pd};
pub use mlx5_prm as prm;
pub use mlx5_prm::{Bytes, Strides};
#[cfg(feature = "sim")]
pub use mlx5_sim as sim;
pub use queue::cq::{Cq, CqBuilder, CqHandle, EntrySize, Poll, Wake};
pub use queue::memory::{
    BufferPool, Copier, DeviceRegion, ExternalRegion, HugePage, IndirectRegion, Region,
    RegionBuilder, Window, Word, WordValue,
};
pub use queue::qp::{
    ConnectOptions, DcTarget, Destination, KeepAlive, NotLent, Qp, QpBuilder, QpState, QpStatus,
    SendBatch, ThreadQp, Transfer, Unconnected, Unpaired, XrcReceiver, XrcSrqNumber,
};
pub use queue::recv::{Inbox, RecvBatch, RecvQueue, Srq, SrqBuilder, SrqHandle, XrcDomain};
pub use ring::{Buffers, Inline, InlineList, Masked, Payload, Request, Rows, op};
#[cfg(feature = "tokio")]
pub use service::{AsyncCq, AsyncQp, Completions};
pub use service::{Lane, QpLane, cm, put_notify, replay};
pub use tracking::{Buffer, Completion, CompletionKind, Message, Sender};
pub use values::{
    Access, Capabilities, CapabilitySet, CompletionError, Counters, Dc, Denial, Detail, Endpoint,
    Error, ErrorKind, Event, Fault, Feature, Gid, GidEntry, GidType, Grh, LinkLayer, LocalSlice,
    MAX_MESSAGE, Mtu, Notice, OutOfBounds, Placement, PlacementPolicy, Port, PortCounters,
    PortState, PostError, Preference, Rc, Refused, RemoteSlice, Result, Striding, Timestamp,
    Topology, Transport, TransportKind, Uc, Ud, Work, Xrc,
};

// Handles can go to other threads, and what stands for a resource cannot be duplicated.
static_assertions::assert_impl_all!(
    (Device, Pd, Region, Cq, Qp, Qp<Ud>, RecvQueue, Srq, Inbox, Message, DcTarget, Completion): Send, Sync
);
static_assertions::assert_not_impl_any!(ThreadQp: Send, Sync);
static_assertions::assert_not_impl_any!(Message: Clone);
static_assertions::assert_impl_all!((Buffer, BufferPool): Send, Sync);
static_assertions::assert_not_impl_any!(Buffer: Clone, Payload, AsRef<LocalSlice>);
static_assertions::assert_not_impl_any!(Region: Clone, AsRef<[u8]>);
