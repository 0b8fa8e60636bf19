//! The crate that `docs/bring-up.md` ends with.

use mlx5::{CapabilitySet, Device};
use mlx5_prm::CapType;
use mlx5_prm::zerocopy::FromBytes;

include!(concat!(env!("OUT_DIR"), "/layouts.rs"));

/// How many paths the device can spray packets over, if it can spray.
///
/// # Errors
///
/// If the device does not give its page of RoCE capabilities.
pub fn spray_paths(device: &Device) -> mlx5::Result<Option<u64>> {
    let page = device.capability_page(CapType::ROCE, CapabilitySet::Current)?;
    let (roce, _) = RoceCap::ref_from_prefix(&page).expect("a layout is shorter than its page");
    Ok(roce.packet_spray().then(|| roce.log_max_spray_paths().count()))
}

#[test]
fn the_new_card_sprays_and_the_old_one_does_not() -> mlx5::Result<()> {
    assert_eq!(spray_paths(&Device::open("sim:card.json")?)?, Some(8));
    assert_eq!(spray_paths(&Device::open("sim:cx8,roce")?)?, None);
    Ok(())
}
