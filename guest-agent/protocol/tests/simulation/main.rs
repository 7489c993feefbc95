//! A deterministic simulation of the protocol's state machines, with no sockets and no clock.
//!
//! Clients, a keeper and an agent are joined by byte queues that a seeded schedule delivers in pieces, stalls,
//! half-closes and cuts at any byte, while clients start the same processes again and generations end.
//! `BERTH_SEED=N cargo test --test simulation` replays one schedule.

mod wire;
mod world;

use world::{Fault, World};

#[test]
fn ten_thousand_schedules_keep_every_invariant() {
    let seeds = std::env::var("BERTH_SEED").map_or(0..10_000, |seed| seed.parse().map(|seed| seed..seed + 1).unwrap());
    for seed in seeds {
        World::run(seed, None).unwrap_or_else(|broken| panic!("{broken}; replay it with BERTH_SEED={seed}"));
    }
}

#[test]
fn each_rule_that_is_broken_on_purpose_is_caught_and_replays() {
    for (fault, invariant) in [
        (Fault::ResumeAtTheOldestByte, "out of order"),
        (Fault::ForgetTheLedger, "ran twice"),
        (Fault::TakeACutForAnExit, "false status"),
        (Fault::WithholdCredit, "deadlock"),
    ] {
        let (seed, broken) = (0..1000)
            .find_map(|seed| Some((seed, World::run(seed, Some(fault)).err()?)))
            .expect("the fault went unseen");
        assert!(broken.contains(invariant), "{fault:?}: {broken}");
        assert_eq!(World::run(seed, Some(fault)), Err(broken));
    }
}
