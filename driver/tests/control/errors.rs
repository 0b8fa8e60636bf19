//! Kinds and details of errors, and the one table of features.

use mlx5::prm::zerocopy::IntoBytes;
use mlx5::prm::{CapType, CommandStatus};
use mlx5::sim::{CommandFault, Profile};
use mlx5::*;
use mlx5_testkit::rig::*;

#[test]
fn a_small_cq_says_by_how_much() {
    let (_fabric, a, _b) = ends();
    let cq = Cq::new(a.pd.device(), 100).unwrap();
    let builder = QpBuilder::rc(&a.pd, &cq).send_depth(100);
    let _first = builder.create_send_only().unwrap();
    let error = builder.create_send_only().unwrap_err();
    let Some(Detail::CqTooSmall { needed, free, capacity, polling_helps, .. }) = error.detail()
    else {
        panic!("{error}")
    };
    let all = u64::from(cq.capacity());
    assert_eq!((needed, free, capacity, polling_helps), (100, all - 100, all, false));
    assert_eq!(error.kind(), ErrorKind::CqTooSmall);
    assert!(matches!(error, Error::InvalidArgument(text) if text.contains("create a larger one")));
}

#[test]
fn a_limit_comes_with_its_value_and_its_capability() {
    let (_fabric, a, _b) = ends();
    let srq = SrqBuilder::new(&a.pd, &a.cq, 8).create().unwrap();
    let refusal = |builder: QpBuilder| builder.create().unwrap_err();
    for (error, expected) in [
        (refusal(a.rc().recv_depth(1 << 20)), (1 << 20, 1 << 15, Some("log_max_qp_sz"))),
        (refusal(a.rc().read_depth(17)), (17, 16, Some("log_max_ra_res_qp"))),
        (refusal(a.rc().retries(8)), (8, 7, None)),
        (srq.handle().arm_low_water(9).unwrap_err(), (9, 8, None)),
        (
            IndirectRegion::with_capacity(&a.pd, 1 << 17).unwrap_err(),
            (1 << 17, 1 << 16, Some("log_max_klm_list_size")),
        ),
    ] {
        let Some(Detail::LimitExceeded { value, limit, capability, .. }) = error.detail() else {
            panic!("{error}")
        };
        assert_eq!(
            ((value, limit, capability), error.kind()),
            (expected, ErrorKind::LimitExceeded)
        );
        assert!(matches!(error, Error::InvalidArgument(_)));
    }
    let error = refusal(a.rc().send_depth(1));
    assert!(matches!(error.detail(), Some(Detail::BelowMinimum { minimum: 2, .. })), "{error}");
}

