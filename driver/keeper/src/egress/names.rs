//! The names that the keeper itself has resolved to each address.

use std::collections::VecDeque;
use std::net::IpAddr;

const REMEMBERED: usize = 4096;
const MAX_PER_ANSWER: usize = 256;

/// Oldest first.
#[derive(Debug, Default)]
pub struct Names(VecDeque<(IpAddr, String)>);

impl Names {
    pub fn remember(&mut self, name: &str, addresses: &[IpAddr]) {
        for &address in addresses.iter().take(MAX_PER_ANSWER) {
            let answer = (address, name.to_owned());
            self.0.retain(|known| *known != answer);
            if self.0.len() == REMEMBERED {
                self.0.pop_front();
            }
            self.0.push_back(answer);
        }
    }

    pub fn of(&self, address: IpAddr) -> Vec<String> {
        self.0.iter().filter(|(known, _)| *known == address).map(|(_, name)| name.clone()).collect()
    }
}
