//! Who may call, and what a remote caller may ask for.

use serde_json::json;

use super::server::{KEY, Server};
use crate::harness::*;

#[test]
fn tcp_needs_a_key_and_off_loopback_tls_and_no_web_page_gets_in() {
    let home = Home::new();
    private_network(&home);
    home.run("api --listen 127.0.0.1:0").refused(&["needs a key", "BERTH_API_KEY"]);
    home.write("short", "guessable");
    home.run("api --listen 127.0.0.1:0 --key-file short").refused(&["16 or more"]);
    home.write("key", format!("\u{feff}{KEY}\r\n"));
    home.run("api --listen 0.0.0.0:0 --key-file key").refused(&["not on loopback", "--tls-cert"]);
    home.shell(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.pem \
            -subj /CN=api -addext subjectAltName=IP:93.184.216.7",
    )
    .ok();
    let secure = Server::start(&home, "--listen 93.184.216.7:0 --key-file key --tls-cert tls.pem --tls-key tls.key");
    assert_eq!(secure.call("GET /info --cacert tls.pem").json(200)["engine"], engine().as_str());

    let server = Server::start(&home, "--listen 127.0.0.1:0");
    for path in ["/info", "/openapi.json", "/none"] {
        server.call(&format!("GET {path} --oauth2-bearer wrong")).refused(401, "unauthenticated", "Bearer");
    }
    server.call("GET /sandboxes -H Origin:http://page.test").refused(403, "not_allowed", "browser");
    server.call("OPTIONS /sandboxes -H Origin:null").refused(403, "not_allowed", "browser");
    server.call("GET /none").refused(404, "no_such_route", "openapi.json");
    server.send("POST /sandboxes", &vec![b' '; (4 << 20) + 1]).refused(400, "invalid_argument", "4 MiB");
}

#[test]
fn a_remote_caller_gets_nothing_of_the_hosts_that_was_not_allowed() {
    let home = Home::new();
    private_network(&home);
    home.shell("mkdir -p open/sub closed; ln -s ../closed open/link").ok();
    let server = Server::start(&home, "--listen 127.0.0.1:0 --allow-share open --max-sandboxes 2 --max-memory 700M");
    let share = |path: &str| json!({ "mounts": [{ "type": "bind", "source": home.path(path), "target": "/x" }] });
    let create = |server: &Server, mut fields: serde_json::Value| {
        fields.as_object_mut().unwrap().entry("image").or_insert("builtin".into());
        server.post("POST /sandboxes", fields)
    };
    let secret = json!({ "allow": ["api.test"], "secrets": [{ "name": "TOKEN", "hosts": ["api.test"] }] });
    let mut refused = vec![
        (json!({ "image": "oci:closed" }), "--allow-image-files"),
        (json!({ "image": "docker-daemon:app" }), "--allow-image-files"),
        (json!({ "image": "127.0.0.1:5000/app" }), "--allow-private"),
        (json!({ "kernel": kernel() }), "--allow-kernels"),
        (json!({ "publish": ["0:80"] }), "--allow-ports"),
        (json!({ "dns": ["127.0.0.1"] }), "--allow-private"),
        (json!({ "proxy": "http://127.0.0.1:3128" }), "--allow-private"),
        (secret.clone(), "--allow-variable"),
    ];
    refused.extend(["closed", "missing", "open/link", "open/../closed"].map(|path| (share(path), "--allow-share")));
    let rules = [
        "10.0.0.1",
        "0.0.0.0/0",
        "udp:192.168.0.0/16:53",
        "::/0",
        "[::ffff:127.0.0.1]",
        "HOST.berth.internal:22",
        "*.internal",
        "intranet",
    ];
    refused.extend(rules.map(|rule| (json!({ "allow": [rule] }), "--allow-private")));
    for (fields, option) in refused {
        create(&server, fields).refused(403, "not_allowed", option);
    }
    assert_eq!(home.ok("ps -aq"), "");

    let mut allowed = share("open/sub");
    (allowed["name"], allowed["allow"]) = ("mine".into(), json!(["93.184.216.0/24", "*.test"]));
    create(&server, allowed).json(201);
    server.post("PATCH /sandboxes/mine", json!({ "allow": ["127.0.0.1"] })).refused(
        403,
        "not_allowed",
        "--allow-private",
    );
    server.post("PATCH /sandboxes/mine", json!({ "publish": ["0:80"] })).refused(403, "not_allowed", "--allow-ports");
    create(&server, json!({})).refused(429, "limit_reached", "700 MiB");
    server.post("PATCH /sandboxes/mine", json!({ "memory": "1G" })).json(200);
    server.call("POST /sandboxes/mine/start").refused(429, "limit_reached", "700 MiB");
    home.shell("berth create --name s -m 128M -v ./closed:/x builtin; berth snapshot --disk-only s saved").ok();
    server.call("GET /sandboxes/s/files/list?path=/x").refused(403, "not_allowed", "--allow-share");
    server.call("POST /snapshots/saved/restore").refused(403, "not_allowed", "--allow-share");
    home.ok("rm -f mine");

    let server = Server::start(&home, "--listen 127.0.0.1:0 --allow-variable TOKEN --max-sandboxes 2");
    assert!(!create(&server, secret).json(201).to_string().contains("a-value"));
    create(&server, json!({})).refused(429, "limit_reached", "2 sandboxes");
}
