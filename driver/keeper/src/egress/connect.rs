//! Makes the host's end of an outbound connection, directly or through a proxy.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_model::{Login, Proxy, ProxyKind};
use berth_runtime::fd::Fd;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_socks::tcp::Socks5Stream;

const DIAL_TIMEOUT: Duration = Duration::from_secs(60);
/// A peer that has vanished is noticed after 30 + 5 × 10 seconds.
const KEEPALIVE_IDLE_SECONDS: u32 = 30;
const KEEPALIVE_PROBES: u32 = 5;
const KEEPALIVE_INTERVAL_SECONDS: u32 = 10;
/// The most that a proxy's answer to `CONNECT` may take.
const MAX_HEAD: usize = 16 << 10;
const MAX_HEADERS: usize = 128;

#[derive(Debug)]
pub enum Route {
    Direct(SocketAddr),
    /// With the `HOST:PORT` that it is asked for.
    Through(Proxy, String),
}

pub async fn connect(route: &Route) -> io::Result<Fd> {
    let dial = async {
        match route {
            Route::Direct(address) => TcpStream::connect(address).await,
            Route::Through(proxy, target) => {
                tunnel(proxy, target).await.map_err(|error| io::Error::other(format!("the proxy {proxy}: {error}")))
            }
        }
    };
    let stream = tokio::time::timeout(DIAL_TIMEOUT, dial).await??;
    // The guest's own probes get no further than its agent.
    setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_IDLE_SECONDS)?;
    setsockopt(&stream, sockopt::TcpKeepCount, &KEEPALIVE_PROBES)?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &KEEPALIVE_INTERVAL_SECONDS)?;
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    Fd::from_tcp(stream)
}

async fn tunnel(proxy: &Proxy, target: &str) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(&proxy.address).await?;
    if proxy.kind == ProxyKind::Http {
        return http_connect(&mut stream, proxy.login.as_ref(), target).await.map(|()| stream);
    }
    let socks = match &proxy.login {
        Some(login) => {
            Socks5Stream::connect_with_password_and_socket(stream, target, &login.user, &login.password).await
        }
        None => Socks5Stream::connect_with_socket(stream, target).await,
    };
    Ok(socks.map_err(io::Error::other)?.into_inner())
}

async fn http_connect(stream: &mut TcpStream, login: Option<&Login>, target: &str) -> io::Result<()> {
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
    if let Some(Login { user, password }) = login {
        request += &format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(format!("{user}:{password}")));
    }
    stream.write_all((request + "\r\n").as_bytes()).await?;

    // By the byte, since a server that speaks first may follow in the same packet.
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        if head.len() == MAX_HEAD {
            return Err(io::Error::other("its answer has no end"));
        }
        head.push(stream.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(&head).map_err(|error| io::Error::other(format!("its answer is not HTTP ({error})")))?;
    match response.code {
        Some(200..300) => Ok(()),
        Some(403) => Err(io::Error::other("it answered 403; its rules may bar this host, or CONNECT to this port")),
        Some(401 | 407) => Err(io::Error::other("it wants another login; give that as http://USER:PASSWORD@HOST:PORT")),
        code => Err(io::Error::other(format!("it answered {}", code.unwrap_or_default()))),
    }
}
