//! `--ttl`, `--idle` and `--on-expire`.

use std::time::Duration;

use serde_json::json;

use crate::harness::*;

fn await_state(home: &Home, state: &str) {
    eventually(state, || home.state() == state);
}

#[test]
fn a_deadline_stops_a_paused_sandbox_cleanly_and_says_why() {
    let home = Home::with_sandbox("--ttl 1h");
    assert!(home.json("inspect s")["expires_at"].is_string());
    home.guest("echo kept >/file").ok();
    home.ok("pause s");
    home.ok("update --ttl 1s s");
    await_state(&home, "stopped");
    assert_eq!(home.reason(), "its --ttl of 1s had passed");
    assert!(home.ok("events s").contains("stopped: its --ttl of 1s had passed"));

    home.ok("update --ttl none s");
    home.ok("start s");
    assert_eq!(home.guest("cat /file").ok(), "kept\n");
    assert_eq!(home.json("inspect s")["expires_at"], json!(null));
}

#[test]
fn a_client_or_moving_bytes_are_not_idle_but_a_silent_process_and_a_listing_are() {
    let home = Home::with_sandbox("-p 0:7");
    home.serve(7, "nc -ll -p 7 -e cat");
    let mut client = home.berth("exec -i s cat").start();
    client.send("here\n");
    assert_eq!(client.line(), "here");
    home.ok("update --idle 3s s");
    // Each wait shows that nothing happens in twice that time.
    std::thread::sleep(Duration::from_secs(6));
    home.ok("exec -d --id ticks s sh -c 'for i in $(seq 30); do echo; sleep 0.2; done'");
    drop(client);
    // A connection that merely stays open does not count.
    let _silent = std::net::TcpStream::connect(home.ok("port s 7").trim()).unwrap();
    await_state(&home, "stopped");
    assert_eq!(home.reason(), "it was idle for 3s");
    assert_eq!(home.run("wait s/ticks").code, 0);
}

#[test]
fn a_sandbox_removes_itself_and_leaves_word_of_it() {
    let home = Home::with_sandbox("--idle 1h --on-expire remove -v kept:/kept");
    home.guest("echo unsynced >/kept/file").ok();
    home.ok("rename s t");
    home.ok("update --idle 1s t");
    eventually("it has gone", || home.ok("ps -aq").is_empty());
    home.run("exec t true").refused(&["no sandbox t", "idle for 1s"]);
    assert_eq!(home.ok("run -v kept:/kept builtin cat /kept/file"), "unsynced\n");
    home.assert_nothing_left();
}

#[test]
fn a_run_that_its_deadline_ends_says_so() {
    let home = Home::new();
    for options in ["--name s --rm", "--name kept"] {
        let ran = home.run(&format!("run {options} --ttl 1s builtin sleep 999"));
        assert!(ran.code == 143 && ran.err.contains("because its --ttl of 1s had passed"), "{ran:?}");
    }
    assert_eq!(home.run("run --name s --rm --ttl 1h builtin false").err, "");
}

#[test]
fn an_expiry_that_cannot_work_is_refused() {
    let home = Home::new();
    home.run("create --engine emulated --idle 1m --on-expire suspend builtin").refused(&["suspend", "emulated"]);
    home.run("run --ttl 1m --on-expire suspend builtin true").refused(&["suspend cannot work"]);
    home.run("create -v .:/src --ttl 1m --on-expire suspend builtin").refused(&["suspend cannot work"]);
    home.run("create --ttl soon builtin").refused(&["--ttl", "10m"]);
    home.run("create --ttl 0 builtin").refused(&["--ttl", "none"]);
    home.run("create --ttl 9999years builtin").refused(&["ten years"]);
    home.assert_nothing_left();
}
