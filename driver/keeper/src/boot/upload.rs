//! Copies a host file into a guest that is booting.

use std::fmt::Display;
use std::path::Path;

use berth_model::{Code, Error, ProcessEvent, Result, Side, Stream};
use berth_protocol::{CopyJob, Frame, MAX_DETAIL, Message, Progress, Request};
use berth_runtime::link::Link;
use bytes::Bytes;

use crate::machine::Machine;

pub async fn upload(machine: &impl Machine, source: &Path, destination: &str) -> Result {
    let failed = |why: &dyn Display| Error::new(Code::CopyFailed, format!("cannot copy {destination} in: {why}"));
    let mut archive = Vec::new();
    berth_runtime::copy::pack(source, &mut archive).map_err(|error| failed(&error))?;
    let mut archive = Some(Bytes::from(archive));
    let mut helper = machine.open(&Request::Copy(CopyJob::Unpack { destination: destination.into() })).await?;
    let mut progress = match helper.next().await {
        Ok(Frame::Message(Message::Attached(attached))) => Progress::new(&attached),
        Ok(Frame::Message(Message::Refused(refusal))) => return Err(failed(&refusal)),
        _ => return Err(failed(&"the guest did not answer")),
    };
    let mut complaint = Vec::new();
    loop {
        let frame = helper.next().await.map_err(|error| error.blame(Side::Guest));
        match frame.and_then(|frame| progress.receive(frame)).map_err(|close| failed(&close))? {
            Some(ProcessEvent::Exited(status)) if status.success() => return Ok(()),
            Some(ProcessEvent::Exited(_)) => return Err(failed(&String::from_utf8_lossy(&complaint).trim())),
            Some(ProcessEvent::Output(Stream::Stderr, text)) if complaint.len() < MAX_DETAIL => complaint.extend(text),
            _ => send_more(&mut helper, &mut progress, &mut archive).await,
        }
    }
}

/// Sends as much of `archive` as there is credit for, and leaves `None` once nothing more is to be sent.
async fn send_more(helper: &mut Link, progress: &mut Progress, archive: &mut Option<Bytes>) {
    while let Some(rest) = archive {
        let frame = match progress.spend(rest.len()) {
            Some(_) if rest.is_empty() => Frame::from(Message::InputEnd),
            Some(count @ 1..) => Frame::Input(rest.split_to(count)),
            _ => return,
        };
        let last = matches!(frame, Frame::Message(_));
        // If the helper takes no more, what it says next tells why.
        if helper.send(frame).await.is_err() || last {
            *archive = None;
        }
    }
}
