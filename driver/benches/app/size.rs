//! The bytes of code that one call of the data path adds to a program. It needs `nm`.
//!
//! Each function here is one such call and nothing else, with all its arguments known only at run
//! time. What the calls share, such as the general paths, is not counted.

use std::hint::black_box;
use std::process::Command;

use anyhow::{Context, Result};
use mlx5::{
    Completion, CompletionError, Cq, Dc, Destination, Inline, LocalSlice, PostError, Qp,
    RemoteSlice, Request, Srq,
};

macro_rules! sites {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {
        $(#[inline(never)] fn $name($($argument: $type),*) -> $result $body)*

        /// Also keeps the linker from dropping them.
        fn names() -> Vec<&'static str> {
            vec![$({ black_box($name as fn($($type),*) -> $result); stringify!($name) }),*]
        }
    };
}

type Posted = Result<(), PostError>;
/// A cookie, and whether the request is signalled.
type Tail = (u64, bool);

#[inline(always)]
fn with<O, P>(request: Request<O, P>, (cookie, signalled): Tail) -> Request<O, P> {
    request.cookie(cookie).signalled_if(signalled)
}

sites! {
    fn post_write(qp: &mut Qp, local: &LocalSlice, remote: &RemoteSlice, tail: Tail) -> Posted {
        qp.post(with(Request::write(*local, *remote), tail))
    }
    fn post_read(qp: &mut Qp, local: &LocalSlice, remote: &RemoteSlice, tail: Tail) -> Posted {
        qp.post(with(Request::read(*local, *remote), tail))
    }
    fn post_atomic(qp: &mut Qp, local: &LocalSlice, remote: &RemoteSlice, tail: Tail) -> Posted {
        qp.post(with(Request::fetch_add(*local, *remote, tail.0), tail))
    }
    fn post_send(qp: &mut Qp, local: &LocalSlice, tail: Tail) -> Posted {
        qp.post(with(Request::send(*local), tail))
    }
    fn post_inline(qp: &mut Qp, bytes: &[u8], tail: Tail) -> Posted {
        qp.post(with(Request::send(Inline(bytes)), tail))
    }
    fn post_slices(qp: &mut Qp, slices: &[LocalSlice], tail: Tail) -> Posted {
        qp.post(with(Request::send(slices), tail))
    }
    fn post_header_and_slice(qp: &mut Qp, bytes: &[u8], local: &LocalSlice, tail: Tail) -> Posted {
        qp.post(with(Request::send((Inline(bytes), *local)), tail))
    }
    fn post_dc(qp: &mut Qp<Dc>, to: &Destination<Dc>, local: &LocalSlice, tail: Tail) -> Posted {
        qp.post_to(to, with(Request::send(*local), tail))
    }
    fn post_receive(srq: &mut Srq, local: &LocalSlice, cookie: u64) -> Posted {
        srq.post(*local, cookie)
    }
    fn poll_cookies(cq: &mut Cq) -> u64 {
        cq.poll().take(16).map(|done| done.map_or(0, |done| done.cookie())).sum()
    }
    fn poll_whole(cq: &mut Cq) -> Option<Result<Completion, CompletionError>> {
        cq.poll().next()
    }
}

pub(super) fn run() -> Result<()> {
    let program = std::env::current_exe()?;
    let listing = Command::new("nm").args(["-CS", "--radix=d"]).arg(program).output();
    let listing = String::from_utf8(listing.context("cannot run nm")?.stdout)?;
    println!("call\tbytes");
    for name in names() {
        let symbol = format!("{}::{name}", module_path!());
        let line = listing.lines().find(|line| line.ends_with(&symbol)).context(symbol)?;
        println!("{name}\t{}", line.split(' ').nth(1).context("it has no size")?.parse::<u64>()?);
    }
    Ok(())
}
