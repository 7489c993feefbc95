//! The fault campaign. `BERTH_SEED` replays another schedule, `BERTH_FAULTS` sets its length, `BERTH_ONLY` keeps
//! the faults with that in their name, and `--nocapture` shows each round as it goes.

mod chores;
mod full_disk;
mod load;
mod promises;
mod scene;
mod strikes;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::json;

use self::load::under_load;
use self::scene::{Left, Scene};
use crate::harness::*;
use crate::layers::{Layer, gzip, layout};

/// It does harm, checks what berth says meanwhile, and takes the harm away.
type Fault = fn(&Scene) -> Left;

const FAULTS: [(&str, Fault); 34] = [
    ("kill client", strikes::kill_client),
    ("stop client", strikes::stop_client),
    ("kill keeper", |scene| strikes::kill(scene, "keeper")),
    ("stop keeper", |scene| strikes::stall(scene, "keeper")),
    ("kill vmm", |scene| strikes::kill(scene, "vmm")),
    ("stop vmm", |scene| strikes::stall(scene, "vmm")),
    ("panic", strikes::panic_guest),
    ("full guest disk", strikes::fill_guest_disk),
    ("clock jump", strikes::jump_clock),
    ("no descriptors in the keeper", strikes::starve_keeper),
    ("few descriptors in a client", strikes::starve_client),
    ("damaged file", strikes::damage_file),
    ("shutdown signals", strikes::shut_host_down),
    ("stalled vmm under a stop", strikes::stop_stalled),
    ("killed vmm under a stop", strikes::kill_during_stop),
    ("full disk under a guest's write", full_disk::guest_write),
    ("full disk under output", full_disk::output),
    ("full disk under a stop", full_disk::stop),
    ("full disk under a start", full_disk::start),
    ("full disk under a create", full_disk::create),
    ("full disk under an import", full_disk::import),
    ("full disk under a snapshot", full_disk::snapshot),
    ("full disk under a copy", full_disk::copy),
    ("chore: a commit", chores::commit),
    ("chore: a commit of a stopped sandbox", chores::commit_stopped),
    ("chore: a copy into a stopped sandbox", chores::copy_stopped),
    ("chore: a save", chores::save),
    ("chore: a new volume", chores::create_volume),
    ("chore: a snapshot of a disk", chores::snapshot_disk),
    ("chore: an update", chores::update),
    ("chore: a rename", chores::rename),
    ("chore: an expiry", chores::expire),
    ("chore: a suspension", chores::suspend),
    ("chore: a wake", chores::wake),
];

/// A sandbox has to outlast several, and then to leave nothing behind.
const FAULTS_PER_SANDBOX: usize = 10;

/// Only one without a volume can take a whole snapshot.
fn create(scene: &Scene, with_volume: bool) {
    scene.home.ok("volume create --size 32M v");
    scene.home.ok(&format!("create --name s --disk 32M -m 256M {} builtin", if with_volume { "-v v:/v" } else { "" }));
    scene.home.guest("mkdir -p /v; seq 20000 >/synced").ok();
    scene.promises.written("synced", 20_000, false);
    scene.serve_echo();
    assert!(load::echo(scene.home).is_some(), "the load fails with no fault");
    scene.promises.check(scene.home);
}

/// Starts the sandbox again if the fault has ended it, and holds berth to all that it has said.
fn recover(scene: &Scene, left: Left) {
    scene.shows(left.state());
    if left == Left::Crashed {
        scene.promises.crashed();
    }
    if left != Left::Running {
        scene.promises.check_newest_job(scene.home);
        scene.home.ok("start s");
        scene.serve_echo();
    }
    scene.promises.check(scene.home);
}

#[test]
fn no_fault_makes_berth_lie_hang_or_lose_a_synced_file() {
    let home = Home::new();
    home.cramp("home", full_disk::DISK_SIZE);
    layout(&home, "extra", &[Layer::busybox().tar()], json!({}), gzip);
    let neighbour = Home::with_sandbox("-m 128M");
    let mut bystander = neighbour.berth("exec -i s cat").start();
    let mut random = fastrand::Rng::with_seed(setting("BERTH_SEED").unwrap_or(1) as u64);
    let mut kinds = FAULTS.to_vec();
    kinds.retain(|(name, _)| name.contains(&std::env::var("BERTH_ONLY").unwrap_or_default()));
    let mut faults = kinds.clone();
    let count = setting("BERTH_FAULTS").unwrap_or(match setting("BERTH_SOAK") {
        None => kinds.len(),
        Some(1) => 1000,
        Some(_) => 500,
    });
    faults.resize_with(count, || kinds[random.usize(..kinds.len())]);
    random.shuffle(&mut faults);
    let mut counts = BTreeMap::<_, u32>::new();
    let mut slowest = Duration::ZERO;
    for (index, faults) in faults.chunks(FAULTS_PER_SANDBOX).enumerate() {
        let scene = Scene::new(&home, random.u64(..));
        create(&scene, index % 2 == 0);
        for (name, fault) in faults {
            *counts.entry(*name).or_default() += 1;
            println!("fault {}: {name}", counts.values().sum::<u32>());
            let began = Instant::now();
            let left = under_load(&scene, *fault);
            recover(&scene, left);
            bystander.send("fine\n");
            assert_eq!(bystander.line(), "fine");
            println!("  left it {} and took {:.1?}", left.state(), began.elapsed());
        }
        slowest = slowest.max(scene.slowest_listing());
        home.ok("rm -f s");
        home.ok("volume rm v");
        home.assert_nothing_left();
    }
    println!("faults: {counts:?}; the listing was true after at most {slowest:?}");
}
