//! Carries a channel's frames between its client and the guest.

use std::time::Duration;

use berth_model::{Close, CloseReason, Refusal, Side};
use berth_protocol::{Frame, Message, Request};
use berth_runtime::fd::Fd;
use berth_runtime::link::{FrameReader, FrameWriter, Link, LinkError};
use berth_runtime::relay::{Data, End, abort, close_cleanly, relay, unless_hung_up};
use berth_runtime::splice::Passing;
use berth_runtime::udp::Endpoint;
use berth_store::output::StoredFrames;
use tracing::debug;

use crate::guest::{Guest, OpenError, Opened, answered, in_time};
use crate::machine::Machine;
use crate::rules::{ChannelId, Need, NewChannel};
use crate::shared::OpenChannel;

/// How long a client that no longer reads has to show that it said why it left.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves a channel whose client speaks frames: SSH, a copy, or a library's TCP connection.
pub async fn serve_frames<M: Machine>(
    guest: &Guest<M>,
    client: &mut Link,
    new: NewChannel,
    request: impl FnOnce(ChannelId) -> Request,
) -> Result<(), Refusal> {
    guest.shared.admit(Need::Working).await?;
    let channel = guest.shared.open_channel(new)?;
    let opened = in_time(&guest.shared, client.reader.socket(), guest.open(&request(channel.id))).await;
    carry(guest, &channel, client, opened.unwrap_or_else(|close| Err(OpenError::Lost(close))), Some).await
}

/// Passes frames both ways until the channel closes, or tells the client why it never opened.
///
/// `hand_over` then gets the link to the guest, and gives it back if it has no use for it.
pub async fn carry<M: Machine>(
    guest: &Guest<M>,
    channel: &OpenChannel,
    client: &mut Link,
    opened: Result<Opened, OpenError>,
    hand_over: impl FnOnce(Link) -> Option<Link>,
) -> Result<(), Refusal> {
    let Opened { mut link, first, backfill } = match opened {
        Ok(opened) => opened,
        Err(OpenError::NotSent(refusal)) => {
            channel.refuse(&refusal);
            return Err(refusal);
        }
        Err(OpenError::Lost(close)) => {
            client.writer.send_now(channel.close(close));
            return Ok(());
        }
    };
    let mut to_client = ToClient { channel, client: &mut client.writer, close_sent: false };
    let close = tokio::select! {
        biased;
        close = to_guest(channel, &mut client.reader, &mut link.writer) => close,
        close = to_client.run(first, backfill, &mut link.reader) => close,
    };
    let close_sent = to_client.close_sent;
    let close = channel.close(guest.explain(close).await);
    if let Some(mut link) = hand_over(link)
        && close.by == Side::Client
    {
        link.writer.send_now(close.clone());
    }
    if !close_sent && close.reason != CloseReason::Finished {
        client.writer.send_now(close);
    }
    // What was accepted is still due, to a client that only broke off its own direction too.
    if let Err(error) = client.writer.flush().await {
        debug!(%error, "a client left before the end of its channel");
    }
    Ok(())
}

struct ToClient<'a> {
    channel: &'a OpenChannel,
    client: &'a mut FrameWriter,
    /// The frame that ends the channel is queued for the client, which so needs no other.
    close_sent: bool,
}

impl ToClient<'_> {
    async fn run(&mut self, first: Frame, mut backfill: StoredFrames, guest: &mut FrameReader) -> Close {
        let mut frame = Passing::from(first);
        loop {
            let close = match self.queue(frame) {
                Ok(close) => close,
                Err(violation) => return violation,
            };
            self.close_sent = close.is_some();
            // Frames that arrived together leave together.
            if (close.is_some() || !backfill.is_empty() || !guest.has_frame())
                && let Err(error) = self.client.flush().await
            {
                // A client that has gone may have said why first, and the other direction reads that.
                tokio::time::sleep(CLOSE_TIMEOUT).await;
                return LinkError::from(error).blame(Side::Client);
            }
            if let Some(close) = close {
                return close;
            }
            frame = match backfill.next_frame() {
                Ok(Some(stored)) => stored.into(),
                Ok(None) => match guest.next_passing().await {
                    Ok(frame) => frame,
                    Err(error) => return error.blame(Side::Guest),
                },
                Err(error) => return Close::new(CloseReason::Disconnected, Side::Host).because(error),
            };
        }
    }

    /// Returns the reason if the frame ends the channel.
    fn queue(&mut self, mut passing: Passing) -> Result<Option<Close>, Close> {
        let close = self.channel.note_passing(Side::Guest, &passing)?;
        // The guest does not get to blame the host.
        if let (Frame::Close(claimed), Some(close)) = (&mut passing.frame, &close) {
            claimed.by = close.by;
        }
        self.client.queue_passing(passing).map_err(|error| Close::violation(Side::Guest, error))?;
        Ok(close)
    }
}

