//! What objects hold of the device and the system, after others have come and gone.

use std::collections::HashSet;
use std::fs;

use mlx5::raw::Umem;
use mlx5::sim::{Fabric, Function, Profile};
use mlx5::{Access, Cq, Device, Inline, OpenOptions, Pd, QpBuilder, Region, Request};

use crate::Loop;

/// All that a function holds for its driver.
pub(crate) fn holdings(function: &Function) -> (Vec<(&'static str, usize)>, usize) {
    (function.objects(), function.mappings())
}

/// How many of the process's mappings the addresses lie in.
fn process_mappings(addresses: impl Iterator<Item = usize>) -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let start = |line: &str| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
    let starts = Vec::from_iter(maps.lines().map(start));
    HashSet::<_>::from_iter(addresses.map(|at| starts.partition_point(|&start| start <= at))).len()
}

#[test]
fn many_queues_take_few_mappings_and_their_heirs_take_no_more() {
    let rig = Loop::stepped();
    // Firmware keeps the pages that it was lent in the first round.
    come_and_go(&rig);
    let before = holdings(&rig.function);
    come_and_go(&rig);
    assert_eq!(holdings(&rig.function), before);
}

fn come_and_go(Loop { pd, function, .. }: &Loop) {
    const QPS: usize = 1000;
    let before = function.mappings();
    let cq = Cq::new(pd.device(), 4 * QPS as u32).unwrap();
    let create = || QpBuilder::rc(pd, &cq).send_depth(2).create_send_only().unwrap();
    let mut qps = Vec::from_iter((0..QPS).map(|_| create()));
    let mappings = function.mappings();
    assert!(mappings - before <= 20, "{mappings} mappings of the IOMMU");

    let mut rng = fastrand::Rng::with_seed(1);
    rng.shuffle(&mut qps);
    qps.truncate(QPS / 2);
    qps.extend((0..QPS / 2).map(|_| create()));
    assert!(function.mappings() <= mappings);

    rng.shuffle(&mut qps);
    let connect = |qp: mlx5::Unconnected| {
        let itself = qp.endpoint();
        qp.connect(&itself).unwrap()
    };
    qps.truncate(QPS / 4);
    let qps = Vec::from_iter(qps.into_iter().map(connect));
    assert!(process_mappings(qps.iter().map(|qp| qp.memory().ring.addr().get())) <= 20);
}

#[test]
fn a_ring_is_zeroed_page_aligned_and_apart_from_the_others_whoever_had_it_before() {
    let (device, mut rng) = (Device::open("sim").unwrap(), fastrand::Rng::with_seed(2));
    let mut live = Vec::<(Umem, usize)>::new();
    for _ in 0..400 {
        let len = rng.choice([1, 4095, 4096, 4097, 12_000]).unwrap();
        let umem = Umem::new(&device, len).unwrap();
        assert!(umem.as_ptr().addr().get().is_multiple_of(4096));
        // SAFETY: the umem has that many bytes, and no object uses it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(umem.as_ptr().as_ptr(), len) };
        // An overlap with a live one would show as its ones.
        assert!(*bytes == vec![0; len]);
        bytes.fill(0xff);
        live.push((umem, len));
        if live.len() > 40 {
            live.swap_remove(rng.usize(..live.len()));
        }
    }
}

#[test]
fn a_region_keeps_only_the_memory_of_the_one_that_it_was_shared_from() {
    let mut rig = Loop::stepped();
    let other = Loop::on(rig.function.fabric());
    let mut region = Region::new(&rig.pd, 4096, Access::REMOTE_WRITE).unwrap();
    region.write(0, b"kept").unwrap();
    let before = [&rig.function, &other.function].map(holdings);
    for pd in [&other.pd, &rig.pd, &rig.pd].into_iter().cycle().take(99) {
        region = region.share(pd, Access::REMOTE_WRITE).unwrap();
    }
    assert_eq!([&rig.function, &other.function].map(holdings), before);
    let end = region.remote().slice(4, 4).unwrap();
    rig.qp.post(Request::write(Inline(b" all"), end).signalled()).unwrap();
    assert_eq!(rig.completions().len(), 1);
    assert_eq!(region.to_vec(0, 8).unwrap(), b"kept all");
}

#[test]
fn as_many_qps_get_blueflame_as_the_program_allows() {
    for (options, most) in [
        (OpenOptions::new(), 32),
        (OpenOptions::new().blueflame_qps(0), 0),
        (OpenOptions::new().blueflame_qps(101), 101),
    ] {
        let device = options.on_sim(&Fabric::stepped(1).add(Profile::cx8())).unwrap();
        let (pd, cq) = (Pd::new(&device).unwrap(), Cq::new(&device, 1024).unwrap());
        let create = || {
            let qp = QpBuilder::rc(&pd, &cq).send_depth(2).create_send_only().unwrap();
            let itself = qp.endpoint();
            qp.connect(&itself).unwrap()
        };
        let mut qps = Vec::from_iter((0..110).map(|_| create()));
        let combining = qps.iter().map(|qp| qp.memory()).filter(|at| at.blueflame_bytes > 0);
        assert_eq!(HashSet::<_>::from_iter(combining.map(|at| at.register)).len(), most);
        // A register that comes back goes to the next QP.
        qps.swap_remove(0);
        assert_eq!(create().memory().blueflame_bytes > 0, most > 0);
        assert_eq!(create().memory().blueflame_bytes > 0, most > 0);
    }
}
