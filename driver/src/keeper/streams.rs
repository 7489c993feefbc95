//! Carries a channel's frames between its client and the guest, and decides when and why it is over.

use std::sync::Arc;
use std::time::Duration;

use berth_protocol::frame::Frame;
use berth_protocol::message::{Message, Request};
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use berth_runtime::link::{FrameReader, FrameWriter, Link, LinkError};
use berth_runtime::relay::{End, abort, relay, unless_hung_up};
use nix::sys::socket::{setsockopt, sockopt};

use super::Keeper;
use super::channels::Ticket;
use crate::{ChannelKind, Close, CloseReason, Port, Refusal, Side};

/// How long a guest may take to answer a new channel.
const OPEN_PATIENCE: Duration = Duration::from_secs(60);
const GOODBYE_PATIENCE: Duration = Duration::from_secs(1);

/// The guest's link with its first frame, or why there is none.
pub type Opened = Result<(Link, Frame), Close>;

pub async fn open(keeper: &Keeper, request: &Request) -> Opened {
    let refused = |why: &dyn std::fmt::Display| Close::new(CloseReason::Refused, Side::Host).because(why);
    let machine = &keeper.booted().await.map_err(|why| refused(&why))?.machine;
    let mut guest =
        machine.open(request).await.map_err(|why| refused(&format_args!("cannot reach the guest: {why}")))?;
    match guest.next().await {
        Ok(first) => Ok((guest, first)),
        Err(error) => Err(keeper.explain(error.blame(Side::Guest)).await),
    }
}

/// Awaits the guest's answer, unless the client leaves or it takes too long.
pub async fn in_time(client: &Fd, opening: impl Future<Output = Opened>) -> Result<Opened, Close> {
    match tokio::time::timeout(OPEN_PATIENCE, unless_hung_up(client, opening)).await {
        Ok(Some(opened)) => Ok(opened),
        Ok(None) => Err(Close::new(CloseReason::Disconnected, Side::Client)),
        Err(_) => Err(Close::new(CloseReason::Unanswered, Side::Guest)),
    }
}

/// Records why a channel never opened, and tells its client.
pub fn fail(ticket: &Ticket, client: &mut Link, close: Close) {
    match ticket.close(close) {
        Close { reason: CloseReason::Refused, by: Side::Host, detail } => {
            client.writer.part(Message::Refused(Refusal::Other(detail)))
        }
        close => client.writer.part(close),
    }
}

/// Passes frames both ways, beginning with the guest's `first`, until the channel closes. Returns the reason.
pub async fn carry(
    keeper: &Keeper,
    ticket: &Ticket,
    client: &mut Link,
    mut guest: Link,
    first: Frame,
    mut watch: impl FnMut(&Frame),
) -> Close {
    let (client_socket, mut last_word) = (client.reader.socket().clone(), false);
    let close = {
        let down = async {
            let mut frame = first;
            loop {
                let close = ticket.note(Side::Guest, &frame)?;
                watch(&frame);
                if let (Frame::Close(claimed), Some(close)) = (&mut frame, &close) {
                    claimed.by = close.by;
                }
                client.writer.queue(frame).map_err(|error| Close::violation(Side::Guest, error))?;
                // Frames that arrived together leave together.
                if close.is_some() || !guest.reader.has_frame() {
                    last_word = close.is_some();
                    if let Err(error) = client.writer.flush().await {
                        // A client that has gone may have said goodbye first, and the other direction reads that.
                        tokio::time::sleep(GOODBYE_PATIENCE).await;
                        return Err(LinkError::from(error).blame(Side::Client));
                    }
                }
                if let Some(close) = close {
                    return Ok(close);
                }
                frame = guest.reader.next().await.map_err(|error| error.blame(Side::Guest))?;
            }
        };
        tokio::select! {
            biased;
            close = up(ticket, &mut client.reader, &mut guest.writer, &client_socket) => close,
            close = down => close.unwrap_or_else(|close: Close| close),
        }
    };
    let close = ticket.close(keeper.explain(close).await);
    if close.by == Side::Client {
        guest.writer.part(close.clone());
    }
    if !last_word && close.reason != CloseReason::Finished {
        client.writer.part(close.clone());
    }
    // What was accepted is still due, to a client that only broke off its own direction too.
    let _ = client.writer.flush().await;
    close
}

