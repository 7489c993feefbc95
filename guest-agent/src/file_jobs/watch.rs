//! Tells of the changes in a folder, until nobody reads of them.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use berth_protocol::{FileEvent, FileReport};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

use super::entries::Reports;
use super::write::{CREATING, REPLACING};

const EVENTS: [(Flags, FileEvent); 6] = [
    (Flags::IN_CREATE, FileEvent::Created),
    (Flags::IN_MOVED_TO, FileEvent::Created),
    (Flags::IN_MODIFY, FileEvent::Written),
    (Flags::IN_DELETE, FileEvent::Removed),
    (Flags::IN_MOVED_FROM, FileEvent::Renamed),
    (Flags::IN_ATTRIB, FileEvent::Attributes),
];

/// Enough for a full queue of events with usual names. A busy writer must not hold up an answer for ever.
const MOST_READS: usize = 256;

struct Watcher<'a> {
    root: &'a Path,
    recursive: bool,
    inotify: Inotify,
    /// Each with its path from the root.
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// The cookie of a rename that finishes a write, with what that stands for.
    finished_write: Option<(u32, &'static [FileEvent])>,
    due: Vec<FileReport>,
}

/// The folder's entry comes first, and shows that nothing from then on is missed.
pub fn run(
    root: &Path,
    recursive: bool,
    mut questions: impl Read,
    reports: &mut Reports<impl Write>,
) -> io::Result<()> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
    let mut watcher =
        Watcher { root, recursive, inotify, folders: HashMap::new(), finished_write: None, due: Vec::new() };
    watcher.add(PathBuf::new())?;
    watcher.due.clear();
    reports.stat(root)?;
    let (input, output) = (io::stdin(), io::stdout());
    loop {
        watcher.due.drain(..).try_for_each(|report| reports.sink.write_all(&report.encode()))?;
        reports.sink.flush()?;
        if watcher.folders.is_empty() {
            return Err(io::Error::new(ErrorKind::NotFound, "it has been removed"));
        }
        let mut sources = [
            PollFd::new(watcher.inotify.as_fd(), PollFlags::POLLIN),
            PollFd::new(input.as_fd(), PollFlags::POLLIN),
            PollFd::new(output.as_fd(), PollFlags::empty()),
        ];
        poll(&mut sources, PollTimeout::NONE)?;
        let [_, has_input, is_unread] = sources.map(|source| source.any() == Some(true));
        let asked = if has_input { questions.read(&mut [0; 4096])? } else { 0 };
        if is_unread || has_input && asked == 0 {
            return Ok(());
        }
        watcher.note_waiting()?;
        watcher.due.extend(std::iter::repeat_n(FileReport::CaughtUp, asked));
    }
}

impl Watcher<'_> {
    fn note_waiting(&mut self) -> io::Result<()> {
        for _ in 0..MOST_READS {
            match self.inotify.read_events() {
                Err(Errno::EAGAIN) => break,
                events => events?.into_iter().try_for_each(|event| self.note(event))?,
            }
        }
        Ok(())
    }
    fn report(&mut self, event: FileEvent, path: &Path) {
        self.due.push(FileReport::Event(event, path.display().to_string()));
    }

    /// What is in it already counts as created, since it may have come before the watch.
    fn add(&mut self, folder: PathBuf) -> io::Result<()> {
        let whole = self.root.join(&folder);
        let flags = EVENTS.iter().fold(Flags::IN_ONLYDIR, |all, (flag, _)| all | *flag);
        self.folders.insert(self.inotify.add_watch(&whole, flags)?, folder.clone());
        if !self.recursive {
            return Ok(());
        }
        for entry in fs::read_dir(whole)? {
            let entry = entry?;
            let path = folder.join(entry.file_name());
            if !is_unfinished(&entry.file_name().to_string_lossy()) {
                self.report(FileEvent::Created, &path);
            }
            if entry.file_type()?.is_dir() {
                self.add_if_open(path)?;
            }
        }
        Ok(())
    }

    /// It passes over one that has gone, or that this user may not read.
    fn add_if_open(&mut self, folder: PathBuf) -> io::Result<()> {
        match self.add(folder) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied
                ) =>
            {
                Ok(())
            }
            added => added,
        }
    }

    fn note(&mut self, InotifyEvent { wd, mask, cookie, name }: InotifyEvent) -> io::Result<()> {
        if mask.contains(Flags::IN_Q_OVERFLOW) {
            // New folders may be among what was lost.
            let reported = self.due.len();
            self.add(PathBuf::new())?;
            self.due.truncate(reported);
            self.due.push(FileReport::Overflow);
        } else if mask.contains(Flags::IN_IGNORED) {
            self.folders.remove(&wd);
        }
        let (Some(folder), Some(name)) = (self.folders.get(&wd), name) else { return Ok(()) };
        let path = folder.join(&name);
        let name = name.to_string_lossy();
        if is_unfinished(&name) {
            if mask.contains(Flags::IN_MOVED_FROM) {
                let events: &[_] = &[FileEvent::Created, FileEvent::Written];
                self.finished_write = Some((cookie, if name.starts_with(CREATING) { events } else { &events[1..] }));
            }
        } else if let Some((_, events)) = self.finished_write.take_if(|(finishing, _)| *finishing == cookie) {
            events.iter().for_each(|event| self.report(*event, &path));
        } else if let Some((_, event)) = EVENTS.iter().find(|(flag, _)| mask.contains(*flag)) {
            self.report(*event, &path);
            match event {
                _ if !self.recursive || !mask.contains(Flags::IN_ISDIR) => {}
                FileEvent::Created => self.add_if_open(path)?,
                FileEvent::Renamed => self.folders.retain(|_, folder| !folder.starts_with(&path)),
                _ => {}
            }
        }
        Ok(())
    }
}

fn is_unfinished(name: &str) -> bool {
    name.starts_with(CREATING) || name.starts_with(REPLACING)
}
