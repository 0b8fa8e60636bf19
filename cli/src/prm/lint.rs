//! `mlx5 prm lint`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use mlx5_codegen::Finding;
use serde_json::{Value, json};

use crate::output::{Output, printable};
use crate::{Verdict, layouts};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A C header, a .prm file, `builtin`, or `-` for standard input
    #[arg(default_value = "-")]
    source: PathBuf,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Verdict> {
    let findings = findings(args)?;
    if out.wants_json() {
        out.json(&json!({"findings": findings.iter().map(finding_json).collect::<Value>()}))?;
    } else {
        for finding in &findings {
            let indent = if finding.follows.is_some() { "    " } else { "" };
            writeln!(out, "{indent}{}", printable(&finding.to_string()))?;
        }
        let following = findings.iter().filter(|finding| finding.follows.is_some()).count();
        let note =
            if following > 0 { "; the indented lines only follow from an earlier one" } else { "" };
        match findings.len() - following {
            0 => writeln!(out, "no findings")?,
            1 => writeln!(out, "1 finding{note}")?,
            causes => writeln!(out, "{causes} findings{note}")?,
        }
    }
    Ok(Verdict::fine_if(findings.is_empty()))
}

fn findings(args: &Args) -> Result<Vec<Finding>> {
    if args.source.as_path() == layouts::BUILTIN {
        return layouts::builtin().map(|_| Vec::new());
    }
    let source = layouts::read(&args.source)?;
    if source.is_prm() {
        return Ok(layouts::builtin()?.lint_dependent(&source)?);
    }
    Ok(layouts::header(&source, &args.source)?.lint())
}

pub(super) fn finding_json(finding: &Finding) -> Value {
    json!({
        "layout": finding.layout,
        "field": finding.field,
        "file": finding.location.file(),
        "line": finding.location.line(),
        "message": finding.message,
        "follows_line": finding.follows,
    })
}
