//! Secrets, in a network namespace that has only the test's own resolvers and servers.

mod server;

use nix::sys::signal::Signal;
use serde_json::json;

use self::server::Server;
use crate::debian::debian;
use crate::harness::*;
use crate::network::{RESOLVERS, resolvers};
use crate::system::with_system_image;

const VALUE: &str = "sk-4f1b7c9e0d2a8b63-never-in-the-guest";
const CURL: &str = r#"curl -sS -H "Authorization: $KEY""#;

/// Runs berth with `value` in the variable `KEY`.
fn with_value(home: &Home, value: &str, line: &str) -> Ran {
    home.berth(line).env("KEY", value).env("BERTH_RESOLVERS", RESOLVERS).run()
}

/// A Debian sandbox that is given its secret while it runs. Also returns the placeholder, with a line's end.
fn with_secret() -> (Home, Server, String) {
    let home = debian("--net public");
    resolvers();
    let server = Server::start(&home);
    assert!(helper(&home).is_none());
    with_value(&home, VALUE, "update --secret KEY@api.test,liar.test --secret-ca server.pem s").ok();
    let placeholder = home.guest("echo $KEY").ok();
    (home, server, placeholder)
}

fn helper(home: &Home) -> Option<i64> {
    let is_it = |pid: &i64| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "berth-secrets\n";
    home.host_processes().into_iter().find(is_it)
}

#[track_caller]
fn assert_withheld(home: &Home, words: &str) {
    eventually(words, || {
        let has_them = |channel: &serde_json::Value| {
            let is_denial = channel["rule"] == "--secret KEY" && channel["reason"] == "denied";
            is_denial && channel["detail"].as_str().unwrap().contains(words)
        };
        home.json("channels -a s").as_array().unwrap().iter().any(has_them)
    });
}

