//! UD multicast.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use mlx5::sim::{Fabric, LinkFault, LinkLayer, Profile, Udp};
use mlx5::{
    Bytes, Cq, Device, Endpoint, Gid, Grh, Inbox, Inline, Pd, Qp, QpBuilder, Request, SrqBuilder,
    Ud,
};

use crate::rig::*;

fn group(address: &str, lid: u16) -> Endpoint {
    Endpoint::group(address.parse::<IpAddr>().unwrap().into(), lid)
}

/// Two groups of the kind that the port has. They have the same LID and MAC.
fn groups(pd: &Pd) -> [Endpoint; 2] {
    let is_ipv4 = pd.device().port().unwrap().default_gid().unwrap().gid.is_ipv4();
    let addresses = if is_ipv4 { ["239.1.2.3", "238.1.2.3"] } else { ["ff12::1:2", "ff15::1:2"] };
    addresses.map(|address| group(address, 0xc001))
}

struct Member {
    qp: Qp<Ud>,
    inbox: Inbox,
    cq: Cq,
}

impl Member {
    fn new(pd: &Pd) -> Self {
        let cq = Cq::new(pd.device(), 256).unwrap();
        let inbox = SrqBuilder::new(pd, &cq, 8).create_inbox(Bytes::new(64)).unwrap();
        Self { qp: QpBuilder::ud(pd, &cq).create_on(&inbox).unwrap(), inbox, cq }
    }

    fn say(&mut self, group: &Endpoint, word: u8) {
        let to = self.qp.destination(group).unwrap();
        self.qp.post_to(&to, Request::send(Inline(&[word]))).unwrap();
    }

    fn heard(&mut self) -> Vec<(Gid, u8)> {
        let messages = self.cq.poll().map(|done| done.unwrap().into_message().unwrap());
        let heard = messages.map(|message| {
            let (header, payload) = Grh::split(self.inbox.bytes(&message)).unwrap();
            (header.destination, payload[0])
        });
        heard.collect()
    }
}

#[test]
fn a_datagram_reaches_each_member_once_and_nobody_else() {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let (fabric, a, b) = ends_of(&Profile::cx5().with_link_layer(link_layer), 0);
        let ([ours, other], mut members) =
            (groups(&a.pd), [&a, &a, &b, &b].map(|end| Member::new(&end.pd)));
        for (member, group) in [(0, ours), (1, ours), (2, ours), (2, ours), (3, other)] {
            members[member].qp.join(&group).unwrap();
        }
        let round = |members: &mut [Member; 4], group: &Endpoint, word| {
            members[0].say(group, word);
            fabric.run_until_idle();
            members.each_mut().map(|member| {
                let heard = member.heard();
                assert!(heard.iter().all(|&it| it == (group.gid, word)), "{heard:?}");
                heard.len()
            })
        };
        assert_eq!(round(&mut members, &ours, 1), [1, 1, 1, 0]);
        assert_eq!(round(&mut members, &other, 2), [0, 0, 0, 1]);
        b.watch.0.add_link_fault(LinkFault::drop());
        assert_eq!(round(&mut members, &ours, 3), [1, 1, 0, 0]);
        let mut wrong_key = ours;
        wrong_key.key = 1;
        assert_eq!(round(&mut members, &wrong_key, 4), [0; 4]);
        assert_eq!([2, 2, 3].map(|member| members[member].qp.leave(&ours)), [true, false, false]);
        assert_eq!(round(&mut members, &ours, 5), [1, 1, 0, 0]);

        drop(members);
        for end in [&a, &b] {
            let objects = end.watch.0.objects();
            assert!(
                objects.iter().all(|row| !["QP", "multicast attachment"].contains(&row.0)),
                "{objects:?}"
            );
        }
    }
}

#[test]
fn a_datagram_reaches_the_members_of_other_fabrics_through_sockets() {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        // A port of its own keeps out other runs of this test.
        let port = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let udp = Udp::loopback().port(port.local_addr().unwrap().port());
        let card = Profile::cx8().with_link_layer(link_layer);
        let functions =
            [0, 1, 2].map(|seed| Fabric::stepped(seed).add_udp(card.clone(), udp).unwrap());
        let pds = functions.each_ref().map(|it| Pd::new(&Device::on_sim(it).unwrap()).unwrap());
        let ([ours, other], mut members) = (groups(&pds[0]), pds.each_ref().map(Member::new));
        members.iter_mut().for_each(|member| member.qp.join(&ours).unwrap());
        for (group, word) in [(ours, 1), (other, 2), (ours, 3)] {
            members[0].say(&group, word);
        }
        let (mut heard, start) = ([const { Vec::new() }; 3], Instant::now());
        while heard.iter().any(|words| !words.contains(&(ours.gid, 3))) {
            assert!(start.elapsed() < Duration::from_secs(60), "only {heard:?} came");
            for ((function, member), heard) in functions.iter().zip(&mut members).zip(&mut heard) {
                function.fabric().run_until_idle();
                heard.extend(member.heard());
            }
        }
        assert_eq!(heard, [[(ours.gid, 1), (ours.gid, 3)]; 3]);
    }
}

#[test]
fn what_is_no_group_of_the_port_is_refused() {
    let (_fabric, a, _) = ends();
    let Member { mut qp, .. } = Member::new(&a.pd);
    assert_refused(qp.join(&qp.endpoint()), "no multicast group");
    for (group, why) in [
        (group("fe80::1", 0xc000), "no multicast address"),
        (group("239.1.2.3", 0xc000), "starts with ff"),
        (group("ff12::1", 7), "from 0xc000 to 0xfffe, and not 0x7"),
    ] {
        assert_refused(qp.join(&group), why);
        assert_refused(qp.destination(&group), why);
    }
}
