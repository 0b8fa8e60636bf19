//! Drives the model through its PCI doors alone, with no driver.

mod end;
mod firmware;
mod host;
mod scene;
mod tap;
mod traffic;
