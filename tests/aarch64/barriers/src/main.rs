//! Checks the memory barriers in its own aarch64 disassembly. `../run` feeds it that.
//!
//! Every path through a probe, and through the driver's functions that it calls, is spelled as a
//! word: `s` for a run of stores, and a capital for each barrier. The fast path of polling is
//! spelled without its calls, and with two loads from a CQE: `o` its ownership, `u` its user index.

mod probes;

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::{env, io};

/// The letters of the arguments: `udma_to_device_barrier`, `udma_from_device_barrier` and
/// `mmio_flush_writes`.
const LETTERS: [&str; 3] = ["T", "F", "W"];
/// As libmlx5's `post_send_db`: the WQE, the doorbell record, the register.
const DOORBELL: &str = "TsWsW";
/// A probe; the only company in which a barrier may appear; and what some path must contain.
const RULES: [(&str, &str, &str); 9] = [
    ("write", DOORBELL, "sTsWsW"),
    ("send_inline", DOORBELL, "sTsWsW"),
    ("batch", DOORBELL, "sTsWsW"),
    ("list", DOORBELL, "sTsWsW"),
    ("receive", "Ts", "sTs"),
    ("shared_receive", "Ts", "sTs"),
    ("poll", "F", "oFu"),
    ("end_poll", "Fs", "Fs"),
    ("arm", "WsW", "sWsW"),
];
/// Loops are followed until their words are this long.
const LONGEST: usize = 14;

type Words = BTreeSet<String>;

#[derive(Default)]
struct Program {
    barriers: Vec<String>,
    /// Names, by address.
    functions: BTreeMap<u64, String>,
    /// Mnemonics and operands, by address.
    code: BTreeMap<u64, (String, String)>,
    spelled: BTreeMap<u64, Words>,
    polling: bool,
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim(), 16).ok()
}

impl Program {
    fn read(&mut self, line: &str) -> Option<()> {
        if let Some((address, name)) = line.strip_suffix(">:").and_then(|l| l.split_once(" <")) {
            self.functions.insert(hex(address)?, name.into());
        } else {
            let (address, text) = line.split_once(":\t")?;
            let (mnemonic, operands) = text.split_once('\t').unwrap_or((text, ""));
            self.code.insert(hex(address)?, (mnemonic.into(), operands.into()));
        }
        Some(())
    }

    /// The words of the paths from `start` to a return.
    fn spell(&mut self, start: u64) -> Words {
        if let Some(words) = self.spelled.get(&start) {
            return words.clone();
        }
        // Ends recursion.
        self.spelled.insert(start, Words::new());
        let end = *self.functions.range(start + 1..).next().map_or(&u64::MAX, |(next, _)| next);
        let (mut words, mut seen) = (Words::new(), BTreeSet::new());
        let mut pending = vec![(start, String::new())];
        while let Some((at, word)) = pending.pop() {
            if at >= end || word.len() > LONGEST || !seen.insert((at, word.clone())) {
                continue;
            }
            let (mnemonic, operands) = self.code[&at].clone();
            let target =
                operands.split_once(" <").and_then(|(to, _)| hex(to.rsplit(' ').next()?));
            let inside = target.filter(|target| (start..end).contains(target));
            let join = |rest: &str| (word.clone() + rest).replace("ss", "s");
            match (&*mnemonic, inside) {
                ("ret", _) => _ = words.insert(word),
                ("brk" | "udf", _) => {}
                ("b", Some(target)) => pending.push((target, word)),
                ("b", None) => words.extend(self.call(target).iter().map(|rest| join(rest))),
                ("bl" | "blr", _) => {
                    pending.extend(self.call(target).iter().map(|rest| (at + 4, join(rest))));
                }
                // The cases of a jump table are not listed, so such a path is not followed.
                ("br", _) => {}
                ("adr" | "adrp", _) | (_, None) => {
                    pending.push((at + 4, join(self.letter(&mnemonic, &operands))));
                }
                (_, Some(target)) => pending.extend([(target, word.clone()), (at + 4, word)]),
            }
        }
        self.spelled.insert(start, words.clone());
        words
    }

    fn call(&mut self, target: Option<u64>) -> Words {
        let name = target.and_then(|at| self.functions.get(&at)).map_or("", String::as_str);
        match target {
            // These never return, so what follows the call is another path's.
            _ if ["panic", "_fail", "_error"].iter().any(|part| name.contains(part))
                && !name.contains("mlx5::") =>
            {
                Words::new()
            }
            Some(at) if name.contains("mlx5::") && !self.polling => self.spell(at),
            _ => [String::new()].into(),
        }
    }

    fn letter(&self, mnemonic: &str, operands: &str) -> &'static str {
        let text = format!("{mnemonic} {operands}");
        let loads = |start, end| self.polling && text.starts_with(start) && text.ends_with(end);
        match self.barriers.iter().position(|barrier| *barrier == text) {
            Some(index) => LETTERS[index],
            None if mnemonic.starts_with("st") && !operands.contains("[sp") => "s",
            None if loads("ldrb", "#63]") => "o",
            None if loads("ldr w", "#32]") => "u",
            None => "",
        }
    }
}

fn main() -> io::Result<ExitCode> {
    probes::keep();
    let barriers = env::args().skip(1).take(LETTERS.len()).collect();
    let mut program = Program { barriers, ..Program::default() };
    io::read_to_string(io::stdin())?.lines().for_each(|line| _ = program.read(line));

    let mut status = ExitCode::SUCCESS;
    for (probe, company, required) in RULES {
        program.polling = probe == "poll";
        let name = format!("barriers::probes::{probe}");
        let start = program.functions.iter().find(|(_, other)| **other == name).map(|(at, _)| *at);
        let words = start.map(|start| program.spell(start)).unwrap_or_default();
        let stray = |word: &&String| {
            word.contains("ou") || word.replace(company, "").contains(char::is_uppercase)
        };
        let strays = Vec::from_iter(words.iter().filter(stray));
        if strays.is_empty() && words.iter().any(|word| word.contains(required)) {
            println!("ok: {probe} has {required}");
        } else {
            println!(
                "FAILED: {probe} should have {required}; it has {words:?}, of which {strays:?} are wrong"
            );
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
