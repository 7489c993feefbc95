//! Acts for the rules of processes: serves a client's channel to one, and records the main one's output.

use std::pin::pin;
use std::time::SystemTime;

use berth_model::ledger::Record;
use berth_model::{ChannelKind, Close, CloseReason, Position, ProcessId, Refusal, Side, View};
use berth_protocol::{Frame, Message, PerStream, Request};
use berth_runtime::link::{Link, LinkError};
use berth_store::SandboxFolder;
use berth_store::output::{Recorder, Replay};
use tracing::warn;

use crate::guest::{Guest, OpenError, Opened, in_time};
use crate::machine::Machine;
use crate::relay;
use crate::rules::{ExecRequest, Generation, Need, NewChannel, Plan, Response};
use crate::shared::{OpenChannel, Shared};

pub async fn serve<M: Machine>(
    guest: &Guest<M>,
    folder: &SandboxFolder,
    client: &mut Link,
    request: ExecRequest,
) -> Result<(), Refusal> {
    let shared = &guest.shared;
    shared.admit(if request.start.is_some() { Need::Working } else { Need::Booted }).await?;
    let view = request.view;
    let channel =
        shared.open_channel(NewChannel { process: Some(request.id.clone()), ..NewChannel::of(ChannelKind::Exec) })?;
    match shared.update(|rules| rules.open_exec(channel.id, request, SystemTime::now()))? {
        Plan::Record(record) => ask_guest(guest, &channel, client, record_start(shared, &channel, &record)?).await,
        Plan::Ask(request) => ask_guest(guest, &channel, client, request).await,
        Plan::Replay(record) => replay(folder, &channel, client, &record, view).await,
    }
}

fn record_start(shared: &Shared, channel: &OpenChannel, record: &Record) -> Result<Request, Refusal> {
    shared.update(|rules| {
        let stored = shared.journal(|journal| journal.store_process(record, rules.ledger()));
        if let Err(error) = &stored {
            warn!(%error, id = %record.id, "cannot record a start");
        }
        rules.start_recorded(channel.id, stored.map_err(Refusal::from))
    })
}

async fn ask_guest<M: Machine>(
    guest: &Guest<M>,
    channel: &OpenChannel,
    client: &mut Link,
    request: Request,
) -> Result<(), Refusal> {
    let answered = |opened: &Result<Opened, OpenError>| {
        let response = match opened {
            Ok(opened) => Response::Frame(&opened.first),
            Err(OpenError::NotSent(refusal)) => Response::NotSent(refusal),
            Err(OpenError::Lost(_)) => Response::Unknown,
        };
        guest.shared.update(|rules| rules.exec_answered(channel.id, response));
    };
    let mut opening = pin!(guest.open(&request));
    match in_time(client.reader.socket(), &mut opening).await {
        Ok(opened) => {
            answered(&opened);
            relay::carry(guest, channel, client, opened).await
        }
        Err(close) => {
            client.writer.send_now(channel.close(close));
            // The ledger needs the guest's answer even if the client is no longer there to hear it.
            answered(&opening.await);
            Ok(())
        }
    }
}

async fn replay(
    folder: &SandboxFolder,
    channel: &OpenChannel,
    client: &mut Link,
    record: &Record,
    view: View,
) -> Result<(), Refusal> {
    let replay = Replay::new(folder, record, view).map_err(Refusal::from);
    let mut replay = replay.inspect_err(|refusal| channel.refuse(refusal))?;
    let send_all = async {
        while let Some(frame) = replay.next_frame()? {
            client.send(frame).await?;
        }
        Ok::<_, LinkError>(())
    };
    channel.close(match send_all.await {
        Ok(()) => Close::new(CloseReason::Finished, Side::Host),
        Err(error) => error.blame(Side::Client),
    });
    Ok(())
}

/// Keeps the main process's output on the host, once the rules want that.
pub async fn record_main<M: Machine>(guest: Guest<M>, folder: SandboxFolder) {
    guest.shared.until(|rules| rules.wants_recording().then_some(())).await;
    let request =
        Request::Attach { id: ProcessId::main(), view: View::Follow { from: Position::Oldest, input: false } };
    match guest.open(&request).await {
        Ok(Opened { link, first: Frame::Message(Message::Attached(attached)) }) => {
            let recorders = PerStream::from_fn(|stream| Recorder::new(folder.clone(), stream, attached.from[stream]));
            if let Err(error) = record(link, recorders).await {
                warn!(%error, "the recording of the main process ended before the process did");
            }
        }
        Ok(_) => warn!("the guest does not let the main process be recorded"),
        Err(error) => warn!(?error, "cannot record the main process"),
    }
    guest.shared.update(Generation::main_recorded);
}

async fn record(mut guest: Link, mut recorders: PerStream<Recorder>) -> Result<(), LinkError> {
    loop {
        match guest.next().await? {
            Frame::Output(stream, data) => {
                if let Err(error) = recorders[stream].append(&data) {
                    warn!(%error, %stream, "lost some of the main process's output");
                }
            }
            Frame::Message(Message::Exited(_)) => return Ok(()),
            _ => {}
        }
    }
}
