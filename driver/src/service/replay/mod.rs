//! Failover: finishing a failed connection's requests on another.
//!
//! A queue pair made with [`QpBuilder::replay`](crate::QpBuilder::replay) reports its failure with
//! one error that has no cookie, and keeps every unfinished request. Then:
//!
//! 1. The peer calls [`Qp::receipt`] on its end, and sends the result over by another path.
//! 2. [`Qp::take_outstanding`] reads the requests back from the ring.
//! 3. [`Outstanding::plan`] sorts them by the receipt, and translates their keys.
//! 4. [`Plan::settled`] gives the fate of those that are not to be sent again, and
//!    [`Plan::reissue`] posts the others.
//!
//! ```
//! use mlx5::replay::{KeyMap, Receipt, Replay};
//! use mlx5::{Cq, PostError, Qp, Rc};
//!
//! fn fail_over(
//!     (failed, failed_cq): (&mut Qp<Rc, Replay>, &mut Cq),
//!     (spare, spare_cq): (&mut Qp<Rc, Replay>, &mut Cq),
//!     receipt: Receipt,
//!     keys: &KeyMap<'_>,
//! ) -> mlx5::Result<()> {
//!     while !failed.drain() {
//!         failed_cq.poll().for_each(|completion| println!("{completion:?}"));
//!     }
//!     let mut plan = failed.take_outstanding()?.plan(receipt, keys)?;
//!     for (request, fate) in plan.settled() {
//!         println!("request {}: {fate:?}", request.cookie());
//!     }
//!     loop {
//!         match plan.reissue(spare) {
//!             Err(PostError::Full) => spare_cq.poll().for_each(|done| println!("{done:?}")),
//!             outcome => return Ok(outcome?),
//!         }
//!     }
//! }
//! ```

mod fate;
mod keys;
mod outstanding;
mod plan;
mod reissue;

pub use crate::tracking::{NoReplay, Replay, Tracking};
pub use fate::Fate;
pub use keys::KeyMap;
pub use outstanding::{Outstanding, Unfinished};
pub use plan::Plan;

use crate::queue::qp::Qp;
use crate::values::{Rc, Result};

/// How much of a failed connection's traffic has arrived: the sequence number of the first packet
/// that has not. It has 24 bits.
///
/// ```
/// use mlx5::Qp;
///
/// fn for_the_peer(qp: &Qp) -> mlx5::Result<[u8; 4]> {
///     Ok(qp.receipt()?.0.to_be_bytes())
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Receipt(pub u32);

#[cfg(feature = "serde")]
impl serde::Serialize for Receipt {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Receipt {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        u32::deserialize(deserializer).map(Self)
    }
}

impl<R: Tracking> Qp<Rc, R> {
    /// Moves it to the error state, so that nothing more arrives, and says what has.
    ///
    /// The receives that completed before are in the CQ by then. Poll them before those of the
    /// other connection, to see the peer's messages in order.
    ///
    /// # Errors
    ///
    /// Only a [device error](crate::Error#device-errors).
    pub fn receipt(&self) -> Result<Receipt> {
        self.fail()?;
        Ok(Receipt(self.query()?.next_receive_psn))
    }
}
