//! The queues, through the public API, on two functions of a stepped model.

#![allow(unsafe_code)]

mod connection;
mod copies;
mod counters;
mod datagram;
mod device_memory;
mod doorbells;
mod dropped;
mod fences;
mod garbage;
mod lifetimes;
mod lists;
mod messages;
mod multicast;
mod ordering;
mod relaxed_only;
mod rows;
mod shared;
mod soundness;
mod streams;
mod timing;
mod unreliable;
mod xrc;

use mlx5_testkit::rig;
