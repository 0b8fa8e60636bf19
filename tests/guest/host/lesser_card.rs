//! Prints the profile of a built-in card that lacks some general capabilities, that makes no key
//! over a umem, and that has several GIDs on InfiniBand.
//!
//! Usage: lesser_card CARD [CAPABILITY]...

use std::{env, io};

use anyhow::{Context, Result};
use mlx5_prm::{CapType, CmdHcaCap, Layout};
use mlx5_sim::{Profile, Quirk};

fn main() -> Result<()> {
    let mut args = env::args().skip(1);
    let profile: Profile = args.next().context("no card was named")?.parse()?;
    let (current, maximum) = profile.page(CapType::GENERAL).context("no general page")?;
    let mut pages = [current.to_array(), maximum.to_array()];
    for name in args {
        let field =
            CmdHcaCap::INFO.field(&name).with_context(|| format!("no capability {name}"))?;
        for page in &mut pages {
            field.write(page, 0).context("not a number")?;
        }
    }
    let profile = profile.with_quirk(Quirk::NoUmemKeys).with_quirk(Quirk::AliasGuids);
    Ok(profile.with_page(CapType::GENERAL, &pages[0], &pages[1]).write(io::stdout())?)
}
