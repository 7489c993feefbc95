//! A guest's TLS greeting and HTTP, for the helper that has its secrets.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use berth_model::Secret;
use berth_secrets::{Exchange, Greeting, GreetingReader, Target, Version};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

/// In HTTP/2 it would be compressed, so there only a body is seen to be masked.
const VALUE: &str = "the-value-that-no-guest-may-see";
const PLACEHOLDER: &str = "berth-00000000000000000000000000";

pub fn valid_greeting() -> Vec<u8> {
    let builder = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let config = builder.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
    let mut bytes = Vec::new();
    let mut client = rustls::ClientConnection::new(config.into(), "a.test".try_into().unwrap()).unwrap();
    client.write_tls(&mut bytes).unwrap();
    bytes
}

pub fn valid_http1() -> Vec<u8> {
    let head = format!("POST / HTTP/1.1\r\nHost: a.test\r\nKey: {PLACEHOLDER}\r\n");
    format!("{head}Content-Length: 1\r\n\r\nx{head}Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n").into()
}

/// The preface, empty settings, and one `GET` whose `:authority` and `key` are literals.
pub fn valid_http2() -> Vec<u8> {
    let headers = [b"\x82\x87\x84\x01\x06a.test\0\x03key\x20", PLACEHOLDER.as_bytes()].concat();
    let frames = [0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, headers.len() as u8, 1, 5, 0, 0, 0, 1];
    [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frames, &headers].concat()
}

pub fn greeting(input: &[u8]) {
    let mut reader = GreetingReader::default();
    let size = usize::from(input.last().copied().unwrap_or(0)) + 1;
    input.chunks(size).find(|piece| reader.read(piece) != Greeting::Incomplete);
}

pub fn requests(version: Version, input: &[u8]) {
    uses(version, input);
}

/// How many requests have had the value. It fails if one was for another site, or if the guest has heard the value.
pub fn uses(version: Version, input: &[u8]) -> usize {
    let secret = Secret::parse("KEY@a.test").unwrap().with_value(VALUE, &"0".repeat(256)).unwrap();
    let secrets = tokio::sync::watch::Sender::new(Arc::from([secret]));
    let (exchange, _reports) = Exchange::new(Target { name: "a.test".into(), port: 443 }, secrets.subscribe());
    let ((mut guest, from_guest), (to_server, server)) = (tokio::io::duplex(1 << 20), tokio::io::duplex(1 << 20));
    let (uses, strays) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let mut heard = Vec::new();
    // The clock moves only when nothing else can.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        tokio::spawn(echo(version, server, uses.clone(), strays.clone()));
        guest.write_all(&input[..input.len().min(1 << 20)]).await.unwrap();
        let both = async {
            tokio::join!(berth_secrets::proxy(exchange, version, from_guest, to_server), guest.read_to_end(&mut heard))
        };
        drop(tokio::time::timeout(Duration::from_secs(1), both).await);
    });
    let has_value = |bytes: &[u8]| bytes.windows(VALUE.len()).any(|window| window == VALUE.as_bytes());
    assert!(!has_value(&heard) || has_value(input));
    assert_eq!(strays.load(Ordering::Relaxed), 0);
    uses.load(Ordering::Relaxed)
}

async fn echo(version: Version, stream: DuplexStream, uses: Arc<AtomicUsize>, strays: Arc<AtomicUsize>) {
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let told = format!("{:?}", request.headers().values().map(|value| value.to_str()).collect::<Vec<_>>());
        let hosts = request.headers().get_all("host").into_iter().map(|host| host.to_str().unwrap_or("?"));
        let is_stray = hosts
            .chain(request.uri().host())
            .any(|host| !host.trim_end_matches(":443").trim_end_matches('.').eq_ignore_ascii_case("a.test"));
        strays.fetch_add(is_stray.into(), Ordering::Relaxed);
        uses.fetch_add(told.contains(VALUE).into(), Ordering::Relaxed);
        std::future::ready(Response::builder().header("echo", &told).body(Full::new(Bytes::from(told))))
    });
    drop(match version {
        Version::Http1 => http1::Builder::new().serve_connection(TokioIo::new(stream), service).await,
        Version::Http2 => {
            http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
        }
    });
}
