//! The file tree that layers add up to. It holds metadata only, and no path in it means anything on the host.

use std::collections::{BTreeMap, HashMap};

use crate::error::{Error, malformed};

pub const ROOT: usize = 0;
const MAX_LINKS: usize = 40;

pub type Name = Box<[u8]>;

#[derive(Debug, Clone, Default)]
pub struct Meta {
    /// With the type's bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub mtime_nanos: u32,
    /// As EROFS stores them.
    pub xattrs: Box<[u8]>,
}

#[derive(Debug, Clone, Copy)]
pub struct Entry {
    pub node: usize,
    /// The last layer that made it, or made something below it.
    layer: u32,
}

#[derive(Debug)]
pub enum Content {
    Folder(BTreeMap<Name, Entry>),
    File {
        block: u32,
        size: u64,
    },
    Symlink(Name),
    /// A device with its number, or a FIFO.
    Special(u32),
}

#[derive(Debug)]
pub struct Node {
    pub meta: Meta,
    pub content: Content,
}

/// A node's inode on the disk that it was read from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stored {
    pub number: u64,
    pub links: u32,
}

#[derive(Debug)]
pub struct Tree {
    /// Those that a later layer removed stay here, out of reach.
    pub nodes: Vec<Node>,
    pub layer: u32,
    /// Names looked at so far, so that the caller can stop a layer that only makes work.
    pub steps: u64,
    /// The nodes that are as they were read.
    pub stored: HashMap<usize, Stored>,
}

fn plain_folder() -> Node {
    Node { meta: Meta { mode: libc::S_IFDIR | 0o755, ..Meta::default() }, content: Content::Folder(BTreeMap::new()) }
}

/// A path's names, with `.` and `..` resolved as text. Nothing is above the root.
pub fn names(path: &[u8]) -> Vec<&[u8]> {
    path.split(|byte| *byte == b'/').fold(Vec::new(), |mut names, name| {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop(),
            name => names.push(name),
        }
        names
    })
}

impl Default for Tree {
    fn default() -> Self {
        Self { nodes: vec![plain_folder()], layer: 0, steps: 0, stored: HashMap::new() }
    }
}

impl Tree {
    pub fn entries(&self, folder: usize) -> Option<&BTreeMap<Name, Entry>> {
        if let Content::Folder(entries) = &self.nodes[folder].content { Some(entries) } else { None }
    }

    fn entries_mut(&mut self, folder: usize) -> Option<&mut BTreeMap<Name, Entry>> {
        self.stored.remove(&folder);
        if let Content::Folder(entries) = &mut self.nodes[folder].content { Some(entries) } else { None }
    }

    pub fn child(&self, folder: usize, name: &[u8]) -> Option<usize> {
        Some(self.entries(folder)?.get(name)?.node)
    }

    /// The node at `path`, following links within the tree. With `create`, it and all on the way become folders.
    pub fn walk(&mut self, path: &[&[u8]], create: bool) -> Result<Option<usize>, Error> {
        let (mut way, mut links) = (Vec::new(), 0);
        let mut ahead: Vec<Name> = path.iter().rev().map(|name| Name::from(*name)).collect();
        while let Some(name) = ahead.pop() {
            self.steps += 1;
            let here = way.last().copied().unwrap_or(ROOT);
            let found = self.child(here, &name);
            match (&*name, found.map(|node| (node, &self.nodes[node].content))) {
                (b"" | b".", _) => {}
                (b"..", _) => _ = way.pop(),
                (_, Some((_, Content::Symlink(target)))) => {
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(malformed("its symbolic links form a loop"));
                    }
                    way.truncate(if target.starts_with(b"/") { 0 } else { way.len() });
                    ahead.extend(target.split(|byte| *byte == b'/').rev().map(Name::from));
                }
                (_, Some((node, Content::Folder(_)))) if create => way.push(self.link(here, &name, node)?),
                _ if create => way.push(self.add(here, &name, plain_folder())?),
                (_, Some((node, _))) => way.push(node),
                (_, None) => return Ok(None),
            }
        }
        Ok(Some(way.last().copied().unwrap_or(ROOT)))
    }

    /// A folder over a folder keeps its contents. Anything else replaces what was there.
    pub fn add(&mut self, folder: usize, name: &[u8], node: Node) -> Result<usize, Error> {
        match self
            .child(folder, name)
            .filter(|old| self.entries(*old).is_some() && matches!(node.content, Content::Folder(_)))
        {
            Some(old) => {
                self.stored.remove(&old);
                self.nodes[old].meta = node.meta;
                self.link(folder, name, old)
            }
            None => {
                self.nodes.push(node);
                self.link(folder, name, self.nodes.len() - 1)
            }
        }
    }

    pub fn link(&mut self, folder: usize, name: &[u8], node: usize) -> Result<usize, Error> {
        if name.len() > 255 || name.contains(&0) {
            return Err(malformed("a file's name is longer than 255 bytes, or has a zero byte"));
        }
        let layer = self.layer;
        self.entries_mut(folder).and_then(|entries| entries.insert(name.into(), Entry { node, layer }));
        Ok(node)
    }

    /// A whiteout: removes what earlier layers put at `name`, or with `None` anywhere in `folder`.
    pub fn hide(&mut self, folder: usize, name: Option<&[u8]>) {
        let layer = self.layer;
        let mut pending = match (name, self.entries_mut(folder)) {
            (Some(name), Some(entries)) => match entries.get(name) {
                Some(entry) if entry.layer == layer => vec![entry.node],
                _ => entries.remove(name).map(|_| Vec::new()).unwrap_or_default(),
            },
            _ => vec![folder],
        };
        while let Some(folder) = pending.pop() {
            self.steps += self.entries(folder).map_or(0, BTreeMap::len) as u64;
            if let Some(entries) = self.entries_mut(folder) {
                entries.retain(|_, entry| entry.layer == layer);
                pending.extend(entries.values().map(|entry| entry.node));
            }
        }
    }
}
