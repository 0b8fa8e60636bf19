//! Doing what Linux and UCX do, on models that demand it: each test also shows the other way fail.

use mlx5::prm::{self, FenceMode, Qpc, u24};
use mlx5::replay::Tracking;
use mlx5::sim::{Fabric, LinkFault, LinkLayer, Profile, Quirk};
use mlx5::*;
use mlx5_testkit::rig::*;

use crate::{cx8_with, reaches};

pub(crate) fn context<T: Transport, R: Tracking>(qp: &Qp<T, R>) -> Qpc {
    let query = prm::QueryQpIn::new().with_qpn(u24::new(qp.number()));
    // SAFETY: a query changes nothing.
    *unsafe { raw::query(qp, &query) }.unwrap().qpc()
}

fn run<C: prm::Command>(end: &End, command: &C) -> C::Output {
    // SAFETY: these commands are queries or about the port and its counters, and name no memory.
    unsafe { raw::execute(end.pd.device(), command) }.unwrap()
}

/// Which of an RC write, a DC write and a datagram get from `a` to `b`, with the same option.
macro_rules! arrivals {
    ($a:ident, $b:ident $(, $option:ident($value:expr))?) => {{
        let (mut qp, _peer, _receives) = link(&$a, &$b, |qp| qp$(.$option($value))?);
        let rc = reaches(&mut qp, &mut $a, &$b);

        let srq = SrqBuilder::new(&$b.pd, &$b.cq, 4).transport(TransportKind::Dc).create().unwrap();
        let target = QpBuilder::dc(&$b.pd, &$b.cq)$(.$option($value))?.create_target(&srq).unwrap();
        let mut qp = QpBuilder::dc(&$a.pd, &$a.cq)$(.$option($value))?.create_initiator().unwrap();
        let to = qp.destination(&target.endpoint()).unwrap();
        qp.post_to(&to, Request::write((), $b.remote(0, 0)).signalled()).unwrap();
        run_out($a.watch.0.fabric());
        let dc = $a.outcomes()[0].is_ok();

        let [(mut qp, _), (peer, mut receives)] =
            [&$a, &$b].map(|end| QpBuilder::ud(&end.pd, &end.cq)$(.$option($value))?.create().unwrap());
        receives.post($b.slice(0, 64), 0).unwrap();
        let to = qp.destination(&peer.endpoint()).unwrap();
        qp.post_to(&to, Request::send(())).unwrap();
        [rc, dc, $b.cookies() == [0]]
    }};
}

#[test]
fn a_full_membership_is_chosen_unless_a_partition_is_named() {
    let (_fabric, mut a, mut b) = ends_of(&cx8_with(Quirk::LimitedPkeyFirst), 0);
    assert_eq!(a.pd.device().port().unwrap().pkeys, [0x7fff, 0x8001]);
    assert_eq!(arrivals!(a, b), [true; 3]);
    assert_eq!(arrivals!(a, b, pkey(0x7fff)), [false; 3], "both are limited members");

    // The table is read again when the subnet manager changes it.
    b.watch.0.set_pkeys(&[0, 0x8002, 0xffff]);
    assert_eq!(arrivals!(a, b, pkey(0x7fff)), [true; 3]);
    assert_eq!(arrivals!(a, b), [false; 3], "they are in different partitions");
    assert_refused(b.rc().pkey(1).create(), "not in partition 0001");
}

#[test]
fn roce_takes_the_lossless_class_and_datagrams_can_be_marked() {
    let (_fabric, mut a, mut b) = ends_of(&Profile::cx8().with_link_layer(LinkLayer::Ethernet), 0);
    a.watch.0.add_link_fault(LinkFault::drop().except_dscp(26).repeated());
    assert_eq!(arrivals!(a, b), [true; 3]);
    assert_eq!(arrivals!(a, b, traffic_class(0)), [false; 3]);

    assert_eq!(arrivals!(a, b, traffic_class(26 * 4)), [true; 3]);
    // The last to arrive was the datagram, behind its IPv6 header.
    let header = prm::GlobalRouteHeader::from_array(b.bytes(0, 40).try_into().unwrap());
    assert_eq!(header.traffic_class(), 26 * 4 + 2);
    let (qp, ..) = link(&a, &b, |qp| qp.traffic_class(26 * 4));
    assert_eq!(context(&qp).primary_address_path().tclass(), 26 * 4);

    let (_fabric, a, b) = ends();
    let (qp, ..) = link(&a, &b, |qp| qp.gid_index(0));
    assert_eq!(context(&qp).primary_address_path().tclass(), 0, "InfiniBand has no such default");
}

