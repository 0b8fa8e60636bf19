//! `mlx5 run`: a program that was written for libibverbs and librdmacm, on this driver.
//!
//! The options reach the library of the crate `mlx5-verbs` in the environment variables that its
//! module `host` lists.

mod devices;
mod folder;
mod network;
mod strict;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};

use anyhow::Context;

use self::folder::Folder;
use crate::Verdict;

/// A model that reaches those of other processes, over loopback.
const DEFAULT: &str = "sim:cx8,udp";
const PREFIX: &str = "MLX5_RUN_";

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Exit status: the program's; 126 or 127 if it cannot be started; 2 for bad \
                        usage; with --strict, 1 for a violation or a leak."
)]
pub(crate) struct Args {
    /// A device for the program: mlx5_0, vfio:0000:3b:00.0, sim:cx5 to sim:cx8, or sim:FILE. May be
    /// repeated [default: sim:cx8,udp]
    ///
    /// A model takes options after commas. With udp it reaches the models of other processes, and
    /// with udp=ADDRESS it has that address.
    #[arg(short, long, value_name = "NAME")]
    device: Vec<String>,
    /// Fail if a process breaks a rule of the model, or exits without destroying its objects
    #[arg(long)]
    strict: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
    #[command(flatten)]
    network: network::Options,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<Verdict> {
    let library = mlx5_embed::shared_library!(mlx5_verbs)
        .context("this mlx5 was built for a target without shared libraries, which `run` needs")?;
    let default = [DEFAULT.to_owned()];
    let devices = devices::examine(if args.device.is_empty() { &default } else { &args.device })?;
    let folder = Folder::new()?;

    let mut command = Command::new(&args.program[0]);
    command.args(&args.program[1..]);
    // Those of an outer `mlx5 run`.
    let inherited = env::vars_os().map(|(name, _)| name);
    for name in inherited.filter(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes())) {
        command.env_remove(name);
    }
    args.network.apply(&mut command, devices.iter().any(|device| device.is_model))?;
    set(&mut command, "DEVICES", devices::list(&devices));
    let root = folder.stand_ins(&devices::stand_ins(&devices))?;
    set(&mut command, "ROOT", &root);
    if let (Some(path), true) = (env::var_os("PATH"), root.join("bin").exists()) {
        command.env("PATH", joined(root.join("bin"), path));
    }
    // A sanitizer's library wants to be the first.
    let preloaded = env::var_os("LD_PRELOAD").unwrap_or_default();
    command.env("LD_PRELOAD", joined(preloaded, folder.library(library)?));

    if args.device.is_empty() {
        say(format_args!("using the software model, {DEFAULT}, as mlx5_0"));
    }
    let error = match args.strict {
        true => strict::supervise(&mut command, &folder)?,
        false => command.exec(),
    };
    say(format_args!("cannot run {}: {error}", Path::new(&args.program[0]).display()));
    // As a shell does.
    process::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

fn set(command: &mut Command, name: &str, value: impl AsRef<OsStr>) {
    command.env(format!("{PREFIX}{name}"), value);
}

/// Two lists of paths as one.
fn joined(first: impl Into<OsString>, second: impl Into<OsString>) -> OsString {
    let lists = [first.into(), second.into()];
    Vec::from_iter(lists.into_iter().filter(|list| !list.is_empty())).join(OsStr::new(":"))
}

fn say(text: std::fmt::Arguments<'_>) {
    // The program may have been started without standard error.
    _ = io::stderr().write_all(format!("mlx5 run: {text}\n").as_bytes());
}
