//! The parts of the benchmark, and the table of instruction counts.

mod copy;
mod lending;
mod polls;
mod posts;
mod receives;
mod rig;
mod scale;
mod sharing;
mod size;

use anyhow::{Context, Result, bail};

use self::rig::Row;

pub(crate) fn run() -> Result<()> {
    let (flags, mut parts): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word.starts_with("--"));
    if parts.is_empty() {
        parts.push("counts".into());
    }
    for part in parts {
        match part.as_str() {
            "counts" => counts(flags.iter().find_map(|flag| flag.strip_prefix("--against=")))?,
            "copy" => copy::run()?,
            "scale" => scale::run()?,
            "size" => size::run()?,
            "sharing" => sharing::run()?,
            "sleep" => lending::sleep()?,
            _ => bail!("`{part}` is not counts, copy, scale, size, sharing or sleep"),
        }
    }
    Ok(())
}

/// Prints a line for each workload, with tabs between its columns.
fn counts(peer_file: Option<&str>) -> Result<()> {
    let peer = peer_file.map(|file| std::fs::read_to_string(file).context(file.to_owned()));
    let peer = peer.transpose()?.unwrap_or_default();
    println!("workload\tinstructions\tsfence\tlocked\tlibmlx5");
    for Row { name, peer_name, counts, operations } in
        [posts::rows()?, polls::rows()?, receives::rows()?, lending::rows()?].concat()
    {
        let each = |total: u64| total as f64 / operations as f64;
        println!(
            "{name}\t{:.1}\t{:.2}\t{:.2}\t{}",
            each(counts.instructions),
            each(counts.sfence),
            each(counts.locked),
            best_of_libmlx5(&peer, peer_name).map_or(String::new(), |count| format!("{count:.1}")),
        );
    }
    Ok(())
}

/// The better of its two APIs, from what `peer_real` printed.
fn best_of_libmlx5(output: &str, workload: &str) -> Option<f64> {
    let count = |line: &str| {
        let mut words = line.strip_prefix(workload)?.split_whitespace();
        matches!(words.next()?, "classic" | "extended").then(|| words.next()?.parse().ok())?
    };
    output.lines().filter_map(count).reduce(f64::min)
}
