//! The measured loops, and the server's answer to them.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::control::Control;
use super::end::{End, Idle};
use super::figures::Row;
use super::plan::{MOST_SAMPLES, Test};
use super::work::Work;

/// When a run is over, and a bar on the terminal that shows how near that is.
struct Goal {
    start: Instant,
    duration: Option<Duration>,
    margin: Duration,
    messages: u64,
    bar: ProgressBar,
}

impl Goal {
    const STEPS: u64 = 100;

    /// The goal of `count` messages on each QP, or else the plan's.
    fn new(end: &End, size: u64, count: Option<u64>) -> Result<Self> {
        let plan = end.plan();
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%")?;
        let bar = if end.is_server { ProgressBar::hidden() } else { ProgressBar::new(Self::STEPS) };
        Ok(Self {
            duration: plan.duration().filter(|_| count.is_none()),
            margin: plan.margin(),
            messages: count.unwrap_or(plan.iters) * u64::from(plan.qp),
            bar: bar.with_style(style).with_message(format!("{size} bytes")),
            start: Instant::now(),
        })
    }

    /// Whether the first margin is over, and whether the last has begun.
    fn margins(&self, now: Instant) -> (bool, bool) {
        let (passed, has_margin) = (now - self.start, !self.margin.is_zero());
        let is_late = self.duration.is_some_and(|duration| passed + self.margin >= duration);
        (passed >= self.margin, has_margin && is_late)
    }

    fn is_reached(&self, messages: u64, now: Instant) -> bool {
        let share = match self.duration {
            Some(duration) => (now - self.start).div_duration_f64(duration),
            None => messages as f64 / self.messages as f64,
        };
        let step = (share * Self::STEPS as f64) as u64;
        if step != self.bar.position() {
            self.bar.set_position(step);
        }
        share >= 1.0
    }
}

