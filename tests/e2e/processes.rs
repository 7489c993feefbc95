//! Processes outlive their clients, and no output or status is lost.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;

use nix::pty::{Winsize, openpty};
use nix::sys::signal::{SIGCONT, SIGINT, SIGSTOP, SIGTERM};
use serde_json::json;

use crate::harness::*;

#[test]
fn a_slow_reader_gets_every_byte_and_then_the_status() {
    let home = Home::with_sandbox("");
    for (line, rounds) in [("exec s", scale(10, 200)), ("run builtin", scale(1, 200))] {
        in_parallel(2, rounds, |_| {
            let mut client = home.berth(&format!("{line} sh -c 'seq 100000; exit 7'")).start();
            assert_eq!(client.line(), "1");
            std::thread::sleep(std::time::Duration::from_millis(200));
            let rest = client.finish();
            assert_eq!((rest.code, rest.bytes.len() + 2), (7, 588_895));
        });
    }
}

#[test]
fn ends_of_input_and_output_are_passed_on() {
    let home = Home::with_sandbox("");
    assert_eq!(
        home.shell("yes | berth exec -i s head -1; berth exec -i s cat </dev/null; berth exec s cat").ok(),
        "y\n"
    );
    assert_eq!(home.shell("berth exec s yes | head -1; echo ${PIPESTATUS[0]}").ok(), "y\n141\n");
    assert_eq!(
        ["exec s nothing", "exec s /etc/passwd", "exec -w /nowhere s true"].map(|line| home.run(line).code),
        [127, 126, 125]
    );
    assert_eq!(home.ok("exec s -- echo -n --id"), "--id");
    assert!(
        home.ok("exec --id loop s sh -c '(while :; do echo tick; sleep 0.1; done) & echo done'").contains("done\n")
    );
    eventually("the background loop's output is kept", || home.ok("logs s/loop").matches("tick").count() > 5);
}

#[test]
fn every_status_is_its_own_and_no_zombie_stays() {
    let home = Home::with_sandbox("");
    in_parallel(32, scale(96, 1000), |number| {
        assert_eq!(home.guest(&format!("sleep 0.1 & exit {}", number % 120)).code, number as i32 % 120)
    });
    eventually("every orphan is reaped", || !home.guest("ps -o stat,comm").ok().contains("sleep"));
}

#[test]
fn a_killed_client_resumes_at_its_offset() {
    let home = Home::with_sandbox("");
    let mut first = home.berth("exec -i --id job s sh -c 'seq 200000; read word; echo $word; exit 9'").start();
    assert_eq!([first.line(), first.line()], ["1", "2"]);
    home.run("attach -i s/job").refused(&["another client"]);
    first.0.kill().and(first.0.wait()).unwrap();
    home.lists("channels -a s", json!({ "process": "job", "reason": "disconnected", "closed_by": "client" }));
    for _before_and_after_the_exit in 0..2 {
        let rest = home.berth("attach -i --from 4 s/job").feed(b"end\n");
        assert!(rest.code == 9 && format!("1\n2\n{}", rest.out()) == seq(200_000) + "end\n");
    }
    home.run("exec --id job s true").refused(&["another command"]);
}

#[test]
fn results_outlast_the_vm_and_nothing_runs_twice() {
    let home = Home::with_sandbox("");
    let once = "exec --id once s sh -c 'echo x >>/count; exit 4'";
    assert_eq!(home.run(once).code, 4);
    home.ok("exec -d --id cut s sh -c 'sync; echo ready; sleep 999'");
    eventually("the disk is synced", || home.ok("logs s/cut") == "ready\n");
    signal(home.pid("keeper"), nix::sys::signal::SIGKILL);
    eventually("the crash shows", || home.state() == "crashed");
    home.ok("start s");
    assert_eq!((home.run(once).code, home.ok("exec s cat /count").as_str()), (4, "x\n"));
    home.lists("procs s", json!({ "id": "cut", "state": "lost", "exit_code": null }));
    home.run("wait s/cut").refused(&["lost"]);

    home.ok("run -d --name m builtin sh -c 'seq 50000; echo err >&2; exit 6'");
    assert_eq!(home.run("wait m").code, 6);
    eventually("the sandbox stops with its main process", || home.json("inspect m")["state"] == "stopped");
    let kept = home.run("attach m");
    assert!(kept.code == 6 && kept.out() == seq(50_000) && kept.err == "err\n");
}

