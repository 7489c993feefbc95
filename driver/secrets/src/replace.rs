//! Replaces texts in bytes that are whole, or that come in pieces.

use aho_corasick::{AhoCorasick, AhoCorasickKind, BuildError, MatchKind};

/// How much of a text decides whether the end of a piece is held back. A guest sees what is, and with more could guess
/// a value letter by letter from a server that only returns the guest's own bytes.
const TELLTALE: usize = 3;

#[derive(Debug, Clone)]
pub struct Pair {
    /// Never empty, and with no control character. It is found in any letter case.
    pub old: Vec<u8>,
    pub new: Vec<u8>,
}

#[derive(Debug)]
pub struct Replacer {
    pairs: Vec<Pair>,
    finder: AhoCorasick,
    /// The end of the last piece, which may be the start of something to replace.
    held: Vec<u8>,
}

impl Replacer {
    pub fn new(pairs: Vec<Pair>) -> Result<Self, BuildError> {
        let mut builder = AhoCorasick::builder();
        builder
            .ascii_case_insensitive(true)
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::NoncontiguousNFA));
        Ok(Self { finder: builder.build(pairs.iter().map(|pair| &pair.old))?, pairs, held: Vec::new() })
    }

    pub fn keeps_length(&self) -> bool {
        self.pairs.iter().all(|pair| pair.old.len() == pair.new.len())
    }

    /// The position of each pair that is found, as often as it is.
    pub fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
        self.finder.find_iter(text).map(|found| found.pattern().as_usize())
    }

    pub fn replace(&self, text: &[u8]) -> Vec<u8> {
        self.replace_before(text, text.len()).0
    }

    /// Returns what can be passed on so far.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut text = std::mem::take(&mut self.held);
        text.extend_from_slice(piece);
        let (output, done) = self.replace_before(&text, text.len() - self.open_end(&text));
        self.held = text[done..].into();
        output
    }

    pub fn finish(&mut self) -> Vec<u8> {
        let held = std::mem::take(&mut self.held);
        self.replace(&held)
    }

    /// Replaces what begins before `end`. Also returns how much of `text` that has taken.
    fn replace_before(&self, text: &[u8], end: usize) -> (Vec<u8>, usize) {
        let (mut output, mut done) = (Vec::with_capacity(text.len()), 0);
        for found in self.finder.find_iter(text).take_while(|found| found.start() < end) {
            output.extend_from_slice(&text[done..found.start()]);
            output.extend_from_slice(&self.pairs[found.pattern()].new);
            done = found.end();
        }
        output.extend_from_slice(&text[done..done.max(end)]);
        (output, done.max(end))
    }

    /// The length of the longest end of `text` that begins like something to replace, and is too short to be that.
    fn open_end(&self, text: &[u8]) -> usize {
        let longest = |Pair { old, .. }: &Pair| {
            let room = text.iter().rev().take(old.len() - 1).take_while(|byte| !byte.is_ascii_control()).count();
            let begins_alike = |end: &[u8]| end.iter().zip(old).take(TELLTALE).all(|(a, b)| a.eq_ignore_ascii_case(b));
            (1..=room).rfind(|len| begins_alike(&text[text.len() - len..]))
        };
        self.pairs.iter().filter_map(longest).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replacer() -> Replacer {
        let pairs = [("abab", "<1>"), ("ababc", "<two>"), ("cc", "")];
        Replacer::new(pairs.map(|(old, new)| Pair { old: old.into(), new: new.into() }).into()).unwrap()
    }

    #[test]
    fn pieces_give_what_the_whole_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let text: Vec<u8> = (0..random.usize(..40)).map(|_| b"ababcxB\n"[random.usize(..8)]).collect();
            let mut replacer = replacer();
            let mut output: Vec<u8> = text.chunks(random.usize(1..7)).flat_map(|piece| replacer.push(piece)).collect();
            output.extend(replacer.finish());
            assert_eq!(output, replacer.replace(&text), "{}", String::from_utf8_lossy(&text));
        }
    }

    #[test]
    fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
        for guess in [&b"file: sk-12"[..], b"file: sk-99"] {
            let mut replacer = Replacer::new(vec![Pair { old: "sk-1234567".into(), new: "x".into() }]).unwrap();
            assert_eq!(replacer.push(guess), b"file: ");
        }
    }

    #[test]
    fn only_what_may_begin_a_text_is_held_back() {
        let mut replacer = replacer();
        assert_eq!(replacer.push(b"x ababc abx\n"), b"x <two> abx\n");
        assert_eq!(replacer.push(b"y aba"), b"y ");
        assert_eq!(replacer.finish(), b"aba");
    }
}
