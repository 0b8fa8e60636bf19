//! The figures of a measurement.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The result for one size.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Row {
    Bandwidth {
        bytes: u64,
        iterations: u64,
        peak_bytes_per_second: f64,
        average_bytes_per_second: f64,
        messages_per_second: f64,
    },
    Latency {
        bytes: u64,
        iterations: u64,
        min_us: f64,
        max_us: f64,
        median_us: f64,
        average_us: f64,
        stdev_us: f64,
        p99_us: f64,
        p99_9_us: f64,
    },
}

impl Row {
    /// `peak` is the best rate, in messages a second, over a part of the run. Without it
    /// the peak is 0, as in perftest.
    pub(super) fn bandwidth(
        bytes: u64,
        iterations: u64,
        took: Duration,
        peak: Option<f64>,
    ) -> Self {
        let rate = iterations as f64 / took.as_secs_f64();
        Self::Bandwidth {
            bytes,
            iterations,
            peak_bytes_per_second: peak.map_or(0.0, |peak| peak.max(rate)) * bytes as f64,
            average_bytes_per_second: rate * bytes as f64,
            messages_per_second: rate,
        }
    }

    /// From at least one sample, in microseconds. Percentiles go by the nearest rank.
    pub(super) fn latency(bytes: u64, mut samples: Vec<f32>) -> Self {
        samples.sort_unstable_by(f32::total_cmp);
        let (count, values) = (samples.len(), samples.iter().copied().map(f64::from));
        let average_us = values.clone().sum::<f64>() / count as f64;
        let variance = values.map(|value| (value - average_us).powi(2)).sum::<f64>() / count as f64;
        let at = |per_mille: usize| samples[(count * per_mille).div_ceil(1000).max(1) - 1].into();
        Self::Latency {
            bytes,
            iterations: count as u64,
            min_us: at(0),
            max_us: at(1000),
            median_us: at(500),
            average_us,
            stdev_us: variance.sqrt(),
            p99_us: at(990),
            p99_9_us: at(999),
        }
    }

    /// The two directions of a bandwidth together.
    fn plus(&self, other: &Self) -> Self {
        let mut sum = self.clone();
        if let (
            Self::Bandwidth {
                iterations,
                peak_bytes_per_second,
                average_bytes_per_second,
                messages_per_second,
                ..
            },
            Self::Bandwidth {
                iterations: more,
                peak_bytes_per_second: peak,
                average_bytes_per_second: average,
                messages_per_second: rate,
                ..
            },
        ) = (&mut sum, other)
        {
            *iterations = iterations.saturating_add(*more);
            *peak_bytes_per_second += peak;
            *average_bytes_per_second += average;
            *messages_per_second += rate;
        }
        sum
    }

    /// The size, the count, and the figures in the order and the units of perftest's columns.
    pub(super) fn columns(&self, gigabits: bool) -> (u64, u64, Vec<f64>) {
        let scale = if gigabits { 8e-9 } else { 1.0 / f64::from(1 << 20) };
        match *self {
            Self::Bandwidth {
                bytes,
                iterations,
                peak_bytes_per_second: peak,
                average_bytes_per_second: average,
                messages_per_second,
            } => {
                (bytes, iterations, vec![peak * scale, average * scale, messages_per_second / 1e6])
            }
            Self::Latency {
                bytes,
                iterations,
                min_us,
                max_us,
                median_us,
                average_us,
                stdev_us,
                p99_us,
                p99_9_us,
            } => (
                bytes,
                iterations,
                vec![min_us, max_us, median_us, average_us, stdev_us, p99_us, p99_9_us],
            ),
        }
    }
}

/// What both ends found for one size.
#[derive(Debug)]
pub(super) struct Outcome {
    /// The figures of what this end sent, if it did.
    pub(super) ours: Option<Row>,
    pub(super) theirs: Option<Row>,
    /// The messages that an unreliable transport did not deliver to a receive.
    pub(super) lost: u64,
}

impl Outcome {
    pub(super) fn total(&self) -> Row {
        let rows = self.ours.iter().chain(&self.theirs).cloned();
        rows.reduce(|ours, theirs| ours.plus(&theirs)).expect("one end at least has sent")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_the_nearest_rank() {
        let samples = (1..=1000u16).rev().map(f32::from).collect();
        let Row::Latency {
            min_us, max_us, median_us, average_us, stdev_us, p99_us, p99_9_us, ..
        } = Row::latency(2, samples)
        else {
            panic!("not a latency");
        };
        assert_eq!(
            [min_us, median_us, p99_us, p99_9_us, max_us],
            [1.0, 500.0, 990.0, 999.0, 1000.0]
        );
        assert_eq!((average_us, stdev_us.round()), (500.5, 289.0));
    }

    #[test]
    fn the_peak_is_never_below_the_average() {
        let expected = Row::Bandwidth {
            bytes: 4096,
            iterations: 1000,
            peak_bytes_per_second: 2_048_000.0,
            average_bytes_per_second: 2_048_000.0,
            messages_per_second: 500.0,
        };
        assert_eq!(Row::bandwidth(4096, 1000, Duration::from_secs(2), Some(0.0)), expected);
    }
}
