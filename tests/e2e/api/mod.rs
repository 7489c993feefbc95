//! The HTTP API, and the programs that speak to berth's servers.

mod access;
mod clients;
mod files;
mod server;

use std::io::{Read, Write};

use serde_json::json;

use self::server::{Server, read_through};
use crate::harness::*;

#[test]
fn a_change_that_is_asked_for_again_happens_once_even_across_servers() {
    let home = Home::new();
    let mut server = Server::start(&home, "");
    assert_eq!(home.shell("stat -c %a home/api.sock").ok(), "600\n");
    home.run("api").refused(&["another server"]);
    let named = json!({ "name": "s", "image": "builtin", "labels": { "a": "1", "b": "2" } });
    let id = server.post("POST /sandboxes", named.clone()).json(201)["id"].clone();
    let keyed = [
        ("POST /sandboxes/s/fork -H Idempotency-Key:fork", json!({ "disk_only": true }), 201),
        ("POST /sandboxes/s/snapshot -H Idempotency-Key:save", json!({ "name": "saved", "disk_only": true }), 201),
        ("PATCH /sandboxes/s -H Idempotency-Key:change", json!({ "remove_labels": ["b"], "ttl": 900 }), 200),
        ("POST '/sandboxes/s/files/move?path=/etc/group&to=/a/b' -H Idempotency-Key:move", json!({}), 200),
        ("DELETE /sandboxes/s/files?path=/etc/hosts -H Idempotency-Key:remove", json!({}), 204),
    ];
    let first = keyed.clone().map(|(line, body, status)| server.post(line, body).json(status));
    drop(server);
    server = Server::start(&home, "");
    assert_eq!(keyed.clone().map(|(line, body, status)| server.post(line, body).json(status)), first);
    // As if each server had died after its work and before its answer.
    home.shell("sed -i '$d' home/receipts/*").ok();
    let again = keyed.map(|(line, body, status)| server.post(line, body).json(status));
    assert_eq!(again.map(|answer| answer["name"].clone()), first.map(|answer| answer["name"].clone()));

    assert_eq!(server.post("POST /sandboxes", named).json(200)["id"], id);
    let start = || server.post("POST /sandboxes/s/processes -H Idempotency-Key:start", json!({ "command": ["true"] }));
    assert_eq!(start().json(201)["pid"], start().json(201)["pid"]);
    let long = server.post("POST /sandboxes/s/processes", json!({ "(; ".repeat(1 << 20): 1 }));
    assert!(long.status == 400 && long.body.len() < 20_000);
    server.post("POST /sandboxes", json!({ "name": "s", "image": "builtin" })).refused(409, "name_taken", "s is taken");
    server.call("POST /sandboxes/s/pause -H Idempotency-Key:fork").refused(409, "key_reused", "new one");
    server.call("DELETE /sandboxes/s/files?path=/etc/hosts -H Idempotency-Key:new").refused(
        404,
        "no_such_file",
        "hosts",
    );
    server.call("GET /sandboxes/s -H Berth-Sandbox-Id:earlier").refused(404, "no_such_sandbox", "another has the name");
    let count = |query| server.call(&format!("GET /sandboxes{query}")).json(200).as_array().unwrap().len();
    assert_eq!(["", "?label=a=1&label=b", "?label=a=2"].map(count), [2, 1, 0]);
    assert_eq!(server.post("PATCH /sandboxes/s", json!({ "ttl": null })).json(200)["ttl_seconds"], json!(null));
    server.post("PATCH /sandboxes/s", json!({ "image": "other" })).refused(
        400,
        "invalid_argument",
        "unknown field `image`",
    );
    server.call("POST /sandboxes/s/stop?graze=1").refused(400, "invalid_argument", "graze");
    assert!(
        home.shell("curl -sS --unix-socket home/api.sock berth/metrics")
            .ok()
            .contains(r#"sandboxes{state="running"} 2"#)
    );
}

#[test]
fn input_goes_by_offset_and_a_newer_request_takes_over_from_one_that_hangs() {
    let home = Home::with_sandbox("");
    let server = Server::start(&home, "--listen 127.0.0.1:0");
    server.post("POST /sandboxes/s/processes", json!({ "id": "p", "command": ["cat"], "stdin": true })).json(201);
    let input = "POST /sandboxes/s/processes/p/input";
    let mut output = server.open("GET /sandboxes/s/processes/p/output", "Accept: application/vnd.berth.frames\r\n");
    let mut hanging = server.open(&format!("{input}?offset=0"), "Content-Length: 100\r\n");
    hanging.get_mut().write_all(b"one\n").unwrap();
    read_through(&mut output, "one\n");

    assert_eq!(server.send(&format!("{input}?offset=0"), b"one\ntwo\n").json(200), json!({ "offset": 8 }));
    hanging.get_mut().write_all(b"late\n").unwrap();
    read_through(&mut hanging, "409 Conflict");
    server.send(&format!("{input}?offset=9"), b"gap").refused(400, "beyond_input", "only 8 bytes");
    for _ in 0..2 {
        assert_eq!(server.send(&format!("{input}?offset=8&end=true"), b"end\n").json(200), json!({ "offset": 12 }));
    }
    server.send(input, b"more").refused(409, "input_closed", "no more");
    assert_eq!(server.call("GET /sandboxes/s/processes/p/wait").json(200)["exit_code"], 0);
    assert_eq!(home.ok("logs s/p"), "one\ntwo\nend\n");

    let shell =
        json!({ "id": "t", "command": ["sh", "-c", "read line; stty size"], "terminal": { "rows": 1, "columns": 2 } });
    server.post("POST /sandboxes/s/processes", shell).json(201);
    server.post("POST /sandboxes/s/processes/t/resize", json!({ "rows": 30, "columns": 90 })).json(204);
    assert_eq!(server.call("GET /sandboxes/s/processes/t/wait?timeout=0").json(200)["state"], "running");
    server.call("POST /sandboxes/s/processes/t/input?end=true").refused(400, "invalid_argument", "Ctrl-D");
    server.send("POST /sandboxes/s/processes/t/input", b"\n").json(200);
    assert!(home.ok("wait s/t").is_empty() && home.ok("logs s/t").contains("30 90"));
}

/// The guest keeps only the last 8 MiB of a process that nobody records.
#[test]
fn a_long_stream_that_a_network_has_swallowed_can_be_read_again() {
    let home = Home::with_sandbox("");
    let server = Server::start(&home, "--listen 127.0.0.1:0");
    let command = json!({ "id": "p", "command": ["dd", "if=/dev/zero", "bs=1M", "count=12", "status=none"] });
    let frames = "-H Accept:application/vnd.berth.frames";
    assert!(server.post(&format!("POST /sandboxes/s/run {frames}"), command).body.len() > 12 << 20);
    assert!(server.call(&format!("GET /sandboxes/s/processes/p/output?stdout=0 {frames}")).body.len() > 12 << 20);
}

#[test]
fn a_tunnel_keeps_a_clean_end_and_a_reset_apart() {
    let home = Home::with_sandbox("");
    let server = Server::start(&home, "--listen 127.0.0.1:0");
    server.call("POST /sandboxes/s/tunnels/7 -H Connection:Upgrade -H Upgrade:tcp").refused(
        424,
        "connection_refused",
        "port 7",
    );
    home.serve(7, "nc -ll -p 7 -e wc -c");
    let open = || {
        let mut tunnel = server.open("POST /sandboxes/s/tunnels/7", "Connection: Upgrade\r\nUpgrade: tcp\r\n");
        assert!(read_through(&mut tunnel, "\r\n\r\n").starts_with("HTTP/1.1 101"));
        tunnel
    };
    let mut tunnel = open();
    tunnel.get_mut().write_all(&noise(1 << 20)).and(tunnel.get_ref().shutdown(std::net::Shutdown::Write)).unwrap();
    assert_eq!(std::io::read_to_string(tunnel).unwrap(), "1048576\n");

    berth_runtime::relay::abort(open().get_ref());
    home.lists("channels -a s", json!({ "kind": "forward", "reason": "reset", "closed_by": "client" }));
    let mut tunnel = open();
    drop(server);
    assert_eq!(tunnel.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn a_lease_that_lapses_removes_a_sandbox_with_or_without_a_server() {
    let home = Home::with_sandbox("");
    let server = Server::start(&home, "");
    server.post("PUT /sandboxes/s/lease", json!({ "seconds": 600 })).json(204);
    server.call("POST /sandboxes/s/stop?grace=0").json(200);
    server.post("PUT /sandboxes/s/lease", json!({ "seconds": 1 })).json(204);
    eventually("the stopped one is gone", || home.ok("ps -aq").is_empty());

    server.post("POST /sandboxes", json!({ "name": "s", "image": "builtin", "lease": 600, "ttl": 900 })).json(201);
    server.post("PUT /sandboxes/s/lease", json!({ "seconds": 3 })).json(204);
    drop(server);
    eventually("the running one is gone", || home.ok("ps -aq").is_empty());
    home.run("exec s true").refused(&["its lease was not renewed for 3s"]);
    // It leaves the listing before its files are deleted.
    eventually("its folder is gone", || std::fs::read_dir(home.path("home/sandboxes")).unwrap().next().is_none());
    home.assert_nothing_left();
}

#[test]
fn images_volumes_and_snapshots_are_made_listed_and_removed() {
    let home = Home::new();
    let server = Server::start(&home, "");
    crate::layers::layout(&home, "made", &[crate::layers::Layer::busybox().tar()], json!({}), crate::layers::gzip);
    let image = format!("oci:{}", home.path("made").display());
    let events = server.post("POST /images/pull", json!({ "image": image })).lines();
    assert_eq!((&events[0]["event"], &events.last().unwrap()["image"]["name"]), (&json!("progress"), &json!(image)));
    assert_eq!(
        server.post("POST /images/pull", json!({ "image": "oci:/none" })).lines().last().unwrap()["event"],
        "error"
    );
    assert_eq!(server.post("PUT /volumes/data", json!({ "size": "32M" })).json(200)["size_bytes"], 32 << 20);

    let mounts = json!([{ "type": "volume", "source": "data", "target": "/data" }]);
    server.post("POST /sandboxes", json!({ "name": "s", "image": "builtin", "mounts": mounts })).json(201);
    server.call("DELETE /volumes/data").refused(409, "volume_in_use", "sandbox s");
    server.send("PUT /sandboxes/s/files/content?path=/note", b"kept").json(200);
    assert_eq!(server.post("POST /sandboxes/s/commit", json!({ "image": "app:1" })).json(201)["name"], "app:1");
    server.post("POST /sandboxes/s/snapshot", json!({ "name": "saved", "disk_only": true })).json(201);
    assert!(server.call("GET /sandboxes/s/events").lines().iter().any(|event| event["state"] == "running"));
    server.call("DELETE /sandboxes/s").json(204);
    server.post("POST /snapshots/saved/restore", json!({ "name": "s" })).json(201);
    assert_eq!(server.call("GET /sandboxes/s/files/content?path=/note").body, b"kept");
    for thing in ["sandboxes/s", "snapshots/saved", "volumes/data", "images?name=app:1"] {
        server.call(&format!("DELETE /{thing}")).json(204);
        assert_eq!(server.call(&format!("DELETE /{thing}")).status, 404);
    }
}

mod kvm {
    use super::*;

    #[test]
    fn a_fork_and_a_suspension_keep_processes_and_waking_counts_against_the_caps() {
        let home = Home::with_sandbox("-m 128M --on-expire suspend");
        let server = Server::start(&home, "--max-cpus 2");
        server.post("POST /sandboxes/s/processes", json!({ "id": "p", "command": ["cat"], "stdin": true })).json(201);
        server.send("POST /sandboxes/s/processes/p/input", b"one ").json(200);
        server.post("POST /sandboxes/s/fork", json!({ "name": "a" })).json(201);
        assert_eq!(server.call("POST /sandboxes/s/suspend").json(200)["suspended"], true);
        server.post("POST /sandboxes/a/fork", json!({ "name": "b" })).json(201);
        server.call("GET /sandboxes/s/files/stat?path=/").refused(429, "limit_reached", "2 CPUs");
        server.call("DELETE /sandboxes/b").json(204);
        for name in ["s", "a"] {
            server
                .send(&format!("POST /sandboxes/{name}/processes/p/input?offset=4&end=true"), name.as_bytes())
                .json(200);
            assert_eq!(home.ok(&format!("attach {name}/p")), format!("one {name}"));
        }
    }
}
