//! The rigs with which the `mlx5` driver and its software ConnectX are tested.
//!
//! They are for tests, so whatever goes wrong in setting one up is a panic.
//!
//! # With the driver
//!
//! `rig` has two devices, and `loopback` has one that talks to itself. Both need the feature
//! `driver`, which is on by default.
//!
//! ```
//! # #[cfg(feature = "driver")] {
//! use mlx5::{Request, sim::LinkFault};
//! use mlx5_testkit::rig::{ends, link, run_out};
//!
//! let (fabric, mut a, b) = ends();
//! let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
//! a.watch.0.add_link_fault(LinkFault::drop());
//! a.memory.write(0, b"hello").unwrap();
//! qp.post(Request::write(a.slice(0, 5), b.remote(0, 5)).cookie(7).signalled()).unwrap();
//! assert!(a.cookies().is_empty());
//! run_out(&fabric); // The lost packet is sent again.
//! assert_eq!((a.cookies(), b.bytes(0, 5)), (vec![7], b"hello".to_vec()));
//! # }
//! ```
//!
//! # Without a driver
//!
//! A [`host`] runs firmware commands. A [`scene`] adds the objects that queues need. An [`end`]
//! adds one QP, whose rings the test writes by hand. A [`tap`] shows the packets of any fabric.
//!
//! ```
//! use mlx5_prm::{CqeSyndrome, WqeOpcode};
//! use mlx5_testkit::end::{RC, Wqe};
//!
//! let (_fabric, mut a, b) = RC.pair();
//! let wrong = b.remote(0).with_rkey(b.key ^ 1);
//! a.post(Wqe::new(WqeOpcode::RDMA_WRITE).with(wrong).with(a.local(0, 8)));
//! assert_eq!(a.outcomes(), [(0, Some(CqeSyndrome::REMOTE_ACCESS_ERR))]);
//! ```

pub mod end;
pub mod host;
#[cfg(feature = "driver")]
pub mod loopback;
#[cfg(feature = "driver")]
pub mod rig;
pub mod scene;
pub mod tap;
