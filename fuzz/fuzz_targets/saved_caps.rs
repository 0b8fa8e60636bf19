//! Any text, as a saved card. The driver must start on the model of it, or say why not.

#![no_main]

use mlx5::sim::{Fabric, Profile};
use mlx5::{Access, Bytes, Cq, Device, Pd, QpBuilder, Region, Request, SrqBuilder};

fn send_to_self(device: &Device, fabric: &Fabric) -> mlx5::Result<()> {
    let (pd, mut cq) = (Pd::new(device)?, Cq::new(device, 64)?);
    let region = Region::new(&pd, 64, Access::empty())?;
    let inbox = SrqBuilder::new(&pd, &cq, 4).create_inbox(Bytes::new(64))?;
    let qp = QpBuilder::rc(&pd, &cq).send_depth(4).create_on(&inbox)?;
    let itself = qp.endpoint();
    let mut qp = qp.connect(&itself)?;
    qp.post(Request::send(region.local()).signalled())?;
    fabric.run_until_idle();
    assert!(cq.poll().count() <= 2);
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(card) = Profile::read(bytes) else { return };
    let mut written = Vec::new();
    card.write(&mut written).unwrap();
    assert_eq!(Profile::read(&written[..]).unwrap(), card);

    let fabric = Fabric::stepped(1);
    let outcome =
        Device::on_sim(&fabric.add(card)).and_then(|device| send_to_self(&device, &fabric));
    assert!(outcome.err().is_none_or(|error| !error.to_string().is_empty()));
});
