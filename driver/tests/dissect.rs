//! Has Wireshark's dissector read a capture of the driver's own connection manager.
//!
//! `cargo test -p mlx5 --test dissect` needs Debian's `tshark`.

use std::collections::BTreeSet;
use std::fs::File;
use std::process::Command;
use std::thread;
use std::time::Duration;

use mlx5::cm::{self, Connector, Event, Listener};
use mlx5::sim::{Fabric, LinkLayer, Profile};
use mlx5::{Cq, Endpoint, Mtu, OpenOptions, Pd, QpBuilder, Result};

/// Writes every kind of message to `path`. Gives the two ends that connect, and the client's port.
fn capture(path: &str) -> Result<([Endpoint; 2], u16)> {
    let fabric = Fabric::threaded();
    fabric.start_capture(File::create(path).unwrap()).unwrap();
    let functions =
        [(); 2].map(|()| fabric.add(Profile::cx8().with_link_layer(LinkLayer::Ethernet)));
    let open = |n: usize| -> Result<_> {
        let options = OpenOptions::new().ip_address([192, 0, 2, 1 + n as u8].into());
        let device = options.on_sim(&functions[n])?;
        Ok((Pd::new(&device)?, Cq::new(&device, 1024)?))
    };
    let (client, server, address) = (open(0)?, open(1)?, "192.0.2.2:7471".parse().unwrap());
    let mut listener = Listener::bind(server.0.device(), address)?;
    let mut service = Listener::bind_ud(server.0.device(), address)?;
    let connector = Connector::new(address).private_data(b"ask").timeout(Duration::from_secs(17));
    let ours = QpBuilder::rc(&client.0, &client.1)
        .mtu(Mtu::Bytes512)
        .read_depth(4)
        .retries(5)
        .rnr_retries(3)
        .service_level(2)
        .traffic_class(98)
        .flow_label(0xabcde)
        .hop_limit(33)
        .ack_timeout(Duration::from_millis(60))
        .create_send_only()?;
    let theirs = QpBuilder::rc(&server.0, &server.1).rnr_retries(6).create_send_only()?;
    let (asker, _) = QpBuilder::ud(&client.0, &client.1).create()?;
    let (found, _) = QpBuilder::ud(&server.0, &server.1).qkey(cm::QKEY).create()?;

    let ends = thread::scope(|scope| -> Result<_> {
        let asking = scope.spawn(|| -> Result<_> {
            connector.look_up(&asker)?;
            let (_, ours) = connector.connect(ours).unwrap_err().into_parts();
            let (qp, mut connection) = connector.connect(ours)?;
            connection.disconnect()?;
            connection.wait(None)?;
            Ok((qp.endpoint(), connection.local_addr().port()))
        });
        service.wait(None)?.unwrap().accept(&found, b"")?;
        let slow = listener.wait(None)?.unwrap();
        // The request is repeated, and its receipt acknowledged.
        let before = functions[1].traffic().packets;
        while functions[1].traffic().packets < before + 2 {
            thread::sleep(Duration::from_millis(10));
        }
        slow.reject(b"no")?;
        let (qp, mut connection) = listener.wait(None)?.unwrap().accept(theirs, b"yes")?;
        while connection.wait(None)? == Some(Event::Established) {}
        let (ours, port) = asking.join().unwrap()?;
        Ok(([ours, qp.endpoint()], port))
    });
    fabric.finish_capture().unwrap();
    ends
}

/// Fields of the InfiniBand dissector, for each packet that passes a filter.
fn tshark(path: &str, filter: &str, fields: &str) -> Vec<String> {
    let output = Command::new("tshark")
        .args(["-nr", path, "-Y", filter, "-Tfields", "-Eseparator=/s", "-Eoccurrence=f"])
        .args(fields.split_whitespace().map(|field| format!("-einfiniband.{field}")))
        .output()
        .expect("tshark");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}

#[test]
fn tshark_finds_every_message_with_its_fields_and_nothing_malformed() {
    let path = format!("{}/cm.pcap", env!("CARGO_TARGET_TMPDIR"));
    let ([client, server], port) = capture(&path).unwrap();
    let sound = "!_ws.malformed && !_ws.expert && infiniband.mad.mgmtclass == 7";
    assert_eq!(tshark(&path, &format!("!({sound})"), "bth.opcode"), [""; 0]);
    let kinds = tshark(&path, sound, "mad.attributeid bth.destqp deth.srcqp deth.q_key");
    let expected =
        (0x10..=0x18).map(|kind| format!("{kind:#06x} 0x000001 0x00000001 0x0000000080010000"));
    assert_eq!(BTreeSet::from_iter(kinds), expected.collect());

    // Each field of the last message of a kind, as a number or else as the start of a text.
    let check = |kind: u16, expected: &[(&str, &dyn ToString)]| {
        let fields = String::from_iter(expected.iter().map(|(field, _)| format!("cm.{field} ")));
        let found = tshark(&path, &format!("infiniband.mad.attributeid == {kind}"), &fields);
        let found = Vec::from_iter(found.last().unwrap().split(' '));
        assert_eq!(found.len(), expected.len());
        for (found, (field, expected)) in found.into_iter().zip(expected) {
            let expected = expected.to_string();
            match found.strip_prefix("0x").map(|hex| u64::from_str_radix(hex, 16).unwrap()) {
                Some(number) => assert_eq!(number.to_string(), expected, "{field}"),
                None => assert!(found.starts_with(&expected), "{field} is {found}"),
            }
        }
    };
    // A message's PSN is the first that the other end sends.
    check(
        0x10,
        &[
            ("req.serviceid.protocol", &6),
            ("req.serviceid.dport", &7471),
            ("req.localqpn", &client.number),
            ("req.startpsn", &server.psn),
            ("req.responderres", &4),
            ("req.initdepth", &4),
            ("req.remoteresptout", &18),
            ("req.localresptout", &18),
            ("req.maxcmretr", &15),
            ("req.transpsvctype", &0),
            ("req.retrcount", &5),
            ("req.rnrretrcount", &3),
            ("req.pkey", &0xffff),
            ("req.pppmtu", &2),
            ("req.prim_locallid", &0xffff),
            ("req.prim_localgid_ipv4", &"192.0.2.1"),
            ("req.prim_remotegid_ipv4", &"192.0.2.2"),
            // Wireshark 4.0 shows only 12 of the flow label's 20 bits, so that is left out.
            ("req.prim_tfcclass", &98),
            ("req.prim_hoplim", &33),
            ("req.prim_sl", &2),
            ("req.prim_localacktout", &14),
            ("req.ip_cm.ipv", &4),
            ("req.ip_cm.sport", &port),
            ("req.ip_cm.sip4", &"192.0.2.1"),
            ("req.ip_cm.dip4", &"192.0.2.2"),
            ("req.ip_cm.private", &"61736b00"),
        ],
    );
    check(0x12, &[("rej.msgrej", &0), ("rej.reason", &28), ("rej.private", &"6e6f00")]);
    check(
        0x13,
        &[
            ("rep.localqpn", &server.number),
            ("rep.startpsn", &client.psn),
            ("rep.respres", &4),
            ("rep.initdepth", &4),
            ("rep.tgtackdelay", &16),
            ("rep.rnrretrcount", &6),
            ("rep.private", &"79657300"),
        ],
    );
    check(0x15, &[("req.remoteqpneecn", &server.number)]);
}
