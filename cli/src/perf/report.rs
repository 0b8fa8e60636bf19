//! Prints the figures in perftest's columns, as one number, or as JSON.

use std::io::{self, Write};

use anyhow::Result;
use mlx5::Mtu;
use serde_json::{Value, json};

use super::figures::{Outcome, Row};
use super::form::{Figure, Form};
use super::plan::Plan;
use super::{load, saved};
use crate::Verdict;
use crate::device::is_model;
use crate::output::{Output, printable};

/// Prints each row as it comes, or all of them at the end as JSON.
pub(super) struct Report<'a> {
    out: &'a mut Output,
    device: String,
    form: &'a Form,
    /// What is measured, and with which MTU, once the ends have met.
    subject: Option<(Plan, Mtu)>,
    headings: Vec<String>,
    rows: Vec<Value>,
    load: Option<load::Meter>,
    is_below_limit: bool,
}

impl<'a> Report<'a> {
    pub(super) fn new(out: &'a mut Output, device: &str, form: &'a Form) -> Self {
        let (device, headings, rows) = (device.into(), Vec::new(), Vec::new());
        Self { out, device, form, subject: None, headings, rows, load: None, is_below_limit: false }
    }

    pub(super) fn begin(&mut self, plan: &Plan, mtu: Mtu) -> Result<()> {
        self.form.check(plan, self.out.wants_json())?;
        self.subject = Some((plan.clone(), mtu));
        self.load = self.form.cpu_util.then(load::Meter::start).transpose()?;
        if self.is_table() {
            let (test, device, transport) =
                (plan.test.name(), printable(&self.device), plan.connection.name());
            let both = if plan.bidirectional { ", both directions" } else { "" };
            let (qps, depth) = (plan.qp, plan.tx_depth);
            writeln!(
                self.out,
                "{test} on {device}: {transport}, {qps} QP, tx depth {depth}{both}"
            )?;
        }
        if is_model(&self.device) && !self.out.wants_json() {
            self.remark("These figures are the software model's. They say nothing about a card.")?;
        }
        let unit = if self.form.report_gbits { "Gb/sec" } else { "MiB/sec" };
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
        self.headings.extend(self.form.cpu_util.then(|| "CPU_Util[%]".into()));
        if self.is_table() {
            self.line(self.headings.clone(), "")?;
        }
        Ok(())
    }

    fn is_table(&self) -> bool {
        !self.out.wants_json() && self.form.output.is_none()
    }

    /// A sentence for people, which stays out of what programs read.
    fn remark(&mut self, text: &str) -> io::Result<()> {
        if self.is_table() {
            writeln!(self.out, "{text}")
        } else {
            writeln!(io::stderr(), "{text}")
        }
    }

    pub(super) fn add(&mut self, outcome: &Outcome) -> Result<()> {
        let (row, form) = (outcome.total(), self.form);
        let (.., figures) = row.columns(form.report_gbits);
        let figure = |figure: Figure| figures.get(figure.column()).copied().unwrap_or(0.0);
        let load = self.load.as_mut().map(load::Meter::lap).transpose()?;
        if let (Some(file), Some((plan, mtu))) = (form.file(), &self.subject) {
            saved::write(&file, plan, *mtu, &self.device, form, &row, load)?;
        }
        if self.out.wants_json() {
            let mut entry = json!(row);
            if self.subject.as_ref().is_some_and(|(plan, _)| plan.may_lose_messages()) {
                entry["lost"] = outcome.lost.into();
            }
            if let Some(load) = load {
                entry["cpu_percent"] = load.into();
            }
            self.rows.push(entry);
        } else if let Some(wanted) = form.output {
            writeln!(self.out, "{:.6}", figure(wanted))?;
        } else {
            self.row(&row, load, "")?;
            if let (true, Some(ours), Some(theirs)) =
                (form.report_both, &outcome.ours, &outcome.theirs)
            {
                self.row(ours, load, "  sent")?;
                self.row(theirs, load, "  received")?;
            }
        }
        if outcome.lost > 0 {
            self.remark(&format!(
                "{} messages did not arrive; the figures count those sent.",
                outcome.lost
            ))?;
        }
        for (limit, wanted, option) in [
            (form.limit_bw, Figure::Bandwidth, "--limit_bw"),
            (form.limit_msgrate, Figure::MessageRate, "--limit_msgrate"),
        ] {
            if let Some(limit) = limit.filter(|&limit| figure(wanted) < limit) {
                self.is_below_limit = true;
                self.remark(&format!("That is below {option} {limit}."))?;
            }
        }
        Ok(self.out.flush()?)
    }

    fn row(&mut self, row: &Row, load: Option<f64>, ending: &str) -> io::Result<()> {
        let (bytes, iterations, figures) = row.columns(self.form.report_gbits);
        let rate = matches!(row, Row::Bandwidth { .. }).then(|| Figure::MessageRate.column());
        let figures = figures.into_iter().chain(load).enumerate().map(|(column, figure)| {
            format!("{figure:.*}", if Some(column) == rate { 6 } else { 2 })
        });
        self.line(
            [bytes.to_string(), iterations.to_string()].into_iter().chain(figures).collect(),
            ending,
        )
    }

    fn line(&mut self, cells: Vec<String>, ending: &str) -> io::Result<()> {
        let cells = cells.iter().zip(&self.headings);
        let padded =
            Vec::from_iter(cells.map(|(cell, heading)| format!("{cell:<0$}", heading.len())));
        writeln!(self.out, " {}", (padded.join("  ") + ending).trim_end())?;
        self.out.flush()
    }

    pub(super) fn end(self) -> Result<Verdict> {
        if let (true, Some((plan, _))) = (self.out.wants_json(), &self.subject) {
            self.out.json(&json!({
                "test": plan.test,
                "device": self.device,
                "model": is_model(&self.device),
                "connection": plan.connection.name(),
                "bidirectional": plan.bidirectional,
                "results": self.rows,
            }))?;
        }
        Ok(Verdict::fine_if(!self.is_below_limit))
    }
}
