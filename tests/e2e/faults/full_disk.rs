//! A full host disk, at each kind of write.

use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::statvfs;

use super::promises::DONE;
use super::scene::{Left, Scene};
use crate::harness::*;

pub const DISK_SIZE: &str = "200M";
/// About 1.6 MB, which is more than a keeper has set aside.
const LINES: usize = 250_000;

/// Leaves no room, or so little that a write runs out in its middle. Shrinking the disk is quicker than filling it.
pub fn fill(scene: &Scene) {
    let room = [0, 4 << 10, 64 << 10, 1 << 20][scene.pick(0..4)];
    // It cannot shrink below what is in use, and the load may have used more since.
    eventually("the disk is full", || {
        let disk = statvfs(&scene.home.path("home")).unwrap();
        resize(scene, &((disk.blocks() - disk.blocks_free()) * disk.fragment_size() + room).to_string()).is_ok()
    });
}

pub fn make_room(scene: &Scene) {
    resize(scene, DISK_SIZE).unwrap();
}

fn resize(scene: &Scene, size: &str) -> nix::Result<()> {
    let options = format!("size={size}");
    mount(None::<&str>, &scene.home.path("home"), None::<&str>, MsFlags::MS_REMOUNT, Some(options.as_str()))
}

#[track_caller]
fn assert_done_or_refused(ran: &Ran) {
    assert!([0, 125].contains(&ran.code), "{ran:?}");
}

/// The client's process begins only on a full disk. Returns once it has ended, with room made if it has to wait.
fn run_on_full_disk(scene: &Scene, mut client: Running, go: impl FnOnce(&mut Running)) -> Ran {
    fill(scene);
    go(&mut client);
    eventually("it is held or done", || {
        client.0.try_wait().unwrap().is_some() || scene.home.reason().contains("disk is full")
    });
    make_room(scene);
    client.finish()
}

pub fn guest_write(scene: &Scene) -> Left {
    let name = scene.promises.new_name();
    let script = format!("echo up; read go; seq {LINES} >/{name} && dd if=/dev/null of=/{name} conv=notrunc,fsync");
    let mut writer = scene.home.berth("exec -i s sh -c").arg(script).start();
    assert_eq!(writer.line(), "up");
    run_on_full_disk(scene, writer, |writer| writer.send("go\n")).ok();
    scene.promises.written(&name, LINES, true);
    Left::Running
}

pub fn output(scene: &Scene) -> Left {
    let (home, id) = (scene.home, scene.promises.new_name());
    let script = format!("until [ -e /tmp/{id} ]; do sleep 0.1; done; seq {LINES}; exit {DONE}");
    home.berth(&format!("exec -d --id {id} s sh -c")).arg(script).run().ok();
    let mut trigger = home.berth(&format!("exec -i s sh -c 'echo up; read go; touch /tmp/{id}'")).start();
    assert_eq!(trigger.line(), "up");
    let waiter = home.berth(&format!("wait s/{id}")).start();
    assert_eq!(run_on_full_disk(scene, waiter, |_| trigger.send("go\n")).code, DONE);
    let logs = home.run(&format!("logs s/{id}"));
    assert!(logs.bytes == seq(LINES).as_bytes(), "{} bytes: {}", logs.bytes.len(), logs.err);
    Left::Running
}

pub fn stop(scene: &Scene) -> Left {
    fill(scene);
    scene.set_stopping(true);
    let said = scene.home.run("stop -t 1 s");
    if said.code == 0 {
        assert_eq!(scene.home.state(), "stopped");
    } else {
        said.refused(&["disk is full"]);
    }
    make_room(scene);
    eventually("it goes on", || !scene.home.reason().contains("disk is full"));
    scene.stop()
}

pub fn start(scene: &Scene) -> Left {
    scene.stop();
    fill(scene);
    let said = scene.home.run("start s");
    assert_done_or_refused(&said);
    let state = scene.home.state();
    assert_eq!(said.code == 0, ["running", "unresponsive"].contains(&state.as_str()), "{state}: {said:?}");
    make_room(scene);
    scene.home.ok("start s");
    scene.shows("running");
    scene.serve_echo();
    Left::Running
}

/// Whatever `line` makes is in `listing` if it said so, and otherwise nothing of it is left.
fn make(scene: &Scene, line: &str, listing: &str, removal: &str, folder: &str) -> Left {
    let home = scene.home;
    let contents = || home.shell(&format!("mkdir -p home/{folder}; ls -A home/{folder}")).ok();
    let before = contents();
    fill(scene);
    let said = home.run(line);
    assert_done_or_refused(&said);
    assert_eq!(said.code == 0, home.ok(listing).contains("extra"), "{said:?}");
    if said.code == 0 {
        home.ok(removal);
    }
    make_room(scene);
    assert_eq!(contents(), before, "{said:?}");
    Left::Running
}

pub fn create(scene: &Scene) -> Left {
    make(scene, "create --name extra --disk 32M -m 256M builtin", "ps -a", "rm -f extra", "sandboxes")
}

pub fn import(scene: &Scene) -> Left {
    make(scene, "pull oci:extra", "images", "rmi oci:extra", "images/disks")
}

pub fn snapshot(scene: &Scene) -> Left {
    make(scene, "snapshot s extra", "snapshots", "snapshots rm extra", "snapshots")
}

pub fn copy(scene: &Scene) -> Left {
    scene.home.shell("mkdir home/copies").ok();
    let copy = scene.home.tool("sh").args(["-c", "read go; exec berth cp s:/synced home/copies"]).start();
    let said = run_on_full_disk(scene, copy, |copy| copy.send("go\n"));
    assert_done_or_refused(&said);
    let found = scene.home.shell("find home/copies -type f -exec cat {} +; rm -r home/copies").ok();
    assert!(found == if said.code == 0 { seq(20_000) } else { String::new() }, "{said:?}");
    Left::Running
}
