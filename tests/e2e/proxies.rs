//! Outbound traffic through a proxy, in a network namespace that has only the test's own servers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};

use serde_json::json;

use crate::harness::*;
use crate::network::{RESOLVERS, greeter, resolvers};

/// Returns the target, and the answer that accepts it. The login is `ann:p@ss`.
fn http(stream: &mut TcpStream) -> Result<(String, &'static [u8]), &'static [u8]> {
    let head: Vec<_> = BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    if !head.contains(&"Proxy-Authorization: Basic YW5uOnBAc3M=".to_owned()) {
        return Err(b"HTTP/1.1 407 Who?\r\n\r\n");
    }
    Ok((head[0].strip_prefix("CONNECT ").unwrap().replace(" HTTP/1.1", ""), b"HTTP/1.0 200 OK\r\nVia: test\r\n\r\n"))
}

fn take(stream: &mut TcpStream, count: u8) -> Vec<u8> {
    let mut bytes = vec![0; count.into()];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

fn counted(stream: &mut TcpStream) -> Vec<u8> {
    let count = take(stream, 1)[0];
    take(stream, count)
}

/// The same by RFC 1928 and RFC 1929.
fn socks(stream: &mut TcpStream) -> Result<(String, &'static [u8]), &'static [u8]> {
    assert!(take(stream, 1) == [5] && counted(stream).contains(&2));
    stream.write_all(&[5, 2]).unwrap();
    if [take(stream, 1), counted(stream), counted(stream)].concat() != b"\x01annp@ss" {
        return Err(&[1, 1]);
    }
    stream.write_all(&[1, 0]).unwrap();
    let host = match take(stream, 4)[3] {
        1 => Ipv4Addr::from(<[u8; 4]>::try_from(take(stream, 4)).unwrap()).to_string(),
        _ => String::from_utf8(counted(stream)).unwrap(),
    };
    let port = u16::from_be_bytes(take(stream, 2).try_into().unwrap());
    Ok((format!("{host}:{port}"), &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]))
}

/// The proxies dial nothing. They tell each caller what it has asked for, in the packet of their answer.
fn with_proxies() -> Home {
    let home = Home::new();
    private_network(&home);
    greeter(80);
    for (port, handshake) in [(3128, http as fn(&mut TcpStream) -> _), (1080, socks)] {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let answer = match handshake(&mut stream) {
                    Ok((target, accepted)) => [accepted, format!("proxied {target}\n").as_bytes()].concat(),
                    Err(refused) => refused.into(),
                };
                stream.write_all(&answer).unwrap();
            }
        });
    }
    home
}

fn create(home: &Home, options: &str) {
    let mut command = home.berth(&format!("create --name s {options} builtin"));
    command.env("BERTH_RESOLVERS", RESOLVERS).env("NO_PROXY", "direct.test, 93.184.216.8/30").run().ok();
}

#[test]
fn a_proxy_gets_what_the_policy_allows_and_no_exception() {
    let home = with_proxies();
    let _names = resolvers();
    create(
        &home,
        "--proxy http://ann:p%40ss@127.0.0.1:3128 --allow public --allow host.berth.internal --deny bad.test:80",
    );
    let all = "for host in site.test 93.184.216.7 a.direct.test 93.184.216.9 host.berth.internal; do nc $host 80; done";
    assert_eq!(
        home.guest(all).ok(),
        "proxied site.test:80\nproxied 93.184.216.7:80\n93.184.216.1\n93.184.216.9\n127.0.0.1\n"
    );
    for host in ["bad.test", "private.test", "10.7.7.1", "198.18.0.1"] {
        assert!(home.guest(&format!("nc {host} 80")).err.contains("refused"), "{host}");
    }
    home.lists("channels -a s", json!({ "name": "private.test", "reason": "denied" }));

    assert_eq!(home.json("inspect s")["proxy"], "http://127.0.0.1:3128");
    let shown = home.shell("berth inspect s; berth events s; berth logs --keeper s; cat /proc/$(berth inspect -f {{.KeeperPid}} s)/cmdline");
    assert!(!shown.ok().contains("p@ss"));
}

#[test]
fn a_host_that_cannot_resolve_leaves_names_to_the_proxy() {
    let home = with_proxies();
    let _silent = ["127.0.0.2:53", "127.0.0.3:53"].map(|address| UdpSocket::bind(address).unwrap());
    create(&home, "--proxy socks5h://ann:p%40ss@127.0.0.1 --allow *.good.test:80");
    assert_eq!(
        home.guest("nc a.good.test 80; nc b.good.test 80").ok(),
        "proxied a.good.test:80\nproxied b.good.test:80\n"
    );
    assert!(home.guest("nc a.good.test 81").err.contains("refused"));
    assert!(home.guest("nc evil.test 80").err.contains("bad address"));
    home.lists("channels -a s", json!({ "name": "b.good.test", "rule": "*.good.test:80", "reason": "finished" }));

    // A denied address could be behind any name.
    home.ok("update --deny 93.184.216.7 s");
    assert!(home.guest("nc a.good.test 80").err.contains("refused"));
    assert!(home.ok("events s").contains("--deny 93.184.216.7/32, since the host cannot resolve the name"));
}

#[test]
fn the_setting_names_a_proxy_and_its_refusal_is_recorded() {
    let home = with_proxies();
    let _names = resolvers();
    home.write(".config/berth/config.toml", "proxy = 'socks5://ann:p%40ss@127.0.0.1:1080'");
    let run = |options: &str| {
        home.berth(&format!("run --net public {options} builtin nc site.test 80"))
            .env("BERTH_RESOLVERS", RESOLVERS)
            .run()
    };
    assert_eq!(run("").ok(), "proxied 93.184.216.1:80\n");
    assert_eq!(run("--proxy none").ok(), "93.184.216.1\n");
    assert!(run("--name s --proxy ann:wrong@127.0.0.1:3128").err.contains("refused"));
    assert!(home.ok("events s").contains("the proxy http://127.0.0.1:3128: it wants another login"));
    run("--proxy https://127.0.0.1").refused(&["cannot use", "socks5h://"]);
}
