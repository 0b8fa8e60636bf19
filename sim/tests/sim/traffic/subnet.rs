//! A port's GIDs, and the subnet administrator. Records are written here as bytes, at the offsets
//! that Linux's `sa_query.c` gives, so that they do not rest on the model's own layouts.

use std::net::Ipv6Addr;

use mlx5_prm::zerocopy::{FromBytes, IntoBytes};
use mlx5_prm::*;
use mlx5_sim::{Profile, Quirk};

use super::datagrams::datagram;
use super::*;
use crate::end::{Setup, UD};

const GRH: u32 = 40;
const SERVICES_QKEY: u32 = 0x8001_0000;
const SERVICES: Setup = Setup { qp: |qpc| qpc.with_q_key(SERVICES_QKEY), ..UD };
const BROADCAST: [u8; 16] = Ipv6Addr::new(0xff12, 0x401b, 0xffff, 0, 0, 0, 0xffff, 0xffff).octets();
const GROUP: [u8; 16] = Ipv6Addr::new(0xff12, 0x401b, 0xffff, 0, 0, 0, 0, 1).octets();

const PATH: u16 = 0x35;
const MEMBER: u16 = 0x38;
/// Both GIDs and the P_Key.
const BY_GIDS: u64 = 1 << 2 | 1 << 3 | 1 << 13;
/// Both GIDs, the P_Key and the join state.
const JOIN: u64 = 1 << 0 | 1 << 1 | 1 << 7 | 1 << 16;
/// Also the Q_Key, the traffic class, the service level and the flow label.
const CREATE: u64 = JOIN | 1 << 2 | 1 << 6 | 1 << 12 | 1 << 13;
const INVALID: u16 = 0x200;
const NO_RECORDS: u16 = 0x300;
const INSUFFICIENT: u16 = 0x600;

fn gid(end: &End, index: u16) -> [u8; 16] {
    let output = end.execute(QueryHcaVportGidIn::new().with_gid_index(index).as_bytes(), 32);
    output.unwrap()[16..].try_into().unwrap()
}

/// The record that comes back, or the status. `None` if nothing does.
fn ask(
    end: &mut End,
    (method, attribute): (MadMethod, u16),
    components: u64,
    record: &[u8],
) -> Option<Result<Vec<u8>, u16>> {
    let mut request = (Mad::new().with_base_version(1).with_class_version(2).with_tid(77))
        .with_mgmt_class(MadClass::ADMINISTRATION)
        .with_method(method)
        .with_attr_id(MadAttribute::from_raw(attribute));
    request.as_mut_bytes()[48..56].copy_from_slice(&components.to_be_bytes());
    request.as_mut_bytes()[56..][..record.len()].copy_from_slice(record);
    end.write(end.address(0), request.as_bytes());
    end.receive(end.local(1024, GRH + 256));
    let manager = end.run(&QueryHcaVportContextIn::new()).unwrap().hca_vport_context().sm_lid();
    let vector = end.vector().with_rlid(manager).with_dqp_dct(u24::new(1)).with_qkey(SERVICES_QKEY);
    end.post(datagram(end, vector, 256));
    let arrival = end.poll().into_iter().find(|cqe| cqe.opcode() == CqeOpcode::RESP_SEND)?;
    assert_eq!((arrival.slid(), arrival.rqpn().value()), (manager, 1));
    let answer = Mad::read_from_bytes(&end.bytes(1024 + u64::from(GRH), 256)).unwrap();
    assert!(answer.response() && answer.tid() == 77);
    assert_eq!(answer.method(), if method == MadMethod::SET { MadMethod::GET } else { method });
    Some(match answer.status() {
        MadStatus::OK => Ok(answer.as_bytes()[56..].to_vec()),
        status => Err(status.raw()),
    })
}

fn path(from: &mut End, to: [u8; 16], pkey: u16) -> Option<Result<Vec<u8>, u16>> {
    let record = [&[0; 8][..], &to, &gid(from, 0), &[0; 10], &pkey.to_be_bytes()].concat();
    ask(from, (MadMethod::GET, PATH), BY_GIDS, &record)
}

/// As a full member of the default partition.
fn member(
    end: &mut End,
    method: MadMethod,
    mgid: [u8; 16],
    qkey: u32,
    parts: u64,
) -> Result<Vec<u8>, u16> {
    let rest = [0, 0, 0, 0, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 1];
    let record = [&mgid[..], &gid(end, 0), &qkey.to_be_bytes(), &rest].concat();
    ask(end, (method, MEMBER), parts, &record).unwrap()
}

