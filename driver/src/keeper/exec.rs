//! Channels to processes, and the main process's hold on its sandbox.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use berth_protocol::control::{Order, ProcessReport};
use berth_protocol::frame::Frame;
use berth_protocol::ledger::{Fate, Route};
use berth_protocol::message::{Message, PerStream, Request};
use berth_runtime::link::Link;

use super::streams::{self, Opened};
use super::{Ending, Keeper};
use crate::sandbox::history::{self, Recorder};
use crate::{ChannelKind, CloseReason, OnDisconnect, Position, ProcessId, ProcessSpec, Refusal, Side, View};

/// What the other processes get after the main one has exited.
const AFTER_MAIN_GRACE: Duration = Duration::ZERO;

pub struct Start {
    pub spec: ProcessSpec,
    pub durable: bool,
    pub on_disconnect: OnDisconnect,
}

/// Attaches a client to the process `id`, after starting it if asked to and if it has never run.
pub async fn serve(
    keeper: &Arc<Keeper>,
    client: &mut Link,
    id: ProcessId,
    start: Option<Start>,
    view: View,
) -> Result<(), Refusal> {
    let booted = if start.is_some() { keeper.working().await? } else { keeper.booted().await? };
    let ticket = keeper.channels.open(keeper, ChannelKind::Exec, |info| info.process = Some(id.clone()))?;
    let admit = |start: &Start| keeper.processes.admit(&id, &start.spec, keeper.boot.generation, start.durable);
    let route =
        start.as_ref().map_or_else(|| keeper.processes.route(&id), admit).map_err(|refusal| ticket.refuse(refusal))?;
    let record = keeper.processes.get(&id);
    let request = match (&start, record) {
        (_, Some(record)) if route == Route::History => {
            let replayed = history::replay(&keeper.folder, &record, view, client).await;
            ticket.close(replayed.map_or_else(
                |error| error.blame(Side::Client),
                |()| crate::Close::new(CloseReason::Finished, Side::Host),
            ));
            return Ok(());
        }
        // An earlier start of this id may never have reached the guest.
        (Some(start), Some(record)) if record.pid.is_none() => {
            Request::Start { id: id.clone(), spec: start.spec.clone(), view }
        }
        _ => Request::Attach { id: id.clone(), view },
    };

    // The ledger needs the guest's answer even if the client is no longer there to hear it.
    let mut opening = pin!(streams::open(keeper, &request));
    let (opened, abandoned) = match streams::in_time(client.reader.socket(), &mut opening).await {
        Ok(opened) => (opened, false),
        Err(close) => {
            streams::fail(&ticket, client, close);
            (opening.await, true)
        }
    };
    let pid = match refusal(&opened) {
        Some(refusal) if route == Route::New => {
            if keeper.processes.get(&id).is_some_and(|record| record.pid.is_none() && record.fate == Fate::Running) {
                keeper.processes.withdraw(&id);
            }
            id.is_main().then(|| keeper.end(ending(keeper, format!("its main process did not start: {refusal}"))));
            None
        }
        _ => {
            if let Ok((_, Frame::Message(Message::Attached(attached)))) = &opened {
                Some(attached.pid)
            } else {
                None
            }
        }
    };
    let report = |written, exit| {
        pid.map(|pid| keeper.processes.update(keeper, &ProcessReport { id: id.clone(), pid, written, exit }))
    };
    if let (Some(_), Some(start)) = (pid, &start) {
        // A start beside this one may have failed, and withdrawn the record.
        let _ = admit(start);
        report(keeper.processes.get(&id).map(|record| record.written).unwrap_or_default(), None);
        (id.is_main() && route == Route::New).then(|| watch_main(keeper));
    }

    let lost = match opened {
        _ if abandoned => true,
        Err(close) => {
            streams::fail(&ticket, client, close);
            true
        }
        Ok((guest, first)) => {
            let note_exit = |frame: &Frame| {
                if let Frame::Message(Message::Exited(exit)) = frame {
                    report(exit.offsets, Some(*exit));
                }
            };
            let close = streams::carry(keeper, &ticket, client, guest, first, note_exit).await;
            matches!(close.reason, CloseReason::Disconnected | CloseReason::ProtocolError | CloseReason::Reset)
        }
    };
    if lost && view != View::Nothing && start.is_some_and(|start| start.on_disconnect == OnDisconnect::Kill) {
        if id.is_main() && keeper.spec.options.auto_remove {
            keeper.end(Ending::kill("its client is gone"));
        }
        booted.guest.order(Order::Kill(id)).await;
    }
    Ok(())
}

/// Why nothing was started, if that is certain.
fn refusal(opened: &Opened) -> Option<String> {
    match opened {
        Ok((_, Frame::Message(Message::Refused(refusal)))) => Some(refusal.to_string()),
        Err(close) if close.reason == CloseReason::Refused => Some(close.detail.clone()),
        _ => None,
    }
}

/// A disk that is about to be removed needs no flush. A shared folder or a TCP connection may still be owed bytes.
fn ending(keeper: &Keeper, why: String) -> Ending {
    let options = &keeper.spec.options;
    if options.auto_remove && options.volumes.is_empty() && keeper.channels.list().is_empty() {
        Ending::kill(why)
    } else {
        Ending::Stop { grace: AFTER_MAIN_GRACE, why }
    }
}

/// Keeps the main process's output on the host, and ends the sandbox once it has exited and its clients have all of it.
pub fn watch_main(keeper: &Arc<Keeper>) {
    let keeper = keeper.clone();
    tokio::spawn(async move {
        if !keeper.spec.options.auto_remove {
            let _recording = keeper.processes.recording.lock().await;
            record_main(&keeper).await;
        }
        let status = keeper.processes.main_exit().await;
        keeper.channels.until_drained(|channel| channel.process.as_ref().is_some_and(ProcessId::is_main)).await;
        keeper.end(ending(&keeper, format!("its main process exited with status {}", status.code())));
    });
}

async fn record_main(keeper: &Keeper) -> Option<()> {
    let request =
        Request::Attach { id: ProcessId::main(), view: View::Follow { from: Position::Oldest, input: false } };
    let (mut guest, Frame::Message(Message::Attached(attached))) = streams::open(keeper, &request).await.ok()? else {
        return None;
    };
    let mut recorders = PerStream::from_fn(|stream| Recorder::new(stream, attached.from[stream]));
    loop {
        match guest.next().await.ok()? {
            Frame::Output(stream, data) => recorders[stream].append(&keeper.folder, &data),
            Frame::Message(Message::Exited(_)) => return Some(()),
            _ => {}
        }
    }
}
