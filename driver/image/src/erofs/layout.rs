//! Which inodes a disk gets, and the numbers of all.

use super::format::{INODE, SLOT, XATTR_HEADER};
use crate::tree::{Node, ROOT, Tree};

/// It must fit 16 bits, and is not zero because `readdir` skips that.
pub const ROOT_NUMBER: u64 = (INODE / SLOT) as u64;
const UNNUMBERED: u64 = 0;

pub struct Layout {
    /// The nodes to write, each with its parent. The root is first.
    pub written: Vec<(usize, usize)>,
    pub numbers: Vec<u64>,
    pub links: Vec<u32>,
    pub node_count: usize,
}

impl Layout {
    pub fn of(tree: &Tree) -> Self {
        let mut order = vec![(ROOT, ROOT)];
        let mut links = vec![0_u32; tree.nodes.len()];
        links[ROOT] = 1;
        // Breadth first.
        for position in 0.. {
            let Some(&(node, _)) = order.get(position) else { break };
            let Some(entries) = tree.entries(node) else { continue };
            links[node] += 1;
            for entry in entries.values() {
                order.extend((links[entry.node] == 0).then_some((entry.node, node)));
                links[entry.node] += 1;
                links[node] += u32::from(tree.entries(entry.node).is_some());
            }
        }

        // One that is on the base as it is keeps its number. For a folder, so must all that is in it.
        let mut numbers = vec![UNNUMBERED; tree.nodes.len()];
        let (folders, others): (Vec<_>, Vec<_>) =
            order[1..].iter().map(|(node, _)| *node).partition(|node| tree.entries(*node).is_some());
        for node in others.into_iter().chain(folders.into_iter().rev()) {
            let mut entries = tree.entries(node).into_iter().flat_map(|entries| entries.values());
            if let Some(stored) = tree.stored.get(&node)
                && stored.links == links[node]
                && entries.all(|entry| numbers[entry.node] != UNNUMBERED)
            {
                numbers[node] = stored.number;
            }
        }
        let node_count = order.len();
        order.retain(|(node, _)| numbers[*node] == UNNUMBERED);
        Self { written: order, numbers, links, node_count }
    }

    /// Numbers the inodes that are written, from `slot` on. Returns the first slot after them.
    pub fn number_from(&mut self, tree: &Tree, mut slot: u64) -> u64 {
        for &(node, _) in &self.written {
            self.numbers[node] = if node == ROOT { ROOT_NUMBER } else { slot };
            slot += (inode_len(&tree.nodes[node]) / SLOT) as u64;
        }
        slot
    }
}

pub fn inode_len(node: &Node) -> usize {
    if node.meta.xattrs.is_empty() {
        INODE
    } else {
        (INODE + XATTR_HEADER + node.meta.xattrs.len()).next_multiple_of(SLOT)
    }
}
