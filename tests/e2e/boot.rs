//! The main job, on either engine, and the ways in which a boot can fail.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;

use crate::harness::*;

#[test]
fn run_keeps_the_streams_apart_and_leaves_nothing() {
    let home = Home::new();
    let ran = home.run("run builtin sh -c 'echo out; echo err >&2; exit 7'");
    assert_eq!((ran.code, ran.out().as_str(), ran.err.as_str()), (7, "out\n", "err\n"));
    assert_eq!(home.run("run builtin no-such-command").code, 127);
    home.assert_nothing_left();
}

#[test]
fn the_guest_has_our_kernel_and_the_asked_shape() {
    let home = Home::with_sandbox("--cpus 2 -m 512M --disk 1G -e A='x y' -w /new --label k=v");
    assert_eq!(home.guest("uname -r | cut -d- -f2; nproc; hostname; echo $A; pwd").ok(), "berth\n2\ns\nx y\n/new\n");
    let kib: u64 = home.guest("awk '/MemTotal/ {print $2}' /proc/meminfo").ok().trim().parse().unwrap();
    assert!((460 << 10..512 << 10).contains(&kib), "{kib}");
    assert_eq!(home.ok("exec -u user s unshare -U -r id -u"), "0\n");
    assert_eq!(home.ok("exec s cat /sys/fs/cgroup/pids.max"), "30000\n");
    assert_eq!(home.guest("touch /made; stat -c %d / /made /bin/busybox | uniq | wc -l").ok(), "1\n");
    assert_eq!(home.guest("test -e /dev/vsock").code, 1);
    let info = home.json("inspect s");
    assert_eq!((info["engine"].as_str().unwrap(), info["labels"]["k"].as_str().unwrap()), (engine().as_str(), "v"));
    assert!(home.ok("logs --console s").contains("Linux version 6.12"));
}

#[test]
fn bulk_data_and_every_write_size_pass_unchanged() {
    let (home, big) = (Home::with_sandbox(""), noise(64 << 20));
    assert!(home.berth("exec -i s cat").feed(&big).bytes == big);
    let part = &big[..3 << 20];
    home.berth("exec -i s sh -c 'cat >/part'").feed(part).ok();
    assert!(home.guest("for size in 4095 32769 65536 1048576; do dd if=/part bs=$size; done").bytes == part.repeat(4));
}

#[test]
fn an_ordinary_user_gets_ssh_and_a_disk_that_lasts() {
    let home = Home::new();
    for (from, to) in [(program(), "berth"), (kernel(), "vmlinux")] {
        fs::copy(from, home.path(to))
            .and_then(|_| fs::set_permissions(home.path(to), PermissionsExt::from_mode(0o755)))
            .unwrap();
    }
    std::os::unix::fs::chown(home.path(""), Some(65534), None).unwrap();
    let kvm_group = fs::metadata("/dev/kvm").map_or(65534, |device| std::os::unix::fs::MetadataExt::gid(&device));
    let script = "export SHELL=/bin/sh; mkdir share
        ./berth create --name s -u user -v share:/share builtin
        echo 'echo kept >~/file; touch /share/made; id -un; exit' | ./berth ssh s
        ./berth ssh s 'exit 3' || echo $?
        ./berth stop s; ./berth start s; ./berth exec s cat /home/user/file
        stat -c %u share/made; find home -perm /077 ! -name image | wc -l
        ./berth rm -f s";
    let ran = home
        .tool("bash")
        .args(["-ec", script])
        .env("BERTH_KERNEL", home.path("vmlinux"))
        .uid(65534)
        .gid(kvm_group)
        .run();
    assert_eq!(ran.ok(), "s\nuser\n3\ns\ns\nkept\n65534\n0\ns\n");
    home.assert_nothing_left();
}

#[test]
fn the_kernel_knows_the_date_from_its_start() {
    let made = Home::new().ok("run --cold -m 128M builtin stat -c %Z /dev/null");
    assert!(made.trim().parse::<u64>().unwrap() > 1_000_000_000, "{made}");
}