#[test]
fn a_datagram_names_any_gid_of_either_port() {
    let profile = || Profile::cx8().with_quirk(Quirk::AliasGuids);
    let (_, mut a, mut b) = Setup { profile, ..UD }.pair();
    let (from, to) = (gid(&a, 2), gid(&b, 3));
    assert!(from != gid(&a, 0) && to != gid(&b, 0) && gid(&b, 4) == [0; 16]);
    let vector = b.vector().with_grh(true).with_src_addr_index(2).with_rgid(to);
    (0..2).for_each(|_| b.receive(b.local(0, 64)));
    a.post(datagram(&a, vector, 8));
    assert_eq!((b.outcomes(), b.bytes(8, 32)), (vec![(0, OK)], [from, to].concat()));

    a.post(datagram(&a, vector.with_src_addr_index(4), 8));
    b.function.set_alias_guids(&[0, 0x1234]);
    a.post(datagram(&a, vector, 8));
    assert_eq!(b.outcomes(), [], "neither an empty source nor a withdrawn GID gets through");
    assert_eq!((gid(&b, 1), &gid(&b, 2)[14..]), ([0; 16], &[0x12, 0x34][..]));
    assert_eq!(b.event_types(), [EventType::PORT_CHANGE]);
}

#[test]
fn a_path_leads_to_any_gid_of_an_active_port_in_the_same_partition() {
    let (_, mut a, b) = SERVICES.pair();
    b.function.set_alias_guids(&[7]);
    let to = gid(&b, 1);
    let found = path(&mut a, to, 0xffff).unwrap().unwrap();
    let lids = [b.path().rlid().to_be_bytes(), a.path().rlid().to_be_bytes()].concat();
    assert_eq!((&found[8..24], &found[40..44]), (&to[..], &lids[..]));
    // It is reversible, in the default partition, at exactly 4,096 bytes and 100 Gb/s.
    assert_eq!(found[49..56], [0x80, 0xff, 0xff, 0, 0, 0x85, 0x90]);

    a.function.set_pkeys(&[0xffff, 0x8001]);
    assert_eq!(path(&mut a, to, 0x8001), Some(Err(NO_RECORDS)));
    assert_eq!(path(&mut a, GROUP, 0xffff), Some(Err(NO_RECORDS)));
    b.function.set_port_up(false);
    assert_eq!(path(&mut a, to, 0xffff), Some(Err(NO_RECORDS)));
}

#[test]
fn the_broadcast_group_is_there_and_others_last_while_they_have_members() {
    let (_, mut a, mut b) = SERVICES.pair();
    let (set, delete) = (MadMethod::SET, MadMethod::DELETE);
    let broadcast = member(&mut a, set, BROADCAST, 0, JOIN).unwrap();
    assert_eq!(broadcast[32..39], [0, 0, 0x0b, 0x1b, 0xc0, 0x00, 0x84], "Q_Key, LID and MTU");

    assert_eq!(member(&mut a, set, GROUP, 5, JOIN), Err(INSUFFICIENT));
    assert_eq!(member(&mut a, set, GROUP, 5, CREATE).unwrap()[32..38], [0, 0, 0, 5, 0xc0, 0x01]);
    assert_eq!(member(&mut b, set, GROUP, 6, CREATE), Err(INVALID));
    assert_eq!(member(&mut b, delete, GROUP, 0, JOIN), Err(INVALID));
    assert_eq!(member(&mut b, set, GROUP, 0, JOIN).unwrap()[32..38], [0, 0, 0, 5, 0xc0, 0x01]);

    member(&mut a, delete, GROUP, 0, JOIN).unwrap();
    assert_eq!(member(&mut a, set, GROUP, 6, CREATE), Err(INVALID));
    b.function.set_port_up(false);
    member(&mut a, set, GROUP, 6, CREATE).unwrap();
    assert!(
        Ipv6Addr::from_octets(
            *member(&mut a, set, [0; 16], 7, CREATE).unwrap().first_chunk().unwrap()
        )
        .is_multicast()
    );
}

#[test]
fn other_questions_are_refused_and_an_unmanaged_subnet_is_silent() {
    let (_, mut a, _) = SERVICES.pair();
    assert_eq!(ask(&mut a, (MadMethod::GET, 1), 0, &[]).unwrap().unwrap()[..2], [1, 2]);
    assert_eq!(ask(&mut a, (MadMethod::GET, PATH), 0, &[]), Some(Err(INSUFFICIENT)));
    assert_eq!(ask(&mut a, (MadMethod::GET, 0x11), 0, &[]), Some(Err(0xc)));
    assert_eq!(ask(&mut a, (MadMethod::from_raw(u7::new(0x12)), PATH), 0, &[]), Some(Err(0x8)));

    let profile = || Profile::cx8().with_quirk(Quirk::NoSubnetManager);
    let (_, mut a, b) = Setup { profile, ..SERVICES }.pair();
    assert_eq!(path(&mut a, gid(&b, 0), 0xffff), None);
}
