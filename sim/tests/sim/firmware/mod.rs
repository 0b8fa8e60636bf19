//! What the firmware takes and what it refuses. Each refused command differs in one respect from
//! one that is taken.

mod boot;
mod device_memory;
mod doors;
mod faults;
mod memory;
mod ownership;
mod port;
mod qp;
mod queues;
mod stock;
mod transports;
mod unsupported;

use std::fmt::Debug;

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::{CapType, CmdHcaCap, CommandStatus};
use mlx5_sim::{Profile, Refusal};

#[track_caller]
fn refused<T: Debug>(result: Result<T, Refusal>, status: CommandStatus, cause: &str) {
    let refusal = result.expect_err(cause);
    assert!(refusal.status() == status && refusal.reason().contains(cause), "{refusal}");
}

#[track_caller]
fn bad<T: Debug>(result: Result<T, Refusal>, cause: &str) {
    refused(result, CommandStatus::BAD_PARAM, cause);
}

fn edited<T>(mut value: T, edit: impl FnOnce(&mut T)) -> T {
    edit(&mut value);
    value
}

/// A ConnectX-8 with other general capabilities.
fn card(edit: impl FnOnce(&mut CmdHcaCap)) -> Profile {
    let general = edited(*Profile::cx8().general(), edit);
    Profile::cx8().with_page(CapType::GENERAL, general.as_bytes(), general.as_bytes())
}
