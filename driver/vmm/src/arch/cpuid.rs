//! The CPU that a guest is shown, as plain data: what is hidden from it, and which hosts can go on showing it.

use serde::{Deserialize, Serialize};

use self::Register::{Eax, Ebx, Ecx, Edx};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// A function, an index and a register of CPUID.
type Word = (u32, u32, Register);

const XSAVE: u32 = 0xd;
const KVM_FEATURES: u32 = 0x4000_0001;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
/// The legacy area and the header.
const LEAST_XSAVE_BYTES: u32 = 576;

const fn bits(numbers: &[u32]) -> u32 {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

/// What no berth has ever shown a guest, since a snapshot does not keep its state.
const NEVER_SHOWN: [(Word, u32); 5] = [
    // VMX, and the capabilities of the performance counters.
    ((1, 0, Ecx), bits(&[5, 15])),
    // Shadow stacks, and branch tracking.
    ((7, 0, Ecx), bits(&[7])),
    ((7, 0, Edx), bits(&[20])),
    // Asynchronous page faults.
    ((KVM_FEATURES, 0, Eax), bits(&[4, 10, 14])),
    // SVM, and AMD's topology leaves.
    ((EXTENDED_FEATURES, 0, Ecx), bits(&[2, 22])),
];

/// What is hidden from a guest that boots now. One in a snapshot of the first release may have it.
const HIDDEN: [(Word, u32); 7] = [
    // AMX. Linux 5.17 to 6.3 offers half of it to a process that has not asked for it, and a guest then fails to boot.
    ((7, 0, Edx), bits(&[22, 24, 25])),
    ((7, 1, Eax), bits(&[21])),
    ((7, 1, Edx), bits(&[8])),
    ((XSAVE, 0, Eax), bits(&[17, 18])),
    ((XSAVE, 1, Eax), bits(&[4])),
    // WAITPKG, with which a guest idles on the host's core without leaving it.
    ((7, 0, Ecx), bits(&[5])),
    // AMD's performance counters and sampling.
    ((EXTENDED_FEATURES, 0, Ecx), bits(&[10, 23, 24, 28])),
];
/// The leaves that describe those.
const HIDDEN_FUNCTIONS: [u32; 3] = [0x1d, 0x1e, 0x8000_0022];

/// Each word in which a bit promises the guest something, with the bits that only describe.
const PROMISES: [(Word, u32); 18] = [
    ((1, 0, Ecx), bits(&[27])),
    ((1, 0, Edx), bits(&[28])),
    // Two bits say that a feature of the x87 is gone.
    ((7, 0, Ebx), bits(&[6, 13])),
    ((7, 0, Ecx), bits(&[4])),
    ((7, 0, Edx), 0),
    ((7, 1, Eax), 0),
    ((7, 1, Ebx), 0),
    ((7, 1, Edx), 0),
    ((7, 2, Edx), 0),
    ((XSAVE, 0, Eax), 0),
    ((XSAVE, 0, Edx), 0),
    ((XSAVE, 1, Eax), 0),
    ((XSAVE, 1, Ecx), 0),
    ((KVM_FEATURES, 0, Eax), 0),
    ((EXTENDED_FEATURES, 0, Ecx), 0),
    ((EXTENDED_FEATURES, 0, Edx), 0),
    ((0x8000_0008, 0, Ebx), 0),
    ((0x8000_0021, 0, Eax), 0),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaf {
    pub function: u32,
    pub index: u32,
    /// KVM's, which say whether the index counts.
    pub flags: u32,
    /// From EAX to EDX.
    pub registers: [u32; 4],
}

/// In the order in which KVM lists them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpuid(pub Vec<Leaf>);

/// The registers of a leaf that the first release keeps in a snapshot.
fn released_registers(function: u32) -> &'static [Register] {
    match function {
        0 | 7 | KVM_FEATURES => &[Eax, Ebx, Ecx, Edx],
        1 | XSAVE | EXTENDED_FEATURES => &[Eax, Ecx, Edx],
        _ => &[],
    }
}

impl Cpuid {
    /// The most that a guest can have on a host whose KVM supports these. The first release shows just that.
    pub fn offered(supported: Vec<Leaf>) -> Self {
        let mut cpuid = Self(supported);
        for (word, hidden) in NEVER_SHOWN {
            cpuid.change(word, |value| value & !hidden);
        }
        // A hypervisor, and a deadline timer so that no PIT is needed.
        cpuid.change((1, 0, Ecx), |value| value | bits(&[24, 31]));
        // Intel's performance counters.
        for register in [Eax, Ebx, Ecx, Edx] {
            cpuid.change((0xa, 0, register), |_| 0);
        }
        // Each vCPU gets its own topology.
        cpuid.0.retain(|leaf| !matches!(leaf.function, 0xb | 0x1f));
        cpuid
    }

    pub fn for_boot(&self) -> Self {
        let mut cpuid = self.clone();
        for (word, hidden) in HIDDEN {
            cpuid.change(word, |value| value & !hidden);
        }
        let is_tile_state = |leaf: &Leaf| leaf.function == XSAVE && matches!(leaf.index, 17 | 18);
        cpuid.0.retain(|leaf| !HIDDEN_FUNCTIONS.contains(&leaf.function) && !is_tile_state(leaf));
        let ends = cpuid.xsave_components().map(|leaf| leaf.registers[Eax as usize] + leaf.registers[Ebx as usize]);
        let bytes = ends.fold(LEAST_XSAVE_BYTES, u32::max);
        cpuid.change((XSAVE, 0, Ebx), |_| bytes);
        cpuid.change((XSAVE, 0, Ecx), |_| bytes);
        cpuid
    }

    /// What this host lacks of `guest`, if anything.
    pub fn lacks(&self, guest: &Self) -> Option<String> {
        if [Ebx, Ecx, Edx].into_iter().any(|register| self.get((0, 0, register)) != guest.get((0, 0, register))) {
            return Some("its maker is another".into());
        }
        for (word @ (function, index, register), descriptive) in PROMISES {
            let missing = guest.get(word) & !self.get(word) & !self.implied(word) & !descriptive;
            if missing != 0 {
                return Some(format!(
                    "this one lacks the features {missing:#x} of CPUID {function:#x}.{index} {register:?}"
                ));
            }
        }
        let is_elsewhere = |leaf: &&Leaf| {
            [Eax, Ebx]
                .into_iter()
                .any(|register| self.get((XSAVE, leaf.index, register)) != leaf.registers[register as usize])
        };
        guest
            .xsave_components()
            .find(is_elsewhere)
            .map(|leaf| format!("this one lays out its state {} otherwise", leaf.index))
    }

    /// Some versions of KVM repeat AMD's bits for the controls of speculation in Intel's place, and some do not.
    fn implied(&self, word: Word) -> u32 {
        let amd = self.get((0x8000_0008, 0, Ebx));
        let has = |(_, of_amd): &(u32, u32)| word == (7, 0, Edx) && amd & 1 << of_amd != 0;
        [(26, 14), (27, 15), (31, 24)].into_iter().filter(has).map(|(of_intel, _)| 1 << of_intel).sum()
    }

    /// All that the first release keeps of it, and compares.
    pub fn released_words(&self) -> Vec<u32> {
        let words = |leaf: &Leaf| {
            released_registers(leaf.function)
                .iter()
                .map(|register| leaf.registers[*register as usize])
                .collect::<Vec<_>>()
        };
        self.0.iter().flat_map(words).collect()
    }

    /// This host's table with the words of a snapshot of the first release, as far as those tell what its guest has seen.
    ///
    /// They have no labels. They begin with the leaves 0, 1, each of 7 and the first two of XSAVE, and end with two more.
    pub fn with_released_words(&self, words: &[u32]) -> Option<Self> {
        if words == self.released_words() {
            return Some(self.clone());
        }
        let last_of_seven =
            *words.get(released_registers(0).len() + released_registers(1).len()).filter(|last| **last < 8)?;
        let first = [(0, 0), (1, 0)].into_iter().chain((0..=last_of_seven).map(|index| (7, index)));
        let mut cpuid = self.clone();
        // Those that the guest has not seen.
        cpuid.0.retain(|leaf| leaf.function != 7 || leaf.index <= last_of_seven);
        let mut words = words.iter().copied();
        for (function, index) in first.chain([(XSAVE, 0), (XSAVE, 1)]) {
            for &register in released_registers(function) {
                cpuid.insert((function, index, register), words.next()?);
            }
        }
        for function in [KVM_FEATURES, EXTENDED_FEATURES] {
            for &register in released_registers(function).iter().rev() {
                cpuid.insert((function, 0, register), words.next_back()?);
            }
        }
        Some(cpuid)
    }

    fn xsave_components(&self) -> impl Iterator<Item = &Leaf> {
        self.0.iter().filter(|leaf| leaf.function == XSAVE && leaf.index >= 2)
    }

    fn position(&self, function: u32, index: u32) -> Option<usize> {
        self.0.iter().position(|leaf| (leaf.function, leaf.index) == (function, index))
    }

    /// Zero in a leaf that it lacks.
    fn get(&self, (function, index, register): Word) -> u32 {
        self.position(function, index).map_or(0, |position| self.0[position].registers[register as usize])
    }

    /// A leaf that it lacks stays missing.
    fn change(&mut self, word @ (function, index, register): Word, change: impl FnOnce(u32) -> u32) {
        if let Some(position) = self.position(function, index) {
            self.0[position].registers[register as usize] = change(self.get(word));
        }
    }

    /// Only leaves with an index can be missing on a host that runs berth.
    fn insert(&mut self, word @ (function, index, _): Word, value: u32) {
        if self.position(function, index).is_none() {
            let flags = kvm_bindings::KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
            self.0.push(Leaf { function, index, flags, registers: [0; 4] });
        }
        self.change(word, |_| value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host with AVX, WAITPKG, AMD's counters, and the half of AMX that Linux 5.17 to 6.3 offers.
    fn host() -> Cpuid {
        let leaves = [
            (0, 0, [0x1f, 1, 2, 3]),
            (1, 0, [0x806f8, 0, bits(&[5, 26, 28]), 1]),
            (7, 0, [1, bits(&[5]), bits(&[5]), bits(&[22, 24, 25])]),
            (7, 1, [bits(&[4]), 0, 0, 0]),
            (XSAVE, 0, [bits(&[0, 1, 2, 17]), 0xb00, 0xb00, 0]),
            (XSAVE, 1, [0x1f, 0, 0, 0]),
            (XSAVE, 2, [0x100, 0x240, 0, 0]),
            (XSAVE, 17, [0x40, 0xac0, 2, 0]),
            (0x1d, 0, [1, 0, 0, 0]),
            (EXTENDED_FEATURES, 0, [0, 0, bits(&[0, 23]), bits(&[29])]),
            (KVM_FEATURES, 0, [bits(&[3, 4]), 0, 0, 0]),
        ];
        Cpuid::offered(leaves.map(|(function, index, registers)| Leaf { function, index, flags: 0, registers }).into())
    }

    fn assert_shows_nothing_hidden(guest: &Cpuid) {
        assert!(HIDDEN.iter().chain(&NEVER_SHOWN).all(|(word, hidden)| guest.get(*word) & hidden == 0));
        assert!(guest.get((XSAVE, 0, Ecx)) as usize <= size_of::<kvm_bindings::kvm_xsave>());
    }

    #[test]
    fn a_guest_boots_without_amx_waitpkg_or_counters() {
        let guest = host().for_boot();
        assert_shows_nothing_hidden(&guest);
        assert_eq!(
            [(XSAVE, 0, Eax), (XSAVE, 0, Ecx), (7, 0, Ebx), (0x1d, 0, Eax)].map(|word| guest.get(word)),
            [7, 0x340, 32, 0]
        );
    }

    #[test]
    fn a_snapshot_resumes_on_any_host_that_has_its_features() {
        let changed = |word, change: fn(u32) -> u32| {
            let mut host = host();
            host.insert((7, 2, Edx), 1);
            host.change(word, change);
            host
        };
        for (new, fits, release_fits) in [
            (changed((7, 0, Edx), |value| value | 1 << 10), true, true),
            (changed((1, 0, Eax), |model| model + 1), true, true),
            (changed((7, 0, Ecx), |_| 0), true, false),
            (changed((7, 0, Ebx), |_| 0), false, false),
            (changed((KVM_FEATURES, 0, Eax), |_| 0), false, false),
            (changed((0, 0, Ebx), |maker| maker + 1), false, false),
        ] {
            let of_release = new.with_released_words(&host().released_words()).unwrap();
            assert_eq!(of_release.released_words(), host().released_words());
            assert_eq!(
                (new.lacks(&host().for_boot()).is_none(), new.lacks(&of_release).is_none()),
                (fits, release_fits)
            );
        }
        assert!(changed((XSAVE, 2, Ebx), |offset| offset + 64).lacks(&host().for_boot()).is_some());
        assert!((0..20).all(|len| host().with_released_words(&host().released_words()[..len]).is_none()));
    }

    /// One of the fingerprints in Firecracker's `tests/data/cpu_template_helper`.
    fn recorded(cpu: &str, linux: &str) -> Cpuid {
        let folder = std::env::var("BERTH_CPUID_TABLES").expect("BERTH_CPUID_TABLES names the fingerprints' folder");
        let json = std::fs::read(format!("{folder}/fingerprint_{cpu}_{linux}host.json")).unwrap();
        let fingerprint: serde_json::Value = serde_json::from_slice(&json).unwrap();
        let number =
            |text: &serde_json::Value, radix| u32::from_str_radix(&text.as_str().unwrap()[2..], radix).unwrap();
        let leaf = |leaf: &serde_json::Value| Leaf {
            function: number(&leaf["leaf"], 16),
            index: number(&leaf["subleaf"], 16),
            flags: 0,
            registers: [0, 1, 2, 3].map(|register| number(&leaf["modifiers"][register]["bitmap"], 2)),
        };
        let mut leaves: Vec<_> =
            fingerprint["guest_cpu_config"]["cpuid_modifiers"].as_array().unwrap().iter().map(leaf).collect();
        // KVM lists its own leaves last.
        leaves.sort_by_key(|leaf| leaf.function >> 28 == 4);
        Cpuid::offered(leaves)
    }

    #[test]
    #[ignore = "needs recorded tables"]
    fn snapshots_of_real_hosts_resume_after_an_update_of_linux() {
        let intel = ["INTEL_CASCADELAKE", "INTEL_ICELAKE", "INTEL_SAPPHIRE_RAPIDS", "INTEL_GRANITE_RAPIDS"];
        let mut refusals = Vec::new();
        for cpu in intel.into_iter().chain(["AMD_MILAN", "AMD_GENOA"]) {
            for (before, after) in [("5.10", "6.1"), ("6.1", "6.18")] {
                let (old, new) = (recorded(cpu, before), recorded(cpu, after));
                assert_shows_nothing_hidden(&new.for_boot());
                for guest in [old.for_boot(), new.with_released_words(&old.released_words()).unwrap()] {
                    refusals.extend(new.lacks(&guest).map(|what| format!("{cpu} from {before}: {what}")));
                }
            }
        }
        assert_eq!(refusals, [""; 0]);
        assert!(recorded(intel[1], "6.18").lacks(&recorded(intel[2], "6.18").for_boot()).is_some());
    }
}
