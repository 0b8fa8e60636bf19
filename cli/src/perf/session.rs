//! What the two ends do, from the client's greeting to the last figures.

use anyhow::{Result, ensure};
use mlx5::Device;

use super::control::{Control, Message, VERSION, out_of_turn};
use super::end::End;
use super::figures::{Outcome, Row};
use super::plan::{Plan, Test};
use super::report::Report;
use super::route::Route;
use super::traffic;
use crate::Verdict;

pub(super) fn drive(
    device: &Device,
    plan: &Plan,
    route: &Route,
    mut control: Control,
    report: Report,
) -> Result<Verdict> {
    let hello = Message::Hello { version: VERSION, plan: plan.clone() };
    let end =
        control.send(&hello).and_then(|()| End::connect(device, plan, route, &mut control, false));
    let result = end.and_then(|end| run(end, &mut control, Some(report)));
    control.conclude(result)
}

pub(super) fn serve(
    device: &Device,
    test: Test,
    route: &Route,
    mut control: Control,
    report: Option<Report>,
) -> Result<Verdict> {
    let session = |control: &mut Control| {
        let Message::Hello { version: VERSION, plan } = control.receive()? else {
            return Err(out_of_turn().context("the client is another version of mlx5 perf"));
        };
        ensure!(
            plan.test == test,
            "the server runs {}, and the client {}",
            test.name(),
            plan.test.name()
        );
        plan.check()?;
        run(End::connect(device, &plan, route, control, true)?, control, report)
    };
    let result = session(&mut control);
    control.conclude(result)
}

fn run(mut end: End, control: &mut Control, mut report: Option<Report>) -> Result<Verdict> {
    let sizes = end.sizes()?;
    let rounds = if end.plan().run_infinitely { usize::MAX } else { sizes.len() };
    report.iter_mut().try_for_each(|report| report.begin(end.plan(), end.mtu()))?;
    for &size in sizes.iter().cycle().take(rounds) {
        let outcome = round(&mut end, size, control)?;
        report.iter_mut().try_for_each(|report| report.add(&outcome))?;
    }
    report.map_or(Ok(Verdict::Fine), Report::end)
}

/// Measures one size. Neither end leaves before the other has all its completions.
fn round(end: &mut End, size: u64, control: &mut Control) -> Result<Outcome> {
    let (we_send, they_send) = (end.plan().sends(end.is_server), end.plan().sends(!end.is_server));
    control.send(&Message::Ready)?;
    let Message::Ready = control.receive()? else { return Err(out_of_turn()) };

    let (mut ours, mut theirs): (Option<Row>, _) = (None, None);
    let mut lost = 0;
    if we_send {
        let row = traffic::measure(end, size, control)?;
        control.send(&Message::Measured { row: row.clone(), sent: end.sent })?;
        ours = Some(row);
    }
    if they_send {
        traffic::answer(end, size, control)?;
        let Message::Measured { row, sent } = control.receive()? else { return Err(out_of_turn()) };
        theirs = Some(row);
        lost = end.await_stragglers(sent)?;
    }
    control.send(&Message::Done { lost })?;
    let Message::Done { lost: lost_there } = control.receive()? else { return Err(out_of_turn()) };
    (end.sent, end.received) = (0, 0);
    Ok(Outcome { ours, theirs, lost: lost.saturating_add(lost_there) })
}
