//! A `berth api`, and calls to it.

use std::io::{BufRead, BufReader, Read, Write};

use serde_json::Value;

use crate::harness::*;

pub const KEY: &str = "a-key-of-the-tests-0123456789";

pub struct Server<'a> {
    home: &'a Home,
    pub url: String,
    _process: Running,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Reply {
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", String::from_utf8_lossy(&self.body));
        if self.body.is_empty() { Value::Null } else { serde_json::from_slice(&self.body).unwrap() }
    }

    pub fn lines(&self) -> Vec<Value> {
        self.body.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
    }

    #[track_caller]
    pub fn refused(&self, status: u16, code: &str, words: &str) {
        let error = self.json(status);
        assert_eq!(error["code"], code, "{error}");
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
        assert!(["cause", "remedy"].iter().all(|part| !error[part].as_str().unwrap().is_empty()), "{error}");
    }
}

impl<'a> Server<'a> {
    pub fn start(home: &'a Home, options: &str) -> Self {
        let mut process =
            home.berth(&format!("api {options}")).env("BERTH_API_KEY", KEY).env("TOKEN", "a-value").start();
        let url = process.line();
        assert!(url.contains("://"), "{}", process.finish().err);
        Self { home, url, _process: process }
    }

    /// `line` is a method, a path under `/v1`, and then any options of curl's.
    pub fn send(&self, line: &str, body: &[u8]) -> Reply {
        let words = shlex::split(line).unwrap();
        let mut curl = self.home.tool("curl");
        match self.url.strip_prefix("unix://") {
            Some(socket) => curl.args(["--unix-socket", socket, &format!("http://berth/v1{}", words[1])]),
            None => curl.args(["--oauth2-bearer", KEY, &format!("{}/v1{}", self.url, words[1])]),
        };
        curl.args(["-sS", "-w", "%{http_code}", "-X", &words[0]]).args(&words[2..]);
        if !body.is_empty() {
            curl.args(["--data-binary", "@-"]);
        }
        let Ran { code, bytes: mut body, err } = curl.feed(body);
        assert_eq!(code, 0, "{err}");
        let status = String::from_utf8(body.split_off(body.len() - 3)).unwrap().parse().unwrap();
        Reply { status, body }
    }

    pub fn call(&self, line: &str) -> Reply {
        self.send(line, b"")
    }

    pub fn post(&self, line: &str, body: Value) -> Reply {
        self.send(line, body.to_string().as_bytes())
    }

    /// Sends the head of a request over TCP.
    pub fn open(&self, line: &str, headers: &str) -> BufReader<std::net::TcpStream> {
        let mut stream = std::net::TcpStream::connect(self.url.strip_prefix("http://").unwrap()).unwrap();
        let (method, path) = line.split_once(' ').unwrap();
        let head =
            format!("{method} /v1{path} HTTP/1.1\r\nHost: berth\r\nAuthorization: Bearer {KEY}\r\n{headers}\r\n");
        stream.write_all(head.as_bytes()).unwrap();
        BufReader::new(stream)
    }
}

/// Reads up to the first line that has `text`, and returns all that it has read.
pub fn read_through(stream: &mut BufReader<impl Read>, text: &str) -> String {
    let mut read = String::new();
    while !read.contains(text) {
        assert_ne!(stream.read_line(&mut read).unwrap(), 0, "{text:?} is not in: {read}");
    }
    read
}
