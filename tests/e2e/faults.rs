//! The fault campaign. `BERTH_SEED` replays another schedule, and `--nocapture` shows each round as it goes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};

use crate::harness::*;

#[rustfmt::skip]
const FAULTS: [&str; 11] = [
    "kill client", "stop client", "kill keeper", "stop keeper", "kill vmm", "stop vmm",
    "panic", "full guest disk", "full host disk", "no descriptors", "clock jump",
];

/// Lines for a forwarded port: enough that a fault can fall in the middle of them.
const ECHOED: usize = 20_000;

/// `None` if the forward, the connection or the stream has failed.
fn echo_through(forwarder: &mut Running) -> Option<Vec<u8>> {
    exchange(forwarder.line().parse().ok()?, seq(ECHOED).as_bytes()).ok()
}

/// One client of each kind. Any may fail during a fault, but none may be told something untrue.
fn load(home: &Home, kind: usize) {
    let ran = match kind {
        0 => home.guest("seq 20000; exit 7"),
        1 => home.run("ssh s 'seq 20000; exit 7'"),
        2 => home.shell("berth cp s:/synced copy || exit; cat copy; exit 7"),
        _ => {
            let mut forwarder = home.berth("forward s 0:7").start();
            // A stream that is cut must end in an error, so one that ends cleanly has to be whole.
            if let Some(echo) = echo_through(&mut forwarder) {
                assert!(echo == seq(ECHOED).as_bytes(), "a stream ended cleanly after {} bytes", echo.len());
            }
            return;
        }
    };
    let expected = seq(20_000);
    assert!(
        if ran.code == 7 {
            ran.out() == expected
        } else {
            [125, 255].contains(&ran.code) && expected.starts_with(&ran.out())
        },
        "{kind}: {} {}",
        ran.code,
        ran.err
    );
}

/// Injects a fault, and returns the state that the listing must show and what mends it.
fn inject<'a>(home: &'a Home, fault: &str) -> (&'static str, Box<dyn FnOnce() + 'a>) {
    match fault.split_once(' ').unwrap_or_default() {
        (verb, "client") => {
            let mut client = home.berth("exec --on-disconnect kill s yes").start();
            client.line();
            client.signal(if verb == "kill" { SIGKILL } else { SIGSTOP });
            ("running", Box::new(|| drop(client)))
        }
        (verb @ ("kill" | "stop"), part) => {
            let pid = home.pid(part);
            signal(pid, if verb == "kill" { SIGKILL } else { SIGSTOP });
            if verb == "kill" {
                ("crashed", Box::new(|| {}))
            } else {
                ("unresponsive", Box::new(move || signal(pid, SIGCONT)))
            }
        }
        ("full", "guest disk") => {
            assert_ne!(home.guest("cat /dev/zero >/fill").code, 0);
            ("running", Box::new(|| _ = home.guest("rm /fill").ok()))
        }
        ("full", _) => {
            assert_ne!(home.shell("cat /dev/zero >home/fill").code, 0);
            ("running", Box::new(|| _ = home.shell("rm home/fill").ok()))
        }
        ("no", _) => {
            let shortage = starve(home.pid("keeper"));
            ("unresponsive", Box::new(|| drop(shortage)))
        }
        ("clock", _) => {
            home.guest("date -s 2037-01-01").ok();
            ("running", Box::new(|| {}))
        }
        _ => {
            home.guest("echo c >/proc/sysrq-trigger").refused(&["crashed"]);
            ("crashed", Box::new(|| {}))
        }
    }
}

#[test]
fn no_fault_makes_berth_lie_hang_or_lose_a_synced_file() {
    let (home, neighbour) = (Home::new(), Home::with_sandbox("-m 128M"));
    home.cramp("home", "160M");
    let mut bystander = neighbour.berth("exec -i s cat").start();
    let mut random = fastrand::Rng::with_seed(std::env::var("BERTH_SEED").map_or(1, |seed| seed.parse().unwrap()));
    let (mut counts, mut slowest) = (BTreeMap::<_, u32>::new(), Duration::ZERO);
    for round in 0..scale(FAULTS.len(), 500) {
        home.ok("create --name s --disk 32M -m 256M builtin");
        home.guest("seq 20000 >/synced; sync").ok();
        home.serve(7, "nc -ll -p 7 -e cat");
        assert!(echo_through(&mut home.berth("forward s 0:7").start()).is_some(), "the load fails with no fault");
        let (fault, over) =
            (FAULTS.get(round).copied().unwrap_or(FAULTS[random.usize(..FAULTS.len())]), AtomicBool::new(false));
        let state = std::thread::scope(|scope| {
            let (home, over) = (&home, &over);
            for kind in 0..4 {
                scope
                    .spawn(move || (0..3).take_while(|_| !over.load(Ordering::Relaxed)).for_each(|_| load(home, kind)));
            }
            std::thread::sleep(Duration::from_millis(random.u64(..300)));
            let ((state, mend), began) = (inject(home, fault), Instant::now());
            eventually(&format!("{state} after {fault}"), || home.state() == state);
            let took = began.elapsed();
            println!("round {round}: {fault}, listed as {state} after {took:.2?}");
            slowest = slowest.max(took);
            over.store(true, Ordering::Relaxed);
            mend();
            state
        });
        if state == "crashed" {
            home.ok("start s");
        }
        assert!(home.ok("exec s cat /synced") == seq(20_000), "after {fault}");
        home.ok("rm -f s");
        home.assert_nothing_left();
        bystander.send("fine\n");
        assert_eq!(bystander.line(), "fine");
        *counts.entry(fault).or_default() += 1;
    }
    println!("faults: {counts:?}; the listing was true after at most {slowest:?}");
}
