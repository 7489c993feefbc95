//! This build beside the release. `scripts/compat` runs the ignored tests, with the release in `BERTH_RELEASED`.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::harness::*;

#[path = "../compat/released_api.rs"]
mod released_api;

fn named_in(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set; use scripts/compat")).into()
}

pub fn released_program() -> PathBuf {
    named_in("BERTH_RELEASED")
}

fn old(home: &Home, line: &str) -> Command {
    let mut command = home.tool(released_program());
    command.args(shlex::split(line).unwrap());
    command
}

/// Does all that can be done to a running sandbox `s`, and then stops it.
fn drive(home: &Home, berth: impl Fn(&str) -> Command) {
    let ok = |line: &str| berth(line).run().ok();
    assert_eq!(berth("exec s sh -c 'exit 7'").run().code, 7);
    assert_eq!(berth("exec -i s cat").feed(&noise(1 << 20)).bytes, noise(1 << 20));
    berth("exec --user nobody-here s true").run().refused(&["nobody-here", "/etc/passwd"]);
    ok("exec -d --id job s seq 1000");
    ok("wait s/job");
    assert_eq!(ok("attach --from 100 s/job"), seq(1000)[100..]);
    assert_eq!(ok("ssh s echo in"), "in\n");

    home.write("there", noise(100_000));
    ok("cp there s:/there");
    ok("cp s:/there back");
    home.shell("cmp there back").ok();

    home.serve(7, "nc -ll -p 7 -e cat");
    let mut forwarder = berth("forward s 0:7").start();
    assert_eq!(exchange(forwarder.line().parse().unwrap(), b"echo").unwrap(), b"echo");

    ok("pause s");
    berth("exec s true").run().refused(&["paused"]);
    ok("resume s");
    for listing in ["ps", "inspect s", "procs s", "channels -a s", "events s", "stats s", "logs --console s"] {
        assert_ne!(ok(listing), "");
    }
    ok("stop s");
    assert_eq!(home.state(), "stopped");
}

#[test]
fn a_program_for_the_released_library_runs_unchanged() {
    let home = Home::new();
    block_on(released_api::run(home.library().settings().clone(), &home.path(""))).unwrap();
}

#[test]
#[ignore = "needs the release"]
fn a_program_built_with_the_released_library_launches_this_keeper() {
    let home = Home::new();
    home.tool(named_in("BERTH_RELEASED_API")).env("BERTH_PROGRAM", program()).run().ok();
}

#[test]
#[ignore = "needs the release"]
fn a_sandbox_that_the_release_left_running_obeys_this_build() {
    let home = Home::new();
    old(&home, "create --name s builtin").run().ok();
    home.run("logs --keeper s").refused(&["older berth", "berth stop s", "berth start s"]);
    drive(&home, |line| home.berth(line));
    home.ok("start s");
    assert!(home.ok("logs --keeper s").contains("a keeper has started"));
}

#[test]
#[ignore = "needs the release"]
fn the_release_works_on_a_sandbox_that_this_build_runs() {
    let home = Home::with_sandbox("");
    drive(&home, |line| old(&home, line));
    old(&home, "start s").run().ok();
    old(&home, "exec s test -f /there").run().ok();
}

#[test]
#[ignore = "needs the release"]
fn the_release_refuses_a_sandbox_that_uses_something_newer() {
    let home = Home::with_sandbox("--log-level debug");
    home.ok("stop s");
    old(&home, "start s").run().refused(&["format 2", "upgrade berth"]);
    home.ok("start s");
}

#[test]
#[ignore = "needs the release"]
fn a_home_that_the_release_has_filled_opens_whole() {
    let home = Home::new();
    old(&home, "run -d --name s builtin sh -c 'echo kept >>/data; cat /data; exit 3'").run().ok();
    assert_eq!(old(&home, "wait s").run().code, 3);
    old(&home, "stop s").run().ok();
    for listing in ["images --json", "procs --json s", "channels --json -a s", "events --json s", "logs s"] {
        assert_eq!(home.ok(listing), old(&home, listing).run().ok(), "{listing}");
    }
    home.lists("ps -a", json!({ "name": "s", "state": "stopped" }));
    home.ok("start s");
    assert_eq!((home.run("wait s").code, home.ok("logs s").as_str()), (3, "kept\nkept\n"));
}

mod kvm {
    use super::*;

    type Build<'a> = &'a dyn Fn(&str) -> Command;

    #[test]
    #[ignore = "needs the release"]
    fn a_snapshot_of_either_build_resumes_under_the_other() {
        let home = Home::new();
        let this = |line: &str| home.berth(line);
        let release = |line: &str| old(&home, line);
        let pairs: [[Build; 2]; 2] = [[&release, &this], [&this, &release]];
        for [saver, restorer] in pairs {
            saver("create --name s -m 256M builtin").run().ok();
            saver("exec -d --id job s sh -c 'echo before; until [ -e /go ]; do sleep 0.1; done; echo after'")
                .run()
                .ok();
            saver("snapshot s saved").run().ok();
            saver("rm -f s").run().ok();
            restorer("restore saved s").run().ok();
            restorer("exec --user nobody-here s true").run().refused(&["nobody-here"]);
            restorer("exec s touch /go").run().ok();
            assert_eq!(restorer("attach s/job").run().ok(), "before\nafter\n");
            restorer("rm -f s").run().ok();
            restorer("snapshots rm saved").run().ok();
        }
    }

    #[test]
    #[ignore = "needs the release"]
    fn the_release_refuses_to_start_a_suspended_sandbox() {
        let home = Home::with_sandbox("-m 128M");
        home.guest("echo in memory >/dev/shm/file").ok();
        home.ok("suspend s");
        old(&home, "start s").run().refused(&["newer"]);
        home.ok("start s");
        assert_eq!(home.guest("cat /dev/shm/file").ok(), "in memory\n");
    }
}
