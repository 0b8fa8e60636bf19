//! Compiles `layouts/`, and embeds its text for the tools.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let mut build = mlx5_codegen::Build::new().directory("layouts");
    if cfg!(feature = "stock") {
        build = build.directory("layouts/stock");
    }
    build.compile("layouts.rs");

    let mut sources = String::new();
    for path in build.paths()? {
        sources += &format!("({path:?}, include_str!({:?})),\n", path.canonicalize()?);
    }
    let out = env::var("OUT_DIR")?;
    Ok(fs::write(Path::new(&out).join("sources.rs"), format!("&[{sources}]"))?)
}
