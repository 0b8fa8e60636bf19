//! The modules of a crate, with the names that each binds and the paths that each writes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::{Files, place, spelling, tokens};

/// The segments of a path. That of a module starts at the crate's root, whose own is empty.
pub(crate) type Segments = Vec<String>;

#[derive(Debug, Default)]
pub(crate) struct Module {
    /// In order of declaration.
    pub(crate) children: Vec<String>,
    /// The names of its items.
    pub(crate) defined: BTreeSet<String>,
    /// What its `use` lines bind, wherever in it they stand.
    pub(crate) bound: BTreeMap<String, Segments>,
    /// The paths before a `*`.
    pub(crate) globs: Vec<Segments>,
    /// Every path in it, with its file and line.
    pub(crate) paths: Vec<(Segments, String)>,
}

pub(crate) type Modules = BTreeMap<Segments, Module>;

const DEFINERS: [&str; 8] = ["const", "enum", "fn", "static", "struct", "trait", "type", "union"];

/// The modules of the crate whose `lib.rs` or `main.rs` is in `source`.
pub(crate) fn read(files: &Files, source: &Path) -> Modules {
    let mut reader = Reader { files, source, modules: Modules::new() };
    reader.file(&[]);
    reader.modules
}

struct Reader<'a> {
    files: &'a Files,
    source: &'a Path,
    modules: Modules,
}

impl Reader<'_> {
    fn module(&mut self, path: &[String]) -> &mut Module {
        self.modules.entry(path.to_vec()).or_default()
    }

    fn file(&mut self, module: &[String]) {
        let stem = self.source.join(module.join("/"));
        let names = match module {
            [] => [stem.join("lib.rs"), stem.join("main.rs")],
            _ => [stem.with_extension("rs"), stem.join("mod.rs")],
        };
        let (file, text) = names
            .iter()
            .find_map(|file| self.files.get_key_value(file))
            .unwrap_or_else(|| panic!("the module {} has no file of its name", stem.display()));
        self.scan(module, file, tokens(file, text));
    }

    fn scan(&mut self, module: &[String], file: &Path, stream: TokenStream) {
        let all: Vec<_> = stream.into_iter().collect();
        let words: Vec<_> = all.iter().map(spelling).collect();
        let word = |at: usize| words.get(at).map_or("", String::as_str);
        let is_name = |at: usize| matches!(all.get(at), Some(TokenTree::Ident(_)));
        self.module(module);
        let mut at = 0;
        while let Some(token) = all.get(at) {
            let previous = word(at.wrapping_sub(1));
            let mut next = at + 1;
            match token {
                // `pub(in …)` says who may import, and imports nothing.
                TokenTree::Group(_) if previous == "pub" && is_visibility(token) => {}
                TokenTree::Group(group) => self.scan(module, file, group.stream()),
                _ if !is_name(at) => {}
                _ if word(at) == "mod" && is_name(at + 1) => {
                    let child = [module, &words[at + 1..at + 2]].concat();
                    self.module(module).children.push(words[at + 1].clone());
                    match all.get(at + 2) {
                        Some(TokenTree::Group(body)) => self.scan(&child, file, body.stream()),
                        _ => self.file(&child),
                    }
                    next = at + 3;
                }
                _ if word(at) == "use" && word(at + 1) != "<" => {
                    next = (at..all.len()).find(|&end| word(end) == ";").unwrap_or(all.len());
                    use_tree(self.module(module), file, &[], &all[at + 1..next]);
                }
                _ if DEFINERS.contains(&previous) && word(at + 1) != ":"
                    || is_constant(&words, at) =>
                {
                    self.module(module).defined.insert(words[at].clone());
                }
                _ => {
                    let mut path = vec![words[at].clone()];
                    while word(next) == ":" && word(next + 1) == ":" && is_name(next + 2) {
                        path.push(words[next + 2].clone());
                        next += 3;
                    }
                    // A lone word in lower case is a variable, a field or a method, unless it is called.
                    let is_called =
                        previous != "." && (word(next) == "!" || is_arguments(all.get(next)));
                    if path.len() > 1 || is_called || word(at).starts_with(char::is_uppercase) {
                        self.module(module).paths.push((path, place(file, token)));
                    }
                }
            }
            at = next;
        }
    }
}

/// Whether the word at `at` is the `NAME` of `const NAME: …`, and not the start of `*const a::B`.
fn is_constant(words: &[String], at: usize) -> bool {
    let follows =
        at.checked_sub(1).is_some_and(|before| ["const", "static"].contains(&&*words[before]));
    follows && words.get(at + 2).is_none_or(|word| word != ":")
}

fn is_arguments(token: Option<&TokenTree>) -> bool {
    matches!(token, Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Parenthesis)
}

/// Not the tuple in `struct A(pub (B, C))`.
fn is_visibility(token: &TokenTree) -> bool {
    let TokenTree::Group(group) = token else { return false };
    group.stream().into_iter().next().is_some_and(|first| spelling(&first) == "in")
}

/// Records the leaves of what follows `use`, or of one branch of it.
fn use_tree(module: &mut Module, file: &Path, prefix: &[String], tree: &[TokenTree]) {
    let Some(last) = tree.last() else { return };
    let mut path = prefix.to_vec();
    let names = tree.iter().filter(|token| matches!(token, TokenTree::Ident(_))).map(spelling);
    path.extend(names.take_while(|word| word != "as"));
    if let TokenTree::Group(group) = last {
        let branches: Vec<_> = group.stream().into_iter().collect();
        for branch in branches.split(|token| spelling(token) == ",") {
            use_tree(module, file, &path, branch);
        }
        return;
    }
    match &*spelling(last) {
        "*" => module.globs.push(path.clone()),
        "self" => module.bound.extend(prefix.last().map(|name| (name.clone(), prefix.to_vec()))),
        name => module.bound.extend([(name.to_owned(), path.clone())]),
    }
    module.paths.push((path, place(file, last)));
}