#[test]
fn a_capture_shows_a_datagram_able_to_carry_ecn() {
    /// The headers of the file, of its first record, and of Ethernet.
    const BEFORE_IP: usize = 24 + 16 + 14;
    let (fabric, a, _b) = ends_of(&Profile::cx8().with_link_layer(LinkLayer::Ethernet), 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    fabric.start_capture(file.reopen().unwrap()).unwrap();
    let (mut qp, _receives) = QpBuilder::ud(&a.pd, &a.cq).traffic_class(0).create().unwrap();
    let to = qp.destination(&qp.endpoint()).unwrap();
    qp.post_to(&to, Request::send(())).unwrap();
    fabric.run_until_idle();
    let bytes = std::fs::read(file).unwrap();
    // A capture is always IPv4, whose second byte has the DSCP and ECN.
    assert_eq!(bytes[BEFORE_IP..][..2], [0x45, 2]);
}

#[test]
fn ud_transitions_repeat_what_linux_repeats() {
    let (_fabric, mut a, mut b) = ends_of(&cx8_with(Quirk::UdRepeatsFields), 0);
    assert_eq!(arrivals!(a, b), [true; 3]);

    let (qp, _receives) = QpBuilder::ud(&a.pd, &a.cq).create().unwrap();
    let number = u24::new(qp.number());
    let bare = Qpc::new().with_primary_address_path(prm::Ads::new().with_vhca_port_num(1));
    // SAFETY: the QP has nothing posted, and is only dropped afterwards.
    unsafe {
        raw::modify(&qp, &prm::Qp2rstIn::new().with_qpn(number)).unwrap();
        raw::modify(&qp, &prm::Rst2initQpIn::new().with_qpn(number).with_qpc(bare)).unwrap_err();
    }
    assert!(a.watch.0.last_refusal().unwrap().to_string().contains("a UD transition lacks"));
}

#[test]
fn queues_take_turns_on_the_ports_of_a_bond_unless_it_hashes() {
    for (quirk, spread) in
        [(Quirk::Bonded, [4, 4]), (Quirk::BondNeedsAffinity, [4, 4]), (Quirk::HashingBond, [8, 0])]
    {
        let (_fabric, mut a, mut b) = ends_of(&cx8_with(quirk), 0);
        assert_eq!(a.pd.device().port().unwrap().bond_ports, 2);
        let _rc = [(); 4].map(|()| a.rc().create_send_only().unwrap());
        let _ud = [(); 2].map(|()| QpBuilder::ud(&a.pd, &a.cq).create().unwrap());
        let _dc = [(); 2].map(|()| QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap());
        assert_eq!(a.watch.0.qps_by_port(), spread, "{quirk}");
        // Twice, so that a target is on each port.
        assert_eq!([arrivals!(a, b), arrivals!(a, b)], [[true; 3]; 2]);
    }
}

#[test]
fn a_bond_without_lag_dct_has_no_dc_and_says_so() {
    let (_fabric, a, _b) = ends_of(&cx8_with(Quirk::BondRefusesDct), 0);
    let srq = SrqBuilder::new(&a.pd, &a.cq, 4).create().unwrap();
    let builder = QpBuilder::dc(&a.pd, &a.cq);
    for error in [builder.create_target(&srq).unwrap_err(), builder.create_initiator().unwrap_err()]
    {
        assert!(matches!(error, Error::Unsupported { capability: "lag_dct", .. }), "{error}");
    }
    a.rc().create_on(&srq).unwrap();
}

#[test]
fn a_demand_for_or_against_adaptive_routing_chooses_the_service_level() {
    let (_fabric, a, b) = ends_of(&cx8_with(Quirk::AdaptiveLevels), 0);
    let told = |preference| PlacementPolicy::new().adaptive_routing(preference);
    let level = |preference| {
        let (qp, ..) = link(&a, &b, |qp| qp.placement(told(preference)));
        context(&qp).primary_address_path().sl().value()
    };
    let preferences = [Preference::Yes, Preference::No, Preference::Try, Preference::Auto];
    assert_eq!(preferences.map(level), [4, 0, 0, 0]);
    a.watch.0.set_adaptive_levels(0b0111);
    assert_eq!(a.pd.device().port().unwrap().adaptive_levels, Some(0b0111));
    assert_eq!(preferences.map(level), [0, 3, 0, 0]);

    assert_refused(a.rc().placement(told(Preference::Yes)).service_level(5).create(), "level 5");
    a.watch.0.set_adaptive_levels(0);
    assert_refused(a.rc().placement(told(Preference::Yes)).create(), "no service level with it");
}

#[test]
fn fences_assume_disorder_on_an_adaptive_level_even_if_order_is_forced() {
    let overtaken = |profile: &Profile, level, fence: bool| {
        let older_wins = |&seed: &u64| {
            let (_fabric, mut a, b) = ends_of(profile, seed);
            let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.service_level(level));
            qp.post(Request::write(Inline(&[1; 8]), b.remote(0, 8))).unwrap();
            if fence {
                qp.fence();
            }
            qp.post(Request::write(Inline(&[2; 8]), b.remote(0, 8)).signalled()).unwrap();
            assert_eq!(controls(&qp)[1].fm() == FenceMode::STRONG_ORDERING, fence && level == 4);
            assert_eq!(a.cookies(), [0]);
            b.bytes(0, 8) != [2; 8]
        };
        (0..12).any(|seed| older_wins(&seed))
    };
    let card = cx8_with(Quirk::AdaptiveLevels);
    assert!(
        overtaken(&card, 4, false) && !overtaken(&card, 4, true) && !overtaken(&card, 0, false)
    );
    assert!(!overtaken(&card.with_quirk(Quirk::ForcingKeepsOrder), 4, false));
}

