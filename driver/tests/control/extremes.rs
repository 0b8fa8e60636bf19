//! No option, endpoint or capability makes the control path panic.

use std::time::Duration;

use fastrand::Rng;
use mlx5::prm::zerocopy::IntoBytes;
use mlx5::prm::{CapType, Layout};
use mlx5::sim::{Fabric, LinkLayer, Profile};
use mlx5::*;

/// The least, the most, a power of two or its neighbour, or something small.
fn edge(rng: &mut Rng) -> u64 {
    match rng.u8(..5) {
        0 => 0,
        1 => u64::MAX,
        2 => (1u64 << rng.u32(..64)).wrapping_add_signed(rng.i64(-1..=1)),
        _ => rng.u64(1..20),
    }
}

/// Gives a builder an extreme value for a few of the options that are listed.
macro_rules! twisted {
    ($rng:ident, $builder:expr, $($option:ident $(by $make:expr)?),*) => {{
        let mut builder = $builder;
        $(if $rng.u8(..8) == 0 {
            let value = edge($rng);
            builder = builder.$option($($make)?(value as _));
        })*
        builder
    }};
}

fn stranger(rng: &mut Rng, mut peer: Endpoint) -> Endpoint {
    match rng.u8(..12) {
        0 => peer.number = edge(rng) as u32,
        1 => peer.psn = edge(rng) as u32,
        2 => peer.key = edge(rng),
        3 => peer.lid = edge(rng) as u16,
        4 => peer.read_depth = edge(rng) as u8,
        5 => peer.mac = [edge(rng) as u8; 6],
        6 => (peer.gid, peer.mac) = (Gid([edge(rng) as u8; 16]), [0; 6]),
        7 => peer.mtu = Mtu::Bytes256,
        8 => peer.transport = TransportKind::Ud,
        _ => {}
    }
    peer
}

/// Makes one queue of each kind with `twist`ed options, and gives each result.
fn build(pd: &Pd, rng: &mut Rng) -> Vec<Result<()>> {
    let cq = match Cq::new(pd.device(), 2000) {
        Ok(cq) => cq,
        Err(error) => return vec![Err(error)],
    };
    let rc = twisted!(
        rng, QpBuilder::rc(pd, &cq), send_depth, send_slices, max_inline, gid_index, service_level,
        traffic_class, pkey, hop_limit, flow_label, recv_depth, recv_slices, retries, rnr_retries,
        read_depth, psn, max_key_parts, ack_timeout by Duration::from_secs, rnr_delay by Duration::from_nanos
    );
    let ud = twisted!(
        rng,
        QpBuilder::ud(pd, &cq),
        send_slices,
        max_inline,
        service_level,
        recv_slices,
        qkey
    );
    let dc = twisted!(
        rng,
        QpBuilder::dc(pd, &cq),
        send_depth,
        max_inline,
        flow_label,
        read_depth,
        access_key
    );
    let striding = match rng.bool() {
        true => Striding::new(Bytes::new(edge(rng) as u32), Strides::new(edge(rng) as u32)),
        false => Striding::new(Bytes::new(64), Strides::new(8)),
    };
    let topologies =
        [Topology::List, Topology::MessageBased(striding), Topology::PerPacket(striding)];
    let srq = SrqBuilder::new(pd, &cq, if rng.bool() { 4 } else { edge(rng) as u32 });
    let srq = twisted!(rng, srq.prefer(&topologies[rng.usize(..3)..]), max_slices);
    let longest = Bytes::new(if rng.bool() { 64 } else { u32::MAX - rng.u32(..2) });
    vec![
        rc.masked_atomics(rng.bool()).create().and_then(|(qp, mut receives)| {
            let peer = stranger(rng, qp.endpoint());
            Ok(qp.connect(&peer)?.reset(Some(&mut receives)).map(drop)?)
        }),
        ud.create().and_then(|(qp, _)| qp.destination(&stranger(rng, qp.endpoint())).map(drop)),
        srq.create().and_then(|srq| srq.handle().arm_low_water(edge(rng) as u32)),
        srq.create_inbox(longest).and_then(|inbox| {
            let target = dc.create_target(&inbox)?;
            dc.create_initiator()?.destination(&stranger(rng, target.endpoint())).map(drop)
        }),
    ]
}

fn cards() -> [Profile; 2] {
    [LinkLayer::InfiniBand, LinkLayer::Ethernet].map(|link| Profile::cx8().with_link_layer(link))
}

#[test]
fn the_driver_itself_refuses_every_bad_option_and_endpoint() {
    for profile in cards() {
        let function = Fabric::stepped(1).add(profile);
        let pd = Pd::new(&Device::on_sim(&function).unwrap()).unwrap();
        let mut counts = [0; 2];
        for seed in 0..200 {
            for result in build(&pd, &mut Rng::with_seed(seed)) {
                let by_firmware = matches!(result, Err(Error::Command { .. }));
                assert!(!by_firmware, "seed {seed}: {result:?}: {:?}", function.last_refusal());
                counts[usize::from(result.is_ok())] += 1;
            }
        }
        assert!(counts.iter().all(|&count| count > 150), "{counts:?}");
        assert_eq!(function.take_violations(), []);
    }
}

#[test]
fn any_value_of_a_capability_gives_a_queue_or_an_error() {
    let mut counts = [0; 2];
    for seed in 0..150 {
        let (rng, profile) = (&mut Rng::with_seed(seed), cards()[seed as usize % 2].clone());
        let mut page = *profile.general();
        let sizes =
            prm::CmdHcaCap::INFO.fields().iter().filter(|it| (2..=32).contains(&it.bit_width()));
        for field in sizes.filter(|field| !field.is_alias() && field.name() != "port_type") {
            if rng.u8(..12) == 0 {
                let value = edge(rng) & u64::MAX >> (64 - field.bit_width());
                field.write(page.as_mut_bytes(), value).unwrap();
            }
        }
        let profile = profile.with_page(CapType::GENERAL, page.as_bytes(), page.as_bytes());
        let pd = Device::on_sim(&Fabric::stepped(1).add(profile)).and_then(|it| Pd::new(&it));
        let results = pd.map_or_else(|error| vec![Err(error)], |pd| build(&pd, rng));
        results.iter().for_each(|result| counts[usize::from(result.is_ok())] += 1);
    }
    assert!(counts.iter().all(|&count| count > 50), "{counts:?}");
}
