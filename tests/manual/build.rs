//! Reads every Markdown page of the checkout. It writes what it finds as data for the library, and
//! the Rust blocks as the source of one test program.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// Its blocks are programs that talk to each other, so they have a test of their own.
const TUTORIAL: &str = "docs/tutorial.md";

#[derive(Debug)]
struct Block {
    line: usize,
    tag: String,
    text: String,
}

#[derive(Default)]
struct Page {
    blocks: Vec<Block>,
    headings: Vec<String>,
    links: Vec<String>,
}

/// Adds the pages in and below `folder`, but for those in hidden folders and in Cargo's output.
fn find(top: &Path, folder: &Path, pages: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(top.join(folder)).expect("the checkout can be read") {
        let entry = entry.expect("the checkout can be read");
        let (name, path) = (entry.file_name(), folder.join(entry.file_name()));
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            let is_output = name == "target" || entry.path().join("CACHEDIR.TAG").exists();
            if !is_output && !name.to_string_lossy().starts_with('.') {
                find(top, &path, pages);
            }
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
}

fn parse(source: &str) -> Page {
    let (mut page, mut text) = (Page::default(), String::new());
    for (event, range) in Parser::new_ext(source, Options::ENABLE_TABLES).into_offset_iter() {
        match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                let tag = match kind {
                    CodeBlockKind::Fenced(tag) => tag.to_string(),
                    CodeBlockKind::Indented => String::new(),
                };
                let line = source[..range.start].matches('\n').count() + 1;
                page.blocks.push(Block { line, tag, text: String::new() });
                text.clear();
            }
            Event::End(TagEnd::CodeBlock) => {
                page.blocks.last_mut().expect("it has started").text = text.clone();
            }
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::End(TagEnd::Heading(_)) => page.headings.push(text.clone()),
            Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                page.links.push(dest_url.to_string());
            }
            Event::Text(more) | Event::Code(more) => text += &more,
            _ => {}
        }
    }
    page
}

/// A module whose `run` is the block's `main`, or else has the block as its body.
///
/// Each is a file of its own, in which the block has the line numbers that it has in the page.
fn module(out: &Path, name: &str, block: &Block) -> String {
    let (padding, text) = ("\n".repeat(block.line), &block.text);
    let source = if text.contains("fn main(") {
        format!("{padding}{text}pub fn run() -> impl std::process::Termination {{ main() }}")
    } else {
        let result = "std::result::Result<(), Box<dyn std::error::Error>>";
        format!("pub fn run() -> {result} {{{padding}{text}Ok(()) }}")
    };
    let file = out.join(format!("{name}.rs"));
    fs::write(&file, source).expect("Cargo's folder can be written");
    let allowed = "unused, unsafe_code, unreachable_pub, clippy::all, clippy::restriction";
    format!("#[allow({allowed})] mod {name} {{ include!({file:?}); }}\n")
}

fn main() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo runs this"));
    let mut paths = Vec::new();
    find(&top, Path::new(""), &mut paths);
    paths.sort();
    // A new page comes in `docs` or with a new crate. A fresh build, as in CI, finds it anywhere.
    for path in paths.iter().map(PathBuf::as_path).chain(["docs", "Cargo.toml"].map(Path::new)) {
        println!("cargo::rerun-if-changed={}", top.join(path).display());
    }

    let [mut pages, mut tests, mut programs, mut table] = [const { String::new() }; 4];
    for path in paths {
        let source = fs::read_to_string(top.join(&path)).expect("a page is UTF-8");
        let Page { blocks, headings, links } = parse(&source);
        let stem = path.to_string_lossy().to_lowercase();
        let stem = stem.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        for block in blocks.iter().filter(|block| block.tag == "rust") {
            let name = format!("{stem}_{}", block.line);
            let module = module(&out, &name, block);
            if path == Path::new(TUTORIAL) {
                programs += &module;
                let title = block.text.lines().next().unwrap_or_default();
                writeln!(table, "({title:?}, || {name}::run().report()),").unwrap();
            } else {
                let result = "impl std::process::Termination";
                writeln!(tests, "{module}#[test] fn {name}() -> {result} {{ {name}::run() }}")
                    .unwrap();
            }
        }
        let lists = format!("blocks: &{blocks:?}, headings: &{headings:?}, links: &{links:?}");
        writeln!(pages, "Page {{ path: {path:?}, {lists} }},").unwrap();
    }
    programs += &format!("const PROGRAMS: &[Program] = &[{table}];");
    let pages = format!("&[{pages}]");
    for (name, source) in [("pages.rs", pages), ("blocks.rs", tests), ("programs.rs", programs)] {
        fs::write(out.join(name), source).expect("Cargo's folder can be written");
    }
}
