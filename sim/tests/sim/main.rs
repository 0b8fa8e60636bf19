//! Drives the model through its PCI doors alone, with no driver.

mod firmware;
mod host;
mod scene;