impl Drop for Goal {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// The sender's part for one size.
pub(super) fn measure(end: &mut End, size: u64, control: &mut Control) -> Result<Row> {
    if end.plan().test.is_latency() {
        return latency(end, size, control);
    }
    if end.plan().perform_warm_up {
        bandwidth(end, size, Some(end.plan().tx_depth.into()), control)?;
    }
    bandwidth(end, size, None, control)
}

/// Keeps every QP's window full. The peak is the best rate over any stretch of four windows.
fn bandwidth(end: &mut End, size: u64, count: Option<u64>, control: &mut Control) -> Result<Row> {
    #[derive(Clone, Copy)]
    struct Flow {
        posted: u64,
        done: u64,
        last: u64,
    }

    let (plan, work) = (end.plan().clone(), end.work(size)?);
    let (depth, cq_mod, qps) = (u64::from(plan.tx_depth), plan.cq_mod(), u64::from(plan.qp));
    let goal = Goal::new(end, size, count)?;
    let last = if goal.duration.is_some() { u64::MAX } else { count.unwrap_or(plan.iters) };
    let mut flows = vec![Flow { posted: 0, done: 0, last }; plan.qp as usize];
    let (mut done, mut peak, mut idle, mut ending) = (0, 0f64, Idle::default(), false);
    // Each is a time, and the messages done by then. The figures run from `first` to `closing`.
    let (mut stretch, mut first, mut closing) = ((goal.start, 0), (goal.start, 0), None);

    while flows.iter().any(|flow| flow.done < flow.last) {
        for (index, (sender, flow)) in (0..).zip(end.queues.senders.iter_mut().zip(&mut flows)) {
            let (limit, last) = (flow.last.min(flow.done + depth), flow.last);
            while flow.posted < limit {
                let numbers =
                    flow.posted + 1..limit.min(flow.posted + u64::from(plan.post_list)) + 1;
                let requests = numbers.map(|number| {
                    (number * qps + index, number.is_multiple_of(cq_mod) || number == last)
                });
                match sender.post(&work, requests)? {
                    0 => break,
                    posted => flow.posted += posted,
                }
            }
        }

        let before = done;
        let is_busy = end.reap(|cookie| {
            let flow = &mut flows[(cookie % qps) as usize];
            done += cookie / qps - flow.done;
            flow.done = cookie / qps;
        })?;
        if !is_busy {
            end.idle(&mut idle, control)?;
            continue;
        }
        idle = Idle::default();
        if done == before {
            continue;
        }
        let now = Instant::now();
        match goal.margins(now) {
            _ if closing.is_some() => {}
            (false, _) => (first, stretch) = ((now, done), (now, done)),
            (_, true) => closing = Some((now, done)),
            _ if done - stretch.1 >= 4 * depth * qps => {
                peak = peak.max((done - stretch.1) as f64 / (now - stretch.0).as_secs_f64());
                stretch = (now, done);
            }
            _ => {}
        }
        if goal.is_reached(done, now) && !std::mem::replace(&mut ending, true) {
            // One more request, so that each QP's last is signalled.
            flows.iter_mut().for_each(|flow| flow.last = flow.last.min(flow.posted + 1));
        }
    }
    end.sent += done;
    let (closed, counted) = closing.unwrap_or((Instant::now(), done));
    Ok(Row::bandwidth(size, counted - first.1, closed - first.0, plan.has_peak().then_some(peak)))
}

/// Times one request at a time: until its completion, or else half the time until its answer.
fn latency(end: &mut End, size: u64, control: &mut Control) -> Result<Row> {
    let (test, mut exchange) = (end.plan().test, Exchange::new(end, size)?);
    let share = if test.is_ping_pong() { 0.5 } else { 1.0 };
    let mut samples = Vec::with_capacity(end.plan().iters as usize);
    let goal = Goal::new(end, size, None)?;
    let gap = Duration::from_micros(end.plan().latency_gap.into());
    loop {
        let (start, mut idle) = (Instant::now(), Idle::default());
        while !exchange.post(end)? {
            end.idle(&mut idle, control)?;
        }
        while !exchange.has_arrived(end)? {
            end.idle(&mut idle, control)?;
        }
        let now = Instant::now();
        end.sent += 1;
        match goal.margins(now) {
            (false, _) => {}
            (_, true) if !samples.is_empty() => {}
            _ => samples.push((now - start).as_secs_f32() * 1e6 * share),
        }
        if goal.is_reached(samples.len() as u64, now) || samples.len() as u64 == MOST_SAMPLES {
            return Ok(Row::latency(size, samples));
        }
        if !gap.is_zero() {
            thread::sleep(gap);
        }
    }
}

/// The target's part for one size. It ends when the sender speaks.
pub(super) fn answer(end: &mut End, size: u64, control: &mut Control) -> Result<()> {
    let test = end.plan().test;
    if !test.is_ping_pong() && !end.plan().uses_receives() {
        control.wait();
        return Ok(());
    }
    let (mut exchange, mut idle, mut owed) = (Exchange::new(end, size)?, Idle::default(), false);
    loop {
        if exchange.has_arrived(end)? {
            (idle, owed) = (Idle::default(), test.is_ping_pong());
        } else if !owed && end.idle(&mut idle, control)? {
            return Ok(());
        }
        owed = owed && !exchange.post(end)?;
    }
}

/// Messages that go one at a time.
struct Exchange {
    work: Work,
    test: Test,
    /// Each message takes a receive, whose completion shows that it has come.
    uses_receives: bool,
    posted: u64,
    arrived: u64,
    /// Completions that stand for an arrival, and have not been counted as one.
    reaped: u64,
}

impl Exchange {
    fn new(end: &End, size: u64) -> Result<Self> {
        Ok(Self {
            work: end.work(size)?,
            test: end.plan().test,
            uses_receives: end.plan().uses_receives(),
            posted: 0,
            arrived: 0,
            reaped: 0,
        })
    }

    /// What ends write number `count`, so that its target sees it come. Never 0, as new memory is.
    fn mark(count: u64) -> u8 {
        (count % 255) as u8 + 1
    }

    /// Posts the next request, unless the queue is full; says which.
    fn post(&mut self, end: &mut End) -> Result<bool> {
        if self.test == Test::WriteLat {
            end.set_mark(&mut self.work, Self::mark(self.posted))?;
        }
        let request = [(0, !self.test.is_ping_pong())].into_iter();
        if end.queues.senders[0].post(&self.work, request)? == 0 {
            return self.reap(end).map(|()| false);
        }
        self.posted += 1;
        Ok(true)
    }

    fn reap(&mut self, end: &mut End) -> Result<()> {
        let (before, mut requests) = (end.received, 0);
        end.reap(|_| requests += 1)?;
        self.reaped += if self.uses_receives { end.received - before } else { requests };
        Ok(())
    }

    /// Whether the other end's next message is here, or the reply to a read or atomic.
    fn has_arrived(&mut self, end: &mut End) -> Result<bool> {
        self.reap(end)?;
        let arrived = match self.test {
            Test::WriteLat if !self.uses_receives => {
                end.mark(&self.work)? == Self::mark(self.arrived)
            }
            _ => std::mem::take(&mut self.reaped) > 0,
        };
        self.arrived += u64::from(arrived);
        Ok(arrived)
    }
}
