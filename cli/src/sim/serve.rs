//! `mlx5 sim serve`.

use std::fs::File;
use std::io::{self, LineWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::{Context, ensure};
use mlx5_sim::{Fabric, Function, LinkLayer, Profile, Record, VfioUserServer};
use serde_json::json;

use crate::Verdict;
use crate::output::Output;

const MAX_FUNCTIONS: usize = 64;
/// Lines that may wait for a slow reader before the functions do.
const BACKLOG: usize = 4096;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Where to listen, one path for each function
    #[arg(required = true, value_name = "SOCKET")]
    sockets: Vec<PathBuf>,
    /// The card: cx5 to cx8, or a file from `mlx5 caps --save`
    #[arg(long, default_value = "cx8")]
    profile: String,
    /// What the ports are attached to [default: as in the profile, which is ib for cx5 to cx8]
    #[arg(long)]
    link: Option<Link>,
    /// Log every command, WQE and CQE to standard error, decoded
    #[arg(long)]
    trace: bool,
    /// Write the bytes of every command and answer to FILE, as JSON lines
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Link {
    /// InfiniBand
    Ib,
    /// Ethernet, with RoCE
    Roce,
}

/// What a function's threads tell the main one.
enum News {
    Log(String),
    Command(serde_json::Value),
    Ended(io::Result<()>),
}

pub(crate) fn run(args: &Args, out: &mut Output) -> anyhow::Result<Verdict> {
    ensure!(
        args.sockets.len() <= MAX_FUNCTIONS,
        "a fabric is served with at most {MAX_FUNCTIONS} functions"
    );
    let profile = profile(args)?;
    let servers =
        args.sockets.iter().map(|path| listen(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let mut recording = args.record.as_deref().map(start_recording).transpose()?;

    let fabric = Fabric::threaded();
    let (sender, news) = mpsc::sync_channel(BACKLOG);
    let mut functions = Vec::new();
    for (index, (server, path)) in servers.into_iter().zip(&args.sockets).enumerate() {
        let function = fabric.add(profile.clone());
        observe(&function, index, args, sender.clone());
        functions.push(function.clone());
        let sender = sender.clone();
        thread::spawn(move || {
            let result = server.serve(&function);
            drop(server);
            _ = sender.send((index, News::Ended(result)));
        });
        writeln!(
            io::stderr(),
            "{index}: a model of {} listens on {}",
            profile.name(),
            path.display()
        )?;
    }

    let mut serving = functions.len();
    let mut fine = true;
    while serving > 0 {
        match news.recv()? {
            (index, News::Log(line)) => writeln!(io::stderr(), "{index}: {line}")?,
            (_, News::Command(command)) => {
                recording
                    .iter_mut()
                    .try_for_each(|file| writeln!(file, "{command}"))
                    .context("cannot record")?;
            }
            (index, News::Ended(result)) => {
                serving -= 1;
                if let Err(error) = result {
                    fine = false;
                    writeln!(io::stderr(), "{index}: the connection failed: {error}")?;
                }
            }
        }
    }
    // Or a function could wait, with the fabric locked, for room in the channel.
    drop(news);
    fine &= summarize(&functions, out)?;
    Ok(Verdict::fine_if(fine))
}

fn profile(args: &Args) -> anyhow::Result<Profile> {
    let profile = match args.profile.parse() {
        Ok(profile) => profile,
        Err(unknown) => File::open(&args.profile)
            .and_then(Profile::read)
            .with_context(|| format!("{unknown}; nor can it be read as a file"))?,
    };
    Ok(match args.link {
        Some(Link::Ib) => profile.with_link_layer(LinkLayer::InfiniBand),
        Some(Link::Roce) => profile.with_link_layer(LinkLayer::Ethernet),
        None => profile,
    })
}

fn listen(path: &Path) -> anyhow::Result<VfioUserServer> {
    ensure!(
        !path.exists(),
        "{} exists; if it is the socket of a server that was killed, remove it",
        path.display()
    );
    VfioUserServer::bind(path).with_context(|| format!("cannot listen on {}", path.display()))
}

fn start_recording(path: &Path) -> anyhow::Result<LineWriter<File>> {
    let mut file = LineWriter::new(
        File::create(path).with_context(|| format!("cannot create {}", path.display()))?,
    );
    writeln!(file, "{}", json!({"format": "mlx5-commands", "version": 1}))?;
    Ok(file)
}

/// Violations and refused commands are always logged, the rest on request.
fn observe(function: &Function, index: usize, args: &Args, sender: SyncSender<(usize, News)>) {
    let (trace, record_commands) = (args.trace, args.record.is_some());
    function.set_trace(move |record| {
        if trace || matches!(record, Record::Violation(_) | Record::Command { refusal: Some(_), .. }) {
            _ = sender.send((index, News::Log(record.to_string())));
        }
        if record_commands && let Record::Command { input, output, .. } = record {
            let command = json!({"function": index, "input": hex::encode(input), "output": hex::encode(output)});
            _ = sender.send((index, News::Command(command)));
        }
    });
}

/// Says what the clients left behind, and returns whether that is nothing.
fn summarize(functions: &[Function], out: &mut Output) -> io::Result<bool> {
    let mut clean = true;
    let mut reports = Vec::new();
    for (index, function) in functions.iter().enumerate() {
        let objects = function.objects();
        let violations: Vec<_> =
            function.take_violations().iter().map(ToString::to_string).collect();
        clean &= objects.is_empty() && violations.is_empty();
        if out.wants_json() {
            let objects: serde_json::Map<_, _> =
                objects.iter().map(|&(kind, count)| (kind.into(), count.into())).collect();
            reports.push(json!({"objects": objects, "violations": violations}));
        } else {
            let list: Vec<_> =
                objects.iter().map(|(kind, count)| format!("{kind} {count}")).collect();
            let left = if list.is_empty() { "none".into() } else { list.join(", ") };
            writeln!(out, "{index}: violations: {}; objects left: {left}", violations.len())?;
        }
    }
    if out.wants_json() {
        out.json(&json!({"functions": reports}))?;
    }
    Ok(clean)
}
