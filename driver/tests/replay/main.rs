//! Failover by replay, through the public API, on a stepped model.

mod cases;
mod hosts;
#[allow(dead_code, unsafe_code)]
#[path = "../queues/rig.rs"]
mod rig;
mod run;
mod sweeps;
mod workload;
