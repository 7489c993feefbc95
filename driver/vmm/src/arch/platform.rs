//! What KVM emulates around the CPUs: the interrupt controllers and the clock.

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_PMU_CAP_DISABLE,
    kvm_clock_data, kvm_enable_cap, kvm_irqchip,
};
use kvm_ioctls::{Kvm, VmFd};
use serde::{Deserialize, Serialize};

use super::layout::TSS;
use crate::error::{During, Error};

#[derive(Serialize, Deserialize)]
pub struct PlatformState {
    irqchips: [kvm_irqchip; 3],
    clock: u64,
}

pub fn create_vm(kvm: &Kvm) -> Result<VmFd, Error> {
    let vm = loop {
        match kvm.create_vm() {
            // Any signal does that, a stop or a debugger's too.
            Err(error) if error.errno() == libc::EINTR => {}
            created => break created.during("create a VM")?,
        }
    };
    vm.set_tss_address(TSS).during("place the TSS")?;
    Ok(vm)
}

/// CPUID cannot hide AMD's oldest performance counters. Linux 5.18 and later can take them away.
pub fn remove_counters(vm: &VmFd) -> Result<(), Error> {
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) as u32 & KVM_PMU_CAP_DISABLE == 0 {
        return Ok(());
    }
    let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
    vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() })
        .during("take the performance counters away")
}

pub fn create_interrupt_controllers(vm: &VmFd) -> Result<(), Error> {
    vm.create_irq_chip().during("create the interrupt controllers")
}

pub fn save(vm: &VmFd) -> Result<PlatformState, Error> {
    let mut irqchips = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
        .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
    for chip in &mut irqchips {
        vm.get_irqchip(chip).during("save the interrupt controllers")?;
    }
    Ok(PlatformState { irqchips, clock: vm.get_clock().during("save the clock")?.clock })
}

pub fn restore(vm: &VmFd, state: &PlatformState) -> Result<(), Error> {
    for chip in &state.irqchips {
        vm.set_irqchip(chip).during("restore the interrupt controllers")?;
    }
    vm.set_clock(&kvm_clock_data { clock: state.clock, ..Default::default() }).during("restore the clock")
}
