//! A channel's end, stall or misbehaviour touches nothing else.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};

use berth::{Exec, ProcessEvent};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::harness::*;

fn open_frame(home: &Home, argv: &[&str]) -> Vec<u8> {
    let spec: serde_json::Value =
        serde_json::from_slice(&fs::read(home.path("home/sandboxes/s/spec.json")).unwrap()).unwrap();
    let view = json!({ "Follow": { "from": "Oldest", "input": false } });
    let start = json!({ "id": fastrand::u64(..).to_string(), "durable": false, "spec": Exec::new(argv.iter().copied()).spec, "view": view, "on_disconnect": "keep" });
    let body = json!({ "sandbox": spec["id"], "generation": 1, "call": { "start": start } }).to_string();
    [&[1], &(body.len() as u32 + 2).to_le_bytes()[..3], &[1, 0], body.as_bytes()].concat()
}

/// Sends bytes to the keeper, half-closes, and returns the answer.
fn raw(home: &Home, bytes: &[u8]) -> String {
    let (mut socket, mut answer) = (UnixStream::connect(home.path("home/sandboxes/s/socket")).unwrap(), Vec::new());
    socket.write_all(bytes).and(socket.shutdown(Shutdown::Write)).unwrap();
    let _ = socket.read_to_end(&mut answer);
    String::from_utf8_lossy(&answer).into()
}

#[test]
fn ordinary_execs_beside_a_stream_survive_rude_clients() {
    let (home, data) = (Home::with_sandbox(""), noise(4096));
    let mut stream = home.berth("exec -i s cat").start();
    for round in 0..scale(40, 1000) {
        assert!(home.berth("exec -i s tee /file").feed(&data).bytes == data);
        let frame = open_frame(&home, &["echo", "half-closed"]);
        if round % 2 == 0 {
            assert!(raw(&home, &frame).contains("half-closed\n"));
        } else {
            raw(&home, &[&frame[..], &[4, 9, 0, 0, 1]].concat()[..frame.len() + round % 9 - 4]);
        }
        stream.send(&format!("{round}\n"));
        assert_eq!(stream.line(), round.to_string());
    }
    for (bytes, why) in [
        (&[1, 9, 0, 0, 1][..], "middle of a frame"),
        (&[1, 255, 255, 255], "exceeds the limit"),
        (&[1, 2, 0, 0, 9, 0], "version 9"),
    ] {
        assert!(raw(&home, bytes).contains(why), "{why}");
    }
    home.lists("channels -a s", json!({ "reason": "protocol_error", "closed_by": "client" }));
    assert_eq!(home.state(), "running");
}

/// Root in the guest borrows the agent's end of its own channel, which is the newest, and writes to it.
const MEDDLER: &str = "import ctypes, os, socket, sys
def borrow(fd):
    try:
        end = socket.socket(fileno=ctypes.CDLL(None).syscall(438, os.pidfd_open(1), int(fd), 0))
        return end.family == socket.AF_VSOCK and end.getpeername()[1], end
    except (OSError, ValueError): return 0, None
frame = bytes.fromhex(input())
end = max(map(borrow, os.listdir('/proc/1/fd')), key=lambda pair: pair[0])[1]
end.send(frame); end.shutdown(socket.SHUT_WR); sys.exit(int(input()))";

#[test]
fn a_bad_frame_from_the_guest_closes_its_channel_and_nothing_else() {
    let home = crate::debian::debian("");
    let mut bystander = home.berth("exec -i s cat").start();
    for (frame, why) in [
        ("0509000001", "middle of a frame"),
        ("05ffffff", "exceeds the limit"),
        ("010200000900", "version 9"),
        ("0401000078", "out of turn"),
    ] {
        bystander.send("fine\n");
        assert_eq!(bystander.line(), "fine");
        let mut client = home.berth(&format!("exec -i --id {frame} s python3 -c")).arg(MEDDLER).start();
        let mut input = client.0.stdin.take().unwrap();
        writeln!(input, "{frame}").unwrap();
        client.finish().refused(&[why, "berth attach"]);
        home.lists("channels -a s", json!({ "process": frame, "reason": "protocol_error", "closed_by": "guest" }));
        assert_eq!(home.berth(&format!("attach -i s/{frame}")).feed(b"6\n").code, 6);
    }
    bystander.0.stdin.take();
    assert_eq!(bystander.finish().code, 0);
}

