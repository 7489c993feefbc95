//! A disk back to layers: one for its base, and one for each commit. The same disk always gives the same bytes.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader, Write};

use berth_runtime::layer::{Attributes, Kind, LayerWriter};

use crate::erofs::{self, Reader};
use crate::layers::MAX_PATH;
use crate::tree::{Content, ROOT, Tree};

const BUFFER: usize = 256 << 10;

/// A name in the newer tree, or one that has gone from it.
struct Item<'a> {
    name: &'a [u8],
    /// `None` for a deletion.
    node: Option<usize>,
    /// The item of its folder.
    parent: Option<usize>,
    is_wanted: bool,
}

/// Writes the layer that turns `before` into `tree`, which is that of `disk`.
pub fn write_layer<W: Write>(disk: &Reader, before: &Tree, tree: &Tree, sink: W) -> io::Result<W> {
    let mut items = compare(before, tree);
    // A layer stands by itself, so it needs every name of a file that it has one of, and the folders above them.
    let nodes: HashSet<_> = items.iter().filter(|item| item.is_wanted).filter_map(|item| item.node).collect();
    for index in (0..items.len()).rev() {
        items[index].is_wanted |= items[index].node.is_some_and(|node| nodes.contains(&node));
        if let Item { is_wanted: true, parent: Some(parent), .. } = items[index] {
            items[parent].is_wanted = true;
        }
    }

    let mut layer = LayerWriter::new(sink);
    let mut first_names = HashMap::new();
    for (index, item) in items.iter().enumerate().filter(|(_, item)| item.is_wanted) {
        let path = path_of(&items, index)?;
        let Some(node) = item.node else {
            layer.delete(&path)?;
            continue;
        };
        match *first_names.entry(node).or_insert(index) {
            first if first == index => add(&mut layer, disk, tree, &path, node)?,
            first => layer.add(&path, &attributes(tree, node), Kind::HardLink(&path_of(&items, first)?))?,
        }
    }
    layer.finish()
}

fn path_of(items: &[Item<'_>], index: usize) -> io::Result<Vec<u8>> {
    let way = std::iter::successors(Some(index), |index| items[*index].parent).take(MAX_PATH);
    let mut names: Vec<_> = way.map(|index| items[index].name).collect();
    names.reverse();
    let path = names.join(&b'/');
    if path.len() > MAX_PATH { Err(io::Error::other("it has a path that is too long for a layer")) } else { Ok(path) }
}

/// A folder comes before what is in it. What has not changed has the same inode in both trees.
fn compare<'a>(before: &'a Tree, tree: &'a Tree) -> Vec<Item<'a>> {
    let mut items = Vec::new();
    let mut folders = vec![(None::<usize>, ROOT, Some(ROOT))];
    while let Some((parent, folder, old_folder)) = folders.pop() {
        let old_entries = old_folder.and_then(|old| before.entries(old));
        for name in old_entries.into_iter().flat_map(|entries| entries.keys()) {
            if tree.child(folder, name).is_none() {
                items.push(Item { name, node: None, parent, is_wanted: true });
            }
        }
        for (name, entry) in tree.entries(folder).into_iter().flatten() {
            let old = old_folder.and_then(|old| before.child(old, name));
            let is_wanted = old.is_none_or(|old| before.stored.get(&old) != tree.stored.get(&entry.node));
            if tree.entries(entry.node).is_some() {
                folders.push((Some(items.len()), entry.node, old));
            }
            items.push(Item { name, node: Some(entry.node), parent, is_wanted });
        }
    }
    items
}

fn attributes(tree: &Tree, node: usize) -> Attributes {
    let meta = &tree.nodes[node].meta;
    Attributes {
        mode: meta.mode & 0o7777,
        uid: meta.uid,
        gid: meta.gid,
        mtime: meta.mtime,
        mtime_nanos: meta.mtime_nanos,
        xattrs: erofs::xattrs(&meta.xattrs),
    }
}

fn add(layer: &mut LayerWriter<impl Write>, disk: &Reader, tree: &Tree, path: &[u8], node: usize) -> io::Result<()> {
    let attributes = attributes(tree, node);
    let kind = match &tree.nodes[node].content {
        Content::File { block, size } => {
            let contents = BufReader::with_capacity(BUFFER.min(*size as usize), disk.at_block(*block));
            return layer.add_file(path, &attributes, *size, contents);
        }
        Content::Folder(_) => Kind::Folder,
        Content::Symlink(target) => Kind::Symlink(target),
        Content::Special(device) => {
            let (major, minor) = (libc::major(u64::from(*device)), libc::minor(u64::from(*device)));
            match tree.nodes[node].meta.mode & libc::S_IFMT {
                libc::S_IFCHR => Kind::CharDevice { major, minor },
                libc::S_IFBLK => Kind::BlockDevice { major, minor },
                _ => Kind::Fifo,
            }
        }
    };
    layer.add(path, &attributes, kind)
}
