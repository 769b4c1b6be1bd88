//! A cold boot by Linux's 64-bit boot protocol (`Documentation/arch/x86/boot.rst`).

mod acpi;
pub(crate) mod long_mode;

use std::fs::File;
use std::os::unix::fs::FileExt;

use forkling_devices::GuestMemory;
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{ByteValued, GuestAddress};

use crate::layout::{self, KERNEL_FLOOR, LOW_RAM_END, write};
use crate::{Doing, Error, MachineSpec, Result, other};

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const SETUP_MAGIC: [u8; 4] = *b"HdrS";
const BZIMAGE_64_BIT_ENTRY: u64 = 0x200;

/// What a cold boot starts from.
pub struct Boot {
    /// An x86-64 ELF `vmlinux` or a bzImage.
    pub kernel: File,
    /// The initramfs, or nothing.
    pub initrd: Vec<u8>,
    /// The kernel's command line.
    pub command_line: String,
}

enum KernelFormat {
    Elf,
    BzImage,
}

/// Tells a kernel from any other file by its header, without booting it.
pub fn check_kernel(kernel: &File) -> Result<()> {
    format_of(kernel).map(drop)
}

fn format_of(kernel: &File) -> Result<KernelFormat> {
    let refuse = |reason: &str| Err(Error::NotAKernel(reason.to_owned()));
    let mut head = [0; 0x240];
    if let Err(error) = kernel.read_exact_at(&mut head, 0) {
        let short = error.kind() == std::io::ErrorKind::UnexpectedEof;
        return refuse(&if short { "it is too short".to_owned() } else { error.to_string() });
    }
    match head {
        // 64-bit, little-endian, ET_EXEC, EM_X86_64.
        [0x7f, b'E', b'L', b'F', 2, 1, ..] if head[16..20] == [2, 0, 62, 0] => Ok(KernelFormat::Elf),
        [0x7f, b'E', b'L', b'F', ..] => {
            refuse("it is an ordinary program or library, or for another processor")
        }
        _ if head[0x202..0x206] != SETUP_MAGIC => refuse("it starts like neither"),
        // XLF_KERNEL_64 in xloadflags.
        _ if head[0x236] & 1 == 0 => refuse("it has no 64-bit entry point"),
        _ => Ok(KernelFormat::BzImage),
    }
}

/// Puts the kernel and all that it expects into memory, and returns its entry point.
pub(crate) fn load(memory: &GuestMemory, spec: &MachineSpec, boot: Boot) -> Result<u64> {
    let Boot { mut kernel, initrd, command_line } = boot;
    let floor = Some(GuestAddress(KERNEL_FLOOR));
    let (loaded, entry_offset) = match format_of(&kernel)? {
        KernelFormat::Elf => (Elf::load(memory, None, &mut kernel, floor), 0),
        KernelFormat::BzImage => (BzImage::load(memory, None, &mut kernel, floor), BZIMAGE_64_BIT_ENTRY),
    };
    let loaded =
        loaded.map_err(|error| Error::NotAKernel(format!("it is cut short or does not fit ({error})")))?;

    let narrow = |value: u64| u32::try_from(value).expect("boot data lies in the first GiB");
    let mut params = boot_params { hdr: loaded.setup_header.unwrap_or_default(), ..Default::default() };
    params.hdr.header = u32::from_le_bytes(SETUP_MAGIC);
    params.hdr.boot_flag = 0xaa55;
    params.hdr.type_of_loader = 0xff;

    write(memory, layout::COMMAND_LINE, &[command_line.as_bytes(), b"\0"].concat())?;
    params.hdr.cmd_line_ptr = narrow(layout::COMMAND_LINE);

    if !initrd.is_empty() {
        let address = spec.memory.min(layout::BOOT_MAPPED_END).saturating_sub(initrd.len() as u64) & !0xfff;
        if address < loaded.kernel_end {
            return Err(other("it leaves no room for the agent; give the guest more memory"))
                .doing("load the kernel");
        }
        write(memory, address, &initrd)?;
        params.hdr.ramdisk_image = narrow(address);
        params.hdr.ramdisk_size = narrow(initrd.len() as u64);
    }

    acpi::write_tables(memory, spec.vcpus)?;
    params.acpi_rsdp_addr = layout::ACPI_TABLES;

    let low = [(0, LOW_RAM_END, E820_RAM), (LOW_RAM_END, KERNEL_FLOOR, E820_RESERVED)];
    let ram = layout::ram_regions(spec.memory)
        .map(|region| (region.address.0.max(KERNEL_FLOOR), region.address.0 + region.len, E820_RAM));
    for (addr, end, r#type) in low.into_iter().chain(ram) {
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr, size: end - addr, r#type };
        params.e820_entries += 1;
    }
    write(memory, layout::ZERO_PAGE, params.as_slice())?;
    Ok(loaded.kernel_load.0 + entry_offset)
}
