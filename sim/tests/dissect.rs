//! Has Wireshark's dissector read a capture, and scapy compute its CRCs.
//!
//! `cargo test -p mlx5-sim --test dissect` needs Debian's `tshark` and `python3-scapy`.

use std::fs::File;
use std::process::Command;

use mlx5_prm::*;
use mlx5_sim::{Fabric, LinkFault, LinkLayer, Profile};
use mlx5_testkit::end::{End, MTU, QKEY, RC, Setup, UD, Wqe};
use mlx5_testkit::scene::Scene;

const FIRST_PSN: u24 = u24::new(0xff_fffe);

/// Writes mixed traffic to a file. Gives its path, the RC responder, and the sender of datagrams.
fn capture(name: &str) -> (String, End, End) {
    let (fabric, path) = (Fabric::stepped(0), format!("{}/{name}", env!("CARGO_TARGET_TMPDIR")));
    fabric.start_capture(File::create(&path).unwrap()).unwrap();
    let [(mut a, mut b), (mut c, d)] = [RC, UD].map(|setup| {
        let qp = |qpc: Qpc| qpc.with_next_send_psn(FIRST_PSN).with_next_rcv_psn(FIRST_PSN);
        let profile = Profile::cx8().with_link_layer(LinkLayer::Ethernet);
        let [a, b] =
            [(); 2].map(|()| Setup { qp, ..setup }.end(Scene::on(&fabric, profile.clone())));
        a.connect(&b);
        b.connect(&a);
        (a, b)
    });
    let run = |end: &mut End, wqe: Wqe| {
        end.post(wqe);
        while fabric.skip_to_timer() {}
    };
    let marked = |wqe: Wqe, opcode, word| wqe.edit(|ctrl| ctrl.with_opcode(opcode).with_imm(word));
    // Wireshark guesses at protocols in payloads, and finds none in these.
    for end in [&a, &b, &c] {
        end.write(end.address(0), &[0x55; 3 * MTU as usize]);
    }
    (0..6).for_each(|_| b.receive(b.local(8192, 3 * MTU)));
    let key = b.create_key(|mkc| mkc.with_en_rinval(true));
    let swap = WqeAtomicSeg::new().with_compare(7).with_swap_add(9);
    let requests = [
        a.put(&b, 0, 2 * MTU + 1),
        marked(a.put(&b, 0, 33), WqeOpcode::RDMA_WRITE_IMM, 0xabcd),
        a.send(0, 2 * MTU + 2),
        marked(a.send(0, 35), WqeOpcode::SEND_IMM, 0xabcd),
        marked(a.send(0, 36), WqeOpcode::SEND_INVAL, key),
        a.get(&b, 0, 2 * MTU + 3),
        a.get(&b, 0, 32),
        a.increment(&b, 4096, 4096),
        Wqe::new(WqeOpcode::ATOMIC_CS).with(b.remote(4096)).with(swap).with(a.local(4096, 8)),
    ];
    requests.into_iter().for_each(|wqe| run(&mut a, wqe));
    for opcode in [WqeOpcode::SEND, WqeOpcode::SEND_IMM] {
        let wqe = Wqe::new(WqeOpcode::SEND).with(d.vector()).with(c.local(0, 37));
        run(&mut c, marked(wqe, opcode, 0xabcd));
    }
    a.function.add_link_fault(LinkFault::drop());
    let lossy = a.put(&b, 0, MTU + 32);
    run(&mut a, lossy);
    run(
        &mut a,
        Wqe::new(WqeOpcode::RDMA_READ).with(b.remote(0).with_rkey(key)).with(b.local(0, 8)),
    );
    fabric.finish_capture().unwrap();
    (path, b, c)
}

fn lines(program: &str, args: &[&str]) -> Vec<String> {
    let output = Command::new(program).args(args).output().expect(program);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}

/// Fields of the InfiniBand dissector, for each packet that passes a filter.
fn tshark(path: &str, filter: &str, fields: &str) -> Vec<String> {
    let fields = Vec::from_iter(fields.split(' ').map(|field| format!("-einfiniband.{field}")));
    let mut args = vec!["-nr", path, "-oip.check_checksum:TRUE", "-Y", filter];
    args.extend(["-Tfields", "-Eseparator=/s", "-Eoccurrence=f"]);
    args.extend(fields.iter().map(String::as_str));
    lines("tshark", &args)
}

