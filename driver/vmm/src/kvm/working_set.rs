//! The pages that a guest writes soon after it has been restored from a template.
//!
//! Each costs up to three faults when the guest comes to it: to read it, to copy it, and to map the copy. The next
//! guests from that template get their copies before they run. The list is only advice, so a damaged one does no harm.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

/// A guest that has written more has been at its workload, which says nothing about the next one's.
const MAX_PAGES: usize = 2048;

/// Page numbers, rising. Its file has them as 32-bit integers.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct WorkingSet(Vec<u32>);

impl WorkingSet {
    pub fn new(pages: Vec<u32>) -> Self {
        if pages.len() > MAX_PAGES { Self::default() } else { Self(pages) }
    }

    pub fn parse(bytes: &[u8]) -> Self {
        Self::new(bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn write(&self, file: &File) -> io::Result<()> {
        file.write_all_at(self.0.as_bytes(), 0)
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        let runs = self.0.chunk_by(|page, next| u64::from(*page) + 1 == u64::from(*next));
        runs.map(|run| u64::from(run[0])..u64::from(run[0]) + run.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_form_runs_and_a_list_that_is_cut_short_or_too_long_is_no_error() {
        let bytes = [3, 4, 5, 9, u32::MAX, 0, 7].as_bytes();
        let runs: Vec<_> = WorkingSet::parse(&bytes[..bytes.len() - 1]).runs().collect();
        assert_eq!(runs, [3..6, 9..10, (1 << 32) - 1..1 << 32, 0..1]);
        assert!(WorkingSet::parse(&[1; 4 * MAX_PAGES + 4]).is_empty());
    }
}
