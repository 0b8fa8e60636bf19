//! The file that an argument names.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};

/// The file, or standard input for `-`, with its name for messages.
pub(crate) fn open(path: &Path) -> Result<(String, Box<dyn Read>)> {
    if path == "-" {
        return Ok(("standard input".into(), Box::new(io::stdin().lock())));
    }
    let name = path.display().to_string();
    let file = File::open(path).with_context(|| name.clone())?;
    Ok((name, Box::new(file)))
}