#[test]
fn other_refusals_have_their_kinds() {
    let (_fabric, a, b) = ends();
    let (mut qp, peer, mut receives) = link(&a, &b, |qp| qp);
    qp.post(Request::write((), b.remote(0, 0))).unwrap();
    receives.post((), 0).unwrap();
    for (error, work) in [
        (Error::from(qp.reset(None).unwrap_err()), Work::Requests),
        (Error::from(peer.reset(Some(&mut receives)).unwrap_err()), Work::Receives),
    ] {
        assert_eq!(
            (error.kind(), error.detail()),
            (ErrorKind::Busy, Some(Detail::Outstanding(work)))
        );
    }

    let refused = |status| {
        a.watch.0.add_command_fault(CommandFault::refuse(status));
        Pd::new(a.pd.device()).unwrap_err().kind()
    };
    assert_eq!(refused(CommandStatus::EXCEED_LIMIT), ErrorKind::OutOfResources);
    assert_eq!(refused(CommandStatus::BAD_PARAM), ErrorKind::CommandRefused);
    assert_eq!(Endpoint::from_bytes(b"E").unwrap_err().kind(), ErrorKind::InvalidData);
    assert_eq!(Device::open("sim:cx0").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(a.rc().pkey(5).create().unwrap_err().kind(), ErrorKind::Unreachable);
}

/// Uses a feature, if a single call can.
fn attempt(feature: Feature, pd: &Pd) -> Option<Result<()>> {
    let cq = match Cq::new(pd.device(), 4096) {
        Ok(cq) => cq,
        Err(error) => return (feature == Feature::CompletionQueues).then_some(Err(error)),
    };
    let (rc, dc) = (QpBuilder::rc(pd, &cq), QpBuilder::dc(pd, &cq));
    let compressed = CqBuilder::new(pd.device(), 16).compressed(true);
    let inbox = |topology: fn(Striding) -> Topology, strides, transport| {
        let topology = topology(Striding::new(Bytes::new(64), Strides::new(strides)));
        let builder = SrqBuilder::new(pd, &cq, 2).prefer(&[topology]).transport(transport);
        builder.create_inbox(Bytes::new(64)).map(drop)
    };
    let direct = PlacementPolicy::new().direct_placement(Preference::Yes);
    Some(match feature {
        Feature::CompletionQueues => Ok(()),
        Feature::CqResize => Cq::new(pd.device(), 16).and_then(|mut cq| cq.resize(500)),
        Feature::Rc | Feature::LongMessages => rc.create().map(drop),
        Feature::Ud => QpBuilder::ud(pd, &cq).create().map(drop),
        Feature::Dc => dc.create_initiator().map(drop),
        Feature::Atomics => Region::new(pd, 8, Access::REMOTE_ATOMIC).map(drop),
        Feature::MaskedAtomicsRc => rc.masked_atomics(true).create().map(drop),
        Feature::MaskedAtomicsDc => dc.masked_atomics(true).create_initiator().map(drop),
        Feature::SharedReceiveQueues => SrqBuilder::new(pd, &cq, 2).create().map(drop),
        Feature::Striding => inbox(Topology::PerPacket, 512, TransportKind::Rc),
        Feature::FewStrides => inbox(Topology::PerPacket, 8, TransportKind::Rc),
        Feature::MessageBasedRc => inbox(Topology::MessageBased, 512, TransportKind::Rc),
        Feature::MessageBasedDc => inbox(Topology::MessageBased, 512, TransportKind::Dc),
        Feature::ScatterToCqe => rc.replies_in_completions(true).create().map(drop),
        Feature::ScatterToSmallCqeDc => {
            dc.replies_in_completions(true).create_initiator().map(drop)
        }
        Feature::Compression => compressed.create().map(drop),
        Feature::Compression128 => compressed.entry_size(EntrySize::Bytes128).create().map(drop),
        Feature::DirectPlacementRc => rc.placement(direct).create().map(drop),
        Feature::DirectPlacementDc => dc.placement(direct).create_initiator().map(drop),
        Feature::RelaxedOrdering => Region::new(pd, 8, Access::RELAXED_ORDERING).map(drop),
        Feature::KeyRequests => Window::new(pd).map(drop),
        _ => return None,
    })
}

#[test]
fn the_driver_refuses_what_the_table_denies_and_names_the_capability() {
    let general = *Profile::cx8().general();
    let lesser = [
        general,
        general.with_dct(false).with_atomic(false).with_enhanced_cqe_compression(false),
        general.with_ud(false).with_sctr_data_cqe(false).with_adv_rdma(false),
        general.with_ib_striding_wq(false).with_ext_stride_num_range(false),
        general.with_dc_req_scat_data_cqe(false).with_umr_indirect_mkey_disabled(true),
        general.with_cqe_compression_128(false).with_qpc_extension(false).with_cq_resize(false),
    ];
    let lesser = lesser
        .map(|page| Profile::cx8().with_page(CapType::GENERAL, page.as_bytes(), page.as_bytes()));
    let mut refusals = 0;
    for profile in lesser.into_iter().chain([Profile::cx5()]) {
        let device = Device::on_sim(&sim::Fabric::stepped(1).add(profile)).unwrap();
        let pd = Pd::new(&device).unwrap();
        for &feature in Feature::ALL {
            let Some(result) = attempt(feature, &pd) else { continue };
            assert_eq!(result.is_ok(), device.caps().supports(feature), "{feature}: {result:?}");
            if let Err(error) = result {
                assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
                assert!(matches!(error.detail(), Some(Detail::MissingCapability { .. })));
                refusals += 1;
            }
        }
    }
    assert!(refusals > 25, "{refusals}");
}
