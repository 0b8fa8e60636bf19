//! A child of `fork` leaves its parent's device alone.

use mlx5::{Error, Inline, Pd, Request};

use crate::Loop;

#[test]
fn a_child_may_drop_what_it_inherited_but_not_use_it() {
    let mut rig = Loop::stepped();
    // SAFETY: the child takes no lock but the allocator's, which `fork` leaves usable.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let uses = [Pd::new(rig.device()).err(), rig.qp.fail().err(), rig.device().health().err()];
        let refused = uses.iter().all(|error| matches!(error, Some(Error::Forked)));
        // A command would fault here, as the command queue is not inherited.
        std::mem::forget(rig.function.clone());
        drop(rig);
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!refused)) }
    }

    // The parent's write does not move it to a copy of the page that the device knows.
    rig.memory.write(0, b"parent").unwrap();
    rig.qp.post(Request::write(Inline(b"device"), rig.memory.remote()).signalled()).unwrap();
    assert_eq!(rig.completions().len(), 1);
    assert_eq!(rig.memory.to_vec(0, 6).unwrap(), b"device");

    let mut status = -1;
    // SAFETY: the call only writes the status.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}
