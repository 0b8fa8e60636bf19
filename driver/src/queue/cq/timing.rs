//! When completions happened, and when a sleeper hears of them.

use std::time::Duration;

use mlx5_prm::{Cqc, ModifyCqIn, ModifyCqOp, u12};

use super::Cq;
use crate::tracking::Completion;
use crate::values::{CompletionError, Error, Feature, Result, Timestamp};

impl Cq {
    /// As [`Cq::poll`], and gives with each completion the time at which the device wrote it.
    ///
    /// ```
    /// use mlx5::{Cq, Timestamp};
    ///
    /// fn report(cq: &mut Cq, posted: Timestamp) -> mlx5::Result<()> {
    ///     for outcome in cq.poll_timed()? {
    ///         let (completion, at) = outcome?;
    ///         println!("request {} took {:?}", completion.cookie(), at.since(posted));
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If the CQ was not made with [`timestamps`](crate::CqBuilder::timestamps).
    #[inline]
    pub fn poll_timed(
        &mut self,
    ) -> Result<impl Iterator<Item = Result<(Completion, Timestamp), CompletionError>>> {
        let khz = self.handle.0.clock_khz.ok_or_else(untimed)?;
        let stamped = move |completion: Completion| {
            let at = Timestamp::new(completion.cqe().timestamp(), khz);
            (completion, at)
        };
        Ok(self.poll().map(move |outcome| outcome.map(stamped)))
    }

    /// Lets the device hold back the event that wakes a [sleeper](Cq::wait), until `count`
    /// completions wait or `period` has passed. That trades latency for fewer interrupts. Polling
    /// still sees each completion at once.
    ///
    /// The period is rounded up to a microsecond. If either is zero, as at first, nothing is held.
    ///
    /// # Errors
    ///
    /// If the device lacks [`Feature::CqModeration`] or refuses, or if `period` exceeds 4,095 µs.
    pub fn moderate(&self, count: u16, period: Duration) -> Result<()> {
        self.handle.device().caps().require(Feature::CqModeration)?;
        let micros = u64::try_from(period.as_nanos().div_ceil(1000)).unwrap_or(u64::MAX);
        let period = u16::try_from(micros).ok().and_then(|micros| u12::try_new(micros).ok());
        let too_long =
            || Error::over_limit("the period in microseconds", micros, u12::MASK.into(), None);
        let mut context =
            Cqc::new().with_cq_max_count(count).with_cq_period(period.ok_or_else(too_long)?);
        if count == 0 || micros == 0 {
            context = Cqc::new();
        }
        let command = (ModifyCqIn::new().with_cqn(self.handle.id()))
            .with_operation(ModifyCqOp::MODIFY)
            .with_modify_cq_period(true)
            .with_modify_cq_max_count(true)
            .with_cq_context(context);
        self.handle.object().modify(&command).map(drop)
    }
}

#[cold]
fn untimed() -> Error {
    Error::invalid("the CQ has no timestamps; ask for them with `CqBuilder::timestamps`")
}
