//! Keeps the guest's copies of small mounts current.
//!
//! It looks every second, since a node has fewer inotify instances than it may have containers.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_model::{CopiedMount, Pod, Result, at};
use berth_protocol::{Access, Answer, Copied, CopyChange, MAX_RETURNED, Question};
use tracing::warn;

use crate::agent::{Agent, out_of_turn};

const INTERVAL: Duration = Duration::from_secs(1);
/// The limit of a ConfigMap or a Secret. One question has room for it.
const MAX_FILE: usize = 1 << 20;
/// What a question holds before it is sent without the next change.
const BATCH: usize = 512 << 10;
const MAX_TRIES: usize = 100;

/// What tells one version of an entry from the next.
#[derive(Debug, PartialEq, Eq)]
enum Entry {
    Folder(Access),
    File { access: Access, inode: u64, len: u64, changed: (i64, i64) },
    Link(String),
}

/// By paths from the mount, so that each folder comes before what is in it.
type Listing = BTreeMap<String, Entry>;

struct Mirror {
    number: u32,
    mount: CopiedMount,
    sent: Listing,
    has_failed: bool,
}

pub struct Copies {
    agent: Agent,
    mirrors: Vec<Mirror>,
}

impl Copies {
    /// Returns once the guest has them all.
    pub async fn send(agent: Agent, pod: &Pod) -> Result<Self> {
        let mut mirrors = Vec::new();
        for (number, mount) in (0..).zip(pod.copies.iter().cloned()) {
            let mut mirror = Mirror { number, mount, sent: Listing::new(), has_failed: false };
            mirror.update(&agent).await?;
            if !mirror.mount.is_returned {
                mirrors.push(mirror);
            }
        }
        Ok(Self { agent, mirrors })
    }

    pub async fn keep_current(mut self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(INTERVAL).await;
            for mirror in &mut self.mirrors {
                let updated = mirror.update(&self.agent).await;
                if let (Err(error), false) = (&updated, mirror.has_failed) {
                    warn!(%error, path = mirror.mount.guest, "the guest's copy is out of date");
                }
                mirror.has_failed = updated.is_err();
            }
        }
    }
}

/// Gives the host what the guest has written into the copies that are for that.
pub async fn take_back(agent: &Agent, pod: &Pod) -> Result {
    for (number, mount) in (0..).zip(&pod.copies).filter(|(_, mount)| mount.is_returned) {
        let contents = match agent.ask(Question::ReadCopy(number)).await? {
            Answer::Contents(contents) if contents.len() <= MAX_RETURNED => contents,
            _ => return Err(out_of_turn().into()),
        };
        let file = File::options().write(true).truncate(true).open(&mount.host);
        file.and_then(|mut file| file.write_all(&contents)).map_err(at(&mount.host))?;
    }
    Ok(())
}

impl Mirror {
    async fn update(&mut self, agent: &Agent) -> Result {
        let (listing, changes) = settled_changes(&self.mount.host, &self.sent).map_err(at(&self.mount.host))?;
        let mut changes = changes.into_iter().peekable();
        while changes.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(change) = changes.next_if(|_| bytes < BATCH) {
                bytes += size(&change);
                batch.push(change);
            }
            agent.ask(Question::ChangeCopy(self.number, batch)).await?;
        }
        self.sent = listing;
        Ok(())
    }
}

fn size(change: &CopyChange) -> usize {
    let contents = match &change.now {
        Copied::File(_, contents) => contents.len(),
        Copied::Link(target) => target.len(),
        Copied::Folder(_) | Copied::Gone => 0,
    };
    size_of::<CopyChange>() + change.path.len() + contents
}

/// What is read while the kubelet writes may be of two versions, and is then read again.
fn settled_changes(root: &Path, sent: &Listing) -> io::Result<(Listing, Vec<CopyChange>)> {
    let attempt = || -> io::Result<Option<_>> {
        let listing = list(root)?;
        let changes = changes(root, sent, &listing)?;
        Ok((changes.is_empty() || list(root)? == listing).then_some((listing, changes)))
    };
    for _ in 0..MAX_TRIES {
        match attempt() {
            Ok(Some(settled)) => return Ok(settled),
            Ok(None) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound && root.exists() => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("it does not stop changing"))
}

fn place(root: &Path, path: &str) -> PathBuf {
    if path.is_empty() { root.into() } else { root.join(path) }
}

fn list(root: &Path) -> io::Result<Listing> {
    let text = |path: &Path| path.to_str().map(String::from).ok_or(io::ErrorKind::InvalidFilename);
    let (mut listing, mut pending) = (Listing::new(), vec![String::new()]);
    while let Some(path) = pending.pop() {
        let place = place(root, &path);
        let found = place.symlink_metadata()?;
        let access = Access { uid: found.uid(), gid: found.gid(), permissions: found.mode() & 0o7777 };
        let entry = if found.is_dir() {
            for child in place.read_dir()? {
                pending.push(text(&Path::new(&path).join(child?.file_name()))?);
            }
            Entry::Folder(access)
        } else if found.is_symlink() {
            Entry::Link(text(&fs::read_link(&place)?)?)
        } else if found.is_file() {
            Entry::File { access, inode: found.ino(), len: found.len(), changed: (found.ctime(), found.ctime_nsec()) }
        } else {
            return Err(io::Error::other(format!("{path:?} is no file, folder or link")));
        };
        listing.insert(path, entry);
    }
    Ok(listing)
}

/// In the kubelet's own order: the new files, the links that lead to them, and then what has gone.
fn changes(root: &Path, sent: &Listing, listing: &Listing) -> io::Result<Vec<CopyChange>> {
    let mut changes = Vec::new();
    for (path, entry) in listing.iter().filter(|(path, entry)| sent.get(*path) != Some(entry)) {
        let now = match entry {
            Entry::Folder(access) => Copied::Folder(*access),
            Entry::File { access, .. } => Copied::File(*access, read(&place(root, path))?),
            Entry::Link(target) => Copied::Link(target.clone()),
        };
        changes.push(CopyChange { path: path.clone(), now });
    }
    changes.sort_by_key(|change| matches!(change.now, Copied::Link(_)));
    let gone = sent.keys().rev().filter(|path| !listing.contains_key(*path));
    changes.extend(gone.map(|path| CopyChange { path: path.clone(), now: Copied::Gone }));
    Ok(changes)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    if File::open(path)?.take(MAX_FILE as u64 + 1).read_to_end(&mut contents)? > MAX_FILE {
        return Err(io::Error::other(format!("{} exceeds the limit of 1 MiB; mount it elsewhere", path.display())));
    }
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_new_version_is_whole_before_its_link_turns_and_the_old_one_goes() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let publish = |version: &str| {
            fs::create_dir(root.join(version)).unwrap();
            fs::write(root.join(version).join("key"), version).unwrap();
            symlink(version, root.join("next")).unwrap();
            fs::rename(root.join("next"), root.join("..data")).unwrap();
        };
        publish("..old");
        let (sent, _) = settled_changes(root, &Listing::new()).unwrap();
        assert!(settled_changes(root, &sent).unwrap().1.is_empty());
        publish("..new");
        fs::remove_dir_all(root.join("..old")).unwrap();
        let (_, changes) = settled_changes(root, &sent).unwrap();
        let paths: Vec<_> = changes.iter().map(|change| change.path.as_str()).collect();
        assert_eq!(paths, ["..new", "..new/key", "..data", "..old/key", "..old"]);
    }
}
