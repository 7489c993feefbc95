//! Container engines, systemd and real servers, in the image that `scripts/debian-image system` makes.

use serde_json::json;

use crate::harness::*;
use crate::layers::layout;
use crate::network::{RESOLVERS, greeter, resolvers};

/// With the image as `oci:system`.
pub fn with_system_image() -> Home {
    let home = Home::new();
    private_network(&home);
    let tree = std::fs::read(std::env::var("BERTH_TEST_SYSTEM").expect("scripts/test sets BERTH_TEST_SYSTEM")).unwrap();
    layout(&home, "system", &[tree], json!({}), <[u8]>::to_vec);
    home
}

fn boot(command: &str) -> Home {
    let home = with_system_image();
    home.berth(command).env("BERTH_RESOLVERS", RESOLVERS).run().ok();
    home
}

/// Builds an image, and runs two containers on a bridge of their own and one on the default one.
fn try_engine(home: &Home, engine: &str, port: u16) {
    let script = format!(
        r#"set -e; mkdir -p /build; cd /build; cp /bin/busybox .
        printf 'FROM scratch\nCOPY busybox /bin/\nRUN ["/bin/busybox", "--install", "/bin"]\nRUN echo page >/index.html\n' >Dockerfile
        {engine} build -q -t web . >&2; {engine} network create pair >&2
        {engine} run -d --name web --network pair -p {port}:80 web httpd -f >&2
        {engine} run --rm --network pair web sh -c 'until wget -qO- web; do sleep 0.2; done; nc good.test 80'
        {engine} run --rm web sh -c 'nc good.test 80; nc 93.184.216.9 80 2>&1 | grep -o refused'"#
    );
    assert_eq!(home.guest(&script).ok(), "page\n93.184.216.1\n93.184.216.1\nrefused\n");
    assert_eq!(home.shell(&format!("curl -sS 127.0.0.1:{port}")).ok(), "page\n");
}

#[test]
fn docker_and_podman_run_containers_under_the_policy() {
    let home = boot("create --name s -m 1G --tmpfs /run:exec --allow good.test:80 -p 8001 -p 8002 oci:system");
    let _names = resolvers();
    greeter(80);
    try_engine(&home, "podman", 8001);
    home.guest("podman rm -f -t 0 web; podman network rm pair").ok();

    home.ok("exec -d --id dockerd s dockerd");
    home.guest("for try in $(seq 600); do docker info >/dev/null 2>&1 && exit; sleep 0.5; done; exit 1").ok();
    assert!(home.ok("exec s docker info -f {{.Driver}}").starts_with("overlay"));
    try_engine(&home, "docker", 8002);
    assert!(!home.ok("diff s").contains("/var/lib/docker"));

    let check = home.guest("/usr/share/docker.io/contrib/check-config.sh").out();
    let (necessary, _) = check.split_once("Optional Features").expect(&check);
    assert!(necessary.contains("CONFIG_VETH") && !necessary.contains("missing"), "{necessary}");
    let rules = "for tool in iptables-nft iptables-legacy ip6tables-nft; do $tool -N test
        $tool -A test -m addrtype --dst-type LOCAL -m conntrack --ctstate NEW -j REJECT
        $tool -t nat -A POSTROUTING -o none -j MASQUERADE; done";
    home.guest(&format!("set -e; {rules}")).ok();
}

#[test]
fn systemd_runs_postgresql_and_stops_cleanly() {
    let home = boot("run -d --name s -m 1G oci:system /sbin/init");
    home.guest("until [ -S /run/systemd/private ]; do sleep 0.1; done").ok();
    let state = home.guest("systemctl is-system-running --wait || systemctl --failed").ok();
    assert_eq!(state, "running\n");
    home.guest("systemd-run -u mine -r -p ExecStop='/bin/touch /stopped' true").ok();
    let sql = "create table t as select generate_series(1, 1000) n; select sum(n) from t";
    assert_eq!(home.berth("exec -u postgres s psql -qtAc").arg(sql).run().ok(), "500500\n");

    home.ok("stop -t 300 s");
    home.ok("wait s");
    home.ok("cp s:/stopped .");
    home.ok("cp s:/var/log/postgresql log");
    home.shell("grep -r 'database system is shut down' log").ok();
}

#[test]
fn an_ordinary_user_can_ping_and_watch_files() {
    let home = boot("create --name s -u nobody -w /tmp oci:system");
    // A copy has no capability.
    home.guest("cp /bin/ping . && ./ping -c 1 127.0.0.1 && ./ping -c 1 ::1").ok();
    let watch = "const fs = require('fs'); fs.mkdirSync('d');
        fs.watch('d', (_, name) => { console.log(name); process.exit() }); fs.writeFileSync('d/new', '')";
    assert_eq!(home.berth("exec s node -e").arg(watch).run().ok(), "new\n");
}

#[test]
#[ignore = "takes minutes; scripts/soak runs it"]
fn an_ordinary_user_can_run_chromium_with_its_own_sandbox() {
    let home = boot("create --name s -m 1G -u nobody -e HOME=/tmp -w /tmp oci:system");
    let browser = "echo '<script>document.write(6 * 7)</script>' >page.html
        chromium --headless --disable-gpu --disable-background-networking --dump-dom file:///tmp/page.html";
    assert!(home.guest(browser).ok().contains("<body>42"));
}
