//! `suspend`, which only the `kvm` engine can do.

use crate::harness::*;

#[test]
fn the_emulated_engine_refuses_and_goes_on() {
    let home = Home::with_sandbox("--engine emulated");
    home.run("suspend s").refused(&["emulated", "stop it"]);
    home.run("update --on-expire suspend s").refused(&["emulated"]);
    home.run("snapshot s all").refused(&["--disk-only"]);
    assert_eq!(home.state(), "running");
}

mod kvm {
    use nix::sys::signal::SIGKILL;
    use serde_json::json;

    use super::*;

    fn is_suspended(home: &Home) -> bool {
        let info = home.json("inspect s");
        info["suspended"] == true && info["state"] == "stopped"
    }

    #[test]
    fn processes_go_on_at_their_offsets_and_meanwhile_nothing_is_written() {
        let home = Home::with_sandbox("-m 128M -v data:/data -p 0:7");
        home.ok("exec -d -i --id job s sh -c 'secret=42; echo before | tee /file /data/file; read line; echo $line $secret'");
        eventually("it has begun", || home.ok("logs s/job") == "before\n");
        let parts = home.host_processes();
        home.ok("pause s");
        home.ok("suspend s");
        assert!(
            is_suspended(&home)
                && parts.iter().all(|pid| std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default().is_empty())
        );
        home.lists("procs s", json!({ "id": "job", "state": "running" }));
        assert_eq!(home.ok("logs s/job"), "before\n");
        home.run("wait s/job").refused(&["suspended", "berth start s"]);
        home.run("exec s true").refused(&["suspended"]);

        let disks = || home.shell("stat -c %y home/sandboxes/s/disk home/volumes/data/disk").ok();
        let before = disks();
        assert_eq!(home.shell("berth cp s:/file - | tar -xO").ok(), "before\n");
        home.run("cp . s:/").refused(&["suspended", "no writes"]);
        home.run("run -v data:/data:ro builtin true").refused(&["sandbox s, which is suspended"]);
        assert_eq!(disks(), before);
        assert!(home.shell("cat home/sandboxes/s/spec.json").ok().contains("\"suspension\""));

        // A wake that fails loses nothing, and a new shape waits for a boot.
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        home.ok(&format!("update -m 192M -p {}:8 s", taken.local_addr().unwrap()));
        home.run("start s").refused(&["cannot listen"]);
        assert!(is_suspended(&home));
        drop(taken);
        home.ok("resume s");
        assert_eq!(home.berth("attach -i --from 7 s/job").feed(b"after\n").ok(), "after 42\n");
        assert_eq!(home.json("inspect s")["memory_bytes"], 128 << 20);
        assert!(!home.shell("cat home/sandboxes/s/spec.json").ok().contains("\"suspension\""));

        // Memory that has been woken is never used again.
        home.guest("echo later >>/file; sync").ok();
        signal(home.pid("keeper"), SIGKILL);
        eventually("it has crashed", || home.state() == "crashed");
        home.ok("start s");
        assert_eq!(home.guest("cat /file /data/file").ok(), "before\nlater\nbefore\n");
        assert!(!home.path("home/sandboxes/s/woken").exists());
    }

    #[test]
    fn an_exec_ssh_or_a_copy_wakes_a_sandbox_that_expired() {
        let home = Home::with_sandbox("-m 128M --idle 2s --on-expire suspend");
        home.guest("echo in memory >/dev/shm/file").ok();
        for script in
            ["berth exec s cat /dev/shm/file", "berth ssh s cat /dev/shm/file", "berth cp s:/dev/shm/file - | tar -xO"]
        {
            eventually("it is suspended", || is_suspended(&home));
            assert_eq!(home.reason(), "it was suspended because it was idle for 2s");
            in_parallel(2, 2, |_| assert_eq!(home.shell(script).ok(), "in memory\n"));
        }
        home.guest("echo flushed >/file").ok();
        home.ok("suspend s");
        home.ok("stop s");
        assert!(!is_suspended(&home));
        home.run("exec s true").refused(&["stopped on request"]);
        assert_eq!(home.shell("berth cp s:/file - | tar -xO").ok(), "flushed\n");
    }

    #[test]
    fn damaged_memory_is_refused_and_the_disk_is_kept() {
        let home = Home::with_sandbox("-m 128M");
        home.guest("echo kept >/file").ok();
        home.ok("suspend s");
        home.shell("truncate -s 1M home/sandboxes/s/suspended/memory").ok();
        home.run("start s").refused(&["cannot be woken", "berth stop s"]);
        home.ok("restart s");
        assert_eq!(home.guest("cat /file").ok(), "kept\n");
    }
}
