//! A vCPU: how it is made, and its state as plain data.

use kvm_bindings::*;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::cpuid::{Cpuid, Leaf};
use crate::error::{During, Error, SnapshotError};

/// In RFLAGS.
pub const INTERRUPT_FLAG: u64 = 1 << 9;

const TSC: u32 = 0x10;
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT: u32 = 0x2ff;
const TSC_DEADLINE: u32 = 0x6e0;
/// KVM takes rates for the same that differ by less, in millionths.
const TSC_TOLERANCE: u64 = 250;
/// Far more than a second of any time-stamp counter.
const TSC_FAR_AWAY: u64 = 1 << 40;

/// The registers that Linux may have set, in the order of restoring. Those that a host lacks are left out.
#[rustfmt::skip]
const SAVED_MSRS: &[u32] = &[
    TSC, 0x3b, MISC_ENABLE, MTRR_DEFAULT, 0x277,                    // TSC_ADJUST, PAT
    0x174, 0x175, 0x176,                                            // SYSENTER
    0xc000_0081, 0xc000_0082, 0xc000_0083, 0xc000_0084,             // SYSCALL
    0xc000_0102, 0xc000_0103, 0xda0, 0xe1, 0x140,                   // KERNEL_GS_BASE, TSC_AUX, XSS, UMWAIT, CPUID faults
    0x48, 0x122, 0xc001_011f,                                       // speculation controls
    0x4b56_4d01, 0x4b56_4d03, 0x4b56_4d04, 0x4b56_4d05,             // KVM's clock, steal time, EOI and polling
    TSC_DEADLINE,
];

#[derive(Debug, Serialize, Deserialize)]
pub struct CpuState {
    run_state: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
    tsc_khz: u32,
}

/// What a guest has come to rely on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Model {
    pub cpuid: Cpuid,
    /// It was booted by the first release, so it may keep time by the time-stamp counter, and use AMD's counters.
    pub is_of_release: bool,
}

/// The most that a guest can have on this host.
pub fn offered(kvm: &Kvm) -> Result<Cpuid, Error> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("read the CPU's features")?;
    let leaf = |&kvm_cpuid_entry2 { function, index, flags, eax, ebx, ecx, edx, .. }| Leaf {
        function,
        index,
        flags,
        registers: [eax, ebx, ecx, edx],
    };
    Ok(Cpuid::offered(supported.as_slice().iter().map(leaf).collect()))
}

fn to_entries(cpuid: &Cpuid) -> Result<CpuId, Error> {
    let entry = |&Leaf { function, index, flags, registers: [eax, ebx, ecx, edx] }| kvm_cpuid_entry2 {
        function,
        index,
        flags,
        eax,
        ebx,
        ecx,
        edx,
        ..Default::default()
    };
    CpuId::from_entries(&cpuid.0.iter().map(entry).collect::<Vec<_>>()).during("describe a vCPU")
}

/// One of `count` cores in one package.
pub fn create(vm: &VmFd, model: &Model, id: u8, count: u8) -> Result<VcpuFd, Error> {
    let vcpu = vm.create_vcpu(id.into()).during("create a vCPU")?;
    let id = u32::from(id);
    let count = u32::from(count);
    let mut cpuid = to_entries(&model.cpuid)?;
    let id_bits = count.next_power_of_two().ilog2();
    for leaf in cpuid.as_mut_slice() {
        match leaf.function {
            1 => (leaf.ebx, leaf.edx) = (leaf.ebx & 0xffff | 1 << id_bits << 16 | id << 24, leaf.edx | 1 << 28),
            4 if leaf.eax != 0 => {
                let sharers = if leaf.eax >> 5 & 7 == 3 { (1 << id_bits) - 1 } else { 0 };
                leaf.eax = leaf.eax & 0x3fff | sharers << 14 | ((1 << id_bits) - 1) << 26;
            }
            0x8000_0008 => leaf.ecx = id_bits << 12 | (count - 1),
            _ => {}
        }
    }
    for (index, eax, ebx) in [(0, 0, 1), (1, id_bits, count)] {
        let (flags, ecx) = (KVM_CPUID_FLAG_SIGNIFCANT_INDEX, (index + 1) << 8 | index);
        let level = kvm_cpuid_entry2 { function: 0xb, index, flags, eax, ebx, ecx, edx: id, ..Default::default() };
        cpuid.push(level).during("describe a vCPU")?;
    }
    vcpu.set_cpuid2(&cpuid).during("describe a vCPU")?;
    // What firmware would do: fast string operations, and write-back caching.
    set_msrs(&vcpu, &[(MISC_ENABLE, 1), (MTRR_DEFAULT, 1 << 11 | 6)])?;
    Ok(vcpu)
}

fn to_msrs(values: &[(u32, u64)]) -> Result<Msrs, Error> {
    let entries: Vec<_> = values.iter().map(|&(index, data)| kvm_msr_entry { index, data, reserved: 0 }).collect();
    Msrs::from_entries(&entries).during("list a vCPU's registers")
}

fn set_msrs(vcpu: &VcpuFd, values: &[(u32, u64)]) -> Result<(), Error> {
    let set = vcpu.set_msrs(&to_msrs(values)?).during("set a vCPU's registers")?;
    match values.get(set) {
        Some((index, _)) => Err(format!("KVM refused MSR {index:#x}")).during("set a vCPU's registers"),
        None => Ok(()),
    }
}

