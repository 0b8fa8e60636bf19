//! A strict ConnectX PCI function in software.
