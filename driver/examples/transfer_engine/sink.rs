//! The process that asks for sequences.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use mlx5::{Access, Region};

use crate::cache::{FreePages, LONGEST, PAGE, contents};
use crate::control::{Control, Note, Want};
use crate::rail::{self, Rail};

/// Every sequence comes in two shares, even when one rail carries both.
const NOTICES: usize = 2;

pub(crate) async fn run(devices: [&str; 2], mut control: Control, sequences: u64) -> Result<()> {
    let mut rails = rail::connect(devices, Access::REMOTE_WRITE, &mut control).await?;
    let mut free = FreePages::new();
    // For each sequence that is on its way: its pages, and the notices that have come.
    let mut awaited = HashMap::new();
    let (mut asked, mut checked, mut bytes) = (0, 0, 0);
    if sequences == 0 {
        control.send(&Note::Done).await?;
    }
    loop {
        while asked < sequences
            && let Some(pages) = free.take(fastrand::Rng::with_seed(asked).usize(1..=LONGEST))
        {
            awaited.insert(asked, (pages.clone(), 0));
            control.send(&Note::Want(Want { sequence: asked, pages })).await?;
            asked += 1;
        }
        match rail::wait(&mut rails, &mut control).await? {
            None => {}
            Some(Note::Failed { rail }) => {
                let receipt = rails.get(rail).context("there is no such rail")?.qp.receipt()?;
                control.send(&Note::Receipt(receipt)).await?;
            }
            Some(Note::Done) => break,
            Some(note) => bail!("the source said {note:?}"),
        }
        for rail in &mut rails {
            for sequence in notices(rail)? {
                let (pages, count) = awaited.get_mut(&sequence).context("a notice came twice")?;
                *count += 1;
                if *count < NOTICES {
                    continue;
                }
                check(&rail.cache, sequence, pages)?;
                bytes += pages.len() as u64 * PAGE;
                free.give_back(std::mem::take(pages));
                awaited.remove(&sequence);
                checked += 1;
                if checked == sequences {
                    control.send(&Note::Done).await?;
                }
            }
        }
    }
    println!("received {checked} sequences of {bytes} bytes in all, all intact");
    Ok(())
}

/// The sequences of which a share has arrived since the last call.
fn notices(rail: &mut Rail) -> Result<Vec<u64>> {
    let mut sequences = Vec::new();
    for completion in rail.cq.poll() {
        // A notice that a failure cuts short comes again on the other rail.
        if completion.as_ref().is_err_and(|error| error.is_flush()) {
            continue;
        }
        let message = completion?.into_message().context("only notices complete here")?;
        sequences.push(u64::from_le_bytes(rail.notices.bytes(&message).try_into()?));
        rail.notices.release(message);
    }
    Ok(sequences)
}

fn check(cache: &Region, sequence: u64, pages: &[u64]) -> Result<()> {
    for (page, want) in pages.iter().zip(contents(sequence)) {
        let got = cache.to_vec(page * PAGE, want.len())?;
        ensure!(got == want, "page {page} of sequence {sequence} is damaged");
    }
    Ok(())
}
