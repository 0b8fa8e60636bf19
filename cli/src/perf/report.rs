//! Figures, and perftest's columns for them.

use std::io::{self, Write};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::plan::Plan;
use crate::device::is_model;
use crate::output::{Output, printable};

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
    /// `peak` is the best rate, in messages a second, over a part of the run.
    pub(super) fn bandwidth(bytes: u64, iterations: u64, took: Duration, peak: f64) -> Self {
        let rate = iterations as f64 / took.as_secs_f64();
        Self::Bandwidth {
            bytes,
            iterations,
            peak_bytes_per_second: peak.max(rate) * bytes as f64,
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
}

/// Prints each row as it comes, or all of them at the end as JSON.
pub(super) struct Report<'a> {
    out: &'a mut Output,
    device: String,
    gigabits: bool,
    headings: Vec<String>,
    rows: Vec<Row>,
}

impl<'a> Report<'a> {
    pub(super) fn new(out: &'a mut Output, device: &str, gigabits: bool) -> Self {
        Self { out, device: device.into(), gigabits, headings: Vec::new(), rows: Vec::new() }
    }

    pub(super) fn begin(&mut self, plan: &Plan) -> io::Result<()> {
        if self.out.wants_json() {
            return Ok(());
        }
        let (test, device) = (plan.test.name(), printable(&self.device));
        writeln!(self.out, "{test} on {device}: RC, {} QP, tx depth {}", plan.qp, plan.tx_depth)?;
        if is_model(&self.device) {
            writeln!(
                self.out,
                "These figures are the software model's. They say nothing about a card."
            )?;
        }
        let unit = if self.gigabits { "Gb/sec" } else { "MiB/sec" };
        let figures = if plan.test.is_latency() {
            let names = [
                "t_min",
                "t_max",
                "t_typical",
                "t_avg",
                "t_stdev",
                "99% percentile",
                "99.9% percentile",
            ];
            Vec::from(names.map(|name| format!("{name}[usec]")))
        } else {
            vec![format!("BW peak[{unit}]"), format!("BW average[{unit}]"), "MsgRate[Mpps]".into()]
        };
        self.headings = [vec!["#bytes    ".into(), "#iterations".into()], figures].concat();
        self.line(self.headings.clone())
    }

    pub(super) fn add(&mut self, row: Row) -> io::Result<()> {
        if self.out.wants_json() {
            self.rows.push(row);
            return Ok(());
        }
        let scale = if self.gigabits { 8e-9 } else { 1.0 / f64::from(1 << 20) };
        let rounded = |figure: f64| format!("{figure:.2}");
        let (bytes, iterations, figures) = match row {
            Row::Bandwidth {
                bytes,
                iterations,
                peak_bytes_per_second: peak,
                average_bytes_per_second: average,
                messages_per_second,
            } => {
                let rate = format!("{:.6}", messages_per_second / 1e6);
                (bytes, iterations, vec![rounded(peak * scale), rounded(average * scale), rate])
            }
            Row::Latency {
                bytes,
                iterations,
                min_us,
                max_us,
                median_us,
                average_us,
                stdev_us,
                p99_us,
                p99_9_us,
            } => {
                let figures = [min_us, max_us, median_us, average_us, stdev_us, p99_us, p99_9_us];
                (bytes, iterations, figures.map(rounded).into())
            }
        };
        self.line([vec![bytes.to_string(), iterations.to_string()], figures].concat())
    }

    fn line(&mut self, cells: Vec<String>) -> io::Result<()> {
        let cells = cells.iter().zip(&self.headings);
        let padded =
            Vec::from_iter(cells.map(|(cell, heading)| format!("{cell:<0$}", heading.len())));
        writeln!(self.out, " {}", padded.join("  ").trim_end())?;
        self.out.flush()
    }

    pub(super) fn end(self, plan: &Plan) -> io::Result<()> {
        if !self.out.wants_json() {
            return Ok(());
        }
        let (device, model) = (&self.device, is_model(&self.device));
        self.out.json(
            &json!({ "test": plan.test, "device": device, "model": model, "results": self.rows }),
        )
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
        assert_eq!(Row::bandwidth(4096, 1000, Duration::from_secs(2), 0.0), expected);
    }
}
