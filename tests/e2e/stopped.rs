//! The files of a sandbox that does not run, tar streams, and snapshots of a disk alone.

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_finished_job_is_read_and_written_without_running_again() {
    let home = Home::new();
    home.ok("run --name s -v out:/out --tmpfs /scratch builtin sh -c 'echo ran | tee -a /runs /out/report; ln -s /out /link'");
    let (described, events) = (home.json("inspect s"), home.ok("events s"));
    home.write("there", "from the host");
    home.shell("berth cp --chown user there s:/; berth cp s:/there back; cmp there back; berth cp s:/out/report .")
        .ok();
    assert_eq!(home.shell("berth cp s:/runs - | tar -xO; cat report; berth logs s").ok(), "ran\nran\nran\n");
    assert!(home.shell("berth cp s:/there - | tar -tv --numeric-owner").ok().contains(" 1000/1000 "));

    let all = home.shell("berth cp s:/ - | tar -t").ok();
    assert!(all.contains("out/report") && !all.contains("proc/1"), "{all}");

    // What would be lost is refused.
    home.run("cp there s:/scratch/").refused(&["/scratch", "berth start s"]);
    home.run("cp there s:/link/").refused(&["Read-only"]);
    home.run("cp s:/missing .").refused(&["/missing", "No such file"]);
    assert_eq!((home.json("inspect s"), home.ok("events s")), (described, events));
    assert!(!home.path("home/sandboxes/s/helper").exists());
}

#[test]
fn a_crashed_sandbox_gives_what_it_had_synced_and_a_killed_copy_leaves_nothing() {
    let home = Home::with_sandbox("");
    home.guest("echo synced >/file; sync").ok();
    signal(home.pid("vmm"), SIGKILL);
    eventually("it has crashed", || home.state() == "crashed");
    assert_eq!(home.ok("diff s"), "A /file\n");

    let helper = home.path("home/sandboxes/s/helper");
    let copy = home.berth("cp - s:/").start();
    eventually("the helper runs", || {
        std::fs::read_to_string(helper.join("state.json")).is_ok_and(|state| state.contains("running"))
    });
    assert_eq!(home.state(), "crashed");
    copy.signal(SIGKILL);
    eventually("the helper has gone", || !helper.exists());
    home.ok("start s");
    assert_eq!(home.guest("cat /file").ok(), "synced\n");
}

#[test]
fn tar_streams_go_both_ways_with_their_owners_or_another() {
    let home = Home::with_sandbox("");
    let make = "umask 022; mkdir -p tree/inner; echo a >tree/a; ln tree/a tree/b; ln -s a tree/c; mkfifo tree/d; chmod 4755 tree/a
        tar -cf tree.tar --owner 12 --group 34 -C tree .; berth exec s mkdir /x /y";
    home.shell(make).ok();
    home.shell(
        "berth cp - s:/x <tree.tar; gzip <tree.tar | berth cp --chown user:0 - s:/y; berth cp --chown 5:6 tree s:/z",
    )
    .ok();
    let list = |folder: &str| home.guest(&format!("cd {folder}; stat -c '%n %A %h %u:%g' a c d inner")).ok();
    let expected = "a -rwsr-xr-x 2 OWNER\nc lrwxrwxrwx 1 OWNER\nd prw-r--r-- 1 OWNER\ninner drwxr-xr-x 2 OWNER\n";
    for (folder, owner) in [("/x", "12:34"), ("/y", "1000:0"), ("/z", "5:6")] {
        assert_eq!(list(folder), expected.replace("OWNER", owner));
    }
    assert_eq!(home.shell("berth cp s:/x - | tar -t | sort | xargs").ok(), "x x/a x/b x/c x/d x/inner\n");

    home.shell("head -c 1024 tree.tar | berth cp - s:/x").refused(&["no whole tar archive"]);
    home.run("cp - s:/x").refused(&["no whole tar archive"]);
    assert_eq!(list("/x"), expected.replace("OWNER", "12:34"));
    home.shell("berth cp - s:/x <tree.tar").ok();
    assert_eq!(home.guest("ls -A /x | xargs; cat /x/b").ok(), "a b c d inner\na\n");
    home.shell("berth cp - s:/none <tree.tar").refused(&["/none", "no folder"]);
    home.run("cp --chown nobody-here tree s:/").refused(&["nobody-here", "--chown"]);
    home.run("cp --chown user s:/x out").refused(&["--chown"]);
}

#[test]
fn a_disk_alone_is_saved_restored_and_forked() {
    let home = Home::new();
    home.ok("run -d --name s builtin sh -c 'echo >>/boots; exec sleep 1000'");
    home.guest("until [ -e /boots ]; do sleep 0.1; done; echo one >/file").ok();
    home.ok("snapshot --disk-only s first");
    home.lists("snapshots ", json!({ "name": "first", "disk_only": true }));
    home.guest("echo two >/file").ok();
    home.ok("stop -t 0 s");
    assert_eq!(home.ok("fork --disk-only s copy"), "copy\n");
    home.ok("restore first s");
    let read = "sh -c 'until [ $(wc -l </boots) = 2 ]; do sleep 0.1; done; cat /file /etc/hostname'";
    assert_eq!(home.ok(&format!("exec s {read}")), "one\ns\n");
    assert_eq!(home.ok(&format!("exec copy {read}")), "two\ncopy\n");
}
