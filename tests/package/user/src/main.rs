//! Moves a layout of its own between two models, and runs a command of its own.

use mlx5::prm::{QpState, u24};
use mlx5::{Access, Cq, Device, Inline, Pd, QpBuilder, Region, Request, raw};

#[allow(dead_code)]
mod own {
    include!(concat!(env!("OUT_DIR"), "/own.rs"));
}

fn main() -> mlx5::Result<()> {
    let (near, far) = (Pd::new(&Device::open("sim")?)?, Pd::new(&Device::open("sim:cx5")?)?);
    let (mut cq, far_cq) = (Cq::new(near.device(), 256)?, Cq::new(far.device(), 256)?);
    let a = QpBuilder::rc(&near, &cq).create_send_only()?;
    let b = QpBuilder::rc(&far, &far_cq).create_send_only()?;
    let (to_a, to_b) = (a.endpoint(), b.endpoint());
    let (mut a, b) = (a.connect(&to_b)?, b.connect(&to_a)?);

    let command = own::PeekIn::new().with_queue(u24::new(a.number()));
    // SAFETY: a query changes nothing.
    let answer = unsafe { raw::query(&a, &command) }?;
    assert_eq!((answer.state(), answer.peer().value()), (QpState::RTS, b.number()));

    let target = Region::new(&far, own::PeekIn::BYTES, Access::REMOTE_WRITE)?;
    a.post(Request::write(Inline(&command.to_array()), target.remote()).signalled())?;
    cq.wait(None)?;
    cq.poll().next().expect("the write has completed")?;
    assert_eq!(target.to_vec(0, own::PeekIn::BYTES)?, command.to_array());
    Ok(())
}
