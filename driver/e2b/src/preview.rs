//! Passes a request on to a port in a guest.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version};
use axum::response::Response;
use berth_client::Code;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tracing::debug;

use crate::domain::GuestAddress;
use crate::error::{Answer, Kind};
use crate::front::Front;
use crate::hosted::{Hosted, TRAFFIC_TOKEN};

pub const SANDBOX_ID: &str = "e2b-sandbox-id";
pub const SANDBOX_PORT: &str = "e2b-sandbox-port";
/// Those that concern one connection, and those that were for this server.
const NOT_PASSED_ON: [&str; 7] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", SANDBOX_ID, SANDBOX_PORT, TRAFFIC_TOKEN];

pub async fn serve(front: &Arc<Front>, address: &GuestAddress, mut request: Request) -> Answer<Response> {
    let hosted = Hosted::find(front.client(), &address.id)?;
    if !hosted.facts.settings.public_traffic && !hosted.has_traffic_token(front, request.headers()) {
        let why = format!("this sandbox's ports are not public; send its traffic token in {TRAFFIC_TOKEN}");
        return Err(Kind::Forbidden.because(why));
    }
    let hosted = hosted.running(front).await?;
    if let Some(mask) = &hosted.facts.settings.mask_request_host {
        let masked = masked_host(mask, address.port)?;
        if let Some(host) = request.headers_mut().insert(HOST, masked) {
            request.headers_mut().insert("x-forwarded-host", host);
        }
    }
    match hosted.sandbox.connect(address.port).await {
        Err(error) if error.code() == Code::ConnectionRefused => Err(Kind::Unreachable
            .because(format!("the sandbox is running, but port {} is not open; start a server on it", address.port))),
        stream => forward(stream?, request).await,
    }
}

pub fn masked_host(mask: &str, port: u16) -> Answer<HeaderValue> {
    let host = mask.replace("${PORT}", &port.to_string());
    let value = host.parse::<axum::http::uri::Authority>().ok().and_then(|_| HeaderValue::from_str(&host).ok());
    value.ok_or_else(|| {
        Kind::Invalid.because(format!("maskRequestHost {mask:?} is no host; write one such as localhost:${{PORT}}"))
    })
}

fn for_next_connection(headers: &mut HeaderMap) {
    for name in NOT_PASSED_ON {
        headers.remove(name);
    }
    if headers.contains_key(UPGRADE) {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}

/// Both bodies stream. If the caller leaves, the guest sees its connection end.
pub async fn forward(guest: UnixStream, mut request: Request) -> Answer<Response> {
    let broken =
        |error| Kind::Unreachable.because(format!("the server in the sandbox gave no answer in HTTP: {error}"));
    // Simple servers look for `Host`, as E2B's proxy spells it.
    let handshake = http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(guest));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    tokio::spawn(async move {
        if let Err(error) = connection.with_upgrades().await {
            debug!(%error, "a connection to a guest has broken");
        }
    });
    let near = hyper::upgrade::on(&mut request);
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    for_next_connection(request.headers_mut());

    let mut response = sender.send_request(request).await.map_err(broken)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let far = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Err(error) = relay(near, far).await {
                debug!(%error, "an upgraded connection has broken");
            }
        });
    }
    // In version 1.0, a body that is cut short would look whole.
    *response.version_mut() = Version::HTTP_11;
    for_next_connection(response.headers_mut());
    Ok(response.map(Body::new))
}

async fn relay(near: OnUpgrade, far: OnUpgrade) -> anyhow::Result<()> {
    let (near, far) = tokio::try_join!(near, far)?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(near), &mut TokioIo::new(far)).await?;
    Ok(())
}
