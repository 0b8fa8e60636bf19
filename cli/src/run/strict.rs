//! `--strict`: staying behind as the program's parent, to look at the findings of all its processes.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::mem::{self, MaybeUninit};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus};
use std::{io, ptr};

use anyhow::Context;

use super::folder::Folder;
use super::{say, set};

/// Runs the program, and ends this process as it ended. It returns only if the program does not start.
pub(super) fn supervise(command: &mut Command, folder: &Folder) -> anyhow::Result<io::Error> {
    let path = folder.own("findings");
    File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    set(command, "FINDINGS", &path);
    let status = run(command);
    let findings = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    _ = fs::remove_file(&path);
    let status = match status {
        Ok(status) => status,
        Err(error) => return Ok(error),
    };
    // A test runner may have kept the processes' own standard error to itself.
    let findings = String::from_utf8_lossy(&findings);
    if let Some(first) = findings.lines().next() {
        let count = findings.lines().count();
        say(format_args!("--strict fails the run for {count} finding(s). The first is: {first}"));
    }
    match (status.code(), status.signal()) {
        (Some(0), _) => process::exit(i32::from(!findings.is_empty())),
        (_, Some(signal)) => die_of(signal),
        (code, _) => process::exit(code.unwrap_or(1)),
    }
}

/// All signals but those that stop and continue a job, which must act on this process too.
fn forwarded() -> libc::sigset_t {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the first call fills the set in.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        for signal in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT] {
            libc::sigdelset(signals.as_mut_ptr(), signal);
        }
        signals.assume_init()
    }
}

fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let signals = forwarded();
    // SAFETY: a set is plain data, and the closure makes only calls that are safe after `fork`.
    unsafe {
        let mut before = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, &mut before);
        // If it were ignored, the child would leave no status.
        let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        command.pre_exec(move || {
            // The one signal that cannot be forwarded.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::signal(libc::SIGCHLD, on_child);
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
            Ok(())
        });
    }
    wait(command.spawn()?, &signals)
}

fn wait(mut child: Child, signals: &libc::sigset_t) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: the record is plain data, and the child's id is its own until it is waited for.
        unsafe {
            let mut about = mem::zeroed();
            let signal = libc::sigwaitinfo(signals, &mut about);
            // What the terminal sends has reached the program already.
            if signal > 0 && about.si_code <= libc::SI_USER {
                libc::kill(child.id() as libc::pid_t, signal);
            }
        }
    }
}

fn die_of(signal: i32) -> ! {
    // SAFETY: these calls take no memory but the set, which is plain data.
    unsafe {
        // The core that matters is the program's.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        let mut only = mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
        libc::raise(signal);
    }
    process::exit(128 + signal)
}
