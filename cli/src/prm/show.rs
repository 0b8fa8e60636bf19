//! `mlx5 prm show`.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::output::Output;
use crate::{Verdict, layouts};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A .prm file or `builtin`
    #[arg(default_value = layouts::BUILTIN)]
    source: String,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Verdict> {
    let schema = layouts::load(Path::new(&args.source))?;
    if out.wants_json() {
        let layouts = schema.layouts().iter().map(|layout| {
            let fields = layout.named_fields().map(|field| json!({"name": field.name, "bit_offset": field.offset, "bit_width": field.width}));
            json!({"name": layout.name, "bits": layout.bits, "fields": fields.collect::<Vec<_>>()})
        });
        out.json(&json!({"layouts": layouts.collect::<Vec<_>>()}))?;
    } else {
        for layout in schema.layouts() {
            writeln!(out, "{}: {:#x} bits", layout.name, layout.bits)?;
            out.table(
                "  ",
                layout.named_fields().map(|field| {
                    [format!("{:#x}", field.offset), field.width.to_string(), field.name.clone()]
                }),
            )?;
        }
    }
    Ok(Verdict::fine_if(!schema.layouts().is_empty()))
}
