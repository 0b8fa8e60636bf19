//! Two processes, each with a model of its own, run the same code against each other over UDP.

use std::error::Error;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use mlx5::prm::CqeSyndrome;
use mlx5::{
    Access, Completion, CompletionError, Cq, Device, Endpoint, Grh, Pd, QpBuilder, Region,
    RemoteSlice, Request,
};

/// Set in the second process, which is this test again with a socket for its standard input.
const SECOND: &str = "MLX5_TEST_SECOND_PROCESS";
const LEN: u64 = 300_001;

/// Gives the other process some bytes, and takes as many of its own.
fn swap(mut other: &UnixStream, mut bytes: Vec<u8>) -> Vec<u8> {
    other.write_all(&bytes).unwrap();
    other.read_exact(&mut bytes).unwrap();
    bytes
}

fn next(cq: &mut Cq) -> Result<Completion, CompletionError> {
    let start = Instant::now();
    loop {
        match cq.poll().next() {
            Some(outcome) => return outcome,
            None => thread::sleep(Duration::from_millis(1)),
        }
        assert!(start.elapsed() < Duration::from_secs(60), "no completion comes");
    }
}

fn pattern(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; LEN as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// One side of the exchange. If `outlive` is given, it waits for the other side's end.
fn converse(other: &UnixStream, outlive: Option<&mut dyn FnMut()>) -> Result<(), Box<dyn Error>> {
    let side = u64::from(outlive.is_some());
    let device = Device::open("sim,udp")?;
    let (pd, mut cq) = (Pd::new(&device)?, Cq::new(&device, 1024)?);
    let region = || Region::new(&pd, LEN as usize, Access::REMOTE);
    let [source, written, read, sent, word, datagram] = [(); 6].map(|()| region().unwrap());
    source.write(0, &pattern(side))?;

    let rc = QpBuilder::rc(&pd, &cq).ack_timeout(Duration::from_millis(500));
    let (rc, mut receives) = rc.create()?;
    let (mut ud, mut datagrams) = QpBuilder::ud(&pd, &cq).create()?;
    receives.post(sent.local(), 0)?;
    datagrams.post(datagram.local(), 0)?;
    let [to_rc, to_ud] = [rc.endpoint(), ud.endpoint()]
        .map(|ours| Endpoint::from_bytes(&swap(other, ours.to_bytes())).unwrap());
    let [to_source, to_written, to_word] = [&source, &written, &word]
        .map(|ours| RemoteSlice::from_bytes(&swap(other, ours.remote().to_bytes())).unwrap());
    let mut rc = rc.connect(&to_rc)?;
    swap(other, vec![0]);

    rc.post(Request::write(source.local(), to_written))?;
    rc.post(Request::read(read.local(), to_source))?;
    rc.post(Request::fetch_add(word.slice(8, 8)?, to_word.slice(0, 8)?, 5))?;
    rc.post(Request::send(source.local()).signalled())?;
    ud.post_to(&ud.destination(&to_ud)?, Request::send(source.slice(0, 101)?).signalled())?;
    for _ in 0..4 {
        next(&mut cq)?;
    }
    let theirs = pattern(1 - side);
    for region in [&written, &read, &sent] {
        assert!(region.to_vec(0, LEN as usize)? == theirs);
    }
    assert_eq!(word.to_vec(0, 8)?, 5_u64.to_ne_bytes());
    assert_eq!(datagram.to_vec(Grh::BYTES as u64, 101)?, theirs[..101]);
    swap(other, vec![0]);

    if let Some(outlive) = outlive {
        outlive();
        rc.post(Request::send(()))?;
        let syndrome = next(&mut cq).unwrap_err().syndrome();
        assert_eq!(syndrome, Some(CqeSyndrome::TRANSPORT_RETRY_EXC_ERR));
    }
    Ok(())
}

#[test]
fn rc_and_ud_cross_between_processes_until_one_ends() -> Result<(), Box<dyn Error>> {
    if env::var_os(SECOND).is_some() {
        return converse(&io::stdin().as_fd().try_clone_to_owned()?.into(), None);
    }
    let (ours, theirs) = UnixStream::pair()?;
    let mut second =
        Command::new(env::current_exe()?).env(SECOND, "1").stdin(OwnedFd::from(theirs)).spawn()?;
    converse(&ours, Some(&mut || assert!(second.wait().unwrap().success())))
}
