//! A safe userspace driver for NVIDIA ConnectX RDMA cards.
