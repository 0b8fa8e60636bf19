//! Posting requests.

use std::hint::black_box;

use anyhow::Result;
use mlx5::op::Operation;
use mlx5::{Inline, Payload, PostError, Qp, Request, ThreadQp};

use super::rig::{App, DEPTH, Job, OPS, Row, Verb, jobs, played};
use crate::common::{Counts, count};

type Posted = Result<(), PostError>;
type Site<Q = Qp> = fn(&mut App<Q>, &Job) -> Posted;

#[inline(always)]
fn post<O: Operation, P: Payload>(qp: &mut Qp, job: &Job, request: Request<O, P>) -> Posted {
    qp.post(request.cookie(job.cookie).signalled_if(job.signalled))
}

#[inline(always)]
fn write_request<Q>(
    app: &App<Q>,
    job: &Job,
) -> Result<Request<mlx5::op::Write, mlx5::LocalSlice>, PostError> {
    let local = app.local[job.region as usize].slice(job.local, job.len.into())?;
    let remote = app.remote[job.region as usize].slice(job.remote, job.len.into())?;
    Ok(Request::write(local, remote).cookie(job.cookie).signalled_if(job.signalled))
}

#[inline(never)]
pub(super) fn write(app: &mut App, job: &Job) -> Posted {
    let request = write_request(app, job)?;
    app.qps[job.qp as usize].post(request)
}

#[inline(never)]
fn write_on_thread(app: &mut App<ThreadQp>, job: &Job) -> Posted {
    let request = write_request(app, job)?;
    app.qps[job.qp as usize].post(request)
}

#[inline(never)]
fn batch_of_one(app: &mut App, job: &Job) -> Posted {
    let request = write_request(app, job)?;
    app.qps[job.qp as usize].batch().push(request)
}

#[inline(never)]
fn fence_and_write(app: &mut App, job: &Job) -> Posted {
    app.qps[job.qp as usize].fence();
    write(app, job)
}

#[inline(never)]
fn send(app: &mut App, job: &Job) -> Posted {
    let local = app.local[job.region as usize].slice(job.local, job.len.into())?;
    post(&mut app.qps[job.qp as usize], job, Request::send(local))
}

#[inline(never)]
fn inline(app: &mut App, job: &Job) -> Posted {
    let bytes = &app.bytes[job.local as usize..][..job.len as usize];
    post(&mut app.qps[job.qp as usize], job, Request::send(Inline(bytes)))
}

#[inline(never)]
fn header_and_body(app: &mut App, job: &Job) -> Posted {
    let body = app.local[job.region as usize].slice(job.local, job.len.into())?;
    let header = Inline(&app.bytes[..job.count as usize]);
    post(&mut app.qps[job.qp as usize], job, Request::send((header, body)))
}

#[inline(never)]
fn slices(app: &mut App, job: &Job) -> Posted {
    let region = app.local[job.region as usize];
    let list = &mut [region; 4][..job.count as usize];
    for (at, slice) in list.iter_mut().enumerate() {
        *slice = region.slice(job.local + 4096 * at as u64, job.len.into())?;
    }
    post(&mut app.qps[job.qp as usize], job, Request::send(&*list))
}

#[inline(never)]
fn any(app: &mut App, job: &Job) -> Posted {
    let (local, remote) = (&app.local[job.region as usize], &app.remote[job.region as usize]);
    let (qp, len) = (&mut app.qps[job.qp as usize], u64::from(job.len));
    let (ours, theirs) = (|len| local.slice(job.local, len), |len| remote.slice(job.remote, len));
    match job.verb {
        Verb::Send => post(qp, job, Request::send(ours(len)?)),
        Verb::SendInline => {
            post(qp, job, Request::send(Inline(&app.bytes[job.local as usize..][..len as usize])))
        }
        Verb::Write => post(qp, job, Request::write(ours(len)?, theirs(len)?)),
        Verb::WriteImmediate => {
            post(qp, job, Request::write(ours(len)?, theirs(len)?).immediate(job.count))
        }
        Verb::Read => post(qp, job, Request::read(ours(len)?, theirs(len)?)),
        Verb::FetchAdd => post(qp, job, Request::fetch_add(ours(8)?, theirs(8)?, len)),
        Verb::CompareSwap => {
            post(qp, job, Request::compare_swap(ours(8)?, theirs(8)?, len, job.cookie))
        }
    }
}

/// Counts a round of `site`, after enough others for every ring to have wrapped.
fn steady<Q: 'static>(
    site: Site<Q>,
    jobs: &[Job],
    blueflame: bool,
    wrap: fn(Qp) -> Q,
) -> Result<Counts> {
    let ((app, cq, mut card), site) = (played(blueflame, wrap)?, black_box(site));
    let round = |app: &mut App<Q>| jobs.iter().for_each(|job| assert!(site(app, job).is_ok()));
    for _ in 0..20 {
        round(app);
        card.run(0);
        assert_eq!(cq.poll().flatten().count(), OPS / 16);
    }
    Ok(count(&mut || round(app)))
}

/// As a bandwidth test runs: one completion frees one place, which is filled at once.
fn into_full_window() -> Result<Counts> {
    let (app, cq, mut card) = played(true, |qp| qp)?;
    let job = Job { signalled: true, ..jobs(4096, 1)[0] };
    (0..DEPTH).try_for_each(|_| write(app, &job))?;
    let turn = |_| {
        card.run(0);
        assert!(matches!(cq.poll().next(), Some(Ok(_))));
        count(&mut || assert!(write(app, black_box(&job)).is_ok()))
    };
    Ok((0..OPS).map(turn).sum())
}

pub(super) fn rows() -> Result<Vec<Row>> {
    let plain = |site: Site, longest, count| steady(site, &jobs(longest, count), true, |qp| qp);
    let (long, fenced) = (&jobs(4096, 1), |mut qp: Qp| {
        qp.fence();
        qp
    });
    Ok(vec![
        Row::new("write", "write", plain(write, 4096, 1)?),
        Row::new(
            "write on one thread",
            "",
            steady(write_on_thread, long, true, Qp::stay_on_thread)?,
        ),
        Row::new("write without BlueFlame", "", steady(write, long, false, |qp| qp)?),
        Row::new("write in a batch of one", "", plain(batch_of_one, 4096, 1)?),
        Row::new("write into a full window", "write", into_full_window()?),
        Row::new("fence and write", "fenced write", plain(fence_and_write, 4096, 1)?),
        Row::new("send", "send", plain(send, 4096, 1)?),
        Row::new("send behind a fence", "send", steady(send, long, true, fenced)?),
        Row::new("send 1 to 200 bytes inline", "inline 1..200", plain(inline, 200, 1)?),
        Row::new("send a header and a slice", "", plain(header_and_body, 4096, 16)?),
        Row::new("send 2 slices", "sges 2", plain(slices, 4096, 2)?),
        Row::new("send 4 slices", "sges 4", plain(slices, 4096, 4)?),
        Row::new("seven kinds in turn", "any", plain(any, 200, 1)?),
    ])
}
