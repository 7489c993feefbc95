//! What only the `kvm` engine has: snapshots, forks, templates, and memory that goes back to the host.

use std::collections::HashSet;
use std::fs;
use std::io::Read;

use berth::{Error, Exec, Offsets, ProcessEvent, View};
use serde_json::json;

use crate::harness::*;

#[test]
fn many_cpus_and_memory_beyond_four_gib_work() {
    let home = Home::new();
    let shown = home.ok("run --cold --cpus 32 -m 5G builtin sh -c 'nproc; grep -c ^100000000-.*RAM /proc/iomem'");
    assert_eq!(shown, "32\n1\n");
    let log = home.ok("run --cold --cpus 1 -m 5G builtin dmesg");
    assert!(!log.contains("software IO TLB: mapped"), "it has set bounce buffers aside");
}

#[test]
fn forks_go_on_from_one_number_and_then_share_nothing() {
    let home = Home::with_sandbox("-m 256M");
    let counter = "n=0; while read word; do n=$((n + 1)); [ $word = stop ] && break; echo $n; done; cat /mine; head -c 16 /dev/urandom | md5sum; echo $n";
    let mut client = home.berth("exec -i --id counter s sh -c").arg(counter).start();
    client.send("a\nb\n");
    assert_eq!([client.line(), client.line()], ["1", "2"]);
    let names: Vec<_> = (0..10).map(|index| format!("f{index}")).collect();
    home.ok(&format!("fork s {}", names.join(" ")));
    let (mut randoms, mut keys) = (HashSet::new(), HashSet::new());
    names.iter().for_each(|name| _ = home.ok(&format!("exec {name} sh -c 'hostname >>/mine'")));
    for name in &names {
        let rest = home.berth(&format!("attach -i --from 4 {name}/counter")).feed(b"stop\n").ok();
        let [mine, random, count] = rest.lines().collect::<Vec<_>>()[..] else { panic!("{rest}") };
        assert_eq!([mine, count], [name, "3"]);
        let key = fs::read_to_string(home.path(&format!("home/ssh/{name}.berth"))).unwrap();
        assert!(randoms.insert(random.to_owned()) && keys.insert(key[3..].to_owned()));
    }
    assert_eq!(home.ok("ssh f0 hostname"), "f0\n");
    client.send("c\n");
    assert_eq!(client.line(), "3");
}

#[test]
fn snapshot_and_restore_cycles_under_traffic_lose_no_byte() {
    let home = Home::with_sandbox("-m 256M --cpus 2");
    let (berth, name) = (home.library(), "s".parse().unwrap());
    block_on(async {
        let mut sandbox = home.sandbox();
        let script =
            "n=0; while :; do seq $((n + 1)) $((n + 200)); n=$((n + 200)); echo $n >/progress; sleep 0.05; done";
        let id = sandbox.spawn_detached(Exec::new(["sh", "-c", script])).await.unwrap();
        let mut seen = Vec::new();
        for cycle in 0..scale(5, 200) {
            let from = Offsets { stdout: seen.len() as u64, stderr: 0 }.into();
            let mut process = sandbox.attach(&id, View::Follow { from, input: false }).await.unwrap();
            let ProcessEvent::Output(_, data) = process.next().await.unwrap() else { panic!("no output") };
            seen.extend(data);
            let snapshot = format!("c{cycle}").parse().unwrap();
            berth.snapshot(&sandbox, &snapshot).await.unwrap();
            sandbox = berth.restore(&snapshot, &name).await.unwrap();
            berth.remove_snapshot(&snapshot).unwrap();
            assert!(matches!(process.wait().await, Err(Error::ChannelLost { .. })));
        }
        assert!(seq(seen.len()).as_bytes().starts_with(&seen));
    });
    home.lists("channels -a s", json!({ "reason": "sandbox_restored" }));
    home.lists("ps -a", json!({ "generation": scale(5, 200) + 1 }));
}