#[test]
fn roce_claims_its_mac_in_the_table_and_the_list() {
    let (_fabric, mut a, mut b) = ends_of(&cx8_with(Quirk::L2Table), 0);
    assert_eq!(arrivals!(a, b), [true; 3]);
    run(&b, &prm::DeleteL2TableEntryIn::new());
    assert_eq!(arrivals!(a, b), [false; 3]);

    let (_fabric, mut a, mut b) = ends_of(&cx8_with(Quirk::L2Table), 0);
    let mut empty_list = prm::ModifyNicVportContextIn::new();
    empty_list.field_select_mut().set_addresses_list(true);
    run(&b, &empty_list);
    assert_eq!(arrivals!(a, b), [false; 3]);
}

#[test]
fn a_refused_claim_leaves_the_port_open_as_in_linux() {
    let refusal = sim::CommandFault::refuse(prm::CommandStatus::BAD_PARAM);
    let list = refusal.only(prm::CommandOpcode::MODIFY_NIC_VPORT_CONTEXT).after(1);
    for fault in [list, refusal.only(prm::CommandOpcode::SET_L2_TABLE_ENTRY)] {
        let function = Fabric::stepped(1).add(cx8_with(Quirk::L2Table));
        function.add_command_fault(fault);
        let device = Device::on_sim(&function).unwrap();
        assert_eq!(function.clear_command_faults(), 0, "the fault has struck");
        assert_eq!(device.port().unwrap().state, PortState::Active);
    }
}

#[test]
fn a_function_without_a_mac_says_how_to_give_it_one() {
    let function = Fabric::stepped(1).add(cx8_with(Quirk::NoMac));
    assert_refused(Device::on_sim(&function), "ip link set");
    assert_eq!(function.objects(), []);
}

#[test]
fn a_relaxed_key_relaxes_reads_too_and_a_strict_one_does_not() {
    let (_fabric, a, _b) = ends();
    let region = Region::new(&a.pd, 64, Access::RELAXED_ORDERING).unwrap();
    let relaxed = |slice: LocalSlice| {
        let index = prm::Mkey::new().with_key(slice.key()).index();
        let key = *run(&a, &prm::QueryMkeyIn::new().with_mkey_index(index)).memory_key_mkey_entry();
        [key.relaxed_ordering_write(), key.relaxed_ordering_read()]
    };
    assert_eq!([region.local(), a.memory.local()].map(relaxed), [[true; 2], [false; 2]]);
}

