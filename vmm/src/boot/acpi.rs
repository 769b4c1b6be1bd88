//! The ACPI tables of a hardware-reduced machine: no PIT, no legacy PIC in use, no PCI.

use acpi_tables::aml::{
    Device, EISAName, IO, Interrupt, Memory32Fixed, Method, Name, Notify, Package, Path, ResourceTemplate,
    Scope,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink};
use forkling_devices::{GuestMemory, SERIAL_LINE, VIRTIO_SLOTS};

use crate::Result;
use crate::layout::{ACPI_TABLES, GENERATION_ID, GENERATION_LINE, IOAPIC, LAPIC, SLEEP_PORT, write};

const OEM: [u8; 6] = *b"FORKLG";
const OEM_TABLE: [u8; 8] = *b"FORKLING";
const NO_VGA_NO_CMOS_CLOCK: u16 = 1 << 2 | 1 << 5;

pub fn write_tables(memory: &GuestMemory, vcpus: u8) -> Result<()> {
    let mut next = ACPI_TABLES + 64;
    let mut place = |table: &dyn Aml| {
        let address = next;
        let bytes = bytes_of(table);
        next += (bytes.len() as u64).next_multiple_of(16);
        write(memory, address, &bytes)?;
        Result::<u64>::Ok(address)
    };
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, 1).dsdt_64(place(&dsdt())?).flag(Flags::HwReducedAcpi);
    fadt.iapc_boot_arch = NO_VGA_NO_CMOS_CLOCK.into();
    fadt.sleep_control_reg = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, SLEEP_PORT);
    fadt.sleep_status_reg = fadt.sleep_control_reg;

    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(place(&fadt.finalize())?);
    xsdt.add_entry(place(&madt(vcpus))?);
    write(memory, ACPI_TABLES, &bytes_of(&Rsdp::new(OEM, place(&xsdt)?)))
}

fn bytes_of(aml: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    aml.to_aml_bytes(&mut bytes);
    bytes
}

fn madt(vcpus: u8) -> Sdt {
    let mut madt = Sdt::new(*b"APIC", 44, 5, OEM, OEM_TABLE, 1);
    madt.write_u32(36, LAPIC);
    for id in 0..vcpus {
        // A processor's local APIC: type, length, processor, APIC id, enabled.
        madt.append_slice(&[0, 8, id, id, 1, 0, 0, 0]);
    }
    // The I/O APIC: type, length, id, padding, address, first line.
    madt.append_slice([[1, 12, 0, 0], IOAPIC.to_le_bytes(), [0; 4]].as_flattened());
    madt
}

fn edge(line: u32) -> Interrupt {
    Interrupt::new(true, true, false, false, line)
}

/// Adds a device under `\_SB`, made of named objects and then `more`.
fn device(sink: &mut dyn AmlSink, name: &str, objects: &[(&str, &dyn Aml)], more: &[&dyn Aml]) {
    let names: Vec<_> = objects.iter().map(|(name, value)| Name::new(Path::new(name), *value)).collect();
    let children = names.iter().map(|name| name as &dyn Aml).chain(more.iter().copied()).collect();
    Scope::new(Path::new("\\_SB_"), vec![&Device::new(Path::new(name), children)]).to_aml_bytes(sink);
}

fn dsdt() -> Sdt {
    let narrow = |value: u64| u32::try_from(value).expect("devices lie below 4 GiB");
    let mut aml = Vec::new();

    let ports = IO::new(0x3f8, 0x3f8, 1, 8);
    let line = edge(SERIAL_LINE);
    let resources = ResourceTemplate::new(vec![&ports, &line]);
    device(&mut aml, "COM1", &[("_HID", &EISAName::new("PNP0501")), ("_CRS", &resources)], &[]);

    for (number, slot) in (0_u8..).zip(VIRTIO_SLOTS) {
        let range = Memory32Fixed::new(true, narrow(slot.address), narrow(slot.len));
        let line = edge(slot.line);
        let resources = ResourceTemplate::new(vec![&range, &line]);
        let objects: [(_, &dyn Aml); _] = [("_HID", &"LNRO0005"), ("_UID", &number), ("_CRS", &resources)];
        device(&mut aml, &format!("VIO{number}"), &objects, &[]);
    }

    // The generation id, as Microsoft's "Virtual Machine Generation ID" describes it, and the generic event
    // device that announces a new one.
    let low = narrow(GENERATION_ID);
    let high = 0_u32;
    let address = Package::new(vec![&low, &high]);
    let objects: [(_, &dyn Aml); _] =
        [("_HID", &"VMGENCTR"), ("_CID", &"VM_Gen_Counter"), ("_DDN", &"VM_Gen_Counter"), ("ADDR", &address)];
    device(&mut aml, "VGEN", &objects, &[]);
    let target = Path::new("\\_SB_.VGEN");
    let line = edge(GENERATION_LINE);
    let resources = ResourceTemplate::new(vec![&line]);
    let notify = Notify::new(&target, &0x80_u8);
    let on_event = Method::new(Path::new("_EVT"), 1, true, vec![&notify]);
    device(&mut aml, "GED_", &[("_HID", &"ACPI0013"), ("_CRS", &resources)], &[&on_event]);

    // The sleep type for power-off.
    Name::new(Path::new("_S5_"), &Package::new(vec![&5_u8])).to_aml_bytes(&mut aml);

    let mut dsdt = Sdt::new(*b"DSDT", 36, 2, OEM, OEM_TABLE, 1);
    dsdt.append_slice(&aml);
    dsdt
}
