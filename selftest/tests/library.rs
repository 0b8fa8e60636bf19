//! The checks on devices of the caller's own. The tests of `mlx5 selftest` run them on every card.

use mlx5::Device;
use mlx5::sim::{Fabric, LinkFault, Profile};
use mlx5_selftest::{Check, Outcome, SelfTest};

#[test]
fn a_check_that_moves_data_fails_when_the_link_corrupts_one_byte() {
    // These carry their values in headers, or have none.
    let without_payload = ["rc_atomic", "masked_atomic", "error_completion", "cq_event"];
    // And these look at when and how often data moved.
    let exempt = [&without_payload[..], &["timestamps", "counters", "cq_moderation"]].concat();
    for check in Check::all().filter(|check| !exempt.contains(&check.name())) {
        let fabric = Fabric::threaded();
        let functions = [0; 2].map(|_| fabric.add(Profile::cx8()));
        let [near, far] = functions.each_ref().map(|function| Device::on_sim(function).unwrap());
        let test = SelfTest::between(&near, &far).unwrap();
        let fault = match check.name() {
            // The five packets of its first write are meant to be overwritten.
            "ordering_fence" => LinkFault::corrupt().after(5),
            // A management datagram has bytes that nobody reads, and is sent again if it is lost.
            "cm_connect" => LinkFault::corrupt().after(5).repeated(),
            // Its first write is meant to be refused.
            "dc_streams" => LinkFault::corrupt().repeated(),
            _ => LinkFault::corrupt(),
        };
        functions[0].add_link_fault(fault);
        let outcome = test.run(check);
        assert!(matches!(outcome, Outcome::Failed(_)), "{}: {outcome:?}", check.name());
    }
}

#[test]
fn a_check_that_the_card_cannot_do_is_skipped_with_the_capability() {
    let test = SelfTest::new(&Device::open("sim:cx5").unwrap()).unwrap();
    let outcome = test.run(Check::named("srq_message_based").unwrap());
    assert!(
        matches!(&outcome, Outcome::Skipped(why) if why.contains("message_based")),
        "{outcome:?}"
    );
    assert!(matches!(test.run(Check::named("srq_list").unwrap()), Outcome::Passed(_)));
}
