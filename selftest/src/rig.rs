//! What the checks share: two ends, waiting with a limit, and data that can be told apart.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mlx5::replay::{NoReplay, Tracking};
use mlx5::{
    Access, Completion, CompletionError, Cq, Device, Feature, Pd, PostError, Qp, QpBuilder, Rc,
    RecvQueue, Region, Unconnected,
};

/// Longer than a connection's retries take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);
pub(crate) const MEMORY: usize = 256 << 10;

/// As an error, skips a check for this reason.
#[derive(Debug)]
pub(crate) struct Skip(pub(crate) String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The two protection domains between which all traffic flows.
#[derive(Debug)]
pub(crate) struct Rig {
    pub(crate) near: Pd,
    pub(crate) far: Pd,
}

impl Rig {
    pub(crate) fn new(near: &Device, far: &Device) -> mlx5::Result<Self> {
        Ok(Self { near: Pd::new(near)?, far: Pd::new(far)? })
    }

    /// Skips a check that needs what either device lacks.
    pub(crate) fn require(&self, feature: Feature) -> mlx5::Result<()> {
        [&self.far, &self.near].iter().try_for_each(|pd| pd.device().caps().require(feature))
    }

    pub(crate) fn ends(&self) -> Result<(End, End)> {
        Ok((End::new(&self.near)?, End::new(&self.far)?))
    }

    /// A connection whose ends both have the options that `options` adds.
    pub(crate) fn link(&self, options: impl Fn(QpBuilder) -> QpBuilder) -> Result<Link> {
        let (near, far) = self.ends()?;
        Link::new(near, far, options)
    }
}

/// One end's CQ and memory.
#[derive(Debug)]
pub(crate) struct End {
    pub(crate) pd: Pd,
    pub(crate) cq: Cq,
    pub(crate) memory: Region,
}

impl End {
    pub(crate) fn new(pd: &Pd) -> Result<Self> {
        let mut access = Access::REMOTE;
        access.set(Access::REMOTE_ATOMIC, pd.device().caps().supports(Feature::Atomics));
        let (cq, memory) = (Cq::new(pd.device(), 1900)?, Region::new(pd, MEMORY, access)?);
        Ok(Self { pd: pd.clone(), cq, memory })
    }

    pub(crate) fn rc(&self) -> QpBuilder {
        QpBuilder::rc(&self.pd, &self.cq)
    }

    /// Waits for the next completion, good or bad.
    pub(crate) fn outcome(&mut self) -> Result<Result<Completion, CompletionError>> {
        patiently("a completion", || Ok(self.cq.poll().next()))
    }

    /// Waits for the next completion, which must be a success with this cookie.
    pub(crate) fn expect(&mut self, cookie: u64) -> Result<Completion> {
        let completion = self.outcome()??;
        ensure!(
            completion.cookie() == cookie,
            "{} completed, and not {cookie}",
            completion.cookie()
        );
        Ok(completion)
    }

    /// Waits for the next completion, which must be a failure.
    pub(crate) fn failure(&mut self) -> Result<CompletionError> {
        self.outcome()?.err().context("a request that had to fail succeeded")
    }

    /// Posts, polling away successes while the queue is full.
    pub(crate) fn when_room(
        &mut self,
        mut post: impl FnMut() -> Result<(), PostError>,
    ) -> Result<()> {
        patiently("room in the queue", || match post() {
            Err(PostError::Full) => self
                .cq
                .poll()
                .try_for_each(|done| done.map(drop))
                .map(|()| None)
                .map_err(Into::into),
            other => Ok(Some(other?)),
        })
    }

    /// Polls away successes until the queue has nothing outstanding.
    pub(crate) fn drain<T: mlx5::Transport>(&mut self, qp: &mut Qp<T>) -> Result<()> {
        self.when_room(|| if qp.drain() { Ok(()) } else { Err(PostError::Full) })
    }

    /// Fills part of the memory with the bytes that `seed` stands for, and returns them.
    pub(crate) fn fill(&self, offset: u64, len: u64, seed: u64) -> Result<Vec<u8>> {
        let bytes = pattern(seed, len);
        self.memory.write(offset, &bytes)?;
        Ok(bytes)
    }

    pub(crate) fn holds(&self, offset: u64, want: &[u8]) -> Result<()> {
        same(&self.memory.to_vec(offset, want.len())?, want)
            .with_context(|| format!("at offset {offset}"))
    }
}

/// A reliable connection from the near end to the far one.
#[derive(Debug)]
pub(crate) struct Link<R = NoReplay> {
    pub(crate) near: End,
    pub(crate) far: End,
    pub(crate) qp: Qp<Rc, R>,
    pub(crate) peer: Qp<Rc, R>,
    pub(crate) receives: RecvQueue,
}

impl<R: Tracking> Link<R> {
    pub(crate) fn new(
        near: End,
        far: End,
        options: impl Fn(QpBuilder) -> QpBuilder<Rc, R>,
    ) -> Result<Self> {
        let (peer, receives) = options(far.rc()).create()?;
        let (qp, peer) = connect(options(near.rc()).create_send_only()?, peer)?;
        Ok(Self { near, far, qp, peer, receives })
    }
}

pub(crate) fn connect<R: Tracking>(
    a: Unconnected<R>,
    b: Unconnected<R>,
) -> Result<(Qp<Rc, R>, Qp<Rc, R>)> {
    let (to_a, to_b) = (a.endpoint(), b.endpoint());
    Ok((a.connect(&to_b)?, b.connect(&to_a)?))
}

/// Tries until there is a value, or it is plain that none will come.
pub(crate) fn patiently<T>(
    what: &str,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt()? {
            Some(value) => return Ok(value),
            None if start.elapsed() > PATIENCE => bail!("waited {PATIENCE:?} for {what}"),
            None => std::thread::yield_now(),
        }
    }
}

/// Bytes that differ from seed to seed, and from place to place.
pub(crate) fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn same(got: &[u8], want: &[u8]) -> Result<()> {
    ensure!(got.len() == want.len(), "{} bytes came, and not {}", got.len(), want.len());
    match got.iter().zip(want).position(|(got, want)| got != want) {
        Some(at) => {
            bail!("byte {at} of {} is {:#04x}, and not {:#04x}", want.len(), got[at], want[at])
        }
        None => Ok(()),
    }
}
