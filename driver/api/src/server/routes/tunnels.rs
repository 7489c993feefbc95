//! TCP connections into a guest.

use std::num::NonZeroU16;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use berth_client::{Error, Tunnel};
use berth_runtime::relay::{abort, close_cleanly, settle};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tracing::debug;

use crate::server::connection::Socket;
use crate::server::error::Answer;
use crate::server::extract::{Segment, Target};

/// With `Connection: Upgrade` and `Upgrade: tcp`, makes this connection one to a port in the guest
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/tunnels/{port}", responses((status = 101, description = "The guest has accepted it")))]
pub async fn open_tunnel(
    mut target: Target,
    Segment(port): Segment<NonZeroU16>,
    mut request: Request,
) -> Answer<Response> {
    let asks_for_tcp =
        request.headers().get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"tcp"));
    let upgrade = request.extensions_mut().remove::<OnUpgrade>().filter(|_| asks_for_tcp);
    let upgrade =
        upgrade.ok_or_else(|| Error::invalid("this is no upgrade; send `Connection: Upgrade` and `Upgrade: tcp`"))?;
    let tunnel = target.awake(|sandbox| async move { sandbox.tunnel(port.get()).await }).await?;
    tokio::spawn(async move {
        if let Err(error) = relay(upgrade, tunnel).await {
            debug!(%error, "a tunnel has broken");
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "Upgrade"), (UPGRADE, "tcp")]).into_response())
}

async fn relay(upgrade: OnUpgrade, tunnel: Tunnel) -> anyhow::Result<()> {
    let Ok(parts) = upgrade.await?.downcast::<TokioIo<Box<dyn Socket>>>() else {
        anyhow::bail!("its socket is unknown")
    };
    let mut socket = parts.io.into_inner();
    // So a stream that is cut never looks whole, even if this server is killed.
    if let Some(tcp) = socket.tcp() {
        abort(tcp);
    }
    let (source, sink) = tokio::io::split(&mut socket);
    let joined = tunnel.join(tokio::io::join((&parts.read_buf[..]).chain(source), sink)).await;
    match socket.tcp() {
        Some(tcp) if joined.is_ok() => close_cleanly(tcp),
        Some(tcp) => settle(tcp).await,
        None => {}
    }
    joined.map_err(|close| anyhow::anyhow!("{close}"))
}
