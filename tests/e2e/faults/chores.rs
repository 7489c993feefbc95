//! A killed client, a killed keeper or a full disk in the middle of a command. It is then done wholly or not at all.

use std::time::Duration;

use nix::sys::signal::SIGKILL;

use super::full_disk::{fill, make_room};
use super::scene::{Left, Scene};
use crate::harness::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Harm {
    KillClient,
    KillKeeper,
    FillDisk,
}

/// What is stored besides the sandbox's own lasting files.
const STORED: &str = "cd home; mkdir -p snapshots out; ls -A images/disks images/tmp volumes snapshots sandboxes out
    find sandboxes/s -name helper -o -name '.new*' -o -name 'disk.*'";

/// Kills the keeper of `s` or of its helper, if there is one.
fn kill_keeper(home: &Home) {
    let pid_in = |folder: &str| {
        let state = std::fs::read(home.path(&format!("home/sandboxes/{folder}/state.json"))).ok()?;
        let pid = serde_json::from_slice::<serde_json::Value>(&state).ok()?["keeper_pid"].as_i64()?;
        std::fs::read_link(format!("/proc/{pid}/cwd")).ok()?.starts_with(home.path("home")).then_some(pid)
    };
    let Some(pid) = ["s/helper", "s", "t"].into_iter().find_map(pid_in) else { return };
    signal(pid, SIGKILL);
    eventually("the keeper has died", || std::fs::read_link(format!("/proc/{pid}/cwd")).is_err());
}

/// Runs `line`, which takes about `millis`, with some harm. Tells whether it said that it had worked.
fn harmed(scene: &Scene, line: &str, millis: usize) -> bool {
    let harm = [Harm::KillClient, Harm::KillKeeper, Harm::FillDisk][scene.pick(0..3)];
    if harm == Harm::FillDisk {
        fill(scene);
    }
    let mut client = scene.home.berth(line).start();
    let slowness = if engine() == "kvm" { 4 } else { 1 };
    std::thread::sleep(Duration::from_millis(scene.pick(0..millis * slowness) as u64));
    match harm {
        Harm::KillClient => client.signal(SIGKILL),
        Harm::KillKeeper => kill_keeper(scene.home),
        Harm::FillDisk => {
            let is_held = || scene.home.run("ps").out().contains("disk is full");
            eventually("it is held or done", || client.0.try_wait().unwrap().is_some() || is_held());
            make_room(scene);
        }
    }
    let said = client.finish();
    println!("  {harm:?}: status {}, {}", said.code, said.err.trim());
    assert!([0, 125].contains(&said.code) || harm == Harm::KillClient, "{said:?}");
    said.code == 0
}

/// Waits until the sandbox is at rest.
fn left(scene: &Scene) -> Left {
    let mut found = None;
    eventually("it is at rest", || {
        let state = scene.home.state();
        found = [Left::Running, Left::Stopped, Left::Crashed].into_iter().find(|left| left.state() == state);
        found.is_some()
    });
    found.unwrap()
}

/// `is_done` is a script that fails if nothing was made. `undo` checks that all was, and takes it away.
fn chore(scene: &Scene, line: &str, millis: usize, is_done: &str, undo: &str) -> Left {
    let home = scene.home;
    // The load's own copies into a sandbox that has ended have helpers too.
    let stored = || home.shell(&format!("berth prune; {STORED}")).ok();
    let before = stored().replace("sandboxes/s/helper\n", "");
    let said_so = harmed(scene, line, millis);
    if home.shell(is_done).code == 0 {
        home.shell(undo).ok();
    } else {
        assert!(!said_so, "`{line}` said that it had worked");
    }
    eventually(&format!("only this is left: {before}"), || stored() == before);
    left(scene)
}

const CHECK_IMAGE: &str = "berth run -m 128M --disk 16M made cat /synced | cmp - <(seq 20000); berth rmi made";

pub fn commit(scene: &Scene) -> Left {
    chore(scene, "commit s made", 600, "berth images -q | grep made", CHECK_IMAGE)
}

pub fn commit_stopped(scene: &Scene) -> Left {
    scene.stop();
    chore(scene, "commit s made", 4000, "berth images -q | grep made", CHECK_IMAGE)
}

pub fn copy_stopped(scene: &Scene) -> Left {
    scene.stop();
    let name = scene.promises.new_name();
    scene.home.write("whole", seq(20_000));
    if harmed(scene, &format!("cp whole s:/{name}"), 4000) {
        scene.promises.written(&name, 20_000, true);
    }
    left(scene)
}

pub fn save(scene: &Scene) -> Left {
    let undo = "skopeo copy -q docker-archive:home/out/saved.tar dir:saved; rm home/out/saved.tar";
    chore(scene, "save -o home/out/saved.tar builtin", 200, "test -e home/out/saved.tar", undo)
}

pub fn create_volume(scene: &Scene) -> Left {
    let undo = "e2fsck -fn home/volumes/made/disk; berth volume rm made";
    chore(scene, "volume create --size 16M made", 50, "berth volume inspect made", undo)
}

pub fn snapshot_disk(scene: &Scene) -> Left {
    let undo = "cp home/snapshots/made/disk disk; berth snapshots rm made; e2fsck -p disk || [ $? = 1 ]
        debugfs -R 'cat upper/synced' disk | cmp - <(seq 20000)";
    chore(scene, "snapshot --disk-only s made", 400, "berth snapshots | grep made", undo)
}

pub fn update(scene: &Scene) -> Left {
    let undo = "berth inspect -f {{.IdleSeconds}} s | grep -x 86400.0; berth update --idle none --label-rm made s";
    chore(scene, "update --idle 1day --label made s", 30, "berth ps -aq --filter label=made | grep s", undo)
}

pub fn rename(scene: &Scene) -> Left {
    chore(scene, "rename s t", 30, "berth inspect t", "! berth inspect s && berth rename t s")
}

pub fn expire(scene: &Scene) -> Left {
    scene.set_stopping(true);
    let undo = "until berth ps -a --format {{.State}} | grep -x -e stopped -e crashed; do sleep 0.1; done; berth update --ttl none s";
    chore(scene, "update --ttl 0.1s s", 1200, "berth inspect -f {{.TtlSeconds}} s | grep .", undo)
}

/// Wakes the sandbox if it is suspended. Its echo server shows whether its memory has lasted.
fn wake_if_suspended(scene: &Scene, left: Left) -> Left {
    if scene.home.json("inspect s")["suspended"] != true {
        return left;
    }
    scene.home.ok("start s");
    assert_eq!(super::load::echo(scene.home).unwrap(), seq(20_000).as_bytes());
    Left::Running
}

/// On `emulated` it is refused, and must do no harm.
pub fn suspend(scene: &Scene) -> Left {
    // This waits for a suspension that its client has not seen to its end.
    let is_done = "berth update --label waited s; berth inspect -f {{.Suspended}} s | grep true";
    wake_if_suspended(scene, chore(scene, "suspend s", 600, is_done, "true"))
}

pub fn wake(scene: &Scene) -> Left {
    if engine() == "kvm" {
        scene.home.ok("suspend s");
    }
    let left = chore(scene, "start s", 300, "berth inspect -f {{.Suspended}} s | grep false || berth start s", "true");
    wake_if_suspended(scene, left)
}
