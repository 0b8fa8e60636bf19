//! The longest spans and largest counts that a caller can give.

use std::time::Duration;

use mlx5_prm::*;
use mlx5_sim::{Fabric, LinkFault, Profile};

use super::*;
use crate::end::{RC, Setup};

const SPANS: [Duration; 3] =
    [Duration::MAX, Duration::from_secs(u64::MAX / 2), Duration::from_secs(1 << 32)];

#[test]
fn timers_still_run_after_the_longest_spans() {
    let (fabric, mut a, b) = RC.pair();
    for (index, span) in (0..).zip(SPANS.repeat(3)) {
        fabric.advance(span);
        a.function.add_link_fault(LinkFault::drop());
        a.post(a.put(&b, 0, 8));
        assert_eq!(a.outcomes(), []);
        assert_eq!(eventually(&mut a), [(index, OK)]);
    }
}

#[test]
fn a_packet_that_is_delayed_for_ever_is_sent_again() {
    for span in SPANS {
        let (fabric, mut a, b) = RC.pair();
        [&a, &b].into_iter().for_each(|end| end.function.add_link_fault(LinkFault::delay(span)));
        a.post(a.put(&b, 0, 8));
        assert_eq!(eventually(&mut a), [(0, OK)]);
        assert!(fabric.now() < Duration::from_secs(1));
    }
}

#[test]
fn any_span_ends_though_a_qp_retries_for_ever() {
    let (fabric, mut a, mut b) = Setup { qp: |qpc| qpc.with_rnr_retry(u3::new(7)), ..RC }.pair();
    a.post(a.send(0, 8));
    for spans in 1..=2 {
        fabric.advance(Duration::MAX);
        assert_eq!(a.outcomes(), []);
        assert!(a.function.traffic().packets < spans * 2010);
    }
    b.receive(b.local(0, 8));
    fabric.advance(Duration::from_secs(1));
    assert_eq!((a.outcomes(), b.outcomes()), (vec![(0, OK)], vec![(0, OK)]));
}

#[test]
fn the_largest_counts_and_offsets_do_no_harm() {
    let (_, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::drop().after(u64::MAX));
    a.function.add_link_fault(LinkFault::duplicate().one_in(u32::MAX));
    a.function.add_link_fault(LinkFault::drop().one_in(0));
    let mut bytes = [1; 8];
    a.function.config_write(u64::MAX, &bytes);
    a.function.config_read(u64::MAX, &mut bytes);
    a.function.bar_read(u64::MAX, &mut bytes);
    a.function.unmap(u64::MAX, u64::MAX);
    assert_eq!((bytes, a.function.uar_page(u32::MAX)), ([0; 8], None));
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), [(0, OK)]);
}

#[test]
fn a_full_fabric_says_so_and_has_room_again_once_a_function_leaves() {
    let (fabric, card) = (Fabric::stepped(1), Profile::empty("bare"));
    let mut functions = Vec::from_iter(std::iter::from_fn(|| fabric.try_add(card.clone())));
    assert_eq!(functions.len(), 4095);
    functions.swap_remove(7);
    assert!(fabric.try_add(card).is_some());
}