#[test]
fn signals_timeouts_and_disconnects_act_as_documented() {
    let home = Home::with_sandbox("");
    // Nobody reads its output, so its streams are blocked.
    let mut blocked = home.berth("exec --id yes s yes").start();
    blocked.line();
    blocked.signal(SIGTERM);
    assert_eq!((home.run("wait s/yes").code, blocked.finish().code), (143, 143));

    assert_eq!(home.run("exec --id slow --timeout 1s s sh -c 'setsid sleep 777 & sleep 777'").code, 124);
    home.lists("procs s", json!({ "id": "slow", "timed_out": true }));
    eventually("the whole tree is dead", || !home.guest("ps").ok().contains("sleep 777"));

    home.berth("exec --id tied --on-disconnect kill s sh -c 'echo up; sleep 999'").start().line();
    assert_eq!(home.run("wait s/tied").code, 137);
    home.ok("exec -d --id idle s sleep 999");
    home.ok("kill -s usr1 s/idle");
    assert_eq!(home.run("wait s/idle").code, 138);

    let (mut stuck, vmm) = (home.berth("exec s sh -c 'echo up; sleep 999'").start(), home.pid("vmm"));
    stuck.line();
    signal(vmm, SIGSTOP);
    // A thread that still ran would pass the first signal on.
    eventually("every thread of the vmm has stopped", || {
        let mut threads = std::fs::read_dir(format!("/proc/{vmm}/task")).unwrap().flatten();
        threads
            .all(|thread| std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T ")))
    });
    [SIGINT, SIGTERM].into_iter().for_each(|which| stuck.signal(which));
    stuck.finish().refused(&["does not answer", "berth attach"]);
    signal(vmm, SIGCONT);

    home.ok("rm -f s");
    home.berth("run builtin sh -c 'echo up; sleep 999'").start().line();
    eventually("a killed job leaks no VM", || home.library().names().is_empty());
    home.assert_nothing_left();
}

#[test]
fn memory_and_fork_bombs_leave_the_agent_working() {
    let home = Home::with_sandbox("-m 192M");
    assert_eq!(home.run("exec --id hog s dd if=/dev/zero of=/dev/null bs=165M").code, 137);
    home.lists("procs s", json!({ "id": "hog", "oom_killed": true, "signal": 9 }));
    home.run("exec --id shot s sh -c 'kill -9 $$'");
    home.lists("procs s", json!({ "id": "shot", "oom_killed": false, "signal": 9 }));
    for id in ["one", "two"] {
        home.ok(&format!(
            "exec -d --id {id} s sh -c 'bomb() {{ while :; do (bomb &); done; }}; (bomb) & exec sleep 999'"
        ));
        eventually("the bomb meets its limit", || home.run(&format!("logs s/{id}")).err.contains("can't fork"));
        assert_eq!(home.ok("exec s echo alive"), "alive\n");
        home.ok(if id == "one" { "kill s/one" } else { "stop -t 1 s" });
    }
    assert_eq!(home.state(), "stopped");
}

pub struct Terminal {
    pub master: File,
    pub client: Running,
}

impl Terminal {
    pub fn new(mut command: std::process::Command, rows: u16) -> Self {
        let pty = openpty(&Winsize { ws_row: rows, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        command.stdin(pty.slave.try_clone().unwrap()).stdout(pty.slave.try_clone().unwrap()).stderr(pty.slave);
        // SAFETY: both are plain system calls.
        unsafe { command.pre_exec(|| Ok(_ = (libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY, 0)))) };
        Self { master: pty.master.into(), client: Running(command.spawn().unwrap()) }
    }

    pub fn expect(&mut self, text: &str) {
        let (mut seen, mut byte) = (Vec::new(), [0]);
        while !seen.ends_with(text.as_bytes()) {
            self.master
                .read_exact(&mut byte)
                .unwrap_or_else(|_| panic!("no {text:?} in {:?}", String::from_utf8_lossy(&seen)));
            seen.extend(byte);
        }
    }

    pub fn resize(&self, rows: u16) {
        let size = Winsize { ws_row: rows, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the request reads one `winsize`.
        unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&self.master), libc::TIOCSWINSZ, &size) };
    }

    /// Both run [`SIZE_REPORTER`]. Only the first is resized.
    pub fn check_pair(make: impl Fn(&str) -> std::process::Command) -> [Self; 2] {
        let [mut first, mut second] = [("a", 30), ("b", 40)].map(|(id, rows)| Self::new(make(id), rows));
        first.expect("30 80");
        second.expect("40 80");
        first.resize(50);
        first.expect("50 80");
        second.master.write_all(b"\x03").unwrap();
        second.expect("40 80");
        [first, second]
    }
}

pub const SIZE_REPORTER: &str = "trap 'stty size' WINCH INT; stty size; while :; do sleep 0.1; done";

#[test]
fn terminals_resize_alone_and_detach() {
    let home = Home::with_sandbox("");
    let [mut first, _second] = Terminal::check_pair(|id| {
        home.berth(&format!("exec -it --id {id} --on-disconnect kill s sh -c \"{SIZE_REPORTER}\""))
    });
    first.master.write_all(b"\x10\x11").unwrap();
    assert!(first.client.0.wait().unwrap().success());
    home.lists("channels -a s", json!({ "process": "a", "reason": "detached" }));
    Terminal::new(home.berth("attach -i s/a"), 60).expect("60 80");
}

#[test]
fn the_small_program_does_an_exec_by_itself_and_hands_all_else_over() {
    let home = Home::with_sandbox("");
    home.shell("mkdir package; cp $(command -v berth-quick) package/berth").ok();
    let script = "echo in | package/berth exec -i --env-file <(echo A=b) s sh -c 'cat; echo $A; exit 3' || echo $?";
    assert_eq!(home.shell(script).ok(), "in\nb\n3\n");
    home.shell("package/berth ps").refused(&["berth-main", "in one folder"]);
    std::os::unix::fs::symlink(program(), home.path("package/berth-main")).unwrap();
    for line in ["ps -q", "exec --help", "exec none true", "exec --privileged s true", "exec s none", "exec s"] {
        let (small, whole) = (home.shell(&format!("package/berth {line}")), home.shell(&format!("berth {line}")));
        assert_eq!((small.code, small.bytes, small.err), (whole.code, whole.bytes, whole.err));
    }
}
