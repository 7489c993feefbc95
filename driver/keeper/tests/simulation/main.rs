//! A deterministic simulation of the keeper's rules, the agent's table and a client's progress: no sockets, no clock.
//!
//! They are joined by byte queues that a seeded schedule delivers in pieces, stalls, half-closes and cuts at any byte.
//! Meanwhile clients start the same processes again, and pauses, snapshots, restores, stops and crashes race.
//! `BERTH_SEED=N cargo test --workspace --test simulation` replays one schedule.

mod audit;
mod client;
mod guest;
mod keeper;
mod script;
mod session;
mod wire;
mod world;

use script::Fault;
use world::World;

#[test]
fn ten_thousand_schedules_keep_every_invariant() {
    let seeds = match std::env::var("BERTH_SEED") {
        Ok(seed) => vec![seed.parse().unwrap()],
        Err(_) => (0..10_000).collect(),
    };
    for seed in seeds {
        if let Err(broken) = World::new(seed, None).run() {
            panic!("{broken}; replay it with BERTH_SEED={seed}");
        }
    }
}

#[test]
fn the_schedules_reach_every_race() {
    let mut seen = std::collections::BTreeSet::new();
    for seed in 0..500 {
        let mut world = World::new(seed, None);
        world.run().unwrap();
        seen.append(&mut world.audit.seen);
    }
    for race in [
        "a start while paused",
        "a start while stopping",
        "a stop while paused",
        "a stop while unresponsive",
        "a stop during a snapshot",
        "an end during a snapshot",
        "a restore",
        "a lost process",
        "a kill for a client that left",
        "an end with the main process",
    ] {
        assert!(seen.contains(race), "no schedule had {race}");
    }
}

#[test]
fn each_rule_that_is_broken_on_purpose_is_caught_and_replays() {
    for (fault, invariant) in [
        (Fault::ResumeAtTheOldestByte, "output is out of order"),
        (Fault::ForgetTheLedger, "a command ran twice"),
        (Fault::TakeACutForAnExit, "a false status"),
        (Fault::WithholdCredit, "deadlock"),
    ] {
        let run = |seed| World::new(seed, Some(fault)).run();
        let seed = (0..1000).find(|seed| run(*seed) == Err(invariant)).expect("the fault went unseen");
        assert_eq!(run(seed), Err(invariant));
    }
}
