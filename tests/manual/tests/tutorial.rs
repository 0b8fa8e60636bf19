//! Follows `docs/tutorial.md`: runs each `cargo run` of the page as a process, and compares all that
//! it prints with what the page shows.
//!
//! The page's programs are compiled into this one, which becomes one of them if started by its name.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, ExitCode, Termination};
use std::time::Duration;
use std::{env, thread};

use mlx5_manual::PAGES;

/// A block's first line, which says where to save it, and its `main`.
type Program = (&'static str, fn() -> ExitCode);

include!(concat!(env!("OUT_DIR"), "/programs.rs"));

/// The name that Cargo gives the program.
fn name(&(title, _): &Program) -> &'static str {
    let file = title.strip_prefix("// src/").and_then(|file| file.strip_suffix(".rs"));
    file.expect("each block starts with its file's name")
        .strip_prefix("bin/")
        .unwrap_or("hello-rdma")
}

/// What is compared of an output: all but QP numbers, addresses and keys, which may differ.
fn words(output: &str) -> impl Iterator<Item = &str> {
    output.split(' ').map(|word| match word.strip_prefix("0x") {
        Some(digits) if digits.chars().take_while(char::is_ascii_hexdigit).count() > 2 => "0x",
        _ => word,
    })
}

/// One command of the page, while it runs.
struct Step {
    name: &'static str,
    shown: &'static str,
    child: Child,
    /// Both of its streams, as a terminal mixes them.
    output: BufReader<PipeReader>,
    printed: String,
}

impl Step {
    /// Starts the command of a transcript, and waits for its first line.
    fn start(transcript: &'static str) -> io::Result<Self> {
        let (command, shown) = transcript.split_once('\n').unwrap();
        let command = command.strip_prefix("$ cargo run --bin ").expect("it runs a program");
        let (name, arguments) = command.split_once(" -- ").unwrap_or((command, ""));
        assert!(PROGRAMS.iter().any(|it| self::name(it) == name), "there is no program `{name}`");
        let (reader, writer) = io::pipe()?;
        let child = (Command::new(env::current_exe()?).arg0(name))
            .args(arguments.split_whitespace())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (mut output, mut printed) = (BufReader::new(reader), String::new());
        output.read_line(&mut printed)?;
        Ok(Self { name, shown, child, output, printed })
    }

    fn finish(mut self) -> io::Result<()> {
        self.output.read_to_string(&mut self.printed)?;
        assert!(
            words(&self.printed).eq(words(self.shown)),
            "`{}` printed:\n{}",
            self.name,
            self.printed
        );
        assert_eq!(self.child.wait()?.success(), !self.shown.contains("error: "));
        Ok(())
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        _ = self.child.kill();
    }
}

fn main() -> io::Result<ExitCode> {
    let started_as = env::args().next().unwrap_or_default();
    if let Some((_, program)) = PROGRAMS.iter().find(|it| name(it) == started_as) {
        // A program that waits for ever must fail the test, and not hang it.
        thread::spawn(|| {
            thread::sleep(Duration::from_secs(120));
            process::exit(2)
        });
        return Ok(program());
    }

    // The page's addresses are fixed, so checkouts on one machine take turns.
    let path = env::temp_dir().join("mlx5-tutorial.lock");
    let turn = File::open(&path).or_else(|_| File::create(&path))?;
    turn.lock()?;
    let page = PAGES.iter().find(|page| page.path == "docs/tutorial.md").unwrap();
    let (mut server, mut ran) = (None, BTreeSet::new());
    for block in page.blocks.iter().filter(|block| block.tag == "console") {
        let step = Step::start(block.text)?;
        ran.insert(step.name);
        if step.name == "server" {
            assert!(server.replace(step).is_none(), "a server has no client");
        } else {
            step.finish()?;
            server.take().map(Step::finish).transpose()?;
        }
    }
    assert!(server.is_none(), "a server has no client");
    assert_eq!(ran, PROGRAMS.iter().map(name).collect());
    println!("the tutorial's programs print what it shows");
    Ok(ExitCode::SUCCESS)
}
