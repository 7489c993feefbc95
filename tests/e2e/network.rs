//! Outbound traffic, in a network namespace that has only the test's own resolvers and servers.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;

use hickory_proto::op::{Message, OpCode};
use hickory_proto::rr::{RData, Record, RecordType};
use nix::sys::socket::{Backlog, listen};
use serde_json::json;

use crate::harness::*;

/// The first is silent.
pub const RESOLVERS: &str = "127.0.0.2,127.0.0.3";

fn answer(request: &[u8], datagram: bool, asked: &mpsc::Sender<String>) -> Vec<u8> {
    let request = Message::from_vec(request).unwrap();
    let (query, mut response) = (&request.queries[0], Message::response(request.metadata.id, OpCode::Query));
    let _ = asked.send(query.name().to_ascii());
    let count = if query.name().to_ascii().starts_with("big.") { 200 } else { 1 };
    response.add_query(query.clone());
    response.metadata.truncation = datagram && count > 1;
    let record = |last| {
        let is_private = query.name().to_ascii().starts_with("private.");
        let address = std::net::Ipv4Addr::from(if is_private { [10, 7, 7, last] } else { [93, 184, 216, last] });
        Record::from_rdata(query.name().clone(), 60, RData::A(address.into()))
    };
    response
        .answers
        .extend((1..=count).filter(|_| query.query_type() == RecordType::A && !(datagram && count > 1)).map(record));
    response.to_vec().unwrap()
}

fn serve_datagrams(socket: UdpSocket, asked: mpsc::Sender<String>) {
    std::thread::spawn(move || {
        let mut buffer = [0; 1500];
        while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            socket.send_to(&answer(&buffer[..len], true, &asked), peer).unwrap();
        }
    });
}

/// Gives a name the address 93.184.216.1, or 10.7.7.1 if it begins with `private.`, and reports the names that it was asked.
pub fn resolvers() -> mpsc::Receiver<String> {
    let (silent, udp, tcp) = (
        UdpSocket::bind("127.0.0.2:53").unwrap(),
        UdpSocket::bind("127.0.0.3:53").unwrap(),
        TcpListener::bind("127.0.0.3:53").unwrap(),
    );
    let (asked, names) = mpsc::channel();
    let by_stream = asked.clone();
    serve_datagrams(udp, asked);
    std::thread::spawn(move || {
        let _silent = silent;
        for mut stream in tcp.incoming().flatten() {
            let mut buffer = [0; 1500];
            let len = stream.read(&mut buffer).unwrap();
            let response = answer(&buffer[2..len], false, &by_stream);
            stream.write_all(&[&(response.len() as u16).to_be_bytes(), &response[..]].concat()).unwrap();
        }
    });
    names
}

/// Tells each caller which address it has reached.
pub fn greeter(port: u16) {
    let listener = TcpListener::bind(("::", port)).unwrap();
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|mut stream| _ = writeln!(stream, "{}", stream.local_addr().unwrap().ip().to_canonical()))
    });
}

pub fn networked(options: &str) -> (Home, mpsc::Receiver<String>) {
    let home = Home::new();
    private_network(&home);
    let names = resolvers();
    greeter(80);
    home.berth(&format!("create --name s {options} builtin")).env("BERTH_RESOLVERS", RESOLVERS).run().ok();
    (home, names)
}

#[test]
fn public_names_and_addresses_connect_truthfully() {
    let (home, _names) = networked("--net public");
    assert_eq!(home.guest("nc site.test 80; nc 2606:2800::5 80").ok(), "93.184.216.1\n2606:2800::5\n");
    assert!(home.guest("nc big.test 80").ok().starts_with("93.184.216."));
    assert!(home.guest("nc site.test 81").err.contains("refused"));
    home.lists(
        "channels -a s",
        json!({ "kind": "egress", "name": "site.test", "rule": "--net public", "reason": "finished", "bytes_in": 13 }),
    );
}

#[test]
fn a_list_allows_only_what_it_names() {
    let (home, names) = networked("--allow *.good.test:80 --allow host.berth.internal:80");
    assert_eq!(home.guest("nc a.good.test 80; nc host.berth.internal 80").ok(), "93.184.216.1\n127.0.0.1\n");
    assert!(home.guest("nc evil.test 80").err.contains("bad address"));
    assert!(home.guest("nc 93.184.216.9 80").err.contains("refused"));
    assert!(names.try_iter().all(|name| name == "a.good.test."));
    home.lists("channels -a s", json!({ "name": "evil.test", "reason": "denied", "rule": "not listed" }));
    home.lists("channels -a s", json!({ "target": "93.184.216.9:80", "reason": "denied", "closed_by": "host" }));
}

