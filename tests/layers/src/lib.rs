//! Checks that the source keeps to its layers. The rules are in `docs/architecture.md`.
//!
//! The checks read tokens, not syntax, so they see into macros and behind every `cfg`.

mod escapes;
mod imports;
mod modules;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use escapes::{foreign_paths, stray_unsafe};
pub use imports::{Order, layering};
use proc_macro2::{TokenStream, TokenTree};

/// The text of Rust files, by their paths from the top of the repository.
pub type Files = BTreeMap<PathBuf, String>;

/// Every Rust file under `top`, but for those in hidden folders and in Cargo's output.
///
/// # Errors
///
/// If a folder or file cannot be read, or a Rust file is not UTF-8.
pub fn read(top: &Path) -> io::Result<Files> {
    let (mut files, mut folders) = (Files::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(top.join(&folder))? {
            let entry = entry?;
            let (name, path) = (entry.file_name(), folder.join(entry.file_name()));
            let is_output = || name == "target" || entry.path().join("CACHEDIR.TAG").exists();
            if entry.file_type()?.is_dir() {
                folders.extend(
                    (!name.to_string_lossy().starts_with('.') && !is_output()).then_some(path),
                );
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                files.insert(path, fs::read_to_string(entry.path())?);
            }
        }
    }
    Ok(files)
}

fn tokens(file: &Path, text: &str) -> TokenStream {
    text.parse().unwrap_or_else(|error| panic!("{} is not Rust: {error}", file.display()))
}

/// A word without its `r#`, or a punctuation mark. Anything else is empty.
fn spelling(token: &TokenTree) -> String {
    match token {
        TokenTree::Ident(word) => word.to_string().trim_start_matches("r#").to_owned(),
        TokenTree::Punct(mark) => mark.to_string(),
        TokenTree::Group(_) | TokenTree::Literal(_) => String::new(),
    }
}

fn place(file: &Path, token: &TokenTree) -> String {
    format!("{}:{}", file.display(), token.span().start().line)
}
