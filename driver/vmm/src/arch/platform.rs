//! What KVM emulates around the CPUs: the interrupt controllers and the clock.

use kvm_bindings::{KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip};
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
    let vm = kvm.create_vm().during("create a VM")?;
    vm.set_tss_address(TSS).during("place the TSS")?;
    Ok(vm)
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
