//! `mlx5 decode`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use mlx5_decode::{Decoder, Input, Options, QP_TYPES};

use crate::output::Output;
use crate::{Verdict, input, layouts};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// The log, as pasted; - is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Read bare hex or binary as `cqe`, `wqe` or the layout of this name
    #[arg(long = "as", value_name = "LAYOUT")]
    layout: Option<String>,
    /// The QP type of WQEs whose log does not give it
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = qp_type_names())]
    qp_type: Option<String>,
    #[command(flatten)]
    layouts: layouts::Args,
}

fn qp_type_names() -> Vec<&'static str> {
    QP_TYPES.iter().map(|(name, _)| *name).collect()
}

pub(crate) fn run(args: Args, out: &mut Output) -> Result<Verdict> {
    let schema = args.layouts.schema()?;
    let input = match args.layout {
        None => Input::Log,
        Some(name) if name.eq_ignore_ascii_case("cqe") => Input::Cqe,
        Some(name) if name.eq_ignore_ascii_case("wqe") => Input::Wqe,
        Some(name) => Input::Layout(layouts::find(&schema, &name)?.name.clone()),
    };
    let qp_type = args.qp_type.unwrap_or_default();
    let mut options = Options::new().input(input);
    if let Some((_, transport)) =
        QP_TYPES.iter().find(|(name, _)| name.eq_ignore_ascii_case(&qp_type))
    {
        options = options.transport(*transport);
    }

    let (name, file) = input::open(&args.file)?;
    let decoder = Decoder::with_layouts(schema);
    let found = match out.wants_json() {
        true => decoder.write_json(file, &options, out),
        false => decoder.write_text(file, &options, out),
    };
    Ok(Verdict::fine_if(found.context(name)?))
}