#[test]
fn a_damaged_snapshot_is_refused_and_a_failed_one_harms_nothing() {
    let home = Home::new();
    home.cramp("home/snapshots", "1M");
    home.ok("create --name s -m 256M builtin");
    home.run("snapshot s cramped").refused(&["No space"]);
    home.shell("umount home/snapshots").ok();
    home.ok("snapshot s good");
    let interrupted = home.berth("snapshot s cut").start();
    eventually("the snapshot has begun", || home.path("home/snapshots").read_dir().unwrap().count() == 2);
    drop(interrupted);
    home.ok("exec s true");
    let state = fs::read(home.path("home/snapshots/good/state")).unwrap();
    let changed = |at: usize, mend: bool| {
        let mut state = state.clone();
        state[at] ^= 2;
        let mut sum = flate2::Crc::new();
        sum.update(&state[16..]);
        mend.then(|| state[12..16].copy_from_slice(&sum.sum().to_le_bytes()));
        state
    };
    // The CPU's maker is named first for the release, and then in the table that counts.
    let maker = postcard::to_stdvec(&std::arch::x86_64::__cpuid(0).ebx).unwrap();
    let maker = (0..state.len()).filter(|at| state[*at..].starts_with(&maker)).nth(1).unwrap();
    for (bytes, why) in
        [(changed(8, false), "format 3"), (changed(900, false), "corrupt"), (changed(maker, true), "unlike CPU")]
    {
        home.write("home/snapshots/good/state", bytes);
        home.run("restore good s").refused(&[why]);
    }
    home.write("home/snapshots/good/state", state);
    home.ok("restore good copy");
    home.shell("cd home/snapshots; cp -a good short; truncate -s 1M short/memory").ok();
    home.run("restore short other").refused(&["truncated"]);
    home.lists("ps -a", json!({ "name": "s", "state": "running", "generation": 1 }));
}

#[test]
fn templates_hold_no_secret_and_are_rebuilt_when_damaged() {
    let home = Home::with_sandbox("-m 128M -e SECRET=hunter2hunter2");
    let from_template = |options: &str| {
        home.shell(&format!("berth rm -f s; berth create --name s -m 128M {options} builtin")).ok();
        home.json("stats s")["from_template"] == true
    };
    let memory = home.shell("ls home/templates/*/memory").ok();
    let mut saved = Vec::new();
    fs::File::open(home.path(memory.trim())).unwrap().read_to_end(&mut saved).unwrap();
    assert!(!saved.split(|byte| *byte == b'h').any(|rest| rest == b"unter2"));
    assert!(from_template("") && !from_template("--cold"));
    home.shell(&format!("dd if=/dev/zero of={} bs=1M seek=16 count=4 conv=notrunc", memory.trim())).ok();
    assert!(!from_template("") && from_template(""));
    assert_eq!(home.shell("berth prune; ls home/templates; berth exec s echo alive").ok(), "alive\n");
}

#[test]
fn a_template_has_the_shell_read_and_learns_a_working_set_that_may_be_damaged() {
    let home = Home::with_sandbox("-m 128M");
    let again = "berth rm -f s; berth create --name s -m 128M builtin";
    home.shell(again).ok();
    let sectors_read = || home.guest("awk '{print $3}' /sys/block/vda/stat").ok().trim().parse::<u64>().unwrap();
    let before = sectors_read();
    home.guest("cat /bin/sh >/dev/null").ok();
    assert_eq!(sectors_read(), before);
    // The machine answers in order, so this follows the list.
    assert_eq!(home.json("stats s")["from_template"], true);
    home.shell("test -s home/templates/*/working-set").ok();

    home.shell(&format!("printf 'no list of pages!' >$(ls home/templates/*/working-set); {again}")).ok();
    assert_eq!(home.guest("cat /etc/hostname").ok(), "s\n");
    assert_eq!(home.json("stats s")["from_template"], true);
}

#[test]
fn the_kernel_has_its_mitigations_and_a_heap_at_a_random_address() {
    let home = Home::new();
    let script = "echo 1 >/proc/sys/kernel/kptr_restrict; grep -q Vulnerable /sys/devices/system/cpu/vulnerabilities/spectre_v1 ||
        grep -m 1 -v '^0xffffffff' /proc/vmallocinfo | cut -d - -f 1";
    let heap = || home.berth("run --cold builtin sh -c").arg(script).run().ok();
    let first = heap();
    assert!(first.starts_with("0xffff") && first != heap(), "{first}");
}

#[test]
fn the_kernels_code_is_at_a_random_address() {
    let home = Home::new();
    let code = || home.ok("run --cold -m 128M builtin grep -m 1 ' T _stext' /proc/kallsyms");
    let first = code();
    // There are some 500 places, so two boots may draw the same.
    assert!(first.starts_with("ffffffff") && (0..4).any(|_| code() != first), "{first}");
}

#[test]
fn sandboxes_with_different_shares_start_from_one_template() {
    let home = Home::new();
    home.shell("mkdir a b; echo first >a/f; echo second >b/f; berth run -m 128M -v a:/a builtin cat /a/f").ok();
    home.ok("create --name s -m 128M -v b:/b -v a/f:/alone:ro builtin");
    assert_eq!(home.json("stats s")["from_template"], true);
    assert_eq!(home.guest("cat /b/f /alone; test ! -e /a").ok(), "second\nfirst\n");
}

