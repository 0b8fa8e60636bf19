//! The process that computes sequences and writes them to the sink.

use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result, bail, ensure};
use mlx5::replay::{Fate, KeyMap};
use mlx5::{Access, Inline, PostError, Transfer, put_notify};

use crate::cache::{FreePages, LONGEST, PAGE, contents};
use crate::control::{Control, Note, Want};
use crate::rail::{self, Notice, Rail};

/// Half of a sequence, which one rail writes and then announces.
struct Share {
    sequence: u64,
    /// Each page here, and its place in the sink's cache.
    pages: Vec<(u64, u64)>,
}

struct Source {
    rails: [Rail; 2],
    control: Control,
    free: FreePages,
    wanted: VecDeque<Want>,
    /// Shares that wait for room in a queue, with the rail that each prefers.
    ready: VecDeque<(usize, Share)>,
    /// The pages that each posted share holds, by its cookie.
    in_flight: HashMap<u64, Vec<u64>>,
    posted: u64,
    failed: Option<usize>,
    sink_is_done: bool,
}

pub(crate) async fn run(
    devices: [&str; 2],
    mut control: Control,
    fail_after: Option<u64>,
) -> Result<()> {
    let mut source = Source {
        rails: rail::connect(devices, Access::empty(), &mut control).await?,
        control,
        free: FreePages::new(),
        wanted: VecDeque::new(),
        ready: VecDeque::new(),
        in_flight: HashMap::new(),
        posted: 0,
        failed: None,
        sink_is_done: false,
    };
    while !(source.sink_is_done && source.in_flight.is_empty()) {
        if let Some(note) = rail::wait(&mut source.rails, &mut source.control).await? {
            source.take(note)?;
        }
        for rail in 0..2 {
            if let Err(error) = source.reap(rail) {
                println!("rail {rail}: {error}");
                source.fail_over(rail).await?;
            }
        }
        source.compute()?;
        while source.post()? {
            if fail_after == Some(source.posted / 2) {
                source.rails[0].qp.fail()?;
            }
        }
    }
    println!("sent {} sequences", source.posted / 2);
    source.control.send(&Note::Done).await
}

impl Source {
    fn take(&mut self, note: Note) -> Result<()> {
        match note {
            Note::Want(want) if want.pages.len() <= LONGEST => self.wanted.push_back(want),
            Note::Done => self.sink_is_done = true,
            note => bail!("the sink said {note:?}"),
        }
        Ok(())
    }

    /// Fills pages for the wanted sequences, as far as the cache has room.
    fn compute(&mut self) -> Result<()> {
        while let Some(Want { sequence, pages: theirs }) = self.wanted.front()
            && let Some(ours) = self.free.take(theirs.len())
        {
            for (page, bytes) in ours.iter().zip(contents(*sequence)) {
                self.rails[0].cache.write(page * PAGE, &bytes)?;
            }
            for rail in 0..2 {
                let pages = ours.iter().copied().zip(theirs.iter().copied());
                let pages = pages.skip(rail).step_by(2).collect();
                self.ready.push_back((rail, Share { sequence: *sequence, pages }));
            }
            self.wanted.pop_front();
        }
        Ok(())
    }

    /// Posts the next share, and says whether there was one and room for it.
    fn post(&mut self) -> Result<bool> {
        let Some((preferred, share)) = self.ready.front() else { return Ok(false) };
        let Rail { qp, cache, peer_cache, .. } =
            &mut self.rails[self.failed.map_or(*preferred, |failed| 1 - failed)];
        let mut list = Vec::new();
        for &(ours, theirs) in &share.pages {
            let local = cache.slice(ours * PAGE, PAGE)?;
            list.push(Transfer {
                local,
                remote: peer_cache.slice(theirs.saturating_mul(PAGE), PAGE)?,
            });
        }
        let notice: Notice = share.sequence.to_le_bytes();
        match put_notify(&mut [qp.lane(&list, Inline(&notice), self.posted)]) {
            // Either way, the CQ has something to say.
            Err(PostError::Full | PostError::Failed) => return Ok(false),
            outcome => outcome?,
        }
        self.in_flight.insert(self.posted, share.pages.iter().map(|pair| pair.0).collect());
        self.posted += 1;
        self.ready.pop_front();
        Ok(true)
    }

    /// Frees the pages of the shares that have completed. An error is the connection's.
    fn reap(&mut self, rail: usize) -> Result<(), mlx5::CompletionError> {
        for completion in self.rails[rail].cq.poll() {
            let pages = self.in_flight.remove(&completion?.cookie());
            self.free.give_back(pages.expect("a cookie completes once"));
        }
        Ok(())
    }

    /// Moves what the rail has not finished to the other.
    async fn fail_over(&mut self, rail: usize) -> Result<()> {
        ensure!(self.failed.replace(rail).is_none(), "both rails have failed");
        self.control.send(&Note::Failed { rail }).await?;
        while !self.rails[rail].qp.drain() {
            self.rails[rail].cq.ready().await?;
            self.reap(rail)?;
        }
        let receipt = loop {
            match self.control.receive().await? {
                Note::Receipt(receipt) => break receipt,
                note => self.take(note)?,
            }
        };

        let [failed, spare] = self.rails.get_disjoint_mut([rail, 1 - rail])?;
        let mut keys = KeyMap::new();
        keys.local(failed.cache.local(), &spare.cache).remote(failed.peer_cache, spare.peer_cache);
        let mut plan = failed.qp.take_outstanding()?.plan(receipt, &keys)?;
        let (arrived, pending) = (plan.settled().len(), plan.pending().len());
        println!("failover: {arrived} shares had arrived, {pending} go over the other rail");
        for (request, fate) in plan.settled() {
            ensure!(fate == Fate::Delivered, "share {} is {fate:?}", request.cookie());
            let pages = self.in_flight.remove(&request.cookie());
            self.free.give_back(pages.expect("a cookie completes once"));
        }
        loop {
            match plan.reissue(&mut self.rails[1 - rail].qp) {
                Err(PostError::Full) => self.rails[1 - rail].cq.ready().await?,
                outcome => return Ok(outcome?),
            }
            self.reap(1 - rail).context("both rails have failed")?;
        }
    }
}
