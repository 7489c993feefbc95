//! A sandbox's event log, as it is stored or as it grows.

use std::collections::VecDeque;

use berth_model::{Event, Result};
use berth_runtime::link::Link;
use berth_store::SandboxFolder;
use berth_store::records::event;

use crate::connection;

#[derive(Debug)]
pub struct Events {
    folder: SandboxFolder,
    /// To the keeper, for as long as more may come.
    link: Option<Link>,
    ready: VecDeque<Event>,
    /// The start of a line whose end has not arrived.
    partial: Vec<u8>,
}

impl Events {
    pub(crate) fn stored(folder: SandboxFolder) -> Result<Self> {
        Ok(Self { ready: folder.events()?.into(), folder, link: None, partial: Vec::new() })
    }

    pub(crate) fn followed(folder: SandboxFolder, link: Link) -> Self {
        Self { folder, link: Some(link), ready: VecDeque::new(), partial: Vec::new() }
    }

    pub async fn next(&mut self) -> Result<Option<Event>> {
        while self.ready.is_empty()
            && let Some(link) = &mut self.link
        {
            match connection::next_part(link, self.folder.name()).await? {
                Some(part) => self.partial.extend(part),
                None => self.link = None,
            }
            let whole = self.partial.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            self.ready.extend(event::decode_lines(&self.partial[..whole], &self.folder.event_log())?);
            self.partial.drain(..whole);
        }
        Ok(self.ready.pop_front())
    }
}
