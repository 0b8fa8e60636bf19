//! Failover by replay, through the public API, on a stepped model.

mod cases;
mod hosts;
mod run;
mod sweeps;
mod workload;

use mlx5_testkit::rig;
