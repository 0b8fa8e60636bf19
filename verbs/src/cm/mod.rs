//! librdmacm, on the driver's connection manager. It uses the verbs as a C program would.
//!
//! One lock covers all ids and channels of a process. A thread, the [`pump`], turns what the
//! managers report into events. As in rdma-core, an id's QP changes state in the program's own
//! calls, among them the one that takes an event.

// From the bottom: each module imports only from those before it.
pub(crate) mod abi;

mod address;

mod directory;

mod nic;

mod channel;

mod id;

mod state;

mod pump;

mod calls;

#[cfg(test)]
pub(crate) mod declared;
