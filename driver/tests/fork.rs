//! A child of `fork` leaves its parent's device alone.
//!
//! This is a program of its own, so that no other test holds a lock when it forks.

#![allow(unsafe_code)]

use std::time::Duration;

use mlx5::{Access, Cq, Device, Error, Inline, Pd, Qp, QpBuilder, Region, Request, Result};

fn connect() -> Result<(Qp, Cq, Region, Pd)> {
    let pd = Pd::new(&Device::open("sim")?)?;
    let cq = Cq::new(pd.device(), 256)?;
    let qp = QpBuilder::rc(&pd, &cq).create_send_only()?;
    let itself = qp.endpoint();
    Ok((qp.connect(&itself)?, cq, Region::new(&pd, 6, Access::REMOTE_WRITE)?, pd))
}

fn moves_data((qp, cq, memory, _): &mut (Qp, Cq, Region, Pd)) -> Result<bool> {
    // This write must not move the process to a copy of the page that the device knows.
    memory.write(0, b"by CPU")?;
    qp.post(Request::write(Inline(b"device"), memory.remote()).signalled())?;
    cq.wait(Some(Duration::from_secs(60)))?;
    Ok(cq.poll().next().transpose()?.is_some() && memory.to_vec(0, 6)? == b"device")
}

async fn wakes_a_task((qp, cq, memory, _): &mut (Qp, Cq, Region, Pd)) -> bool {
    let post = async { qp.post(Request::write((), memory.remote()).signalled()).unwrap() };
    let woken = tokio::select! {
        biased;
        () = tokio::time::sleep(Duration::from_secs(60)) => false,
        (ready, ()) = async { tokio::join!(biased; cq.ready(), post) } => ready.is_ok(),
    };
    woken && cq.poll().count() == 1
}

#[test]
fn a_child_may_drop_what_it_inherited_and_open_a_device_of_its_own() {
    let mut rig = connect().unwrap();
    assert!(moves_data(&mut rig).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    assert!(runtime.block_on(wakes_a_task(&mut rig)));
    // SAFETY: the child takes no lock that the driver's or the model's threads take.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let (qp, cq, _, pd) = &mut rig;
        let device = pd.device();
        let uses = [
            Pd::new(device).err(),
            qp.fail().err(),
            cq.wait(None).err(),
            device.health().err(),
            device.events().try_next().err(),
        ];
        let refused = uses.iter().all(|error| matches!(error, Some(Error::Forked)));
        drop(rig);
        let works = matches!(connect().and_then(|mut own| moves_data(&mut own)), Ok(true));
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!refused) + 2 * i32::from(!works)) }
    }

    assert!(moves_data(&mut rig).unwrap(), "while the child lives");
    let mut status = -1;
    // SAFETY: the call only writes the status.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert!(moves_data(&mut rig).unwrap(), "after the child has dropped everything");
    assert!(runtime.block_on(wakes_a_task(&mut rig)), "the CQ is still in the runtime's set");
}
