//! Notices placeholders in bytes that go out as they are. It parses nothing.

use aho_corasick::{AhoCorasick, BuildError};
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_model::Secret;

/// Enough to tell a placeholder by, and a whole number of Base64's groups.
const SAMPLE: usize = 27;
const LONGEST_SPELLING: usize = SAMPLE / 3 * 4;
/// As it is, and in Base64 from each of the three places in a group.
const SPELLINGS: usize = 4;

#[derive(Debug, Clone)]
pub struct Lookout {
    finder: AhoCorasick,
    /// Each secret's name, until it has been found.
    unseen: Vec<Option<String>>,
    tail: Vec<u8>,
}

fn spellings(secret: &Secret) -> [Vec<u8>; SPELLINGS] {
    let sample = |skipped| secret.placeholder.bytes().skip(skipped).take(SAMPLE).collect::<Vec<_>>();
    let encoded = |skipped| BASE64_STANDARD.encode(sample(skipped)).into();
    [sample(0), encoded(0), encoded(1), encoded(2)]
}

impl Lookout {
    pub fn new(secrets: &[Secret]) -> Result<Self, BuildError> {
        Ok(Self {
            finder: AhoCorasick::new(secrets.iter().flat_map(spellings))?,
            unseen: secrets.iter().map(|secret| Some(secret.name.clone())).collect(),
            tail: Vec::new(),
        })
    }

    /// The names of the secrets whose placeholder is seen for the first time.
    pub fn see(&mut self, piece: &[u8]) -> Vec<String> {
        let text = [&self.tail, piece].concat();
        self.tail = text[text.len().saturating_sub(LONGEST_SPELLING)..].into();
        let found = self.finder.find_iter(&text);
        found.filter_map(|found| self.unseen[found.pattern().as_usize() / SPELLINGS].take()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_is_seen_once_across_pieces_and_in_any_login() {
        let secret = Secret::parse("KEY@a.test").unwrap().with_value("value", &"0123456789".repeat(30)).unwrap();
        let login = |user| BASE64_STANDARD.encode(format!("{user}:{}", secret.placeholder));
        for text in [secret.placeholder.clone(), login("a"), login("ab"), login("abc")] {
            let mut lookout = Lookout::new(std::slice::from_ref(&secret)).unwrap();
            assert_eq!(lookout.see(b"berth-"), [""; 0]);
            let seen: Vec<_> = text.repeat(2).as_bytes().chunks(5).flat_map(|piece| lookout.see(piece)).collect();
            assert_eq!(seen, ["KEY"]);
        }
    }
}