#[test]
fn a_resize_does_not_strand_input_that_waits_for_the_socket() {
    let home = Home::with_sandbox("");
    let (keeper, data) = (home.pid("keeper"), noise(500_000));
    block_on(async {
        let mut process = home.sandbox().spawn(Exec::new(["sh", "-c", "echo; wc -c"]).stdin()).await.unwrap();
        process.next().await.unwrap();
        let (mut input, remote) = (process.input(), process.remote());
        signal(keeper, nix::sys::signal::SIGSTOP);
        let writer = tokio::spawn(async move { input.write_all(&data).await.and(input.shutdown().await) });
        tokio::task::yield_now().await;
        remote.resize(berth::WindowSize { rows: 1, columns: 1 });
        signal(keeper, nix::sys::signal::SIGCONT);
        assert_eq!(process.output().await.unwrap().stdout, b"500000\n");
        writer.await.unwrap().unwrap();
    });
}

#[test]
fn a_link_cut_at_any_byte_runs_the_command_once() {
    let home = Home::with_sandbox("");
    in_parallel(60, scale(60, 300), |_| _ = home.ok("exec -d s sh -c 'echo >>/instant'"));
    eventually("each ran once", || home.guest("wc -l </instant").ok().trim() == scale(60, 300).to_string());

    let (socket, real) = (home.path("home/sandboxes/s/socket"), home.path("real"));
    fs::rename(&socket, &real).unwrap();
    let proxy = UnixListener::bind(&socket).unwrap();
    let relay = |[up, down]: [u64; 2]| {
        let (client, keeper) = (proxy.accept().unwrap().0, UnixStream::connect(&real).unwrap());
        let pass = |from: &UnixStream, mut to: &UnixStream, limit| {
            let _ = std::io::copy(&mut from.take(limit), &mut to);
            let _ = (client.shutdown(Shutdown::Both), keeper.shutdown(Shutdown::Both));
        };
        std::thread::scope(|scope| _ = (scope.spawn(|| pass(&client, &keeper, up)), pass(&keeper, &client, down)));
    };
    let attempt = |line: &str, limits| std::thread::scope(|scope| (scope.spawn(|| relay(limits)), home.run(line)).1);
    let cuts: Vec<_> =
        (0..420).step_by(scale(20, 1)).map(|at| [at, u64::MAX]).chain((0..45).map(|at| [u64::MAX, at])).collect();
    for (index, cut) in cuts.iter().enumerate() {
        let line = format!("exec --id cut{index} s sh -c 'echo >>/cuts; echo hi; exit 3'");
        let first = attempt(&line, *cut);
        assert!(first.code == 3 || (first.code == 125 && first.err.contains("berth attach")), "{cut:?}: {first:?}");
        let again = attempt(&line, [u64::MAX; 2]);
        assert_eq!((again.code, again.out().as_str()), (3, "hi\n"), "{cut:?}");
    }
    fs::rename(&real, &socket).unwrap();
    assert_eq!(home.guest("wc -l </cuts").ok().trim(), cuts.len().to_string());
}

