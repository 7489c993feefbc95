//! The driver's files: for each sandbox its request, token included, and a mark if it should not be running.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use prost::Message;

use super::proto::DriverSandbox;

const FORMAT: &str = "1";
const REQUEST: &str = "sandbox.pb";
const MARKS: [&str; 3] = ["stopped", "failed", "deleting"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Running,
    Stopped,
    /// A reason for the gateway, and a message for the user.
    Failed(String, String),
    Deleting,
}

pub struct Records(pub PathBuf);

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    file.write_all(bytes).and_then(|()| file.as_file().sync_data())?;
    Ok(file.persist(path).map(drop)?)
}

impl Records {
    pub fn open(root: PathBuf) -> Result<Self> {
        fs::create_dir_all(root.join("sandboxes")).with_context(|| format!("cannot make {}", root.display()))?;
        let marker = root.join("berth-format");
        match fs::read_to_string(&marker) {
            Ok(found) => ensure!(
                found == FORMAT,
                "{} has format {found}, which is newer than this berth; upgrade berth",
                root.display()
            ),
            Err(_) => {
                let empty = root.join("sandboxes").read_dir()?.next().is_none();
                ensure!(
                    empty,
                    "{} holds another driver's sandboxes; delete them with that driver, or set another state_dir",
                    root.display()
                );
                write(&marker, FORMAT.as_bytes())?;
            }
        }
        Ok(Self(root))
    }

    fn folder(&self, id: &str) -> PathBuf {
        self.0.join("sandboxes").join(id)
    }

    pub fn load(&self) -> Result<Vec<(DriverSandbox, Phase)>> {
        let mut all = Vec::new();
        for folder in self.0.join("sandboxes").read_dir()? {
            let folder = folder?.path();
            if !folder.join(REQUEST).exists() {
                // A create or a delete was cut short.
                fs::remove_dir_all(folder)?;
                continue;
            }
            let request = DriverSandbox::decode(&fs::read(folder.join(REQUEST))?[..])
                .with_context(|| format!("{} is damaged; remove it", folder.display()))?;
            let phase = match MARKS.map(|mark| fs::read_to_string(folder.join(mark)).ok()) {
                [_, _, Some(_)] => Phase::Deleting,
                [Some(_), ..] => Phase::Stopped,
                [_, Some(text), _] => text
                    .split_once('\n')
                    .map_or(Phase::Stopped, |(reason, message)| Phase::Failed(reason.into(), message.into())),
                _ => Phase::Starting,
            };
            all.push((request, phase));
        }
        Ok(all)
    }

    pub fn add(&self, request: &DriverSandbox) -> io::Result<()> {
        fs::create_dir_all(self.folder(&request.id))?;
        write(&self.folder(&request.id).join(REQUEST), &request.encode_to_vec())
    }

    pub fn mark(&self, id: &str, phase: &Phase) -> io::Result<()> {
        let mark = match phase {
            Phase::Starting | Phase::Running => None,
            Phase::Stopped => Some(("stopped", String::new())),
            Phase::Failed(reason, message) => Some(("failed", format!("{reason}\n{message}"))),
            Phase::Deleting => Some(("deleting", String::new())),
        };
        mark.iter().try_for_each(|(name, text)| write(&self.folder(id).join(name), text.as_bytes()))?;
        let outdated = MARKS.iter().filter(|name| mark.as_ref().is_none_or(|(kept, _)| kept != *name));
        outdated.for_each(|name| _ = fs::remove_file(self.folder(id).join(name)));
        Ok(())
    }

    pub fn remove(&self, id: &str) -> io::Result<()> {
        fs::remove_file(self.folder(id).join(REQUEST)).and_then(|()| fs::remove_dir_all(self.folder(id)))
    }
}