#[test]
fn a_value_goes_into_headers_and_comes_back_as_its_placeholder() {
    let (home, server, placeholder) = with_secret();
    for version in ["1.1", "2"] {
        let curl = format!("{CURL} --http{version}");
        let twice = format!(
            "{curl} -w '%header{{echo}}\n%{{http_version}} %{{num_connects}}\n' https://api.test https://api.test"
        );
        assert_eq!(home.guest(&twice).ok(), format!("{0}{0}{version} 1\n{0}{0}{version} 0\n", placeholder));
        assert_eq!(server.heard(), [VALUE, VALUE]);

        let mut stream = home.berth("exec s sh -c").arg(format!("{curl} -N https://api.test/stream")).start();
        assert_eq!(stream.line(), "first");
        server.release.notify_one();
        assert_eq!(stream.finish().ok(), placeholder);
        let large = format!(
            "head -c 3000000 /dev/urandom >/sent; {curl} --data-binary @/sent https://api.test/back | cmp /sent"
        );
        home.guest(&large).ok();
        server.heard();
    }
    assert_eq!(home.guest("curl -sS --http2 -T /sent https://api.test/early").ok(), "too large");
    assert!(!home.ok("channels -a s").lines().take(9).any(|line| line.contains("reset")));
    home.lists("channels -a s", json!({ "name": "api.test", "rule": "--secret KEY", "reason": "finished" }));
    assert_eq!(home.ok("events s").matches("put into a request").count(), 8);

    home.guest(r#"test "$(curl -sS -u ann:$KEY https://api.test)" = "Basic $(printf ann:$KEY | base64 -w 0)""#).ok();
    let login = home.shell(&format!("printf 'Basic '; printf ann:{VALUE} | base64 -w 0")).ok();
    assert_eq!(server.heard(), [login.as_str()]);
    assert!(home.guest("git ls-remote https://ann:$KEY@api.test/repo").ok().contains("refs/heads/main"));
    assert!(server.heard().contains(&login));

    let socket = r#"import os, socket, ssl
tls = ssl.create_default_context()
tls.verify_flags |= ssl.VERIFY_X509_STRICT
stream = tls.wrap_socket(socket.create_connection(('api.test', 443)), server_hostname='api.test').makefile('rwb', 0)
stream.write(f"GET /socket HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nAuthorization: {os.environ['KEY']}\r\n\r\n".encode())
head = b''.join(iter(stream.readline, b'\r\n'))
assert b' 101 ' in head and b'connection: upgrade' in head, head
for line in b'one\n', b'two\n': stream.write(line); print(stream.readline())"#;
    assert_eq!(home.berth("exec s python3 -c").arg(socket).run().ok(), "b'one\\n'\nb'two\\n'\n");
    assert_eq!(server.heard(), [VALUE]);
}

#[test]
fn a_value_goes_nowhere_else_and_each_refusal_is_recorded() {
    let (home, server, placeholder) = with_secret();
    let bare = placeholder.trim_end();
    home.ok("cp server.pem s:/");
    // They verify the server's own certificate, so nothing has come between.
    home.guest(&format!("{CURL} --cacert /server.pem https://other.test")).ok();
    home.guest(&format!("{CURL} --cacert /server.pem --resolve api.test:443:93.184.216.7 https://api.test")).ok();
    assert_withheld(&home, "did not come from resolving");
    home.guest(r#"curl -sS -d "$KEY" "https://api.test/?key=$KEY""#).ok();
    assert_withheld(&home, "in a URL");
    assert_withheld(&home, "in a body");
    assert_eq!(server.heard(), [bare, bare, bare]);
    home.guest(r#"curl -sS -H "Origin: $KEY" https://api.test"#).ok();
    assert_withheld(&home, "where a header does not take it");
    assert_eq!(with_value(&home, VALUE, "exec -e KEY s printenv KEY").ok(), placeholder);
    server.heard();

    for version in ["1.1", "2"] {
        let curl = format!("{CURL} --http{version} -o /dev/null -w '%{{http_code}} %{{num_connects}},'");
        let script = format!("{curl} https://api.test --next {} -H 'Host: other.test' https://api.test", &curl[4..]);
        assert_eq!(home.guest(&script).ok(), "200 1,421 0,");
        assert_eq!(server.heard(), [VALUE]);
        assert_eq!(home.guest(&format!("{curl} https://liar.test")).ok(), "502 1,");
    }
    assert_withheld(&home, "names another host");
    assert_withheld(&home, "cannot trust liar.test");
    assert_eq!(server.heard(), [""; 0]);

    let _plain = std::net::TcpListener::bind("0.0.0.0:80").unwrap();
    let _asking = home.berth("exec s sh -c 'curl -u ann:$KEY http://api.test'").start();
    assert_withheld(&home, "without TLS");
}

#[test]
fn a_value_is_rotated_on_a_connection_that_is_open_and_outlasts_its_helper() {
    let (home, server, placeholder) = with_secret();
    let client = r#"import http.client, os, sys
server = http.client.HTTPSConnection('api.test')
for _ in sys.stdin: server.request('GET', '/', headers={'Authorization': os.environ['KEY']}); print(server.getresponse().read().decode(), end='', flush=True)"#;
    let mut client = home.berth("exec -i s python3 -c").arg(client).start();
    for value in [VALUE, "a-shorter-one"] {
        with_value(&home, value, "update --secret KEY s").ok();
        client.send("\n");
        assert_eq!((client.line().as_str(), server.heard()), (placeholder.trim_end(), vec![value.to_owned()]));
    }

    let first = helper(&home).unwrap();
    let status = std::fs::read_to_string(format!("/proc/{first}/status")).unwrap();
    assert!(status.contains("Seccomp:\t2") && status.contains("NoNewPrivs:\t1"), "{status}");
    signal(first, Signal::SIGKILL);
    eventually("it has died", || std::fs::read_to_string(format!("/proc/{first}/status")).unwrap().contains("zombie"));
    assert_eq!(home.guest(&format!("{CURL} https://api.test")).ok(), placeholder);
    assert_eq!(server.heard(), ["a-shorter-one"]);

    home.ok("update --secret-rm KEY s");
    assert_eq!((helper(&home), home.guest("echo $KEY").ok().as_str()), (None, "\n"));
    assert_eq!(home.shell("grep -rl a-shorter-one home").out(), "");
}

/// The engine `kvm` saves memory. On both, the vmm's own is read.
#[test]
fn a_value_rests_in_one_file_and_nowhere_else() {
    let (home, server, _) = with_secret();
    let ask = |name: &str| {
        home.berth(&format!("exec {name} sh -c"))
            .arg(format!("{CURL} -v https://api.test 2>&1 | tee /heard"))
            .run()
            .ok();
        assert_eq!(server.heard(), [VALUE]);
    };
    ask("s");
    // The search must find this, which stays in the guest's memory whatever else is freed.
    home.guest(r#"echo "Authorization: $KEY" >/dev/shm/marker"#).ok();
    let kind = if engine() == "kvm" { "" } else { "--disk-only" };
    home.ok(&format!("snapshot {kind} s saved"));
    home.shell(
        "berth commit s made; { berth inspect s; berth events s; berth channels -a s; berth logs --keeper s; } >told",
    )
    .ok();
    let dump = r#"import sys
with open(f'/proc/{sys.argv[1]}/mem', 'rb', 0) as memory:
    for line in open(f'/proc/{sys.argv[1]}/maps'):
        start, end = (int(number, 16) for number in line.split()[0].split('-'))
        if ' rw' in line and end - start >= 512 << 20:
            for at in range(start, end, 16 << 20): memory.seek(at); sys.stdout.buffer.write(memory.read(min(17 << 20, end - at)))"#;
    home.write("dump.py", dump);
    let mut script = String::new();
    for pid in home.host_processes().into_iter().filter(|pid| Some(*pid) != helper(&home)) {
        script += &format!("cat /proc/{pid}/cmdline /proc/{pid}/environ; python3 dump.py {pid};");
    }
    let found = home.shell(&format!(
        "{{ {script} }} | tr -s '\\0' '\\n' | grep -aoF -e {VALUE} -e 'Authorization: berth-' | sort -u"
    ));
    assert_eq!(found.ok(), "Authorization: berth-\n");
    let files = home.shell(&format!("tar -cS --exclude secrets.json home told | grep -acF {VALUE} || true")).ok();
    assert_eq!(files, "0\n");
    assert_eq!(home.shell("stat -c %a home/sandboxes/s/secrets.json").ok(), "600\n");
    assert_eq!(home.ok("run made sh -c 'echo $KEY$SSL_CERT_FILE; ls /dev/berth 2>&-; true'"), "\n");

    with_value(&home, "not-this", "restart s").ok();
    ask("s");
    with_value(&home, "not-this", "restore saved copy").ok();
    ask("copy");
    home.ok("rm -f s copy");
    home.run("restore saved copy").refused(&["export the variable KEY"]);
    with_value(&home, VALUE, "restore saved copy").ok();
    ask("copy");
}

#[test]
fn usual_clients_trust_the_sandboxs_authority_and_a_companys() {
    let home = with_system_image();
    resolvers();
    let server = Server::start(&home);
    home.write(".env", format!("\u{feff}KEY='{VALUE}'\r\n"));
    let options = "--allow api.test --allow other.test --dotenv .env --secret KEY@api.test --trust-ca server.pem";
    with_value(&home, "not-this", &format!("create --name s --read-only {options} oci:system")).ok();
    let python = "import httpx, os, requests, sys
for get in requests.get, httpx.get, httpx.Client(http2=True).get: get(sys.argv[1], headers={'Authorization': os.environ['KEY']}).raise_for_status()";
    let node = "fetch(process.argv[1], { headers: { Authorization: process.env.KEY } }).then(answer => answer.text())";
    let placeholder = home.json("inspect s")["secrets"][0]["placeholder"].as_str().unwrap().to_owned();
    for (url, expected) in [("https://api.test", VALUE), ("https://other.test", &placeholder)] {
        home.berth("exec s python3 -c").args([python, url]).run().ok();
        home.berth("exec s node -e").args([node, url]).run().ok();
        assert_eq!(server.heard(), [expected; 4]);
    }
    assert_eq!(
        home.shell(&format!("grep -lF {VALUE} home/sandboxes/s/*.json*")).ok(),
        "home/sandboxes/s/secrets.json\n"
    );
}

#[test]
fn a_secret_that_cannot_work_is_refused() {
    let home = Home::new();
    let create = |value, options: &str| with_value(&home, value, &format!("create {options} builtin"));
    create(VALUE, "--secret KEY@api.test").refused(&["may not reach", "--allow 'api.test'"]);
    create(VALUE, "--net public --secret KEY").refused(&["KEY@HOST"]);
    create(VALUE, "--net public --secret OTHER@api.test").refused(&["export the variable OTHER"]);
    create("", "--net public --secret KEY@api.test").refused(&["is empty"]);
    create(VALUE, "--net public --secret KEY@a.test --secret KEY@b.test").refused(&["given twice"]);
    home.write(".env", "HEADER=\"Bearer ${KEY}\"");
    create(VALUE, "--net public --dotenv .env --secret KEY@a.test").refused(&["HEADER has the value"]);
    home.write("key.pem", "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n");
    create(VALUE, "--trust-ca key.pem").refused(&["key.pem is no authority"]);
    home.assert_nothing_left();
}
