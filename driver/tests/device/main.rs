//! Devices, their events and memory, and their failures: the `pci` back end on the model.

#![allow(unsafe_code)]

mod addresses;
mod costs;
mod events;
mod faults;
mod key_requests;
mod keys;
mod memory;
mod memory_faults;
mod open;
mod raw;
mod words;

use std::time::Duration;

use mlx5_testkit::loopback::Loop;
use mlx5_testkit::rig::assert_refused;

/// Longer than anything that is going to happen takes.
const LONG: Option<Duration> = Some(Duration::from_secs(60));
const NOW: Option<Duration> = Some(Duration::ZERO);
