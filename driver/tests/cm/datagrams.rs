//! Looking up UD services.

use mlx5::{Grh, Inline, QpBuilder, Request, cm};

use crate::*;

#[test]
fn a_ud_service_is_found_by_its_port_or_says_why_not() {
    for link in LINKS {
        let [client, mut server] = ends(link);
        let mut listener =
            Listener::bind_ud(server.pd.device(), address(server.pd.device(), 0)).unwrap();
        let asker = connector(&server, listener.local_addr()).private_data(&[3; 180]);
        let (mut ours, _) = QpBuilder::ud(&client.pd, &client.cq).create().unwrap();
        let builder = QpBuilder::ud(&server.pd, &server.cq);
        let (other_key, _) = builder.create().unwrap();
        let (theirs, mut receives) = builder.qkey(cm::QKEY).create().unwrap();
        receives.post(server.slice(0, 64), 0).unwrap();

        let mut ask = |answer: &dyn Fn(cm::Incoming<_>)| {
            both(|| asker.look_up(&ours), || answer(listener.wait(PATIENCE).unwrap().unwrap())).0
        };
        let refused = ask(&|incoming| incoming.reject(b"later").unwrap());
        assert_eq!(rejection(refused.unwrap_err()), (CmRejectReason::CONSUMER, "later".into()));
        let refused = ask(&|incoming: cm::Incoming<mlx5::Ud>| {
            assert!(incoming.accept(&other_key, b"").unwrap_err().to_string().contains("cm::QKEY"));
        });
        assert_eq!(rejection(refused.unwrap_err()).0, CmRejectReason::CONSUMER);
        let found = ask(&|incoming: cm::Incoming<mlx5::Ud>| {
            assert_eq!(incoming.private_data(), [3; 180]);
            incoming.accept(&theirs, &[4; 136]).unwrap();
        });
        let (destination, data) = found.unwrap();
        assert_eq!(data, [4; 136]);
        let nobody = connector(&server, address(server.pd.device(), 9)).look_up(&ours);
        assert_eq!(rejection(nobody.unwrap_err()).0, CmRejectReason::INVALID_SERVICE_ID);

        ours.post_to(&destination, Request::send(Inline(b"hello"))).unwrap();
        outcome(&mut server).unwrap();
        assert_eq!(server.bytes(Grh::BYTES as u64, 5), b"hello");
    }
}
