//! The names that the keeper itself has resolved to each address.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use berth_model::Result;
use berth_store::SavedMachine;
use parking_lot::Mutex;
use tracing::warn;

const REMEMBERED: usize = 4096;
const MAX_PER_ANSWER: usize = 256;
/// The addresses that stand for names which a proxy resolves: the range for benchmarks, which no site has.
pub const STAND_INS: RangeInclusive<IpAddr> =
    IpAddr::V4(FIRST_STAND_IN)..=IpAddr::V4(Ipv4Addr::from_bits(FIRST_STAND_IN.to_bits() + STAND_IN_COUNT - 1));
const FIRST_STAND_IN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const STAND_IN_COUNT: u32 = 1 << 17;

/// Oldest first. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct Names(Arc<Mutex<VecDeque<(IpAddr, String)>>>);

impl Names {
    /// Those of the sandbox that a snapshot was taken of.
    pub fn restore(saved: &SavedMachine) -> Self {
        let names = saved.resolved_names().unwrap_or_else(|error| {
            warn!(%error, "the guest will have to resolve its names again");
            Vec::new()
        });
        Self(Arc::new(Mutex::new(names.into())))
    }

    pub fn save(&self, to: &SavedMachine) -> Result {
        to.save_resolved_names(self.0.lock().clone().into())
    }

    pub fn remember(&self, name: &str, addresses: &[IpAddr]) {
        let mut names = self.0.lock();
        for &address in addresses.iter().take(MAX_PER_ANSWER) {
            let answer = (address, name.to_owned());
            names.retain(|known| *known != answer);
            if names.len() >= REMEMBERED {
                names.pop_front();
            }
            names.push_back(answer);
        }
    }

    /// An address that no other name has. It follows from the name, so one that is forgotten seldom goes to another.
    pub fn stand_in_for(&self, name: &str) -> Ipv4Addr {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        loop {
            let address = Ipv4Addr::from_bits(FIRST_STAND_IN.to_bits() + hasher.finish() as u32 % STAND_IN_COUNT);
            if self.of(address.into()).iter().all(|known| known == name) {
                return address;
            }
            hasher.write_u8(0);
        }
    }

    pub fn of(&self, address: IpAddr) -> Vec<String> {
        self.0.lock().iter().filter(|(known, _)| *known == address).map(|(_, name)| name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_keeps_a_stand_in_of_its_own() {
        let names = Names::default();
        for name in (0..2000).map(|number| format!("{number}.example")) {
            let address = names.stand_in_for(&name);
            names.remember(&name, &[address.into()]);
            assert!(STAND_INS.contains(&address) && names.stand_in_for(&name) == address);
            assert_eq!(names.of(address.into()), [name]);
        }
    }
}
