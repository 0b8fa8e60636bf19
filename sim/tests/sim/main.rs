//! Drives the model through its PCI doors alone, with no driver.

mod firmware;
mod traffic;

use mlx5_testkit::{end, host, scene, tap};
