//! Stored formats, the protocol's versions, the keeper's log, settings files and help.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// A home as format 1 has it. Every later berth must open it, so it is never regenerated.
const HOME_V1: &[u8] = include_bytes!("../fixtures/home-v1.tar.zst");

/// A stopped sandbox of format 1 whose main process has written to both streams, without its disks.
const MAIN_OUTPUT_V1: &[u8] = include_bytes!("../fixtures/main-output-v1.tar.zst");

fn stored_home(archive: &[u8]) -> Home {
    let home = Home::new();
    home.write("home.tar", zstd::decode_all(archive).unwrap());
    home.shell("tar -xf home.tar").ok();
    home
}

#[test]
fn a_home_of_format_one_opens_whole() {
    let home = stored_home(HOME_V1);
    home.lists("ps -a", json!({ "name": "s", "state": "stopped", "labels": { "made": "v1" } }));
    home.lists("channels -a s", json!({ "kind": "copy", "reason": "exited" }));
    assert_eq!((home.json("images ")[0]["name"].as_str(), home.run("wait s/done").code), (Some("tiny:latest"), 127));
    // The sandbox was made for `emulated`, which inside the lab is too slow to boot.
    home.shell(r#"sed -i -E "s/(\"engine\": ?\")emulated/\1$BERTH_ENGINE/" home/sandboxes/s/spec.json"#).ok();
    home.ok("start s");
    home.ok("cp s:/kept kept");
    home.ok("cp s:/from-image from-image");
    assert_eq!(home.shell("cat kept from-image").ok(), "written in the guest\npart of the image\n");
}

#[test]
fn main_output_of_format_one_is_read_from_any_offset() {
    let ran = stored_home(MAIN_OUTPUT_V1).run("attach --from 2,0 talker");
    assert_eq!((ran.code, ran.out().as_str(), ran.err.as_str()), (3, "2\n3\n", "warned\n"));
}

#[test]
fn a_newer_format_is_refused_and_left_untouched() {
    let home = stored_home(HOME_V1);
    home.shell(
        r#"sed -i -E 's/"version": ?1/"version":9/' home/sandboxes/s/spec.json home/images/names/*; cp -a home before"#,
    )
    .ok();
    for line in ["start s", "inspect s", "rm -f s", "images", "run tiny true", "prune -a"] {
        home.run(line).refused(&["format 9", "upgrade berth"]);
    }
    home.shell("diff -r home before").ok();
}

/// The frames are spelled out as the release sends and reads them, so no change to berth's types can move both ends.
#[test]
fn a_client_of_protocol_one_is_answered_in_protocol_one() {
    let home = Home::with_sandbox("");
    let spec: Value = serde_json::from_slice(&fs::read(home.path("home/sandboxes/s/spec.json")).unwrap()).unwrap();
    let start = |user: &str, offer: Option<Value>| {
        let process = json!({
            "argv": ["echo", "hi"], "env": [], "workdir": null, "user": user, "terminal": null, "stdin": false, "timeout": null
        });
        let view = json!({ "Follow": { "from": "Oldest", "input": false } });
        let call =
            json!({ "start": { "id": user, "durable": true, "spec": process, "view": view, "on_disconnect": "keep" } });
        let mut envelope = json!({ "sandbox": spec["id"], "generation": 1, "call": call });
        if let Some(offer) = offer {
            envelope["protocol"] = offer;
        }
        call_keeper(&home, &envelope)
    };
    let answer = start("root", None);
    let stdout = [5, 3, 0, 0, b'h', b'i', b'\n'];
    assert!(answer.windows(stdout.len()).any(|frame| frame == stdout), "{answer:?}");

    let (message, refused, other, failed) = (3, 2, 9, 10);
    let tags = |answer: Vec<u8>| [answer[0], answer[4], answer[5]];
    assert_eq!(tags(start("nobody-here", None)), [message, refused, other]);
    let newer = start("nobody-here", Some(json!({ "version": 99, "capabilities": ["teleport"] })));
    assert!(String::from_utf8_lossy(&newer).contains("no_such_user"));
    assert_eq!(tags(newer), [message, refused, failed]);
}

#[test]
fn a_call_from_a_newer_client_is_refused_by_name() {
    let home = Home::with_sandbox("");
    let spec: Value = serde_json::from_slice(&fs::read(home.path("home/sandboxes/s/spec.json")).unwrap()).unwrap();
    let protocol = json!({ "version": 2, "capabilities": ["teleport"] });
    let envelope = json!({ "sandbox": spec["id"], "generation": 1, "protocol": protocol, "call": { "teleport": {} } });
    let answer = String::from_utf8_lossy(&call_keeper(&home, &envelope)).into_owned();
    assert!(["outdated", "lacks teleport", "berth start s"].iter().all(|words| answer.contains(words)), "{answer}");
    home.ok("exec s true");
}

/// Sends an `open` frame of version 1, and returns all that comes back.
fn call_keeper(home: &Home, envelope: &Value) -> Vec<u8> {
    let body = [&[1, 0], envelope.to_string().as_bytes()].concat();
    let mut keeper = UnixStream::connect(home.path("home/sandboxes/s/socket")).unwrap();
    keeper.write_all(&[&[1], &(body.len() as u32).to_le_bytes()[..3], &body].concat()).unwrap();
    let mut answer = Vec::new();
    keeper.read_to_end(&mut answer).unwrap();
    answer
}

#[test]
fn a_sandbox_keeps_format_one_until_it_uses_something_newer() {
    let home = Home::with_sandbox("");
    home.ok("create --name loud --log-level debug builtin");
    let format = |name: &str| {
        let spec = fs::read(home.path(&format!("home/sandboxes/{name}/spec.json"))).unwrap();
        serde_json::from_slice::<Value>(&spec).unwrap()["version"].clone()
    };
    assert_eq!([format("s"), format("loud")], [1, 2]);
    for name in ["s", "loud"] {
        assert_eq!(home.run(&format!("exec --user nobody-here {name} true")).code, 125);
    }
    assert!(!home.ok("logs --keeper s").contains("DEBUG"));
    home.run("kill s/absent").refused(&["absent"]);
    home.run("kill loud/absent").refused(&["absent"]);
    let log = home.ok("logs --keeper loud");
    assert!(log.contains("code=no_such_process") && log.contains("code=no_such_user"), "{log}");
}

#[test]
fn the_keepers_log_tells_why_a_sandbox_crashed_and_holds_no_secret() {
    let home = Home::new();
    home.berth("create --name s -e TOKEN=hunter2 builtin").env("BERTH_LOG", "trace").run().ok();
    home.ok("exec -e OTHER=hunter2 s echo hunter2");
    signal(home.pid("vmm"), Signal::SIGKILL);
    eventually("the crash is listed", || home.state() == "crashed");
    let log = home.ok("logs --keeper s");
    assert!(
        log.contains("the agent has connected") && log.contains("code=machine_failed") && !log.contains("hunter2"),
        "{log}"
    );
    home.berth("ps").env("BERTH_LOG", "loud").run().refused(&["loud", "debug"]);
}

#[test]
fn settings_read_as_people_save_them_and_flags_win() {
    let home = Home::new();
    home.write(".config/berth/config.toml", "\u{feff}CPUs = 40\r\nMemory = \"1g\"\r\n");
    home.run("create builtin").refused(&["1 to 32 CPUs"]);
    home.berth("create -m 9m builtin").env("BERTH_CPUS", "2").run().refused(&["9 MiB", "2 CPUs"]);
    home.write(".config/berth/config.toml", "cpsu = 1");
    home.run("ps").refused(&["config.toml", "cpsu", "cpus"]);
}

#[test]
fn every_command_has_an_example() {
    let home = Home::new();
    let help = home.ok("--help");
    let commands: Vec<_> = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next())
        .collect();
    assert!(
        commands.len() > 30
            && home.ok("completions bash").contains("snapshots")
            && home.ok("doctor").contains("ok    kernel")
    );
    for command in commands.into_iter().filter(|command| *command != "help") {
        assert!(home.ok(&format!("{command} --help")).contains(&format!("Example:\n  berth {command}")), "{command}");
    }
}

#[test]
fn a_guests_text_puts_no_escape_in_a_table() {
    let home = Home::with_sandbox("");
    home.run("ssh s 'true \x1b[2J\u{9b}'");
    home.guest("printf '\\033[2J\\n' >/dev/kmsg # \x1b[2J").ok();
    for line in ["procs s", "channels -a s", "events s", "events --json s", "logs --console s"] {
        let shown = home.ok(line);
        assert!(shown.contains("[2J") && !shown.contains(['\x1b', '\u{9b}']), "{line}");
    }
}
