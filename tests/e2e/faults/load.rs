//! Clients of every kind. Any may fail during a fault, but none may be told something untrue.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::Fault;
use super::promises::DONE;
use super::scene::{Left, Scene};
use crate::harness::*;

/// Enough that a fault can fall in the middle of them.
const LINES: usize = 20_000;
const PRINT: &str = "seq 20000 && exit 7";
/// berth's own failure, and OpenSSH's.
const FAILED: [i32; 2] = [125, 255];
/// Ended by a stop's SIGHUP, SIGKILL or SIGTERM.
const SIGNALLED: [i32; 3] = [129, 137, 143];

const CLIENTS: [fn(&Scene); 7] = [exec, ssh, copy_out, copy_in, forward, write_and_sync, detached_job];
const CLIENTS_AT_ONCE: usize = 3;
const RUNS_OF_EACH: usize = 2;

pub fn under_load(scene: &Scene, fault: Fault) -> Left {
    let over = AtomicBool::new(false);
    scene.set_stopping(false);
    let first = scene.pick(0..CLIENTS.len());
    std::thread::scope(|scope| {
        for &client in CLIENTS.iter().cycle().skip(first).take(CLIENTS_AT_ONCE) {
            let is_on = || !over.load(Ordering::Relaxed);
            scope.spawn(move || (0..RUNS_OF_EACH).take_while(|_| is_on()).for_each(|_| client(scene)));
        }
        std::thread::sleep(Duration::from_millis(scene.pick(0..300) as u64));
        let left = fault(scene);
        over.store(true, Ordering::Relaxed);
        left
    })
}

#[track_caller]
fn assert_whole_or_failed(scene: &Scene, ran: Ran) {
    let expected = seq(LINES);
    let has_failed = FAILED.contains(&ran.code) || (scene.is_stopping() && SIGNALLED.contains(&ran.code));
    let is_true = if ran.code == DONE { ran.out() == expected } else { has_failed && expected.starts_with(&ran.out()) };
    assert!(is_true, "status {} after {} bytes: {}", ran.code, ran.bytes.len(), ran.err);
}

fn exec(scene: &Scene) {
    assert_whole_or_failed(scene, scene.home.guest(PRINT));
}

fn ssh(scene: &Scene) {
    assert_whole_or_failed(scene, scene.home.run(&format!("ssh s '{PRINT}'")));
}

fn copy_out(scene: &Scene) {
    assert_whole_or_failed(scene, scene.home.shell("berth cp s:/synced copy || exit; cat copy; exit 7"));
}

fn copy_in(scene: &Scene) {
    let name = scene.promises.new_name();
    scene.home.write("source", seq(LINES));
    if scene.home.run(&format!("cp source s:/{name}")).code == 0 {
        scene.promises.written(&name, LINES, false);
    }
}

/// `None` if the forward, the connection or the stream has failed.
pub fn echo(home: &Home) -> Option<Vec<u8>> {
    let mut forwarder = home.berth("forward s 0:7").start();
    exchange(forwarder.line().parse().ok()?, seq(LINES).as_bytes()).ok()
}

/// A stream that is cut must end in an error, so one that ends cleanly has to be whole, unless its server was ended.
fn forward(scene: &Scene) {
    let Some(echo) = echo(scene.home) else { return };
    assert!(seq(LINES).as_bytes().starts_with(&echo));
    assert!(echo.len() == seq(LINES).len() || scene.is_stopping(), "it ended cleanly after {} bytes", echo.len());
}

/// Unlike busybox's `seq`, `dd` fails if any one of its writes has.
fn write_and_sync(scene: &Scene) {
    let name = format!("{}{}", ["", "v/"][scene.pick(0..2)], scene.promises.new_name());
    if scene.home.guest(&format!("dd if=/synced of=/{name} bs=16k conv=fsync")).code == 0 {
        scene.promises.written(&name, LINES, true);
    }
}

fn detached_job(scene: &Scene) {
    let id = scene.promises.new_name();
    if scene.home.run(&format!("exec -d --id {id} s sh -c '{PRINT}'")).code != 0 {
        return;
    }
    scene.promises.started(&id, LINES);
    let status = scene.home.run(&format!("wait s/{id}")).code;
    if !FAILED.contains(&status) {
        scene.promises.exited(&id, status);
    }
}
