//! The measured loops, and the server's answer to them.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use mlx5::PostError;

use super::control::Control;
use super::end::{End, Idle, REQUEST, Work};
use super::plan::{MOST_SAMPLES, Plan, Test, Verb};
use super::report::Row;

/// When a run is over, and a bar on the terminal that shows how near that is.
struct Goal {
    start: Instant,
    duration: Option<Duration>,
    messages: u64,
    bar: ProgressBar,
}

impl Goal {
    const STEPS: u64 = 100;

    fn new(plan: &Plan, size: u64) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%")?;
        let bar =
            ProgressBar::new(Self::STEPS).with_style(style).with_message(format!("{size} bytes"));
        let duration = plan.duration.map(|seconds| Duration::from_secs(seconds.into()));
        Ok(Self { duration, messages: plan.iters * u64::from(plan.qp), bar, start: Instant::now() })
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

/// The client's part for one size.
pub(super) fn measure(end: &mut End, size: u64, control: &mut Control) -> Result<Row> {
    if end.plan().test.is_latency() {
        latency(end, size, control)
    } else {
        bandwidth(end, size, control)
    }
}

/// Keeps every QP's window full. The peak is the best rate over any stretch of four windows.
fn bandwidth(end: &mut End, size: u64, control: &mut Control) -> Result<Row> {
    #[derive(Clone, Copy)]
    struct Flow {
        posted: u64,
        done: u64,
        last: u64,
    }

    let (plan, work) = (end.plan().clone(), end.work(size)?);
    let (depth, cq_mod, qps) = (u64::from(plan.tx_depth), plan.cq_mod(), u64::from(plan.qp));
    let last = if plan.duration.is_some() { u64::MAX } else { plan.iters };
    let mut flows = vec![Flow { posted: 0, done: 0, last }; plan.qp as usize];
    let (mut done, mut peak, mut idle, mut ending) = (0, 0f64, Idle::default(), false);
    let goal = Goal::new(&plan, size)?;
    let mut stretch = (goal.start, 0);

    while flows.iter().any(|flow| flow.done < flow.last) {
        for (index, (qp, flow)) in (0..).zip(end.qps.iter_mut().zip(&mut flows)) {
            let limit = flow.last.min(flow.done + depth);
            'full: while flow.posted < limit {
                let mut batch = qp.batch();
                for number in flow.posted + 1..=limit.min(flow.posted + u64::from(plan.post_list)) {
                    let signalled = number.is_multiple_of(cq_mod) || number == flow.last;
                    match work.push(&mut batch, number * qps + index, signalled) {
                        Err(PostError::Full) => break 'full,
                        pushed => pushed?,
                    }
                    flow.posted = number;
                }
            }
        }

        let before = done;
        for completion in end.cq.poll() {
            let cookie = completion?.cookie();
            let flow = &mut flows[(cookie % qps) as usize];
            done += cookie / qps - flow.done;
            flow.done = cookie / qps;
        }
        if done == before {
            end.idle_alone(&mut idle, control)?;
            continue;
        }
        idle = Idle::default();
        let now = Instant::now();
        if done - stretch.1 >= 4 * depth * qps {
            peak = peak.max((done - stretch.1) as f64 / (now - stretch.0).as_secs_f64());
            stretch = (now, done);
        }
        if goal.is_reached(done, now) && !std::mem::replace(&mut ending, true) {
            // One more request, so that each QP's last is signalled.
            flows.iter_mut().for_each(|flow| flow.last = flow.last.min(flow.posted + 1));
        }
    }
    Ok(Row::bandwidth(size, done, goal.start.elapsed(), peak))
}

/// Times one request at a time: until its completion, or else half the time until its answer.
fn latency(end: &mut End, size: u64, control: &mut Control) -> Result<Row> {
    let (test, mut exchange) = (end.plan().test, Exchange::new(end, size)?);
    let share = if test.is_ping_pong() { 0.5 } else { 1.0 };
    let mut samples = Vec::with_capacity(end.plan().iters as usize);
    let goal = Goal::new(end.plan(), size)?;
    loop {
        let (start, mut idle) = (Instant::now(), Idle::default());
        while !exchange.post(end)? {
            end.idle_alone(&mut idle, control)?;
        }
        while !exchange.has_arrived(end)? {
            end.idle_alone(&mut idle, control)?;
        }
        let now = Instant::now();
        samples.push((now - start).as_secs_f32() * 1e6 * share);
        if goal.is_reached(samples.len() as u64, now) || samples.len() as u64 == MOST_SAMPLES {
            return Ok(Row::latency(size, samples));
        }
    }
}

/// The server's part for one size. It ends when the client speaks.
pub(super) fn answer(end: &mut End, size: u64, control: &mut Control) -> Result<()> {
    let test = end.plan().test;
    if !test.is_ping_pong() && test.verb() != Verb::Send {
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
    posted: u64,
    arrived: u64,
    /// Completions that stand for an arrival, and have not been counted as one.
    reaped: u64,
}

impl Exchange {
    fn new(end: &End, size: u64) -> Result<Self> {
        Ok(Self { work: end.work(size)?, test: end.plan().test, posted: 0, arrived: 0, reaped: 0 })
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
        let pushed = self.work.push(&mut end.qps[0].batch(), REQUEST, !self.test.is_ping_pong());
        match pushed {
            Err(PostError::Full) => return self.reap(end).map(|()| false),
            pushed => pushed?,
        }
        self.posted += 1;
        Ok(true)
    }

    fn reap(&mut self, end: &mut End) -> Result<()> {
        let (requests, receives) = end.reap()?;
        self.reaped += if self.test.verb() == Verb::Send { receives } else { requests };
        Ok(())
    }

    /// Whether the other end's next message is here, or the reply to a read or atomic.
    fn has_arrived(&mut self, end: &mut End) -> Result<bool> {
        self.reap(end)?;
        let arrived = match self.test {
            Test::WriteLat => end.mark(&self.work)? == Self::mark(self.arrived),
            _ => std::mem::take(&mut self.reaped) > 0,
        };
        self.arrived += u64::from(arrived);
        Ok(arrived)
    }
}
