//! The commands and options that Docker's users reach for.

use std::time::SystemTime;

use serde_json::json;

use crate::harness::*;
use crate::network::resolvers;

#[test]
fn options_of_run_shape_the_guest() {
    let home = Home::new();
    private_network(&home);
    let asked = resolvers();
    let options = "--hostname box --add-host db:192.0.2.7 --net public --dns 127.0.0.3 --dns-search corp.test --read-only \
        --tmpfs /run:size=1m --mount type=tmpfs,dst=/t,tmpfs-mode=700 --shm-size 8M --ulimit nofile=100:200 --cpus 0.5 \
        --stop-signal USR1 --pull never";
    home.ok(&format!(
        "run -d --name s {options} builtin sh -c 'trap \"exit 9\" USR1; touch /run/up; sleep 1000 & wait'"
    ));
    let seen = "hostname; grep db /etc/hosts; ulimit -Sn; ulimit -Hn; cat /sys/fs/cgroup/cpu.max; stat -c %a /t
        for folder in /run /dev/shm; do df -k $folder | awk 'END { print $2 }'; done; until [ -e /run/up ]; do sleep 0.1; done";
    assert_eq!(home.guest(seen).ok(), "box\n192.0.2.7\tdb\n100\n200\n50000 100000\n700\n1024\n8192\n");
    assert!(home.guest("touch /file").err.contains("Read-only"));
    home.guest("nc short 80");
    assert_eq!(asked.recv().unwrap(), "short.corp.test.");
    home.ok("stop s");
    assert_eq!(
        home.ok("inspect -f '{{.State.ExitCode}} {{.State.Running}} {{.State}} {{.CpuLimit}}' s"),
        "9 false stopped 0.5\n"
    );
    home.run("run --pull never absent true").refused(&["--pull is never"]);
}

#[test]
fn filters_and_templates_pick_and_print() {
    let home = Home::new();
    home.ok("create --name web-1 -l job=1 -l tier=web builtin");
    home.ok("create --name web-2 -l job=2 -l tier=web builtin");
    home.ok("run --name done -l job=1 builtin true");
    for (filters, names) in [
        ("-f label=job=1", "web-1\n"),
        ("-a -f label=job=1", "done\nweb-1\n"),
        ("-f label=tier -f label=job=2", "web-2\n"),
        ("-a -f name=^done$ -f name=2", "done\nweb-2\n"),
        ("-f status=exited -f ancestor=builtin", "done\n"),
    ] {
        assert_eq!(home.ok(&format!("ps -q {filters}")), names, "{filters}");
    }
    assert_eq!(home.ok(r#"ps --format 'table {{.Names}}\t{{.Label "job"}}'"#), "NAMES  JOB\nweb-1  1\nweb-2  2\n");
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&home.ok("inspect -f '{{json .}}' done")).unwrap(),
        home.json("inspect done")
    );
    home.run("ps --format {{.Colour}}").refused(&[".Colour", ".image"]);
    home.run("ps -f colour=red").refused(&["colour", "label"]);
    assert_eq!(home.ok("info -f '{{.Running}}/{{.Sandboxes}}'") + &home.ok("version -f {{.Version}}"), "2/3\n0.1.0\n");

    assert_eq!(
        home.shell("berth pause web-2; berth unpause web-2; berth stop --filter label=job=2").ok(),
        "web-2\n".repeat(3)
    );
    assert_eq!(home.ok("rm -f --filter label=job=1"), "done\nweb-1\n");
    assert_eq!(home.ok("rm --filter label=job=1") + &home.ok("ps -aq"), "web-2\n");
}

