//! An HTTPS server for HTTP/1.1 and HTTP/2 that tells the test what it has heard.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Channel, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::sync::Notify;

use crate::harness::*;

pub struct Server {
    heard: mpsc::Receiver<String>,
    /// Lets `/stream` go on.
    pub release: Arc<Notify>,
}

impl Server {
    /// On port 443 of every address. Its certificate, for `api.test` and `other.test`, is `server.pem`.
    pub fn start(home: &Home) -> Self {
        let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout server.key \
            -addext subjectAltName=DNS:api.test,DNS:other.test,DNS:host.berth.internal -out server.pem";
        home.shell(make).ok();
        let certificate = CertificateDer::from_pem_file(home.path("server.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(home.path("server.key")).unwrap();
        let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = builder.with_single_cert(vec![certificate], key).unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let listener = std::net::TcpListener::bind("0.0.0.0:443").unwrap();
        let (tell, heard) = mpsc::channel();
        let release = Arc::<Notify>::default();
        let site = Site { tell, release: release.clone() };
        std::thread::spawn(move || block_on(site.serve(listener, Arc::new(config).into())));
        Self { heard, release }
    }

    /// The `Authorization` of each request since it was last asked, with its body if it has one.
    pub fn heard(&self) -> Vec<String> {
        self.heard.try_iter().collect()
    }
}

#[derive(Clone)]
struct Site {
    tell: mpsc::Sender<String>,
    release: Arc<Notify>,
}

impl Site {
    async fn serve(self, listener: std::net::TcpListener, tls: tokio_rustls::TlsAcceptor) {
        listener.set_nonblocking(true).unwrap();
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            let (site, handshake) = (self.clone(), tls.accept(stream));
            tokio::spawn(async move {
                let Ok(stream) = handshake.await else { return };
                let service = service_fn(|request| site.clone().answer(request));
                let _ = if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
                    http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
                } else {
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades().await
                };
            });
        }
    }

    async fn answer(self, mut request: Request<Incoming>) -> hyper::Result<Response<BoxBody<Bytes, Infallible>>> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let login = head.headers.get("authorization").map_or("", |login| login.to_str().unwrap()).to_owned();
        if head.uri.path() == "/early" {
            return Ok(Response::builder().status(413).body(Full::from("too large").boxed()).unwrap());
        }
        let body = body.collect().await?.to_bytes();
        let _ = self.tell.send(format!("{login}{}", String::from_utf8_lossy(&body[..body.len().min(999)])));
        let response = Response::builder().header("echo", &login);
        let whole = |text: String| Full::from(text).boxed();
        let response = match head.uri.path() {
            "/stream" => {
                let (mut sender, body) = Channel::new(1);
                tokio::spawn(async move {
                    let (start, end) = login.split_at(login.len() - 5);
                    sender.send_data(format!("first\n{start}").into()).await.unwrap();
                    self.release.notified().await;
                    sender.send_data(format!("{end}\n").into()).await.unwrap();
                });
                response.body(body.boxed())
            }
            "/socket" => {
                tokio::spawn(async {
                    let (mut input, mut output) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                    tokio::io::copy(&mut input, &mut output).await
                });
                response
                    .status(101)
                    .header("connection", "upgrade")
                    .header("upgrade", "websocket")
                    .body(whole("".into()))
            }
            "/back" => response.body(Full::new(body).boxed()),
            "/repo/info/refs" if login.is_empty() => {
                response.status(401).header("www-authenticate", "Basic realm=git").body(whole("".into()))
            }
            "/repo/info/refs" => response.body(whole(format!("{}\trefs/heads/main\n", "1".repeat(40)))),
            "/repo/HEAD" => response.body(whole("ref: refs/heads/main\n".into())),
            _ => response.body(whole(format!("{login}\n"))),
        };
        Ok(response.unwrap())
    }
}
