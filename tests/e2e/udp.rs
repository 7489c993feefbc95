//! Datagrams in and out, in a network namespace that has only the test's own servers.

use std::net::UdpSocket;
use std::time::Duration;

use serde_json::json;

use crate::harness::*;
use crate::layers::{Layer, layout};
use crate::network::{RESOLVERS, resolvers};

/// busybox has no tool for UDP. `udp echo PORT` serves, and `udp HOST PORT FLOWS SIZE...` prints what comes back.
const PROGRAM: &str = r#"
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static char data[1 << 16], answer[1 << 16];
int main(int count, char **words) {
    struct sockaddr_in v4 = {AF_INET, htons(atoi(words[2]))};
    struct sockaddr_in6 v6 = {AF_INET6, v4.sin_port};
    socklen_t len = sizeof v4;
    if (!strcmp(words[1], "echo")) {
        int fd = socket(AF_INET, SOCK_DGRAM, 0);
        if (bind(fd, (void *)&v4, len)) return 1;
        puts("bound"), fflush(stdout);
        for (;;) sendto(fd, data, recvfrom(fd, data, sizeof data, 0, (void *)&v4, &len), 0, (void *)&v4, len);
    }
    int is_v6 = inet_pton(AF_INET6, words[1], &v6.sin6_addr);
    inet_pton(AF_INET, words[1], &v4.sin_addr);
    for (size_t at = 0; at < sizeof data; at++) data[at] = at % 251;
    for (int flow = atoi(words[3]); flow--;) {
        int fd = socket(is_v6 ? AF_INET6 : AF_INET, SOCK_DGRAM, 0);
        if (is_v6 ? connect(fd, (void *)&v6, sizeof v6) : connect(fd, (void *)&v4, len)) return 1;
        for (int word = 4; word < count; word++) {
            send(fd, data, atoi(words[word]), 0);
            int got = recv(fd, answer, sizeof answer, 0);
            if (got < 0) puts(strerror(errno)); else printf("%d\n", memcmp(data, answer, got) ? -1 : got);
        }
    }
}"#;

fn with_udp_tool(options: &str) -> Home {
    let home = Home::new();
    private_network(&home);
    home.tool("gcc").args(["-static", "-o", "udp", "-xc", "-"]).feed(PROGRAM.as_bytes()).ok();
    let layer = Layer::busybox().file("bin/udp", std::fs::read(home.path("udp")).unwrap());
    layout(&home, "image", &[layer.tar()], json!({}), <[u8]>::to_vec);
    home.berth(&format!("create --name s {options} oci:image")).env("BERTH_RESOLVERS", RESOLVERS).run().ok();
    home
}

fn echo(address: &str) {
    let socket = UdpSocket::bind(address).unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            socket.send_to(&buffer[..len], peer).unwrap();
        }
    });
}

#[test]
fn datagrams_go_out_by_rule_in_bounded_flows() {
    let rules =
        "--allow public --allow udp:time.test:123 --allow udp:[2606:2800::5]:123 --allow udp:host.berth.internal";
    let home = with_udp_tool(rules);
    let _names = resolvers();
    home.shell("ip address add 2606:2800::5 dev lo nodad").ok();
    ["93.184.216.1:123", "93.184.216.1:124", "[2606:2800::5]:123", "127.0.0.1:7"].into_iter().for_each(echo);
    let send = |words: &str| home.ok(&format!("exec s udp {words}"));
    assert_eq!(send("93.184.216.1 123 1 9"), "Connection refused\n", "the name has not been resolved yet");
    home.guest("busybox nslookup -type=a time.test").ok();
    for server in ["93.184.216.1 123", "2606:2800::5 123", "192.168.127.254 7"] {
        assert_eq!(send(&format!("{server} 1 9 0 1472 60000")), "9\n0\n1472\n60000\n", "{server}");
    }
    home.lists("channels s", json!({ "target": "93.184.216.1:123/udp", "name": "time.test", "bytes_in": 61481 }));
    assert_eq!(send("93.184.216.1 124 20 9"), "Connection refused\n".repeat(20));
    home.lists("channels -a s", json!({ "target": "93.184.216.1:124/udp", "reason": "denied" }));

    let flows = || home.ok("channels s").matches("/udp").count();
    assert_eq!(send("93.184.216.1 123 300 1"), "1\n".repeat(300));
    eventually("the oldest flows have ended", || flows() == 256);
    home.ok("update --deny 93.184.216.1 s");
    eventually("the denied flows have ended", || flows() == 0);
    assert_eq!(send("93.184.216.1 123 1 9"), "Connection refused\n");
}

#[test]
fn datagrams_come_in_at_a_published_port() {
    let home = with_udp_tool("-p 5353:53/udp -p 5353:80");
    let mut server = home.berth("exec s udp echo 53").start();
    assert_eq!(server.line(), "bound");
    let ask = |port: u16| {
        let client = UdpSocket::bind("127.0.0.1:0").unwrap();
        client.connect(("127.0.0.1", port)).and(client.set_read_timeout(Some(Duration::from_secs(90)))).unwrap();
        for datagram in [noise(9), Vec::new(), noise(60000)] {
            let mut answer = vec![0; 1 << 16];
            let len = client.send(&datagram).and_then(|_| client.recv(&mut answer)).unwrap();
            assert_eq!(answer[..len], datagram);
        }
    };
    ask(5353);
    ask(5353);
    assert_eq!(home.ok("port s"), "53/udp -> 127.0.0.1:5353\n80/tcp -> 127.0.0.1:5353\n");
    assert_eq!(home.ok("channels s").matches("port 53/udp").count(), 2);

    home.ok("update --publish-rm 53/udp -p 5354:53/udp s");
    UdpSocket::bind("127.0.0.1:5353").unwrap();
    ask(5354);
    let mut forwarder = home.berth("forward s 5355:53/udp").start();
    assert_eq!(forwarder.line(), "127.0.0.1:5355");
    ask(5355);
    home.run("port s 53").refused(&["does not publish port 53;"]);
}
