//! `mlx5 prm import`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::lint::finding_json;
use crate::output::Output;
use crate::{Verdict, layouts};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A C header, or `-` for standard input
    #[arg(default_value = "-")]
    header: PathBuf,
    /// The layouts to write, with those they contain (by default, all)
    #[arg(value_name = "LAYOUT")]
    names: Vec<String>,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Verdict> {
    let source = layouts::read(&args.header)?;
    ensure!(!source.is_prm(), "{} is not a C header", source.name());
    let header = layouts::header(&source, &args.header)?;
    layouts::warn(header.unread());
    let names = args.names.iter().map(|name| Ok(&*layouts::find(header.schema(), name)?.name));
    let import = header.import(&names.collect::<Result<Vec<_>>>()?)?;
    layouts::warn(&import.omissions);

    let omissions = header.unread().iter().chain(&import.omissions);
    if out.wants_json() {
        out.json(&json!({"prm": import.text, "omissions": omissions.map(finding_json).collect::<Value>()}))?;
    } else {
        for omission in &import.omissions {
            // Escaped, so that nothing from the header can end the comment.
            writeln!(
                out,
                "// Line {}: {}",
                omission.location.line(),
                omission.message.escape_default()
            )?;
        }
        writeln!(
            out,
            "{}{}",
            if import.omissions.is_empty() { "" } else { "\n" },
            import.text.trim_end()
        )?;
    }
    Ok(Verdict::Fine)
}