#[test]
fn a_stalled_reader_delays_no_other_and_costs_little() {
    let home = Home::with_sandbox("");
    let mut stalled = home.berth("exec --id stalled s yes").start();
    stalled.line();
    in_parallel(7, 7, |_| assert_eq!(home.ok("exec s head -c 4000000 /dev/zero").len(), 4_000_000));
    assert!(home.json("procs s")[0]["stdout_bytes"].as_u64().unwrap() < 4 << 20);
    let long = scale(100 << 20, 5 << 30);
    assert_eq!(
        home.shell(&format!("berth exec --id long s dd if=/dev/zero bs=1M count={} status=none | wc -c", long >> 20))
            .ok()
            .trim(),
        long.to_string()
    );
    home.lists("channels -a s", json!({ "process": "long", "bytes_out": long }));
}

#[test]
fn thousands_of_channels_fit_and_one_more_is_refused() {
    let home = Home::new();
    home.shell("ulimit -Sn 1024; berth create --name s builtin").ok();
    let most = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    block_on(async {
        let sandbox = home.sandbox();
        let mut first = sandbox.spawn(Exec::new(["head", "-c", "2"]).stdin()).await.unwrap();
        let mut others = Vec::new();
        let refusal = loop {
            match sandbox.attach(first.id(), berth::View::Follow { from: berth::Position::START, input: false }).await {
                Ok(channel) => others.push(channel),
                Err(error) => break error,
            }
        };
        assert!(others.len() >= 1000 && refusal.to_string().contains("limit"), "{} then {refusal}", others.len());
        let mut input = first.input();
        let (_, event) = tokio::join!(input.write_all(b"hi"), first.next());
        assert!(matches!(event, Ok(ProcessEvent::Output(..))));
        for channel in others {
            assert_eq!(channel.output().await.unwrap().stdout, b"hi");
        }
    });
}

/// Descriptors, threads and anonymous KiB of the keeper, the vmm and the agent.
pub fn footprint(home: &Home) -> [[u64; 3]; 3] {
    eventually("the channels have closed", || home.json("stats s")["machine"]["vsock_connections"] == 1);
    // On `kvm`, the vmm's one large mapping is the guest's RAM.
    let memory = "/^Size:/ {size = $2} /^Anonymous:/ && size < 100000 {sum += $2} END {print sum}";
    let script = |pid| format!("cd /proc/{pid}; ls fd | wc -l; ls task | wc -l; awk '{memory}' smaps");
    [home.shell(&script(home.pid("keeper"))), home.shell(&script(home.pid("vmm"))), home.guest(&script(1))].map(|ran| {
        let numbers: Vec<_> = ran.ok().split_whitespace().map(|number| number.parse().unwrap()).collect();
        numbers.try_into().unwrap()
    })
}

#[track_caller]
pub fn assert_no_leak(before: [[u64; 3]; 3], after: [[u64; 3]; 3]) {
    println!("descriptors, threads and KiB of keeper, vmm and agent: {before:?}, then {after:?}");
    // The agent keeps up to eight spare cgroups, with three descriptors each, and the history of 4,096 processes
    // takes a few MiB.
    let within = |(before, after): ([u64; 3], [u64; 3])| {
        after[0] <= before[0] + 24 && after[1] == before[1] && after[2] < before[2] + 12_000
    };
    assert!(before.into_iter().zip(after).all(within), "{before:?}, then {after:?}");
}

#[test]
fn many_execs_leak_nothing() {
    let home = Home::with_sandbox("");
    let (before, sandbox) = (footprint(&home), home.sandbox());
    in_parallel(4, scale(300, 10_000), |_| {
        assert!(block_on(async { sandbox.spawn(Exec::new(["true"])).await?.wait().await }).unwrap().success())
    });
    assert_no_leak(before, footprint(&home));
}

#[test]
fn a_bulk_stream_that_the_keeper_splices_is_counted() {
    let home = Home::with_sandbox("");
    let data = noise(4_000_000);
    assert!(home.berth("exec -i s cat").feed(&data).bytes == data);
    home.lists("channels -a s", serde_json::json!({ "bytes_in": 4_000_000, "bytes_out": 4_000_000 }));
}
