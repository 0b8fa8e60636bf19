//! The queues, through the public API, on two functions of a stepped model.

#![allow(unsafe_code)]

mod connection;
mod datagram;
mod fences;
mod garbage;
mod lifetimes;
mod lists;
mod ordering;
mod rig;
mod shared;
mod soundness;
