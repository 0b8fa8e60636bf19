//! The control path on the model: errors, events, refused commands, and fitting in at a site.

#![allow(unsafe_code)]

mod errors;
mod events;
mod extremes;
mod handshakes;
mod many_peers;
mod neighbours;
mod refusals;
mod site;

use mlx5::sim::{Profile, Quirk};
use mlx5::{Inline, Qp, Request};
use mlx5_testkit::rig::{End, run_out};

fn cx8_with(quirk: Quirk) -> Profile {
    Profile::cx8().with_quirk(quirk)
}

/// Whether a write from `qp`, which is `near`'s, gets to `far`.
fn reaches(qp: &mut Qp, near: &mut End, far: &End) -> bool {
    far.memory.write(0, &[0; 5]).unwrap();
    qp.post(Request::write(Inline(b"hello"), far.remote(0, 5)).signalled()).unwrap();
    run_out(near.watch.0.fabric());
    let [outcome] = &near.outcomes()[..] else { panic!("the write must complete once") };
    assert_eq!(outcome.is_ok(), far.bytes(0, 5) == b"hello");
    outcome.is_ok()
}
