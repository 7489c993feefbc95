//! `update`, `rename` and `restart`.

use std::net::{TcpListener, TcpStream};

use serde_json::json;

use crate::harness::*;
use crate::network::networked;

#[test]
fn ports_and_labels_change_at_once_and_all_or_not_at_all() {
    let home = Home::with_sandbox("-l old=1 -p 0:7");
    home.serve(7, "nc -ll -p 7 -e cat");
    home.serve(8, "nc -ll -p 8 -e echo eight");
    let first = home.ok("port s 7").trim().parse().unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    home.run(&format!("update -l new=2 -p 0:8 -p {}:9 s", taken.local_addr().unwrap())).refused(&["cannot listen"]);
    assert_eq!(
        (home.ok("port s").lines().count(), home.json("inspect s")["labels"].clone()),
        (1, json!({ "old": "1" }))
    );

    home.ok("update -l new=2 --label-rm old -p 0:8 s");
    assert_eq!(home.ok("ps -q --filter label=new=2"), "s\n");
    assert_eq!(exchange(home.ok("port s 8").trim().parse().unwrap(), b"").unwrap(), b"eight\n");
    assert_eq!(exchange(first, b"seven").unwrap(), b"seven");
    home.ok("update --publish-rm 7 s");
    assert!(TcpStream::connect(first).is_err());
    home.run("port s 7").refused(&["does not publish"]);
    home.run("update s").refused(&["nothing to change"]);

    home.ok("restart -t 0 s");
    assert!(home.ok("port s").starts_with("8/tcp -> 127.0.0.1:"));
    assert_eq!(home.json("inspect s")["labels"], json!({ "new": "2" }));
}

#[test]
fn a_new_policy_counts_at_once_and_closes_what_it_does_not_allow() {
    let (home, _names) = networked("--net public");
    let _silent = TcpListener::bind("93.184.216.1:81").unwrap();
    let connection = home.berth("exec -i s nc site.test 81").start();
    home.lists("channels s", json!({ "kind": "egress", "state": "open" }));
    home.ok("update --allow other.test:80 s");
    connection.finish();
    home.lists("channels -a s", json!({ "target": "93.184.216.1:81", "reason": "denied" }));
    assert_eq!(home.guest("nc other.test 80").ok(), "93.184.216.1\n");
    home.ok("update --net none s");
    assert_ne!(home.guest("nc other.test 80").code, 0);
}

#[test]
fn a_shape_counts_from_the_next_boot_and_a_disk_grows() {
    let home = Home::with_sandbox("--disk 64M -m 128M");
    home.guest("echo kept >/file").ok();
    home.run("update --disk 32M s").refused(&["cannot shrink", "berth commit"]);
    home.run("update -m 1M s").refused(&["too little memory"]);
    home.ok("update --disk 40G -m 256M --cpus 1.5 s");
    let info = home.json("inspect s");
    assert_eq!((&info["memory_bytes"], &info["next_shape"]["memory_bytes"]), (&json!(128 << 20), &json!(256 << 20)));

    home.ok("restart s");
    assert_eq!(home.guest("cat /file /sys/fs/cgroup/cpu.max; nproc").ok(), "kept\n150000 100000\n2\n");
    let guest = home.json("stats s")["guest"].take();
    assert!(
        guest["disk_total_bytes"].as_u64() > Some(30 << 30) && guest["memory_total_bytes"].as_u64() > Some(200 << 20),
        "{guest}"
    );
    home.guest("dd if=/dev/zero of=/large bs=1M count=80 conv=fsync && rm /large").ok();
    home.ok("stop s");
    assert!(home.size("home/sandboxes/s/disk") < 150 << 20);
    home.shell("e2fsck -fn home/sandboxes/s/disk").ok();

    home.shell("sed -i 's/,\"disk_kind\":\"grown\"//' home/sandboxes/s/spec.json").ok();
    home.run("update --disk 50G s").refused(&["older berth", "berth commit s"]);
}

#[test]
fn a_sandbox_is_renamed_while_it_runs_and_its_old_name_is_free() {
    let home = Home::new();
    home.ok("run -d --rm --name old builtin sh -c 'echo up; sleep 1000'");
    let mut client = home.berth("exec -i old cat").start();
    client.send("before\n");
    assert_eq!(client.line(), "before");
    home.ok("rename old s");
    home.ok("create --name old builtin");
    home.run("rename s old").refused(&["old is taken"]);
    client.send("after\n");
    assert_eq!(client.line(), "after");
    assert_eq!(home.ok("ssh s hostname") + &home.ok("logs s"), "old\nup\n");

    // One that is removed at its end outlasts a restart, and then takes only itself along.
    home.ok("restart -t 0 s");
    assert_eq!(home.ok("exec s hostname"), "s\n");
    home.ok("stop -t 0 s");
    assert_eq!(home.ok("ps -aq"), "old\n");
    assert_eq!(home.shell("ls home/ssh").ok(), "id_ed25519\nold.berth\n");
}
