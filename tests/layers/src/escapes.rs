//! What gets round the structure: `#[path]`, `include!` and `unsafe`.

use proc_macro2::{TokenStream, TokenTree};

use crate::{Files, place, spelling, tokens};

const LIST: &str = "tests/layers/unsafe.txt";

/// Calls `visit` with the tokens from each one on, and whether they lie in an attribute.
fn walk(stream: TokenStream, in_attribute: bool, visit: &mut impl FnMut(&[TokenTree], bool)) {
    let all: Vec<_> = stream.into_iter().collect();
    for (at, token) in all.iter().enumerate() {
        visit(&all[at..], in_attribute);
        if let TokenTree::Group(group) = token {
            let before = all[..at].iter().rev().map(spelling).find(|word| word != "!");
            walk(group.stream(), in_attribute || before.is_some_and(|word| word == "#"), visit);
        }
    }
}

/// Each `#[path]` or `include!` that names a file in another folder.
pub fn foreign_paths(files: &Files) -> Vec<String> {
    let mut found = Vec::new();
    for (file, text) in files {
        walk(tokens(file, text), false, &mut |rest, in_attribute| {
            let [word, mark, value, ..] = rest else { return };
            let named = match (&*spelling(word), &*spelling(mark), value) {
                ("path", "=", _) if in_attribute => value.to_string(),
                ("include", "!", TokenTree::Group(group)) => group.stream().to_string(),
                _ => return,
            };
            if (named.contains('/') || named.contains("..")) && !named.contains("\"OUT_DIR\"") {
                found.push(format!("{}: {named} is in another folder", place(file, word)));
            }
        });
    }
    found
}

/// The first `unsafe` of each file under a `src` folder that is not among the files and folders in
/// `allowed`, and each of those that has none.
pub fn stray_unsafe(files: &Files, allowed: &[&str]) -> Vec<String> {
    let (mut found, mut unused) = (Vec::new(), allowed.to_vec());
    for (file, text) in files.iter().filter(|(file, _)| file.iter().any(|part| part == "src")) {
        let mut first = None;
        walk(tokens(file, text), false, &mut |rest, _| {
            if matches!(&rest[0], TokenTree::Ident(word) if word == "unsafe") {
                first.get_or_insert_with(|| place(file, &rest[0]));
            }
        });
        let Some(first) = first else { continue };
        unused.retain(|name| !file.starts_with(name));
        if !allowed.iter().any(|name| file.starts_with(name)) {
            found.push(format!("{first}: has `unsafe`, but is not in {LIST}"));
        }
    }
    found.extend(unused.iter().map(|name| format!("{name}: is in {LIST}, but has no `unsafe`")));
    found
}