async fn up(ticket: &Ticket, client: &mut FrameReader, guest: &mut FrameWriter, socket: &Fd) -> Close {
    let vanished = Close::new(CloseReason::Disconnected, Side::Client);
    loop {
        let frame = match client.next().await {
            Ok(frame) => frame,
            // It has only stopped talking, and may still be listening.
            Err(LinkError::Ended) => {
                socket.hung_up().await;
                return vanished;
            }
            Err(error) => return error.blame(Side::Client),
        };
        let close = match ticket.note(Side::Client, &frame) {
            Err(close) | Ok(Some(close)) if !matches!(frame, Frame::Message(Message::InputEnd)) => return close,
            Err(close) => return close,
            Ok(close) => close,
        };
        // If the guest takes no more, what it sent before tells why.
        if unless_hung_up(socket, guest.send(frame)).await.is_none() {
            return vanished;
        }
        if let Some(close) = close {
            return close;
        }
    }
}

/// A channel whose client speaks frames: SSH, a copy, or a library's TCP connection.
pub async fn framed(
    keeper: &Arc<Keeper>,
    client: &mut Link,
    kind: ChannelKind,
    target: Option<String>,
    request: impl FnOnce(u64) -> Request,
) -> Result<(), Refusal> {
    keeper.working().await?;
    let ticket = keeper.channels.open(keeper, kind, |info| info.target = target)?;
    match in_time(client.reader.socket(), open(keeper, &request(ticket.number))).await {
        Ok(Ok((guest, first))) => _ = carry(keeper, &ticket, client, guest, first, |_| {}).await,
        Ok(Err(close)) | Err(close) => fail(&ticket, client, close),
    }
    Ok(())
}

/// A channel whose host end is a TCP socket. Until the guest has ended its direction, closing that socket resets
/// it, so that a cut stream never looks whole, even if the keeper is killed. Returns why it closed.
pub async fn plain(keeper: &Keeper, ticket: Ticket, socket: Fd, request: Request) -> Close {
    abort(&socket);
    let observe = |from, frame: &Frame| {
        if ticket.note(from, frame).is_ok() && matches!(frame, Frame::Message(Message::OutputEnd(_))) {
            let _ = setsockopt(&socket, sockopt::Linger, &libc::linger { l_onoff: 0, l_linger: 0 });
        }
    };
    let serve = async {
        let (mut guest, first) = in_time(&socket, open(keeper, &request)).await??;
        if let Some(close) = ticket.note(Side::Guest, &first)? {
            return Err(close);
        }
        Ok(keeper.explain(relay(socket.clone(), &mut guest, End::Client, observe).await).await)
    };
    ticket.close(tokio::select! {
        biased;
        close = keeper.ended() => close,
        close = serve => close.unwrap_or_else(|close: Close| close),
    })
}

/// Returns the address that was bound, and the loop that serves it.
pub fn listen(
    keeper: &Arc<Keeper>,
    port: Port,
) -> Result<(Port, impl Future<Output = std::io::Error> + use<>), Refusal> {
    let bind = || {
        let listener = accept::listen_tcp(port.host)?;
        setsockopt(&listener, sockopt::TcpNoDelay, &true)?;
        Ok::<_, std::io::Error>((Port { host: listener.local_addr()?, ..port }, Fd::new(listener)?))
    };
    let (port, listener) = bind()
        .map_err(|error| Refusal::Other(format!("cannot listen on {}: {error}; choose another port", port.host)))?;
    let keeper = keeper.clone();
    let serve = move |socket: Fd| match keeper
        .channels
        .open(&keeper, ChannelKind::Forward, |info| info.target = Some(format!("port {}", port.guest)))
    {
        Ok(ticket) => {
            let keeper = keeper.clone();
            tokio::spawn(async move { plain(&keeper, ticket, socket, Request::Connect { port: port.guest }).await });
        }
        Err(_) => abort(&socket),
    };
    Ok((port, async move { accept::serve(&listener, serve).await }))
}

/// Listens for as long as the sandbox runs.
pub fn publish(keeper: &Arc<Keeper>, port: Port) -> Result<(), Refusal> {
    let (port, serve) = listen(keeper, port)?;
    keeper.status.send_modify(|status| status.ports.push(port));
    keeper.supervisor.watch(format!("port {}", port.guest), serve);
    Ok(())
}