#[test]
fn public_goes_beside_private_rules_and_a_denial_wins() {
    let (home, names) = networked("--allow public --allow 10.7.7.0/24:80 --deny 10.7.7.2 --deny *.bad.test");
    home.shell("ip route add local 10.7.7.0/24 dev lo").ok();
    assert_eq!(home.guest("nc site.test 80; nc private.test 80").ok(), "93.184.216.1\n10.7.7.1\n");
    assert!(home.guest("nc 10.7.7.2 80").err.contains("refused"));
    assert!(home.guest("nc a.bad.test 80").err.contains("bad address"));
    assert!(names.try_iter().all(|name| !name.contains("bad")));
    home.lists("channels -a s", json!({ "target": "10.7.7.2:80", "reason": "denied", "rule": "--deny 10.7.7.2/32" }));
    home.lists("channels -a s", json!({ "name": "a.bad.test", "reason": "denied", "rule": "--deny *.bad.test" }));

    let _silent = TcpListener::bind("0.0.0.0:81").unwrap();
    let open = home.berth("exec s nc site.test 81 -e cat").start();
    home.lists("channels s", json!({ "kind": "egress", "state": "open" }));
    home.ok("update --deny site.test:81 s");
    assert_ne!(open.finish().code, 0);
    assert_eq!(home.guest("nc site.test 80; nc 10.7.7.2 80").ok(), "93.184.216.1\n10.7.7.2\n");
    home.ok("update --net public s");
    assert_eq!(home.json("inspect s")["deny"], json!(["site.test:81"]));
    home.ok("update --deny none s");
    assert_eq!(home.json("inspect s")["deny"], json!([]));
    home.run("update --deny public s").refused(&["--net none"]);
    home.run("update --allow public:443 s").refused(&["takes no port"]);
}

#[test]
fn a_peer_that_has_vanished_is_noticed() {
    let (home, _names) = networked("--net public");
    let listener = TcpListener::bind("0.0.0.0:81").unwrap();
    let program = home.berth("exec s nc 93.184.216.1 81 -e cat").start();
    let (peer, _) = listener.accept().unwrap();
    home.lists("channels s", json!({ "kind": "egress", "state": "open" }));
    // In repair mode, a socket closes without a packet.
    nix::sys::socket::setsockopt(&peer, nix::sys::socket::sockopt::TcpRepair, &1).unwrap();
    drop(peer);
    assert!(program.finish().err.contains("reset"));
}

#[test]
fn search_domains_and_a_link_local_resolver_come_from_the_host() {
    let home = Home::new();
    private_network(&home);
    home.shell("ip address add fe80::53/64 dev lo nodad").ok();
    let (resolver, (asked, names)) = (UdpSocket::bind("[fe80::53%1]:53").unwrap(), mpsc::channel());
    serve_datagrams(resolver, asked);
    greeter(80);
    home.write("resolv.conf", "search corp.test\nnameserver fe80::53%lo\n");
    let script = "mount --bind resolv.conf /etc/resolv.conf; berth create --name s --net public builtin
        berth run --dns-search . builtin cat /etc/resolv.conf";
    let other = home.shell(&format!("unshare -m sh -ec '{script}'")).ok();
    assert!(other.contains("nameserver") && !other.contains("search"), "{other}");
    assert_eq!(home.guest("nc wiki 80").ok(), "93.184.216.1\n");
    assert_eq!(names.recv().unwrap(), "wiki.corp.test.");
}

#[test]
fn a_source_port_can_be_used_again_for_another_address() {
    let (home, _names) = networked("--net public");
    // The server closes first, and the kernel stops tracking each connection while its TIME_WAIT lasts.
    let script = "cd /proc/sys/net; echo 4000 4000 >ipv4/ip_local_port_range
        for namespace in $(find /proc/1/fd -type l); do
            case $(readlink $namespace) in net:*)
                nsenter -n$namespace sh -c 'echo 0 >/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_time_wait' || exit
            esac
        done
        for last in $(seq 20); do nc -w 60 93.184.216.$last 80 -e sh -c 'cat >>/heard' || exit; done
        cut -d . -f 4 /heard";
    assert_eq!(home.guest(script).ok(), seq(20));
    assert_eq!(home.ok("channels -a s").matches("egress").count(), 20);
}

#[test]
fn a_dial_whose_channel_cannot_be_opened_is_refused() {
    let (home, _names) = networked("--net public");
    let (listener, keeper) = (TcpListener::bind("0.0.0.0:81").unwrap(), home.pid("keeper"));
    // A full queue holds the dial until the keeper has no descriptor for its channel.
    listen(&listener, Backlog::new(0).unwrap()).unwrap();
    let _filler = TcpStream::connect("127.0.0.1:81").unwrap();
    let program = home.berth("exec s nc -w 60 93.184.216.1 81").start();
    home.lists("channels s", json!({ "kind": "egress" }));
    let _shortage = starve(keeper);
    listener.accept().unwrap();
    let ran = program.finish();
    assert!(ran.err.contains("refused"), "{}", ran.err);
}

#[test]
fn programs_have_every_port_and_their_namespaces_obey_the_policy() {
    let (home, _names) = networked("--allow good.test:80");
    home.serve(53, "nc -ll -p 53 -e echo own");
    home.serve(15, "nc -ll -p 15 -e echo own");
    let script = "set -e; nc 127.0.0.1 53; nc 192.168.127.2 15
        unshare -n sleep 999 >/dev/null 2>&1 &
        until [ $(readlink /proc/$!/ns/net) != $(readlink /proc/1/ns/net) ]; do sleep 0.05; done
        ip link add type veth; ip link set veth1 netns $!; ip address add 10.9.0.1/24 dev veth0; ip link set veth0 up
        echo 1 >/proc/sys/net/ipv4/ip_forward
        nsenter -t $! -n sh -c 'ip address add 10.9.0.2/24 dev veth1; ip link set veth1 up; ip route add default via 10.9.0.1
            nc good.test 80; nc 93.184.216.9 80 2>&1 | grep -o refused'";
    assert_eq!(home.guest(script).ok(), "own\nown\n93.184.216.1\nrefused\n");
    home.lists("channels -a s", json!({ "target": "93.184.216.9:80", "reason": "denied" }));
}