/// Whether only another CPU could wake it.
pub fn is_halted(vcpu: &VcpuFd) -> Result<bool, Error> {
    Ok(match vcpu.get_mp_state().during("look at a vCPU")?.mp_state {
        KVM_MP_STATE_HALTED => vcpu.get_regs().during("look at a vCPU")?.rflags & INTERRUPT_FLAG == 0,
        KVM_MP_STATE_UNINITIALIZED | KVM_MP_STATE_INIT_RECEIVED => true,
        _ => false,
    })
}

pub fn save(vcpu: &VcpuFd) -> Result<CpuState, Error> {
    let read = || {
        // Reading the run state may change the APIC, so it goes first.
        Ok::<_, kvm_ioctls::Error>(CpuState {
            run_state: vcpu.get_mp_state()?,
            general: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            xsave: vcpu.get_xsave()?,
            xcrs: vcpu.get_xcrs()?,
            debug: vcpu.get_debug_regs()?,
            lapic: vcpu.get_lapic()?,
            msrs: Vec::new(),
            events: vcpu.get_vcpu_events()?,
            tsc_khz: vcpu.get_tsc_khz()?,
        })
    };
    let mut state = read().during("save a vCPU")?;
    for &index in SAVED_MSRS {
        let mut one = to_msrs(&[(index, 0)])?;
        if vcpu.get_msrs(&mut one).during("save a vCPU")? == 1 {
            match (index, one.as_slice()[0].data) {
                // A timer that has just expired reads as zero with its interrupt in no register; so it fires again.
                (TSC_DEADLINE, 0) => state.msrs.push((index, 1)),
                // Zero is the default, and KVM refuses even that for a feature that the guest lacks.
                (_, 0) => {}
                entry => state.msrs.push(entry),
            }
        }
    }
    Ok(state)
}

/// Before Linux 6.7, KVM takes a time-stamp counter within a second of its own for a wish to be in step, and ignores
/// the value. A template's guest is that young. So the first vCPU's is set far away before any is restored.
pub fn unsettle_counter(first: &VcpuFd, state: &CpuState) -> Result<(), Error> {
    let saved = state.msrs.iter().find(|(index, _)| *index == TSC).map_or(0, |(_, value)| *value);
    set_msrs(first, &[(TSC, saved.wrapping_add(TSC_FAR_AWAY))])
}

/// What becomes of a saved time-stamp counter's rate.
#[derive(Debug, PartialEq, Eq)]
enum Rate {
    Restored,
    /// Its guest keeps time by KVM's clock, so its timers only fire early, and are set again.
    Faster,
    Impossible,
}

fn rate(saved_khz: u32, host_khz: u32, can_scale: bool, model: &Model) -> Rate {
    let is_same = u64::from(saved_khz.abs_diff(host_khz)) * 1_000_000 < u64::from(host_khz) * TSC_TOLERANCE;
    if is_same || can_scale {
        Rate::Restored
    } else if model.is_of_release {
        Rate::Impossible
    } else if saved_khz > host_khz {
        // KVM makes up the difference in steps.
        Rate::Restored
    } else {
        Rate::Faster
    }
}

pub fn restore_rate(vm: &VmFd, vcpu: &VcpuFd, state: &CpuState, model: &Model) -> Result<(), Error> {
    let host_khz = vcpu.get_tsc_khz().during("read a vCPU's rate")?;
    match rate(state.tsc_khz, host_khz, vm.check_extension(Cap::TscControl), model) {
        Rate::Restored if host_khz != state.tsc_khz => vcpu.set_tsc_khz(state.tsc_khz).during("set a vCPU's rate"),
        Rate::Restored | Rate::Faster => Ok(()),
        Rate::Impossible => {
            Err(SnapshotError::UnlikeCpu("this one cannot count time at that one's rate".into()).into())
        }
    }
}

pub fn restore(vcpu: &VcpuFd, state: &CpuState) -> Result<(), Error> {
    let write = || {
        vcpu.set_mp_state(state.run_state)?;
        vcpu.set_regs(&state.general)?;
        vcpu.set_sregs(&state.special)?;
        // SAFETY: this process asks for no dynamic XSAVE feature, so KVM reads no more than the structure holds.
        unsafe { vcpu.set_xsave(&state.xsave) }?;
        vcpu.set_xcrs(&state.xcrs)?;
        vcpu.set_debug_regs(&state.debug)?;
        vcpu.set_lapic(&state.lapic)
    };
    write().during("restore a vCPU")?;
    set_msrs(vcpu, &state.msrs)?;
    vcpu.set_vcpu_events(&state.events).during("restore a vCPU")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_guest_that_keeps_time_by_its_counter_needs_the_same_rate() {
        for (host_khz, can_scale, of_release, of_this_build) in [
            (2_000_400, false, Rate::Restored, Rate::Restored),
            (3_000_000, true, Rate::Restored, Rate::Restored),
            (3_000_000, false, Rate::Impossible, Rate::Faster),
            (1_000_000, false, Rate::Impossible, Rate::Restored),
        ] {
            let on_host = |is_of_release| {
                rate(2_000_000, host_khz, can_scale, &Model { cpuid: Cpuid(Vec::new()), is_of_release })
            };
            assert_eq!((on_host(true), on_host(false)), (of_release, of_this_build), "{host_khz}");
        }
    }
}