#[test]
fn logs_begin_at_a_line_or_a_time() {
    let home = Home::with_sandbox("");
    home.ok("exec -di --id job s sh -c 'seq 3; read go; echo error >&2; read go; printf \"4\\n5\"'");
    eventually("it has begun", || home.ok("logs s/job") == seq(3));
    let between = SystemTime::now();
    let mut client = home.berth("attach -i s/job").start();
    client.send("\n");
    eventually("it has gone on", || home.run("logs s/job").err == "error\n");
    let follower = home.berth("logs -f --tail 2 s/job").start();
    home.lists("channels s", json!({ "process": "job", "state": "open", "bytes_in": 0, "bytes_out": 12 }));
    client.send("\n");
    client.finish().ok();
    assert!(follower.finish().ok().ends_with("4\n5"));
    home.ok("exec --id watched s echo unrecorded");
    home.run("logs -t s/watched").refused(&["recorded", "-d"]);

    home.ok("stop s");
    let logs = |options: &str| {
        let ran = home.run(&format!("logs {options} s/job"));
        (ran.out(), ran.err)
    };
    assert_eq!(logs("--tail 2"), ("4\n5".into(), String::new()));
    assert_eq!(logs("-n 4"), ("3\n4\n5".into(), "error\n".into()));
    assert_eq!(logs("--tail 0"), Default::default());
    assert_eq!(logs("--since 1h"), logs("--tail all"));
    assert_eq!(logs(&format!("--since {}", humantime::format_rfc3339(between))), logs("--tail 3"));
    let times: Vec<_> =
        logs("-t").0.lines().map(|line| humantime::parse_rfc3339(&line[..30]).unwrap() > between).collect();
    assert_eq!(times, [false, false, false, true, true]);
}

#[test]
fn an_env_file_is_dockers_and_warns_and_a_dotenv_is_read_as_meant() {
    let home = Home::with_sandbox("");
    home.write("plain", "A=\"a b\"\nB=b # why\n");
    let ran = home.run("exec --env-file plain s sh -c 'echo \"$A|$B\"'");
    assert!(ran.err.contains("A and 1 more") && ran.err.contains("--dotenv"), "{ran:?}");
    assert_eq!(ran.ok(), "\"a b\"|b # why\n");
    home.write("dot", "\u{feff}export A=\"a b\"\r\nB=b # why\r\n\r\n# none\r\nC='$B'\r\nD=${B}2\r\n");
    assert_eq!(home.ok("exec --dotenv dot s sh -c 'echo \"$A|$B|$C|$D\"'"), "a b|b|$B|b2\n");
    home.write("bad", "A=1\nB=\"secret\n");
    let bad = home.run("exec --dotenv bad s true");
    assert!(!bad.err.contains("secret"));
    bad.refused(&["the one after A"]);
}

#[test]
fn what_berth_lacks_is_named_with_the_nearest_thing() {
    let home = Home::new();
    for (line, words) in [
        ("run --privileged builtin", ["no --privileged", "every capability"]),
        ("run --restart=always builtin", ["no --restart", "systemd"]),
        ("run -P builtin", ["no -P", "-p 0:PORT"]),
        ("start -a s", ["no -a", "berth attach"]),
        ("build .", ["no `build`", "berth commit"]),
        ("system df", ["no `system`", "berth df"]),
        ("run --memroy 1G builtin", ["found; a similar", "berth run --help"]),
        ("load -i .", ["neither manifest.json", "docker save"]),
        ("run --cpus half builtin", ["--cpus", "0.5"]),
        ("run --ulimit files=3 builtin", ["files", "nofile"]),
    ] {
        home.run(line).refused(&words);
    }
    let help = home.ok("update --help");
    assert!(help.starts_with("Change sandboxes") && !help.contains("default"), "{help}");
    assert!(!home.run("logs --colour s").err.contains("-- --colour"));
}

#[test]
fn df_accounts_for_every_byte_and_prune_takes_what_it_says() {
    let home = Home::with_sandbox("-v data:/data");
    home.shell("berth commit s app; berth snapshot --disk-only s snap; berth stop s; berth run app true").ok();
    home.shell("mkdir home/sandboxes/s/staging home/volumes/.new1; cp /bin/busybox home/sandboxes/s/disk.restored")
        .ok();
    let totals = || home.json("df ").as_array().unwrap().clone();
    let counts: Vec<_> =
        totals().iter().take(4).map(|row| (row["count"].as_u64().unwrap(), row["in_use"].as_u64().unwrap())).collect();
    assert_eq!(counts, [(2, 1), (1, 0), (1, 1), (1, 0)]);
    assert_eq!(totals().iter().map(|row| row["size_bytes"].as_u64().unwrap()).sum::<u64>(), home.size("home"));

    home.ok("prune");
    assert_eq!(home.shell("find home -name staging -o -name '.new*' -o -name disk.restored").ok(), "");
    home.shell("berth rm s; berth snapshots rm snap; berth volume prune; berth prune -af").ok();
    assert!(home.size("home") < 100 << 10 && totals().iter().all(|row| row["reclaimable_bytes"] == 0));
}
