//! Any bytes, as what a peer sends to set up a connection.

#![no_main]

use mlx5::sim::{Fabric, Function, LinkLayer, Profile};
use mlx5::{Cq, Device, Endpoint, Error, Pd, QpBuilder, RemoteSlice};

thread_local! {
    static CARDS: [(Function, Pd); 2] = [LinkLayer::InfiniBand, LinkLayer::Ethernet].map(|link| {
        let function = Fabric::stepped(1).add(Profile::cx8().with_link_layer(link));
        let pd = Pd::new(&Device::on_sim(&function).unwrap()).unwrap();
        (function, pd)
    });
}

/// The driver may refuse a peer, but must not leave that to firmware.
fn approach(peer: &Endpoint, function: &Function, pd: &Pd) {
    let cq = Cq::new(pd.device(), 16).unwrap();
    let rc = QpBuilder::rc(pd, &cq).send_depth(2).create_send_only().unwrap();
    let (ud, _) = QpBuilder::ud(pd, &cq).send_depth(2).recv_depth(2).create().unwrap();
    let dc = QpBuilder::dc(pd, &cq).send_depth(2).create_initiator().unwrap();
    let refusals = [
        rc.connect(peer).err().map(|refused| refused.into_parts().0),
        ud.destination(peer).err(),
        dc.destination(peer).err(),
    ];
    for error in refusals.into_iter().flatten() {
        assert!(!matches!(error, Error::Command { .. }), "{error}: {:?}", function.last_refusal());
    }
    assert!(function.take_violations().is_empty());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(slice) = RemoteSlice::from_bytes(bytes) {
        assert_eq!(slice.to_bytes(), bytes);
        assert_eq!(slice.slice(0, slice.len()), Ok(slice));
        assert!(slice.slice(slice.len(), 0).is_ok() && slice.slice(1, slice.len()).is_err());
    }
    if let Ok(peer) = Endpoint::from_bytes(bytes) {
        assert_eq!(peer.to_bytes(), bytes);
        CARDS.with(|cards| cards.iter().for_each(|(function, pd)| approach(&peer, function, pd)));
    }
});
