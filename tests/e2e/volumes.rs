//! Named volumes.

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_volume_outlasts_its_sandboxes_with_true_owners_and_locks() {
    let home = Home::new();
    let first =
        home.run("run -u user -v cache:/cache -v users:/home builtin sh -c 'ls -A /cache; echo kept >/cache/file'");
    assert!(first.err.contains("made the volume cache"), "{first:?}");
    assert_eq!(first.ok(), "");

    // It may lie inside a share, and a bare name that is a folder here is a share.
    home.shell("mkdir src").ok();
    home.ok("create --name s -v src:/src --mount type=volume,src=cache,dst=/src/deps -v users:/other builtin");
    assert_eq!(
        home.guest("stat -c '%U %s' /src/deps/file; stat -c %U /other/user; chown 123:456 /src/deps").ok(),
        "user 5\nuser\n"
    );
    assert_eq!(home.guest("stat -c %u:%g /src/deps; grep -c ' /src/deps ext4' /proc/mounts").ok(), "123:456\n1\n");
    assert_eq!(home.shell("find src; berth volume ls -q").ok(), "src\nsrc/deps\ncache\nusers\n");

    // Even a forced removal flushes it.
    home.guest("echo late >/src/deps/file").ok();
    home.run("volume rm cache").refused(&["cache", "sandbox s"]);
    assert_eq!(home.ok("volume prune"), "");
    home.ok("rm -f s");
    assert_eq!(home.ok("run -v cache:/c:ro builtin cat /c/file"), "late\n");
    assert_eq!(home.ok("volume prune"), "cache\nusers\n");
    assert_eq!(home.shell("ls -A home/volumes").ok(), "");
}

#[test]
fn one_sandbox_writes_or_many_read_and_a_killed_writer_loses_nothing_synced() {
    let home = Home::with_sandbox("-v data:/data");
    home.guest("seq 1000 >/data/file; sync").ok();
    home.run("run -v data:/data builtin true").refused(&["data", "written by sandbox s", "berth stop s"]);
    home.run("run -v data:/data:ro builtin true").refused(&["written by sandbox s"]);
    home.run("snapshot s both").refused(&["--disk-only"]);
    home.run("fork --disk-only s copy").refused(&["written by sandbox s"]);
    assert_eq!(home.ok("volume inspect -f {{.held_by}} data"), "[\"s\"]\n");

    signal(home.pid("keeper"), SIGKILL);
    eventually("it has crashed", || home.state() == "crashed");
    in_parallel(2, 2, |index| _ = home.ok(&format!("create --name r{index} -v data:/data:ro builtin")));
    assert_eq!(home.ok("exec r0 cat /data/file") + &home.ok("exec r1 cat /data/file"), seq(1000).repeat(2));
    assert_ne!(home.run("exec r0 sh -c 'mount -o remount,rw /data; echo >/data/file'").code, 0);
    let before = home.json("inspect s");
    home.run("start s").refused(&["read by sandbox r0"]);
    assert_eq!(home.json("inspect s"), before);
    home.ok("rm -f r0 r1");
    home.ok("start s");
    assert_eq!(home.guest("cat /data/file").ok(), seq(1000));
}

#[test]
fn volumes_are_made_with_a_size_and_bad_mounts_are_refused() {
    let home = Home::new();
    home.ok("volume create --size 32M small");
    home.ok("volume create small");
    home.run("volume create --size 64M small").refused(&["32 MiB"]);
    home.run("volume create --size 1M tiny").refused(&["16M"]);
    home.run("volume inspect none").refused(&["no volume none"]);
    assert_eq!(home.ok("volume ls --format '{{.Name}} {{.SizeBytes}}'"), "small 33554432\n");
    for (options, words) in [
        ("-v /data", "NAME:/data"),
        ("-v small:/a -v small:/b", "twice"),
        ("-v small:/a --tmpfs /a/", "two mounts"),
        ("--tmpfs /sys", "for itself"),
        ("-v a:/a -v b:/b -v c:/c -v d:/d -v e:/e", "at most 4"),
        ("-v ./missing:/a", "cannot share"),
        ("--mount type=volume,dst=/a", "src="),
        ("--mount type=bind,src=.,dst=/a,bind-propagation=shared", "bind-propagation"),
    ] {
        home.run(&format!("run {options} builtin true")).refused(&[words]);
    }
    home.shell("mkdir share").ok();
    let all = "-v small:/a -v b:/b -v c:/c:ro -v d:/d -v share:/share";
    assert_eq!(
        home.ok(&format!(
            "run {all} builtin sh -c 'cat /dev/zero 2>/dev/null >/a/x; ls /c; touch /b/x /d/x; du -m /a | wc -l'"
        )),
        "1\n"
    );
    assert_eq!(
        home.json("df -v")[1],
        json!({ "type": "volumes", "name": "b", "size_bytes": home.size("home/volumes/b"), "in_use": false })
    );
}