#[test]
fn tshark_finds_the_opcodes_psns_and_headers_and_nothing_malformed() {
    let (path, responder, sender) = capture("tshark.pcap");
    let tshark = |filter: &str, fields| tshark(&path, filter, fields);
    assert_eq!(tshark("_ws.malformed || _ws.expert || !infiniband", "bth.opcode"), [""; 0]);

    // Opcodes, each with its distance from the first PSN.
    let expected: [&[(u8, u32)]; 12] = [
        &[(0x06, 0), (0x07, 1), (0x08, 2), (0x11, 2)],
        &[(0x0b, 3), (0x11, 3)],
        &[(0x00, 4), (0x01, 5), (0x02, 6), (0x11, 6)],
        &[(0x05, 7), (0x11, 7)],
        &[(0x17, 8), (0x11, 8)],
        &[(0x0c, 9), (0x0d, 9), (0x0e, 10), (0x0f, 11)],
        &[(0x0c, 12), (0x10, 12)],
        &[(0x14, 13), (0x12, 13)],
        &[(0x13, 14), (0x12, 14)],
        &[(0x64, 0), (0x65, 1)],
        &[(0x06, 15), (0x08, 16), (0x11, 15), (0x06, 15), (0x08, 16), (0x11, 16)],
        &[(0x0c, 17), (0x11, 17)],
    ];
    let line = |(opcode, at)| format!("{opcode} {}", FIRST_PSN.wrapping_add(u24::new(at)));
    let expected = Vec::from_iter(expected.concat().into_iter().map(line));
    assert_eq!(tshark("infiniband", "bth.opcode bth.psn"), expected);

    let with = |opcode: u8, fields| tshark(&format!("infiniband.bth.opcode == {opcode}"), fields);
    let (address, key, qpn) = (responder.address(0), responder.key, responder.qpn);
    assert_eq!(
        with(0x0b, "bth.destqp bth.padcnt reth.va reth.r_key reth.dmalen immdt"),
        [format!("{qpn:#08x} 3 {address:#018x} {key:#010x} 33 0000abcd")]
    );
    assert_eq!(with(0x13, "atomiceth.swapdt atomiceth.cmpdt"), ["9 7"]);
    assert_eq!(with(0x12, "atomicacketh.origremdt"), ["0", "1"]);
    assert_eq!(with(0x64, "deth.q_key deth.srcqp"), [format!("{QKEY:#018x} {:#010x}", sender.qpn)]);
    // A sequence error, and a remote access error.
    let naks = tshark("infiniband.aeth.syndrome.opcode == 3", "aeth.syndrome.error_code");
    assert_eq!(naks, ["0", "2"]);
}

#[test]
fn tshark_reads_uc_and_the_datagram_of_an_ipv4_group() {
    let (fabric, path) = (Fabric::stepped(0), format!("{}/uc.pcap", env!("CARGO_TARGET_TMPDIR")));
    fabric.start_capture(File::create(&path).unwrap()).unwrap();
    let profile = Profile::cx8().with_link_layer(LinkLayer::Ethernet);
    let [mut uc, mut ud] = [ServiceType::UC, ServiceType::UD].map(|service| {
        let end = Setup { service, ..RC }.end(Scene::on(&fabric, profile.clone()));
        end.write(end.address(0), &[0x55; 3 * MTU as usize]);
        end.connect(&end);
        end
    });
    uc.post(uc.put(&uc, 0, 2 * MTU + 32));
    uc.post(uc.send(0, 32));
    fabric.run_until_idle();
    let group = std::net::Ipv4Addr::new(239, 1, 2, 3).to_ipv6_mapped().octets();
    let to = ud
        .vector()
        .with_rgid(group)
        .with_rmac([1, 0, 0x5e, 1, 2, 3])
        .with_dqp_dct(u24::new(u24::MASK));
    ud.post(Wqe::new(WqeOpcode::SEND).with(to).with(ud.local(0, 37)));
    fabric.run_until_idle();
    fabric.finish_capture().unwrap();

    let sound = "!_ws.malformed && !_ws.expert && infiniband.bth.a == 0";
    assert_eq!(
        tshark(&path, sound, "bth.opcode"),
        [0x26, 0x27, 0x28, 0x24, 0x64].map(|code| code.to_string())
    );
    assert_eq!(tshark(&path, "infiniband.reth", "reth.dmalen"), [(2 * MTU + 32).to_string()]);
    let of_group = "ip.dst == 239.1.2.3 && eth.dst == 01:00:5e:01:02:03";
    assert_eq!(tshark(&path, of_group, "bth.destqp"), ["0xffffff"]);
}

#[test]
fn scapy_computes_the_same_invariant_crcs() {
    const SCRIPT: &str = "
import sys
from scapy.contrib.roce import BTH
from scapy.utils import rdpcap
for packet in rdpcap(sys.argv[1]):
    print(bytes(packet)[-4:].hex(), packet[BTH].compute_icrc(b'').hex())
";
    let crcs = lines("/usr/bin/python3", &["-c", SCRIPT, &capture("scapy.pcap").0]);
    assert_eq!(crcs.len(), 34);
    for line in crcs {
        let (ours, theirs) = line.split_once(' ').unwrap();
        assert_eq!(ours, theirs);
    }
}