#[test]
fn sandboxes_with_different_volumes_start_from_one_template_that_has_nothing_of_them() {
    let home = Home::new();
    home.shell("berth volume create --size 64M small; berth volume create --size 256M large").ok();
    home.shell("printf hunter2hunter2 | dd of=home/volumes/small/disk conv=notrunc").ok();
    home.shell("berth run -m 128M -v small:/a -v large:/b builtin sh -c 'echo first >/a/f; echo second >/b/f'").ok();
    assert_eq!(home.shell("grep -l hunter2hunter2 home/templates/*/memory | wc -l").ok(), "0\n");
    // That run has not waited for its machine's end, and both volumes are free all the same.
    home.ok("create --name s -m 128M -v large:/long/path:ro -v small:/b builtin");
    assert_eq!(home.json("stats s")["from_template"], true);
    let seen = home.guest("cat /long/path/f /b/f /sys/block/vdc/size /sys/block/vdc/ro; touch /b/new").ok();
    assert_eq!(seen, "second\nfirst\n524288\n1\n");
    home.run("run -m 128M -v large:/a:ro -v small:/b builtin true").refused(&["small"]);
    home.shell("berth rm -f s; berth create --name s -m 128M -v large:/a -v small:/b builtin").ok();
    assert_eq!(home.json("stats s")["from_template"], true);
}

#[test]
fn freed_memory_and_disk_go_back_to_the_host() {
    let home = Home::with_sandbox("--cold");
    let status = format!("/proc/{}/status", home.pid("vmm"));
    let used = || {
        (
            home.shell(&format!("awk '/RssAnon/ {{print $2}}' {status}")).ok().trim().parse::<u64>().unwrap() << 10,
            home.json("stats s")["host_disk_bytes"].as_u64().unwrap(),
        )
    };
    home.guest("dd if=/dev/zero of=/dev/shm/fill bs=1M count=150 && dd if=/dev/zero of=/fill bs=1M count=30 && sync")
        .ok();
    let full = used();
    home.guest("rm /dev/shm/fill /fill; sync").ok();
    eventually("both shrink", || used().0 + (100 << 20) < full.0 && used().1 + (25 << 20) < full.1);
}

#[test]
fn a_fork_makes_all_its_copies_or_none() {
    let home = Home::with_sandbox("-m 128M");
    // The second copy finds no room for its disk.
    home.cramp("home/sandboxes/b", "4K");
    assert_eq!(home.run("fork s a b").code, 125);
    assert_eq!(home.json("ps -a").as_array().unwrap().len(), 1);
    home.shell("umount home/sandboxes/b").ok();
}

#[test]
fn a_restore_has_the_output_of_its_snapshot_and_records_on() {
    let home = Home::with_sandbox("-m 128M");
    home.ok("exec -d --id job s sh -c 'head -c 9000000 /dev/zero; touch /said; until [ -e /go ]; do sleep 0.1; done; cat /go'");
    home.guest("until [ -e /said ]; do sleep 0.1; done").ok();
    home.ok("snapshot s saved");
    for word in ["one", "second"] {
        home.guest(&format!("echo {word} >/word; mv /word /go")).ok();
        home.shell("berth wait s/job; berth stop s").ok();
        assert!(home.run("logs s/job").bytes == [&[0; 9_000_000][..], word.as_bytes(), b"\n"].concat());
        home.ok("restore saved s");
    }
}

#[test]
fn a_guest_from_a_template_reaches_all_its_memory_on_a_full_disk() {
    let home = Home::new();
    home.cramp("home", "120M");
    home.shell("berth run -m 128M --disk 16M builtin true; berth create --name s -m 128M --disk 16M builtin").ok();
    assert_eq!(home.json("stats s")["from_template"], true);
    home.fill_disk();
    home.ok("exec s dd if=/dev/zero of=/dev/null bs=40M count=1");
}

#[test]
fn a_fork_may_dial_what_its_source_had_resolved() {
    let (home, _names) = crate::network::networked("-m 128M --allow site.test:80");
    home.guest("nc site.test 80").ok();
    home.ok("fork s copy");
    assert_eq!(home.ok("exec copy nc 93.184.216.1 80"), "93.184.216.1\n");
}

#[test]
fn a_guest_keeps_time_by_kvms_clock_and_a_template_does_not_set_it_back() {
    let home = Home::new();
    let script = "cat /sys/devices/system/clocksource/clocksource0/current_clocksource
        before=$(date +%s); sleep 1; [ $(date +%s) -gt $before ]; grep -cE 'perfctr|waitpkg|amx' /proc/cpuinfo || true";
    for _ in ["a cold boot", "a template"] {
        assert_eq!(home.berth("run builtin sh -ec").arg(script).run().ok(), "kvm-clock\n0\n");
    }
}
