//! Gives the kernel's code a random address, which on other machines its own boot stub does.
//!
//! `berth setup` puts the kernel's relocations after its ELF file. A kernel without them stays where it was linked.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use berth_protocol::RELOCATIONS_MARK;
use vm_memory::{ByteValued, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileMemory, VolatileSlice};

use crate::error::{During, Error};
use crate::host::end_of_elf;

/// The low half of the address at which the kernel is linked to find physical address 0.
const KERNEL_MAP: u32 = 0x8000_0000;
/// The kernel must end within this much of there. Its modules would come next.
const ROOM: u64 = 1 << 30;
const ALIGNMENT: u64 = 2 << 20;
const MAX_TABLE: u64 = 16 << 20;

/// `kernel` has been loaded into `memory`, where it reaches up to `end`.
pub fn randomize(memory: &GuestMemoryMmap, kernel: &mut File, end: u64) -> Result<(), Error> {
    let mut trailer = Vec::new();
    let start = end_of_elf(kernel)?;
    kernel.seek(SeekFrom::Start(start)).during("read the kernel")?;
    kernel.take(MAX_TABLE).read_to_end(&mut trailer).during("read the kernel")?;
    let Some(table) = trailer.strip_prefix(RELOCATIONS_MARK.as_bytes()) else { return Ok(()) };

    let places = ROOM.saturating_sub(end.next_multiple_of(ALIGNMENT)) / ALIGNMENT + 1;
    let shift = getrandom::u64().during("choose the kernel's address")? % places * ALIGNMENT;
    let image = memory.get_slice(GuestAddress(0), end as usize).during("find the kernel in memory")?;
    relocate(&image, table, shift).ok_or_else(|| Error::Kernel("its relocations are damaged".into()))
}

/// Linux's table has three lists, each after a zero: the places of 64-bit addresses, of 32-bit distances to what does
/// not move, and of 32-bit addresses.
fn relocate(image: &VolatileSlice<'_>, table: &[u8], shift: u64) -> Option<()> {
    let (words, []) = table.as_chunks::<4>() else { return None };
    let [[], wide, inverse, narrow] = words.split(|word| *word == [0; 4]).collect::<Vec<_>>()[..] else { return None };
    change(image, wide, |address: u64| address.wrapping_add(shift))?;
    change(image, inverse, |distance: u32| distance.wrapping_sub(shift as u32))?;
    change(image, narrow, |address: u32| address.wrapping_add(shift as u32))
}

fn change<T: ByteValued>(image: &VolatileSlice<'_>, places: &[[u8; 4]], moved: impl Fn(T) -> T) -> Option<()> {
    for place in places {
        let offset = u32::from_le_bytes(*place).checked_sub(KERNEL_MAP)?;
        let value = image.get_ref::<T>(offset as usize).ok()?;
        value.store(moved(value.load()));
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    fn relocated(table: &[u32]) -> Option<[u32; 4]> {
        let mut image = [0x8100_0000, u32::MAX, 0x40_0000, 0x8100_0010];
        relocate(&image.as_mut_bytes().into(), table.as_bytes(), ALIGNMENT).map(|()| image)
    }

    #[test]
    fn each_list_moves_in_its_own_way() {
        let table = [0, KERNEL_MAP, 0, KERNEL_MAP + 8, 0, KERNEL_MAP + 12];
        assert_eq!(relocated(&table), Some([0x8120_0000, u32::MAX, 0x20_0000, 0x8120_0010]));
    }

    #[test]
    fn a_table_that_lacks_a_list_or_leads_outside_the_kernel_is_refused() {
        for table in [&[0, KERNEL_MAP, 0][..], &[0, KERNEL_MAP + 12, 0, 0], &[0, 0, 0, 4], &[KERNEL_MAP, 0, 0, 0]] {
            assert_eq!(relocated(table), None, "{table:x?}");
        }
    }
}