#[test]
fn the_vmm_inherits_nothing_of_the_clients_environment() {
    let (home, secret) = (Home::new(), "a secret of the host's");
    home.berth("create --name s -m 128M builtin").env("TOKEN", secret).run().ok();
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", home.pid("vmm"))).unwrap();
    assert!(read("cmdline").starts_with("berth __keeper"));
    let memory = fs::File::open(format!("/proc/{}/mem", home.pid("vmm"))).unwrap();
    let maps = read("maps");
    let areas: Vec<_> = maps.lines().filter(|line| line.ends_with("[stack]") || line.ends_with("[heap]")).collect();
    // A heap that grows after a fork has a second area.
    assert!(maps.contains("[stack]") && maps.contains("[heap]"), "{maps}");
    for area in areas {
        let bound = |index| u64::from_str_radix(area.split(['-', ' ']).nth(index).unwrap(), 16).unwrap();
        let mut bytes = vec![0; (bound(1) - bound(0)) as usize];
        memory.read_exact_at(&mut bytes, bound(0)).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(secret), "{area}");
    }
}

#[test]
fn bad_input_gets_one_line_with_the_remedy() {
    let home = Home::with_sandbox("");
    home.write("junk", noise(4096));
    home.write("half", &fs::read(kernel()).unwrap()[..4 << 20]);
    for (line, words) in [
        ("run --kernel missing builtin true", &["missing", "berth setup"][..]),
        ("run --kernel junk builtin true", &["no x86-64 ELF", "berth setup"]),
        ("run --kernel half builtin true", &["truncated"]),
        ("run -m 8M builtin true", &["too little memory", "--memory"]),
        ("create --name ../x builtin", &["../x", "letters"]),
        ("create --name s builtin", &["taken"]),
        ("run --frobnicate builtin true", &["--frobnicate", "--help"]),
        ("run -p 80:x builtin true", &["80:x"]),
        ("run --allow a..b builtin true", &["a..b"]),
        ("run -v ./nowhere:/x builtin true", &["nowhere"]),
        ("run -u ghost builtin true", &["ghost"]),
        ("exec nobody true", &["nobody", "berth ps"]),
        ("rm s", &["running", "-f"]),
    ] {
        home.run(line).refused(words);
    }
    assert_eq!(home.json("ps -a").as_array().unwrap().len(), 1);
}

#[test]
fn a_guest_panic_is_named_and_a_failed_boot_quotes_the_console() {
    let home = Home::with_sandbox("");
    home.guest("echo c >/proc/sysrq-trigger").refused(&["crashed", "Kernel panic"]);
    assert_eq!(home.state(), "crashed");
    fs::File::options().write(true).open(home.path("home/sandboxes/s/disk")).unwrap().set_len(4096).unwrap();
    home.run("start s").refused(&["did not boot", "mounting ext4", "console ends"]);
}

#[test]
fn a_report_has_the_host_and_each_result_and_tells_of_a_failure() {
    let home = Home::new();
    let report = || fs::read_to_string(home.path("berth-report.txt")).unwrap();
    assert_eq!(home.ok("doctor --report"), "berth-report.txt\n");
    for words in ["model name", "osrelease", "passed   restart", "median of 5", "run --cold", "64 MiB of output"] {
        assert!(report().contains(words), "{words} is not in: {}", report());
    }
    assert_eq!(report().contains("no security boundary"), engine() == "emulated", "{}", report());
    home.assert_nothing_left();
    let failed = home.berth("doctor --report").env("BERTH_KERNEL", "missing").run();
    assert_eq!((failed.code, failed.err.matches("has failed").count()), (125, 3), "{}", failed.err);
    assert_eq!(report().matches("FAILED").count(), 3, "{}", report());
}

#[test]
fn smoke_passes_and_names_a_broken_step() {
    let home = Home::new();
    assert_eq!(home.ok("smoke --junit report.xml").matches("passed").count(), 9);
    assert!(fs::read_to_string(home.path("report.xml")).unwrap().contains(r#"tests="9" failures="0""#));
    home.write("home/ssh/id_ed25519", "broken");
    let ran = home.run("smoke --json");
    assert!(ran.code == 1 && ran.err.contains("failed at ssh"), "{ran:?}");
    assert!(fs::read_to_string(home.path("berth-smoke-logs/console.log")).unwrap().contains("Linux version"));
    let mut interrupted = home.berth("smoke").start();
    assert!(interrupted.line().starts_with("passed   boot"));
    interrupted.signal(nix::sys::signal::SIGINT);
    assert_eq!(interrupted.finish().code, 1);
    home.assert_nothing_left();
}
