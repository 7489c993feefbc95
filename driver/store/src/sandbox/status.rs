//! Reads and writes the state that a sandbox is in.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use berth_model::{Code, Event, Happening, Result, State, Status, at};
use tracing::warn;

use super::folder::SandboxFolder;
use crate::atomic::AtomicWrite;
use crate::format;
use crate::records::event;
use crate::records::status::StatusRecord;
use crate::rotating::RotatingFile;

const STATUS: &str = "state.json";

impl SandboxFolder {
    pub fn write_status(&self, status: &Status) -> Result {
        let path = self.path().join(STATUS);
        let line = format::encode(&StatusRecord::from(status.clone()), Vec::new()).map_err(at(&path))?;
        match AtomicWrite::to(&path).synced(false).write(&line).map_err(at(&path)) {
            Err(full) if full.code() == Code::NoSpace => overwrite(&path, line).map_err(|_| full),
            written => written,
        }
    }

    /// Writes `status` again if its file has been damaged.
    pub fn mend_status(&self, status: &Status) -> Result {
        match format::read::<StatusRecord>(&self.path().join(STATUS)) {
            Ok(Some(_)) => Ok(()),
            Ok(None) | Err(_) => self.write_status(status),
        }
    }

    /// What the last keeper wrote.
    pub fn written_status(&self) -> Result<Status> {
        match format::read::<StatusRecord>(&self.path().join(STATUS)) {
            Ok(Some(record)) => Ok(record.into()),
            Ok(None) => Ok(self.status_from_events()?.unwrap_or_default()),
            // It is not synced, so a power cut can leave it empty.
            Err(error) if error.code() == Code::Damaged => {
                warn!("{error}; the state is taken from the event log");
                Ok(self.status_from_events()?.unwrap_or(Status { state: State::Starting, ..Status::default() }))
            }
            Err(error) => Err(error),
        }
    }

    fn status_from_events(&self) -> Result<Option<Status>> {
        let mut last = None;
        for event in self.events()? {
            match event.what {
                Happening::Sandbox { generation, state, reason } => {
                    last = Some(Status { generation, state, reason, ..Status::default() });
                }
                // The log has been rotated since the last change of state.
                Happening::ChannelOpened(channel) if last.is_none() => {
                    last = Some(Status { generation: channel.generation, state: State::Running, ..Status::default() });
                }
                _ => {}
            }
        }
        Ok(last)
    }

    /// What the last keeper wrote, corrected if that has died or the sandbox is suspended.
    pub fn status(&self) -> Result<Status> {
        let status = self.true_status()?;
        if !status.state.has_ended() || !self.is_suspended() {
            return Ok(status);
        }
        // Its keeper may have died just afterwards, or the next may have failed to wake it.
        let reason = status.reason.clone().filter(|reason| reason.starts_with(Status::SUSPENDED));
        Ok(Status { suspended: true, ..status.ended(State::Stopped, reason.unwrap_or(Status::SUSPENDED.into())) })
    }

    fn true_status(&self) -> Result<Status> {
        loop {
            let status = self.written_status()?;
            if self.keeper_pid()?.is_some() || status.state.has_ended() {
                return Ok(status);
            }
            // Unless it wrote its last status in between.
            if self.written_status()? == status {
                return Ok(status.ended(State::Crashed, Status::KEEPER_DIED.into()));
            }
        }
    }

    pub fn events(&self) -> Result<Vec<Event>> {
        event::decode_lines(&RotatingFile::read(&self.event_log())?, &self.event_log())
    }
}

/// Uses the block that the file has, for a disk that has no other. JSON may end in spaces, so one write does it.
fn overwrite(path: &Path, mut json: Vec<u8>) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    json.resize(json.len().max(file.metadata()?.len() as usize), b' ');
    file.write_all_at(&json, 0)
}
