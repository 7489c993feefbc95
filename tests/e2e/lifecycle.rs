//! The state that berth reports is true.

use std::net::TcpStream;
use std::time::Duration;

use berth::{Error, Exec, Refusal};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use serde_json::json;

use crate::harness::*;

#[test]
fn a_killed_vmm_is_a_crash_and_racing_starts_make_one_vm() {
    let home = Home::with_sandbox("");
    let (mut client, mut events) =
        (home.berth("exec s sh -c 'echo up; sleep 999'").start(), home.berth("events -f s").start());
    client.line();
    events.line();
    signal(home.pid("vmm"), SIGKILL);
    client.finish().refused(&["the vmm was killed by SIGKILL", "berth attach --from 3,0"]);
    assert!(events.finish().ok().ends_with("generation 1 is crashed: the vmm was killed by SIGKILL\n"));
    home.lists("channels -a s", json!({ "reason": "sandbox_crashed", "closed_by": "host" }));
    in_parallel(3, 3, |_| _ = home.ok("start s"));
    home.lists("ps -a", json!({ "state": "running", "generation": 2 }));
    home.ok("rm -f s");
    home.assert_nothing_left();
}

#[test]
fn a_create_killed_at_any_moment_leaves_a_true_listing() {
    let home = Home::new();
    for moment in 0..scale(12, 20) as u32 {
        let client = home.berth("create --name s -p 0:80 builtin").start();
        std::thread::sleep(Duration::from_micros(700) * 3_u32.pow(moment) / 2_u32.pow(moment));
        drop(client);
        if home.json("ps -a")[0]["state"] == "running" {
            home.ok("exec s true");
        }
        home.ok("rm -f s");
        home.assert_nothing_left();
    }
}

#[test]
fn nothing_opened_to_one_generation_reaches_the_next() {
    let home = Home::new();
    let (berth, name) = (home.library(), "s".parse().unwrap());
    let image = berth.images().get(&"builtin".parse().unwrap(), &berth::image::Silent).unwrap();
    block_on(async {
        let mut before: Option<(berth::Sandbox, berth::Forward)> = None;
        for _ in 0..scale(3, 1200) {
            let sandbox = berth
                .create(&image, berth::Options { name: Some("s".parse().unwrap()), ..berth.options() })
                .await
                .unwrap();
            if let Some((old, forward)) = before.take() {
                let error = old.spawn(Exec::new(["true"])).await.unwrap_err();
                assert!(
                    matches!(error, Error::Refused(Refusal::Stale(1)))
                        && error.to_string().contains("generation 1")
                        && !error.may_have_run()
                );
                assert!(TcpStream::connect(forward.address).is_err());
            }
            assert!(sandbox.spawn(Exec::new(["true"])).await.unwrap().wait().await.unwrap().success());
            before = Some((sandbox.clone(), sandbox.forward("0:53".parse().unwrap()).await.unwrap()));
            berth.remove(&name, true).await.unwrap();
        }
    });
}

#[test]
fn a_stalled_vmm_and_a_wrong_clock_cost_no_session() {
    let home = Home::with_sandbox("");
    let (mut session, vmm) = (home.berth("exec -i s cat").start(), home.pid("vmm"));
    session.send("before\n");
    session.line();
    home.guest("date -s 2001-01-01").ok();
    signal(vmm, SIGSTOP);
    eventually("the heartbeat is missed", || home.ok("events s").contains("unresponsive"));
    std::thread::sleep(Duration::from_secs(scale(0, 90) as u64));
    assert_eq!(home.state(), "unresponsive");
    signal(vmm, SIGCONT);
    session.send("after\n");
    assert_eq!(session.line(), "after");
    eventually("it runs again", || home.state() == "running");
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    eventually("the clock comes right", || {
        home.ok("exec s date +%s").trim().parse::<u64>().unwrap().abs_diff(now()) < 3
    });
}

#[test]
fn pausing_during_a_transfer_loses_nothing() {
    let (home, data) = (Home::with_sandbox(""), noise(16 << 20));
    std::thread::scope(|scope| {
        let mut transfer = home.berth("exec -i s sh -c 'echo up; cat'").start();
        transfer.line();
        let (mut stdin, data) = (transfer.0.stdin.take().unwrap(), &data);
        let writer = scope.spawn(move || std::io::Write::write_all(&mut stdin, data).map(|()| stdin));
        let reader = scope.spawn(|| transfer.finish());
        for _ in 0..scale(5, 100) {
            home.ok("pause s");
            home.run("exec s true").refused(&["paused", "berth resume"]);
            home.ok("resume s");
            home.ok("exec s true");
        }
        drop(writer.join());
        assert!(reader.join().unwrap().bytes == *data);
    });
}

#[test]
fn a_dead_task_ends_the_sandbox_with_its_name() {
    let home = Home::with_sandbox("-p 0:80");
    let keeper = ["listener", "signals", "control", "heartbeat", "port 80"].map(|task| (task, false));
    let agent =
        ["reaper", "vsock listener", "control", "SYN queue", "UDP queue", "resolver", "listener on 192.168.127.1:15"]
            .map(|task| (task, true));
    for (index, (task, in_guest)) in keeper.into_iter().chain(agent).enumerate() {
        home.ok("start s");
        let sandbox = home.sandbox();
        let _ = block_on(async { (sandbox.sabotage(task, in_guest, index % 2 == 0).await, sandbox.ended().await) });
        let info = home.json("inspect s");
        assert!(
            info["state"] == "crashed" && info["reason"].as_str().unwrap().contains(&format!("the {task} task")),
            "{info}"
        );
    }
}

#[test]
fn listeners_outlast_a_shortage_of_descriptors() {
    let home = Home::with_sandbox("");
    home.serve(7, "nc -ll -p 7 -e cat");
    let (_forwarder, address) = home.forward(7);
    let shortage = starve(home.pid("keeper"));
    std::thread::scope(|scope| {
        let (exec, forward) = (scope.spawn(|| home.ok("exec s echo late")), scope.spawn(|| exchange(address, b"late")));
        assert_eq!(home.state(), "unresponsive");
        drop(shortage);
        assert_eq!((exec.join().unwrap().as_str(), &forward.join().unwrap().unwrap()[..]), ("late\n", &b"late"[..]));
    });
}

#[test]
fn another_user_is_refused_even_past_the_permissions() {
    let home = Home::with_sandbox("");
    home.shell("chmod -R a+rwX .").ok();
    let script =
        "import socket; s = socket.socket(socket.AF_UNIX); s.connect('home/sandboxes/s/socket'); print(s.recv(999))";
    let ran = std::os::unix::process::CommandExt::uid(home.tool("/usr/bin/python3").args(["-c", script]), 65534).run();
    assert!(ran.ok().contains("another user"));
}

#[test]
fn prune_goes_on_past_what_it_cannot_remove() {
    let home = Home::new();
    home.ok("pull builtin");
    for stray in ["templates/stray", "snapshots/.new-stray"] {
        home.write(&format!("home/{stray}"), "no folder");
    }
    let pruned = home.run("prune -a");
    assert!(pruned.err.contains("templates/stray"), "{}", pruned.err);
    pruned.ok();
    assert_eq!(home.json("images ").as_array().unwrap().len(), 0);
}
