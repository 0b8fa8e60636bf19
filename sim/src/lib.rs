//! A strict ConnectX PCI function in software. It has not been compared with a physical card.
//!
//! A driver reaches it as it would a card: through configuration space, BAR0, DMA and interrupts.
//! The crate `mlx5` does so with its `sim` feature, and offers this crate as `mlx5::sim`.
//!
//! | Start with | For |
//! |---|---|
//! | [`Fabric`] | A network of functions, in real time or stepped from a seed |
//! | [`Profile`] | The card that a function imitates |
//! | [`Quirk`] | Ways in which a card might differ from what the model assumes |
//! | [`Function`] | Its PCI doors, and what a test may ask of it |
//! | [`LinkFault`], [`CommandFault`] | Making things go wrong |
//! | [`Violation`], [`Refusal`], [`Record`] | Learning what a driver did wrong |
//! | [`Udp`] | Reaching other processes |
//!
//! ```
//! use mlx5_sim::{Fabric, LinkFault, Profile};
//!
//! let fabric = Fabric::stepped(42);
//! let function = fabric.add(Profile::cx8());
//! function.add_link_fault(LinkFault::drop().one_in(100));
//! // Give it to a driver, as with `mlx5::Device::on_sim(&function)`, and post requests. Then:
//! while fabric.skip_to_timer() {}
//! assert_eq!(function.take_violations(), []);
//! ```

// The layers, from the bottom. Each imports only from those before it.

// Objects by number.
mod table;

// What each kind of QP is and may do.
mod transport;

// Why a command failed.
mod refusal;

// What a function tells its observer.
mod log;

// The card that a function imitates.
mod profile;

// Host memory, as a function reaches it.
mod memory;

// Packets, links, sockets and captures.
mod wire;

// The data path of a function.
mod engine;

// Its control path, which sets up the engine's queues.
mod firmware;

// The network and the clock that move functions.
mod fabric;

// The handle to one function of a fabric.
mod function;

// A function as a virtual machine's device.
#[cfg(feature = "vfio-user")]
mod serve;

pub use fabric::Fabric;
pub use firmware::CommandFault;
pub use function::Function;
pub use log::{Record, Violation};
pub use profile::{LinkLayer, Profile, Quirk, UnknownProfile};
pub use refusal::Refusal;
#[cfg(feature = "vfio-user")]
pub use serve::VfioUserServer;
pub use wire::fault::{LinkFault, Traffic};
pub use wire::udp::Udp;