async fn to_guest(channel: &OpenChannel, client: &mut FrameReader, guest: &mut FrameWriter) -> Close {
    let vanished = Close::new(CloseReason::Disconnected, Side::Client);
    loop {
        let passing = match client.next_passing().await {
            Ok(passing) => passing,
            // It has only stopped talking, and may still be listening.
            Err(LinkError::Ended) => {
                client.socket().hung_up().await;
                return vanished;
            }
            Err(error) => return error.blame(Side::Client),
        };
        let close = match channel.note_passing(Side::Client, &passing) {
            Ok(Some(close)) if matches!(passing.frame, Frame::Close(_)) => return close,
            Ok(close) => close,
            Err(violation) => return violation,
        };
        match unless_hung_up(client.socket(), guest.pass(passing)).await {
            None => return vanished,
            // What the guest sent before tells why, and the other direction reads that.
            Some(Err(error)) => debug!(%error, "the guest takes no more"),
            Some(Ok(())) => {}
        }
        if let Some(close) = close {
            return close;
        }
    }
}

/// Serves a channel whose host end is a TCP socket, and returns why it closed.
///
/// Until the guest has ended its direction, closing that socket resets it. So a cut stream never looks whole, even if
/// the keeper is killed.
pub async fn serve_tcp<M: Machine>(guest: &Guest<M>, channel: &OpenChannel, socket: Fd, request: Request) -> Close {
    conclude(guest, channel, async {
        let mut link = open_tcp(guest, channel, &socket, &request).await?;
        Ok(relay_socket(guest, channel, &mut link, socket, None).await)
    })
    .await
}

/// Serves a channel whose host end is a flow of datagrams, and returns why it closed.
pub async fn serve_udp<M: Machine>(guest: &Guest<M>, channel: &OpenChannel, flow: Endpoint, request: Request) -> Close {
    conclude(guest, channel, async {
        let mut link = tokio::select! {
            opened = answered(&guest.shared, guest.open(&request)) => accepted(channel, opened?)?,
            close = flow.displaced(Side::Client) => return Err(close),
        };
        // A frame that is refused here ends the relay too.
        let count = |from, frame: &Frame| drop(channel.note(from, frame));
        Ok(guest.explain(flow.relay(&mut link, End::Client, count).await).await)
    })
    .await
}

/// Closes the channel with the reason that `relay` ends or fails with, unless the generation ends first.
pub async fn conclude<M: Machine>(
    guest: &Guest<M>,
    channel: &OpenChannel,
    relay: impl Future<Output = Result<Close, Close>>,
) -> Close {
    let close = tokio::select! {
        biased;
        close = guest.shared.finished() => close,
        relayed = relay => relayed.unwrap_or_else(|close| close),
    };
    channel.close(close)
}

/// Returns the link once the guest has accepted the channel.
pub async fn open_tcp<M: Machine>(
    guest: &Guest<M>,
    channel: &OpenChannel,
    socket: &Fd,
    request: &Request,
) -> Result<Link, Close> {
    abort(socket);
    accepted(channel, in_time(&guest.shared, socket, guest.open(request)).await?)
}

fn accepted(channel: &OpenChannel, opened: Result<Opened, OpenError>) -> Result<Link, Close> {
    let Opened { link, first, .. } = opened.map_err(|error| match error {
        OpenError::NotSent(refusal) => Close::new(CloseReason::Refused, Side::Host).because(refusal),
        OpenError::Lost(close) => close,
    })?;
    channel.note(Side::Guest, &first)?.map_or(Ok(link), Err)
}

/// It sees all that the guest sends.
pub type Watch<'a> = &'a (dyn Fn(&[u8]) + Sync);
pub async fn relay_socket<M: Machine>(
    guest: &Guest<M>,
    channel: &OpenChannel,
    link: &mut Link,
    socket: Fd,
    watch: Option<Watch<'_>>,
) -> Close {
    let observe = |from, passing: &Passing| {
        if let (Frame::Output(_, data), Some(watch)) = (&passing.frame, watch) {
            watch(data);
        }
        if channel.note_passing(from, passing).is_ok() && matches!(passing.frame, Frame::Message(Message::OutputEnd(_)))
        {
            close_cleanly(&socket);
        }
    };
    let data = if watch.is_some() { Data::Copied } else { Data::Spliced };
    guest.explain(relay(socket.clone(), link, End::Client, data, observe).await).await
}