#[test]
fn a_queue_finds_nothing_of_the_last_user_in_its_doorbell_record() {
    let (_fabric, a, _b) = ends();
    let looped = |qp: Unconnected| {
        let itself = qp.endpoint();
        qp.connect(&itself).unwrap()
    };
    let (qp, mut receives) = a.rc().create().unwrap();
    let qp = looped(qp);
    receives.post((), 0).unwrap();
    let (send_word, receive_word) = (qp.memory().record, receives.memory().record.cast::<u32>());
    drop((qp, receives));

    let heir = looped(a.rc().create_send_only().unwrap());
    assert_eq!(heir.memory().record, send_word);
    // SAFETY: the word is in the heir's record, which the device only reads.
    assert_eq!(unsafe { receive_word.read_volatile() }, 0);
}

#[test]
fn the_entry_is_deleted_on_closing() {
    let function = Fabric::stepped(1).add(cx8_with(Quirk::L2Table));
    let device = Device::on_sim(&function).unwrap();
    let fault = sim::CommandFault::refuse(prm::CommandStatus::BAD_PARAM);
    function.add_command_fault(fault.only(prm::CommandOpcode::DELETE_L2_TABLE_ENTRY));
    drop(device);
    assert_eq!((function.clear_command_faults(), function.objects()), (0, vec![]));
}

#[test]
fn a_port_that_was_left_down_is_raised_if_firmware_allows() {
    let (_fabric, mut a, mut b) = ends_of(&cx8_with(Quirk::PortLeftDown), 0);
    assert_eq!(arrivals!(a, b), [true; 3]);

    let refusal = sim::CommandFault::refuse(prm::CommandStatus::BAD_OP).repeated();
    for opcode in [prm::CommandOpcode::ACCESS_REG, prm::CommandOpcode::MODIFY_VPORT_STATE] {
        let function = Fabric::stepped(1).add(cx8_with(Quirk::PortLeftDown));
        function.add_command_fault(refusal.only(opcode));
        let device = Device::on_sim(&function).unwrap();
        function.clear_command_faults();
        assert_eq!(device.port().unwrap().state, PortState::Down, "{opcode}");
    }
}

#[test]
fn the_model_counts_by_set() {
    let (fabric, a, b) = ends();
    let set = run(&b, &prm::AllocQCounterIn::new()).counter_set_id();
    for (counted_in, count) in [(0, 0), (set, 1)] {
        let (mut qp, peer, _receives) = link(&a, &b, |qp| qp.rnr_retries(0));
        let change = prm::Rts2rtsQpIn::new()
            .with_qpn(u24::new(peer.number()))
            .with_optional(prm::QpOptParams::new().with_counter_set_id(true))
            .with_qpc(Qpc::new().with_counter_set_id(counted_in));
        // SAFETY: the driver does not look at counters.
        unsafe { raw::modify(&peer, &change) }.unwrap();
        qp.post(Request::send(())).unwrap();
        run_out(&fabric);
        let query = prm::QueryQCounterIn::new().with_counter_set_id(set);
        assert_eq!(run(&b, &query).out_of_buffer(), count);
    }
    run(&b, &prm::DeallocQCounterIn::new().with_counter_set_id(set));
}

#[test]
fn only_the_endpoints_of_relaxed_only_cards_have_grown() {
    let fabric = Fabric::stepped(1);
    for (profile, relaxed_only) in [(Profile::cx8(), false), (cx8_with(Quirk::RelaxedOnly), true)] {
        let end = End::new(&fabric, profile);
        let endpoint = end.rc().create_send_only().unwrap().endpoint();
        assert_eq!(
            (endpoint.relaxed_only, endpoint.to_bytes()[1]),
            (relaxed_only, 1 + relaxed_only as u8)
        );
        let (qp, _receives) = QpBuilder::ud(&end.pd, &end.cq).create().unwrap();
        assert_eq!(qp.endpoint().to_bytes()[1], 1);
    }
}
