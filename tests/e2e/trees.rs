//! A process together with what it has started: `--replace`, `kill --tree`, `top`, and kills for memory.

use serde_json::json;

use crate::harness::*;

#[test]
fn repeating_an_ended_process_says_so_and_replace_runs_it_again() {
    let home = Home::with_sandbox("");
    let job = "--id web s sh -c 'echo >>/runs; wc -l </runs; exit 3'";
    assert_eq!(home.run(&format!("exec -d {job}")).err, "");
    assert_eq!(home.run("wait s/web").code, 3);
    let again = home.run(&format!("exec -d {job}"));
    assert!(again.code == 0 && again.err.contains("exited with 3") && again.err.contains("--replace"), "{again:?}");
    assert_eq!(home.run(&format!("exec --replace {job}")).out(), "2\n");

    // One that runs is killed with all that it started, and its client is told.
    let mut first = home.berth("exec --replace --id web s sh -c 'setsid sleep 777 & echo up; wait'").start();
    assert_eq!(first.line(), "up");
    home.ok("exec -d --replace --id web s echo second");
    assert_eq!(first.finish().code, 137);
    assert_eq!(home.ok("attach s/web") + &home.ok("top s").lines().count().to_string(), "second\n1");

    home.ok("restart s");
    assert_eq!(home.ok("exec --replace --id web s echo third"), "third\n");
    home.run("exec --replace s true").refused(&["--id"]);
}

#[test]
fn what_a_process_leaves_behind_is_shown_and_can_be_ended() {
    let home = Home::with_sandbox("");
    home.ok("exec -d --id other s sleep 999");
    home.ok("exec -u user --id job s sh -c 'setsid sh -c \"sleep 777 & sleep 888\" >/dev/null 2>&1 &'");
    home.lists("top s", json!({ "command": "sleep 777", "process": "job", "is_leftover": true, "user": "user" }));
    assert!(home.ok("top s").contains("job (exited)"));
    home.run("kill s/job").refused(&["already exited", "--tree"]);
    home.run("kill s").refused(&["no process main", "berth stop"]);
    home.run("exec --id job s true").refused(&["another command", "--replace"]);
    home.ok("kill --tree s/job");
    assert_eq!(home.json("top s").as_array().unwrap().len(), 1);
    home.ok("kill --tree s/job");
    home.run("kill --tree s/none").refused(&["no process none"]);

    let waited = home.run("wait --timeout 0.2 s/other");
    assert!(waited.code == 124 && waited.err.contains("runs on"), "{waited:?}");
    home.ok("kill --tree -s TERM s/other");
    assert_eq!(home.run("wait --timeout 1m s/other").code, 143);
}

#[test]
fn a_child_that_is_killed_for_memory_gives_an_event() {
    let home = Home::with_sandbox("-m 128M");
    home.ok("exec -d --id build s sh -c 'tail /dev/zero; sleep 1000'");
    eventually("it is told of", || home.ok("events s").contains("out of memory: the kernel killed 1 in process build"));
    home.lists("procs s", json!({ "id": "build", "state": "running" }));
    assert_eq!(home.ok("events --json s").matches(r#""event":"out_of_memory""#).count(), 1);
}

#[test]
fn attaching_to_a_terminal_without_input_says_how_to_type() {
    let home = Home::with_sandbox("");
    home.ok("exec -dit --id shell s true");
    assert!(home.run("attach s/shell").err.contains("berth attach -i s/shell"));
}
